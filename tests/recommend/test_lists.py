"""Chains on Spark: the same lists as the kernels give, however the rows are partitioned."""

import numpy as np
import pytest

from evenhand.recommend.lists import ListMaker
from evenhand.recommend.measuring import resolve
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers import price_solver
from evenhand.spark import tables
from tests.recommend.support import block_of, catalogue_with, fold_of, frame_of, reranked, world

EQNET, FAIR = {"type": "eqnet", "lambda": 3}, {"type": "fair", "p": 0.5}
CHAINS = {
    "base": [],
    "weak": [{"type": "prices", "eta": 0.03}],
    "strong": [{"type": "prices", "eta": 0.2}],
    "long": [EQNET, {"type": "prices", "eta": 0.1}, FAIR],
}


@pytest.mark.parametrize("in_rounds", [False, True])
def test_many_chains_in_one_pass(spark, monkeypatch, in_rounds):
    if in_rounds:
        monkeypatch.setattr(price_solver, "ONE_TASK_CANDIDATES", 0)
    block, catalogue = world(0, users=100, reserves=10)
    plain = Recipe(depth=20, rules={"fallback": "none"})
    recipes = {label: plain.but(rerank=steps) for label, steps in CHAINS.items()}
    lister = ListMaker(frame_of(spark, block, 3), catalogue)
    lists = lister.labelled(recipes)[0].toPandas().sort_values("user")
    for label, steps in CHAINS.items():
        found = [list(row) for row in lists[tables.list_column(label)]]
        assert found == reranked(steps, block, catalogue), label
    assert [list(row) for row in lists["list_popular"]] == block.ragged("popular").tolist()


def test_cold_users_do_not_make_a_chain_look_free(spark):
    cold = 300
    block = block_of([[]] * cold + [range(9)], truth=[[0]] * (cold + 1), popular=[[0]] * (cold + 1))
    recipe = Recipe(rerank=[{"type": "eqnet", "max_ndcg_loss": 0.02}], k=1)
    fold = fold_of(spark, block, catalogue_with(np.arange(9, 0, -1)), recipe)
    budget = resolve(recipe, fold).budget
    assert (budget.outcome, budget.validation_users) == ("too_few_users", 1)


def test_short_lists_are_filled_and_then_checked_against_the_table(spark):
    catalogue = catalogue_with(np.arange(20, 0, -1), tail=[0] * 10 + [1] * 10)
    rows = [[0, 1, 2, 3, 4, 15], [3, 1], [], [15, 2]]
    frame = frame_of(spark, block_of(rows, popular=[range(5)] * 3 + [[2, 0]]), 1)
    filled, unfilled = (
        ListMaker(frame, catalogue)
        .final(Recipe(rerank=[FAIR | {"p": 0.6}], k=5, rules={"fallback": fallback}))[0]
        .collect()
        for fallback in ("popular", "none")
    )
    assert [(row["items"], row.sources.count(tables.FROM_MODEL), row.missed) for row in filled] == [
        ([0, 1, 15, 2, 3], 5, False),
        ([3, 1, 0, 2, 4], 2, True),
        ([0, 1, 2, 3, 4], 0, False),
        ([15, 2, 0], 2, False),
    ]
    assert filled[0].base == [0, 1, 2, 3, 4]
    assert filled[1].scores == pytest.approx([1, 0.5, 20 / 20, 18 / 20, 16 / 20])
    assert [(row["items"], row.missed) for row in unfilled[1:3]] == [([3, 1], False), ([], False)]
