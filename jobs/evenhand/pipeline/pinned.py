"""The events and the items file as ingest pinned them, so that all stages see the same.

Pins a log that is a table: settles which snapshot all stages read, and accounts for its rows.
"""

import datetime as dt
import hashlib
from dataclasses import replace

import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.home import rejected_folder
from evenhand.ingest.archive.commands import archive_folder
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import SourceSettings
from evenhand.ingest.sources.snapshots import open_snapshot
from evenhand.ingest.sources.table import TableLog, TableStats, infer_table_schema
from evenhand.pipeline.run import Run, end_of_day
from evenhand.publish.manifest import StoredDocument
from evenhand.publish.retention import remove
from evenhand.spark import tables
from evenhand.spark.parquet import read_parquet, read_parts

PIN, ITEMS = "pinned.json", "items-file.parquet"


def read_events(spark: SparkSession, run: Run) -> DataFrame:
    """The pinned events up to the end of the run's day. Exact copies are still among them."""
    return _read_pinned(spark, run, "parts")


def read_guests(spark: SparkSession, run: Run) -> DataFrame | None:
    """The rows with a basket and no user, in the form of `read_events`. None if there are none."""
    has_any = (run.work / PIN).read_json().get("guests")
    return _read_pinned(spark, run, "guests") if has_any else None


def _read_pinned(spark: SparkSession, run: Run, kind: str) -> DataFrame:
    pin = (run.work / PIN).read_json()
    date = dt.date.fromisoformat(pin["date"])
    end = end_of_day(date, run.pipeline.zone)
    if table := TablePin.read(run.table_pin):
        events = table.events(spark, run, date, of_guests=kind == "guests")
        return events.where(F.col("time") < F.timestamp_seconds(F.lit(int(end.timestamp()))))
    folder = run.table_parts if run.pipeline.source.is_table else archive_folder(run.pipeline)
    return read_parts(spark, [folder / name for name in pin[kind]], tables.EVENTS, before=end)


def pinned_settings(run: Run) -> SourceSettings:
    """The pipeline's `source`, completed with what ingest recognised in the log."""
    return SourceSettings.model_validate((run.work / PIN).read_json()["source"])


def pinned_event_count(run: Run) -> int:
    """How many rows `read_events` must give."""
    return int((run.work / PIN).read_json()["events"])


def read_pinned_items(run: Run) -> pd.DataFrame | None:
    """The items file as ingest found it, in the form of `logs.items.ItemsFile.items`."""
    return (run.work / ITEMS).read_table().to_pandas() if run.pipeline.items else None


def items_fingerprint(run: Run) -> str | None:
    """A hash of the items file's contents, or None if the pipeline has none."""
    file = run.work / ITEMS
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None


def read_pinned_item_ids(spark: SparkSession, run: Run) -> DataFrame | None:
    return read_parquet(spark, run.work / ITEMS, schema="id string") if run.pipeline.items else None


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
