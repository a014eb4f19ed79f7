"""`trending`, `ease`, `sequence` and `repeat` against plain readings of their definitions."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import sparse

from evenhand.dataset.histories import HistoryBuilder
from evenhand.dataset.splits import Selection
from evenhand.dataset.training import Training
from evenhand.dataset.weights import FIXED_POINT_ONE, faded_users
from evenhand.models import ease, sequence
from evenhand.models.base import Model
from evenhand.models.repeat import Repeat
from evenhand.models.solvers import sparse_scorers
from evenhand.models.solvers.recency import Fading
from evenhand.models.solvers.sparse_scorers import SparseTableScorer
from evenhand.models.trending import Trending
from evenhand.recommend.recipe import Recipe
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.support.datasets import catalogue_of, timelines_of, training_of

ITEMS, DAY = 6, tables.DAY_MICROS
# (user, day, item, value)
logs = st.lists(
    st.tuples(*(st.integers(0, n) for n in (3, 4, ITEMS - 1, 1))), min_size=1, max_size=25
)
half_lives = st.sampled_from([0.7, 2, 30, math.inf])


def users_of(log):
    """The block that a scorer gets. Its last user is cold."""
    rows = [(user, day * DAY, item, value) for user, day, item, value in log]
    timelines = timelines_of([*rows, (99, 0, 0, -1)])
    kernel = HistoryBuilder(Selection(), np.arange(ITEMS, dtype="i"), ITEMS, ["visits"], 1.0)
    return Block.of({"user": timelines["user"], **kernel(timelines)})


def last_days(log, user):
    return {item: day for who, day, item, _ in sorted(log) if who == user}


def orders(log, user):
    """Every order that the user's latest visits could have had."""
    days = last_days(log, user)
    baskets = ([item for item in days if days[item] == day] for day in sorted(set(days.values())))
    return [sum(each, ()) for each in itertools.product(*map(itertools.permutations, baskets))]


def table_of(log, window=10, neighbours=ITEMS, threads=1):
    users = users_of(log)
    rows, pop = (
        sequence.basket_columns(users),
        np.bincount(users.ragged("history").values, None, ITEMS),
    )
    found = sequence.follower_table(
        rows["items"].values, rows["baskets"], pop, window, neighbours, threads
    )
    return found.toarray(), pop


@given(logs, half_lives)
def test_a_trend_counts_each_user_once_by_their_latest_visit(log, half_life):
    users, expected = users_of(log), np.zeros(ITEMS)
    for user in range(4):
        for item, day in last_days(log, user).items():
            expected[item] += 0.5 ** ((5 - day) / half_life)
    times = users.ragged("times").values
    found = faded_users(users.ragged("visits"), times, times >= 0, 5 * DAY, [half_life], ITEMS)
    assert found[:, 0] / FIXED_POINT_ONE == pytest.approx(expected, abs=1e-8)


@given(logs, half_lives, st.sampled_from([2, math.inf]))
def test_a_history_fades_as_it_would_on_average_over_the_orders_of_its_baskets(log, items, days):
    users = users_of(log)
    expected = np.zeros((len(users), ITEMS))
    for row, user in zip(expected, users["user"], strict=True):
        last, possible = last_days(log, user), orders(log, user)
        for order in possible:
            for back, item in enumerate(reversed(order)):
                age = max(last.values()) - last[item]
                row[item] += 0.5 ** (back / items + age / days) / len(possible)
    assert Fading(items, days).weights(users, ITEMS).toarray() == pytest.approx(expected, rel=1e-5)


def test_a_history_ends_ten_half_lives_back():
    users = users_of([(0, 0, 0, 0), (0, 1, 1, 0), (0, 11, 2, 0)])
    assert Fading(days=1).weights(users, 3).toarray()[0].tolist() == [0, 2**-10, 1]


@given(logs, st.sampled_from([1, 2, 10]), st.sampled_from([1, 3]))
def test_followers_are_the_mean_over_every_order_of_the_baskets(log, window, threads):
    counts = np.zeros((ITEMS, ITEMS))
    for user in range(4):
        possible = orders(log, user)
        for order in possible:
            for (at, earlier), (to, later) in itertools.combinations(enumerate(order), 2):
                weight = (to - at <= window) / math.sqrt(to - at) / len(possible)
                counts[earlier, later] += weight
                counts[later, earlier] += weight / 2
    found, pop = table_of(log, window, threads=threads)
    assert found == pytest.approx(counts / np.outer((pop + 5) ** 0.6, (pop + 5) ** 0.3), rel=1e-5)


@given(logs)
def test_an_item_keeps_its_strongest_followers(log):
    whole, kept = table_of(log)[0], table_of(log, neighbours=2)[0]
    assert ((kept == 0) | (kept == whole)).all()
    assert (np.sort(kept)[:, -2:] == np.sort(whole)[:, -2:]).all()
    assert np.count_nonzero(kept, axis=1).max() <= 2


def test_a_huge_basket_makes_no_pairs():
    size = 10_000
    items, pop = np.arange(size + 2, dtype="i"), np.ones(size + 2, int)
    baskets = Ragged.from_rows([[size, 1, 1]])
    table = sequence.follower_table(items, baskets, pop, 10, 200).tocoo()
    assert set(zip(table.row, table.col, strict=True)) == {(size, size + 1), (size + 1, size)}


