"""The events, the items and the users as the stage `ingest` froze them, which later stages read."""

import hashlib

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.user_attributes import AttributeRows
from evenhand.home import evenhand_home
from evenhand.ingest.readers.files import day_in_name
from evenhand.ingest.sources.base import Source
from evenhand.ingest.sources.files import FileSource
from evenhand.ingest.sources.table import TableSource
from evenhand.ingest.users import USER_ROWS
from evenhand.pipeline.run import Run
from evenhand.spark import tables
from evenhand.spark.parquet import read_in_jvm
from evenhand.storage import Location

# The copy of the items file in a run's work folder.
ITEMS = "items-file.parquet"
# The names of the attributes in the users file, whose rows are the table `USER_ROWS` beside it.
USERS_FILE_ATTRIBUTES = "users-file.json"


def source_of(run: Run) -> Source:
    """Returns the run's log. No stage knows which kind of source it is."""
    settings, zone = run.pipeline.source, run.pipeline.timezone
    if settings.is_table:
        return TableSource(settings, zone, run.root, run.work)
    # The home may lie in the log's folder. So may the items file and the users file, unless they
    # have a date in their name.
    paths = (Location.of(origin.path) for origin in run.pipeline.origins[1:] if origin.path)
    ignored = [evenhand_home(), *(path for path in paths if not day_in_name(path.name))]
    return FileSource(settings, zone, run.root, run.work, ignored)


def read_items_copy(run: Run) -> pd.DataFrame | None:
    """Returns the items file in the form of `ItemsFile.items`, or None if there is none."""
    return (run.work / ITEMS).read_table().to_pandas() if run.pipeline.items else None


def read_listed_item_ids(spark: SparkSession, run: Run) -> DataFrame | None:
    """Returns the column `id` of the items file, or None if there is none."""
    return read_in_jvm(spark, run.work / ITEMS, schema="id string") if run.pipeline.items else None


def read_user_rows(spark: SparkSession, run: Run) -> AttributeRows | None:
    """Returns the rows of the users file, or None if there is none."""
    if not run.pipeline.users:
        return None
    rows = read_in_jvm(spark, run.work / USER_ROWS, schema=tables.USER_ROWS)
    names = (run.work / USERS_FILE_ATTRIBUTES).read_json()
    return AttributeRows(names, rows, run.pipeline.users.address)


def items_fingerprint(run: Run) -> str | None:
    """Returns a hash of the items file's content, or None if there is none."""
    file = run.work / ITEMS
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None
