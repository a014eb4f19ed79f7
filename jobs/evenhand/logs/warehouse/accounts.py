"""What became of every row of a table up to a day, and whether a run for that day may go on."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from evenhand.config.source import Validation
from evenhand.errors import InputError
from evenhand.logs.ingesting import checks
from evenhand.logs.ingesting.checks import RECENT_DAYS, NamedPart
from evenhand.logs.ingesting.events import EPOCH_DAY, UNDATED, day_number
from evenhand.logs.ingesting.parts import Part, Piece, Tally, tallies_by_day, write_part
from evenhand.logs.reading.files import File
from evenhand.logs.warehouse.log import TableLog
from evenhand.logs.warehouse.snapshots import reading
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.storage import Location


@dataclass(frozen=True)
class TableAccounts:
    log: TableLog
    last_date: dt.date
    # The parts are in `folder`. They hold the events only if the table has no snapshots.
    parts: list[Part]
    folder: Location
    # A hash of the events, whatever their order.
    fingerprint: str
    validation: Validation
    # Where the rejected rows are kept.
    rejected_rows: Location
    # Rows that the table skipped by itself. Without a snapshot, they cannot be counted.
    skipped_by_date: int
    skipped_by_filter: int

    @cached_property
    def days(self) -> dict[int, Tally]:
        return tallies_by_day(self.parts, self.folder)

    @cached_property
    def counted(self) -> Tally:
        read = [own for day, own in self.days.items() if day <= day_number(self.last_date)]
        return Tally.sum([*read, Tally(filtered=self.skipped_by_filter)])

    @property
    def everything(self) -> Tally:
        return Tally.sum([*self.days.values(), Tally(filtered=self.skipped_by_filter)])

    def counts(self) -> dict[str, int]:
        rows, counted = self.everything.rows + self.skipped_by_date, self.counted
        return {
            "rows": rows,
            "filtered": counted.filtered,
            "rejected": counted.rejected,
            "later": rows - counted.rows,
            "events": counted.events,
        }

    @property
    def end_of_an_old_log(self) -> dt.date | None:
        """The day of the newest event, if that is before all the days that are judged."""
        last = day_number(self.last_date)
        newest = max((day for day, own in self.days.items() if own.events), default=last)
        return EPOCH_DAY + dt.timedelta(newest) if newest <= last - RECENT_DAYS else None

    @property
    def events_files(self) -> list[str]:
        return [part.events_file for part in self.parts if part.events_file]

    @property
    def guests_files(self) -> list[str]:
        return [part.guests_file for part in self.parts if part.guests_file]

    def inputs(self) -> dict[str, Any]:
        snapshot = self.log.snapshot
        read = {"table": snapshot.origin.address, "snapshot": snapshot.id}
        return {"input": read | {"fingerprint": self.fingerprint}, "input_files": []}

    def check(self) -> None:
        name, validation = self.log.snapshot.origin.address, self.validation
        last = day_number(self.last_date)
        reasons = checks.reasons_for_rejecting(self._named_parts, last, self.rejected_rows)
        accepted = {
            day for day in self.days if checks.is_accepted(checks.name_of_day(day), validation)
        }
        for day, why in self._failed_days() if self.counted.events else ():
            if day not in accepted:
                raise InputError(
                    f"The day {checks.name_of_day(day)} of {name} failed validation: {why}. Mend "
                    f"or delete its rows, or name it in validation.accept.{reasons}"
                )
        excused = Tally.sum(self.days[day] for day in accepted if day <= last)
        rejected, rows = self.counted.rejected - excused.rejected, self.counted.rows - excused.rows
        checks.require_few_rejected(rejected, rows, validation, reasons)

    def warnings(self) -> list[str]:
        rejects = checks.about_rejects(self.counted.rejected, self.rejected_rows)
        return [*rejects, *checks.about_id_forms(self._named_parts, self.log.mapping)]

    @property
    def _named_parts(self) -> list[NamedPart]:
        return [(self.log.snapshot.origin.address, part) for part in self.parts]

    def _failed_days(self) -> Iterator[tuple[int, str]]:
        last = day_number(self.last_date)
        # Of the days before these, the table itself may have skipped the filtered rows.
        recent = {day: x for day, x in self.days.items() if last - RECENT_DAYS < day <= last}
        sizes = [tally.rows for tally in recent.values() if tally.events]
        undated = self.days.get(UNDATED, Tally())
        # A day whose times are all unreadable shows only as a gap, and as many rows with no day.
        if sizes and last not in recent and undated.rejected >= checks.QUIET_SHARE * median(sizes):
            recent[UNDATED] = undated
        for day, tally in recent.items():
            why = checks.too_many_rejected(tally, self.validation.max_rejected)
            if why := why or checks.too_many_filtered(day, tally, recent, self.log.mapping):
                yield day, why


def take_accounts(
    log: TableLog,
    last_date: dt.date,
    skips_later_days: bool,
    validation: Validation,
    folder: Location,
    rejected_rows: Location,
) -> TableAccounts:
    """Reads the table once. `folder` is for the run alone, while `rejected_rows` outlasts it."""
    snapshot, now, last_day = log.snapshot, log.now, day_number(last_date)
    by_date, by_filter = (
        log.until(last_date) if skips_later_days else None,
        _by_filter(log, last_date),
    )
    piece = Piece(File.holding(snapshot.origin.address, None), None, 0, "table")
    keeps_events = snapshot.id is None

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
    rows = log.judged(by_date, by_filter).withColumn("hash", F.coalesce(hashed, F.lit(0)))
    with reading(snapshot.origin):
        found = map_partitions(rows, run, "part string, read long, hash long").collect()
        later = filtered = 0
        if snapshot.id and by_date is not None:
            later = snapshot.frame.where(~by_date).count()
        if snapshot.id and by_filter is not None:
            filtered = snapshot.frame.count() - later - sum(row["read"] for row in found)
    parts = [Part.model_validate_json(row["part"]) for row in found]
    fingerprint = f"{sum(row['hash'] for row in found) % 2**64:016x}"
    for name in filter(None, (part.rejected_file for part in parts)):
        (folder / name).copy_to(rejected_rows / (folder / name).name)
    return TableAccounts(
        log, last_date, parts, folder, fingerprint, validation, rejected_rows, later, filtered
    )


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
