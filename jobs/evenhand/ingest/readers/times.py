"""Reads times in their common spellings, whatever the machine's zone and locale.

Arrow's cast reads a column of ISO times, and pandas a user's own pattern. Other spellings are taken
apart by regular expressions, since pandas' `format="mixed"` is 14 times slower, and Arrow's
`strptime` reads 30/02/2024 as 1 March.

A log may also spread a time over several columns: a date or its parts, then the time of day.
"""

import contextlib
import datetime as dt
import re
from collections.abc import Mapping, Sequence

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

# The spellings are matched in lower case, with single spaces.
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_WEEKDAY = r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?:(?:[t:_]|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)? ?(?P<am_pm>[ap]m)?)? ?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?"
    # Go and JavaScript follow the offset with the zone's name.
    r"(?: [a-z]{3,5}| \(.*\))?)?$"
)
# 31/01/2024 or 1.31.24. Its `day` and `month` may have to be swapped.
_NUMBERED_DATE = rf"{_WEEKDAY}(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_CLOCK}"
# 20240131 or 20240131T100000Z.
_COMPACT_DATE = (
    r"^(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-3]\d)"
    r"(?:t?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?)?(?P<utc>z)?$"
)
_SPELLINGS = (
    # 2024/01/31
    rf"{_WEEKDAY}(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_CLOCK}",
    _NUMBERED_DATE,
    # 31 Jan 2024
    rf"{_WEEKDAY}(?P<day>\d\d?)[-/. ]*(?P<month>[a-z]{{3}})[a-z]*[-/., ]*{_YEAR}{_CLOCK}",
    # January 31st, 2024
    rf"{_WEEKDAY}(?P<month>[a-z]{{3}})[a-z]*\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}{_CLOCK}",
    _COMPACT_DATE,
)
# As C's ctime, Twitter and Foursquare write it: tue apr 03 18:00:09 +0000 2012.
_YEAR_LAST = r"^([a-z]{3} [a-z]{3} \d\d?) (\d\d:\d\d:\d\d.*) (\d{4})$"

# What the name of a column with a part of the time may end in, from the largest to the smallest.
_UNITS = ("year", "month", "day", "date", "time", "hour", "minute", "second")
_UNIT_SYNONYMS = {"dayofmonth": "day", "timeofday": "time", "hourofday": "hour", "clock": "time"}
_STEM_AND_UNIT = re.compile(rf"(.*?)({'|'.join([*_UNIT_SYNONYMS, *_UNITS])})")


