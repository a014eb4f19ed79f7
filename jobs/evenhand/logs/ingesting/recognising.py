"""Finds the columns of a log whose roles the pipeline file does not name."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.logs.reading import times
from evenhand.logs.reading.columns import Expected, loose
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.time_parts import CLOCK, joined_time, stem_and_unit
from evenhand.logs.reading.values import as_numbers, as_text, matches

_LENGTH_OF_TIME = r"duration|length|elapsed|spent|(run|play|watch|dwell|read|load|response)time"
# Those, and the names of dates that describe a user or an item rather than an event.
NOT_WHEN = rf"{_LENGTH_OF_TIME}|birth|^dob$|signup|regist|joined|release|publi[cs]|expir"


def by_element(table: Table, ids: Sequence[str]) -> Table:
    """`table` with a row for each element of an array of `ids`, as its events will be read."""
    return Table(table.file, table.dialect, table.section, Expected(table.header, ids))


def optional_columns(table: Table, taken: Collection[str], item: str | None) -> dict[str, str]:
    """The value and type columns, if their names are clear and rows with an `item` fill them."""
    found = {role: table.candidates(role, taken) for role in ("value", "type")}
    names = {role: columns[0] for role, columns in found.items() if len(columns) == 1}
    if "value" in names:
        cells = first_cells(table, [names["value"]])[names["value"]]
        if item:
            # An event without items, such as a page view, has no quantity either.
            has_item = as_text(first_cells(table, [item])[item]).is_valid()
            cells = cells.filter(has_item) if has_item.true_count else cells
        # Without types, a row that lacks its value would be rejected.
        expected = len(cells) - (as_text(cells).null_count if "type" in names else 0)
        if len(as_numbers(cells, ".").drop_null()) < 0.95 * max(expected, 1):
            del names["value"]
    return names


def times_by_name(table: Table, taken: Collection[str]) -> list[tuple[str, ...]]:
    """Each column, or set of parts, whose name says that it is the time."""
    clocks = _clocks(table, taken)
    lengths = [name for name in table.header if re.search(_LENGTH_OF_TIME, loose(name))]
    named = table.candidates("time", [*taken, *clocks, *lengths])
    # With no other, a `watch_time` may yet be when something was watched.
    named = named or table.candidates("time", [*taken, *clocks])
    parts = date_in_parts(table, taken)
    if parts and set(named) <= set(parts):
        return [parts]
    return [with_time_of_day(table, (name,), taken) for name in named]


def date_in_parts(table: Table, taken: Collection[str]) -> tuple[str, ...]:
    """The columns of a year, a month and a day, and of their time of day, if there are such."""
    free = {stem_and_unit(name): name for name in free_columns(table, taken)}
    for stem, _ in free:
        date = tuple(filter(None, (free.get((stem, unit)) for unit in ("year", "month", "day"))))
        if len(date) == 3 and holds_times(joined_time(first_cells(table, date))):
            return with_time_of_day(table, date, taken)
    return ()


def with_time_of_day(
    table: Table, date: tuple[str, ...], taken: Collection[str]
) -> tuple[str, ...]:
    """`date`, and after it the columns of its time of day, if it has none of its own."""
    dates = joined_time(first_cells(table, date))
    text = as_text(dates)
    is_exact = pc.or_(matches(text, r"\d:\d*[1-9]|[1-9]\d?:\d"), times.is_number(text))
    if is_exact.true_count or not holds_times(dates):
        return date
    free = {stem_and_unit(name): name for name in free_columns(table, [*taken, *date])}
    clocks = [name for name in _clocks(table, taken) if name not in date]
    for stem in (stem_and_unit(date[0])[0], ""):
        if (clock := free.get((stem, "time"))) in clocks:
            return (*date, str(clock))
        units = [free.get((stem, unit)) for unit in ("hour", "minute", "second")]
        counted = tuple(map(str, takewhile(bool, units)))
        if counted and holds_times(joined_time(first_cells(table, date + counted))):
            return date + counted
    return (*date, *clocks) if len(clocks) == 1 else date


def holds_times(cells: pa.Array) -> bool:
    """Whether most of the cells that hold anything could be the times of events."""
    text = as_text(cells)
    is_filled = pc.and_not(text.is_valid(), matches(text, times.ZERO))
    is_time = pc.or_(
        times.plausible(times.read_times(cells, "day_first", "UTC"), None).is_valid(),
        times.is_numbered_date(text),
    )
    return bool(is_time.true_count * 2 > is_filled.true_count)


def first_cells(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    """The start of these columns, in a table that has rows."""
    rows = next(table.read(names or table.header[:1], sample=True))
    return {name: rows.columns[name] for name in names}


def free_columns(table: Table, taken: Collection[str]) -> list[str]:
    """The columns that could still be the time or a part of it."""
    used = set(map(loose, taken))
    names = (name for name in table.header if loose(name) not in used)
    return [name for name in names if not re.search(NOT_WHEN, loose(name))]


def _clocks(table: Table, taken: Collection[str]) -> list[str]:
    """The columns that hold a time of day and no date."""
    names = [
        n
        for n in free_columns(table, taken)
        if re.search(r"time|clock|hour|zeit|heure|hora", loose(n))
    ]
    texts = {name: as_text(cells).drop_null() for name, cells in first_cells(table, names).items()}
    return [name for name, text in texts.items() if matches(text, CLOCK).true_count * 2 > len(text)]
