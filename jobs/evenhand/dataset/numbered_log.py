"""From a table of events to a `NumberedLog`: numbers for ids, and one timeline for each user.

Numbers follow id order, so they depend on the ids alone. In that order a shorter id comes first,
and ids of one length are compared bytewise, so 9 comes before 10. Grouping the events by user is
the one large shuffle of a run. Rows that are equal in user, item, time, value, price, type and
basket become one event.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.dataset.event_roles import ALL_GOALS, TypeRolesAndWeights
from evenhand.dataset.user_attributes import Attribute, UserAttributes
from evenhand.deferred import njit
from evenhand.errors import InputError
from evenhand.ingest.readers.values import FLOAT_ID
from evenhand.ingest.settings import EventRoles
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, as_bytes, concatenated, in_chunks, map_partitions
from evenhand.spark.parquet import TableStore, from_pandas
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions

# A task aggregates so many events at a time, and Spark combines the results.
CHUNK_EVENTS = 2_000_000
# Columns of numbered events, and the array columns that they become.
_ARRAY_COLUMNS = {
    "item": "items",
    "time": "times",
    "value": "values",
    "price": "prices",
    "type": "types",
    "weight": "weights",
    "relative_weight": "relative_weights",
    "interest": "interests",
    "dislike": "dislikes",
    "held_out": "held_out",
    "basket": "baskets",
}
_OPTIONAL_COLUMNS = _ARRAY_COLUMNS.keys() - {"item", "time"}
_NUMPY_TYPES = {
    "tinyint": np.int8,
    "int": np.int32,
    "bigint": np.int64,
    "float": np.float32,
    "boolean": np.bool_,
}


@dataclass(frozen=True)
class NumberedLog:
    """A log with numbers in place of its ids. All folds of a run are made from it.

    Attributes:
        users: Each user's number and id, as `tables.USERS`.
        timelines: Each user's events, as `tables.TIMELINES`.
        items: Row i describes item i of the timelines, with the columns of `number_items`.
        has_times: Whether the log has times.
        guests: A timeline for each guest's basket, without interests, or None if there are none.
        user_attributes: What the users file and the log's columns say about each user, if anything.
        event_types: The names of the timelines' `types`, if they have that column.
    """

    users: DataFrame
    timelines: DataFrame
    items: pd.DataFrame
    has_times: bool = True
    guests: DataFrame | None = None
    user_attributes: UserAttributes | None = None
    event_types: tuple[str, ...] = ()

    @staticmethod
    def of(
        events: DataFrame,
        store: TableStore,
        *,
        has_times: bool = True,
        with_titles: bool = False,
        with_values: bool = False,
        with_baskets: bool = False,
        with_types: bool = False,
        roles: EventRoles | None = None,
        type_weights: Mapping[str, float] | None = None,
        guests: DataFrame | None = None,
        extra_ids: DataFrame | None = None,
        listed_users: DataFrame | None = None,
    ) -> "NumberedLog":
        """Numbers the ids, and groups the events by user.

        Args:
            events: Rows of `tables.EVENTS`, or of `tables.PRICED_EVENTS`.
            store: Where the users' numbers and the timelines are kept.
            has_times: Whether the log has times.
            with_titles: Whether to find each item's usual title in the log.
            with_values: Whether the timelines need the events' values.
            with_baskets: Whether the timelines need the events' baskets.
            with_types: Whether they need the events' types, if there are several.
            roles: The role of each event type. Events that were only shown are left out, and so
                are ids that have no other events.
            type_weights: The weight of each event type.
            guests: Rows like the events that have a basket and no user.
            extra_ids: A column `item`, and perhaps `user`, of ids that get numbers even if they
                have no events.
            listed_users: The column `id` of a users file. Those of its users who have no events
                get a number and an empty timeline.
        """
        types = TypeRolesAndWeights.of(roles, type_weights)
        # Each numbering ends in a single task, which alone would leave the other cores idle.
        with ThreadPoolExecutor(1) as thread:
            user_numbers = number_users(events, extra_ids, types, listed_users)
            numbering = thread.submit(store.keep, "users", user_numbers)
            numbers = number_items(events, with_titles, guests, extra_ids, types)
        users = numbering.result()
        ids, items = numbers["id"].combine_chunks(), numbers.to_pandas()
        with_dislikes = bool(items["has_dislikes"].any())
        event_types = types.trained_types if with_types and len(types.trained_types) > 1 else ()
        numbered = numbered_events(
            events, ids, with_values, types, with_dislikes, with_baskets, bool(event_types)
        )
        timelines = store.keep(
            "timelines", build_timelines(numbered, users, listed_users is not None)
        )
        if guests is not None:
            rows = types.read(guests, "basket", "item", "time", "dislike", with_interests=False)
            guests = store.keep("guests", guest_timelines(rows, item_numbers(events, items["id"])))
        return NumberedLog(users, timelines, items, has_times, guests, event_types=event_types)

    @property
    def attributes(self) -> list[Attribute]:
        """The users' attributes, if they have any."""
        return self.user_attributes.attributes if self.user_attributes else []

    @property
    def item_keys(self) -> Array:
        """A hash of each item's id."""
        return np.asarray(self.items["key"])


