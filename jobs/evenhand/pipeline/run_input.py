"""The events and the items file as the stage `ingest` froze them, which later stages read."""

import hashlib

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.home import evenhand_home
from evenhand.ingest.readers.files import day_in_name
from evenhand.ingest.sources.base import Source
from evenhand.ingest.sources.files import FileSource
from evenhand.ingest.sources.table import TableSource
from evenhand.pipeline.run import Run
from evenhand.spark.parquet import read_in_jvm
from evenhand.storage import Location

# The copy of the items file in a run's work folder.
ITEMS = "items-file.parquet"


def source_of(run: Run) -> Source:
    """Returns the run's log. No stage knows which kind of source it is."""
    settings, zone, items = run.pipeline.source, run.pipeline.timezone, run.pipeline.items
    if settings.is_table:
        return TableSource(settings, zone, run.root, run.work)
    # The home may lie in the log's folder. So may the items file, unless it has a date in its name.
    ignored = [evenhand_home()]
    if items and items.path and not day_in_name(Location.of(items.path).name):
        ignored.append(Location.of(items.path))
    return FileSource(settings, zone, run.root, run.work, ignored)


def read_items_copy(run: Run) -> pd.DataFrame | None:
    """Returns the items file in the form of `ItemsFile.items`, or None if there is none."""
    return (run.work / ITEMS).read_table().to_pandas() if run.pipeline.items else None


def read_listed_item_ids(spark: SparkSession, run: Run) -> DataFrame | None:
    """Returns the column `id` of the items file, or None if there is none."""
    return read_in_jvm(spark, run.work / ITEMS, schema="id string") if run.pipeline.items else None


def items_fingerprint(run: Run) -> str | None:
    """Returns a hash of the items file's content, or None if there is none."""
    file = run.work / ITEMS
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None
