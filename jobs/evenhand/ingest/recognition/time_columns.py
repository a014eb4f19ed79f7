"""Finds the columns that hold a log's times, and how those are written."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InputError
from evenhand.ingest.readers import times
from evenhand.ingest.readers.column_names import describe_header, normalised_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.times import CLOCK, joined_time, stem_and_unit
from evenhand.ingest.readers.values import as_numbers, as_text, matches
from evenhand.ingest.recognition.first_rows import FirstRows
from evenhand.ingest.recognition.questions import Question

# Lengths of time, and dates that describe a user or an item rather than an event.
_NOT_WHEN = (
    r"duration|length|elapsed|spent|(run|play|watch|dwell|read|load|response)time"
    r"|birth|^dob$|signup|regist|joined|release|publi[cs]|expir|cancel|refund"
)
# Ids and amounts can be as large as epoch numbers, so a column of numbers needs such a name.
_NAME_OF_A_TIME = r"time|date|stamp|epoch|unix|when|creat|(ts|dt|dat|edat|edon)$"
# The day numbers that a spreadsheet gives to the years from 1982 to 2064.
_SPREADSHEET_DAYS = (30_000, 60_000)


def time_columns(table: TabularFile, taken: Collection[str]) -> tuple[str, ...] | Question:
    """The time's column or its parts: by name and cells, else by cells, else by name."""
    free = [
        x for x in table.header if x not in taken and not re.search(_NOT_WHEN, normalised_name(x))
    ]
    clocks, parts = _clocks(table, free), _date_in_parts(table, free)
    others = [name for name in table.header if name not in free]
    named = table.columns_named_like("time", [*others, *clocks])
    if parts and set(named) <= set(parts):
        return _with_time_of_day(table, parts, free)
    # With no other, a `watch_time` may yet be when something was watched.
    named = named or [
        x for x in table.columns_named_like("time", taken) if normalised_name(x).endswith("time")
    ]
    dates = [name for name, cells in table.first_cells(named) if _holds_times(cells)]
    if not dates and named and getattr(table.dialect, "time_format", None):
        dates = named
    dates = dates or [
        name
        for name, cells in table.first_cells(free)
        # A name that is itself a time is the first row of a file without a header.
        if _holds_times(cells) and not _holds_times(pa.array([name]))
        if re.search(_NAME_OF_A_TIME, normalised_name(name))
        or not times.is_number(as_text(cells)).true_count
    ]
    dates = dates or [name for name, cells in table.first_cells(named) if not _are_small(cells)]
    found = [_with_time_of_day(table, (name,), free) for name in dates]
    if len(found) == 1:
        return found[0]
    if found:
        doubt = f"The time could be {' or '.join(' + '.join(names) for names in found)}."
        return Question("columns.time", doubt, found)
    seen = f"{named[0]} has small numbers" if named else describe_header(table.header)
    doubt = (
        f"No column of {table.file.path} seems to hold times: {seen}. Name it in "
        "source.columns.time, or for a log without times, set source.time_format to none."
    )
    return Question("time_format", doubt, ["none"])


def time_format(first: FirstRows, names: Sequence[str]) -> str | Question | None:
    """How the times in these columns are written, or None if each is readable by itself."""

    def blocks(whole: bool) -> Iterator[pa.Array]:
        for cells in first.blocks(names, whole):
            text = as_text(joined_time(cells)).drop_null()
            yield text.filter(pc.invert(matches(text, times.ZERO_TIME)))

    text = next(filter(len, blocks(whole=False)), pa.array([], pa.string()))
    if not len(text):
        return None
    # The column may be the wrong one, and hold anything, so only the shape of a cell is shown.
    shape = re.sub(r"\d", "9", re.sub(r"[^\d /.:,+-]", "x", text[0].as_py()[:40]))
    where = f"Column {' + '.join(names)} has times of the form {shape}"
    if len(dates := text.filter(times.is_numbered_date(text))) * 2 > len(text):
        where = f"Column {' + '.join(names)} has times such as {dates[0]}"
        orders = next(filter(None, map(times.day_orders, blocks(whole=True))), set())
        if len(orders) != 1:
            doubt = f"{where}, where day and month could be either way round."
            return Question("time_format", doubt, ["day_first", "month_first"])
        if orders == {"day_first"} and matches(text, r"^\d\d-\d\d-\d\d(\D|$)").true_count:
            fields = iter("ymdHMSf")
            year_first = re.sub(r"9+", lambda _: f"%{next(fields, 'f')}", shape).replace("x", "T")
            doubt = f"{where}, where the year could be first or last."
            return Question("time_format", doubt, ["day_first", year_first])
        return orders.pop()
    if any(len(times.read_times(own, None, "UTC").drop_null()) for own in blocks(whole=False)):
        return None
    if _are_small(text):
        raise InputError(
            f"Column {names[0]} has small numbers, which are no times: set source.columns.time to "
            "another column, or source.time_format to none if there is none."
        )
    if times.is_number(pc.replace_substring(text, ",", ".")).true_count:
        doubt = f"{where}, which could be a spreadsheet's day numbers."
        return Question("time_format", doubt, ["spreadsheet", "none"])
    return Question("time_format", f"{where}, which need a pattern.", ["%d/%m/%Y %H:%M"])


