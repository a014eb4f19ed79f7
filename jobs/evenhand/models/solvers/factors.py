"""Scoring for every model whose score is a product of factors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from evenhand.deferred import np
from evenhand.models.base import Fitted
from evenhand.ragged import Array
from evenhand.spark.blocks import Block


@dataclass(frozen=True)
class FactorScorer:
    user_factors: Array
    item_factors: Array

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.user_factors[users["user"]] @ self.item_factors.T
        scores[users.ragged("history").lengths == 0] = -np.inf
        return scores


def fitted_factors(
    user_factors: Array, item_factors: Array, value_range: tuple[float, float] | None = None
) -> Fitted:
    users, items = (np.ascontiguousarray(f, np.float32) for f in (user_factors, item_factors))
    return Fitted(FactorScorer(users, items), (), users, items, value_range)
