import numpy as np
import pytest

from evenhand.errors import InputError
from evenhand.models import bpr
from evenhand.models.base import Training
from evenhand.models.bpr import Bpr
from evenhand.models.solvers import cities
from tests.places.support import counts_of, scores_of, visits_of
from tests.support import catalogue_of, training_of

SETTINGS = Bpr(factors=3, iterations=2)


def test_each_city_is_trained_on_its_own_visits_alone(spark):
    region = np.array(["a", "b", None, "a", "b", None, "a", "b"])
    histories = [[0, 3], [], [1, 0, 5], [4, 7], [2], [6, 1]]
    training = training_of(spark, histories, region=region)
    expected = np.full((6, 8), -np.inf)
    for name in "a", "b", None:
        items = np.flatnonzero(region == name)
        visits = counts_of(histories, 8)[:, items]
        users = np.flatnonzero(visits.any(axis=1))
        p, q = bpr.learn(SETTINGS, visits_of(visits[users]))
        expected[np.ix_(users, items)] = p @ q.T

    model = SETTINGS.fit(training)
    np.testing.assert_allclose(scores_of(model, training), expected, atol=1e-6)
    assert model.user_factors is None


def test_the_stored_factors_of_a_single_city_give_its_scores(spark):
    training = training_of(spark, [[0, 2], [], [1]])
    model = SETTINGS.fit(training)
    product, scores = model.user_factors @ model.item_factors.T, scores_of(model, training)
    np.testing.assert_allclose(product[[0, 2]], scores[[0, 2]], atol=1e-6)
    assert np.isneginf(scores[1]).all()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_CITY_PAIRS", "at most 2 user-item pairs, and one has 3"),
        ("MAX_CITY_FACTOR_BYTES", "fewer than 3"),
    ],
)
def test_a_city_past_a_limit_is_refused_before_any_work(monkeypatch, limit, message):
    monkeypatch.setattr(cities, limit, 2)
    catalogue = catalogue_of([[0, 1, 2], [1]], region=["a", "a", "b"])
    with pytest.raises(InputError, match=message):
        SETTINGS.fit(Training(None, catalogue, 2))
