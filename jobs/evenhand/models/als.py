"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.affinity import affinity
from evenhand.config.models import FactorCount, Model
from evenhand.deferred import np, sparse
from evenhand.models.base import Fitted, Training, interaction_matrix
from evenhand.models.solvers.factors import FactorScorer, fitted_factors
from evenhand.models.solvers.matrix import Matrix, Side, factorise
from evenhand.models.solvers.ridge import solve_rows
from evenhand.ragged import Array
from evenhand.spark.blocks import Block

TOLERANCE = 0.01


class Als(Model):
    type: Literal["als"] = "als"
    factors: FactorCount = 32
    confidence: float = Field(3, ge=1)
    l2: PositiveFloat = 20
    iterations: PositiveInt = 15
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        solve = partial(alternate, self, training.catalogue.size)
        fitted = fitted_factors(*factorise(training, self.input, self.factors, solve))
        return replace(fitted, scorer=AlsScorer.of(self, fitted.user_factors, fitted.item_factors))

    def surplus(self, interactions: Array) -> Array:
        """By how much the confidence in each interaction exceeds that in an item never visited."""
        return (self.confidence - 1) * affinity(interactions)


@dataclass(frozen=True)
class AlsScorer(FactorScorer):
    """Also keeps what it takes to trace a user's factors back to the items of their history."""

    settings: Als
    # YᵀY + l2·I, which is part of every user's equations.
    shared_term: Array

    @staticmethod
    def of(settings: Als, users: Any, items: Any) -> AlsScorer:
        shared = (items.T @ items).astype(np.float64) + settings.l2 * np.eye(settings.factors)
        return AlsScorer(users, items, settings, shared)

    def surplus(self, users: Block) -> sparse.csr_array:
        rows = interaction_matrix(users, self.settings.input, len(self.item_factors))
        rows.data = self.settings.surplus(rows.data)
        return rows


def alternate(settings: Als, item_count: int, matrix: Matrix) -> tuple[Array, Array]:
    """Minimises Σ c·(visited − p·q)² + l2·(‖P‖² + ‖Q‖²), c = 1 + (confidence − 1)·affinity."""
    random = np.random.default_rng(settings.seed)
    items = 0.01 * random.random((item_count, settings.factors), np.float32)
    for _ in range(settings.iterations):
        users = _half_step(settings, matrix.users, items)
        items = _half_step(settings, matrix.items, users)
    return users, items


def _half_step(settings: Als, side: Side, fixed: Array) -> Array:
    # The term that all rows share, YᵀY + l2·I, is the identity in the basis Y·whitening.
    spread, axes = np.linalg.eigh((fixed.T @ fixed).astype(np.float64))
    whitening = (axes / np.sqrt(np.maximum(spread, 0) + settings.l2)).astype(np.float32)

    def kernel(rows: sparse.csr_array, basis: Array) -> Array:
        surplus = settings.surplus(rows.data)
        return solve_rows(rows, surplus, 1 + surplus, basis, TOLERANCE) @ whitening.T

    return side.map(kernel, fixed @ whitening)
