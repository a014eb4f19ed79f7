"""Times that a log spreads over several columns: a date or its parts, then the time of day."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.times import MONTHS
from evenhand.logs.reading.values import as_text, matches, only

# What a column's name may end in, from the largest part to the smallest.
UNITS = ("year", "month", "day", "date", "time", "hour", "minute", "second")
_OTHER_NAMES = {"dayofmonth": "day", "timeofday": "time", "hourofday": "hour", "clock": "time"}
_PART = re.compile(rf"(.*?)({'|'.join([*_OTHER_NAMES, *UNITS])})")
CLOCK = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?\s?(z|utc|[+-][\d:]+)?$"


def stem_and_unit(name: str) -> tuple[str, str | None]:
    """Splits a column's name: `order_month` has the stem `order` and the unit `month`."""
    found = _PART.fullmatch(loose(name))
    return (found[1], _OTHER_NAMES.get(found[2], found[2])) if found else (name, None)


def in_order(names: Sequence[str]) -> list[str]:
    """Sorts a time's columns from the largest part to the smallest, if all their names tell."""
    units = {name: stem_and_unit(name)[1] or "" for name in names}
    if len(set(units.values()) & set(UNITS)) < len(names):
        return list(names)
    return sorted(names, key=lambda name: UNITS.index(units[name]))


def joined_time(parts: Mapping[str, pa.Array]) -> pa.Array:
    """The columns of a time, by their names, as one. A row with no time of day keeps its date."""
    names = in_order(list(parts))
    if len(names) == 1:
        return parts[names[0]]
    texts = [as_text(parts[name]) for name in names]
    has_whole_date = len(names) == 2 or stem_and_unit(names[1])[1] == "hour"
    date = _date(texts[0]) if has_whole_date else _date_from(*texts[:3])
    first_of_clock = 1 if has_whole_date else 3
    if len(names) == first_of_clock:
        return date
    clock = _clock(texts[first_of_clock:], stem_and_unit(names[first_of_clock])[1] == "hour")
    return pc.coalesce(pc.binary_join_element_wise(date, clock, " "), date)


def _date(text: pa.Array) -> pa.Array:
    """Tidies a date: drops the midnight that databases add, and puts dashes in 20240131."""
    text = pc.replace_substring_regex(text, r"[ T]0?0:00(:00(\.0+)?)?Z?$", "")
    return pc.replace_substring_regex(text, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")


def _date_from(year: pa.Array, month: pa.Array, day: pa.Array) -> pa.Array:
    year = _two_digits(year)
    century = pc.if_else(matches(year, r"^[7-9]"), "19", "20")
    year = pc.if_else(
        matches(year, r"^\d\d$"), pc.binary_join_element_wise(century, year, ""), year
    )
    named = pc.index_in(pc.utf8_slice_codeunits(pc.utf8_lower(month), 0, 3), pa.array(MONTHS))
    month = pc.coalesce(pc.add(named, 1).cast(pa.string()), month)
    return pc.binary_join_element_wise(year, _two_digits(month), _two_digits(day), "-")


def _clock(parts: list[pa.Array], counts_hours: bool) -> pa.Array:
    if len(parts) == 1 and not counts_hours:
        return pc.replace_substring_regex(parts[0], r"^(\d\d)(\d\d)(\d\d)$", r"\1:\2:\3")
    hour, *smaller = map(_two_digits, parts)
    rest = [part.fill_null("00") for part in smaller] or ["00"]
    # A column called `hour` may hold the whole time of day.
    return pc.coalesce(
        only(matches(hour, ":"), hour), pc.binary_join_element_wise(hour, *rest, ":")
    )


def _two_digits(text: pa.Array) -> pa.Array:
    return pc.utf8_lpad(pc.replace_substring_regex(text, r"\.0+$", ""), 2, "0")
