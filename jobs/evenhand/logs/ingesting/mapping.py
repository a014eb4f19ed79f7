"""Settles how a log's rows become events: its columns, and how its times are written."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.source import EventColumns, Source, shared_column
from evenhand.errors import InputError
from evenhand.logs.ingesting.recognising import by_element, optional_columns, times_by_name
from evenhand.logs.reading import times
from evenhand.logs.reading.columns import Expected, describe, printable, shortened
from evenhand.logs.reading.files import File
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.time_parts import joined_time
from evenhand.logs.reading.values import as_numbers, as_text, matches
from evenhand.logs.recognising.event_types import event_roles
from evenhand.logs.recognising.questions import Question

# Raise this when the same file and settings would give other events, so that parts are made anew.
READER_VERSION = 5
# The day numbers that a spreadsheet gives to the years from 1982 to 2064.
SPREADSHEET_DAYS = (30_000, 60_000)
# Some of a log's files may lack the columns of these roles.
DISPENSABLE = ("title", "basket")


class AmbiguousTimes(InputError):
    """Only the user knows how the log's times are meant. `formats` are the likely answers."""

    def __init__(self, doubt: str, *formats: str) -> None:
        super().__init__(f"{doubt}: set source.time_format to {' or '.join(formats)}.")
        self.doubt, self.formats = doubt, formats


@dataclass(frozen=True)
class Mapping:
    """A source with its columns filled in. With a file's bytes and path, it decides the events."""

    source: Source
    zone: str
    # For a table whose times are epoch numbers of no declared unit: that of its first rows.
    usual_unit: str | None = None
    # What was recognised rather than set, as phrases for the run's summary.
    recognised: tuple[str, ...] = ()

    @property
    def time_zone(self) -> ZoneInfo:
        return ZoneInfo(self.zone)

    @property
    def columns(self) -> dict[str, str]:
        """Each role's column, as messages name it. A time in parts is `year + month + day`."""
        named = self.source.columns.model_dump(exclude_none=True)
        return named | ({"time": " + ".join(self.time_columns)} if self.time_columns else {})

    @property
    def time_columns(self) -> list[str]:
        return [name for role, name in self.source.columns.pairs() if role == "time"]

    @property
    def key(self) -> str:
        unrelated = {
            "path",
            "table",
            "url_env",
            "driver",
            "events",
            "type_weights",
            "missing_files",
            "changed_files",
        }
        settings = self.source.model_dump_json(exclude=unrelated)
        return hashlib.sha256(f"{READER_VERSION} {self.zone} {settings}".encode()).hexdigest()[:16]

    def with_event_roles(self, types: Iterable[dict[str, int]], last_day: int) -> "Mapping":
        """This mapping with a role for each type that occurs up to `last_day`.

        `types` has, for each part of the log, the first day of each type in it.
        """
        first_days: dict[str, int] = {}
        for name, day in (pair for part in types for pair in part.items() if pair[1] <= last_day):
            first_days[name] = min(day, first_days.get(name, day))
        roles = event_roles(self.source, first_days, last_day if self.source.has_times else None)
        if isinstance(roles, Question):
            raise roles.error()
        said = self.source.events.by_type() if self.source.events else {}
        unsaid = {role: [x for x in names if x.lower() not in said] for role, names in roles or ()}
        phrases = (f"{role}: {', '.join(names)}" for role, names in unsaid.items() if names)
        source = self.source.model_copy(update={"events": roles})
        return replace(self, source=source, recognised=(*self.recognised, *map(printable, phrases)))

    def open(self, file: File) -> Table:
        names = [name for _, name in self.source.columns.pairs()]
        ids = [self.columns[role] for role in ("item", "user") if role in self.columns]
        return Table(file, self.source, "source", Expected(names, ids))

    def names_in(self, table: Table) -> list[str]:
        """The mapped columns as that file spells them."""
        pairs = () if table.is_blank else self.source.columns.pairs()
        return [
            table.column(name, f"source.columns.{role}")
            for role, name in pairs
            if role not in DISPENSABLE or table.may_have(name)
        ]

    def time_cells(self, rows: Rows, table: Table) -> pa.Array:
        """The time column as the file has it, or its parts put together."""
        names = [table.column(name, "source.columns.time") for name in self.time_columns]
        return joined_time({name: rows.columns[name] for name in names})

    def instants(self, cells: pa.Array) -> pa.Array:
        """Reads the cells as instants, null where one holds no time that an event can have."""
        time_format = self.source.time_format
        return times.plausible(times.read_times(cells, time_format, self.zone), time_format)


def settle(source: Source, zone: str, files: Sequence[File]) -> Mapping:
    """Works out what `source` leaves unset, from the first files that show it."""
    start, first = _first_usable(Mapping(source, zone), files)
    files = files[start:]
    mapping = Mapping(source.model_copy(update={"columns": _columns(first, source)}), zone)
    if source.type_weights and not mapping.source.columns.type:
        raise InputError("source.type_weights needs source.columns.type, the column of the types.")
    for role, name in source.columns.pairs():
        if role in DISPENSABLE and not (first.find(name) or _any_has(name, mapping, files)):
            raise first.lacks(name, f"source.columns.{role}")
    if source.time_format:
        return mapping
    time_format = settle_time_format(mapping, files)
    if time_format == "seconds":
        raise InputError(
            f"Column {mapping.columns['time']} has small numbers, which are no times: set "
            "source.columns.time to another column, or source.time_format to none if there is none."
        )
    return Mapping(mapping.source.model_copy(update={"time_format": time_format}), zone)


