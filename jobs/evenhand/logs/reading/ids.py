"""Users' and items' ids, from a column of any type."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits
from evenhand.logs.reading.values import as_text, matches, only

# A whole number as pandas writes it in a column that has gaps.
POINTED = r"^(-?\d+)\.0+$"
# What databases and tools write for an id that is missing.
PLACEHOLDERS = r"(?i:null|none|nan|<?na>?|#?n/a|\\n|undefined|\(?not set\)?|\(null\)|0{8}-[0-]+)"
# From these sizes on, a float of so many bits stands for more than one whole number.
_INEXACT_FROM = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}


def as_ids(column: pa.Array, whole: bool = False) -> pa.Array:
    """The ids as text, null where empty. With `whole`, 17850.0 is 17850."""
    text = as_text(column)
    return pc.replace_substring_regex(text, POINTED, r"\1") if whole else text


def without_placeholders(ids: pa.Array) -> pa.Array:
    return only(pc.invert(matches(ids, f"^{PLACEHOLDERS}$")), ids)


def id_faults(column: pa.Array, ids: pa.Array, name: str) -> Iterator[tuple[pa.Array, str]]:
    """Which of `ids`, read from `column`, cannot be used, and why. Empty ones are not judged."""
    if pa.types.is_floating(column.type):
        size = pc.abs(column.cast(pa.float64()))
        yield (
            pc.greater_equal(size, _INEXACT_FROM[column.type.bit_width]),
            f"{name} is a float too large to be exact (export it as text or an integer)",
        )
    if pa.types.is_map(column.type):
        yield column.is_valid(), f"{name} is a map, not an id"
    # PostgreSQL cannot store a NUL. One look at all the bytes spares a search in each id.
    if b"\0" in bytes(ids.buffers()[-1] or b""):
        yield pc.match_substring(ids, "\0"), f"{name} holds a NUL character"
    yield (
        pc.greater(pc.utf8_length(ids), limits.MAX_ID_CHARACTERS),
        f"{name} is longer than the limit of {limits.MAX_ID_CHARACTERS} characters",
    )
