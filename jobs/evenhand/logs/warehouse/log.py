"""A table's rows, judged on the executors by the same code as a file's."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from evenhand.ingest.conditions import Conditions, operand_columns, with_operands
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import CLOCK_SKEW, PARSED_ROWS, UNDATED, parse_rows
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.files import File
from evenhand.ingest.recognition.statuses import OrderLines
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources.pushdown import Pushdown
from evenhand.ingest.sources.snapshots import Snapshot
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_partitions

# Columns and the time format that the settings leave open are worked out from so many rows.
SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class TableLog:
    """A table as a log, which gives the same events in every stage. `now` is the run's start."""

    snapshot: Snapshot
    mapping: SourceSchema
    erased: ErasedUsers
    now: dt.datetime

    @cached_property
    def pushdown(self) -> Pushdown:
        header = self.mapping.open(self.snapshot.header())
        return Pushdown(self.snapshot, header, self.mapping)

    def events(self, date: dt.date, of_guests: bool = False) -> DataFrame:
        """`tables.EVENTS`: those up to `date`, and perhaps later ones."""
        rows = self.judged(self.pushdown.until(date, self.now), self.pushdown.filter())
        is_usable = F.col("reason").isNull() & ~F.col("filtered")
        rows = rows.where(is_usable & (F.col("user").isNull() == of_guests))
        return rows.withColumn("time", F.timestamp_micros("time")).select(
            tables.field_names(tables.EVENTS)
        )

    def judged(self, *pushed: Column | None) -> DataFrame:
        """`PARSED_ROWS` and `filtered`, for the rows that meet those conditions.

        `is_first` marks one row of each of the table's own, since an array makes several.
        """
        frame, mapping, erased, now = self.snapshot.frame, self.mapping, self.erased, self.now
        conditions = Conditions(frame.sparkSession, mapping)
        operands, header = conditions.operands, self.pushdown.header
        names = mapping.names_in(header)
        names += [name for each in operands for name in operand_columns(each, header, mapping)]

        def run(blocks: Iterator[Block]) -> Iterator[Columns]:
            lines = OrderLines()
            for block in blocks:
                held = pa.Table.from_batches([block.batch])
                table = mapping.open(File.from_rows(mapping.source.address, held))
                for rows in table.read(names):
                    found = parse_rows(rows, table, mapping, now, lines)
                    found = with_operands(found, operands, rows, table, mapping)
                    yield {**found, **_marks(found, rows, erased, now)}

        for condition in (condition for condition in pushed if condition is not None):
            frame = frame.where(condition)
        schema = f"{PARSED_ROWS}, {conditions.schema}, is_erased boolean, is_first boolean"
        rows = map_partitions(frame.select(self.snapshot.columns_behind(names)), run, schema)
        rows = conditions.apply(rows)
        return rows.withColumn("filtered", F.col("filtered") | F.col("is_erased"))


def infer_table_schema(snapshot: Snapshot, source: SourceSettings, zone: str) -> SourceSchema:
    """Works out what `source` leaves unset, from the table's first rows."""
    return infer_schema(source, zone, [snapshot.first_rows(SAMPLE_ROWS)])


def _marks(
    found: dict[str, pa.Array], rows: Rows, erased: ErasedUsers, now: dt.datetime
) -> Columns:
    records = np.arange(len(rows)) if rows.records is None else rows.records
    # A table's rows have no order, so one without a usable time cannot take its neighbour's day.
    is_dated = pc.less_equal(found["time"], int((now + CLOCK_SKEW).timestamp() * 1e6))
    return {
        "day": pc.if_else(is_dated.fill_null(False), found["day"], UNDATED),
        "is_erased": erased.among(found["user"]),
        "is_first": np.diff(records, prepend=-1) > 0,
    }
