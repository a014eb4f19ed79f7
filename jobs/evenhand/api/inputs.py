"""Checks anyone's tables of events and items, and brings each to the form that a pipeline has.

The Spark session that a call of the API works in.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.settings import Signal
from evenhand.errors import InputError
from evenhand.ingest.items import EMPTY_ID, AmbiguousColumn, ItemsFile, read_items_file
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.times import read_times
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.settings import NONE, ItemColumns, ItemsSettings
from evenhand.ingest.sources.snapshots import Snapshot
from evenhand.pipeline.items import with_availability
from evenhand.spark.conf import REQUIRED_CONF
from evenhand.spark.parquet import from_pandas
from evenhand.spark.scratch import private_scratch
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings
from evenhand.spark.versions import Library

Table: TypeAlias = DataFrame | pd.DataFrame


def read_items(
    items: Table, log_items: pd.Series | None = None, *, heeds_stock: bool = True
) -> ItemsFile:
    """Reads a DataFrame as a run reads an items file. A column named after a role has that role.

    `log_items` are the item ids of some events, by which the id's column is recognised.
    """
    names = {str(name).lower(): str(name) for name in items.columns}
    roles = {role: names[role] for role in ItemColumns.model_fields if role in names}
    # Recognition judges these by their cells, since the names can mean other things too.
    unsure = ["status", *([] if {"lat", "lon"} <= roles.keys() else ["lat", "lon"])]
    roles = {role: name for role, name in roles.items() if role not in unsure}
    if not heeds_stock:
        roles |= {"available": NONE, "status": NONE}
    settings = ItemsSettings(path="the items", columns=ItemColumns(**roles))
    if isinstance(items, DataFrame):
        file = Snapshot.of(settings, items).first_rows(limits.MAX_ITEMS + 1)
    else:
        cells = {str(name): pa.array(texts(items[name]), pa.string()) for name in items.columns}
        file = File.from_rows(settings.address, pa.table(cells))
    try:
        found = read_items_file(settings, file, log_items=log_items)
    except AmbiguousColumn as error:
        advice = f"Rename the right column to `{error.role}`, and drop the misleading ones."
        is_unusable = list(error.answers) == [NONE]
        raise InputError(
            f"{error.doubt} {'Drop or rename that column.' if is_unusable else advice}"
        ) from None
    if len(faults := found.rejected["reason"].loc[lambda reasons: reasons != EMPTY_ID]):
        raise InputError(f"{len(faults):,} of the items cannot be used, because {faults.iloc[0]}.")
    return found


def describe(log: NumberedLog, items: pd.DataFrame | None) -> pd.DataFrame:
    """A row for each item of the log, with what the items table says of it."""
    ids = log.items[["id", "first_seen"]]
    if items is None:
        return ids.assign(allowed=True)
    used = ids["id"][log.items["has_users"]]
    if not used.isin(items["id"]).any():
        raise InputError(f"No item of the events, such as {used.iloc[0]!r}, is in the items table.")
    return with_availability(ids.merge(items, on="id", how="left", validate="one_to_one"), items)


def texts(column: pd.Series) -> pd.Series:
    """A column's values as text, the way a log's ids are read.

    One gap makes pandas store 7 as 7.0, which is still the id 7.
    """
    # Arrow has no type for a few columns, such as sparse ones.
    with contextlib.suppress(pa.ArrowException):
        if column.dtype != object:
            return pd.Series(as_text(pa.array(column)).to_numpy(zero_copy_only=False), column.index)
    return column.astype(object).map(str, na_action="ignore").where(column.notna(), None)


def to_spark(spark: SparkSession, events: pd.DataFrame) -> DataFrame:
    """A pandas table on Spark, with every column as text."""
    table = pd.DataFrame({f"c{n}": texts(cells) for n, (_, cells) in enumerate(events.items())})
    frame = from_pandas(spark, table, ", ".join(f"{name} string" for name in table.columns))
    return frame.toDF(*map(str, events.columns))


def event_rows(events: DataFrame, name: str, held_out: bool = False) -> DataFrame:
    """One side of the caller's own split as `tables.EVENTS`, in which every event is a goal.

    `item` is null if either id is missing, and `time` if it is unreadable. Without times, equal
    rows may well be repeat visits, so each gets a `type` of its own and none is dropped as a copy.
    """
    present = require_ids(events.columns, name)
    kind = F.col("type").cast("string") if "type" in present else F.lit("")
    if "time" not in present:
        kind = F.monotonically_increasing_id().cast("string")
    return events.select(
        *ids_as_text(events),
        (_times(events) if "time" in present else F.timestamp_micros(F.lit(0))).alias("time"),
        F.expr("try_cast(value as double)" if "value" in present else "double(null)").alias(
            "value"
        ),
        # The same event on both sides of the caller's split is two events.
        F.concat_ws(" ", F.lit(held_out), kind).alias("type"),
        F.lit(False).alias("dislike"),
        *(F.lit(None).cast("string").alias(unread) for unread in ("title", "basket")),
    )


def ids_as_text(table: DataFrame) -> tuple[Column, Column]:
    item = F.when(F.col("user").isNotNull(), _as_text(table, "item"))
    return _as_text(table, "user"), item.alias("item")


def _as_text(table: DataFrame, name: str) -> Column:
    """A Spark column as `texts` reads one of pandas, so that 7.0 is the id 7 in both."""
    column = F.col(f"`{name}`")
    text = column.cast("string")
    if table.select(column).dtypes[0][1] in ("float", "double"):
        whole = F.expr(f"try_cast(`{name}` as decimal(38, 0))")
        text = F.when(column == whole, whole.cast("string")).otherwise(text)
    return text.alias(name)


def require_ids(columns: list[str], name: str) -> set[str]:
    """Raises unless `user` and `item` are among the columns, and returns all in lower case."""
    present = {column.lower() for column in columns}
    for needed in ("user", "item"):
        if needed not in present:
            raise InputError(f"The {name} have no column `{needed}`: {', '.join(columns)}.")
    return present


def _times(events: DataFrame) -> Column:
    """Reads the column `time` as a run reads a log's times."""
    if events.select("time").dtypes[0][1].startswith(("timestamp", "date")):
        return F.col("time").cast("timestamp")

    def microseconds(cells: pd.Series) -> pd.Series:
        instants = read_times(pa.array(cells, from_pandas=True), None, "UTC")
        return instants.cast(pa.int64()).to_pandas(integer_object_nulls=True)

    read = F.pandas_udf(microseconds, "long")("time")  # type: ignore[call-overload]
    # Times only order these events, so a number that is too small to be one serves as well.
    position = F.expr("try_cast(time as double)")
    from_position = F.when(F.abs(position) < 1e9, position * 1e6).cast("long")
    return F.timestamp_micros(F.coalesce(read, from_position))


