"""How good the model expects a list to be. It needs no held-out events, so it has no luck in it."""

import numpy as np

from evenhand.dataset.weights import discounts
from evenhand.recommend.rerankers.base import Pool
from evenhand.spark.ragged import Array

# The name of its mean among the metrics of `measuring.measure_reranking`.
EXPECTED_GAIN = "expected_gain"


def expected_gains(pool: Pool, k: int) -> Array:
    """Returns the DCG of each user's first k items, with gains from the model's own scores."""
    top = pool.top(k)
    gains = np.maximum(Pool.of(pool.block).relevance()[top.origins], 0)
    return np.bincount(
        top.items.owners(), gains * discounts(k)[top.items.positions()], len(top.depth)
    )
