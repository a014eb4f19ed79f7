"""Anyone's files or tables of events, lists and items, as the tables that the API takes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.config.load import validated
from evenhand.errors import InputError
from evenhand.ingest.items import AmbiguousColumn, read_items_file
from evenhand.ingest.readers.base import Rows, Span
from evenhand.ingest.readers.column_names import attribute_column, normalised_name
from evenhand.ingest.readers.files import File, list_files
from evenhand.ingest.readers.tabular_file import TabularFile, open_items_file
from evenhand.ingest.readers.times import joined_time, read_times
from evenhand.ingest.readers.values import as_ids, id_faults
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.settings import (
    NONE,
    Dialect,
    ItemColumns,
    ItemsSettings,
    Origin,
    SourceSettings,
)
from evenhand.ingest.sources.snapshots import Snapshot, open_snapshot
from evenhand.ingest.sources.table import SAMPLE_ROWS
from evenhand.ingest.sources.table_names import origin_settings
from evenhand.limits import MAX_ITEMS
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.tasks import cores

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
        files, source = self._recognised(path, has_times=True)
        roles = {role: name for role, name in source.columns.pairs() if role in ("user", "item")}
        parts = source.columns.names_of("time")
        rows = self._read(path, _Reading(files, roles, parts, source.time_format))
        return rows.withColumn("time", F.timestamp_micros("time")) if parts else rows

    def lists(self, path: str) -> DataFrame:
        files, source = self._recognised(path, has_times=False)
        table = _first_with_rows(path, files)
        order = {role: name for role in ORDER_NAMES if (name := self._order_column(table, role))}
        if not order:
            raise InputError(
                f"{path} has no rank or score to order lists by; name one with --column score=NAME."
            )
        return self._read(path, _Reading(files, dict(source.columns.pairs()) | order))

    def items(self, path: str) -> pd.DataFrame:
        """An items file's columns under their own headers, and also under their roles."""
        named = self._named_in(self._first_table(path), ITEM_ROLES)
        columns = validated(ItemColumns, named | {"available": NONE, "status": NONE}, "--column")
        settings = ItemsSettings(**origin_settings(path), columns=columns)
        opened = self._snapshot(path)
        try:
            found = read_items_file(settings, opened and opened[0].first_rows(MAX_ITEMS + 1))
        except AmbiguousColumn as error:
            raise InputError(f"{error.doubt} Name it with --column {error.role}=NAME.") from None
        prefix, items = attribute_column(""), found.items.rename(columns={"id": "item"})
        headers = {name.removeprefix(prefix): items[name] for name in items if prefix in name}
        return pd.DataFrame(headers | {role: items[role] for role in ITEM_ROLES if role in items})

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

    def _first_table(self, path: str) -> TabularFile:
        try:
            return open_items_file(self._listed(path)[0], ItemsSettings(**origin_settings(path)))
        except InputError as error:
            # There is no pipeline file here in which to follow that advice.
            raise InputError(re.sub(r", or set items\.encoding \(.*\)", "", str(error))) from None

    def _recognised(self, path: str, has_times: bool) -> tuple[list[File], SourceSettings]:
        """The files at `path`, and their user, item and perhaps time, as a run recognises them."""
        files = self._listed(path)
        table = _first_with_rows(path, files)
        named = self._named_in(table, ("user", "item", "time") if has_times else ("user", "item"))
        columns = named | dict.fromkeys(("value", "type", "status", "title", "basket"), NONE)
        time_format = self.time_format if has_times else NONE
        settings = {"columns": columns, "time_format": time_format, "item_separator": NONE}
        found = recognise_log(
            validated(SourceSettings, origin_settings(path) | settings, "--column"), files
        )
        for question in found.questions:
            role = question.key.removeprefix("columns.")
            if role in ("user", "item", "time"):
                raise InputError(f"{path}: {question.text} Name it with --column {role}=NAME.")
            if question.key == "header":
                raise InputError(f"{question.text} Add a first row with the columns' names.")
            if question.key == "time_format" and found.source.columns.time:
                formats = " or ".join(question.answers)
                raise InputError(f"{path}: {question.text} Give --time-format {formats}.")
        return files, found.source

    def _named_in(self, table: TabularFile, roles: Sequence[str]) -> dict[str, str]:
        """The columns that were named for these roles, as far as this table has them."""
        names = {role: table.find(self.named[role]) for role in roles if role in self.named}
        return {role: name for role, name in names.items() if name}

    def _order_column(self, table: TabularFile, role: str) -> str | None:
        usual = (
            name
            for word in ORDER_NAMES[role]
            for name in table.header
            if normalised_name(name) == word
        )
        return self._named_in(table, [role]).get(role) or next(usual, None)

    def _read(self, path: str, reading: "_Reading") -> DataFrame:
        schema = ", ".join([*(f"{role} {TYPES[role]}" for role in reading.outputs), "error string"])
        if opened := self._snapshot(path):
            table = opened[0].frame.select(opened[0].columns_behind(reading.names))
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
    # The time's column, or its parts.
    time_columns: Sequence[str] = ()
    time_format: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.roles.values(), *self.time_columns]

    @property
    def outputs(self) -> list[str]:
        return [*self.roles, *(["time"] if self.time_columns else [])]

    def pieces(self) -> list[tuple[File, Span | None]]:
        return [
            (file, span)
            for file in self.files
            for span in TabularFile(file, Dialect(), None).spans()
        ]

    def of_pieces(
        self, pieces: list[tuple[File, Span | None]], numbers: Iterator[Block]
    ) -> Iterator[Columns]:
        for number in (number for block in numbers for number in block["id"]):
            yield from self._blocks(*pieces[number])

    def of_a_table(self, name: str, blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            yield from self._blocks(
                File.from_rows(name, pa.Table.from_batches([block.batch])), None
            )

    def _blocks(self, file: File, span: Span | None) -> Iterator[Columns]:
        """Reads a piece of a file. An error comes as a row, which spares it Spark's stack trace."""
        try:
            table = TabularFile(file, Dialect(), None)
            if table.is_blank:
                return
            spelled = {name: table.column(name, "the first file has it") for name in self.names}
            for rows in table.read(list(spelled.values()), span):
                columns = {
                    role: self._cells(rows, table, role, spelled[name])
                    for role, name in self.roles.items()
                }
                if self.time_columns:
                    cells = joined_time({x: rows.columns[spelled[x]] for x in self.time_columns})
                    columns["time"] = read_times(cells, self.time_format, "UTC").cast(pa.int64())
                yield columns | {"error": pa.nulls(len(rows))}
        except InputError as error:
            yield dict.fromkeys(self.outputs, pa.nulls(1)) | {"error": pa.array([str(error)])}

    def _cells(self, rows: Rows, table: TabularFile, role: str, name: str) -> pa.Array:
        if problems := rows.problem.drop_null():
            raise _unusable(table, str(problems[0]))
        if role in ("user", "item"):
            ids = as_ids(rows.columns[name])
            for where, reason in id_faults(rows.columns[name], ids, name):
                if where.true_count:
                    raise _unusable(table, reason)
            return ids
        numbers = rows.numbers(name, table.decimal)
        if numbers.null_count and (role == "rank" or "rank" not in self.roles):
            raise _unusable(table, f"{name} is not a number")
        return numbers


def _first_with_rows(path: str, files: Sequence[File]) -> TabularFile:
    tables = (TabularFile(file, Dialect(), None) for file in files)
    if (table := next((table for table in tables if not table.is_blank), None)) is None:
        raise InputError(f"{path} has no rows.")
    return table


def _unusable(table: TabularFile, reason: str) -> InputError:
    """The row itself is not shown, since it holds a user's id and whatever else the file has."""
    return InputError(f"{table.file.path} has a row that cannot be used: {reason}.")
