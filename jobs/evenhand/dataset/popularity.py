"""PopCount, Eq. 2 of Machado et al. (2024): the sum of weight × recency over an item's events."""

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.settings import PopCount
from evenhand.dataset.weights import affinity
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS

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
