"""The factor models against dense linear algebra, and the distributed matrix against one task."""

import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.dataset.weights import affinity
from evenhand.errors import InputError
from evenhand.models import als, puresvd, svd
from evenhand.models.als import Als
from evenhand.models.puresvd import PureSvd
from evenhand.models.solvers import factorisation
from evenhand.models.solvers import factorisation as matrix
from evenhand.models.solvers.factorisation import MemoryMatrix, pieces_of
from evenhand.models.solvers.ridge import solve_rows
from evenhand.models.svd import Svd
from tests.support.datasets import training_of


def ratings(users=40, items=30, seed=0):
    random = np.random.default_rng(seed)
    dense = random.integers(1, 6, (users, items)) * (random.random((users, items)) < 0.3)
    return dense.astype(np.float32)


def matrix_of(dense, threads=2):
    return MemoryMatrix(sparse.csr_array(dense), threads)


@given(st.integers(0, 1_000), st.integers(1, 70))
def test_rows_solve_their_normal_equations(seed, width):
    random = np.random.default_rng(seed)
    rows = sparse.csr_array(ratings(6, 25, seed))
    basis = random.normal(0, 0.3, (25, width)).astype(np.float32)
    targets = random.normal(size=rows.nnz)
    solved = solve_rows(rows, rows.data, targets, basis, 1e-5)
    for row in range(6):
        own = slice(*rows.indptr[row : row + 2])
        y = basis[rows.indices[own]]
        exact = np.linalg.solve(np.eye(width) + y.T * rows.data[own] @ y, targets[own] @ y)
        np.testing.assert_allclose(solved[row], exact, atol=1e-3)


def test_als_ends_at_a_stationary_point_of_its_objective():
    visits = ratings()
    settings = Als(factors=4, confidence=2, l2=3, iterations=100, input="counts")
    items = als.alternate(settings, np.arange(30), matrix_of(visits))
    users = als.solver(settings, items)(sparse.csr_array(visits))
    weighted_error = (1 + visits) * (users @ items.T - (visits > 0))
    for own, gradient in ((users, weighted_error @ items), (items, weighted_error.T @ users)):
        assert np.linalg.norm(gradient + 3 * own) < 0.1 * np.linalg.norm(3 * own)


def test_svd_ends_at_a_stationary_point_of_its_objective():
    dense = ratings()
    settings = Svd(factors=3, l2=2, bias_l2=4, iterations=100)
    items, mean, scale = svd.alternate(settings, np.arange(30), matrix_of(dense))
    users = svd.solver(settings, mean, items)(sparse.csr_array(dense))
    user_bias = users[:, 3]
    predicted = users[:, :3] @ items[:, :3].T + user_bias[:, None] + items[:, 3] + mean
    error = (dense > 0) * (predicted - dense)
    assert mean == pytest.approx(dense[dense > 0].mean())
    assert scale == (1, 5)
    np.testing.assert_allclose(error @ items[:, :3], -2 * users[:, :3], atol=0.05)
    np.testing.assert_allclose(error.sum(axis=1), -4 * user_bias, atol=0.05)
    np.testing.assert_allclose(error.sum(axis=0), -4 * items[:, 3], atol=0.05)


@pytest.mark.parametrize("rank", [5, 100])
def test_puresvd_equals_the_truncated_svd(rank):
    dense = ratings(80, 60)
    items = puresvd.decompose(PureSvd(factors=rank), np.arange(60), matrix_of(dense))
    users = dense @ items
    left, values, right = np.linalg.svd(dense, full_matrices=False)
    expected = left[:, :rank] * values[:rank] @ right[:rank]
    np.testing.assert_allclose(users @ items.T, expected, atol=0.02)


def test_one_huge_quantity_does_not_dominate():
    damped = affinity(np.array([-3, 0.5, 5, 10, 80_000]))
    np.testing.assert_allclose(damped, [0, 0.5, 5, 10, 99.87], atol=0.01)


@given(st.integers(0, 1_000), st.integers(1, 50))
def test_pieces_make_up_the_matrix(seed, pairs):
    dense = ratings(12, 9, seed) * (np.arange(12) % 4 > 0)[:, None]
    with mock.patch("evenhand.models.solvers.factorisation.PIECE_PAIRS", pairs):
        pieces = pieces_of(sparse.csr_array(dense))
    np.testing.assert_array_equal(np.vstack([piece.toarray() for piece in pieces]), dense)


HISTORIES = [np.random.default_rng(user).integers(20, size=user % 9).tolist() for user in range(20)]


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [(Als(factors=4, l2=1, iterations=2), 7), (Svd(iterations=1), 2), (PureSvd(factors=2), 1)],
)
def test_blocks_on_spark_give_the_factors_of_one_task(spark, monkeypatch, settings, blocks):
    training = training_of(spark, HISTORIES, partitions=3)
    in_one_task = settings.fit(training)
    monkeypatch.setattr(matrix, "ONE_TASK_PAIRS_PER_THREAD", 0)
    monkeypatch.setattr(factorisation, "partitions", lambda spark: blocks)
    distributed = settings.fit(training)
    assert np.abs(in_one_task.item_factors).max() > 0.01
    np.testing.assert_array_equal(distributed.item_factors, in_one_task.item_factors)


def test_a_fitted_model_holds_nothing_that_grows_with_the_users(spark):
    few, many = (Als(iterations=1).fit(training_of(spark, HISTORIES * n)) for n in (1, 50))
    # Pickle writes an equal dtype once or twice, so sizes differ by far less than a byte a user.
    assert len(pickle.dumps(many)) - len(pickle.dumps(few)) < 49 * len(HISTORIES) / 4


def test_an_items_table_past_the_limit_is_refused(spark):
    training = training_of(spark, HISTORIES)
    with pytest.raises(InputError, match=r"model\.factors.*4 GiB"):
        matrix.factorise(training, matrix.MatrixReader("binary", 2_000_000), 1_000, print)
