"""Checks anyone's DataFrames of events, lists and items, and brings each to one form."""

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from evenhand import tables
from evenhand.errors import InputError

# A row's role. Sets of lists take the roles from FIRST_LIST on.
PADDING, TRAIN, TEST, FIRST_LIST = range(4)
# Libraries such as implicit and Faiss fill short lists up with the lowest float, or with item -1.
PADDING_SCORE, PADDING_ITEMS = -1e30, ("-1", "-1.0")
ANY_TIME_AS_NUMBER = (
    "coalesce(try_cast(string(time) as double), double(try_cast(string(time) as timestamp)), 0)"
)


def items_table(items: DataFrame | pd.DataFrame | None) -> pd.DataFrame | None:
    """From a table with `item` and any of `title`, `category`, `lat` and `lon`."""
    if items is None:
        return None
    table = items.toPandas() if isinstance(items, DataFrame) else items
    if "item" not in table:
        raise InputError(f"The items have no column `item`: {', '.join(table.columns)}.")
    table = table.dropna(subset="item").reset_index(drop=True)
    described = pd.DataFrame({"id": table["item"].astype(str)})
    if len(twice := described["id"][described["id"].duplicated()]):
        raise InputError(f"The items have more than one row for {twice.iloc[0]!r}.")
    for name in {"title", "category"} & set(table):
        described[name] = table[name].map(str, na_action="ignore")
    if {"lat", "lon"} <= set(table):
        places = table[["lat", "lon"]].apply(pd.to_numeric, errors="coerce").astype(float)
        if (places.abs() > [90, 180]).any(axis=None):
            raise InputError(
                "The items' lat must be within ±90 degrees, and their lon within ±180."
            )
        described = described.join(places.dropna())
    return described


def event_rows(events: DataFrame, role: int, name: str) -> DataFrame:
    present = _columns(events, f"{name} events")
    order = F.lit(0)
    if "time" in present:
        # Without times, equal rows may well be repeat visits.
        events = events.dropDuplicates([x for x in tables.names(tables.EVENTS) if x in present])
        if role == TEST:
            order = F.expr(ANY_TIME_AS_NUMBER)
    return _rows(events, F.lit(role), order, F.lit(None))


def list_rows(lists: DataFrame, role: int) -> DataFrame:
    present = _columns(lists, "lists")
    if not present & {"rank", "score"}:
        raise InputError("The lists need a column `rank` or `score` to give their order.")
    score = F.col("score").cast("double") if "score" in present else F.lit(None).cast("double")
    role_or_padding = F.when(score <= PADDING_SCORE, PADDING).otherwise(role)
    return _rows(lists, role_or_padding, F.col("rank") if "rank" in present else -score, score)


def _columns(frame: DataFrame, name: str) -> set[str]:
    present = {column.lower() for column in frame.columns}
    for needed in ("user", "item"):
        if needed not in present:
            raise InputError(f"The {name} have no column `{needed}`: {', '.join(frame.columns)}.")
    return present


def _rows(frame: DataFrame, role: Column, order: Column, score: Column) -> DataFrame:
    """`item` is null where either id is missing."""
    return frame.select(
        F.col("user").cast("string").alias("user"),
        F.when(F.col("user").isNotNull(), F.col("item").cast("string")).alias("item"),
        role.alias("role"),
        order.cast("double").alias("order"),
        score.cast("float").alias("score"),
    )
