"""The steps and the sampling of `bpr` and `geobpr`, and `bpr`'s accuracy beside implicit's."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy import sparse, special

from evenhand.dataset import geo
from evenhand.dataset.draws import Keys
from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.metrics.per_user import ndcg
from evenhand.models import bpr
from evenhand.models.bpr import Bpr
from evenhand.models.places import geobpr
from evenhand.models.places.geobpr import GeoBpr
from evenhand.spark.ragged import Ragged
from tests.models.support import numeric_gradient, top_unseen, visits_of
from tests.support.datasets import catalogue_of

RATE, L2, BIAS_L2 = 0.05, 0.3, 0.7


def assert_descends(loss, step):
    """One step moves every parameter by the rate times the loss's numeric gradient."""
    random = np.random.default_rng(0)
    parameters = random.normal(size=(1, 4)), random.normal(size=(3, 4)), random.normal(size=3)
    expected = [
        table - RATE * numeric_gradient(lambda: loss(*parameters), table) for table in parameters
    ]
    step(parameters)
    for table, wanted in zip(parameters, expected, strict=True):
        np.testing.assert_allclose(table, wanted, atol=1e-7)


def test_a_bpr_step_follows_the_gradient():
    def loss(p, q, bias):
        y = q @ p[0] + bias
        squares = L2 * (p[0] @ p[0] + q[0] @ q[0]) + L2 / 10 * q[1] @ q[1]
        return -special.log_expit(y[0] - y[1]) + (squares + BIAS_L2 * bias[:2] @ bias[:2]) / 2

    assert_descends(loss, lambda at: bpr.step(at, 0, 0, 1, RATE, L2, L2 / 10, BIAS_L2))


def test_a_geobpr_step_follows_the_gradient():
    def loss(p, q, bias):
        y = q @ p[0] + bias
        squares = L2 * ((p**2).sum() + (q**2).sum()) + BIAS_L2 * bias @ bias
        return -special.log_expit([(y[0] - y[1]) / 4, y[1] - y[2]]).sum() + squares / 2

    assert_descends(loss, lambda at: geobpr.step(at, 0, 0, 1, 2, 1 / 4, RATE, L2, BIAS_L2))


@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)))
def test_shared_places_are_counted(some, others):
    lists = (np.array(sorted(places), np.int32) for places in (some, others))
    assert geobpr._count_shared(*lists) == len(some & others)


def test_only_unvisited_items_are_drawn():
    seeds = np.random.default_rng(0).integers(2**64, size=50, dtype=np.uint64)
    items = np.arange(5, dtype=np.int32)
    assert {bpr.draw_unvisited(items, items[1:4].copy(), seed) for seed in seeds} == {0, 4}
    assert bpr.draw_unvisited(items, items, seeds[0]) == bpr.NO_ITEM
    assert bpr.draw_unvisited(items[:0], items, seeds[0]) == bpr.NO_ITEM


def test_nearby_places_are_those_within_the_radius_even_across_the_date_line():
    places = np.random.default_rng(0).normal((-17, 180), 0.01, (60, 2))
    places[:, 1] = (places[:, 1] + 180) % 360 - 180
    places[1], places[7] = places[0], np.nan
    near = (geo.distance_km(places[:, None], places) <= 1) & ~np.eye(60, dtype=bool)
    assert geobpr.nearby_places(places, 1).tolist() == [list(np.flatnonzero(row)) for row in near]


def test_a_radius_that_takes_in_too_many_places_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(geobpr, "MAX_NEARBY_PAIRS", 89)
    catalogue = catalogue_of([range(10)], lat=0.0, lon=0.0)
    with pytest.raises(InputError, match="90 lie within 1 km: lower radius_km"):
        GeoBpr().fit(Training(None, catalogue, 1))


def test_bpr_is_as_accurate_as_implicits_when_each_is_tuned_on_validation(real_data):
    log = pd.read_csv(real_data / "ml-latest-small/ratings.csv").sort_values(
        ["timestamp", "movieId"]
    )
    by_user = log.groupby("userId")
    age = (by_user.cumcount() / by_user["movieId"].transform("size")).to_numpy()
    users, items = (pd.factorize(log[name], sort=True)[0] for name in ("userId", "movieId"))

    def between(start, end):
        matrix, inside = np.zeros((users.max() + 1, items.max() + 1), bool), age >= start
        matrix[users[inside & (age < end)], items[inside & (age < end)]] = True
        return matrix

    def ours(seen, l2, rate):
        return bpr.learn(Bpr(factors=32, l2=l2, learning_rate=rate), visits_of(seen))

    def theirs(seen, l2, rate):
        model = BayesianPersonalizedRanking(
            32, rate, l2, iterations=50, num_threads=1, random_state=0
        )
        model.fit(sparse.csr_matrix(visits_of(seen)), show_progress=False)
        return model.user_factors, model.item_factors

    def accuracy(learn, choice, cut, end):
        seen, truth = between(0, cut), visits_of(between(cut, end))
        p, q = learn(seen, *choice)
        lists = Ragged.from_rows(top_unseen(p @ q.T, seen | ~seen.any(axis=0), 10))
        return np.nanmean(ndcg(lists, bpr.sorted_rows(truth), 10))

    def tuned(learn):
        grid = [(l2, rate) for l2 in (0.0025, 0.01, 0.05) for rate in (0.01, 0.05)]
        return accuracy(learn, max(grid, key=lambda at: accuracy(learn, at, 0.64, 0.8)), 0.8, 1)

    own, reference = tuned(ours), tuned(theirs)
    print(f"nDCG@10: Evenhand {own:.4f}, implicit {reference:.4f}")
    assert own >= 0.9 * reference


def test_a_new_user_and_a_new_item_leave_most_first_picks_as_they_were():
    random = np.random.default_rng(0)
    seen = random.random((201, 101)) < np.where(
        np.arange(201)[:, None] % 4 == np.arange(101) % 4, 0.3, 0.02
    )
    seen[1:, 0] = False
    keys = Keys.by_position(seen.shape)

    def first_picks(start, seed=0):
        own_keys = Keys(keys.users[start:], keys.items[start:])
        p, q = bpr.learn(Bpr(seed=seed), visits_of(seen[start:, start:]), own_keys)
        return top_unseen((p @ q.T)[-200:, -100:], seen[1:, 1:], 1)

    before = first_picks(1)
    assert (first_picks(0) != before).mean() < (first_picks(1, seed=1) != before).mean() / 2
