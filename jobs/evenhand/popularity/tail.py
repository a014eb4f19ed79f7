"""Which items form the long tail."""

import math
from typing import Literal

import numpy as np

from evenhand.spark.ragged import Array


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
