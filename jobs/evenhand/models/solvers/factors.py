"""Scoring for every model whose score is a product of factors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from evenhand.deferred import np
from evenhand.models.base import Fitted
from evenhand.models.own_models import CheckedScorer
from evenhand.models.solvers.matrix import MatrixReader, Solver, solved
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


@dataclass(frozen=True)
class FactorScorer:
    """It holds no user's factors: `for_users` works them out from their rows."""

    rows: MatrixReader
    for_users: Solver
    item_factors: Array

    def user_factors(self, users: Block) -> Array:
        return solved(self.for_users, self.rows(users)).astype(np.float32, copy=False)

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.user_factors(users) @ self.item_factors.T
        scores[users.ragged("history").lengths == 0] = -np.inf
        return scores

    def fitted(self, value_range: tuple[float, float] | None = None) -> Fitted:
        return Fitted(self, item_factors=self.item_factors, value_range=value_range)


def factor_scorer(model: Fitted) -> FactorScorer | None:
    """The model's scorer if it is of this kind, also where a user's own model has handed it on."""
    scorer = model.scorer.scorer if isinstance(model.scorer, CheckedScorer) else model.scorer
    return scorer if isinstance(scorer, FactorScorer) else None
