"""A table's rows, judged on the executors by the same code as a file's.

What became of every row of a table up to a day, and whether a run for that day may go on.
"""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.ingest.conditions import Conditions, operand_columns, with_operands
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import CLOCK_SKEW, EPOCH_DAY, PARSED_ROWS, UNDATED, parse_rows
from evenhand.ingest.parts import Part, Piece, RowCounts, counts_by_day, write_part
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.files import File
from evenhand.ingest.recognition.statuses import OrderLines
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings, ValidationSettings
from evenhand.ingest.sources.files import IngestStats
from evenhand.ingest.sources.pushdown import Pushdown
from evenhand.ingest.sources.snapshots import Snapshot, explained_errors
from evenhand.ingest.validation import rows as checks
from evenhand.ingest.validation.rows import RECENT_DAYS
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.storage import Location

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


class TableStats(IngestStats):
    """Reads the table once, and judges its recent days.

    `folder` is for the run alone, while `rejected_rows` outlasts it. The parts hold the events
    only if the table has no snapshots.
    """

    def __init__(
        self,
        log: TableLog,
        last_date: dt.date,
        skips_later_days: bool,
        validation: ValidationSettings,
        folder: Location,
        rejected_rows: Location,
    ) -> None:
        super().__init__(log.mapping, last_date, folder, rejected_rows)
        self._snapshot, self._validation = log.snapshot, validation
        by_date = log.pushdown.until(last_date, log.now) if skips_later_days else None
        by_filter, frame, skipped = _by_filter(log, last_date), log.snapshot.frame, RowCounts()
        with explained_errors(log.snapshot.origin):
            found = _write_parts(log, log.judged(by_date, by_filter), self._last_day, folder)
            # Without a snapshot, the rows that the table skipped by itself cannot be counted.
            if log.snapshot.id and by_date is not None:
                self.unread = frame.where(~by_date).count()
            if log.snapshot.id and by_filter is not None:
                read = sum(row["read"] for row in found)
                skipped = RowCounts(filtered=frame.count() - self.unread - read)
        parts = [Part.model_validate_json(row["part"]) for row in found]
        for name in filter(None, (part.rejected_file for part in parts)):
            (folder / name).copy_to(rejected_rows / (folder / name).name)
        # A hash of the events, whatever their order.
        self._fingerprint = f"{sum(row['hash'] for row in found) % 2**64:016x}"
        self.days = counts_by_day(parts, folder)
        self.counted = RowCounts.sum([self._add(log.snapshot.origin.address, parts), skipped])
        self.everything = RowCounts.sum([*self.days.values(), skipped])

    @property
    def end_of_an_old_log(self) -> dt.date | None:
        """The day of the newest event, if that is before all the days that are judged."""
        last = self._last_day
        newest = max((day for day, own in self.days.items() if own.events), default=last)
        return EPOCH_DAY + dt.timedelta(newest) if newest <= last - RECENT_DAYS else None

    def inputs(self) -> dict[str, Any]:
        read = {"table": self._snapshot.origin.address, "snapshot": self._snapshot.id}
        return {"input": read | {"fingerprint": self._fingerprint}, "input_files": []}

    def check(self) -> None:
        name, validation, last = self._snapshot.origin.address, self._validation, self._last_day
        parts = ((name, part) for part in self.parts)
        reasons = checks.reasons_for_rejecting(parts, last, self.rejected_rows)
        accepted = {
            day for day in self.days if checks.is_accepted(checks.name_of_day(day), validation)
        }
        for day, why in self._failed_days() if self.counted.events else ():
            if day not in accepted:
                raise InputError(
                    f"The day {checks.name_of_day(day)} of {name} failed validation: {why}. Mend "
                    f"or delete its rows, or name it in validation.accept.{reasons}"
                )
        excused = RowCounts.sum(self.days[day] for day in accepted if day <= last)
        rejected, rows = self.counted.rejected - excused.rejected, self.counted.rows - excused.rows
        checks.require_few_rejected(rejected, rows, validation, reasons)

    def _failed_days(self) -> Iterator[tuple[int, str]]:
        last = self._last_day
        # Of the days before these, the table itself may have skipped the filtered rows.
        recent = {day: x for day, x in self.days.items() if last - RECENT_DAYS < day <= last}
        sizes = [tally.rows for tally in recent.values() if tally.events]
        undated = self.days.get(UNDATED, RowCounts())
        # A day whose times are all unreadable shows only as a gap, and as many rows with no day.
        if sizes and last not in recent and undated.rejected >= checks.QUIET_SHARE * median(sizes):
            recent[UNDATED] = undated
        for day, tally in recent.items():
            why = checks.too_many_rejected(tally, self._validation.max_rejected)
            if why := why or checks.too_many_filtered(day, tally, recent, self.mapping):
                yield day, why


def _write_parts(log: TableLog, rows: DataFrame, last_day: int, folder: Location) -> list[Row]:
    """Returns for each task its `part`, the table's rows that it `read`, and its events' `hash`."""
    piece = Piece(File.from_rows(log.snapshot.origin.address, None), None, 0, "table")
    now, keeps_events = log.now, log.snapshot.id is None

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        totals = np.zeros(2, np.int64)

        def counting() -> Iterator[pa.RecordBatch]:
            for block in blocks:
                hashes = block["hash"][block["day"] <= last_day]
                totals[:] += [block["is_first"].sum(), hashes.sum()]
                yield block.batch

        part = write_part(piece, counting(), folder, now, keeps_events)
        yield {"part": pa.array([part.model_dump_json()]), "read": totals[:1], "hash": totals[1:]}

    hashed = F.when(~F.col("filtered"), F.xxhash64("user", "item", "time", "value", "type"))
    rows = rows.withColumn("hash", F.coalesce(hashed, F.lit(0)))
    return map_partitions(rows, run, "part string, read long, hash long").collect()


def _by_filter(log: TableLog, last_date: dt.date) -> Column | None:
    """The condition by which the table can skip rows that fail `source.filter`.

    The recent days are read whole, which shows if the filter has begun to drop all rows.
    """
    passes = log.pushdown.filter()
    if passes is None or not log.mapping.source.has_times:
        return passes
    first = last_date - dt.timedelta(RECENT_DAYS - 1)
    recent = log.pushdown.since(dt.datetime.combine(first, dt.time(), log.mapping.time_zone))
    return None if recent is None else passes | recent
