"""Pins a log that is a table: settles which snapshot all stages read, and accounts for its rows."""

import datetime as dt
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from evenhand.home import rejected_folder
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources.snapshots import open_snapshot
from evenhand.ingest.sources.table import TableStats
from evenhand.logs.warehouse.log import TableLog, infer_table_schema
from evenhand.pipeline.run import Run
from evenhand.publish.manifest import StoredDocument
from evenhand.publish.retention import remove


class TablePin(StoredDocument):
    """All that a later stage needs in order to read the same events again."""

    snapshot: str
    source: SourceSettings
    usual_unit: str | None
    now: dt.datetime

    def events(self, spark: SparkSession, run: Run, date: dt.date, of_guests: bool) -> DataFrame:
        mapping = SourceSchema(self.source, run.pipeline.timezone, self.usual_unit)
        snapshot = open_snapshot(spark, self.source, self.snapshot)
        return TableLog(snapshot, mapping, ErasedUsers.read(run.root), self.now).events(
            date, of_guests
        )


def pin_table(
    spark: SparkSession, run: Run, date: dt.date | None, last_date: dt.date, now: dt.datetime
) -> TableStats:
    """Pins the table's present snapshot, if it has snapshots, and accounts for its rows.

    Without a `date`, later days are read too: the newest of them settles the run's date.
    """
    source = run.pipeline.source
    snapshot = open_snapshot(spark, source)
    mapping = infer_table_schema(snapshot, source, run.pipeline.timezone)
    rejected = rejected_folder(run.root)
    log = TableLog(snapshot, mapping, ErasedUsers.read(run.root), now)

    def up_to(day: dt.date) -> TableStats:
        remove(run.table_parts, run.table_pin)
        # Those of a run that is under way stay, since its messages name them.
        runs = {x: replace(run, id=x.name) for x in rejected.children()}
        remove(*(folder for folder, own in runs.items() if not own.table_parts.exists()))
        validation = run.pipeline.validation
        return TableStats(log, day, bool(date), validation, run.table_parts, rejected / run.id)

    stats = up_to(last_date)
    if date is None and source.has_times and (day := stats.end_of_an_old_log):
        # The run will be for that day, so the days to judge are those before it.
        stats = up_to(day)
    if snapshot.id:
        pin = TablePin(
            snapshot=snapshot.id, source=mapping.source, usual_unit=mapping.usual_unit, now=now
        )
        pin.write(run.table_pin)
    return stats
