from collections import Counter
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset.pagerank import pagerank, transitions
from evenhand.dataset.popularity import popcount
from evenhand.dataset.settings import PageRank, PopCount
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import DAY_MICROS


def steps(paths):
    return Counter((a, b) for path in paths for a, b in pairwise(path) if a != b)


def ranks_of(spark, paths, items, **settings):
    timelines = spark.createDataFrame([(path,) for path in paths], "items array<int>")
    return pagerank(timelines, items, sum(map(len, paths)), PageRank(**settings))[0]


@given(st.lists(st.lists(st.integers(0, 5), max_size=8), max_size=6), st.sampled_from([6, 70_000]))
def test_transitions_link_consecutive_items_of_one_user(paths, items):
    found = Counter(divmod(int(key), items) for key in transitions(Ragged.from_rows(paths), items))
    assert found == steps(paths)


@pytest.mark.parametrize("weighted", [False, True])
def test_pagerank_agrees_with_networkx_in_one_task_and_on_graphframes(spark, monkeypatch, weighted):
    random = np.random.default_rng(0)
    paths = [(random.geometric(0.2, 8) % 28).tolist() for _ in range(60)]
    # Item 28 has no way out, and item 29 no edge at all.
    paths.append([1, 28])
    graph = nx.DiGraph()
    graph.add_nodes_from(range(30))
    graph.add_weighted_edges_from((a, b, n) for (a, b), n in steps(paths).items())
    expected = nx.pagerank(graph, weight="weight" if weighted else None, tol=1e-12)
    ranks = ranks_of(spark, paths, 30, weighted=weighted)
    assert ranks.sum() == pytest.approx(1)
    np.testing.assert_allclose(ranks, [expected[i] for i in range(30)], atol=1e-4 * ranks.max())
    monkeypatch.setattr("evenhand.dataset.pagerank.ONE_TASK_EVENTS_PER_THREAD", 0)
    on_graphframes = ranks_of(spark, paths, 30, weighted=weighted)
    np.testing.assert_allclose(on_graphframes, ranks, rtol=1e-12)


def test_pagerank_runs_longer_on_a_graph_that_mixes_slowly(spark, monkeypatch):
    monkeypatch.setattr("evenhand.dataset.pagerank.ROUNDS_PER_CHECK", 3)
    paths = [[2, 0, 1], [3, 0, 1], [1, 0, 2], [0]]
    expected = nx.pagerank(nx.DiGraph(list(steps(paths))), alpha=0.3, tol=1e-12)
    ranks = ranks_of(spark, paths, 4, damping=0.3)
    np.testing.assert_allclose(ranks, [expected[i] for i in range(4)], atol=1e-4 * ranks.max())


def test_without_edges_all_ranks_are_equal(spark):
    assert ranks_of(spark, [[0], [1, 1]], 2).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (PopCount(weight="value", recency="linear"), [5e-6 + 4, 2 * 0.5]),
        (PopCount(weight="type", recency="exponential", half_life_days=1), [0.25 + 3, 0.25]),
    ],
)
def test_popcount_sums_weight_times_recency(spark, settings, expected):
    rows = [
        ([0, 1], [0, DAY_MICROS], [5.0, 2.0], [1.0, 0.5]),
        ([0], [2 * DAY_MICROS], [4.0], [3.0]),
    ]
    schema = "items array<int>, times array<long>, values array<float>, weights array<float>"
    np.testing.assert_allclose(popcount(spark.createDataFrame(rows, schema), 2, settings), expected)
