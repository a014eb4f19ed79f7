"""Scores the lists that were live before a run against the events that came after them."""

import datetime as dt

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import NumberedLog, item_numbers
from evenhand.dataset.selection import Cut, Selection
from evenhand.dataset.splits import to_micros
from evenhand.metrics.accuracy import ACCURACY, hit_metrics
from evenhand.metrics.inputs import Lists
from evenhand.pipeline.run import end_of_day
from evenhand.publish.manifest import LiveScore
from evenhand.publish.versions import Version
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import read_parquet
from evenhand.spark.ragged import Ragged

# Stands in a list for an item that the log has lost. It keeps its place, and is no hit.
GONE = 2**31 - 1


def score_live(
    spark: SparkSession, version: Version, log: NumberedLog, zone: dt.tzinfo
) -> LiveScore | None:
    """The accuracy of a version's lists on the log's events since the end of the version's date.

    It is None if nobody has taken an item since then that their list could have held.
    """
    config = version.manifest.config
    k, repeats = config["k"], config["rules"]["repeats"]
    start = end_of_day(version.date, zone)
    users = _truth_since(log, to_micros(start), repeats)
    numbers = {id_: number for number, id_ in enumerate(log.items["id"])}
    for_visitors = [
        numbers.get(x, GONE) for x in version.files.visitors.read_table()["item"].to_pylist()
    ]

    def totals(block: Block) -> Totals:
        is_visitor = block["is_visitor"]
        shown = np.tile(np.array(for_visitors, np.int32), np.count_nonzero(is_visitor))
        offered = block.ragged("items").joined(
            Ragged.from_lengths(is_visitor * len(for_visitors), shown)
        )
        found = hit_metrics(Lists.top(offered, k), block.ragged("truth"))
        return {"users": len(block), **{name: found[name].sum() for name in ACCURACY}}

    found = sum_blocks(_with_lists(spark, users, version, log), totals)
    if not found:
        return None
    metrics = {f"{name}_at_{k}": found[name] / found["users"] for name in ACCURACY}
    return LiveScore(date=version.date, version=version.name, users=found["users"], metrics=metrics)


def _truth_since(log: NumberedLog, start: int, repeats: bool) -> DataFrame:
    """The `id` and the `truth` of each user who has some from `start` on, in the log's numbers."""
    cut = Cut("time", first=(start, 0.0))
    selection = Selection(cuts=(cut,), repeats=repeats, item_keys=log.item_keys)
    active = log.timelines.where(F.element_at("times", -1) >= start)
    size = len(log.items)
    rows = build_histories(active, selection, np.arange(size, dtype=np.int32), size, ())
    return rows.where(F.size("truth") > 0).join(log.users, "user", "inner").select("id", "truth")


def _with_lists(
    spark: SparkSession, users: DataFrame, version: Version, log: NumberedLog
) -> DataFrame:
    """Each user's `truth` and listed `items`. One whom the version does not know `is_visitor`."""
    known = read_parquet(spark, version.files.users, schema="user string").selectExpr(
        "user as id", "false as is_visitor"
    )
    rows = read_parquet(spark, version.files.lists, schema=tables.PUBLISHED).selectExpr(
        "user as id", "item as item_id", "rank"
    )
    # Read twice, and few users are active between two runs.
    users = users.localCheckpoint()
    numbers = item_numbers(users, log.items["id"]).withColumnRenamed("id", "item_id")
    entry = F.struct("rank", F.coalesce("item", F.lit(GONE)).alias("item"))
    lists = (
        rows.join(users, "id", "left_semi")
        .join(F.broadcast(numbers), "item_id", "left")
        .groupBy("id")
        .agg(F.sort_array(F.collect_list(entry))["item"].alias("items"))
    )
    joined = users.join(lists, "id", "left").join(known, "id", "left")
    return joined.select("truth", "items", "is_visitor").fillna({"is_visitor": True})
