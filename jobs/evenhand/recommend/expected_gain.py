"""How good the model expects a list to be. It needs no held-out events, so it has no luck in it."""

from collections.abc import Callable

import numpy as np

from evenhand.dataset.weights import discounts
from evenhand.recommend.rerankers.base import Pool
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

# The name of its mean among an evaluation's metrics.
EXPECTED_GAIN = "expected_gain"


def expected_gains(candidates: Block, k: int) -> Callable[[Pool], Array]:
    """Returns the function that gives the DCG of each user's first k items in a pool.

    An item's gain is the model's score, scaled for each user from 1 for the best of their
    `candidates` to 0 for the last.
    """
    gains, by_rank = np.maximum(Pool.of(candidates).relevance(), 0), discounts(k)

    def of_pool(pool: Pool) -> Array:
        top = pool.top(k)
        discounted = gains[top.origins] * by_rank[top.items.positions()]
        return np.bincount(top.items.owners(), discounted, len(top.depth)).astype(float)

    return of_pool
