"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.affinity import affinity
from evenhand.config.models import FactorCount, Model
from evenhand.deferred import np, sparse
from evenhand.models.base import Fitted, Training
from evenhand.models.solvers.factors import fitted_factors
from evenhand.models.solvers.matrix import Matrix, Side, factorise
from evenhand.models.solvers.ridge import solve_rows
from evenhand.ragged import Array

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
        return fitted_factors(*factorise(training, self.input, self.factors, solve))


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
        surplus = (settings.confidence - 1) * affinity(rows.data)
        return solve_rows(rows, surplus, 1 + surplus, basis, TOLERANCE) @ whitening.T

    return side.map(kernel, fixed @ whitening)