@pytest.mark.parametrize(("l2", "threads"), [(5, 1), (0.01, 3)])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(l2, threads):
    visited = (np.random.default_rng(0).random((200, 12)) < 0.3).astype(float)
    visited[:, 1] = visited[:, 0]
    found = ease.solve(sparse.csr_array(visited), l2, threads)
    for item in range(12):
        penalised = np.vstack([np.delete(visited, item, axis=1), math.sqrt(l2) * np.eye(11)])
        weights = np.linalg.lstsq(penalised, np.append(visited[:, item], np.zeros(11)))[0]
        assert found[:, item] == pytest.approx(np.insert(weights, item, 0), abs=1e-5)


def test_scorers_add_up_the_rows_of_a_history_and_score_no_other_items():
    users = users_of([(0, 0, 1, 0), (0, 1, 3, 0), (1, 0, 0, 0)])
    weights, no = np.array([[0, 1, -4], [2, 0, 0], [3, 5, 0]], "f"), -np.inf
    by_head = ease.EaseScorer(
        np.array([1, 3, 4]), weights, item_count=ITEMS, fading=Fading(items=1)
    )
    assert by_head.score(users, None).tolist() == [[no, 2, no, 0.5, -2, no], [no] * 6, [no] * 6]
    table = sparse.csr_array(([4.0, 1.0, 3.0], ([1, 3, 3], [2, 2, 5])), (ITEMS, ITEMS))
    by_pairs = SparseTableScorer(table, item_count=ITEMS, fading=Fading(items=1))
    assert by_pairs.score(users, None).tolist() == [[no, no, 3, no, no, 3], [no] * 6, [no] * 6]


@given(logs, st.sampled_from([2, "never"]))
def test_repeat_adds_up_the_users_own_faded_visits(log, half_life):
    users, training = users_of(log), Training(None, catalogue_of([range(ITEMS)]), 1)
    expected = np.full((len(users), ITEMS), -np.inf)
    for row, user in zip(expected, users["user"], strict=True):
        visits, totals = {(day, item) for who, day, item, _ in log if who == user}, Counter()
        for day, item in visits:
            totals[item] += 1 if half_life == "never" else 0.5 ** ((max(visits)[0] - day) / 2)
        row[list(totals)] = list(totals.values())
    found = Repeat(half_life_days=half_life).fit(training).scorer.score(users, None)
    assert found == pytest.approx(expected, rel=2e-3)


def test_repeat_orders_one_basket_by_popularity():
    training = Training(None, catalogue_of([[0, 1, 2], [1, 2], [1]]), 3)
    scores = Repeat().fit(training).scorer.score(users_of([(0, 0, n, 0) for n in range(3)]), None)
    assert np.argsort(-scores[0]).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"type": "repeat"}, "set rules.repeats: true"),
        (
            {"type": "hybrid", "models": [{"model": {"type": x}} for x in ("als", "repeat")]},
            "set rules.repeats: true",
        ),
        ({"type": "trending", "half_life_days": 0}, "or auto or never"),
        ({"type": "ease", "items": 100_000}, "less than or equal to 12000"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Recipe(model=model)


@pytest.fixture(scope="module")
def training(spark):
    """Item 0 has the most users, item 1 the most of late, and item 4 the fewest."""
    return training_of(spark, [[0, 2, 3, 1], [0, 3, 2, 1], [0, 4, 2], []])


def test_trending_fades_from_the_folds_now_unless_the_log_has_no_times(training):
    def shares(training, half_life):
        return Trending(half_life_days=half_life).fit(training).scorer.shares

    users = np.array([1 / 16 + 1 / 16 + 1 / 8, 1, 1 / 8 + 1 / 4 + 1 / 2, 1 / 4 + 1 / 8, 1 / 4])
    assert shares(training, 1) == pytest.approx(users / users.sum(), abs=1e-4)
    assert shares(replace(training, now=None), 1) == pytest.approx(np.array([3, 2, 3, 2, 1]) / 11)


def test_ease_keeps_to_the_head_and_its_variants_share_one_table(training):
    one, other = (
        training.fit(Model.parse({"type": "ease", "items": 4, key: 3})).scorer
        for key in ("half_life_items", "half_life_days")
    )
    assert one.head.tolist() == [0, 1, 2, 3]
    assert one.weights is other.weights
    assert one.fading != other.fading


def test_a_large_log_is_learnt_from_a_sample_of_its_users(monkeypatch):
    users = Block.of({"key": np.arange(-5_000, 5_000, dtype=np.int32)})
    monkeypatch.setattr(sparse_scorers, "MAX_PAIRS", 100)
    sample = sparse_scorers.sample_users(users, pairs=400)
    assert len(sample) == pytest.approx(2_500, rel=0.05)
    assert (sample["key"] < 0).mean() == pytest.approx(0.5, abs=0.05)
    assert len(sparse_scorers.sample_users(users, pairs=100)) == len(users)


def test_a_direction_keeps_one_side_of_each_pair_and_decay_weighs_its_distance():
    items, baskets, pop = np.arange(3, dtype="i"), Ragged.from_rows([[1, 1, 1]]), np.ones(3)
    forward, backward = (
        sequence.follower_table(items, baskets, pop, 5, 5, decay=1, direction=x).toarray() * 6**0.9
        for x in ("forward", "backward")
    )
    assert forward == pytest.approx(np.array([[0, 1, 0.5], [0, 0, 1], [0, 0, 0]]))
    assert backward == pytest.approx(forward.T)
