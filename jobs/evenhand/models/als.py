"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset.draws import draw_rows
from evenhand.dataset.training import Training
from evenhand.dataset.weights import affinity
from evenhand.deferred import np, sparse
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.reasons import Reasons, kernel_form
from evenhand.models.solvers.factorisation import (
    FactorScorer,
    Matrix,
    MatrixReader,
    Solver,
    factorise,
    gram_of,
)
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NO_REASON

# A row is solved when conjugate gradients have cut its residual to this share.
TOLERANCE = 0.01


class Als(Model):
    """Matrix factorisation for implicit feedback (Hu, Koren and Volinsky, 2008), and the default.

    It minimises Σ c · (visited − p·q)² + `l2` · (‖P‖² + ‖Q‖²) over all user-item pairs, with
    c = 1 + (`confidence` − 1) · affinity. A pair's affinity is its `input` r: 0 below 0, r up to
    10, and 10 · (1 + ln(r / 10)) above, so that one huge order does not dominate.
    """

    explanation = "Learns tastes that users share, and offers what users of a similar taste chose."
    lists_for = ("user", "item")
    finds_similar_items = True
    gives_reasons = True

    type: Literal["als"] = "als"
    factors: FactorCount = 32
    """The number of factors of each user and item. The items' may take up to 4 GiB, at 4 bytes
    each. The users' have no limit, since they are solved where they are needed."""
    confidence: float = Field(3, ge=1)
    """How much a pair of affinity 1 counts, where a pair without events counts 1. It is 1 + α in
    the paper."""
    l2: PositiveFloat = 20
    """The penalty on the factors. Unlike MLlib's `regParam`, it is not multiplied by a row's number
    of events, so a log of a few thousand events needs a smaller one."""
    iterations: PositiveInt = 15
    """The number of rounds, each of which solves all users and then all items."""
    seed: NonNegativeInt = 0
    """The seed of the items' random starting factors."""

    def fit(self, training: Training) -> Fitted:
        reader, keys = MatrixReader(self.input, training.catalogue.size), training.catalogue.keys

        def learn(matrix: Matrix) -> AlsScorer:
            return AlsScorer.of(self, reader, alternate(self, keys, matrix))

        return factorise(training, reader, self.factors, learn).fitted()

    def extra_confidence(self, inputs: Array) -> Array:
        """Returns c − 1 for the pairs with these inputs."""
        return (self.confidence - 1) * affinity(inputs)


@dataclass(frozen=True)
class AlsScorer(FactorScorer):
    """Also keeps what it takes to trace a user's scores back to the items of their history."""

    settings: Als
    # YᵀY + l2·I, which is part of every user's equations.
    shared_term: Array

    @classmethod
    def of(cls, settings: Als, reader: MatrixReader, item_factors: Array) -> AlsScorer:
        shared_term = gram_of(item_factors) + settings.l2 * np.eye(settings.factors)
        return cls(reader, solver(settings, item_factors), item_factors, settings, shared_term)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        """By section 5 of the paper, item j of the history adds c_j · y_iᵀ W y_j to i's score."""
        rows, reasons = self.reader(users), Reasons.none_for(items)
        rows.data = self.settings.extra_confidence(rows.data)
        histories, extra_confidence = kernel_form(rows)
        for user in np.flatnonzero((histories.lengths > 0) & (items.lengths > 0)).tolist():
            history, positions = histories.row(user), slice(*items.offsets[user : user + 2])
            factors = self.item_factors[history]
            extra = factors * histories.with_values(extra_confidence).row(user)[:, None]
            inverse = np.linalg.inv(self.shared_term + extra.T @ factors).astype(np.float32)
            terms = self.item_factors[items.row(user)] @ inverse @ (factors + extra).T
            reasons.scores[positions] = terms.sum(axis=1)
            terms[:, blocked[history]] = 0
            reasons.because[positions] = np.where(
                terms.max(axis=1) > 0, history[terms.argmax(axis=1)], NO_REASON
            )
        return reasons


def alternate(settings: Als, item_keys: Array, matrix: Matrix) -> Array:
    """Solves users and items in turn from a random start, and returns the items' factors."""
    items = 0.01 * draw_rows(item_keys, settings.factors, settings.seed)
    for _ in range(settings.iterations):
        items, _ = matrix.round(solver(settings, items), partial(solver, settings))
    return items


def solver(settings: Als, fixed: Array, gram: Array | None = None) -> Solver:
    """Returns the solver of one side's rows, given the `fixed` factors of the other side.

    If those are only some of that side's factors, pass the Gram matrix of all as `gram`.
    """
    from evenhand.models.solvers.ridge import multiply_rows

    shared = (gram_of(fixed) if gram is None else gram) + settings.l2 * np.eye(settings.factors)
    # The term that all rows share, YᵀY + l2·I, is the identity in the basis Y·whiteningᵀ.
    whitening = np.linalg.inv(np.linalg.cholesky(shared)).astype(np.float32, order="C")
    basis = multiply_rows(fixed, np.ascontiguousarray(whitening.T))
    return partial(_solve, settings, basis, whitening)


def _solve(settings: Als, basis: Array, whitening: Array, rows: sparse.csr_array) -> Array:
    from evenhand.models.solvers.ridge import multiply_rows, solve_rows

    extra = settings.extra_confidence(rows.data)
    return multiply_rows(solve_rows(rows, extra, 1 + extra, basis, TOLERANCE), whitening)
