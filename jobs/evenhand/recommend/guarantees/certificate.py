"""Bounds the value of the best lists within some guarantees, which proves how good ours are.

Take any prices, and let each user pick the list with the highest value plus bonuses, with no regard
to the others. Lists that keep the guarantees collect at least `Bounds.least_bonus`. So none has a
higher value than what the users then get, less that bonus. This is the dual of the linear
programme, and at the auction's prices it is nearly tight.

A user's best list under all the rules at once is hard to find. A list under fewer rules is at least
as good, so each rule is taken alone, and the lowest result counts. That can only overstate the gap.
"""

import numpy as np

from evenhand.deferred import njit
from evenhand.recommend.guarantees.bounds import BY_RANK, PLACES
from evenhand.recommend.guarantees.replacements import ListLimits, Options
from evenhand.spark.ragged import Array

# The class of an option that no limit applies to.
UNLIMITED = -1


@njit(cache=True)
def best_value_at(options: Options, limits: ListLimits, bonuses: Array) -> float:
    """Returns at least the sum of what each user's best list is worth, with these bonuses."""
    longest = 0
    for user in range(len(options.lengths)):
        longest = max(longest, options.items.offsets[user + 1] - options.items.offsets[user])
    worth, contenders = np.empty(longest), np.empty(longest, np.int64)
    # Room for the counts of a cap's values, which `_best_within` leaves at 0.
    counts = np.zeros(len(limits.caps.limits) + 1, np.int64)
    total = 0.0
    for user, length in enumerate(options.lengths):
        first, end = options.items.offsets[user], options.items.offsets[user + 1]
        items, values = options.items.values[first:end], options.values[first:end]
        # The original list, in which an entry that must stay is worth only its bonus.
        weakest = np.inf
        for slot in range(length):
            stays = values[slot] == np.inf
            worth[slot] = _worth(limits, bonuses, slot, items[slot], 0.0 if stays else values[slot])
            total += worth[slot]
            worth[slot] = np.inf if stays else worth[slot]
            weakest = min(weakest, worth[slot])
        if limits.by_rank:
            total += _best_gain_by_rank(limits, bonuses, items, values, worth[:length])
            continue

        # An option that is worth less than every original entry is on no best list.
        count = 0
        for at in range(len(items)):
            contenders[count] = items[at]
            if at >= length:
                worth[count] = values[at] + bonuses[items[at], PLACES]
            count += at < length or worth[count] > weakest
        if count > length:
            total += _best_gain(limits, contenders[:count], worth[:count], length, counts)
    return total


@njit(cache=True)
def _worth(limits: ListLimits, bonuses: Array, slot: int, item: int, value: float) -> float:
    return limits.discounts[slot] * (value + bonuses[item, BY_RANK]) + bonuses[item, PLACES]


@njit(cache=True)
def _best_gain(limits: ListLimits, items: Array, worth: Array, length: int, counts: Array) -> float:
    """Returns at least what the best `length` items gain over the first, the originals."""
    order, classes = np.argsort(-worth), np.empty(len(worth), np.int64)
    for at in range(len(worth)):
        classes[at] = UNLIMITED if at < length else 0
    best = _best_within(worth, order, classes, np.full(1, limits.max_replaced), length, counts)

    for group, is_protected in enumerate(limits.protected):
        protected = 0
        for at in range(len(worth)):
            classes[at] = UNLIMITED if is_protected[items[at]] else 0
            protected += at < length and classes[at] == UNLIMITED
        room = np.full(1, length - min(protected, limits.minimums[length - 1, group]))
        best = min(best, _best_within(worth, order, classes, room, length, counts))

    caps = limits.caps
    for column in range(caps.columns[-1] + 1 if len(caps.columns) else 0):
        for at in range(len(worth)):
            item, classes[at] = items[at], UNLIMITED
            for value in caps.values.values[
                caps.values.offsets[item] : caps.values.offsets[item + 1]
            ]:
                if caps.columns[value] == column:
                    classes[at] = value
        best = min(best, _best_within(worth, order, classes, caps.limits, length, counts))
    return best


@njit(cache=True)
def _best_within(
    worth: Array, order: Array, classes: Array, room: Array, length: int, counts: Array
) -> float:
    """Returns the gain of the best list with at most `room[c]` entries of each class c.

    Under limits of this kind, taking the best that still fits is optimal. The entries that must
    stay come first in `order`, and always fit, since the original list keeps the limits.
    """
    gain, taken = 0.0, 0
    for at in order:
        fits = taken < length and (
            classes[at] == UNLIMITED or counts[classes[at]] < room[classes[at]]
        )
        if fits:
            taken += 1
            if classes[at] != UNLIMITED:
                counts[classes[at]] += 1
        if fits != (at < length):
            gain += worth[at] if fits else -worth[at]
    for its_class in classes:
        counts[max(its_class, 0)] = 0
    return gain


@njit(cache=True)
def _best_gain_by_rank(
    limits: ListLimits, bonuses: Array, items: Array, values: Array, originals: Array
) -> float:
    """Returns the most that replacing entries gains, given what the `originals` are worth.

    Of two options, the one with more value and bonus by rank is best put higher. So the options are
    matched to the slots in that order, by a dynamic programme over the first n slots.
    """
    length = len(originals)
    keys = np.empty(len(items) - length)
    for at in range(length, len(items)):
        keys[at - length] = -(values[at] + bonuses[items[at], BY_RANK])
    best = np.zeros(length + 1)
    for at in np.argsort(keys):
        item, value = items[length + at], values[length + at]
        for slot in range(length - 1, -1, -1):
            gain = _worth(limits, bonuses, slot, item, value) - originals[slot]
            best[slot + 1] = max(best[slot + 1], best[slot] + gain)
        for slot in range(length):
            best[slot + 1] = max(best[slot + 1], best[slot])
    return best[length]
