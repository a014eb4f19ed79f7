"""The re-ranker `eqnet`."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Signal
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Needs, Rerank, Reranker
from evenhand.spark.ragged import Array

# Exponential recency can leave an item next to nothing, whose boost would overflow.
MIN_POPULARITY = 1e-12
SIGNAL_TITLES = {"popcount": "PopCount", "pagerank": "PageRank"}


class EqNet(Reranker):
    """EQNet (Machado, Brandão and Marques-Neto, 2024): the rarer an item, the more its score grows.

    The new score is score × a^(−1 / `lambda`), where a is the item's popularity over the largest
    (Eq. 4 of the paper). A score that is not positive is divided by that boost instead. The next
    step sees all candidates, with their new scores.
    """

    strength_name = "lambda"
    # Predicted ratings lie so close together that they need the first two.
    ladder = (5000, 1000, 400, 200, 100, 50, 30, 20, 14, 10, 7, 5, 4, 3, 2, 1)
    settings_in_title = ("signal",)
    explanation = "Moves less popular items up each list."

    type: Literal["eqnet"] = "eqnet"
    signal: Signal = "popcount"
    """The measure of popularity, which the section `popularity` defines. An item with none counts
    as the least popular item that has some."""
    lambda_: float = Field(50, alias="lambda", ge=0.1)
    """The strength; smaller is stronger. It acts on ratios of scores. Predicted ratings lie close
    together, so `svd` needs 1,000 or more, or a budget."""

    def needs(self) -> Needs:
        return Needs(signals=[self.signal])

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        popularity = _scaled(catalogue.items[self.signal].to_numpy(np.float64))
        boosts = popularity ** (-1 / self.lambda_)
        return lambda pool: pool.boosted(boosts).by_score()

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Returns both signals, each at every strength of the ladder."""
        return [{"signal": signal, "lambda": cls.ladder} for signal in SIGNAL_TITLES]

    @property
    def title(self) -> str:
        return f"EQNet {SIGNAL_TITLES[self.signal]}"


def _scaled(popularity: Array) -> Array:
    """Scales popularity to (0, 1] by its maximum; min-max scaling would give zeros.

    An item with no popularity gets the least positive one.
    """
    positive = popularity[popularity > 0]
    if not len(positive):
        return np.ones(len(popularity))
    return np.maximum(np.fmax(popularity, positive.min()) / positive.max(), MIN_POPULARITY)