def read_times(column: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Returns the column as instants in UTC, null where a cell is unreadable.

    Args:
        column: Timestamps, dates, epoch numbers or text.
        time_format: As `source.time_format`.
        zone: The zone of times that have no offset. One that its clocks show twice is the earlier.
    """
    if pa.types.is_timestamp(column.type) and column.type.tz:
        return column.cast(INSTANT, safe=False)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _in_zone(column.cast(WALL_CLOCK, safe=False), zone)
    if not pa.types.is_integer(column.type):
        column = as_text(column)
    is_pattern = "%" in (time_format or "")
    if not is_pattern:
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _cast_uniform(column, time_format, zone)
    distinct = pc.utf8_trim_whitespace(as_text(column)).dictionary_encode()
    parse = _parse_pattern if is_pattern else _parse_any_spelling
    return parse(distinct.dictionary, time_format, zone).take(distinct.indices)


def null_if_implausible(instants: pa.Array, time_format: str | None) -> pa.Array:
    """Returns the instants, with null for any that stands in for a missing time or never was one.

    Databases write the years 0001 and 1900, and a 0, a count or a duration lands in 1970.
    """
    small_seconds = EARLIEST_EPOCH if time_format == "seconds" else 365 * 86_400
    micros = instants.cast(pa.int64())
    is_small = pc.and_(pc.greater(micros, -DAY_MICROS), pc.less(micros, small_seconds * 10**6))
    is_after_1900 = pc.greater_equal(instants, dt.datetime(1901, 1, 1, tzinfo=dt.UTC))
    return null_unless(pc.and_not(is_after_1900, is_small), instants)


def wall_clock(instants: pa.Array, zone: str) -> pa.Array:
    """Returns what the clocks of `zone` show at these instants."""
    if zone == "UTC":
        return instants.cast(WALL_CLOCK)
    return pc.local_timestamp(instants.cast(pa.timestamp("us", zone)))


def is_number(text: pa.Array) -> pa.Array:
    """Marks the texts that are plain numbers. Compact dates such as 20240131 are not."""
    return pc.and_not(matches(text, PLAIN_NUMBER), matches(text, _COMPACT_DATE))


def is_numbered_date(text: pa.Array) -> pa.Array:
    """Marks dates such as 01/02/2024, which start with either the day or the month."""
    return matches(_normalised(text), _NUMBERED_DATE)


def day_orders(text: pa.Array) -> set[str]:
    """Returns which of `day_first` and `month_first` are shown by a date such as 31/01/2024."""
    fields = pc.extract_regex(_normalised(text), _NUMBERED_DATE).drop_null()
    first, second = _integers(fields.field("day")), _integers(fields.field("month"))
    shows_order = {
        "day_first": (first > 12) & (second <= 12),
        "month_first": (second > 12) & (first <= 12),
    }
    return {order for order, rows in shows_order.items() if rows.any()}


def _cast_uniform(column: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Quickly reads a column of only ISO times or only whole epoch numbers. Raises otherwise."""
    first = as_text(column.drop_null()[:1])
    if matches(first, r"^\d{4}-\d\d-\d\d.\d\d.*(Z|[+-]\d\d:?\d*)$").true_count:
        return column.cast(INSTANT)
    if matches(first, r"^\d{4}-").true_count:
        return _in_zone(column.cast(WALL_CLOCK), zone)
    numbers = column.cast(pa.int64())
    if time_format not in PER_SECOND and _may_hold_compact_dates(numbers):
        raise pa.ArrowInvalid("These numbers may be dates.")
    return _from_numbers(numbers, time_format, zone)


def _may_hold_compact_dates(numbers: pa.Array) -> bool:
    """Whether any number could be a date such as 20240131, with or without a time of day."""
    values = numbers.fill_null(0).to_numpy()
    return any(((values >= 19 * 10**n) & (values < 21 * 10**n)).any() for n in (6, 10, 12))


def _parse_pattern(text: pa.Array, pattern: str | None, zone: str) -> pa.Array:
    parsed = pd.to_datetime(text.to_pandas(), format=pattern, errors="coerce", utc=True)
    instants = pa.array(parsed).cast(INSTANT, safe=False)
    has_offset = "%z" in str(pattern).lower()
    return instants if has_offset else _in_zone(instants.cast(WALL_CLOCK), zone)


def _parse_any_spelling(text: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Reads each cell as a number, or else by the first of the `_SPELLINGS` that gives a time."""
    text = pc.replace_substring_regex(_normalised(text), _YEAR_LAST, r"\1 \3 \2")
    # A spreadsheet may have grouped the digits of an epoch number.
    is_grouped = matches(text, r"^\d{1,3}([,. ]\d{3}){2,}$")
    text = pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)
    numbers = pc.replace_substring(text, ",", ".")
    is_numeric = matches(numbers, PLAIN_NUMBER) if time_format in PER_SECOND else is_number(numbers)
    # Nanoseconds have more digits than a float holds.
    is_int64 = pc.and_(is_numeric, matches(text, r"^(\d{1,18}|[1-8]\d{18})$"))
    instants = pc.coalesce(
        _from_numbers(null_unless(is_int64, text).cast(pa.int64()), time_format, zone),
        _from_numbers(null_unless(is_numeric, numbers).cast(pa.float64()), time_format, zone),
    )
    for spelling in _SPELLINGS:
        fits = pc.and_not(matches(null_unless(instants.is_null(), text), spelling), is_numeric)
        if fits.true_count:
            fields = pc.extract_regex(text.filter(fits), spelling)
            order = time_format if spelling == _NUMBERED_DATE else "day_first"
            instants = pc.replace_with_mask(instants, fits, _from_fields(fields, order, zone))
    return instants


def _from_numbers(numbers: pa.Array, time_format: str | None, zone: str) -> pa.Array:
    """Reads a spreadsheet's day numbers, or epoch numbers in the unit that is set or else fits."""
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
            scaled = values[fits]
            scaled = scaled // 1000 if unit == "nanoseconds" else scaled * (10**6 // per_second)
            micros[fits] = np.rint(scaled) if scaled.dtype.kind == "f" else scaled
    return pa.array(micros, INSTANT, mask=micros < 0)


def _from_fields(fields: pa.StructArray, order: str | None, zone: str) -> pa.Array:
    """Builds instants from the groups of a spelling.

    Unless `order` is `day_first` or `month_first`, a date that fits both ways round is null.
    """
    groups = {field.name: fields.field(field.name) for field in fields.type}

    def text(name: str) -> pa.Array:
        return groups.get(name, pa.repeat("", len(fields)))

    def equals(name: str, value: str) -> np.ndarray:
        return np.asarray(pc.equal(text(name), value))

    year, month, day = (_integers(text(name)) for name in ("year", "month", "day"))
    hour, minute, second = (_integers(text(name)) for name in ("hour", "minute", "second"))
    offset_hours, offset_minutes = map(_integers, (text("offset_hours"), text("offset_minutes")))
    month = month + np.asarray(pc.index_in(text("month"), pa.array(["", *_MONTHS])).fill_null(0))
    is_short_year = np.asarray(pc.binary_length(text("year"))) == 2
    year = year + is_short_year * np.where(year < 70, 2000, 1900)
    has_order = order in ("day_first", "month_first")
    is_valid = has_order | (day > 12) | (month > 12) | (day == month)
    is_swapped = order == "month_first" if has_order else month > 12
    day, month = np.where(is_swapped, month, day), np.where(is_swapped, day, month)
    is_24_hours = equals("am_pm", "") | (hour > 12)
    hour = np.where(is_24_hours, hour, hour % 12 + 12 * equals("am_pm", "pm"))

    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_valid &= (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_valid &= (hour < 24) & (minute < 60) & (second <= 60) & (offset_hours < 24)
    offset = np.where(equals("sign", "-"), -1, 1) * (offset_hours * 60 + offset_minutes)
    seconds = (hour * 60 + minute - offset) * 60 + second
    micros = days.astype(np.int64) * DAY_MICROS + seconds * 10**6
    micros += _integers(pc.utf8_slice_codeunits(pc.utf8_rpad(text("fraction"), 6, "0"), 0, 6))
    clock = pa.array(micros, WALL_CLOCK, mask=~is_valid)
    is_local = equals("utc", "") & equals("sign", "")
    return pc.if_else(is_local, _in_zone(clock, zone), clock.cast(INSTANT))


def _in_zone(clock: pa.Array, zone: str) -> pa.Array:
    if zone != "UTC":
        clock = pc.assume_timezone(clock, zone, ambiguous="earliest", nonexistent="latest")
    return clock.cast(INSTANT)


def _integers(text: pa.Array) -> np.ndarray:
    """Reads digits, and gives 0 for any other text."""
    return np.asarray(null_unless(pc.ascii_is_decimal(text), text).cast(pa.int64()).fill_null(0))


def _normalised(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.replace_substring_regex(text, r"[\pZ\s]+", " "))


def joined_time(parts: Mapping[str, pa.Array]) -> pa.Array:
    """Joins the columns of a time, keyed by their names, into one that `read_times` reads.

    A row with no time of day keeps its date.
    """
    names = largest_part_first(list(parts))
    if len(names) == 1:
        return parts[names[0]]
    texts = [as_text(parts[name]) for name in names]
    has_whole_date = len(names) == 2 or stem_and_unit(names[1])[1] == "hour"
    date = _bare_date(texts[0]) if has_whole_date else _date_from_parts(*texts[:3])
    date_parts = 1 if has_whole_date else 3
    if len(names) == date_parts:
        return date
    clock = _time_of_day(texts[date_parts:], stem_and_unit(names[date_parts])[1] == "hour")
    return pc.coalesce(pc.binary_join_element_wise(date, clock, " "), date)


def stem_and_unit(name: str) -> tuple[str, str | None]:
    """Splits a column's name: `order_month` has the stem `order` and the unit `month`."""
    match = _STEM_AND_UNIT.fullmatch(normalised_name(name))
    return (match[1], _UNIT_SYNONYMS.get(match[2], match[2])) if match else (name, None)


def largest_part_first(names: Sequence[str]) -> list[str]:
    """Sorts a time's columns from the largest part to the smallest, if all their names tell."""
    units = {name: stem_and_unit(name)[1] or "" for name in names}
    if len(set(units.values()) & set(_UNITS)) < len(names):
        return list(names)
    return sorted(names, key=lambda name: _UNITS.index(units[name]))


def _bare_date(text: pa.Array) -> pa.Array:
    """Drops the midnight that databases add to a date, and puts dashes in 20240131."""
    text = pc.replace_substring_regex(text, r"[ T]0?0:00(:00(\.0+)?)?Z?$", "")
    return pc.replace_substring_regex(text, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")


def _date_from_parts(year: pa.Array, month: pa.Array, day: pa.Array) -> pa.Array:
    year = pc.replace_substring_regex(_two_digits(year), r"^[7-9]\d$", r"19\0")
    year = pc.replace_substring_regex(year, r"^\d\d$", r"20\0")
    by_name = pc.index_in(pc.utf8_slice_codeunits(pc.utf8_lower(month), 0, 3), pa.array(_MONTHS))
    month = pc.coalesce(pc.add(by_name, 1).cast(pa.string()), month)
    return pc.binary_join_element_wise(year, _two_digits(month), _two_digits(day), "-")


def _time_of_day(parts: list[pa.Array], starts_with_hour: bool) -> pa.Array:
    if len(parts) == 1 and not starts_with_hour:
        return pc.replace_substring_regex(parts[0], r"^(\d\d)(\d\d)(\d\d)$", r"\1:\2:\3")
    hour, *smaller = map(_two_digits, parts)
    smaller = [part.fill_null("00") for part in smaller] or ["00"]
    # A column called `hour` may hold the whole time of day.
    return pc.if_else(matches(hour, ":"), hour, pc.binary_join_element_wise(hour, *smaller, ":"))


def _two_digits(text: pa.Array) -> pa.Array:
    return pc.utf8_lpad(pc.replace_substring_regex(text, r"\.0+$", ""), 2, "0")
