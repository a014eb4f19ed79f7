"""Converts the copies of log files to Parquet parts, in one Spark job or in this process."""

import contextlib
import datetime as dt
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.errors import InputError
from evenhand.ingest.archive.ledger import ArchivedFile
from evenhand.ingest.conditions import Conditions, Operand, columns_to_read, with_operands
from evenhand.ingest.events import PARSED_ROWS, parse_rows
from evenhand.ingest.parts import Part, write_part
from evenhand.ingest.readers.base import SPAN_BYTES, Span
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.recognition.meanings import OrderLines
from evenhand.ingest.schema import SourceSchema
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.tables import field_names
from evenhand.spark.tasks import cores
from evenhand.storage import Location

# A smaller file is never split, so the driver need not open it.
SMALL_BYTES = SPAN_BYTES // 8
# What the job returns: each piece's position, and its `Part` as JSON.
RESULTS = "piece int, part string"


@dataclass
class Converter:
    """Brings the parts of copies up to date, and records what happened on the way."""

    schema: SourceSchema
    folder: Location
    now: dt.datetime
    spark: SparkSession | None
    # Why a copy could not be read, by the copy's name.
    errors: dict[str, str] = field(default_factory=dict)
    # How many fewer events a copy gave than under the earlier settings, by its file's name.
    losses: Counter[str] = field(default_factory=Counter)
    files_read: int = 0

    def convert(
        self, entries: list[ArchivedFile], skipped: Iterable[str] = ()
    ) -> list[ArchivedFile]:
        """Returns the entries with up-to-date parts.

        Those whose copy is `skipped` or cannot be read stay as they were.
        """
        key, skipped = self.schema.key, {*skipped, *self.errors}
        stale = [
            entry
            for entry in entries
            if entry.copy_file not in skipped
            and (entry.schema_key != key or any(part.has_expired(self.now) for part in entry.parts))
        ]
        self.files_read += len(stale)
        pieces = [(entry, piece) for entry in stale for piece in self._split(entry)]
        job = _Job([piece for _, piece in pieces], self.schema, self.folder, self.now)
        parts: dict[str, list[Part]] = {entry.copy_file: [] for entry in stale}
        for (entry, _), part in zip(pieces, job.run(self.spark), strict=True):
            parts[entry.copy_file].append(part)
        converted = {old.copy_file: self._with_parts(old, parts[old.copy_file]) for old in stale}
        return [converted.get(entry.copy_file, entry) for entry in entries]

    def _with_parts(self, entry: ArchivedFile, parts: list[Part]) -> ArchivedFile:
        if error := next((part.error for part in parts if part.error), None):
            self.errors[entry.copy_file] = error
            return entry
        converted = entry.but(schema_key=self.schema.key, parts=parts)
        if (loss := entry.total.events - converted.total.events) > 0:
            self.losses[entry.name] += loss
        # Counts that were made with another schema say nothing about the file's new rows.
        return converted.but(before_growing=None) if entry.schema_key else converted

    def _split(self, entry: ArchivedFile) -> list["_Piece"]:
        file, name = entry.file(self.folder), f"{entry.fingerprint[:16]}-{self.schema.key}"
        if entry.size > SMALL_BYTES:
            # If the file cannot be opened, the task that converts it reports that.
            with contextlib.suppress(InputError):
                opened = self.schema.open(file)
                spans = opened.spans() if self._has_independent_rows(opened) else [None]
                return [_Piece(file, span, entry.size // len(spans), name) for span in spans]
        return [_Piece(file, None, entry.size, name)]

    def _has_independent_rows(self, file: TabularFile) -> bool:
        """Whether the file can be split anywhere, as no line takes its status from one above it."""
        if not self.schema.source.columns.status:
            return True
        order_lines = OrderLines()
        for rows in islice(file.read(self.schema.names_in(file), sample=True), 2):
            parse_rows(rows, file, self.schema, self.now, order_lines)
        return order_lines.have_own_statuses


@dataclass(frozen=True)
class _Piece:
    """A file, or one span of a large file, which becomes one part."""

    file: File
    span: Span | None
    size: int
    part_name: str


@dataclass(frozen=True)
class _Job:
    """Converts the pieces. Spark's tasks get it whole, with the positions of the pieces to do."""

    pieces: list[_Piece]
    schema: SourceSchema
    folder: Location
    now: dt.datetime

    def run(self, spark: SparkSession | None) -> list[Part]:
        """Returns each piece's part, which has an `error` if the file could not be read.

        Without Spark, `source.filter` and `source.dislikes` are not applied.
        """
        if spark is None or not self.pieces:
            return [self._convert(position) for position in range(len(self.pieces))]
        tasks_by_size = sum(piece.size for piece in self.pieces) // (2 * SPAN_BYTES)
        tasks = min(len(self.pieces), max(cores(spark), tasks_by_size))
        positions = spark.range(len(self.pieces), numPartitions=tasks)
        if self.schema.source.filter or self.schema.source.dislikes:
            conditions = Conditions(spark, self.schema)
            operands = conditions.operands
            columns = f"piece int, error string, {PARSED_ROWS}, {conditions.columns}"
            rows = map_partitions(
                positions, lambda blocks: self._parse_all(blocks, operands, columns), columns
            )
            results = map_partitions(conditions.apply(rows), self._write_all, RESULTS)
        else:
            # Without SQL to apply, the rows need not pass through the JVM.
            results = map_partitions(positions, self._convert_all, RESULTS)
        parts = {row.piece: Part.model_validate_json(row.part) for row in results.collect()}
        return [parts.get(position, Part()) for position in range(len(self.pieces))]

    def _convert(self, position: int) -> Part:
        return self._write(position, map(pa.record_batch, self._parse(position, None)))

    def _parse(self, position: int, operands: list[Operand] | None) -> Iterator[Columns]:
        """Yields a piece's blocks as `PARSED_ROWS`, with the `operands`' columns if it gets any."""
        piece, schema = self.pieces[position], self.schema
        file, order_lines = schema.open(piece.file), OrderLines()
        if file.is_blank:
            return
        for rows in file.read(columns_to_read(file, schema, operands or []), piece.span):
            parsed = parse_rows(rows, file, schema, self.now, order_lines)
            yield (
                parsed if operands is None else with_operands(parsed, operands, rows, file, schema)
            )

    def _write(self, position: int, blocks: Iterable[pa.RecordBatch]) -> Part:
        piece = self.pieces[position]
        try:
            return write_part(piece.part_name, blocks, piece.file.path, self.folder, self.now)
        except InputError as error:
            return Part(error=str(error))

    def _convert_all(self, blocks: Iterator[Block]) -> Iterator[Columns]:
        for position in _positions(blocks):
            yield _result(position, self._convert(position))

    def _parse_all(
        self, blocks: Iterator[Block], operands: list[Operand], columns: str
    ) -> Iterator[Columns]:
        """Yields the pieces' rows for the JVM. An error travels with them, as a row of its own."""
        for position in _positions(blocks):
            try:
                for rows in self._parse(position, operands):
                    size = len(rows["day"])
                    yield {**rows, "piece": pa.repeat(position, size), "error": pa.nulls(size)}
            except InputError as error:
                nulls = dict.fromkeys(field_names(columns), pa.nulls(1))
                yield nulls | {"piece": pa.array([position]), "error": pa.array([str(error)])}

    def _write_all(self, blocks: Iterator[Block]) -> Iterator[Columns]:
        """Writes the rows that come back from the JVM, which keeps their order but not blocks."""
        batches = (
            (position, block.batch.filter(block["piece"] == position))
            for block in blocks
            for position in block.batch["piece"].unique().to_pylist()
        )
        for position, group in groupby(batches, key=lambda pair: pair[0]):
            rows = (_raise_if_error(batch) for _, batch in group)
            yield _result(position, self._write(position, rows))


def _positions(blocks: Iterator[Block]) -> list[int]:
    return [position for block in blocks for position in block["id"].tolist()]


def _raise_if_error(batch: pa.RecordBatch) -> pa.RecordBatch:
    if errors := batch["error"].drop_null().to_pylist():
        raise InputError(errors[0])
    return batch


def _result(position: int, part: Part) -> Columns:
    return {"piece": pa.array([position]), "part": pa.array([part.model_dump_json()])}