def item_numbers(frame: DataFrame, ids: pd.Series) -> DataFrame:
    """Returns `tables.ITEMS` in the session of `frame`, with each id numbered by its position."""
    table = pd.DataFrame({"item": np.arange(len(ids), dtype=np.int32), "id": ids.to_numpy(object)})
    return from_pandas(frame.sparkSession, table, tables.ITEMS)


def number_users(
    events: DataFrame,
    extra_ids: DataFrame | None = None,
    types: TypeRolesAndWeights = ALL_GOALS,
    listed: DataFrame | None = None,
) -> DataFrame:
    """Numbers the users, as `tables.USERS`. Only distinct ids pass through the one sorting task.

    The ids in the column `user` of `extra_ids` are numbered too, if it has one, and so are those
    that a users file has `listed`.
    """

    def distinct(blocks: Iterator[Block]) -> Iterator[Columns]:
        return ({"id": chunk.batch["user"].unique()} for chunk in in_chunks(blocks, CHUNK_EVENTS))

    ids = map_partitions(types.read(events, "user"), distinct, "id string")
    if extra_ids is not None and "user" in extra_ids.columns:
        ids = ids.union(extra_ids.select("user"))
    if listed is not None:
        # The file's 17850 is the log's 17850.0, so of the two spellings the log's stands.
        spellings = ids.select(F.regexp_replace("id", FLOAT_ID, "$1").alias("key"), "id")
        spellings = spellings.union(listed.select("id", F.lit(None).cast("string")))
        of_log = spellings.groupBy("key").agg(F.collect_set("id").alias("ids"))
        ids = of_log.select("key", F.explode_outer("ids").alias("id"))
        ids = ids.select(F.coalesce("id", "key").alias("id"))
    number = F.row_number().over(Window.orderBy(F.length("id"), "id")) - 1
    return ids.dropna().distinct().select(number.alias("user"), "id")


