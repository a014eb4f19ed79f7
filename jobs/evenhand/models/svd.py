"""Biased matrix factorisation of ratings (Koren, 2009), solved by alternating least squares."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.config.models import FactorCount, Input, Model
from evenhand.deferred import np, sparse
from evenhand.models.base import Fitted, Training
from evenhand.models.solvers.factors import fitted_factors
from evenhand.models.solvers.matrix import Matrix, Side, factorise
from evenhand.models.solvers.ridge import solve_rows
from evenhand.ragged import Array, Ragged

TOLERANCE = 0.001


class Svd(Model):
    # Predicted ratings lie so close together that the usual boost would drown them.
    default_chain = ({"type": "eqnet", "lambda": 5_000}, {"type": "fair"})

    type: Literal["svd"] = "svd"
    input: Input = "value"
    factors: FactorCount = 32
    l2: PositiveFloat = 15
    bias_l2: PositiveFloat = 5
    iterations: PositiveInt = 15
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        if self.input == "value":
            training = training.with_dislikes()
        solve = partial(alternate, self, training.catalogue.size)
        return fitted_factors(*factorise(training, self.input, self.factors, solve))


def alternate(
    settings: Svd, item_count: int, matrix: Matrix
) -> tuple[Array, Array, tuple[float, float]]:
    """Minimises Σ (r − mean − b_u − b_i − p·q)² + l2·(‖P‖² + ‖Q‖²) + bias_l2·‖b‖²."""
    total, count, lowest, highest = matrix.items.map(_rating_summary, np.empty(0)).T
    mean = float(total.sum() / count.sum())
    random = np.random.default_rng(settings.seed)
    # The last column of each table is the bias.
    items = 0.1 * random.standard_normal((item_count, settings.factors + 1), np.float32)
    items[:, -1] = 0
    for _ in range(settings.iterations):
        users = _half_step(settings, matrix.users, items, mean)
        items = _half_step(settings, matrix.items, users, mean)
    return (
        np.column_stack([users[:, :-1], users[:, -1] + mean, np.ones(len(users))]),
        np.column_stack([items[:, :-1], np.ones(item_count), items[:, -1]]),
        (float(lowest.min()), float(highest.max())),
    )


def _half_step(settings: Svd, side: Side, fixed: Array, mean: float) -> Array:
    scale = np.array([settings.l2] * settings.factors + [settings.bias_l2], np.float32) ** -0.5

    def kernel(rows: sparse.csr_array, fixed: Array) -> Array:
        basis = fixed * scale
        basis[:, -1] = scale[-1]
        unexplained = rows.data - mean - fixed[rows.indices, -1]
        return solve_rows(rows, np.ones(rows.nnz), unexplained, basis, TOLERANCE) * scale

    return side.map(kernel, fixed)


def _rating_summary(rows: sparse.csr_array, _: Array) -> Array:
    ratings = Ragged(rows.indptr, rows.data.astype(np.float64))
    summary = np.zeros((ratings.size, 4))
    summary[:, 0] = np.bincount(ratings.owners(), ratings.values, ratings.size)
    summary[:, 1] = ratings.lengths
    summary[:, 2:] = ratings.values.min(initial=np.inf), ratings.values.max(initial=-np.inf)
    return summary
