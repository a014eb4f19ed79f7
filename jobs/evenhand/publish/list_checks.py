"""Counts the faults in a run's finished lists, and their exposure, in one pass over all shelves.

The checks trust nothing that the scorer was told: they look at the log and the rules again.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.event_roles import without_interests
from evenhand.deferred import njit
from evenhand.metrics.exposure import ExposureCounter
from evenhand.metrics.list_stats import ListStats
from evenhand.publish.gate import FAULTS, served_count_name
from evenhand.publish.writing import ShelfLists
from evenhand.recommend.guarantees.bounds import Groups, count_exposure
from evenhand.recommend.rules.apply import on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelves import ITEM, USER
from evenhand.spark.blocks import Block, Columns, Totals, as_bytes, map_blocks, sum_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import FROM_MODEL


class CheckedLists(NamedTuple):
    # By the keys of `gate.FAULTS`.
    faults: dict[str, int]
    # The numbers of recommendations and of lists that the model filled, and the exposure.
    stats: ListStats
    # For each numbered item, how many of the lists hold it.
    lists_by_item: Array
    # By the key of each guarantee that the lists break, how many values or items miss it.
    broken_guarantees: dict[str, int]


def check_lists(
    shelves: Mapping[str, ShelfLists],
    catalogue: Catalogue,
    timelines: DataFrame,
    log_item_ids: pd.Series,
) -> dict[str, CheckedLists]:
    """Checks and counts each shelf's lists.

    Args:
        shelves: The finished lists, by the shelf's name.
        catalogue: Says which item each number in the lists stands for.
        timelines: All of each user's events.
        log_item_ids: The id of each item number in `timelines`.
    """
    seen, counter = _seen_items(timelines), ExposureCounter.of(catalogue)
    checks, frames = [], []
    for number, (shelf, recipe, lists) in enumerate(shelves.values()):
        rows = lists.withColumn("rows", F.count("*").over(Window.partitionBy("user")))
        if shelf.for_ == USER:
            rows = seen.join(rows.hint("shuffle_hash"), "user", "right")
            seen_ids = log_item_ids
        else:
            rows = rows.withColumns(
                {"seen": F.lit(None).cast("binary"), "has_no_events": F.lit(False)}
            )
            seen_ids = catalogue.with_untrained.items["id"]
        frames.append(
            rows.withColumns({"shelf": F.lit(number), "is_item": F.lit(shelf.for_ == ITEM)})
        )
        checks.append(ListCheck.of(catalogue, seen_ids, recipe.rules, recipe.k))

    recipes, item_count = [each.recipe for each in shelves.values()], catalogue.numbered_items
    has_guarantees = [bool(recipe.guarantees) for recipe in recipes]

    def count(block: Block) -> Totals:
        # No item may be on its own list, so it counts as having seen itself.
        itself = Ragged.from_lengths(block["is_item"], block["user"][block["is_item"]])
        block = Block.of(block.columns | {"seen": block.unpacked("seen", np.int32).joined(itself)})
        totals: Totals = {}
        for number in np.unique(block["shelf"]).tolist():
            rows = block.where(block["shelf"] == number)
            totals |= {(number, "check", key): n for key, n in checks[number](rows).items()}
            totals |= {(number, "exposure", key): n for key, n in counter.totals(rows).items()}
            if has_guarantees[number]:
                lists = rows.ragged("items")
                known = lists.where((lists.values >= 0) & (lists.values < item_count))
                totals[number, "guarantees"] = count_exposure(known, item_count)
        return totals

    totals = sum_blocks(reduce(DataFrame.unionByName, frames), count)

    def result(number: int, name: str) -> CheckedLists:
        checked, exposure = (
            {key[2]: amount for key, amount in totals.items() if key[:2] == (number, kind)}
            for kind in ("check", "exposure")
        )
        counts = {
            "recommendations": checked.get("recommendations", 0),
            served_count_name(name): checked.get("served", 0),
        }
        broken, recipe = {}, recipes[number]
        if (by_item := totals.get((number, "guarantees"))) is not None:
            broken = Groups.of(recipe.guarantees, catalogue, recipe.rules).broken(by_item)
        return CheckedLists(
            {fault: checked.get(fault, 0) for fault in FAULTS},
            counter.figures(exposure).joined(ListStats(counts=counts)),
            counter.lists_by_item(exposure),
            broken,
        )

    return {name: result(number, name) for number, name in enumerate(shelves)}


def _seen_items(timelines: DataFrame) -> DataFrame:
    """Returns each `user` with the items of their goals and dislikes, packed as `seen`."""

    def pack(block: Block) -> Columns:
        items = block.ragged("items")
        is_seen = without_interests(block, np.ones(len(items.values), bool))
        return {"seen": as_bytes(items.where(is_seen)), "has_no_events": items.lengths == 0}

    columns = (name for name in ("user", "items", "interests") if name in timelines.columns)
    schema = "user int, seen binary, has_no_events boolean"
    return map_blocks(select_keeping_fusion(timelines, *columns), pack, schema)


@dataclass(frozen=True)
class ListCheck:
    """Counts the faults in blocks of `tables.LISTS`.

    A block has two more columns: the items that the user has `seen`, and how many `rows` the user
    has in the whole table.
    """

    k: int
    repeats: bool
    is_forbidden: Array
    # For each item of the catalogue, the number that it has in `seen`.
    seen_numbers: Array

    @staticmethod
    def of(catalogue: Catalogue, seen_ids: pd.Series, rules: Rules, k: int) -> "ListCheck":
        """`seen_ids` has the id of each item number in the column `seen`."""
        items = catalogue.with_untrained.items
        seen_numbers = pd.Index(seen_ids).get_indexer(items["id"])
        return ListCheck(k, rules.repeats, ~on_offer(rules, items), seen_numbers)

    def __call__(self, block: Block) -> Totals:
        entries, scores, sources = (block.ragged(name) for name in ("items", "scores", "sources"))
        items = entries.where((entries.values >= 0) & (entries.values < len(self.is_forbidden)))
        doubled_in_a_list = np.count_nonzero(np.diff(np.sort(items.pair_keys())) == 0)
        in_doubled_lists = entries.lengths[block["rows"] > 1].sum()
        unscored = np.abs(entries.lengths - scores.lengths).sum()
        renumbered = items.with_values(self.seen_numbers[items.values])
        is_served = sources.where(sources.values == FROM_MODEL).lengths > 0
        if "has_no_events" in block:
            # Whether attributes alone let the model serve a user can change in one night.
            is_served &= ~np.asarray(block.batch["has_no_events"].fill_null(False))
        counts = {
            "recommendations": len(entries.values),
            "served": np.count_nonzero(is_served),
            "unknown": len(entries.values) - len(items.values),
            "blocked": self.is_forbidden[items.values].sum(),
            "doubled": doubled_in_a_list + in_doubled_lists,
            "non_finite": np.sum(~np.isfinite(scores.values)) + unscored,
            "seen": 0 if self.repeats else _count_seen(renumbered, block.ragged("seen")),
            "past_k": np.maximum(entries.lengths - self.k, 0).sum(),
        }
        return {name: int(count) for name, count in counts.items()}


@njit(cache=True)
def _count_seen(lists: Ragged, seen: Ragged) -> int:
    """Counts the entries of `lists` that are also in the same row of `seen`."""
    if not (len(lists.values) and len(seen.values)):
        return 0
    # The spare last place is for -1, the number of an item that the log does not have.
    last_seen_by = np.full(max(lists.values.max(), seen.values.max()) + 2, -1)
    count = 0
    for user in range(len(lists.offsets) - 1):
        for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
            last_seen_by[item] = user
        for item in lists.values[lists.offsets[user] : lists.offsets[user + 1]]:
            count += last_seen_by[item] == user
    return count


def count_items_in_stock(log_item_ids: pd.Series, items_file: pd.DataFrame) -> int:
    """Counts the log's items that the items file lists, and does not mark as unavailable."""
    if "available" in items_file:
        items_file = items_file[items_file["available"].eq(True).fillna(False).astype(bool)]
    return int(log_item_ids.isin(items_file["id"]).sum())
