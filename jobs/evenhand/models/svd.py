"""Biased matrix factorisation of ratings (Koren, 2009), solved by alternating least squares."""

from functools import partial

import numpy as np
from scipy import sparse

from evenhand.config.models import Svd
from evenhand.models.base import Model, Training
from evenhand.models.factors import factor_model
from evenhand.models.matrix import Matrix, Side, factorise
from evenhand.models.ridge import solve_rows
from evenhand.ragged import Array, Ragged

TOLERANCE = 0.001


def fit(settings: Svd, training: Training) -> Model:
    if settings.input == "value":
        training = training.with_dislikes()
    solve = partial(alternate, settings, training.catalogue.size)
    return factor_model(*factorise(training, settings.input, settings.factors, solve))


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
