"""One row a user, with that user's events in order. This is the run's one large shuffle."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand import tables
from evenhand.deferred import njit
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block, Columns, concatenated, map_partitions
from evenhand.spark.sizing import partitions

# Columns of numbered events, and the array columns that they become.
_ARRAYS = {
    "item": "items",
    "time": "times",
    "value": "values",
    "weight": "weights",
    "dislike": "dislikes",
    "held_out": "held_out",
    "basket": "baskets",
}
_OPTIONAL = {
    "value": "float",
    "weight": "float",
    "dislike": "boolean",
    "held_out": "boolean",
    "basket": "long",
}


def numbered_events(
    events: DataFrame,
    users: DataFrame,
    items: DataFrame,
    with_values: bool,
    type_weights: Mapping[str, float] | None,
    with_dislikes: bool = False,
    with_baskets: bool = False,
) -> DataFrame:
    """The rows of `tables.EVENTS`, with numbers in place of ids.

    The column `detail` is a hash that tells apart events of one user, item and time.
    """
    columns = [users["user"], items["item"], F.unix_micros("time").alias("time")]
    # A hash skips nulls, so it is also told which of the two is one.
    detail = F.xxhash64("value", F.isnull("value"), "type", "basket")
    if with_dislikes:
        # A dislike comes after a like of the same instant, and so has the last word.
        dislike, positive = F.col("dislike").eqNullSafe(True), F.shiftrightunsigned(detail, 1)
        detail = F.when(dislike, positive).otherwise(F.bitwise_not(positive))
        columns.append(dislike.alias("dislike"))
    columns += [detail.alias("detail"), F.hash("user_id").alias("key")]
    if "held_out" in events.columns:
        columns.append(F.col("held_out"))
    if with_baskets:
        basket = F.when(F.isnull("basket"), tables.NO_BASKET).otherwise(F.xxhash64("basket"))
        columns.append(basket.alias("basket"))
    if with_values:
        columns.append(F.col("value").cast("float"))
    if type_weights:
        pairs = (F.lit(part) for name, w in type_weights.items() for part in (name.lower(), w))
        weight = F.create_map(*pairs)[F.lower(F.trim("type"))]
        columns.append(F.coalesce(weight, F.lit(1)).cast("float").alias("weight"))
    named = events.withColumnsRenamed({"user": "user_id", "item": "item_id"})
    return (
        named.join(users, named["user_id"] == users["id"], "inner")
        .join(F.broadcast(items), named["item_id"] == items["id"], "inner")
        .select(*columns)
    )


def timelines(events: DataFrame) -> DataFrame:
    """Groups numbered events by user, in order of time and item, without exact copies."""
    optional = [
        f"{_ARRAYS[of]} array<{kind}>" for of, kind in _OPTIONAL.items() if of in events.columns
    ]
    shuffled = events.repartition(partitions(events.sparkSession), "user")
    return map_partitions(shuffled, group_events, ", ".join([tables.TIMELINES, *optional]))


def guest_timelines(rows: DataFrame, items: DataFrame) -> DataFrame:
    """A timeline for each basket of guests' rows of `tables.EVENTS`."""
    numbered = rows.withColumnRenamed("item", "id").join(F.broadcast(items), "id", "inner")
    # A dislike comes after a like of the same instant, as in a user's timeline.
    event = F.struct(F.unix_micros("time").alias("time"), "item", "dislike")
    grouped = numbered.groupBy("basket").agg(F.sort_array(F.collect_set(event)).alias("events"))
    return grouped.select(
        F.hash("basket").alias("key"),
        *(F.col("events")[of].alias(_ARRAYS[of]) for of in ("item", "time", "dislike")),
        F.array_repeat(F.xxhash64("basket"), F.size("events")).alias("baskets"),
    )


def group_events(blocks: Iterable[Block]) -> Iterator[Columns]:
    if events := concatenated(blocks):
        users = events["user"]
        order = _event_order(users, events["time"], events["item"], events["detail"])
        numbers = np.flatnonzero(np.bincount(users))
        lengths = np.bincount(users[order])[numbers]
        keys = events["key"][order[np.cumsum(lengths) - 1]]
        yield {"user": numbers, "key": keys, "copies": np.bincount(users)[numbers] - lengths} | {
            name: Ragged.from_lengths(lengths, events[of][order])
            for of, name in _ARRAYS.items()
            if of in events
        }


@njit(cache=True)
def _event_order(users: Array, times: Array, items: Array, details: Array) -> Array:
    """The positions of the distinct events, by user, time, item and detail."""
    ends = np.cumsum(np.bincount(users))
    starts = ends.copy()
    order = np.empty(len(users), np.int64)
    for event in range(len(users) - 1, -1, -1):
        starts[users[event]] -= 1
        order[starts[users[event]]] = event
    kept = 0
    for user in np.flatnonzero(ends > starts):
        own = order[starts[user] : ends[user]]
        own = own[np.argsort(times[own], kind="mergesort")]
        sorted_times = times[own]
        if (sorted_times[1:] == sorted_times[:-1]).any():
            own = own[np.argsort(details[own], kind="mergesort")]
            own = own[np.argsort(items[own], kind="mergesort")]
            own = own[np.argsort(times[own], kind="mergesort")]
        last = -1
        for event in own:
            if last < 0 or not (
                times[event] == times[last]
                and items[event] == items[last]
                and details[event] == details[last]
            ):
                order[kept] = last = event
                kept += 1
    return order[:kept]
