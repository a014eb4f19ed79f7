"""Weights that folds, models and metrics share: of an amount, of an event's age, and of a rank."""

from __future__ import annotations

from collections.abc import Sequence

from evenhand.deferred import njit, np
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

LINEAR_UP_TO = 10
# Faded visits are whole multiples of 1 / this, so that their sum is the same in any order.
FIXED_POINT_ONE = 2**32
# The most that all-time popularity adds to an item's faded users. It orders ties and idle items.
TIE_BREAK = 1e-4


def affinity(amounts: Array) -> Array:
    """Returns how much each rating, count or quantity says about taste.

    Up to 10 that is the amount itself. Above, it grows with the logarithm: 80,000 counts as 100.
    """
    amounts = np.maximum(amounts, 0, dtype=np.float32)
    if amounts.max(initial=0) <= LINEAR_UP_TO:
        return amounts
    excess = np.log(np.maximum(amounts / LINEAR_UP_TO, 1))
    return np.minimum(amounts, LINEAR_UP_TO) + LINEAR_UP_TO * excess


def faded_users(
    visits: Ragged,
    times: Array,
    among: Array,
    now: int,
    half_lives: Sequence[float],
    items: int,
    visit_weights: Array | None = None,
) -> Array:
    """Counts each item's users, each for less the longer ago their latest visit to it was.

    Args:
        visits: Each user's items, oldest first.
        times: The time of each visit, in microseconds.
        among: Marks the visits that count.
        now: The time at which a visit counts as 1.
        half_lives: The days in which a visit's weight halves. Several are counted at once.
        items: The number of items.
        visit_weights: A further factor for each visit, of at most 1.

    Returns:
        Items × half-lives, as integers in units of 1 / `FIXED_POINT_ONE`.
    """
    totals = np.zeros((items, len(half_lives)), np.int64)
    rates = 1 / (np.array(half_lives, float) * DAY_MICROS)
    _add_faded(visits.offsets, visits.values, times, among, now, rates, visit_weights, totals)
    return totals


@njit(cache=True)
def _add_faded(
    offsets: Array,
    items: Array,
    times: Array,
    among: Array,
    now: int,
    rates: Array,
    visit_weights: Array | None,
    totals: Array,
) -> None:
    last_visitor = np.full(len(totals), -1, np.int32)
    weights, weighed_age = np.full(len(rates), FIXED_POINT_ONE, np.int64), 0
    for user in range(len(offsets) - 1):
        for visit in range(offsets[user + 1] - 1, offsets[user] - 1, -1):
            item = items[visit]
            if not among[visit] or last_visitor[item] == user:
                continue
            last_visitor[item] = user
            age = max(now - times[visit], 0)
            if age != weighed_age:
                weighed_age = age
                for column in range(len(rates)):
                    halvings = age * rates[column]
                    weights[column] = FIXED_POINT_ONE * np.exp2(-halvings) if halvings <= 32 else 0
            for column in range(len(rates)):
                if visit_weights is None:
                    totals[item, column] += weights[column]
                else:
                    totals[item, column] += np.int64(weights[column] * visit_weights[visit])


def trend_shares(users: Array, pop: Array) -> Array:
    """Returns each item's share of all faded `users`. Its all-time users, `pop`, break ties."""
    amounts = users + TIE_BREAK * pop / pop.max()
    return (amounts / amounts.sum()).astype(np.float32)


def discounts(k: int) -> Array:
    """Returns the weight in DCG of each of the first k ranks."""
    return 1 / np.log2(np.arange(k) + 2)


def ideal_dcg(truth: Ragged, k: int) -> Array:
    """Returns the DCG of each user's best possible list of k items; NaN if `truth` is empty."""
    return np.concatenate([[np.nan], np.cumsum(discounts(k))])[np.minimum(truth.lengths, k)]
