"""Groups of test users: by how mainstream their history is, and warm against cold.

Where the groups' bounds lie is known only once all users are seen. So blocks add up their users
in narrow strata of taste, and the driver then joins strata into groups. One pass is enough.
"""

import numpy as np

from evenhand.spark.ragged import Array, Ragged

TASTE_STEPS = 200
COLD = TASTE_STEPS
STRATA = TASTE_STEPS + 1
# The share of warm users who are niche, and who are mainstream.
OUTER_SHARE = 0.2


def popularity_percentiles(pop: Array) -> Array:
    """For each item, the share of training pairs with a less popular item. Ties count half."""
    levels, level, items = np.unique(pop, return_inverse=True, return_counts=True)
    pairs = levels * items
    return np.asarray(((np.cumsum(pairs) - pairs / 2) / pairs.sum())[level])


def taste_strata(history: Ragged, percentiles: Array) -> Array:
    """Each user's stratum: the mean percentile of their history, in steps, or else `COLD`."""
    totals = np.bincount(history.owners(), percentiles[history.values], history.size)
    taste = totals / np.maximum(history.lengths, 1)
    return np.where(history.lengths > 0, (taste * TASTE_STEPS).astype(int), COLD)


def groups(users: Array) -> dict[str, Array]:
    """The strata of each group that has users, given the users in each stratum."""
    warm = np.arange(STRATA) != COLD
    place = (np.cumsum(users) - users / 2) / max(users[warm].sum(), 1)
    niche, mainstream = warm & (place < OUTER_SHARE), warm & (place > 1 - OUTER_SHARE)
    masks = {
        "niche": niche,
        "mixed": warm & ~niche & ~mainstream,
        "mainstream": mainstream,
        "warm": warm,
        "cold": ~warm,
    }
    return {name: mask for name, mask in masks.items() if users[mask].any()}
