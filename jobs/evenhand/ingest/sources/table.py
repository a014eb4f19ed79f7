"""What became of every row of a table up to a day, and whether a run for that day may go on."""

import datetime as dt
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.ingest.events import EPOCH_DAY, UNDATED
from evenhand.ingest.parts import Part, Piece, RowCounts, counts_by_day, write_part
from evenhand.ingest.readers.files import File
from evenhand.ingest.settings import ValidationSettings
from evenhand.ingest.sources.files import IngestStats
from evenhand.ingest.sources.snapshots import explained_errors
from evenhand.ingest.validation import rows as checks
from evenhand.ingest.validation.rows import RECENT_DAYS
from evenhand.logs.warehouse.log import TableLog
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.storage import Location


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
