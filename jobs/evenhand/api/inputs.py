"""Checks anyone's tables of events and items, and brings each to the form that a pipeline has."""

from collections.abc import Collection
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.catalogue import attribute_column
from evenhand.errors import InputError
from evenhand.folds.log import NumberedLog
from evenhand.logs.reading.values import as_text
from evenhand.spark.files import from_pandas

Table: TypeAlias = DataFrame | pd.DataFrame


def items_table(items: Table | None, columns: Collection[str] = ()) -> pd.DataFrame | None:
    """Reads a table with `item` and any of `title`, `category`, `region`, `lat` and `lon`.

    The result has `id` for `item`. The further `columns` become attributes, for recipes to read.
    """
    if items is None:
        return None
    table = items
    if isinstance(items, DataFrame):
        table = items.select([_as_text(items, name) for name in items.columns]).toPandas()
    assert isinstance(table, pd.DataFrame)
    if "item" not in table:
        raise InputError(f"The items have no column `item`: {', '.join(table.columns)}.")
    table = table.dropna(subset="item").reset_index(drop=True)
    described = pd.DataFrame({"id": texts(table["item"])})
    if len(twice := described["id"][described["id"].duplicated()]):
        raise InputError(f"The items have more than one row for {twice.iloc[0]!r}.")
    wanted = set(map(attribute_column, columns))
    for name in table.columns:
        if name in ("title", "category", "region"):
            described[name] = texts(table[name])
        if attribute_column(str(name)) in wanted:
            described[attribute_column(str(name))] = texts(table[name])
    if {"lat", "lon"} <= set(table):
        places = table[["lat", "lon"]].apply(pd.to_numeric, errors="coerce").astype(float)
        if (places.abs() > [90, 180]).any(axis=None):
            raise InputError(
                "The items' lat must be within ±90 degrees, and their lon within ±180."
            )
        described = described.join(places.dropna())
    return described


def describe(log: NumberedLog, items: pd.DataFrame | None) -> pd.DataFrame:
    """A row for each item of the log, with what the items table says of it."""
    ids = log.items[["id", "first_seen"]].assign(allowed=True)
    if items is None:
        return ids
    ids["listed"], used = ids["id"].isin(items["id"]), log.items["has_users"]
    if not ids["listed"][used].any():
        example = ids["id"][used].iloc[0]
        raise InputError(f"No item of the events, such as {example!r}, is in the items table.")
    return ids.merge(items, on="id", how="left", validate="one_to_one")


def texts(column: pd.Series) -> pd.Series:
    """A column's values as text, the way a log's ids are read.

    One gap makes pandas store 7 as 7.0, which is still the id 7.
    """
    if column.dtype == object:
        return column.map(str, na_action="ignore").where(column.notna(), None)
    return pd.Series(as_text(pa.array(column)).to_numpy(zero_copy_only=False), column.index)


def to_spark(spark: SparkSession, events: pd.DataFrame) -> DataFrame:
    """The columns of `events` that have a meaning, as text."""
    known = {name: str(name).lower() for name in events.columns}
    roles = ("user", "item", "time", "value", "type")
    known = {name: role for name, role in known.items() if role in roles}
    require_ids(list(map(str, events.columns)), "events")
    table = pd.DataFrame({role: texts(events[name]) for name, role in known.items()})
    return from_pandas(spark, table, ", ".join(f"{role} string" for role in table.columns))


def event_rows(events: DataFrame, name: str, held_out: bool = False) -> DataFrame:
    """The caller's events as `tables.EVENTS`.

    `item` is null if either id is missing, and `time` if it is unreadable. Without times, equal
    rows may well be repeat visits, so each gets a `type` of its own and none is dropped as a copy.
    """
    present = require_ids(events.columns, name)
    kind = F.col("type").cast("string") if "type" in present else F.lit("")
    if "time" not in present:
        kind = F.monotonically_increasing_id().cast("string")
    return events.select(
        *ids_as_text(events),
        (_as_timestamp() if "time" in present else F.timestamp_micros(F.lit(0))).alias("time"),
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


def _as_timestamp() -> Column:
    """Reads `time` as an ISO time, or as a number since 1970 in the unit that its size suggests."""
    number = F.expr("try_cast(string(time) as double)")
    micros = (
        F.when(F.abs(number) < 1e11, number * 1e6)
        .when(F.abs(number) < 1e14, number * 1e3)
        .when(F.abs(number) < 1e17, number)
        .otherwise(number / 1e3)
    )
    written = F.expr("try_cast(string(time) as timestamp)")
    return F.coalesce(F.timestamp_micros(micros.cast("long")), written)
