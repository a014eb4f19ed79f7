"""Reads the files or tables of `evenhand audit` and `rerank` into DataFrames for the API.

The formats, the recognition of columns, and the reading of ids, numbers and times are ingest's.
What differs from a run is that nothing is archived or filtered, that a list has a rank or a score,
and that a question is answered with `--column` and not in a pipeline file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.ingest.items import read_items_file
from evenhand.ingest.readers.base import Rows, Span
from evenhand.ingest.readers.column_names import attribute_column, normalised_name
from evenhand.ingest.readers.files import File, list_files
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.times import joined_time, read_times
from evenhand.ingest.readers.values import as_ids, id_faults
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import (
    NONE,
    Dialect,
    ItemColumns,
    ItemsSettings,
    Origin,
    SourceSettings,
)
from evenhand.ingest.sources.origins import origin_settings
from evenhand.ingest.sources.row_sources import Snapshot, open_snapshot
from evenhand.ingest.sources.table import SAMPLE_ROWS
from evenhand.limits import MAX_ITEMS
from evenhand.settings import validated
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.tasks import cores, unwrap_task_errors

ID_ROLES = ("user", "item")
ITEM_ROLES = ("item", "title", "category", "lat", "lon")
# The usual names of the columns that order a list, the likeliest first.
ORDER_NAMES = {
    "rank": ("rank", "position", "pos"),
    "score": ("score", "prediction", "relevance", "rating"),
}


class _OpenTable(NamedTuple):
    snapshot: Snapshot
    first_rows: File


@dataclass(frozen=True)
class ExternalInputs:
    """Reads a command's events, lists and items. Each path may name files or a table.

    Attributes:
        start_spark: Starts the session. It is called once, when Spark is first needed.
        named_columns: Each role's column as `--column` names it, for the files that have it.
        time_format: The value of `--time-format`.
    """

    start_spark: Callable[[], SparkSession]
    named_columns: Mapping[str, str]
    time_format: str | None = None
    _tables: dict[str, _OpenTable] = field(default_factory=dict)

    @cached_property
    def spark(self) -> SparkSession:
        return self.start_spark()

    def check(self, paths: Sequence[str]) -> None:
        """Raises unless every path names something, and every named column is in one of them."""
        files = [self._first_file(path) for path in paths]
        for role, name in self.named_columns.items():
            if not any(file.find(name) for file in files):
                raise InputError(f"--column {role}={name}: none of the files has such a column.")

    def events(self, path: str) -> DataFrame:
        """Returns the columns `user` and `item`, and `time` if the events have one."""
        files = self._files(path)
        source = self._recognise(path, files, (*ID_ROLES, "time"))
        ids = {role: name for role, name in source.columns.pairs() if role in ID_ROLES}
        time = source.columns.names_of("time")
        rows = self._read(path, files, _ColumnReader(ids, {}, time, source.time_format))
        return rows.withColumn("time", F.timestamp_micros("time")) if time else rows

    def lists(self, path: str) -> DataFrame:
        """Returns the columns `user` and `item`, and `rank`, `score` or both."""
        files = self._files(path)
        ids = dict(self._recognise(path, files, ID_ROLES).columns.pairs())
        first = _first_with_rows(path, files)
        order = {role: name for role in ORDER_NAMES if (name := self._order_column(first, role))}
        if not order:
            raise InputError(
                f"{path} has no rank or score to order lists by; name one with --column score=NAME."
            )
        return self._read(path, files, _ColumnReader(ids, order))

    def items(self, path: str) -> pd.DataFrame:
        """Returns an items file's columns under their own headers, and also under their roles."""
        named = self._named_in(self._first_file(path), ITEM_ROLES)
        columns = validated(ItemColumns, named | {"available": NONE, "status": NONE}, "--column")
        settings, table = ItemsSettings(**origin_settings(path), columns=columns), self._table(path)
        rows = table.snapshot.first_rows(MAX_ITEMS + 1) if table else None
        try:
            items = read_items_file(settings, rows).items
        except Question as question:
            raise InputError(f"{question.text} {_column_advice(question)}") from None
        prefix, items = attribute_column(""), items.rename(columns={"id": "item"})
        headers = {name.removeprefix(prefix): items[name] for name in items if prefix in name}
        return pd.DataFrame(headers | {role: items[role] for role in ITEM_ROLES if role in items})

    def _table(self, path: str) -> _OpenTable | None:
        """Returns the table that the path names with its first rows, or None if it names files."""
        origin = Origin(**origin_settings(path))
        if origin.is_table and path not in self._tables:
            snapshot = open_snapshot(self.spark, origin)
            self._tables[path] = _OpenTable(snapshot, snapshot.first_rows(SAMPLE_ROWS))
        return self._tables.get(path)

    def _files(self, path: str) -> list[File]:
        """Returns the files at the path. A table's first rows stand in for one."""
        table = self._table(path)
        if files := [table.first_rows] if table else list_files(path).files():
            return files
        raise InputError(f"There is no file at {path}.")

    def _first_file(self, path: str) -> TabularFile:
        """Opens the path's first file as an items file, which may be of any format."""
        # With no section, its messages point to no setting of a pipeline file.
        return TabularFile(self._files(path)[0], ItemsSettings(**origin_settings(path)), None)

    def _recognise(self, path: str, files: Sequence[File], roles: Sequence[str]) -> SourceSettings:
        """Recognises the columns of these roles as a run does, and gives no other role to any."""
        columns = dict.fromkeys(("value", "type", "status", "title", "basket"), NONE)
        settings = origin_settings(path) | {
            "columns": columns | self._named_in(_first_with_rows(path, files), roles),
            "time_format": self.time_format if "time" in roles else NONE,
            "item_separator": NONE,
        }
        recognition = recognise_log(validated(SourceSettings, settings, "--column"), files)
        for question in recognition.questions:
            if question.role in roles:
                raise InputError(f"{path}: {question.text} {_column_advice(question)}")
            if question.key == "header":
                raise InputError(f"{question.text} Add a first row with the columns' names.")
            if question.key == "time_format" and recognition.source.columns.time:
                formats = " or ".join(question.answers)
                raise InputError(f"{path}: {question.text} Give --time-format {formats}.")
        return recognition.source

    def _named_in(self, file: TabularFile, roles: Sequence[str]) -> dict[str, str]:
        """Returns the columns that were named for these roles, as far as this file has them."""
        named = ((role, name) for role, name in self.named_columns.items() if role in roles)
        return {role: spelled for role, name in named if (spelled := file.find(name))}

    def _order_column(self, file: TabularFile, role: str) -> str | None:
        usual = (
            name
            for usual_name in ORDER_NAMES[role]
            for name in file.header
            if normalised_name(name) == usual_name
        )
        return self._named_in(file, [role]).get(role) or next(usual, None)

    def _read(self, path: str, files: Sequence[File], reader: "_ColumnReader") -> DataFrame:
        """Reads a table, or the pieces of files, on the executors. Spark keeps the rows."""
        if table := self._table(path):
            tasks = table.snapshot.frame.select(table.snapshot.columns_behind(reader.names))

            def pieces_of(block: Block) -> Iterable[tuple[File, Span | None]]:
                return [(File.from_rows(path, pa.Table.from_batches([block.batch])), None)]
        else:
            pieces = [(file, span) for file in files for span in _open(file).spans()]
            partitions = min(len(pieces), 4 * cores(self.spark))
            tasks = self.spark.range(len(pieces), numPartitions=partitions)

            def pieces_of(block: Block) -> Iterable[tuple[File, Span | None]]:
                return (pieces[number] for number in block["id"])

        def read(blocks: Iterator[Block]) -> Iterator[Columns]:
            for file, span in (piece for block in blocks for piece in pieces_of(block)):
                yield from reader.read(_open(file), span)

        rows = map_partitions(tasks, read, reader.schema).persist()
        with unwrap_task_errors():
            rows.count()
        return rows


