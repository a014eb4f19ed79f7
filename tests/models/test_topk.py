"""The selection of each row's best items, against a full sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.models.topk import top_k, top_k_sparse, top_with_reserves


def ranked(row):
    return [int(item) for item in np.argsort(-row, kind="stable") if row[item] > -np.inf]


@st.composite
def score_matrices(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    shape = (3, draw(st.sampled_from([1, 7, 255, 256, 257, 1_500])))
    scores = (random.integers(draw(st.sampled_from([2, 40, 10**6])), size=shape) - 20).astype("f")
    scores[random.random(shape) < draw(st.sampled_from([0, 0.5, 0.99, 1]))] = -np.inf
    return scores


@given(score_matrices(), st.integers(1, 300))
def test_top_k_equals_a_full_stable_sort(scores, k):
    assert top_k(scores, k).tolist() == [ranked(row)[:k] for row in scores]


@given(score_matrices(), st.integers(1, 300))
def test_the_top_of_stored_cells_does_not_depend_on_their_order(scores, k):
    users, items = scores.shape
    stored = np.random.default_rng(0).permutation(items)[: items // 2 + 1]
    parts = scores[:, stored].ravel(), np.tile(stored, users), np.arange(users + 1) * len(stored)
    scores[:, np.setdiff1d(np.arange(items), stored)] = -np.inf
    found = top_k_sparse(sparse.csr_array(parts, scores.shape), k)
    assert found.tolist() == [ranked(row)[:k] for row in scores]


@given(score_matrices(), st.integers(1, 20), st.integers(1, 10), st.integers(1, 3))
def test_reserves_complete_every_group(scores, depth, per_group, group_count):
    groups = np.arange(scores.shape[1]) % 11 == np.arange(group_count)[:, None]
    picked, depths = top_with_reserves(scores, depth, groups, per_group)
    for user, row in enumerate(scores):
        order = ranked(row)
        of_groups = ([item for item in order if group[item]][:per_group] for group in groups)
        wanted = set(order[:depth]).union(*of_groups)
        assert picked.row(user).tolist() == [item for item in order if item in wanted]
        assert depths[user] == len(order[:depth])


@pytest.mark.parametrize(("dtype", "best"), [(np.float64, [1, 0]), (np.float32, [0, 1])])
def test_the_order_is_as_fine_as_the_scores(dtype, best):
    assert top_k(np.array([[1, 1 + 1e-9]], dtype), 2).tolist() == [best]
