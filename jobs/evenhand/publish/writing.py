"""Turns a run's numbered lists into the tables of a version.

A version's `exposure`: how many lists hold each item.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.publish.files import PUBLISHED_SCHEMA, ListFiles, VersionFiles, lists_column
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.arranging import list_for_visitors
from evenhand.recommend.rules.rulebook import on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks, map_partitions
from evenhand.spark.parquet import select_columns, write_parts
from evenhand.spark.ragged import Array, Ragged
from evenhand.storage import Location

RECENT_EVENTS = 10
# Reading one user's rows costs one row group.
ROW_GROUP_BYTES = 8 << 20


def write_lists(
    files: VersionFiles,
    lists: DataFrame,
    users: DataFrame,
    timelines: DataFrame,
    catalogue: Catalogue,
) -> None:
    """Writes the version's `lists` and `users`, from the run's tables of the same names."""
    schema = "user int, events int, recent array<int>, recent_times array<long>"
    recent = map_blocks(select_columns(timelines, "user", "items", "times"), _recent, schema)
    rows = lists.join(users, "user", "inner").join(recent, "user", "left").orderBy("id").persist()
    try:
        write_parts(_exploded(rows, catalogue), files.lists, compact=True)
        who = F.col("id").alias("user"), F.col("user").alias("number")
        _write(rows.select(*who, "base", "events", "recent", "recent_times"), files.users)
    finally:
        rows.unpersist()


def _recent(timelines: Block) -> Columns:
    """Each user's last events, newest first."""
    items, times = timelines.ragged("items"), timelines.ragged("times")
    lengths = np.minimum(items.lengths, RECENT_EVENTS)
    last = Ragged.from_lengths(lengths, np.repeat(items.offsets[1:] - 1, lengths))
    places = last.values - last.positions()
    return {
        "events": items.lengths,
        "recent": last.with_values(items.values[places]),
        "recent_times": last.with_values(times.values[places]),
    }


def write_user_shelf(
    files: ListFiles, lists: DataFrame, users: DataFrame, catalogue: Catalogue
) -> None:
    rows = lists.join(users, "user", "inner").orderBy("id")
    write_parts(_exploded(rows, catalogue), files.lists, compact=True)


def write_keyed_shelf(
    files: ListFiles, lists: DataFrame, column: str, keys: pd.Index, catalogue: Catalogue
) -> None:
    """Writes a shelf whose row r is the list for `keys[r]`, which goes into `column`."""
    # There are at most as many rows as items, so one task can sort them.
    rows = lists.coalesce(1).sortWithinPartitions("user")
    published = _exploded(rows, catalogue, pa.array(keys, pa.string()))
    _write(published.withColumnRenamed("user", column), files.lists)


def _exploded(lists: DataFrame, catalogue: Catalogue, keys: pa.Array | None = None) -> DataFrame:
    """`tables.PUBLISHED`, from lists that have their `id`, or whose number picks it in `keys`."""
    item_ids = pa.array(catalogue.with_untrained.items["id"], pa.string())

    def explode(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            owners = block.batch["id"] if keys is None else keys.take(block["user"])
            yield recommendations(block, owners, item_ids)

    reasons = ["because"] if "because" in lists.columns else []
    needed = lists.select("id" if keys is None else "user", "items", "scores", "sources", *reasons)
    return map_partitions(needed, explode, tables.PUBLISHED + ", because string" * len(reasons))


def recommendations(block: Block, keys: pa.Array, item_ids: pa.Array) -> Columns:
    items = block.ragged("items")
    owners, positions = items.owners(), items.positions()

    def ids_of(numbers: Array) -> pa.Array:
        # A refused version is written too, and its entries may be no item at all.
        return item_ids.take(pa.array(numbers, mask=(numbers < 0) | (numbers >= len(item_ids))))

    return {
        **({"because": ids_of(block.ragged("because").values)} if "because" in block else {}),
        "user": keys.take(owners),
        "item": ids_of(items.values),
        "rank": positions + 1,
        "score": block.ragged("scores").values,
        "source": pa.array(tables.SOURCES).take(block.ragged("sources").values),
    }


def visitors_list(catalogue: Catalogue, recipe: Recipe) -> pa.Table:
    if recipe.model.type == "repeat" and recipe.rules.fallback == "none":
        # A visitor has had nothing that could be had again.
        return PUBLISHED_SCHEMA.remove(0).empty_table()
    listed = list_for_visitors(recipe.rules, catalogue, recipe.k)
    columns = {
        "item": catalogue.with_untrained.items["id"].iloc[listed.items.values].tolist(),
        "rank": listed.items.positions() + 1,
        "score": listed.scores,
        "source": [tables.SOURCES[source] for source in listed.sources],
    }
    return pa.table(columns, schema=PUBLISHED_SCHEMA.remove(0))


def item_table(log_ids: pd.Series, catalogue: Catalogue, titles: pd.Series | None) -> pa.Table:
    """The version's `items`, whose row i is item i of the timelines. `titles` is indexed by id."""
    trained = catalogue.items.assign(number=np.arange(catalogue.size)).set_index("id")
    columns = {
        "item": (log_ids, pa.string()),
        "number": (log_ids.map(trained["number"]), pa.int32()),
        "title": ([None] * len(log_ids) if titles is None else log_ids.map(titles), pa.string()),
        "tail": (log_ids.map(trained["tail"]), pa.bool_()),
    }
    return pa.table(
        {
            name: pa.array(data, from_pandas=True).cast(kind)
            for name, (data, kind) in columns.items()
        }
    )


def _write(frame: DataFrame, target: Location) -> None:
    writer = frame.write.mode("overwrite").option("parquet.block.size", ROW_GROUP_BYTES)
    writer.parquet(target.spark_uri)


def exposure_table(catalogue: Catalogue, rules: Rules, lists: Mapping[str, Array]) -> pa.Table:
    """A row for each item of the widened catalogue. `lists` has its counts by the shelf's name."""
    items = catalogue.with_untrained.items
    columns = {
        "item": pa.array(items["id"], pa.string()),
        "on_offer": on_offer(rules, items),
        "events": items.get("goal_events", items["events"]).to_numpy(np.int64),
    }
    return pa.table(columns | {lists_column(name): counts for name, counts in lists.items()})
