"""The events and the items file as ingest pinned them, so that all stages see the same."""

import datetime as dt
import hashlib

import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.ingest.archive.commands import archive_folder
from evenhand.ingest.settings import SourceSettings
from evenhand.pipeline.pinned import TablePin
from evenhand.pipeline.run import Run, end_of_day
from evenhand.spark import tables
from evenhand.spark.files import read_parquet
from evenhand.spark.parquet import read_parts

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
