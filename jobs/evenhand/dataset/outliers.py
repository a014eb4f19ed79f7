"""Users and items that hold too much of a log to be what they seem: bots and placeholders."""

import numpy as np

from evenhand.deferred import njit
from evenhand.spark.ragged import Array, Ragged

# Nobody is outsized with less than this share of the events, or with no more than this many.
SHARE, FEW_EVENTS = 0.05, 100
# In a log of few users everyone has a large share, so a user also has to dwarf the busy ones.
BUSY_QUANTILE, TIMES_BUSY_USER = 0.9, 10
# An item has to dwarf the next in line. Up to this many may do so together.
TIMES_NEXT_ITEM, MOST_OUTSIZED_ITEMS = 3, 3
# Of one user's events for one item, so many count towards its popularity.
MOST_REPEATS = 100


def user_limit(events: Array, users: Array) -> int | None:
    """The number of events above which a user is outsized, or None if nobody is.

    It takes a histogram: each number of events that occurs, ascending, and how many users have it.
    """
    if not len(events):
        return None
    place = int(BUSY_QUANTILE * (users.sum() - 1))
    busy = events[np.searchsorted(np.cumsum(users), place, side="right")]
    ordinary = np.ones(len(events), bool)
    while True:
        # The share is of the events that are left, so that a large bot cannot hide a smaller one.
        limit = max(FEW_EVENTS, TIMES_BUSY_USER * busy, SHARE * (events @ (users * ordinary)))
        if events[ordinary].max() <= limit:
            return None if ordinary.all() else int(limit)
        ordinary = events <= limit


def outlier_items(events: Array) -> Array:
    """The numbers of the outsized items, largest first, given each item's count of events."""
    top = np.argsort(-events, kind="stable")[: MOST_OUTSIZED_ITEMS + 1]
    own, following = events[top[:-1]], events[top[1:]]
    is_large = own > max(FEW_EVENTS, SHARE * events.sum())
    gaps = np.flatnonzero(is_large & (following > 0) & (own > TIMES_NEXT_ITEM * following))
    return top[: gaps.max(initial=-1) + 1]


def within_repeats(items: Ragged, among: Array) -> Array:
    """Marks, of the events in `among`, each user's latest `MOST_REPEATS` for each item."""
    return _within_repeats(items.offsets, items.values, among, MOST_REPEATS)


def outlier_users_warning(events: list[int], total: int) -> str:
    """Returns the warning about users who have so many `events` each. It names no user's id."""
    who = "One user holds" if len(events) == 1 else f"{len(events):,} users hold"
    return (
        f"{who} {sum(events) / total:.0%} of the events ({sum(events):,}), as a bot or a "
        "placeholder for missing ids would. To see who that is, count the log's rows by user. "
        "These events do not count towards PopCount or PageRank."
    )


@njit(cache=True)
def _within_repeats(offsets: Array, items: Array, among: Array, most: int) -> Array:
    marked = among.copy()
    visits = np.zeros(items.max() + 1 if len(items) else 0, np.int32)
    for row in np.flatnonzero(np.diff(offsets) > most):
        for event in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            visits[items[event]] += among[event]
            marked[event] &= visits[items[event]] <= most
        visits[items[offsets[row] : offsets[row + 1]]] = 0
    return marked
