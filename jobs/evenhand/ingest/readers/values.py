"""Text, numbers and ids from a column of any type."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits

NULL_TEXT = pa.scalar(None, pa.string())
PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# In place of a decimal mark: not even a point is taken for one where it could group thousands.
EITHER_MARK = "?"
# 1,234 and 1.234 are a thousand in one country and about one in another.
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WITH_POINT = r"^[+-]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?$"
_WITH_COMMA = r"^[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE][+-]?\d+)?)?$"

# A whole number as pandas writes it in a column that has gaps.
POINTED = r"^(-?\d+)\.0+$"
# What databases and tools write for an id that is missing.
PLACEHOLDERS = r"(?i:null|none|nan|<?na>?|#?n/a|\\n|undefined|\(?not set\)?|\(null\)|0{8}-[0-]+)"
# From these sizes on, a float of so many bits stands for more than one whole number.
_INEXACT_FROM = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern).fill_null(False)


def null_unless(where: pa.Array, column: pa.Array) -> pa.Array:
    return pc.if_else(where, column, pa.scalar(None, column.type))


def as_text(column: pa.Array) -> pa.Array:
    """A column as text, null where empty. No value's text depends on the values around it."""
    if pa.types.is_floating(column.type):
        # pandas makes floats of whole numbers as soon as one is missing.
        column = null_unless(pc.invert(pc.is_nan(column)), column.cast(pa.float64()))
        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        whole = null_unless(is_whole, column).cast(pa.int64(), safe=False)
        return pc.coalesce(whole.cast(pa.string()), column.cast(pa.string()))
    text = _quickly_as_text(column)
    if text is None:
        text = pa.array(map(_spelled_out, column.to_pylist()), pa.string())
    if pa.types.is_decimal(column.type):
        text = pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return null_unless(pc.not_equal(text, ""), text)


def as_numbers(column: pa.Array, decimal: str | None = None) -> pa.Array:
    """A column as finite numbers, or else nulls. `decimal` only decides text such as 1,234."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64(), safe=False)
    elif pa.types.is_decimal(column.type):
        numbers = column.cast(pa.string()).cast(pa.float64())
    else:
        distinct = as_text(column).dictionary_encode()
        numbers = _parse(distinct.dictionary, decimal).take(distinct.indices)
    return null_unless(pc.is_finite(numbers), numbers)


def has_ambiguous_decimal_mark(text: pa.Array) -> pa.Array:
    return matches(text, _EITHER)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the unambiguous numbers among `cells` agree on."""
    found = (re.fullmatch(r"-?[\d.,\s]*\d([.,])(\d\d?|\d{4,})", cell) for cell in cells)
    # A repeated mark, as in 31.01.2024, is no decimal mark.
    marks = {number[1] for number in found if number and number[0].count(number[1]) == 1}
    return marks.pop() if len(marks) == 1 else None


def _parse(text: pa.Array, decimal: str | None) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(pc.utf8_normalize(text, "NFKC")), "−", "-")
    text = pc.replace_substring_regex(text, r"[ '’](\d{3})", r"\1")
    # Accounts write a return as (2) or as 2-.
    text = pc.replace_substring_regex(text, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")
    point = null_unless(
        matches(text, f"{PLAIN_NUMBER}|{_WITH_POINT}"), pc.replace_substring(text, ",", "")
    )
    comma = null_unless(
        matches(text, _WITH_COMMA),
        pc.replace_substring(pc.replace_substring(text, ".", ""), ",", "."),
    )
    numbers = pc.coalesce(comma, point) if decimal == "," else pc.coalesce(point, comma)
    if decimal in (None, EITHER_MARK):
        is_in_doubt = matches(text, "," if decimal is None else "[.,]")
        numbers = null_unless(
            pc.invert(pc.and_(has_ambiguous_decimal_mark(text), is_in_doubt)), numbers
        )
    return numbers.cast(pa.float64())


def _quickly_as_text(column: pa.Array) -> pa.Array | None:
    """Arrow's own cast to text, or None if it would write a value unlike `_spelled_out`."""
    # Arrow would take a UUID's bytes for text wherever they happen to be valid.
    if isinstance(column.type, pa.UuidType):
        return None
    try:
        text = column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    if pa.types.is_decimal(column.type):
        return None if matches(text, "E").true_count else text
    is_binary = "binary" in str(column.type)
    return None if is_binary and pc.match_substring(text, "\0").true_count else text


def _spelled_out(value: object) -> str | None:
    if isinstance(value, list):
        return "|".join(filter(None, map(_spelled_out, value)))
    if isinstance(value, bytes):
        try:
            return value.hex() if b"\0" in value else value.decode()
        except UnicodeDecodeError:
            return value.hex()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else str(value)


def as_ids(column: pa.Array, whole: bool = False) -> pa.Array:
    """The ids as text, null where empty. With `whole`, 17850.0 is 17850."""
    text = as_text(column)
    return pc.replace_substring_regex(text, POINTED, r"\1") if whole else text


def without_placeholders(ids: pa.Array) -> pa.Array:
    return null_unless(pc.invert(matches(ids, f"^{PLACEHOLDERS}$")), ids)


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
