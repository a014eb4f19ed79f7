"""Reads times in their common spellings, whatever the machine's zone and locale.

A log may also spread a time over several columns: a date or its parts, then the time of day.
"""

import contextlib
import datetime as dt
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.readers.values import PLAIN_NUMBER, as_text, matches, null_unless
from evenhand.spark.tables import DAY_MICROS

INSTANT = pa.timestamp("us", "UTC")
WALL_CLOCK = pa.timestamp("us")
PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
# In seconds, 1973 and 5138. They are a thousandfold apart, so a number's size shows its unit.
EARLIEST_EPOCH, LATEST_EPOCH = 10**8, 10**11
# Spreadsheets count days from 30 December 1899.
SPREADSHEET_1970 = 25_569
ZERO_TIME = r"^0+([.,]0*)?$"

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_WEEKDAY = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_CLOCK = (
    r"(?:(?:[t:_]|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r" ?(?P<half>[ap]m)?)? ?(?P<utc>z|utc|gmt)?"
    # Go and JavaScript follow the offset with the zone's name.
    r"(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?(?: [a-z]{3,5}| \(.*\))?)?$"
)
_YEAR = r"(?P<year>\d{4}|\d\d)"
_COMPACT = (
    r"^(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-3]\d)"
    r"(?:t?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?)?(?P<utc>z)?$"
)
_NUMBERED = rf"{_WEEKDAY}(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_CLOCK}"
_SPELLINGS = (
    rf"{_WEEKDAY}(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_CLOCK}",
    _NUMBERED,
    rf"{_WEEKDAY}(?P<day>\d\d?)[-/. ]*(?P<month>[a-z]{{3}})[a-z]*[-/., ]*{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}(?P<month>[a-z]{{3}})[a-z]*\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}{_CLOCK}",
    _COMPACT,
)
# As C's ctime, Twitter and Foursquare write it: tue apr 03 18:00:09 +0000 2012.
_YEAR_LAST = r"^([a-z]{3} [a-z]{3} \d\d?) (\d\d:\d\d:\d\d.*) (\d{4})$"

# What a column's name may end in, from the largest part to the smallest.
UNITS = ("year", "month", "day", "date", "time", "hour", "minute", "second")
_OTHER_NAMES = {"dayofmonth": "day", "timeofday": "time", "hourofday": "hour", "clock": "time"}
_PART = re.compile(rf"(.*?)({'|'.join([*_OTHER_NAMES, *UNITS])})")
CLOCK = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?\s?(z|utc|[+-][\d:]+)?$"


