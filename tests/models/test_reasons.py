"""Reasons, against each model's own score with one item of the history at a time."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.dataset.weights import affinity
from evenhand.models.als import Als, AlsScorer
from evenhand.models.ease import EaseScorer
from evenhand.models.hybrid import HybridScorer
from evenhand.models.item_knn import ItemKnnScorer
from evenhand.models.popular import PopularScorer
from evenhand.models.reasons import explain
from evenhand.models.repeat import RepeatScorer
from evenhand.models.solvers.factorisation import MatrixReader
from evenhand.models.solvers.recency import Fading
from evenhand.models.solvers.sparse_scorers import SparseTableScorer
from evenhand.recommend.recipe import Recipe
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import DAY_MICROS, NO_REASON
from tests.recommend.support import lists_of
from tests.recommend.test_new_items import themed

ITEMS = 12
histories = st.lists(st.lists(st.integers(0, ITEMS - 1), unique=True), min_size=1, max_size=5)


def users_with(visits):
    """A user's visits are a day apart, and the nth item of a history was taken n times."""
    return Block.of(
        {
            "user": np.arange(len(visits), dtype=np.int32),
            "history": Ragged.from_rows(map(sorted, visits)),
            "counts": Ragged.from_rows([range(1, len(own) + 1) for own in visits], np.float32),
            "visits": Ragged.from_rows(visits),
            "times": Ragged.from_rows([np.arange(len(x)) * DAY_MICROS for x in visits], np.int64),
        }
    )


def reasons_for_all(scorer, visits, blocked=()):
    everything = Ragged.from_rows([range(ITEMS)[::-1]] * len(visits))
    found = explain(scorer, users_with(visits), everything, np.isin(range(ITEMS), blocked))
    return (own.reshape(-1, ITEMS)[:, ::-1] for own in found)


def strongest(items, terms):
    """`terms` has a row for each of the history's items, and a column for each candidate."""
    if not items:
        return [NO_REASON] * ITEMS
    return np.where(terms.max(axis=0) > 0, np.take(items, terms.argmax(axis=0)), NO_REASON).tolist()


@given(histories, st.integers(0, 99), st.sampled_from(["ease", "sequence", "item_knn"]))
def test_a_tables_reason_is_the_largest_term_of_its_score(visits, seed, model):
    random, fading = np.random.default_rng(seed), Fading(days=2)
    table = (random.normal(size=(ITEMS, ITEMS)) * random.integers(2, size=(ITEMS, ITEMS))).astype(
        "f"
    )
    if model == "ease":
        head = np.arange(1, ITEMS - 1)
        scorer = EaseScorer(head, table[1:-1, 1:-1].copy(), item_count=ITEMS, fading=fading)
        table = np.pad(table[1:-1, 1:-1], 1)
    elif model == "sequence":
        scorer = SparseTableScorer(
            sparse.csr_array(table := abs(table)), item_count=ITEMS, fading=fading
        )
    else:
        scorer = ItemKnnScorer(sparse.csr_array(table := abs(table)), "binary")
    because, totals = reasons_for_all(scorer, visits)
    for own, found in zip(visits, because, strict=True):
        weights = np.exp2(-np.arange(len(own))[::-1] / 2 * (model != "item_knn"))
        assert found.tolist() == strongest(own, weights[:, None] * table[own])
    scores = np.nan_to_num(scorer.score(users_with(visits), None), neginf=0)
    np.testing.assert_allclose(totals, scores, atol=1e-4)


@given(histories, st.integers(0, 99))
def test_the_terms_of_als_add_up_to_the_score_of_the_users_own_least_squares(visits, seed):
    factors = np.random.default_rng(seed).normal(size=(ITEMS, 3)).astype(np.float32)
    settings = Als(factors=3, input="counts", l2=2)
    scorer = AlsScorer.of(settings, MatrixReader(settings.input, ITEMS), factors)
    because, totals = reasons_for_all(scorer, visits)
    for own, found, total in zip(map(sorted, visits), because, totals, strict=True):
        confidence = np.ones(ITEMS)
        confidence[own] += (settings.confidence - 1) * affinity(np.arange(1.0, len(own) + 1))
        # Column j is the user's factors if item j alone had a preference of 1.
        weighted = factors.T * confidence
        alone = np.linalg.solve(weighted @ factors + settings.l2 * np.eye(3), weighted)
        terms = (factors @ alone).T[own]
        assert found.tolist() == strongest(own, terms)
        np.testing.assert_allclose(total, terms.sum(axis=0), atol=1e-4)


def test_a_hybrid_takes_the_reason_of_the_part_that_supports_an_item_most():
    def linking(*links):
        source, target, strength = zip(*links, strict=True)
        return ItemKnnScorer(sparse.csr_array((strength, (source, target)), (ITEMS,) * 2), "binary")

    # The second's scores are on a far larger scale, which must not count.
    parts = [linking((0, 2, 0.9), (0, 3, 0.1)), linking((1, 2, 10.0), (1, 3, 90.0))]
    parts += [PopularScorer(np.ones(ITEMS)), RepeatScorer(60, np.ones(ITEMS))]
    hybrid = HybridScorer([(1, part) for part in parts], 5, ITEMS)
    (because,), _ = reasons_for_all(hybrid, [[0, 1]])
    assert because.tolist() == [0, 1, 0, 1] + [NO_REASON] * 8
    (because,), _ = reasons_for_all(
        replace(hybrid, members=[(1, parts[0]), (20, parts[1])]), [[0, 1]]
    )
    assert because[2:4].tolist() == [1, 1]


def test_reasons_follow_their_items_through_the_chain_and_the_rules():
    catalogue, users, _ = themed(["novel garden", "novel kitchen"])
    catalogue.items["popcount"] = np.arange(24, 0, -1)
    # Items 1 and 5 of the second user's history lead to the odd and the even items.
    table = np.zeros((24, 24))
    table[1, 1::2] = table[5, ::2] = np.arange(12, 0, -1)
    rules = {"new_items": 1, "pin": [{"item": 2}]}
    recipe = Recipe(rerank=[{"type": "eqnet", "lambda": 0.5}], rules=rules, k=6)
    scorer = ItemKnnScorer(sparse.csr_array(table), "binary")
    cold, row, *_ = lists_of(recipe, catalogue, users, scorer, reasons=True)
    assert cold["because"] == [NO_REASON] * 6
    assert row["items"][1:5] != row["base"][:4]
    assert row["because"] == [NO_REASON, *(1 if x % 2 else 5 for x in row["items"][1:5]), 1]
