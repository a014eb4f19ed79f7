"""Biased matrix factorisation of ratings (Koren, 2009), solved by alternating least squares."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training
from evenhand.deferred import np, sparse
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.solvers.factorisation import (
    FactorScorer,
    Matrix,
    MatrixReader,
    Solver,
    factorise,
)
from evenhand.spark.ragged import Array, Ragged

TOLERANCE = 0.001


class Svd(Model):
    # Predicted ratings lie so close together that the usual boost would drown them.
    default_chain = ({"type": "eqnet", "lambda": 5_000}, {"type": "fair"})
    explanation = "Predicts the user's rating of each item, and offers the highest."
    lists_for = ("user", "item")
    finds_similar_items = True

    type: Literal["svd"] = "svd"
    input: Input = "value"
    factors: FactorCount = 32
    l2: PositiveFloat = 15
    bias_l2: PositiveFloat = 5
    iterations: PositiveInt = 15
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        rows = MatrixReader(self.input, training.catalogue.size, "ratings")
        solve = partial(alternate, self, rows.item_count)
        items, mean, value_range = factorise(training, rows, self.factors, solve)
        # With these columns, the product of the two tables is the predicted rating.
        with_biases = np.column_stack(
            [items[:, :-1], np.ones(len(items), np.float32), items[:, -1]]
        )
        for_users = partial(_with_biases, solver(self, mean, items), mean)
        return FactorScorer(rows, for_users, with_biases).fitted(value_range)


def alternate(
    settings: Svd, item_count: int, matrix: Matrix
) -> tuple[Array, float, tuple[float, float]]:
    """Minimises Σ (r − mean − b_u − b_i − p·q)² + l2·(‖P‖² + ‖Q‖²) + bias_l2·‖b‖².

    It gives Q, with the items' biases as its last column, the mean, and the range of the ratings.
    """
    summary, _ = matrix.round(_no_factors, lambda *_: _rating_summary)
    total, count, lowest, highest = summary.T
    mean = float(total.sum() / count.sum())
    random = np.random.default_rng(settings.seed)
    items = 0.1 * random.standard_normal((item_count, settings.factors + 1), np.float32)
    items[:, -1] = 0
    for _ in range(settings.iterations):
        for_users = solver(settings, mean, items)
        items, _ = matrix.round(for_users, lambda users, _: solver(settings, mean, users))
    return items, mean, (float(lowest.min()), float(highest.max()))


def solver(settings: Svd, mean: float, fixed: Array) -> Solver:
    """Solves one side's rows, given the other's factors. The last column of each is the bias."""
    scale = np.array([settings.l2] * settings.factors + [settings.bias_l2], np.float32) ** -0.5
    basis = fixed * scale
    basis[:, -1] = scale[-1]
    return partial(_solve, basis, scale, mean + fixed[:, -1])


def _solve(basis: Array, scale: Array, expected: Array, rows: sparse.csr_array) -> Array:
    from evenhand.models.solvers.ridge import solve_rows

    unexplained = rows.data - expected[rows.indices]
    return solve_rows(rows, np.ones(rows.nnz), unexplained, basis, TOLERANCE) * scale


def _with_biases(for_users: Solver, mean: float, rows: sparse.csr_array) -> Array:
    users = for_users(rows)
    return np.column_stack([users[:, :-1], users[:, -1] + mean, np.ones(len(users), np.float32)])


def _no_factors(rows: sparse.csr_array) -> Array:
    return np.empty((rows.shape[0], 0), np.float32)


def _rating_summary(rows: sparse.csr_array) -> Array:
    """For each row: the sum and count of its ratings, and the lowest and highest of all rows."""
    ratings = Ragged(rows.indptr, rows.data.astype(np.float64))
    summary = np.zeros((ratings.size, 4))
    summary[:, 0] = np.bincount(ratings.owners(), ratings.values, ratings.size)
    summary[:, 1] = ratings.lengths
    summary[:, 2:] = ratings.values.min(initial=np.inf), ratings.values.max(initial=-np.inf)
    return summary
