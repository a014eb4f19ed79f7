"""Numbers for ids. They follow id order, so they depend on the ids alone."""

from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.dataset.event_roles import ALL_GOALS, EventTypes
from evenhand.errors import InputError
from evenhand.spark.blocks import Block, Columns, in_chunks, map_partitions

# Events are summed up so many at a time, and Spark adds up the rest.
CHUNK_EVENTS = 2_000_000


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
