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
from evenhand.ingest.archive.entries import Entry
from evenhand.ingest.conditions import Conditions, operand_columns, with_operands
from evenhand.ingest.events import PARSED_ROWS, parse_rows
from evenhand.ingest.parts import Part, Piece, write_part
from evenhand.ingest.readers.base import SPAN_BYTES
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.recognition.statuses import OrderLines
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.sql import Operand
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.tables import field_names as column_names
from evenhand.spark.tasks import Workers, cores
from evenhand.storage import Location

# Smaller files are one piece each, and the driver need not open them.
SMALL_BYTES = SPAN_BYTES // 8

RESULTS = "piece int, part string"


@dataclass
class Converter:
    mapping: SourceSchema
    folder: Location
    now: dt.datetime
    workers: Workers
    # Why a copy could not be read, by its name.
    errors: dict[str, str] = field(default_factory=dict)
    # How many fewer events a copy gave than under the settings before, by its file's name.
    losses: Counter[str] = field(default_factory=Counter)
    files_read: int = 0

    def converted(self, entries: list[Entry], skipped: Iterable[str] = ()) -> list[Entry]:
        """The entries with up-to-date parts. One whose copy cannot be read stays as it was."""
        key, skipped = self.mapping.key, {*skipped, *self.errors}
        stale = [e for e in entries if not (e.is_current(key, self.now) or e.copy_file in skipped)]
        self.files_read += len(stale)
        pieces = [(entry, piece) for entry in stale for piece in self._pieces(entry)]
        parts: dict[str, list[Part]] = {entry.copy_file: [] for entry in stale}
        if pieces:
            job = Job([piece for _, piece in pieces], self.mapping, self.folder, self.now)
            for (entry, _), part in zip(pieces, job.run(self.workers.spark), strict=True):
                parts[entry.copy_file].append(part)
        return [self._with(e, parts[e.copy_file]) if e.copy_file in parts else e for e in entries]

    def _with(self, entry: Entry, parts: list[Part]) -> Entry:
        new = entry.but(mapping=self.mapping.key, parts=parts)
        if new.error:
            self.errors[entry.copy_file] = new.error
            return entry
        if (loss := entry.total.events - new.total.events) > 0:
            self.losses[entry.name] += loss
        return new.but(before_growing=None) if entry.mapping else new

    def _pieces(self, entry: Entry) -> list[Piece]:
        file, name = entry.file(self.folder), f"{entry.fingerprint[:16]}-{self.mapping.key}"
        if entry.size > SMALL_BYTES:
            # If the file cannot be opened, the task that tries next reports it.
            with contextlib.suppress(InputError):
                table = self.mapping.open(file)
                spans = table.spans() if self._has_independent_rows(table) else [None]
                return [Piece(file, span, entry.size // len(spans), name) for span in spans]
        return [Piece(file, None, entry.size, name)]

    def _has_independent_rows(self, table: TabularFile) -> bool:
        """Whether a file can be cut anywhere, as no line takes its status from one above it."""
        if not self.mapping.source.columns.status:
            return True
        lines = OrderLines()
        for rows in islice(table.read(self.mapping.names_in(table), sample=True), 2):
            parse_rows(rows, table, self.mapping, self.now, lines)
        return lines.have_own_statuses


@dataclass(frozen=True)
class Job:
    pieces: list[Piece]
    mapping: SourceSchema
    folder: Location
    now: dt.datetime

    def run(self, spark: SparkSession | None) -> list[Part]:
        """The part of each piece. A file that cannot be read gives a part with an `error`."""
        if spark is None:
            return [self.convert(number) for number in range(len(self.pieces))]
        by_size = sum(piece.size for piece in self.pieces) // (2 * SPAN_BYTES)
        tasks = min(len(self.pieces), max(cores(spark), by_size))
        numbers = spark.range(len(self.pieces), numPartitions=tasks)
        if self.mapping.source.filter or self.mapping.source.dislikes:
            conditions = Conditions(spark, self.mapping)
            operands = conditions.operands
            schema = f"piece int, error string, {PARSED_ROWS}, {conditions.schema}"
            rows = map_partitions(
                numbers, lambda blocks: self._send(blocks, operands, schema), schema
            )
            results = map_partitions(conditions.apply(rows), self._receive, RESULTS)
        else:
            # Without SQL to apply, the rows need not visit the JVM.
            results = map_partitions(numbers, self._convert_all, RESULTS)
        parts = {row.piece: Part.model_validate_json(row.part) for row in results.collect()}
        return [parts.get(number, Part()) for number in range(len(self.pieces))]

    def convert(self, number: int) -> Part:
        """One piece without Spark, and so without the SQL of `filter` and `dislikes`."""
        return self._write(number, map(pa.record_batch, self._judged(number, None)))

    def _judged(self, number: int, operands: list[Operand] | None) -> Iterator[dict[str, pa.Array]]:
        piece, mapping = self.pieces[number], self.mapping
        table = mapping.open(piece.file)
        if table.is_blank:
            return
        names = mapping.names_in(table)
        for operand in operands or ():
            names += operand_columns(operand, table, mapping)
        lines = OrderLines()
        for rows in table.read(names, piece.span):
            judged = parse_rows(rows, table, mapping, self.now, lines)
            yield (
                judged
                if operands is None
                else with_operands(judged, operands, rows, table, mapping)
            )

    def _write(self, number: int, blocks: Iterable[pa.RecordBatch]) -> Part:
        try:
            return write_part(self.pieces[number], blocks, self.folder, self.now)
        except InputError as error:
            return Part(error=str(error))

    def _convert_all(self, blocks: Iterator[Block]) -> Iterator[Columns]:
        for number in _numbers(blocks):
            yield _result(number, self.convert(number))

    def _send(
        self, blocks: Iterator[Block], operands: list[Operand], schema: str
    ) -> Iterator[Columns]:
        for number in _numbers(blocks):
            try:
                for rows in self._judged(number, operands):
                    size = len(rows["day"])
                    yield rows | {"piece": pa.repeat(number, size), "error": pa.nulls(size)}
            except InputError as error:
                nothing = dict.fromkeys(column_names(schema), pa.nulls(1))
                yield nothing | {"piece": pa.array([number]), "error": pa.array([str(error)])}

    def _receive(self, blocks: Iterator[Block]) -> Iterator[Columns]:
        runs = (
            (number, block.batch.filter(block["piece"] == number))
            for block in blocks
            for number in block.batch["piece"].unique().to_pylist()
        )
        for number, own in groupby(runs, key=lambda run: run[0]):
            yield _result(number, self._write(number, (_checked(batch) for _, batch in own)))


def _numbers(blocks: Iterator[Block]) -> list[int]:
    return [number for block in blocks for number in block["id"].tolist()]


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    if errors := batch["error"].drop_null().to_pylist():
        raise InputError(errors[0])
    return batch


def _result(number: int, part: Part) -> Columns:
    return {"piece": pa.array([number]), "part": pa.array([part.model_dump_json()])}
