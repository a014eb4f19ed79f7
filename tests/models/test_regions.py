"""Training one model for each region, and the state that it keeps for each user."""

from types import SimpleNamespace

import numpy as np
import pytest

from evenhand.dataset.draws import Keys
from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.models import bpr
from evenhand.models.base import Model, with_states
from evenhand.models.bpr import Bpr
from evenhand.models.solvers import regions
from tests.models.support import counts_of, scores_of, visits_of
from tests.support.datasets import catalogue_of, training_of

SETTINGS = Bpr(factors=3, iterations=2)


def test_each_region_is_trained_on_its_own_visits_alone(spark):
    region = np.array(["a", "b", None, "a", "b", None, "a", "b"])
    histories = [[0, 3], [], [1, 0, 5], [4, 7], [2], [6, 1]]
    training = training_of(spark, histories, region=region)
    expected = np.full((6, 8), -np.inf)
    user_keys = training.histories.toPandas().sort_values("user")["key"].to_numpy()
    for name in "a", "b", None:
        items = np.flatnonzero(region == name)
        visits = counts_of(histories, 8)[:, items]
        users = np.flatnonzero(visits.any(axis=1))
        keys = Keys(user_keys[users], training.catalogue.keys[items])
        p, q = bpr.learn(SETTINGS, visits_of(visits[users]), keys)
        expected[np.ix_(users, items)] = p @ q.T

    model = SETTINGS.fit(training)
    np.testing.assert_allclose(scores_of(model, training), expected, atol=1e-6)
    assert model.user_factors is None


def test_the_stored_factors_of_a_single_region_give_its_scores(spark):
    training = training_of(spark, [[0, 2], [], [1]])
    model = SETTINGS.fit(training)
    users = np.array([row.factors for row in model.user_factors.orderBy("number").collect()])
    product, scores = users @ model.item_factors.T, scores_of(model, training)
    np.testing.assert_allclose(product[[0, 2]], scores[[0, 2]], atol=1e-6)
    assert np.isneginf(scores[1]).all()
    assert not users[1].any()


class Borrower(Model):
    def fit(self, training):
        lent = training.fit(SETTINGS)
        return SimpleNamespace(score=lambda users, exclude: lent.scorer.score(users, exclude))


def test_a_users_model_can_score_with_one_that_keeps_a_state_for_each_user(spark):
    training = training_of(spark, [[0, 2], [], [1]])
    own, built_in = training.fit(Borrower()), training.fit(SETTINGS)
    np.testing.assert_array_equal(scores_of(own, training), scores_of(built_in, training))


def test_a_state_is_not_broadcast_by_a_session_that_would(spark):
    users = spark.range(3).toDF("user")
    spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "10m")
    try:
        joined = with_states(users, [users.selectExpr("user", "1 as state")])
        assert "Broadcast" not in joined._jdf.queryExecution().executedPlan().toString()
    finally:
        spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_REGION_PAIRS", "at most 2 user-item pairs, and one has 3"),
        ("MAX_REGION_FACTOR_BYTES", "fewer than 3"),
    ],
)
def test_a_region_past_a_limit_is_refused_before_any_work(monkeypatch, limit, message):
    monkeypatch.setattr(regions, limit, 2)
    catalogue = catalogue_of([[0, 1, 2], [1]], region=["a", "a", "b"])
    with pytest.raises(InputError, match=message):
        SETTINGS.fit(Training(None, catalogue, 2))
