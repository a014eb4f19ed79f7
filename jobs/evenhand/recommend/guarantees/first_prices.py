"""Estimates the prices of a large shard's floors, so that its auction starts near its end.

When most groups are short, all prices must rise together, and bids get there only by taking the
same slots from each other many times. Here no list is changed. Users and prices take turns: a
sample of users pick their best lists at the prices, and the prices move towards the floors, by
steps that grow while they keep their direction and shrink when they turn (Rprop).

The picks ignore the caps and FA*IR's table. That is safe, since the auction keeps those, and mends
whatever the estimate has missed.
"""

import numpy as np

from evenhand.deferred import njit
from evenhand.recommend.guarantees.bounds import Bounds
from evenhand.recommend.guarantees.replacements import Options
from evenhand.spark.ragged import Array

# The sample is every so many users.
STRIDE, ROUNDS = 8, 30
STEP_GROWTH, STEP_SHRINKAGE = 1.2, 0.5


def estimate_prices(options: Options, max_replaced: int, bounds: Bounds, step: float) -> Array:
    """Returns a price for each group, for floors in places. `step` is the size of a first move."""
    floors = bounds.floors.clip(min=0)
    # The last move is that of all prices together, which the groups' own would find only slowly.
    prices, moves = np.zeros(len(floors)), np.zeros(len(floors) + 1)
    steps = np.full(len(moves), step)
    for _ in range(ROUNDS):
        bonuses = (bounds.members.T @ prices).astype(np.float32)
        places = STRIDE * (bounds.members @ _demand(options, bonuses, max_replaced, STRIDE))
        is_priced = (prices > 0) | (places < floors)
        reached = (places[is_priced].sum() + 1) / (floors[is_priced].sum() + 1)
        directions = np.sign(np.append((floors * reached - places) * is_priced, 1 - reached))
        turns = directions * moves
        steps *= np.select([turns > 0, turns < 0], [STEP_GROWTH, STEP_SHRINKAGE], 1)
        moves = steps * directions
        prices = np.maximum(prices + moves[:-1] + moves[-1] * is_priced, 0)
    # The sample can miss a small group's best users, and a bid can raise a price but not lower it.
    usual = np.quantile(prices, 0.5, weights=floors * (prices > 0) + 1e-9, method="inverted_cdf")
    return np.asarray(np.minimum(prices, usual) * (floors > 0))


@njit(cache=True)
def _demand(options: Options, bonuses: Array, max_replaced: int, stride: int) -> Array:
    """Returns how many of every `stride`th user pick each item, with these bonuses."""
    (offsets, items), values = options.items, options.values
    demand = np.zeros(len(bonuses), np.int64)
    # A user's weakest original entries, weakest first, and their best other options, best first.
    weak, weak_worth = np.empty(max_replaced, np.int32), np.empty(max_replaced, np.float32)
    best, best_worth = np.empty(max_replaced, np.int32), np.empty(max_replaced, np.float32)
    for user in range(0, len(options.lengths), stride):
        first_new = offsets[user] + options.lengths[user]
        weak_worth[:], best_worth[:] = -np.inf, -np.inf
        for at in range(first_new - 1, offsets[user] - 1, -1):
            demand[items[at]] += 1
            _keep_if_high(weak, weak_worth, items[at], -values[at] - bonuses[items[at]])
        for at in range(first_new, offsets[user + 1]):
            _keep_if_high(best, best_worth, items[at], values[at] + bonuses[items[at]])
        for rank in range(max_replaced):
            if best_worth[rank] + weak_worth[rank] > 0:
                demand[best[rank]] += 1
                demand[weak[rank]] -= 1
    return demand


@njit(cache=True, inline="always")
def _keep_if_high(items: Array, keys: Array, item: int, key: float) -> None:
    """Inserts an item among those with the highest keys so far, which are in descending order."""
    at = len(keys) - 1
    if key > keys[at]:
        while at and key > keys[at - 1]:
            items[at], keys[at] = items[at - 1], keys[at - 1]
            at -= 1
        items[at], keys[at] = item, key
