"""Turns an Arrow column of any type into text, numbers or ids."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits

NULL_TEXT = pa.scalar(None, pa.string())
PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# In place of a decimal mark, this says that 1.234 is as ambiguous as 1,234.
EITHER_MARK = "?"
# 1,234 and 1.234 are a thousand in one country and about one in another.
_AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WITH_DECIMAL_POINT = r"^[+-]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?$"
_WITH_DECIMAL_COMMA = r"^[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+([eE][+-]?\d+)?)?$"
# A currency's sign or name, before or after an amount.
_CURRENCY_NAME = r"(\pL{0,3} ?\p{Sc}|\pL{2,3}\.?|[円元원])"
_CURRENCY = rf"^[\s\pZ]*{_CURRENCY_NAME}[\s\pZ]*|[\s\pZ]*{_CURRENCY_NAME}[\s\pZ]*$"
# A larger number is a placeholder, and its square would overflow in 32 bits.
MAX_PRICE = 1e15

# An id such as 17850.0: a whole number as pandas writes it in a column that has gaps.
FLOAT_ID = r"^(-?\d+)\.0+$"
# What databases and tools write for an id that is missing.
PLACEHOLDERS = r"(?i:null|none|nan|<?na>?|#?n/a|\\n|undefined|\(?not set\)?|\(null\)|0{8}-[0-]+)"
# From these sizes on, a float of so many bits stands for more than one whole number.
_INEXACT_FROM = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}


def matches(text: pa.Array, pattern: str) -> pa.Array:
    """Marks the cells in which the regular expression is found. A null does not match."""
    return pc.match_substring_regex(text, pattern).fill_null(False)


def null_unless(mask: pa.Array, column: pa.Array) -> pa.Array:
    return pc.if_else(mask, column, pa.scalar(None, column.type))


def as_text(column: pa.Array) -> pa.Array:
    """Returns a column as text, null where empty. No cell's text depends on the other cells."""
    if pa.types.is_floating(column.type):
        # pandas makes floats of whole numbers as soon as one is missing.
        column = null_unless(pc.invert(pc.is_nan(column)), column.cast(pa.float64()))
        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        whole = null_unless(is_whole, column).cast(pa.int64(), safe=False)
        return pc.coalesce(whole.cast(pa.string()), column.cast(pa.string()))
    text = _cast_to_text(column)
    if text is None:
        text = pa.array(map(_cell_as_text, column.to_pylist()), pa.string())
    if pa.types.is_decimal(column.type):
        text = pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return null_unless(pc.not_equal(text, ""), text)


def _cast_to_text(column: pa.Array) -> pa.Array | None:
    """Returns Arrow's quick cast, or None if that would write a cell unlike `_cell_as_text`."""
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


def _cell_as_text(cell: object) -> str | None:
    """Joins an array with `|`, and writes bytes as their UTF-8 text or else in hexadecimal."""
    if isinstance(cell, list):
        return "|".join(filter(None, map(_cell_as_text, cell)))
    if isinstance(cell, bytes):
        try:
            return cell.hex() if b"\0" in cell else cell.decode()
        except UnicodeDecodeError:
            return cell.hex()
    if isinstance(cell, Decimal):
        return f"{cell:f}"
    return None if cell is None else str(cell)


def as_numbers(column: pa.Array, decimal: str | None = None) -> pa.Array:
    """Returns a column as finite numbers, null where a cell holds none.

    Args:
        column: Numbers of any type, or text such as `1.234,5`, `1 200` or `(2)`.
        decimal: The decimal mark, which decides only text such as `1,234` and `1.234`. With None
            the first of those is null, and with `EITHER_MARK` both are.
    """
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64(), safe=False)
    elif pa.types.is_decimal(column.type):
        numbers = column.cast(pa.string()).cast(pa.float64())
    else:
        distinct = as_text(column).dictionary_encode()
        numbers = _parse_numbers(distinct.dictionary, decimal).take(distinct.indices)
    return null_unless(pc.is_finite(numbers), numbers)


def as_prices(column: pa.Array, decimal: str | None = None) -> pa.Array:
    """Returns `as_numbers` of cells such as `$12.50` or `12,50 EUR`, null unless above 0."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        distinct = column.dictionary_encode()
        amounts = pc.replace_substring_regex(distinct.dictionary, _CURRENCY, "")
        numbers = as_numbers(amounts, decimal).take(distinct.indices)
    else:
        numbers = as_numbers(column, decimal)
    return null_unless(pc.and_(pc.greater(numbers, 0), pc.less(numbers, MAX_PRICE)), numbers)


def _parse_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(pc.utf8_normalize(text, "NFKC")), "−", "-")
    text = pc.replace_substring_regex(text, r"[ '’](\d{3})", r"\1")
    # Accounts write a return as (2) or as 2-.
    text = pc.replace_substring_regex(text, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")
    by_point = null_unless(
        matches(text, f"{PLAIN_NUMBER}|{_WITH_DECIMAL_POINT}"), pc.replace_substring(text, ",", "")
    )
    by_comma = null_unless(
        matches(text, _WITH_DECIMAL_COMMA),
        pc.replace_substring(pc.replace_substring(text, ".", ""), ",", "."),
    )
    numbers = pc.coalesce(by_comma, by_point) if decimal == "," else pc.coalesce(by_point, by_comma)
    if decimal in (None, EITHER_MARK):
        has_doubtful_mark = matches(text, "," if decimal is None else "[.,]")
        is_ambiguous = pc.and_(has_ambiguous_decimal_mark(text), has_doubtful_mark)
        numbers = null_unless(pc.invert(is_ambiguous), numbers)
    return numbers.cast(pa.float64())


def has_ambiguous_decimal_mark(text: pa.Array) -> pa.Array:
    return matches(text, _AMBIGUOUS_NUMBER)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark that the unambiguous numbers among `cells` agree on, if they do."""
    pattern = r"-?[\d.,\s]*\d([.,])(\d\d?|\d{4,})"
    numbers = (re.fullmatch(pattern, re.sub(r"^[$£€]\s?|\s?[$£€]$", "", cell)) for cell in cells)
    # A repeated mark, as in 31.01.2024, is no decimal mark.
    marks = {number[1] for number in numbers if number and number[0].count(number[1]) == 1}
    return marks.pop() if len(marks) == 1 else None


def as_ids(column: pa.Array, whole: bool = False) -> pa.Array:
    """Returns ids as text, null where empty. With `whole`, 17850.0 becomes 17850."""
    text = as_text(column)
    return pc.replace_substring_regex(text, FLOAT_ID, r"\1") if whole else text


def look_like_floats(ids: Iterable[str]) -> bool:
    """Whether some ids are like 17850.0, and none has a fraction that would give ".0" a meaning."""
    text = pa.array(list(ids), pa.string())
    has_fraction = matches(text, r"^-?\d+\.\d*[1-9]\d*$").true_count
    return bool(matches(text, FLOAT_ID).true_count and not has_fraction)


def without_placeholders(ids: pa.Array) -> pa.Array:
    """Returns the ids with null in place of placeholders such as `NULL` or `(not set)`."""
    return null_unless(pc.invert(matches(ids, f"^{PLACEHOLDERS}$")), ids)


def id_faults(column: pa.Array, ids: pa.Array, name: str) -> Iterator[tuple[pa.Array, str]]:
    """Yields a mask and a reason for each way in which ids can be unusable, other than empty.

    Args:
        column: The cells as the file has them.
        ids: The same cells after `as_ids`.
        name: What the reasons call the column.
    """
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
