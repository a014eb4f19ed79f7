"""Anyone's files or tables of events, lists and items, as the tables that the API takes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.config.origin import Dialect, Origin
from evenhand.config.source import EventColumns, ItemColumns, Items, Source
from evenhand.errors import InputError
from evenhand.limits import MAX_ITEMS
from evenhand.logs.ingesting.mapping import Mapping as LogMapping
from evenhand.logs.ingesting.mapping import settle_time_format
from evenhand.logs.items import read_items
from evenhand.logs.reading.columns import candidates, describe, loose
from evenhand.logs.reading.files import File, list_files
from evenhand.logs.reading.ids import as_ids, id_faults
from evenhand.logs.reading.published import open_items
from evenhand.logs.reading.reader import Rows, Span
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.times import read_times
from evenhand.logs.warehouse.log import SAMPLE_ROWS
from evenhand.logs.warehouse.naming import origin_settings
from evenhand.logs.warehouse.snapshots import Snapshot, open_snapshot
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.sizing import cores

TYPES = {"user": "string", "item": "string", "time": "long", "rank": "double", "score": "double"}
ITEM_ROLES = ("item", "title", "category", "lat", "lon")
ORDER_NAMES = {
    "rank": ("rank", "position", "pos"),
    "score": ("score", "prediction", "relevance", "rating"),
}


@dataclass(frozen=True)
class Files:
    """Reads files or tables of events, lists and items.

    `named` gives a role's column, in those that have it. Other columns are recognised.
    """

    start_spark: Callable[[], SparkSession]
    named: Mapping[str, str]
    time_format: str | None = None
    _opened: dict[str, tuple[Snapshot, File]] = field(default_factory=dict)

    @cached_property
    def spark(self) -> SparkSession:
        return self.start_spark()

    def check(self, paths: Sequence[str]) -> None:
        """Raises unless every path names something, and every named column is in one of them."""
        tables = [self._first_table(path) for path in paths]
        for role, name in self.named.items():
            if not any(table.find(name) for table in tables):
                raise InputError(f"--column {role}={name}: none of the files has such a column.")

    def events(self, path: str) -> DataFrame:
        files, roles = self._open(path, "time")
        return self._read(path, _Reading(files, roles, self._time_format(path, files, roles)))

    def lists(self, path: str) -> DataFrame:
        files, roles = self._open(path, "rank", "score")
        if len(roles) == 2:
            raise InputError(
                f"{path} has no rank or score to order lists by; name one with --column score=NAME."
            )
        return self._read(path, _Reading(files, roles))

    def items(self, path: str) -> pd.DataFrame:
        """Reads an items file, with every role that its header shows."""
        table = self._first_table(path)
        roles = {role: self._column(table, role) for role in ITEM_ROLES}
        if not (roles["lat"] and roles["lon"]):
            roles |= {"lat": None, "lon": None}
        settings = Items(**origin_settings(path), columns=ItemColumns(**roles))
        opened = self._snapshot(path)
        return read_items(settings, opened[0].first_rows(MAX_ITEMS + 1) if opened else None)

    def _snapshot(self, path: str) -> tuple[Snapshot, File] | None:
        """If the path names a table: that table, and its first rows."""
        origin = Origin(**origin_settings(path))
        if origin.is_table and path not in self._opened:
            snapshot = open_snapshot(self.spark, origin)
            self._opened[path] = snapshot, snapshot.first_rows(SAMPLE_ROWS)
        return self._opened.get(path)

    def _listed(self, path: str) -> list[File]:
        opened = self._snapshot(path)
        if files := [opened[1]] if opened else list_files(path).files():
            return files
        raise InputError(f"There is no file at {path}.")

    def _first_table(self, path: str) -> Table:
        try:
            return open_items(self._listed(path)[0], Items(**origin_settings(path)))
        except InputError as error:
            # There is no pipeline file here in which to follow that advice.
            raise InputError(re.sub(r", or set items\.encoding \(.*\)", "", str(error))) from None

    def _open(self, path: str, *optional: str) -> tuple[list[File], dict[str, str]]:
        files = self._listed(path)
        tables = (Table(file, Dialect(), None) for file in files)
        table = next((table for table in tables if not table.is_blank), None)
        if table is None:
            raise InputError(f"{path} has no rows.")
        roles = {role: self._column(table, role) for role in ("user", "item", *optional)}
        for role in ("user", "item"):
            if not roles[role]:
                raise InputError(
                    f"Name the {role} column of {path} with --column {role}=NAME; "
                    f"{describe(table.header)}."
                )
        return files, {role: name for role, name in roles.items() if name}

    def _column(self, table: Table, role: str) -> str | None:
        if role in self.named and (name := table.find(self.named[role])):
            return name
        if role in ORDER_NAMES:
            return next((x for y in ORDER_NAMES[role] for x in table.header if loose(x) == y), None)
        found = candidates(table.header, role)
        return found[0] if len(found) == 1 else None

    def _time_format(self, path: str, files: list[File], roles: dict[str, str]) -> str | None:
        if self.time_format or "time" not in roles:
            return self.time_format
        source = Source(path=path, columns=EventColumns(time=roles["time"]))
        try:
            return settle_time_format(LogMapping(source, "UTC"), files)
        except InputError as error:
            raise InputError(str(error).replace("source.time_format", "--time-format")) from None

    def _read(self, path: str, reading: "_Reading") -> DataFrame:
        schema = ", ".join([*(f"{role} {TYPES[role]}" for role in reading.roles), "error string"])
        if opened := self._snapshot(path):
            table = opened[0].frame.select(opened[0].columns_behind(reading.roles.values()))
            rows = map_partitions(
                table, partial(replace(reading, files=()).of_a_table, path), schema
            )
        else:
            pieces = reading.pieces()
            tasks = min(len(pieces), 4 * cores(self.spark))
            numbers = self.spark.range(len(pieces), numPartitions=tasks)
            rows = map_partitions(numbers, partial(reading.of_pieces, pieces), schema)
        if errors := rows.persist().selectExpr("min(error)").collect()[0][0]:
            raise InputError(errors)
        return rows.drop("error")


@dataclass(frozen=True)
class _Reading:
    files: Sequence[File]
    roles: dict[str, str]
    time_format: str | None = None

    def pieces(self) -> list[tuple[File, Span]]:
        return [
            (file, span) for file in self.files for span in Table(file, Dialect(), None).spans()
        ]

    def of_pieces(
        self, pieces: list[tuple[File, Span]], numbers: Iterator[Block]
    ) -> Iterator[Columns]:
        for number in (number for block in numbers for number in block["id"]):
            yield from self._blocks(*pieces[number])

    def of_a_table(self, name: str, blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            yield from self._blocks(File.holding(name, pa.Table.from_batches([block.batch])), None)

    def _blocks(self, file: File, span: Span | None) -> Iterator[Columns]:
        """Reads a piece of a file. An error comes as a row, which spares it Spark's stack trace."""
        try:
            table = Table(file, Dialect(), None)
            if table.is_blank:
                return
            names = {
                x: table.column(name, "the first file has it") for x, name in self.roles.items()
            }
            for rows in table.read(list(names.values()), span):
                columns = {
                    role: self._cells(rows, table, role, name) for role, name in names.items()
                }
                yield columns | {"error": pa.nulls(len(rows))}
        except InputError as error:
            yield dict.fromkeys(self.roles, pa.nulls(1)) | {"error": pa.array([str(error)])}

    def _cells(self, rows: Rows, table: Table, role: str, name: str) -> pa.Array:
        if problems := rows.problem.drop_null():
            raise _unusable(table, str(problems[0]))
        if role in ("user", "item"):
            ids = as_ids(rows.columns[name])
            for where, reason in id_faults(rows.columns[name], ids, name):
                if where.true_count:
                    raise _unusable(table, reason)
            return ids
        if role == "time":
            return read_times(rows.columns[name], self.time_format, "UTC").cast(pa.int64())
        numbers = rows.numbers(name, table.decimal)
        if numbers.null_count and (role == "rank" or "rank" not in self.roles):
            raise _unusable(table, f"{name} is not a number")
        return numbers


def _unusable(table: Table, reason: str) -> InputError:
    """The row itself is not shown, since it holds a user's id and whatever else the file has."""
    return InputError(f"{table.file.path} has a row that cannot be used: {reason}.")
