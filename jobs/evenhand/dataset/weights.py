"""How much a count or a quantity says about taste."""

from __future__ import annotations

from evenhand.deferred import np
from evenhand.spark.ragged import Array

LINEAR_UP_TO = 10


def affinity(amounts: Array) -> Array:
    """Ratings and ordinary counts as they are, then logarithmic: 80,000 counts as 100."""
    amounts = np.maximum(amounts, 0, dtype=np.float32)
    if amounts.max(initial=0) <= LINEAR_UP_TO:
        return amounts
    excess = np.log(np.maximum(amounts / LINEAR_UP_TO, 1))
    return np.minimum(amounts, LINEAR_UP_TO) + LINEAR_UP_TO * excess
