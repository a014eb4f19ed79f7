"""Runs the gate's checks on the main list and every shelf, and counts exposure, in one pass."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from evenhand.folds.dislikes import without_interests
from evenhand.metrics.published import ExposureCounter
from evenhand.pipeline.items import log_item_ids
from evenhand.pipeline.run import Run
from evenhand.publish.files import MAIN
from evenhand.publish.list_checks import ListCheck
from evenhand.recommend.shelves import ITEM, USER
from evenhand.results import ListStats
from evenhand.runs.opening import open_log
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, Totals, as_bytes, map_blocks, sum_blocks
from evenhand.spark.files import read_parquet
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array, Ragged


class CheckedLists(NamedTuple):
    # What `ListCheck` counts.
    counts: Totals
    figures: ListStats
    # For each numbered item, how many of the lists hold it.
    lists_by_item: Array


def check_lists(spark: SparkSession, run: Run) -> dict[str, CheckedLists]:
    """Checks and counts each shelf's lists, by name, and the main ones under `MAIN`."""
    catalogue, log_ids = run.final.read_catalogue(), log_item_ids(run)
    seen = _seen_items(open_log(spark, run).timelines)
    recipes, checks, frames = run.recipes, [], []
    counter = ExposureCounter.of(catalogue)
    for number, (name, recipe) in enumerate(recipes.items()):
        files = run.final if name == MAIN else run.final.shelf(name)
        for_ = USER if name == MAIN else run.pipeline.shelves[name].for_
        rows = read_parquet(spark, files.lists, schema=tables.LISTS)
        rows = rows.withColumn("rows", F.count("*").over(Window.partitionBy("user")))
        if for_ == USER:
            rows, seen_ids = seen.join(rows.hint("shuffle_hash"), "user", "right"), log_ids
        else:
            nothing = F.lit(None).cast("binary")
            rows, seen_ids = rows.withColumn("seen", nothing), catalogue.with_untrained.items["id"]
        rows = rows.withColumn("is_item", F.lit(for_ == ITEM))
        frames.append(rows.withColumn("shelf", F.lit(number)))
        checks.append(ListCheck.of(catalogue, seen_ids, recipe.rules, recipe.k))

    def count(block: Block) -> Totals:
        # An item has "seen" only itself, under the catalogue's own number.
        own = Ragged.from_lengths(block["is_item"], block["user"][block["is_item"]])
        block = Block.of(block.columns | {"seen": block.unpacked("seen", np.int32).joined(own)})
        totals: Totals = {}
        for number in np.unique(block["shelf"]).tolist():
            rows = block.where(block["shelf"] == number)
            totals |= {(number, "check", key): x for key, x in checks[number](rows).items()}
            totals |= {(number, "exposure", key): x for key, x in counter.totals(rows).items()}
        return totals

    found = sum_blocks(reduce(DataFrame.unionByName, frames), count)

    def checked(number: int) -> CheckedLists:
        counts, exposure = (
            {key[2]: amount for key, amount in found.items() if key[:2] == (number, kind)}
            for kind in ("check", "exposure")
        )
        return CheckedLists(counts, counter.figures(exposure), counter.lists_by_item(exposure))

    return {name: checked(number) for number, name in enumerate(recipes)}


def _seen_items(timelines: DataFrame) -> DataFrame:
    """Each `user` with the items of their goals and dislikes, packed as the column `seen`."""

    def packed(block: Block) -> Columns:
        items = block.ragged("items")
        is_seen = without_interests(block, np.ones(len(items.values), bool))
        return {"seen": as_bytes(items.where(is_seen))}

    read = (name for name in ("user", "items", "interests") if name in timelines.columns)
    return map_blocks(select_columns(timelines, *read), packed, "user int, seen binary")
