"""Checks the Spark session of a call, and hands the caller's tables to ingest's readers."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.sql import DataFrame, SparkSession

from evenhand import limits
from evenhand.dataset.settings import Signal
from evenhand.dataset.user_attributes import AttributeRows
from evenhand.errors import InputError
from evenhand.home import private_scratch
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.items import EMPTY_ID, ItemsFile, read_items_file
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, ItemColumns, ItemsSettings, UsersSettings
from evenhand.ingest.sources.base import Source
from evenhand.ingest.sources.row_sources import Snapshot
from evenhand.ingest.users import USER_ROWS, UsersFile, read_users_table
from evenhand.spark.conf import REQUIRED_CONF
from evenhand.spark.installation import Library
from evenhand.spark.parquet import MemoryTableStore, from_pandas
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings

Table: TypeAlias = DataFrame | pd.DataFrame


def active_or_local_session(signals: Collection[Signal]) -> SparkSession:
    """Returns the caller's active Spark session, or else a local one that can give the signals."""
    if spark := SparkSession.getActiveSession():
        return spark
    libraries: list[Library] = ["graphframes"] if "pagerank" in signals else []
    log = Path(private_scratch(), "spark.log")
    return start_spark("evenhand", SparkSettings(master="local[*]"), log, libraries, short_job=True)


def require_compatible_session(spark: SparkSession) -> None:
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


def read_items(
    items: Table, log_items: pd.Series | None = None, *, with_availability: bool = True
) -> ItemsFile:
    """Reads a DataFrame as a run reads an items file. A column named after a role has that role.

    Args:
        items: The caller's table.
        log_items: The item ids of some events, by which the id column is recognised.
        with_availability: Whether columns that say what is on sale are read as such.
    """
    headers = {str(name).lower(): str(name) for name in items.columns}
    # Recognition judges these by their cells, since the names can mean other things too.
    ambiguous = ["status", "price", *([] if {"lat", "lon"} <= headers.keys() else ["lat", "lon"])]
    roles = {
        role: headers[role]
        for role in ItemColumns.model_fields
        if role in headers and role not in ambiguous
    }
    if not with_availability:
        roles |= {"available": NONE, "status": NONE}
    settings = ItemsSettings(path="the items", columns=ItemColumns(**roles))
    if isinstance(items, DataFrame):
        file = Snapshot.of(settings, items).first_rows(limits.MAX_ITEMS + 1)
    else:
        cells = {
            str(name): pa.array(column_as_text(items[name]), pa.string()) for name in items.columns
        }
        file = File.from_rows(settings.address, pa.table(cells))
    try:
        items_file = read_items_file(settings, file, log_items=log_items)
    except Question as question:
        # A call has no pipeline file in which to answer it.
        advice = f"Rename the right column to `{question.role}`, and drop the misleading ones."
        if list(question.answers) == [NONE]:
            advice = "Drop or rename that column."
        raise InputError(f"{question.text} {advice}") from None
    reasons = items_file.rejected["reason"]
    if len(faults := reasons[reasons != EMPTY_ID]):
        raise InputError(f"{len(faults):,} of the items cannot be used, because {faults.iloc[0]}.")
    return items_file


def read_users(users: Table, log: Source, spark: SparkSession) -> tuple[AttributeRows, UsersFile]:
    """Reads a DataFrame as a run reads a table of users, for a `log` that has been ingested."""
    settings, store = UsersSettings(path="the users"), MemoryTableStore()
    frame = users if isinstance(users, DataFrame) else to_spark(spark, users)
    try:
        read = read_users_table(settings, Snapshot.of(settings, frame), log, ErasedUsers({}), store)
    except Question as question:
        # A call has no pipeline file in which to answer it.
        advice = f"Give the column of ids the name `{log.frozen.source.columns.user}`."
        raise InputError(
            f"{question.text} {advice if question.role else 'Drop some of them.'}"
        ) from None
    return AttributeRows(read.schema.attributes, store.frames[USER_ROWS], settings.address), read


def to_spark(spark: SparkSession, events: pd.DataFrame) -> DataFrame:
    """Hands a pandas table to Spark, with every column as text."""
    table = pd.DataFrame(
        {f"c{n}": column_as_text(cells) for n, (_, cells) in enumerate(events.items())}
    )
    frame = from_pandas(spark, table, ", ".join(f"{name} string" for name in table.columns))
    return frame.toDF(*map(str, events.columns))


def column_as_text(column: pd.Series) -> pd.Series:
    """Returns a column's values as text, the way a log's ids are read.

    One missing value makes pandas store 7 as 7.0, which is still the id 7.
    """
    # Arrow has no type for a few kinds of column, such as sparse ones.
    with contextlib.suppress(pa.ArrowException):
        if column.dtype != object:
            return pd.Series(as_text(pa.array(column)).to_numpy(zero_copy_only=False), column.index)
    return column.astype(object).map(str, na_action="ignore").where(column.notna(), None)
