"""A log with numbers in place of its ids, and one row for each user.

Numbers for ids. They follow id order, so they depend on the ids alone.

Turns all that an event has besides its user into numbers.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.dataset.event_roles import ALL_GOALS, EventTypes
from evenhand.dataset.table_store import TableStore
from evenhand.dataset.timelines import CHUNK_EVENTS, build_timelines, guest_timelines
from evenhand.errors import InputError
from evenhand.ingest.settings import EventRoles
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, in_chunks, map_partitions
from evenhand.spark.parquet import from_pandas
from evenhand.spark.ragged import Array
from evenhand.spark.tables import ITEMS


@dataclass(frozen=True)
class NumberedLog:
    # `tables.USERS` and `tables.TIMELINES`.
    users: DataFrame
    timelines: DataFrame
    # Row i is item i of the timelines, as `number_items` describes it.
    items: pd.DataFrame
    has_times: bool = True
    # The timelines of guests' baskets, without their interests, where the log has any.
    guests: DataFrame | None = None

    @staticmethod
    def of(
        events: DataFrame,
        tables: TableStore,
        *,
        has_times: bool = True,
        with_titles: bool = False,
        with_values: bool = False,
        with_baskets: bool = False,
        roles: EventRoles | None = None,
        type_weights: Mapping[str, float] | None = None,
        guests: DataFrame | None = None,
        extra_ids: DataFrame | None = None,
    ) -> "NumberedLog":
        """Numbers the ids of a table of `tables.EVENTS`, and groups its events by user.

        The `further_ids` (`item`, and perhaps `user`) get numbers too, though they have no events.
        So do the items of `guests`, which are rows of the same form as the events. Events that
        the `roles` say were only shown are left out, and so are ids that have no others.
        """
        types = EventTypes.of(roles, type_weights)
        # Each ends in a single task, which would leave the other cores idle.
        with ThreadPoolExecutor(1) as beside:
            user_numbers = number_users(events, extra_ids, types)
            numbering = beside.submit(tables.keep, "users", user_numbers)
            numbers = number_items(events, with_titles, guests, extra_ids, types)
        users = numbering.result()
        ids, items = numbers["id"].combine_chunks(), numbers.to_pandas()
        with_dislikes = bool(items["has_dislikes"].any())
        numbered = numbered_events(events, ids, with_values, types, with_dislikes, with_baskets)
        of_users = tables.keep("timelines", build_timelines(numbered, users))
        if guests is not None:
            rows = types.read(guests, "basket", "item", "time", "dislike", with_interests=False)
            guests = tables.keep("guests", guest_timelines(rows, item_numbers(events, items["id"])))
        return NumberedLog(users, of_users, items, has_times, guests)

    @property
    def item_keys(self) -> Array:
        """A hash of each item's id."""
        return np.asarray(self.items["key"])


def item_numbers(beside: DataFrame, ids: pd.Series) -> DataFrame:
    """A Spark table of `tables.ITEMS` that numbers each id by its place in `ids`.

    It belongs to the same session as `beside`.
    """
    table = pd.DataFrame({"item": np.arange(len(ids), dtype=np.int32), "id": ids.to_numpy(object)})
    return from_pandas(beside.sparkSession, table, ITEMS)


def number_users(
    events: DataFrame, further: DataFrame | None = None, types: EventTypes = ALL_GOALS
) -> DataFrame:
    """Numbers the users, as `tables.USERS`. Only distinct ids pass through the one sorting task.

    Those in the column `user` of `further` are numbered too, if it has one.
    """

    def distinct(blocks: Iterator[Block]) -> Iterator[Columns]:
        return ({"id": x.batch["user"].unique()} for x in in_chunks(blocks, CHUNK_EVENTS))

    ids = map_partitions(types.read(events, "user"), distinct, "id string")
    if further is not None and "user" in further.columns:
        ids = ids.union(further.select("user"))
    number = F.row_number().over(Window.orderBy(F.length("id"), "id")) - 1
    return ids.dropna().distinct().select(number.alias("user"), "id")


