"""One row a user, with that user's events in order. This is the run's one large shuffle."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.deferred import njit
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, as_bytes, concatenated, in_chunks, map_partitions
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions

# Events are summed up so many at a time, and Spark adds up the rest.
CHUNK_EVENTS = 2_000_000


# Columns of numbered events, and the array columns that they become.
_ARRAYS = {
    "item": "items",
    "time": "times",
    "value": "values",
    "weight": "weights",
    "relative_weight": "relative_weights",
    "interest": "interests",
    "dislike": "dislikes",
    "held_out": "held_out",
    "basket": "baskets",
}
_OPTIONAL = _ARRAYS.keys() - {"item", "time"}
_NUMPY = {"int": np.int32, "bigint": np.int64, "float": np.float32, "boolean": np.bool_}


def build_timelines(events: DataFrame, users: DataFrame) -> DataFrame:
    """Groups numbered events by user, in order of time and item, without exact copies.

    `users` is `tables.USERS`. Spark shuffles a user's events in bundles of bytes.
    """
    kinds = {name: kind for name, kind in events.dtypes if name != "user"}
    record = np.dtype([(name, _NUMPY[kind]) for name, kind in kinds.items()])
    schema = f"id {dict(events.dtypes)['user']}, events binary"
    bundles = map_partitions(events, partial(_bundled, record), schema)
    numbers = users.withColumn("key", F.hash("id")).hint("shuffle_hash")
    shuffled = bundles.repartition(partitions(events.sparkSession), "id").join(
        numbers, "id", "inner"
    )

    def group(blocks: Iterator[Block]) -> Iterator[Columns]:
        if bundles := concatenated(blocks):
            yield group_events(_unbundled(record, bundles))

    optional = [f"{_ARRAYS[of]} array<{kind}>" for of, kind in kinds.items() if of in _OPTIONAL]
    return map_partitions(shuffled.drop("id"), group, ", ".join([tables.TIMELINES, *optional]))


def _bundled(record: np.dtype, blocks: Iterator[Block]) -> Iterator[Columns]:
    for events in in_chunks(blocks, CHUNK_EVENTS):
        users = events.batch["user"].dictionary_encode()
        codes = users.indices.to_numpy()
        order, records = _by_user(codes), np.empty(len(events), record)
        for name in record.names or ():
            records[name] = events[name][order]
        rows = Ragged.from_lengths(np.bincount(codes), records)
        yield {"id": users.dictionary, "events": as_bytes(rows)}


def _unbundled(record: np.dtype, bundles: Block) -> Mapping[str, Array]:
    """The bundles' events as flat columns. Sorting the bundles spares most sorting of events."""
    rows = bundles.unpacked("events", record)
    order = np.lexsort((rows.values["time"][rows.offsets[:-1]], bundles["user"]))
    bundles = Block(bundles.batch.take(order))
    rows = bundles.unpacked("events", record)
    events = {name: np.ascontiguousarray(rows.values[name]) for name in record.names or ()}
    return events | {name: np.repeat(bundles[name], rows.lengths) for name in ("user", "key")}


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


def group_events(events: Mapping[str, Array]) -> Columns:
    """The timelines of one partition's events, with the count of each user's exact `copies`."""
    users = events["user"]
    order = _event_order(users, events["time"], events["item"], events["detail"])
    numbers = np.flatnonzero(counts := np.bincount(users))
    lengths = np.bincount(users[order])[numbers]
    keys = events["key"][order[np.cumsum(lengths) - 1]]
    return {"user": numbers, "key": keys, "copies": counts[numbers] - lengths} | {
        name: Ragged.from_lengths(lengths, events[of][order])
        for of, name in _ARRAYS.items()
        if of in events
    }


@njit(cache=True)
def _by_user(users: Array) -> Array:
    """The positions of the events by user, and otherwise as they are."""
    starts = np.cumsum(np.bincount(users))
    order = np.empty(len(users), np.int32)
    for event in range(len(users) - 1, -1, -1):
        starts[users[event]] -= 1
        order[starts[users[event]]] = event
    return order


@njit(cache=True)
def _event_order(users: Array, times: Array, items: Array, details: Array) -> Array:
    """The positions of the distinct events, by user, time, item and detail."""
    order, kept, start = _by_user(users), 0, 0
    for count in np.bincount(users):
        own, start = order[start : start + count], start + count
        own = _sorted_by(times, own)
        if not _rise(times, own, True):
            own = _sorted_by(times, _sorted_by(items, _sorted_by(details, own)))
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


@njit(cache=True)
def _sorted_by(keys: Array, events: Array) -> Array:
    """The events in order of their keys, and otherwise as they are."""
    return (
        events if _rise(keys, events, False) else events[np.argsort(keys[events], kind="mergesort")]
    )


@njit(cache=True)
def _rise(keys: Array, events: Array, strictly: bool) -> bool:
    """Whether each event's key is above that of the one before or, unless `strictly`, equal."""
    rises = True
    for at in range(1, len(events)):
        key, before = keys[events[at]], keys[events[at - 1]]
        rises &= key > before if strictly else key >= before
    return rises
