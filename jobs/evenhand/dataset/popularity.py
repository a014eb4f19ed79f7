"""How popular each item is: the head and the long tail, PopCount, and outliers.

An outlier is a user or an item with too many events to be what it seems, such as a bot or a
placeholder for missing ids. An outlier user's events do not count towards PopCount or PageRank, and
do not move a time split. That user is still trained on and served. An outlier item only gets a
warning. PageRank is in `pagerank.py`.
"""

import math
from typing import Literal

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.dataset.settings import PopCount
from evenhand.dataset.weights import affinity
from evenhand.deferred import njit
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

# So that even the oldest event counts for something.
MIN_RECENCY = 1e-6

# An outlier has more than this share of all events, and more than this many.
OUTLIER_SHARE = 0.05
OUTLIER_EVENTS = 100
# In a log of few users everyone has a large share. So an outlier user also has more than so many
# times the events of the user at this quantile.
TIMES_BUSY_USER = 10
BUSY_QUANTILE = 0.9
# Outlier items have more than so many times the events of the next item, and are at most so many.
TIMES_NEXT_ITEM = 3
MAX_OUTLIER_ITEMS = 3
# Of one user's events for one item, so many count towards its popularity.
MAX_REPEATS = 100


def long_tail(pop: Array, head_share: float, head_by: Literal["items", "events"]) -> Array:
    """Marks the items outside the head.

    The head is the most popular items that make up `head_share` of the items, or of all `pop`.
    """
    order = np.argsort(-pop, kind="stable")
    mass = np.cumsum(pop[order]) if head_by == "events" else np.arange(1, len(pop) + 1)
    # Rounded first, because 0.2 × 15 is slightly above 3 in floating point.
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


def popcount(timelines: DataFrame, items: int, settings: PopCount) -> Array:
    """Returns each item's sum of weight × recency: Eq. 2 of Machado et al. (2024).

    `timelines` hold only the events that count, as `counted_timelines` gives them.
    """
    span = (0, 0)
    if settings.recency != "none":
        (row,) = timelines.agg(F.min(F.array_min("times")), F.max(F.array_max("times"))).collect()
        span = (row[0], row[1])

    def add_up(block: Block) -> Totals:
        amounts = _recency(block.ragged("times").values, span, settings) * _weights(block, settings)
        return {"sum": np.bincount(block.ragged("items").values, amounts, items)}

    return np.asarray(sum_blocks(timelines, add_up)["sum"])


def _recency(times: Array, span: tuple[int, int], settings: PopCount) -> Array:
    oldest, newest = span
    if settings.recency == "none" or oldest == newest:
        return np.ones(len(times))
    if settings.recency == "linear":
        return np.maximum((times - oldest) / (newest - oldest), MIN_RECENCY)
    half_lives = (newest - times) / DAY_MICROS / settings.half_life_days
    return np.maximum(0.5**half_lives, MIN_RECENCY)


def _weights(block: Block, settings: PopCount) -> Array | float:
    if settings.weight == "none":
        return 1.0
    column = "values" if settings.weight == "value" else "weights"
    return affinity(np.nan_to_num(block.ragged(column).values, nan=1))


def user_limit(events: Array, users: Array) -> int | None:
    """Returns the number of events above which a user is an outlier, or None if nobody is.

    It takes a histogram: each number of events that occurs, ascending, and how many users have it.
    """
    if not len(events):
        return None
    place = int(BUSY_QUANTILE * (users.sum() - 1))
    busy = events[np.searchsorted(np.cumsum(users), place, side="right")]
    ordinary = np.ones(len(events), bool)
    while True:
        # The share is of the events that are left, so that a large bot cannot hide a smaller one.
        limit = max(
            OUTLIER_EVENTS, TIMES_BUSY_USER * busy, OUTLIER_SHARE * (events @ (users * ordinary))
        )
        if events[ordinary].max() <= limit:
            return None if ordinary.all() else int(limit)
        ordinary = events <= limit


def outlier_items(events: Array) -> Array:
    """Returns the outlier items, largest first, given each item's count of events."""
    top = np.argsort(-events, kind="stable")[: MAX_OUTLIER_ITEMS + 1]
    counts, following = events[top[:-1]], events[top[1:]]
    is_large = counts > max(OUTLIER_EVENTS, OUTLIER_SHARE * events.sum())
    gaps = np.flatnonzero(is_large & (following > 0) & (counts > TIMES_NEXT_ITEM * following))
    return top[: gaps.max(initial=-1) + 1]


def outlier_users_warning(events: list[int], total: int) -> str:
    """Returns the warning about users who have so many `events` each. It names no user's id."""
    who = "One user holds" if len(events) == 1 else f"{len(events):,} users hold"
    return (
        f"{who} {sum(events) / total:.0%} of the events ({sum(events):,}), as a bot or a "
        "placeholder for missing ids would. To see who that is, count the log's rows by user. "
        "These events do not count towards PopCount or PageRank."
    )


def within_pair_limit(items: Ragged, among: Array) -> Array:
    """Marks, of the events in `among`, each user's latest `MAX_REPEATS` for each item."""
    return _within_pair_limit(items.offsets, items.values, among, MAX_REPEATS)


@njit(cache=True)
def _within_pair_limit(offsets: Array, items: Array, among: Array, most: int) -> Array:
    marked = among.copy()
    visits = np.zeros(items.max() + 1 if len(items) else 0, np.int32)
    for row in np.flatnonzero(np.diff(offsets) > most):
        for event in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            visits[items[event]] += among[event]
            marked[event] &= visits[items[event]] <= most
        visits[items[offsets[row] : offsets[row + 1]]] = 0
    return marked
