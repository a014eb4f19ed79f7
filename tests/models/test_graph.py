"""The table of the model `graph`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.models.auto.graph_features import GraphFeatures
from evenhand.models.graph import MAX_HISTORY, neighbour_table, shortened
from evenhand.spark.ragged import Ragged
from tests.models.support import block_of


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3))
def test_the_table_has_the_strongest_entries_of_the_normalised_walk(seed, neighbours, threads):
    visited = (np.random.default_rng(seed).random((12, 8)) < 0.3).astype(float)
    pop, items = visited.sum(axis=0), np.maximum(visited.sum(axis=1, keepdims=True), 1)
    walk = visited.T @ (visited * items**-0.75) * np.outer((pop + 5) ** -0.65, (pop + 5) ** -0.35)
    np.fill_diagonal(walk, 0)
    found = neighbour_table(sparse.csr_array(visited), pop, neighbours, threads).toarray()
    assert found[found > 0] == pytest.approx(walk[found > 0], rel=1e-5)
    assert np.sort(found)[:, -neighbours:] == pytest.approx(
        np.sort(walk)[:, -neighbours:], rel=1e-5
    )
    assert (found > 0).sum(axis=1).max() <= neighbours


def test_only_a_long_history_is_sampled_and_one_more_item_barely_changes_its_sample():
    rows = Ragged.from_rows([range(MAX_HISTORY), range(5_000), range(5_001)])
    short, long, longer = shortened(rows, np.array([1, 2, 2]), np.arange(5_001)).tolist()
    assert len(short) == MAX_HISTORY
    assert len(long) == pytest.approx(MAX_HISTORY, rel=0.15)
    assert len(set(long) ^ set(longer)) <= 2


def test_the_rankers_features_from_the_table_are_those_of_the_dense_formulas():
    visited = (np.random.default_rng(0).random((30, 8)) < 0.4).astype(float)
    pop, history = visited.sum(axis=0), visited[visited.any(axis=1)][:5]
    table = neighbour_table(sparse.csr_array(visited), pop, 4)
    found = GraphFeatures(table, pop)(block_of(history), Ragged.from_rows([range(8)] * 5))
    table = table.toarray()
    scores, by_row = history @ table, table / table.sum(axis=1, keepdims=True)
    unscaled = {
        "of_strong_links": np.sqrt(history @ table**2),
        "of_rare_items": history / np.sqrt(pop + 5) @ table,
        "of_its_neighbours": scores @ by_row.T,
    }
    expected = {name: x / x.mean(axis=1, keepdims=True) for name, x in unscaled.items()}
    expected["share_of_history"] = history @ (table > 0) / history.sum(axis=1, keepdims=True)
    expected["share_of_neighbours"] = history @ by_row.T
    for name, values in expected.items():
        assert found[f"graph/{name}"] == pytest.approx(values.ravel(), rel=1e-4)