@dataclass(frozen=True)
class _ColumnReader:
    """Reads some columns of a file under the names of their roles."""

    # By role, the columns of the ids, and those of the rank and the score.
    ids: dict[str, str]
    numbers: dict[str, str]
    # The time's column, or the columns of its parts.
    time: Sequence[str] = ()
    time_format: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.ids.values(), *self.numbers.values(), *self.time]

    @property
    def schema(self) -> str:
        fields = [f"{role} string" for role in self.ids]
        fields += [f"{role} double" for role in self.numbers]
        return ", ".join([*fields, *(["time long"] if self.time else [])])

    def read(self, file: TabularFile, span: Span | None) -> Iterator[Columns]:
        if file.is_blank:
            return
        spelled = {name: file.column(name, "as in the first file") for name in self.names}
        for rows in file.read(list(spelled.values()), span):
            yield self._columns(file, rows, spelled)

    def _columns(self, file: TabularFile, rows: Rows, spelled: dict[str, str]) -> Columns:
        faults, columns = rows.problem.drop_null()[:1].to_pylist(), {}
        for role, name in self.ids.items():
            cells = rows.columns[spelled[name]]
            columns[role] = as_ids(cells)
            checks = id_faults(cells, columns[role], name)
            faults += [fault for mask, fault in checks if mask.true_count]
        for role, name in self.numbers.items():
            columns[role] = rows.numbers(spelled[name], file.decimal)
            # Beside a rank, a score may be missing.
            if columns[role].null_count and (role == "rank" or "rank" not in self.numbers):
                faults.append(f"{name} is not a number")
        if faults:
            # The row itself is not shown, since it holds a user's id.
            raise InputError(f"{file.file.path} has a row that cannot be used: {faults[0]}.")
        if self.time:
            cells = joined_time({name: rows.columns[spelled[name]] for name in self.time})
            columns["time"] = read_times(cells, self.time_format, "UTC").cast(pa.int64())
        return columns


def _open(file: File) -> TabularFile:
    return TabularFile(file, Dialect(), None)


def _first_with_rows(path: str, files: Sequence[File]) -> TabularFile:
    if (first := next((file for file in map(_open, files) if not file.is_blank), None)) is None:
        raise InputError(f"{path} has no rows.")
    return first


def _column_advice(question: Question) -> str:
    return f"Name it with --column {question.role}=NAME."
