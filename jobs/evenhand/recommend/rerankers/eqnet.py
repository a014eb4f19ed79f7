"""EQNet (Machado, Brandão and Marques-Neto, 2024): the rarer an item, the more its score grows."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Signal
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Needs, Reranker
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.spark.ragged import Array

# Exponential recency can leave an item next to nothing, whose boost would overflow.
LEAST_POPULARITY = 1e-12
SIGNALS = {"popcount": "PopCount", "pagerank": "PageRank"}


class EqNet(Reranker):
    strength_name = "lambda"
    # Predicted ratings lie so close together that they need the first two.
    ladder = (5000, 1000, 400, 200, 100, 50, 30, 20, 14, 10, 7, 5, 4, 3, 2, 1)
    in_title = ("signal",)
    explanation = "Moves less popular items up each list."

    type: Literal["eqnet"] = "eqnet"
    signal: Signal = "popcount"
    lambda_: float = Field(50, alias="lambda", ge=0.1)

    def needs(self) -> Needs:
        return Needs(signals=[self.signal])

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        """Eq. 4 of the paper, with popularity scaled to (0, 1]."""
        boosts = max_scaled(catalogue.items[self.signal].to_numpy(np.float64)) ** (
            -1 / self.lambda_
        )

        def rerank(pool: Pool) -> Pool:
            scores, boost = pool.scores, boosts[pool.items.values]
            # Boosting a negative score would push a rare item further down.
            return pool.with_scores(np.where(scores > 0, scores * boost, scores / boost)).by_score()

        return rerank

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Both signals, each at every strength of the ladder."""
        return [{"signal": signal, "lambda": cls.ladder} for signal in SIGNALS]

    @property
    def title(self) -> str:
        return f"EQNet {SIGNALS[self.signal]}"


def max_scaled(popularity: Array) -> Array:
    """Scales popularity to (0, 1] by its maximum; min-max scaling would give zeros.

    An item with no popularity gets the least positive one.
    """
    positive = popularity[popularity > 0]
    if not len(positive):
        return np.ones(len(popularity))
    return np.maximum(np.fmax(popularity, positive.min()) / positive.max(), LEAST_POPULARITY)
