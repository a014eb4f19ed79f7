"""Looks back at the lists of the date before a run: how they did, and how the new ones differ."""

from math import ceil

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import NumberedLog, item_numbers
from evenhand.dataset.splits import Cut, Selection, to_micros
from evenhand.ingest.events import end_of_day
from evenhand.metrics.list_stats import ACCURACY
from evenhand.metrics.per_user import Lists, hit_metrics, in_same_row
from evenhand.publish.manifest import ChangeRates, ListChanges, LiveScore
from evenhand.publish.versions import Version
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, Totals, map_blocks, never_broadcast, sum_blocks
from evenhand.spark.parquet import read_in_jvm, select_keeping_fusion
from evenhand.spark.ragged import Ragged

# Stands in an earlier list for an item that the log no longer has. It keeps its place, and equals
# no other item.
MISSING_ITEM = 2**31 - 1
# The changes are counted for about so many users at most, who are picked by a hash of their ids.
MAX_COMPARED_USERS = 20_000


def score_live(
    spark: SparkSession, version: Version, log: NumberedLog, timezone: str
) -> LiveScore | None:
    """Returns the accuracy of a version's lists on the events since the end of its date.

    A user whom the version does not know is scored on its list for visitors. The result is None if
    nobody has since taken an item that their list could have held.
    """
    config = version.manifest.config
    k, repeats = config["k"], config["rules"]["repeats"]
    users = _truth_since(log, to_micros(end_of_day(version.date, timezone)), repeats)
    numbers = {id_: number for number, id_ in enumerate(log.items["id"])}
    visitor_ids = version.files.visitors.read_table()["item"].to_pylist()
    visitor_list = np.array([numbers.get(id_, MISSING_ITEM) for id_ in visitor_ids], np.int32)

    def sum_metrics(block: Block) -> Totals:
        is_visitor = block["is_visitor"]
        visitors_items = np.tile(visitor_list, np.count_nonzero(is_visitor))
        visitors_lists = Ragged.from_lengths(is_visitor * len(visitor_list), visitors_items)
        lists = Lists.top(block.ragged("items").joined(visitors_lists), k)
        per_user = hit_metrics(lists, block.ragged("truth"))
        return {"users": len(block), **{name: per_user[name].sum() for name in ACCURACY}}

    sums = sum_blocks(_with_live_lists(spark, users, version, log), sum_metrics)
    if not sums:
        return None
    metrics = {f"{name}_at_{k}": sums[name] / sums["users"] for name in ACCURACY}
    return LiveScore(date=version.date, version=version.name, users=sums["users"], metrics=metrics)


def _truth_since(log: NumberedLog, start: int, repeats: bool) -> DataFrame:
    """Returns the `id` and `truth` of each user with items to find from that microsecond on."""
    cut = Cut("time", first=(start, 0.0))
    selection = Selection(cuts=(cut,), repeats=repeats, item_keys=log.item_keys)
    active = log.timelines.where(F.element_at("times", -1) >= start)
    size = len(log.items)
    rows = build_histories(active, selection, np.arange(size, dtype=np.int32), size, ())
    return rows.where(F.size("truth") > 0).join(log.users, "user", "inner").select("id", "truth")


def _with_live_lists(
    spark: SparkSession, users: DataFrame, version: Version, log: NumberedLog
) -> DataFrame:
    """Returns each user's `truth` and listed `items`, and whether they count as `is_visitor`."""
    known_users = read_in_jvm(spark, version.files.users, schema="user string").selectExpr(
        "user as id", "false as is_visitor"
    )
    # They are read twice, and few users are active between two runs.
    users = users.localCheckpoint()
    lists = _grouped(_rows_of(spark, version).join(users, "id", "left_semi"), log)
    joined = users.join(lists, "id", "left").join(known_users, "id", "left")
    return joined.select("truth", "items", "is_visitor").fillna({"is_visitor": True})


def list_changes(
    version: Version, log: NumberedLog, lists: DataFrame, catalogue: Catalogue
) -> ListChanges | None:
    """Returns how far the main lists differ from a version's, or None if they share no user.

    Args:
        version: Has the earlier lists.
        log: Tonight's log.
        lists: Tonight's `tables.LISTS`.
        catalogue: Says which item each number in those stands for.
    """
    spark, one_in = lists.sparkSession, ceil(log.users.count() / MAX_COMPARED_USERS)
    log_numbers = catalogue.with_untrained.items["timeline_number"].to_numpy(np.int32)

    def is_sampled(id_column: str) -> Column:
        return F.pmod(F.hash(id_column), F.lit(one_in)) == 0

    def count_events(timelines: Block) -> Columns:
        return {"events": timelines.ragged("items").lengths}

    def count(block: Block) -> Totals:
        earlier, now = block.ragged("earlier_items"), block.ragged("items")
        now = now.with_values(log_numbers[now.values])
        figures = {
            "users": np.ones(len(block), int),
            "first_picks": now.padded(-1, 1)[:, 0] != earlier.padded(-1, 1)[:, 0],
            "entries": now.lengths,
            "new_entries": now.where(~in_same_row(now, earlier)).lengths,
        }
        groups = {"all": slice(None), "idle": block["is_idle"]}
        return {
            (group, name): int(values[members].sum())
            for group, members in groups.items()
            for name, values in figures.items()
        }

    known = read_in_jvm(spark, version.files.users, schema="user string, events int")
    known = known.where(is_sampled("user") & (F.col("events") > 0)).toDF("id", "earlier_events")
    earlier = _grouped(_rows_of(spark, version).where(is_sampled("id")), log)
    timelines = select_keeping_fusion(log.timelines, "user", "items")
    users = (
        earlier.withColumnRenamed("items", "earlier_items")
        .join(never_broadcast(known), "id")
        .join(never_broadcast(log.users.where(is_sampled("id"))), "id")
        .join(never_broadcast(map_blocks(timelines, count_events, "user int, events int")), "user")
        .join(never_broadcast(lists.select("user", "items").where("size(items) > 0")), "user")
    )
    # Counting events also notices those that came late, and works in a log without times.
    is_idle = F.col("events").eqNullSafe(F.col("earlier_events")).alias("is_idle")
    sums = sum_blocks(users.select("earlier_items", "items", is_idle), count)

    def rates_of(group: str) -> ChangeRates | None:
        if not sums.get((group, "entries")):
            return None
        return ChangeRates(
            users=sums[group, "users"],
            first_pick_changed=sums[group, "first_picks"] / sums[group, "users"],
            picks_replaced=sums[group, "new_entries"] / sums[group, "entries"],
        )

    if (of_all := rates_of("all")) is None:
        return None
    return ListChanges(date=version.date, version=version.name, all=of_all, idle=rates_of("idle"))


def _rows_of(spark: SparkSession, version: Version) -> DataFrame:
    """Returns the user's `id`, the `item_id` and the `rank` of each entry of the main lists."""
    rows = read_in_jvm(spark, version.files.lists, schema=tables.PUBLISHED)
    return rows.selectExpr("user as id", "item as item_id", "rank")


def _grouped(rows: DataFrame, log: NumberedLog) -> DataFrame:
    """Turns such rows into each user's `id` and `items`, which have the log's numbers."""
    numbers = item_numbers(rows, log.items["id"]).withColumnRenamed("id", "item_id")
    entry = F.struct("rank", F.coalesce("item", F.lit(MISSING_ITEM)).alias("item"))
    return (
        rows.join(F.broadcast(numbers), "item_id", "left")
        .groupBy("id")
        .agg(F.sort_array(F.collect_list(entry))["item"].alias("items"))
    )