def read_times(column: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Instants, null where unreadable. A time with no offset is read on the clocks of `zone`."""
    if pa.types.is_timestamp(column.type) and column.type.tz:
        return column.cast(INSTANT, safe=False)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _in_zone(column.cast(WALL_CLOCK, safe=False), zone)
    if not pa.types.is_integer(column.type):
        column = as_text(column)
    if not (time_format and "%" in time_format):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _uniform(column, time_format, zone)
    distinct = pc.utf8_trim_whitespace(as_text(column)).dictionary_encode()
    return _mixed(distinct.dictionary, time_format, zone).take(distinct.indices)


def null_if_implausible(instants: pa.Array, time_format: str | None) -> pa.Array:
    """The instants, with null for any that stands in for a missing time or never was a time.

    Databases write the years 0001 and 1900, and a 0, a count or a duration lands in 1970.
    """
    end = EARLIEST_EPOCH if time_format == "seconds" else 365 * 86_400
    micros = instants.cast(pa.int64())
    is_small = pc.and_(pc.greater(micros, -DAY_MICROS), pc.less(micros, end * 10**6))
    is_recent = pc.greater_equal(instants, dt.datetime(1901, 1, 1, tzinfo=dt.UTC))
    return null_unless(pc.and_not(is_recent, is_small), instants)


def wall_clock(instants: pa.Array, zone: str) -> pa.Array:
    if zone == "UTC":
        return instants.cast(WALL_CLOCK)
    return pc.local_timestamp(instants.cast(pa.timestamp("us", zone)))


def epoch_unit(numbers: Iterable[float]) -> str | None:
    """The unit that the sizes of epoch numbers show, or None if they show several or none."""
    units = {
        unit
        for number in numbers
        for unit, per_second in PER_SECOND.items()
        if EARLIEST_EPOCH <= number / per_second < LATEST_EPOCH
    }
    return units.pop() if len(units) == 1 else None


def is_number(text: pa.Array) -> pa.Array:
    """Marks the texts that are plain numbers. Eight-digit dates such as 20240131 are not."""
    return pc.and_not(matches(text, PLAIN_NUMBER), matches(text, _COMPACT))


def is_numbered_date(text: pa.Array) -> pa.Array:
    return matches(_tidy(text), _NUMBERED)


def day_orders(text: pa.Array) -> set[str]:
    """The orders that dates such as 31/01/2024 give away."""
    fields = pc.extract_regex(_tidy(text), _NUMBERED).drop_null()
    first, second = _whole(fields.field("day")), _whole(fields.field("month"))
    shown = {
        "day_first": (first > 12) & (second <= 12),
        "month_first": (second > 12) & (first <= 12),
    }
    return {order for order, rows in shown.items() if rows.any()}


def _uniform(column: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Quickly reads a column of only whole epoch numbers or only ISO times. Raises otherwise."""
    first = as_text(column.drop_null()[:1])
    if matches(first, r"^\d{4}-\d\d-\d\d.\d\d.*(Z|[+-]\d\d:?\d*)$").true_count:
        return column.cast(INSTANT)
    if matches(first, r"^\d{4}-").true_count:
        return _in_zone(column.cast(WALL_CLOCK), zone)
    numbers = column.cast(pa.int64())
    if time_format not in PER_SECOND and _has_compact_dates(numbers):
        raise pa.ArrowInvalid("These numbers may be dates.")
    return _from_numbers(numbers, time_format, zone)


def _has_compact_dates(numbers: pa.Array) -> bool:
    """Whether any number could be a date such as 20240131, with or without a time of day."""
    values = numbers.fill_null(0).to_numpy()
    return any(((values >= 19 * 10**n) & (values < 21 * 10**n)).any() for n in (6, 10, 12))


def _mixed(text: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    if time_format and "%" in time_format:
        has_offset = "%z" in time_format.lower()
        parsed = pd.to_datetime(text.to_pandas(), format=time_format, errors="coerce", utc=True)
        found = pa.array(parsed).cast(INSTANT, safe=False)
        return found if has_offset else _in_zone(found.cast(WALL_CLOCK), zone)
    text = pc.replace_substring_regex(_tidy(text), _YEAR_LAST, r"\1 \3 \2")
    # A spreadsheet may have grouped the digits of an epoch number.
    is_grouped = matches(text, r"^\d{1,3}([,. ]\d{3}){2,}$")
    text = pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)
    pointed = pc.replace_substring(text, ",", ".")
    numeric = matches(pointed, PLAIN_NUMBER) if time_format in PER_SECOND else is_number(pointed)
    is_whole = pc.and_(numeric, matches(text, r"^(\d{1,18}|[1-8]\d{18})$"))
    found = pc.coalesce(
        _from_numbers(null_unless(is_whole, text).cast(pa.int64()), time_format, zone),
        _from_numbers(null_unless(numeric, pointed).cast(pa.float64()), time_format, zone),
    )
    for spelling in _SPELLINGS:
        fits = pc.and_not(matches(null_unless(found.is_null(), text), spelling), numeric)
        if fits.true_count:
            fields = pc.extract_regex(text.filter(fits), spelling)
            order = time_format if spelling == _NUMBERED else "day_first"
            found = pc.replace_with_mask(found, fits, _from_fields(fields, order, zone))
    return found


def _from_numbers(numbers: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    values = numbers.fill_null(-1).to_numpy()
    if time_format == "spreadsheet":
        is_day = (values > SPREADSHEET_1970) & (values < 10**5)
        seconds = np.rint((np.where(is_day, values, 0) - SPREADSHEET_1970) * 86_400.0)
        return _in_zone(pa.array(seconds.astype(np.int64) * 10**6, WALL_CLOCK, mask=~is_day), zone)
    micros = np.full(len(values), -1)
    for unit, per_second in PER_SECOND.items():
        if time_format == unit or time_format not in PER_SECOND:
            lowest = 0 if time_format == unit == "seconds" else EARLIEST_EPOCH * per_second
            fits = (values >= lowest) & (values < min(LATEST_EPOCH * per_second, 9 * 10**18))
            own = values[fits]
            own = own // 1000 if unit == "nanoseconds" else own * (10**6 // per_second)
            micros[fits] = np.rint(own) if own.dtype.kind == "f" else own
    return pa.array(micros, INSTANT, mask=micros < 0)


def _from_fields(fields: pa.StructArray, order: str | None, zone: str) -> pa.Array:
    given = {field.name: fields.field(field.name) for field in fields.type}

    def text(name: str) -> pa.Array:
        return given.get(name, pa.repeat("", len(fields)))

    def equals(name: str, value: str) -> np.ndarray:
        return np.asarray(pc.equal(text(name), value))

    year, month, day, hour, minute, second, hours, minutes = (
        _whole(text(name))
        for name in ("year", "month", "day", "hour", "minute", "second", "hours", "minutes")
    )
    month = month + np.asarray(pc.index_in(text("month"), pa.array(["", *MONTHS])).fill_null(0))
    is_short = np.asarray(pc.binary_length(text("year"))) == 2
    year = year + is_short * np.where(year < 70, 2000, 1900)
    is_decided = order in ("day_first", "month_first")
    valid = is_decided | (day > 12) | (month > 12) | (day == month)
    is_swapped = order == "month_first" if is_decided else month > 12
    day, month = np.where(is_swapped, month, day), np.where(is_swapped, day, month)
    hour = np.where(equals("half", "") | (hour > 12), hour, hour % 12 + 12 * equals("half", "pm"))

    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    valid &= (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    valid &= (hour < 24) & (minute < 60) & (second <= 60) & (hours < 24)
    offset = np.where(equals("sign", "-"), -1, 1) * (hours * 60 + minutes)
    seconds = (hour * 60 + minute - offset) * 60 + second
    micros = days.astype(np.int64) * DAY_MICROS + seconds * 10**6
    micros += _whole(pc.utf8_slice_codeunits(pc.utf8_rpad(text("part"), 6, "0"), 0, 6))
    clock = pa.array(micros, WALL_CLOCK, mask=~valid)
    is_local = equals("utc", "") & equals("sign", "")
    return pc.if_else(is_local, _in_zone(clock, zone), clock.cast(INSTANT))


def _in_zone(clock: pa.Array, zone: str) -> pa.Array:
    if zone != "UTC":
        clock = pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest")
    return clock.cast(INSTANT)


def _whole(digits: pa.Array) -> np.ndarray:
    return np.asarray(
        null_unless(pc.ascii_is_decimal(digits), digits).cast(pa.int64()).fill_null(0)
    )


def _tidy(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.replace_substring_regex(text, r"[\pZ\s]+", " "))


def stem_and_unit(name: str) -> tuple[str, str | None]:
    """Splits a column's name: `order_month` has the stem `order` and the unit `month`."""
    found = _PART.fullmatch(normalised_name(name))
    return (found[1], _OTHER_NAMES.get(found[2], found[2])) if found else (name, None)


def largest_part_first(names: Sequence[str]) -> list[str]:
    """Sorts a time's columns from the largest part to the smallest, if all their names tell."""
    units = {name: stem_and_unit(name)[1] or "" for name in names}
    if len(set(units.values()) & set(UNITS)) < len(names):
        return list(names)
    return sorted(names, key=lambda name: UNITS.index(units[name]))


def joined_time(parts: Mapping[str, pa.Array]) -> pa.Array:
    """The columns of a time, by their names, as one. A row with no time of day keeps its date."""
    names = largest_part_first(list(parts))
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
        null_unless(matches(hour, ":"), hour), pc.binary_join_element_wise(hour, *rest, ":")
    )


def _two_digits(text: pa.Array) -> pa.Array:
    return pc.utf8_lpad(pc.replace_substring_regex(text, r"\.0+$", ""), 2, "0")
