"""A fold's goals as baskets, which the shelves for items and values learn from and are tested on.

A basket is given by the log's basket column. Without one, it is a user's events up to a pause.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.folds import Fold
from evenhand.dataset.splits import Selection
from evenhand.limits import MAX_BASKET
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import BASKET_GAP_MICROS


def build_baskets(fold: Fold, held_out: bool = False) -> DataFrame:
    """Returns the fold's training or held-out baskets, guests' included, as `tables.BASKETS`."""
    sources = [(fold.log.timelines, fold.selection)]
    if fold.log.guests is not None:
        sources.append((fold.log.guests, fold.selection.for_guests()))
    schema = "key int, number int, time long, items array<int>"
    parts = (
        map_blocks(timelines, BasketBuilder(selection, fold.number_by_log_number, held_out), schema)
        for timelines, selection in sources
    )
    lot = F.xxhash64("key", "number", "time") / 2.0**64 + 0.5
    return (
        reduce(DataFrame.union, parts)
        .withColumn("lot", lot)
        .select(tables.field_names(tables.BASKETS))
    )


def sampled_baskets(fold: Fold, most_lines: int) -> DataFrame:
    """Returns a sample of the fold's training baskets, with about `most_lines` events in all."""
    lines = fold.catalogue.with_untrained.items["goal_events"].sum()
    return build_baskets(fold).where(F.col("lot") < float(most_lines / max(lines, 1)))


@dataclass(frozen=True)
class BasketBuilder:
    """Turns a block of timelines into a row for each basket, which has a `number` for its user."""

    selection: Selection
    # The fold's number for each item of the timelines.
    numbers: Array
    held_out: bool

    def __call__(self, block: Block) -> Columns:
        training, test = self.selection.masks(block)
        items, times = block.ragged("items"), block.ragged("times")
        basket_ids = np.zeros(len(items.values), np.int64)
        if "baskets" in block:
            basket_ids = block.ragged("baskets").values
        # A bot's or a placeholder's events are close in time without belonging together.
        is_usable = (basket_ids != tables.NO_BASKET) | self.selection.without_outlier_users(
            block, training | test
        )
        among = liked(block, without_interests(block, test if self.held_out else training))
        among = among & is_usable
        times, basket_ids = times.where(among), basket_ids[among]
        basket, firsts = _number_baskets(times, basket_ids)

        lines = np.unique(basket << 32 | self.numbers[items.values[among]])
        contents = Ragged.from_lengths(np.bincount(lines >> 32), lines.astype(np.int32))
        owners, is_small = times.owners()[firsts], contents.lengths <= MAX_BASKET
        kept = contents.values[np.repeat(is_small, contents.lengths)]
        return {
            "key": block["key"][owners][is_small],
            "number": times.positions()[firsts][is_small],
            "time": times.values[firsts][is_small],
            "items": Ragged.from_lengths(contents.lengths[is_small], kept),
        }


def _number_baskets(times: Ragged, basket_ids: Array) -> tuple[Array, Array]:
    """Returns the number of each event's basket, and the position of each basket's first event."""
    owners = times.owners()
    opens = np.ones(len(owners), bool)
    opens[1:] = np.diff(times.values) > BASKET_GAP_MICROS
    labels = np.where(basket_ids == tables.NO_BASKET, np.cumsum(opens), basket_ids)
    distinct = np.unique(labels, return_inverse=True)[1]
    _, firsts, basket = np.unique(owners << 32 | distinct, return_index=True, return_inverse=True)
    return basket, firsts