def usual_time_format(table: TabularFile, names: Sequence[str]) -> str | None:
    """`iso` or the unit of epoch numbers, if the first times are all of that kind."""
    cells = joined_time(dict(table.first_cells([table.column(name, "") for name in names])))
    text = as_text(cells).drop_null()
    if pa.types.is_temporal(cells.type) or not len(text):
        return None
    if matches(text, r"^\d{4}-\d\d-\d\d").true_count * 2 > len(text):
        return "iso"
    is_epoch = times.is_number(text).false_count == 0
    return times.epoch_unit(map(float, text.to_pylist())) if is_epoch else None


def _date_in_parts(table: TabularFile, free: list[str]) -> tuple[str, ...]:
    """The columns of a year, a month and a day, if there are such."""
    parts = {stem_and_unit(name): name for name in free}
    for stem, _ in parts:
        date = tuple(filter(None, (parts.get((stem, unit)) for unit in ("year", "month", "day"))))
        if len(date) == 3 and _holds_times(_joined(table, date)):
            return date
    return ()


def _with_time_of_day(
    table: TabularFile, date: tuple[str, ...], free: list[str]
) -> tuple[str, ...]:
    """`date`, and after it the columns of its time of day, if it has none of its own."""
    dates = _joined(table, date)
    text = as_text(dates)
    is_exact = pc.or_(matches(text, r"\d:\d*[1-9]|[1-9]\d?:\d"), times.is_number(text))
    if is_exact.true_count or not _holds_times(dates):
        return date
    parts = {stem_and_unit(name): name for name in free if name not in date}
    clocks = _clocks(table, [name for name in free if name not in date])
    for stem in (stem_and_unit(date[0])[0], ""):
        if (clock := parts.get((stem, "time"))) in clocks:
            return (*date, str(clock))
        units = [parts.get((stem, unit)) for unit in ("hour", "minute", "second")]
        counted = tuple(map(str, takewhile(bool, units)))
        if counted and _holds_times(_joined(table, date + counted)):
            return date + counted
    return (*date, *clocks) if len(clocks) == 1 else date


def _clocks(table: TabularFile, free: list[str]) -> list[str]:
    """The columns that hold a time of day and no date."""
    names = [
        name
        for name in free
        if re.search(r"time|clock|hour|zeit|heure|hora", normalised_name(name))
    ]
    texts = ((name, as_text(cells).drop_null()) for name, cells in table.first_cells(names))
    return [name for name, text in texts if matches(text, CLOCK).true_count * 2 > len(text)]


def _joined(table: TabularFile, names: Sequence[str]) -> pa.Array:
    return joined_time(dict(table.first_cells(names)))


def _holds_times(cells: pa.Array) -> bool:
    """Whether most of the cells that hold anything could be the times of events."""
    text = as_text(cells)
    is_filled = pc.and_not(text.is_valid(), matches(text, times.ZERO_TIME))
    is_time = pc.or_(
        times.null_if_implausible(times.read_times(cells, "day_first", "UTC"), None).is_valid(),
        times.is_numbered_date(text),
    )
    return bool(is_time.true_count * 2 > is_filled.true_count)


def _are_small(cells: pa.Array) -> bool:
    """Whether these are numbers such as durations, which not even a spreadsheet calls days."""
    numbers = as_numbers(cells, ",").drop_null().to_numpy()
    lowest, highest = _SPREADSHEET_DAYS
    are_numbers = len(numbers) * 2 > len(as_text(cells).drop_null())
    return are_numbers and not ((numbers >= lowest) & (numbers <= highest)).all()
