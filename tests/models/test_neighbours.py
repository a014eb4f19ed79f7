"""`user_knn` and `item_knn` against a brute-force search."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.models import item_knn
from evenhand.models.item_knn import ItemKnn
from evenhand.models.solvers import neighbours
from evenhand.models.solvers.neighbours import NearestRows
from evenhand.models.user_knn import UserKnn, count_votes
from evenhand.spark.tasks import repartition_by_task
from tests.models.support import counts_of, scores_of, visits_of
from tests.support.datasets import catalogue_of, training_of


def weights_by_hand(rows, settings, eligible=None):
    """Row r holds the similarities of r's neighbours. Exact fractions decide the ties."""
    rows = rows.astype(int)
    weights = np.zeros((len(rows), len(rows)))
    for r, a in enumerate(rows):
        found = []
        for s, b in enumerate(rows):
            if s == r or (eligible is not None and not eligible[s]):
                continue
            if settings.similarity == "jaccard" and (shared := np.count_nonzero(a * b)):
                found.append((-Fraction(int(shared), int(np.count_nonzero(abs(a) + abs(b)))), s))
            elif settings.similarity == "cosine" and a @ b > 0:
                found.append((-Fraction(int(a @ b) ** 2, int((a @ a) * (b @ b))), s))
        for closeness, s in sorted(found)[: settings.neighbours]:
            weights[r, s] = float(-closeness) ** (0.5 if settings.similarity == "cosine" else 1)
    return weights


def listed(scores):
    return np.where(scores > 1e-9, scores, -np.inf)


@given(
    rows=arrays(int, st.tuples(st.integers(1, 14), st.integers(1, 6)), elements=st.integers(-1, 3)),
    similarity=st.sampled_from(["jaccard", "cosine"]),
    k=st.integers(1, 6),
    seed=st.integers(0, 99),
)
def test_neighbours_and_votes_match_brute_force_in_any_order_of_blocks(rows, similarity, k, seed):
    settings = UserKnn(neighbours=k, similarity=similarity)
    keys, matrix = np.arange(len(rows)), visits_of(rows)
    nearest, neighbour_rows = NearestRows(keys, matrix, settings), []
    for block in np.array_split(np.random.default_rng(seed).permutation(keys), 3):
        chosen = block[nearest.compare_with(block, matrix[block])]
        neighbour_rows.append((chosen, matrix[chosen]))
    expected = weights_by_hand(rows, settings)

    table = item_knn.neighbour_table(keys, *nearest.neighbours(), len(rows))
    np.testing.assert_allclose(table.toarray(), expected)
    scores = np.full(rows.shape, -np.inf)
    for users, voted, votes in count_votes(nearest, neighbour_rows):
        scores[users[voted.owners()], voted.values] = votes.values
    np.testing.assert_allclose(scores, listed(expected @ rows), atol=1e-8)


def test_on_spark_a_crawler_is_served_but_is_nobodys_neighbour(spark, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_NEIGHBOUR_HISTORY", 20)
    monkeypatch.setattr(neighbours, "NEIGHBOURS_PER_TASK", 50)
    random = np.random.default_rng(0)
    histories = [random.integers(30, size=6).tolist() for _ in range(40)] + [[], list(range(30))]
    counts, people = counts_of(histories, 30), np.arange(42) < 41
    training = training_of(spark, histories, partitions=3)
    by_user = UserKnn(neighbours=4, similarity="cosine", input="counts")
    by_item = ItemKnn(neighbours=4, similarity="cosine", input="counts")

    # Small batches make a task's own rows end in the middle of one.
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 4)
    try:
        models = [settings.fit(training) for settings in (by_user, by_item)]
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")

    expected = [
        weights_by_hand(counts, by_user, people) @ counts,
        counts @ weights_by_hand(counts[people].T, by_item),
    ]
    for model, scores in zip(models, expected, strict=True):
        np.testing.assert_allclose(scores_of(model, training), listed(scores), atol=1e-8)


def test_each_task_gets_a_partition_of_its_own(spark):
    rows = repartition_by_task(
        spark.range(10, numPartitions=1).selectExpr("int(id % 5) as task"), 5
    )
    placed = rows.selectExpr("task", "spark_partition_id()").collect()
    assert sorted(map(tuple, placed)) == sorted([(task, task) for task in range(5)] * 2)


def test_too_many_item_neighbours_are_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(item_knn, "MAX_NEIGHBOUR_PAIRS", 100)
    with pytest.raises(InputError, match="with 10 items, set neighbours to 10 or fewer"):
        ItemKnn(neighbours=11).fit(Training(None, catalogue_of([[9]]), 1))