def refuse_lost_roles(source: Source, mapping: Mapping, earlier: Sequence[File]) -> None:
    """Stops where overwritten files had values or types, found by name, that the new ones lack.

    Otherwise their ratings would silently become plain events.
    """
    if source.columns.pairs() or not earlier:
        return
    try:
        _, table = _first_usable(mapping, earlier)
        before = _columns(table, source)
    except InputError:
        return  # Ingest reports the copies that it cannot read.
    for role, name in before.pairs():
        if role in ("value", "type") and role not in mapping.columns:
            raise InputError(
                f"{table.file.path} no longer has the column {name}, which gave the {role}s of its "
                "earlier events. Export it again, or do without it by naming the other columns in "
                "source.columns."
            )


def _first_usable(mapping: Mapping, files: Sequence[File]) -> tuple[int, Table]:
    """The position and table of the first file that has rows and the columns that are named.

    Ingest reports the files before it that it cannot read, unless the run may do without them.
    """
    problem = None
    for position, file in enumerate(files):
        try:
            for table in tables_with_rows(mapping, [file]):
                for role, name in mapping.source.columns.pairs():
                    if role in ("user", "item", "time") and not table.find(name):
                        raise table.lacks(name, f"source.columns.{role}")
                return position, table
        except InputError as error:
            problem = problem or error
    raise problem or InputError(f"{mapping.source.address} has no rows.")


def tables_with_rows(mapping: Mapping, files: Sequence[File]) -> Iterator[Table]:
    tables = map(mapping.open, files)
    return (table for table in tables if next(table.read(table.header[:1], sample=True), None))


def settle_time_format(mapping: Mapping, files: Sequence[File]) -> str | None:
    """Works out `source.time_format` from the log's first times.

    Returns None where each value speaks for itself, as ISO times and epoch numbers do, and
    `seconds` for numbers that are too small to be times.
    """
    name = mapping.columns["time"]

    def blocks(sample: bool) -> Iterator[pa.Array]:
        for table in tables_with_rows(mapping, files):
            names = [table.column(own, "source.columns.time") for own in mapping.time_columns]
            for rows in table.read(names, sample=sample):
                text = as_text(mapping.time_cells(rows, table)).drop_null()
                yield text.filter(pc.invert(matches(text, times.ZERO)))

    text = next(blocks(sample=True))
    if not len(text):
        return None
    where = f"Column {name} has times such as {shortened(text[0].as_py(), 40)}"
    if times.is_numbered_date(text).true_count * 2 > len(text):
        orders = next(filter(None, map(times.day_orders, blocks(sample=False))), set())
        if len(orders) != 1:
            raise AmbiguousTimes(
                f"{where}, where day and month could be either way round",
                "day_first",
                "month_first",
            )
        if orders == {"day_first"} and matches(text, r"^\d\d-\d\d-\d\d(\D|$)").true_count:
            raise AmbiguousTimes(
                f"{where}, where the year could be first or last",
                "day_first",
                _year_first(text[0].as_py()),
            )
        return orders.pop()
    numbers = as_numbers(text, ",").drop_null()
    readable = times.read_times(text, None, "UTC").drop_null()
    if len(readable) or len(numbers) < len(text):
        return None
    lowest, highest = pc.min_max(numbers).as_py().values()
    if SPREADSHEET_DAYS[0] <= lowest <= highest <= SPREADSHEET_DAYS[1]:
        raise AmbiguousTimes(
            f"{where}, which could be a spreadsheet's day numbers", "spreadsheet", "none"
        )
    return "seconds"


def _any_has(name: str, mapping: Mapping, files: Sequence[File]) -> bool:
    for file in reversed(files):
        # Ingest reports a file that cannot be read, unless the run may do without it.
        with contextlib.suppress(InputError):
            if mapping.open(file).find(name):
                return True
    return False


def _year_first(example: str) -> str:
    """The pattern of a time such as 24-01-15 10:30."""
    fields = iter("ymdHMSf")
    return re.sub(r"\d+", lambda _: f"%{next(fields, 'f')}", shortened(example, 40))


def _columns(table: Table, source: Source) -> EventColumns:
    """The columns that `source` names, and for the other roles those that no role has yet."""
    given = source.columns.pairs()
    columns, taken = source.columns.model_dump(exclude_none=True), [name for _, name in given]
    for role in ("user", "item", "time") if source.has_times else ("user", "item"):
        if role in columns:
            continue
        if role == "time":
            found = times_by_name(table, taken)
        else:
            found = [(name,) for name in table.candidates(role, taken)]
        if len(found) != 1:
            raise _undecided(role, table, found)
        columns[role], taken = found[0] if len(found[0]) > 1 else found[0][0], [*taken, *found[0]]
    if not given or table.format in ("movielens", "netflix"):
        ids = [columns["item"], columns["user"]]
        columns = optional_columns(by_element(table, ids), taken, table.find(ids[0])) | columns
    settled = EventColumns(**columns)
    _check_roles(settled, table)
    return settled


def _undecided(role: str, table: Table, found: list[tuple[str, ...]]) -> InputError:
    options = " or ".join(" + ".join(names) for names in found)
    choice = f"it could be {options}" if found else describe(table.header)
    without = " For a log without times, set source.time_format to none."
    return InputError(
        f"Set source.columns.{role} to the {role} column of {table.file.path}: {choice}."
        + (without if role == "time" and not found else "")
    )


def _check_roles(columns: EventColumns, table: Table) -> None:
    """Refuses two roles for one column, also where they spell it differently, as ID and id."""
    spelled = [(role, table.find(name) or name) for role, name in columns.pairs()]
    if clash := shared_column(spelled):
        raise InputError(f"source.columns: {clash}.")