def number_items(
    events: DataFrame,
    with_titles: bool = False,
    guests: DataFrame | None = None,
    further: DataFrame | None = None,
    types: EventTypes = ALL_GOALS,
) -> pa.Table:
    """A row for each item of `tables.EVENTS`, of `guests` and of `further`, on the driver.

    The columns are `item` (its number), `id`, `key` (a hash of the id), `has_dislikes`,
    `has_users`, `first_seen` (in microseconds, and null without likes), and if asked for `title`:
    the one that most of its events have, or of several such the smallest.
    """
    kinds = {"id": pa.string(), "key": pa.int32(), "has_dislikes": pa.bool_()}
    kinds |= {"has_users": pa.bool_(), "first_seen": pa.float64()}
    facts = [F.hash("item"), F.max("dislike").eqNullSafe(True), F.max("has_user")]
    facts.append(F.min("time").cast("double"))
    parts = [_summed_up(events, with_titles, types).withColumn("has_user", F.lit(True))]
    if guests is not None:
        parts.append(_summed_up(guests, with_titles, types).withColumn("has_user", F.lit(False)))
    if further is not None:
        has_user = F.col("user").isNotNull() if "user" in further.columns else F.lit(False)
        parts.append(further.select("item", has_user.alias("has_user")))
    sums = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), parts)
    if with_titles:
        sums = sums.groupBy("item", F.trim("title").alias("title")).agg(
            *(F.max(name).alias(name) for name in ("dislike", "has_user")),
            F.min("time").alias("time"),
            F.sum("rows").alias("rows"),
        )
        usual_first = F.when(F.col("title") != "", F.struct(-F.col("rows"), "title"))
        facts.append(F.min(usual_first)["title"])
        kinds["title"] = pa.string()
    rows = sums.groupBy("item").agg(*facts).coalesce(1).limit(limits.MAX_ITEMS + 1).collect()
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


def _summed_up(events: DataFrame, with_titles: bool, types: EventTypes) -> DataFrame:
    """Partial sums by item, or by item and title: the rows, the first like and any dislike."""
    keys = ["item", "title"] if with_titles else ["item"]
    sums = {"dislike": "any", "time": "min", "rows": "sum"}

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        for chunk in in_chunks(blocks, CHUNK_EVENTS):
            dislike = chunk.batch["dislike"].fill_null(False)
            # A return or a write-off does not show that an item is for sale.
            time = pc.if_else(dislike, None, chunk.batch["time"].cast(pa.int64()))
            own = {"dislike": dislike, "time": time, "rows": pa.repeat(1, len(chunk))}
            grouped = pa.table(chunk.columns | own).group_by(keys, use_threads=False)
            found = grouped.aggregate(list(sums.items())).combine_chunks().to_batches()[0]
            yield {x: found[x] for x in keys} | {x: found[f"{x}_{how}"] for x, how in sums.items()}

    schema = "".join(f"{key} string, " for key in keys) + "dislike boolean, time long, rows long"
    return map_partitions(types.read(events, *keys, "dislike", "time"), run, schema)


def numbered_events(
    events: DataFrame,
    item_ids: pa.Array,
    with_values: bool,
    types: EventTypes,
    with_dislikes: bool = False,
    with_baskets: bool = False,
) -> DataFrame:
    """The rows of `tables.EVENTS`, with each item as its place in `item_ids`.

    The column `detail` is a hash that tells apart events of one user, item and time.
    """
    with_interests = types.has_role("interest")
    wanted = {
        "dislike boolean": with_dislikes,
        "held_out boolean": "held_out" in events.columns,
        "basket long": with_baskets,
        "value float": with_values,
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
        dislike = rows["dislike"].fill_null(False).to_numpy(zero_copy_only=False)
        if with_dislikes:
            # A dislike comes after a like of the same instant, and so has the last word.
            detail = np.where(dislike, detail & (2**63 - 1), detail | -(2**63))
        numbered = chunk.columns | {
            "item": pc.index_in(rows["item"], item_ids),
            "time": rows["time"].cast(pa.int64()),
            "detail": detail,
            "dislike": dislike,
            "basket": basket,
            "value": value.astype(np.float32),
        }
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
    """Each cell's result, with `function` applied once to each distinct one."""
    if column.null_count == len(column):
        return np.full(len(column), null)
    distinct = column.dictionary_encode()
    results = np.append(function(distinct.dictionary), null)
    return np.asarray(results[distinct.indices.fill_null(-1).to_numpy()])


def _hashes(values: pa.Array) -> Array:
    hashes = pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    # The hash of the number 0 is 0, which stands for no value.
    return np.asarray(hashes.view(np.int64) | 1)