def number_items(
    events: DataFrame,
    with_titles: bool = False,
    guests: DataFrame | None = None,
    extra_ids: DataFrame | None = None,
    types: TypeRolesAndWeights = ALL_GOALS,
) -> pa.Table:
    """Returns a row for each item of `events`, `guests` and `extra_ids`, on the driver.

    The columns are `item` (its number), `id`, `key` (a hash of the id), `has_dislikes`,
    `has_users`, `first_seen` (in microseconds, and null without likes), and if asked for `title`:
    the one that most of its events have, or of several such the smallest.
    """
    kinds = {"id": pa.string(), "key": pa.int32(), "has_dislikes": pa.bool_()}
    kinds |= {"has_users": pa.bool_(), "first_seen": pa.float64()}
    aggregates = [F.hash("item"), F.max("dislike").eqNullSafe(True), F.max("has_user")]
    aggregates.append(F.min("time").cast("double"))
    parts = [_aggregate_items(events, with_titles, types).withColumn("has_user", F.lit(True))]
    if guests is not None:
        of_guests = _aggregate_items(guests, with_titles, types)
        parts.append(of_guests.withColumn("has_user", F.lit(False)))
    if extra_ids is not None:
        has_user = F.col("user").isNotNull() if "user" in extra_ids.columns else F.lit(False)
        parts.append(extra_ids.select("item", has_user.alias("has_user")))
    sums = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), parts)
    if with_titles:
        sums = sums.groupBy("item", F.trim("title").alias("title")).agg(
            *(F.max(name).alias(name) for name in ("dislike", "has_user")),
            F.min("time").alias("time"),
            F.sum("rows").alias("rows"),
        )
        usual_first = F.when(F.col("title") != "", F.struct(-F.col("rows"), "title"))
        aggregates.append(F.min(usual_first)["title"])
        kinds["title"] = pa.string()
    rows = sums.groupBy("item").agg(*aggregates).coalesce(1).limit(limits.MAX_ITEMS + 1).collect()
    if len(rows) > limits.MAX_ITEMS:
        raise InputError(
            f"The log has more than {limits.MAX_ITEMS:,} distinct items, which is the limit; "
            "check source.columns.item."
        )
    rows.sort(key=lambda row: (len(row[0]), row[0]))
    columns = {
        name: pa.array([row[at] for row in rows], kind)
        for at, (name, kind) in enumerate(kinds.items())
    }
    return pa.table({"item": pa.array(range(len(rows)), pa.int32()), **columns})


def _aggregate_items(events: DataFrame, with_titles: bool, types: TypeRolesAndWeights) -> DataFrame:
    """Aggregates by item, or by item and title: the rows, the first like's time, any dislike."""
    keys = ["item", "title"] if with_titles else ["item"]
    sums = {"dislike": "any", "time": "min", "rows": "sum"}

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        for chunk in in_chunks(blocks, CHUNK_EVENTS):
            dislike = chunk.batch["dislike"].fill_null(False)
            # A return or a write-off does not show that an item is for sale.
            time = pc.if_else(dislike, None, chunk.batch["time"].cast(pa.int64()))
            inputs = {"dislike": dislike, "time": time, "rows": pa.repeat(1, len(chunk))}
            grouped = pa.table(chunk.columns | inputs).group_by(keys, use_threads=False)
            totals = grouped.aggregate(list(sums.items())).combine_chunks().to_batches()[0]
            yield {key: totals[key] for key in keys} | {
                name: totals[f"{name}_{function}"] for name, function in sums.items()
            }

    schema = "".join(f"{key} string, " for key in keys) + "dislike boolean, time long, rows long"
    return map_partitions(types.read(events, *keys, "dislike", "time"), run, schema)


