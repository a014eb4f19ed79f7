"""The candidates that a search finds within the rules, with shortlists and without."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenhand.models import search
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.factorisation import FactorScorer
from evenhand.recommend.candidates import Retrieval, Retriever
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.support.datasets import catalogue_of


class GivenFactors(FactorScorer):
    def __init__(self, users, items):
        super().__init__(None, users.__getitem__, items)

    def user_factors(self, users):
        return self.user_solver(users["user"])


def retrieve(histories, asked, scorer=None, also_seen=None, **columns):
    catalogue = catalogue_of(histories, **columns)
    scorer = scorer or PopularScorer(catalogue.pop.astype(np.float32))
    users = {
        "user": np.arange(len(histories)),
        "history": Ragged.from_rows(histories),
        "also_seen": Ragged.from_rows(also_seen or [[] for _ in histories]),
    }
    found = Retriever(scorer, catalogue, asked, {})(Block.of(users))
    return found["items"].to_pylist(), found["popular"].to_pylist()


def test_seen_items_come_back_only_when_repeats_are_allowed():
    histories = [range(8), range(12)]
    assert retrieve(histories, Retrieval(3, 3)) == ([[8, 9, 10], []],) * 2
    assert retrieve(histories, Retrieval(3, 3, Rules(repeats=True))) == ([[0, 1, 2]] * 2,) * 2


def test_forbidden_and_formerly_seen_items_are_replaced_in_both_lists():
    found = retrieve(
        [[0], [], range(6)],
        Retrieval(2, 2),
        also_seen=[[2], [0, 3], []],
        allowed=[1, 0, 1, 1, 1, 1],
    )
    assert found == ([[3, 4], [2, 4], []],) * 2


def test_users_get_places_in_the_regions_that_they_visit():
    regions = ["north", "north", "south", "south", None]
    found = retrieve([[0], [1, 2], [4], [], [3]], Retrieval(9, 9), region=regions)
    assert found == ([[1], [0, 3], [0, 1, 2, 3], [0, 1, 2, 3, 4], [2]],) * 2


def test_places_lie_within_the_maximum_distance():
    # A hundredth of a degree of latitude is 1.11 km.
    place = {"lat": [0, 0.01, 0.02, np.nan], "lon": [0, 0, 0, np.nan]}
    asked = Retrieval(9, 9, Rules(max_distance_km=1.2))
    assert retrieve([[0], [1], [2], [3]], asked, **place) == ([[1], [0, 2], [1], [0, 1, 2]],) * 2


def test_a_bot_gets_no_more_candidates_than_anyone_and_all_match_brute_force():
    random = np.random.default_rng(0)
    histories = [np.sort(random.choice(5_000, n, replace=False)) for n in [4_000] + [10] * 2_000]
    users, items = (random.integers(-9, 9, (n, 8)).astype(np.float32) for n in (2_001, 5_000))
    found, _ = retrieve(histories, Retrieval(10, 100), GivenFactors(users, items), items=5_000)
    assert {len(row) for row in found} == {100}
    for user in range(0, 2_001, 100):
        order = np.argsort(-items @ users[user], kind="stable")
        assert found[user] == order[~np.isin(order, histories[user])][:100].tolist()


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(0, 3), st.sampled_from([0, 1, 3]))
def test_shortlists_give_what_scoring_every_item_does(seed, depth, groups, decay):
    """Whole factors make the products exact, and leave many ties."""
    random, size = np.random.default_rng(seed), 300
    scale = np.ceil(30 * random.random((size, 1)) ** decay)
    items = (scale * random.integers(-2, 3, (size, 3))).astype(np.float32)
    users = random.integers(-2, 3, (20, 3)).astype(np.float32)
    histories = [np.flatnonzero(random.random(size) < share) for share in [0, 0.98, *[0.1] * 18]]
    masks = list(random.random((groups, size)) < random.random((groups, 1)) ** 3)
    asked = Retrieval(1, depth, groups=masks, per_group=4)
    columns = {"items": size, "allowed": random.random(size) < 0.9}
    dense = retrieve(histories, asked, GivenFactors(users, items), **columns)
    with mock.patch.multiple(search, SHORTEST=4, SHORTEST_PER_PICK=1):
        assert retrieve(histories, asked, GivenFactors(users, items), **columns) == dense


def test_most_of_a_long_tail_is_never_scored(monkeypatch):
    random, size, widths = np.random.default_rng(0), 50_000, []
    items = random.normal(size=(size, 8)) / random.permutation(size + 1)[:size, None].clip(1) ** 0.5
    scorer = GivenFactors(random.normal(size=(100, 8)).astype("f"), items.astype("f"))

    def recording(product, *asked, pick=search.top_with_reserves):
        widths.append(product.size)
        return pick(product, *asked)

    monkeypatch.setattr(search, "top_with_reserves", recording)
    found, _ = retrieve([[0]] * 100, Retrieval(10, 10), scorer, items=size)
    assert {len(row) for row in found} == {10}
    assert 0 < sum(widths) < 0.1 * 100 * size
