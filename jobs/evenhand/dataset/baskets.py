"""A fold's goals as baskets: by the log's basket column, or else by being close in time."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.folds import Fold
from evenhand.dataset.selection import Selection
from evenhand.limits import MAX_BASKET, SESSION_GAP_MICROS
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged


def build_baskets(fold: Fold, held_out: bool = False) -> DataFrame:
    """The fold's training or held-out baskets, guests' included, as `tables.BASKETS`."""
    sides = [(fold.log.timelines, fold.selection)]
    if fold.log.guests is not None:
        sides.append((fold.log.guests, fold.selection.for_guests()))
    schema = "key int, number int, time long, items array<int>"
    parts = (
        map_blocks(timelines, BasketBuilder(selection, fold.numbers, held_out), schema)
        for timelines, selection in sides
    )
    lot = F.xxhash64("key", "number", "time") / 2.0**64 + 0.5
    return (
        reduce(DataFrame.union, parts)
        .withColumn("lot", lot)
        .select(tables.field_names(tables.BASKETS))
    )


def sampled_baskets(fold: Fold, most_lines: int) -> DataFrame:
    """As many of the fold's training baskets as hold about so many events, drawn by lot."""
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
        named = np.zeros(len(items.values), np.int64)
        if "baskets" in block:
            named = block.ragged("baskets").values
        # A bot's or a placeholder's events are close in time without belonging together.
        is_usable = (named != tables.NO_BASKET) | self.selection.ordinary(block, training | test)
        among = liked(block, without_interests(block, test if self.held_out else training))
        among = among & is_usable
        times, named = times.where(among), named[among]
        basket, firsts = _numbered(times, named)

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


def _numbered(times: Ragged, named: Array) -> tuple[Array, Array]:
    """The number of each event's basket, and the place of each basket's first event."""
    owners = times.owners()
    opens = np.ones(len(owners), bool)
    opens[1:] = np.diff(times.values) > SESSION_GAP_MICROS
    labels = np.where(named == tables.NO_BASKET, np.cumsum(opens), named)
    distinct = np.unique(labels, return_inverse=True)[1]
    _, firsts, basket = np.unique(owners << 32 | distinct, return_index=True, return_inverse=True)
    return basket, firsts