def numbered_events(
    events: DataFrame,
    item_ids: pa.Array,
    with_values: bool,
    types: TypeRolesAndWeights,
    with_dislikes: bool = False,
    with_baskets: bool = False,
    with_types: bool = False,
) -> DataFrame:
    """Returns the rows of `tables.EVENTS`, with each item as its position in `item_ids`.

    The column `detail` is a hash that tells apart events of one user, item and time.
    """
    with_interests = types.has_role("interest")
    wanted = {
        "dislike boolean": with_dislikes,
        "held_out boolean": "held_out" in events.columns,
        "basket long": with_baskets,
        "value float": with_values,
        "price float": "price" in events.columns,
        "type tinyint": with_types,
        "interest boolean": with_interests,
        "weight float": bool(types.weights),
        "relative_weight float": with_interests or bool(types.weights),
    }

    def number(chunk: Block) -> Columns:
        rows, value = chunk.batch, chunk["value"]
        basket = _by_distinct(rows["basket"], _hashes, tables.NO_BASKET)
        # Unequal odd factors keep a type from standing in for a basket of the same name.
        detail = 3 * _by_distinct(rows["value"], _hashes, 0) + 5 * basket
        detail += _by_distinct(rows["type"], _hashes, 0)
        if "price" in chunk:
            detail += 7 * _by_distinct(rows["price"], _hashes, 0)
        dislike = rows["dislike"].fill_null(False).to_numpy(zero_copy_only=False)
        if with_dislikes:
            # A dislike comes after a like of the same instant, and so decides.
            detail = np.where(dislike, detail & (2**63 - 1), detail | -(2**63))
        numbered = chunk.columns | {
            "item": pc.index_in(rows["item"], item_ids),
            "time": rows["time"].cast(pa.int64()),
            "detail": detail,
            "dislike": dislike,
            "basket": basket,
            "value": value.astype(np.float32),
        }
        if "price" in chunk:
            numbered["price"] = chunk["price"].astype(np.float32)
        if with_types:
            numbered["type"] = types.numbers_of(rows["type"])
        if with_interests or types.weights:
            numbered |= {
                "interest": types.is_of_role(rows["type"], "interest") & ~dislike,
                "weight": types.weights_of(rows["type"]).astype(np.float32),
                "relative_weight": types.relative_weights(rows["type"]).astype(np.float32),
            }
        return numbered

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        return map(number, in_chunks(blocks, CHUNK_EVENTS))

    schema = ["user string, item int, time long, detail long", *filter(wanted.get, wanted)]
    read = types.read(events, *(name for name in events.columns if name != "title"))
    return map_partitions(read, run, ", ".join(schema))


def _by_distinct(column: pa.Array, function: Callable[[pa.Array], Array], null: float) -> Array:
    """Maps a column with `function`, which gets only its distinct values. Nulls become `null`."""
    if column.null_count == len(column):
        return np.full(len(column), null)
    distinct = column.dictionary_encode()
    results = np.append(function(distinct.dictionary), null)
    return np.asarray(results[distinct.indices.fill_null(-1).to_numpy()])


def _hashes(values: pa.Array) -> Array:
    hashes = pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    # The hash of the number 0 is 0, which stands for no value.
    return np.asarray(hashes.view(np.int64) | 1)


def build_timelines(events: DataFrame, users: DataFrame, for_all: bool = False) -> DataFrame:
    """Groups numbered events by user, in order of time and item, without duplicates.

    `users` is `tables.USERS`. With `for_all`, those who have no events get an empty timeline. Spark
    shuffles a user's events in bundles of bytes.
    """
    kinds = {name: kind for name, kind in events.dtypes if name != "user"}
    record = np.dtype([(name, _NUMPY_TYPES[kind]) for name, kind in kinds.items()])
    schema = f"id {dict(events.dtypes)['user']}, events binary"
    bundles = map_partitions(events, partial(_pack_bundles, record), schema)
    numbers = users.withColumn("key", F.hash("id")).hint("shuffle_hash")
    by_id = bundles.repartition(partitions(events.sparkSession), "id")
    shuffled = by_id.join(numbers, "id", "right" if for_all else "inner")

    def group(blocks: Iterator[Block]) -> Iterator[Columns]:
        if not (rows := concatenated(blocks)):
            return
        has_events = np.asarray(rows.batch["events"].is_valid())
        if bundles := rows.where(has_events):
            yield group_events(_unpack_bundles(record, bundles))
        if idle := rows.where(~has_events):
            nothing = idle.unpacked("events", record)
            yield {**idle.columns, "copies": nothing.lengths} | {
                array: nothing.with_values(nothing.values[column])
                for column, array in _ARRAY_COLUMNS.items()
                if column in kinds
            }

    optional = [
        f"{_ARRAY_COLUMNS[name]} array<{kind}>"
        for name, kind in kinds.items()
        if name in _OPTIONAL_COLUMNS
    ]
    return map_partitions(shuffled.drop("id"), group, ", ".join([tables.TIMELINES, *optional]))


