"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset.training import Training
from evenhand.dataset.weights import affinity
from evenhand.deferred import np, sparse
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.solvers.factorisation import (
    FactorScorer,
    Matrix,
    MatrixReader,
    Solver,
    factorise,
    gram_of,
)
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

TOLERANCE = 0.01


class Als(Model):
    explanation = "Learns tastes that users share, and offers what users of a similar taste chose."
    lists_for = ("user", "item")
    finds_similar_items = True
    gives_reasons = True

    type: Literal["als"] = "als"
    factors: FactorCount = 32
    confidence: float = Field(3, ge=1)
    l2: PositiveFloat = 20
    iterations: PositiveInt = 15
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        rows = MatrixReader(self.input, training.catalogue.size)

        def learn(matrix: Matrix) -> AlsScorer:
            return AlsScorer.of(self, rows, alternate(self, rows.item_count, matrix))

        return factorise(training, rows, self.factors, learn).fitted()

    def surplus(self, interactions: Array) -> Array:
        """By how much the confidence in each interaction exceeds that in an item never visited."""
        return (self.confidence - 1) * affinity(interactions)


@dataclass(frozen=True)
class AlsScorer(FactorScorer):
    """Also keeps what it takes to trace a user's factors back to the items of their history."""

    settings: Als
    # YᵀY + l2·I, which is part of every user's equations.
    shared_term: Array

    @classmethod
    def of(cls, settings: Als, rows: MatrixReader, items: Array) -> AlsScorer:
        shared = gram_of(items) + settings.l2 * np.eye(settings.factors)
        return cls(rows, solver(settings, items), items, settings, shared)

    def surplus(self, users: Block) -> sparse.csr_array:
        rows = self.reader(users)
        rows.data = self.settings.surplus(rows.data)
        return rows


def alternate(settings: Als, item_count: int, matrix: Matrix) -> Array:
    """The Q that minimises Σ c·(visited − p·q)² + l2·(‖P‖² + ‖Q‖²).

    There, c = 1 + (confidence − 1)·affinity.
    """
    random = np.random.default_rng(settings.seed)
    items = 0.01 * random.random((item_count, settings.factors), np.float32)
    for _ in range(settings.iterations):
        items, _ = matrix.round(solver(settings, items), partial(solver, settings))
    return items


def solver(settings: Als, fixed: Array, gram: Array | None = None) -> Solver:
    """Solves one side's rows, given the other's factors. If those are only some, give `gram`."""
    from evenhand.models.solvers.ridge import row_by_row

    shared = (gram_of(fixed) if gram is None else gram) + settings.l2 * np.eye(settings.factors)
    # The term that all rows share, YᵀY + l2·I, is the identity in the basis Y·backᵀ.
    back = np.linalg.inv(np.linalg.cholesky(shared)).astype(np.float32, order="C")
    return partial(_solve, settings, row_by_row(fixed, np.ascontiguousarray(back.T)), back)


def _solve(settings: Als, basis: Array, back: Array, rows: sparse.csr_array) -> Array:
    from evenhand.models.solvers.ridge import row_by_row, solve_rows

    surplus = settings.surplus(rows.data)
    return row_by_row(solve_rows(rows, surplus, 1 + surplus, basis, TOLERANCE), back)
