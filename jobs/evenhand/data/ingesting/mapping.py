"""Settles how a log's rows become events: its columns, and how its times are written."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.config.source import EventColumns, Source
from evenhand.data.reading import times
from evenhand.data.reading.columns import Expected, describe, shortened
from evenhand.data.reading.files import File
from evenhand.data.reading.table import Table
from evenhand.data.reading.values import as_numbers, as_text, matches
from evenhand.errors import InputError

# Raise this when the same file and settings would give other events, so that parts are made anew.
READER_VERSION = 4
REQUIRED_ROLES = ("user", "item", "time")
# The day numbers that a spreadsheet gives to the years from 1982 to 2064.
SPREADSHEET_DAYS = (30_000, 60_000)


class AmbiguousTimes(InputError):
    """Only the user knows how the log's times are meant."""


@dataclass(frozen=True)
class Mapping:
    """A source with its columns filled in. With a file's bytes and path, it decides the events."""

    source: Source
    zone: str

    @property
    def columns(self) -> dict[str, str]:
        return self.source.columns.model_dump(exclude_none=True)

    @property
    def key(self) -> str:
        unrelated = {"path", "type_weights", "missing_files", "changed_files"}
        settings = self.source.model_dump_json(exclude=unrelated)
        return hashlib.sha256(f"{READER_VERSION} {self.zone} {settings}".encode()).hexdigest()[:16]

    def open(self, file: File) -> Table:
        names = [name for _, name in self.source.columns.pairs()]
        ids = [self.columns[role] for role in ("item", "user") if role in self.columns]
        return Table(file, self.source, "source", Expected(names, ids))

    def names_in(self, table: Table) -> list[str]:
        """The mapped columns as that file spells them."""
        roles = () if table.is_blank else self.columns.items()
        return [table.column(name, f"source.columns.{role}") for role, name in roles]


def settle(source: Source, zone: str, files: Sequence[File]) -> Mapping:
    """Works out what `source` leaves unset, from the first files that show it."""
    first = next(tables_with_rows(Mapping(source, zone), files), None)
    if first is None:
        raise InputError(f"{source.path} has no rows.")
    source = source.model_copy(update={"columns": _columns(first, source)})
    if source.type_weights and not source.columns.type:
        raise InputError("source.type_weights needs source.columns.type, the column of the types.")
    time_format = source.time_format or settle_time_format(Mapping(source, zone), files)
    return Mapping(source.model_copy(update={"time_format": time_format}), zone)


def tables_with_rows(mapping: Mapping, files: Sequence[File]) -> Iterator[Table]:
    tables = map(mapping.open, files)
    return (table for table in tables if next(table.read(table.header[:1], sample=True), None))


def settle_time_format(mapping: Mapping, files: Sequence[File]) -> str | None:
    """None where each value speaks for itself, as ISO times and epoch numbers do."""
    name = mapping.columns["time"]

    def blocks(sample: bool) -> Iterator[pa.Array]:
        for table in tables_with_rows(mapping, files):
            column = table.column(name, "source.columns.time")
            for rows in table.read([column], sample=sample):
                yield as_text(rows.columns[column]).drop_null()

    text = next(blocks(sample=True))
    if not len(text):
        return None
    where = f"Column {name} has times such as {shortened(text[0].as_py(), 40)}"
    if times.is_numbered_date(text).true_count * 2 > len(text):
        orders = next(filter(None, map(times.day_orders, blocks(sample=False))), set())
        if len(orders) != 1:
            raise AmbiguousTimes(
                f"{where}, where day and month could be either way round: "
                "set source.time_format to day_first or month_first."
            )
        if orders == {"day_first"} and matches(text, r"^\d\d-\d\d-\d\d(\D|$)").true_count:
            raise AmbiguousTimes(
                f"{where}, where the year could be first or last: set source.time_format to "
                "day_first, or to a pattern such as '%y-%m-%d %H:%M'."
            )
        return orders.pop()
    numbers = as_numbers(text, ",").drop_null()
    readable = times.read_times(text, None, "UTC").drop_null()
    if len(readable) or len(numbers) < len(text):
        return None
    lowest, highest = pc.min_max(numbers).as_py().values()
    if SPREADSHEET_DAYS[0] <= lowest <= highest <= SPREADSHEET_DAYS[1]:
        raise AmbiguousTimes(
            f"{where}, which could be a spreadsheet's day numbers: "
            "set source.time_format to spreadsheet or seconds."
        )
    return "seconds"


def _columns(table: Table, source: Source) -> EventColumns:
    columns = source.columns.model_dump(exclude_none=True)
    for role, name in columns.items():
        if role in REQUIRED_ROLES and not table.find(name):
            raise table.lacks(name, f"source.columns.{role}")
    if not columns or table.format in ("movielens", "netflix"):
        columns = optional_columns(table) | columns
    for role in REQUIRED_ROLES if source.has_times else ("user", "item"):
        found = [columns[role]] if role in columns else table.candidates(role)
        if len(found) != 1:
            choice = f"it could be {' or '.join(found)}" if found else describe(table.header)
            raise InputError(
                f"Set source.columns.{role} to the {role} column of {table.file.path}: {choice}."
            )
        columns[role] = found[0]
    if columns["user"] == columns["item"]:
        raise InputError(f"source.columns: user and item are both {columns['user']}.")
    return EventColumns(**columns)


def optional_columns(table: Table) -> dict[str, str]:
    """The value and type columns, if their names are clear and the file fills them."""
    found = {role: table.candidates(role) for role in ("value", "type")}
    names = {role: columns[0] for role, columns in found.items() if len(columns) == 1}
    if "value" in names:
        cells = next(table.read([names["value"]], sample=True)).columns[names["value"]]
        # Without types, a row that lacks its value would be rejected.
        expected = len(cells) - (as_text(cells).null_count if "type" in names else 0)
        if len(as_numbers(cells, ".").drop_null()) < 0.95 * max(expected, 1):
            del names["value"]
    return names