def _pack_bundles(record: np.dtype, blocks: Iterator[Block]) -> Iterator[Columns]:
    """Packs each user's events within a chunk into one row of bytes."""
    for events in in_chunks(blocks, CHUNK_EVENTS):
        users = events.batch["user"].dictionary_encode()
        codes = users.indices.to_numpy()
        order, records = _by_user(codes), np.empty(len(events), record)
        for name in record.names or ():
            records[name] = events[name][order]
        rows = Ragged.from_lengths(np.bincount(codes), records)
        yield {"id": users.dictionary, "events": as_bytes(rows)}


def _unpack_bundles(record: np.dtype, bundles: Block) -> Mapping[str, Array]:
    """Returns the bundles' events as flat columns. Sorting bundles spares most event sorting."""
    rows = bundles.unpacked("events", record)
    order = np.lexsort((rows.values["time"][rows.offsets[:-1]], bundles["user"]))
    bundles = Block(bundles.batch.take(order))
    rows = bundles.unpacked("events", record)
    events = {name: np.ascontiguousarray(rows.values[name]) for name in record.names or ()}
    return events | {name: np.repeat(bundles[name], rows.lengths) for name in ("user", "key")}


def guest_timelines(rows: DataFrame, items: DataFrame) -> DataFrame:
    """Returns a timeline for each basket of guests' rows. `items` is `tables.ITEMS`."""
    numbered = rows.withColumnRenamed("item", "id").join(F.broadcast(items), "id", "inner")
    # A dislike comes after a like of the same instant, as in a user's timeline.
    event = F.struct(F.unix_micros("time").alias("time"), "item", "dislike")
    grouped = numbered.groupBy("basket").agg(F.sort_array(F.collect_set(event)).alias("events"))
    return grouped.select(
        F.hash("basket").alias("key"),
        *(
            F.col("events")[name].alias(_ARRAY_COLUMNS[name])
            for name in ("item", "time", "dislike")
        ),
        F.array_repeat(F.xxhash64("basket"), F.size("events")).alias("baskets"),
    )


def group_events(events: Mapping[str, Array]) -> Columns:
    """Returns the timelines of one partition's events. `copies` counts a user's duplicates."""
    users = events["user"]
    order = _event_order(users, events["time"], events["item"], events["detail"])
    numbers = np.flatnonzero(counts := np.bincount(users))
    lengths = np.bincount(users[order])[numbers]
    keys = events["key"][order[np.cumsum(lengths) - 1]]
    return {"user": numbers, "key": keys, "copies": counts[numbers] - lengths} | {
        array: Ragged.from_lengths(lengths, events[column][order])
        for column, array in _ARRAY_COLUMNS.items()
        if column in events
    }


@njit(cache=True)
def _by_user(users: Array) -> Array:
    """Returns the positions that sort the events by user. It is a stable counting sort."""
    starts = np.cumsum(np.bincount(users))
    order = np.empty(len(users), np.int32)
    for event in range(len(users) - 1, -1, -1):
        starts[users[event]] -= 1
        order[starts[users[event]]] = event
    return order


@njit(cache=True)
def _event_order(users: Array, times: Array, items: Array, details: Array) -> Array:
    """Returns the positions of the distinct events, by user, time, item and detail."""
    order, kept, start = _by_user(users), 0, 0
    for count in np.bincount(users):
        of_user, start = order[start : start + count], start + count
        of_user = _sorted_by(times, of_user)
        if not _is_ascending(times, of_user, True):
            of_user = _sorted_by(times, _sorted_by(items, _sorted_by(details, of_user)))
        last = -1
        for event in of_user:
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
    """Sorts events by their keys, stably. Most are in order already."""
    return (
        events
        if _is_ascending(keys, events, False)
        else events[np.argsort(keys[events], kind="mergesort")]
    )


@njit(cache=True)
def _is_ascending(keys: Array, events: Array, strictly: bool) -> bool:
    """Whether each event's key is above that of the one before or, unless `strictly`, equal."""
    ascends = True
    for at in range(1, len(events)):
        key, before = keys[events[at]], keys[events[at - 1]]
        ascends &= key > before if strictly else key >= before
    return ascends