def active_or_local_session(signals: Collection[Signal]) -> SparkSession:
    """The caller's active Spark session, or else a new local one that can compute the signals."""
    if spark := SparkSession.getActiveSession():
        return spark
    libraries: list[Library] = ["graphframes"] if "pagerank" in signals else []
    log = Path(private_scratch(), "spark.log")
    return start_spark("evenhand", SparkSettings(master="local[*]"), log, libraries, short_job=True)


def require_usable(spark: SparkSession) -> None:
    """Raises if the caller's session has a setting under which the results would be wrong."""
    for setting in ("spark.sql.execution.arrow.useLargeVarTypes", "spark.sql.timestampType"):
        if str(spark.conf.get(setting)).lower() != REQUIRED_CONF[setting].lower():
            raise InputError(
                f"Evenhand cannot work with this session's {setting}. "
                f"Call spark.conf.set({setting!r}, {REQUIRED_CONF[setting]!r}) first."
            )


def require_signals(spark: SparkSession, signals: Collection[Signal], has_times: bool) -> None:
    """Raises if PageRank is wanted, and the session or the events cannot give it."""
    if "pagerank" not in signals:
        return
    if not has_times:
        raise InputError("PageRank links consecutive items, so the training events need a `time`.")
    from graphframes import GraphFrame

    try:
        GraphFrame(spark.range(0), spark.range(0).selectExpr("id as src", "id as dst"))
    except (Py4JError, TypeError):
        raise InputError(
            "PageRank needs the GraphFrames jars in this session's spark.jars; "
            "evenhand.spark.jars.graphframes_jars() fetches them and gives their paths."
        ) from None
