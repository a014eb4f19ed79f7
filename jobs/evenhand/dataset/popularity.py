"""Which items form the long tail.

PopCount, Eq. 2 of Machado et al. (2024): the sum of weight × recency over an item's events.
"""

import math
from typing import Literal

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.settings import PopCount
from evenhand.dataset.weights import affinity
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS


def long_tail(pop: Array, head_share: float, head_by: Literal["items", "events"]) -> Array:
    """Marks the items outside the head.

    The head is the most popular items that make up `head_share` of the items, or of all `pop`.
    """
    order = np.argsort(-pop, kind="stable")
    mass = np.cumsum(pop[order]) if head_by == "events" else np.arange(1, len(pop) + 1)
    # Rounded first, because 0.2 × 15 is a hair above 3.
    wanted = math.ceil(round(head_share * int(mass[-1]), 6))
    tail = np.ones(len(pop), bool)
    tail[order[: np.searchsorted(mass, wanted) + 1]] = False
    return tail


def best_sellers(buyers: Array, head_share: float, head_by: Literal["items", "events"]) -> Array:
    """Marks the head of the items that have `buyers`, less any that only tie with its tail.

    In a short time most items sell once or twice, and their ids must not decide between them.
    """
    sold = buyers[buyers > 0]
    tail = sold[long_tail(sold, head_share, head_by)] if len(sold) else sold
    return np.asarray(buyers > tail.max(initial=0))


LEAST_RECENCY = 1e-6


def popcount(timelines: DataFrame, items: int, settings: PopCount) -> Array:
    """Each item's PopCount, from `timelines` that hold only the training events that count."""
    span = (0, 0)
    if settings.recency != "none":
        (row,) = timelines.agg(F.min(F.array_min("times")), F.max(F.array_max("times"))).collect()
        span = (row[0], row[1])

    def add_up(block: Block) -> Totals:
        amounts = recency(block.ragged("times").values, span, settings) * _weights(block, settings)
        return {"sum": np.bincount(block.ragged("items").values, amounts, items)}

    return np.asarray(sum_blocks(timelines, add_up)["sum"])


def recency(times: Array, span: tuple[int, int], settings: PopCount) -> Array:
    oldest, newest = span
    if settings.recency == "none" or oldest == newest:
        return np.ones(len(times))
    if settings.recency == "linear":
        return np.maximum((times - oldest) / (newest - oldest), LEAST_RECENCY)
    half_lives = (newest - times) / DAY_MICROS / settings.half_life_days
    return np.maximum(0.5**half_lives, LEAST_RECENCY)


def _weights(block: Block, settings: PopCount) -> Array | float:
    if settings.weight == "none":
        return 1.0
    column = "values" if settings.weight == "value" else "weights"
    return affinity(np.nan_to_num(block.ragged(column).values, nan=1))
