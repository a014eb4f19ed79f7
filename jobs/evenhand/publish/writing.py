"""Turns a run's lists, which have numbers in place of ids, into the tables of a version."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.user_attributes import Attribute
from evenhand.publish.files import PUBLISHED_SCHEMA, VersionFiles, lists_column
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.apply import list_for_visitors, on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelf_folds import row_keys
from evenhand.recommend.shelves import MAIN, USER, Shelf
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks, map_partitions
from evenhand.spark.parquet import select_keeping_fusion, write_in_python
from evenhand.spark.ragged import Array, Ragged
from evenhand.storage import Location

# So many of each user's events are kept for `evenhand show`.
RECENT_EVENTS = 10
# Reading one user's rows costs one row group.
ROW_GROUP_BYTES = 8 << 20


class ShelfLists(NamedTuple):
    """One shelf's finished lists, as `tables.LISTS`, and the settings that made them."""

    shelf: Shelf
    recipe: Recipe
    lists: DataFrame


@dataclass(frozen=True)
class VersionWriter:
    """Writes the tables of one version."""

    files: VersionFiles
    catalogue: Catalogue
    # The run's `tables.USERS`, and all of each user's events.
    users: DataFrame
    timelines: DataFrame
    # The users' attributes, which a shelf may be for.
    attributes: Sequence[Attribute] = ()

    def write_shelf(self, name: str, shelf_lists: ShelfLists) -> None:
        """Writes a shelf's lists and, if they are for users, its list for unknown visitors."""
        (shelf, recipe, lists), files = shelf_lists, self.files.shelf(name)
        if shelf.for_ != USER:
            # There are at most as many lists as items, so one task can sort them.
            lists = lists.coalesce(1).sortWithinPartitions("user")
            keys = row_keys(shelf, self.catalogue, self.attributes)
            rows = self._explode(lists, pa.array(keys, pa.string()))
            _write_parquet(rows.withColumnRenamed("user", shelf.key_column), files.lists)
            return
        lists = lists.join(self.users, "user", "inner")
        if name == MAIN:
            self._write_main_lists_and_users(lists)
        else:
            write_in_python(self._explode(lists.orderBy("id")), files.lists, compact=True)
        files.visitors.write_table(self._visitors_list(recipe))

    def write_items(self, log_item_ids: pd.Series, titles: pd.Series | None) -> None:
        """Writes `items`, whose row i is item i of the timelines. `titles` is indexed by id."""
        ids = log_item_ids
        trained = self.catalogue.items.assign(number=np.arange(self.catalogue.size)).set_index("id")
        columns = {
            "item": (ids, pa.string()),
            "number": (ids.map(trained["number"]), pa.int32()),
            "title": ([None] * len(ids) if titles is None else ids.map(titles), pa.string()),
            "tail": (ids.map(trained["tail"]), pa.bool_()),
        }
        arrays = {
            name: pa.array(values, from_pandas=True).cast(arrow_type)
            for name, (values, arrow_type) in columns.items()
        }
        self.files.items.write_table(pa.table(arrays))

    def _write_main_lists_and_users(self, lists: DataFrame) -> None:
        """Both tables are sorted by the user's id, so they share one sort."""
        schema = "user int, events int, recent array<int>, recent_times array<long>"
        timelines = select_keeping_fusion(self.timelines, "user", "items", "times")
        recent = map_blocks(timelines, _recent_events, schema)
        rows = lists.join(recent, "user", "left").orderBy("id").persist()
        try:
            write_in_python(self._explode(rows), self.files.lists, compact=True)
            ids = F.col("id").alias("user"), F.col("user").alias("number")
            users = rows.select(*ids, "base", "events", "recent", "recent_times")
            _write_parquet(users, self.files.users)
        finally:
            rows.unpersist()

    def _explode(self, lists: DataFrame, keys: pa.Array | None = None) -> DataFrame:
        """Returns `tables.PUBLISHED`, with a row for each recommendation.

        A list's key is its column `id`, or else the entry of `keys` that its number picks.
        """
        item_ids = pa.array(self.catalogue.with_untrained.items["id"], pa.string())

        def explode(blocks: Iterator[Block]) -> Iterator[Columns]:
            for block in blocks:
                block_keys = block.batch["id"] if keys is None else keys.take(block["user"])
                yield _recommendations(block, block_keys, item_ids)

        columns = ["id" if keys is None else "user", "items", "scores", "sources"]
        schema = tables.PUBLISHED
        if "because" in lists.columns:
            columns, schema = [*columns, "because"], f"{schema}, because string"
        return map_partitions(lists.select(*columns), explode, schema)

    def _visitors_list(self, recipe: Recipe) -> pa.Table:
        schema = PUBLISHED_SCHEMA.remove(0)
        if recipe.model.offers_only_repeats and recipe.rules.fallback == "none":
            # A visitor has had nothing that could be had again.
            return schema.empty_table()
        listed = list_for_visitors(recipe.rules, self.catalogue, recipe.k)
        columns = {
            "item": self.catalogue.with_untrained.items["id"].iloc[listed.items.values].tolist(),
            "rank": listed.items.positions() + 1,
            "score": listed.scores,
            "source": [tables.SOURCES[source] for source in listed.sources],
        }
        return pa.table(columns, schema=schema)


def exposure_table(
    catalogue: Catalogue, rules: Rules, lists_by_item: Mapping[str, Array]
) -> pa.Table:
    """Returns a version's `exposure`, with a row for each item, trained on or not.

    Args:
        catalogue: The items.
        rules: The main list's rules, which say what is on offer.
        lists_by_item: By the shelf's name, how many of its lists hold each item.
    """
    items = catalogue.with_untrained.items
    columns = {
        "item": pa.array(items["id"], pa.string()),
        "on_offer": on_offer(rules, items),
        "events": items.get("goal_events", items["events"]).to_numpy(np.int64),
    }
    return pa.table(columns | {lists_column(name): n for name, n in lists_by_item.items()})


def _recommendations(block: Block, keys: pa.Array, item_ids: pa.Array) -> Columns:
    def ids_of(numbers: Array) -> pa.Array:
        # A refused version is written too, and its entries may be no item at all.
        return item_ids.take(pa.array(numbers, mask=(numbers < 0) | (numbers >= len(item_ids))))

    items = block.ragged("items")
    columns = {
        "user": keys.take(items.owners()),
        "item": ids_of(items.values),
        "rank": items.positions() + 1,
        "score": block.ragged("scores").values,
        "source": pa.array(tables.SOURCES).take(block.ragged("sources").values),
    }
    if "because" in block:
        columns["because"] = ids_of(block.ragged("because").values)
    return columns


def _recent_events(timelines: Block) -> Columns:
    """Returns each user's number of events, and their last events, newest first."""
    items, times = timelines.ragged("items"), timelines.ragged("times")
    lengths = np.minimum(items.lengths, RECENT_EVENTS)
    last = Ragged.from_lengths(lengths, np.repeat(items.offsets[1:] - 1, lengths))
    positions = last.values - last.positions()
    return {
        "events": items.lengths,
        "recent": last.with_values(items.values[positions]),
        "recent_times": last.with_values(times.values[positions]),
    }


def _write_parquet(frame: DataFrame, folder: Location) -> None:
    writer = frame.write.mode("overwrite").option("parquet.block.size", ROW_GROUP_BYTES)
    writer.parquet(folder.spark_uri)
