"""Biased matrix factorisation of ratings (Koren, 2009), solved by alternating least squares."""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset.draws import draw_centred_rows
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

# A row is solved when conjugate gradients have cut its residual to this share.
TOLERANCE = 0.001


class Svd(Model):
    """Biased matrix factorisation of ratings (Koren, 2009), the model of the EQNet paper.

    It minimises Σ (r − mean − b_u − b_i − p·q)² + `l2` · (‖P‖² + ‖Q‖²) + `bias_l2` · ‖b‖² over the
    rated pairs, dislikes included. A run also reports its `rmse`, `mae` and `nmae` on the held-out
    ratings. A model that predicts ratings well need not rank well, which is why `als` is the
    default.
    """

    # Predicted ratings lie so close together that the usual boost would drown them.
    default_chain = ({"type": "eqnet", "lambda": 5_000}, {"type": "fair"})
    explanation = "Predicts the user's rating of each item, and offers the highest."
    lists_for = ("user", "item")
    finds_similar_items = True

    type: Literal["svd"] = "svd"
    input: Input = "value"
    """The number that is taken as the rating r of a user-item pair."""
    factors: FactorCount = 32
    """The number of factors of each user and item. The items' may take up to 4 GiB."""
    l2: PositiveFloat = 15
    """The penalty on the factors."""
    bias_l2: PositiveFloat = 5
    """The penalty on the users' and items' biases."""
    iterations: PositiveInt = 15
    """The number of rounds, each of which solves all users and then all items."""
    seed: NonNegativeInt = 0
    """The seed of the items' random starting factors."""

    def fit(self, training: Training) -> Fitted:
        reader = MatrixReader(self.input, training.catalogue.size, "ratings")
        learn = partial(alternate, self, training.catalogue.keys)
        items, mean, value_range = factorise(training, reader, self.factors, learn)
        # With these columns, the product of the two tables is the predicted rating.
        with_biases = np.column_stack(
            [items[:, :-1], np.ones(len(items), np.float32), items[:, -1]]
        )
        user_solver = partial(_with_biases, solver(self, mean, items), mean)
        return FactorScorer(reader, user_solver, with_biases).fitted(value_range)


def alternate(
    settings: Svd, item_keys: Array, matrix: Matrix
) -> tuple[Array, float, tuple[float, float]]:
    """Solves users and items in turn from a random start.

    Returns the items' factors with their biases as the last column, the mean rating, and the range
    of the ratings.
    """
    # The ratings are known only through the matrix, so a first round sums them up.
    summary, _ = matrix.round(_no_factors, lambda *_: _rating_summary)
    total, count, lowest, highest = summary.T
    mean = float(total.sum() / count.sum())
    items = 0.1 * draw_centred_rows(item_keys, settings.factors + 1, settings.seed)
    items[:, -1] = 0
    for _ in range(settings.iterations):
        user_solver = solver(settings, mean, items)
        items, _ = matrix.round(user_solver, lambda users, _: solver(settings, mean, users))
    return items, mean, (float(lowest.min()), float(highest.max()))


def solver(settings: Svd, mean: float, fixed: Array) -> Solver:
    """Returns the solver of one side's rows, given the other's factors with its biases last."""
    scale = np.array([settings.l2] * settings.factors + [settings.bias_l2], np.float32) ** -0.5
    basis = fixed * scale
    basis[:, -1] = scale[-1]
    return partial(_solve, basis, scale, mean + fixed[:, -1])


def _solve(basis: Array, scale: Array, expected: Array, rows: sparse.csr_array) -> Array:
    from evenhand.models.solvers.ridge import solve_rows

    residuals = rows.data - expected[rows.indices]
    return solve_rows(rows, np.ones(rows.nnz), residuals, basis, TOLERANCE) * scale


def _with_biases(user_solver: Solver, mean: float, rows: sparse.csr_array) -> Array:
    users = user_solver(rows)
    return np.column_stack([users[:, :-1], users[:, -1] + mean, np.ones(len(users), np.float32)])


def _no_factors(rows: sparse.csr_array) -> Array:
    return np.empty((rows.shape[0], 0), np.float32)


def _rating_summary(rows: sparse.csr_array) -> Array:
    """Returns each row's sum and count of ratings, and the lowest and highest of all rows."""
    ratings = Ragged(rows.indptr, rows.data.astype(np.float64))
    summary = np.zeros((ratings.size, 4))
    summary[:, 0] = np.bincount(ratings.owners(), ratings.values, ratings.size)
    summary[:, 1] = ratings.lengths
    summary[:, 2:] = ratings.values.min(initial=np.inf), ratings.values.max(initial=-np.inf)
    return summary
