"""What `auto` learns from folds on Spark, and what it must not."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest

from evenhand import api
from evenhand.api.fitting import prepare_in_memory
from evenhand.dataset.folds import FINAL_FOLD, TEST_FOLD
from evenhand.errors import InputError
from evenhand.metrics.per_user import in_same_row
from evenhand.models import group_tastes
from evenhand.models.auto import content
from evenhand.models.auto import model as auto
from evenhand.models.auto.candidates import group_of
from evenhand.models.auto.model import Auto
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.recommend.recipe import Recipe
from evenhand.spark.blocks import Block
from tests.models.auto.support import AISLES, CUT, ITEMS, WINDOW, described, shop
from tests.models.support import scores_of, top_unseen
from tests.support.datasets import training_of

RECIPE = Recipe(model=Auto(), rerank=())


@pytest.fixture(autouse=True)
def one_window(monkeypatch):
    monkeypatch.setattr(auto, "MAX_WINDOWS", 1)


def fitted_on(
    spark, events, partitions=1, name=TEST_FOLD, recipe=RECIPE, items=None, users=None, **split
):
    """A fold's training, `auto` as fitted on it, and its candidates in the order of the users."""
    before = spark.conf.get("spark.sql.shuffle.partitions")
    spark.conf.set("spark.sql.shuffle.partitions", partitions)
    try:
        folded = prepare_in_memory(
            events, [recipe], items, split, users=users, only=[name], spark=spark
        )
        training = folded.folds[name].training
        fitted = training.fit(recipe.model)
        rows = retrieve(fitted, training, Retrieval(10, 10, recipe.rules)).toPandas()
    finally:
        spark.conf.set("spark.sql.shuffle.partitions", before)
    return training, fitted, Block.of(dict(rows.sort_values("user").items()))


def test_neither_events_after_the_cut_nor_partitions_change_features_ranker_or_lists(spark):
    events, items, users = described(shop())
    tables = {"items": items, "users": users, "days": WINDOW}
    changed, later = events.copy(), events["time"] >= CUT
    # Other items, some of them new, and every third one returned.
    changed.loc[later, "item"] = np.random.default_rng(1).integers(ITEMS + 20, size=later.sum())
    changed.loc[later & (events.index % 3 == 0), "value"] = -1
    changed.loc[later, "price"] *= 3
    changed.loc[later, "type"] = changed["type"][later].to_numpy()[::-1]
    (training, fitted, lists), (other_training, other, other_lists) = (
        fitted_on(spark, events, 1, **tables),
        fitted_on(spark, changed.sample(frac=1, random_state=0), 3, **tables),
    )
    assert fitted.diagnostics.method == "ranker"
    assert lists.ragged("truth").tolist() != other_lists.ragged("truth").tolist()

    (examples,), (others,) = (
        auto.window_examples(RECIPE.model, x) for x in (training, other_training)
    )
    groups = set(map(group_of, examples.names))
    assert groups >= {"items.brand (eu uk)", "items.price", "users.country", "events.cart", "graph"}
    assert not groups & {"items.colour", "users.tier"}
    np.testing.assert_array_equal(examples.features, others.features)
    np.testing.assert_array_equal(examples.labels, others.labels)
    np.testing.assert_equal(
        fitted.scorer.generator.item_features, other.scorer.generator.item_features
    )
    np.testing.assert_equal(fitted.scorer.ranker.network, other.scorer.ranker.network)
    assert fitted.diagnostics == other.diagnostics
    for column in ("items", "scores"):
        assert lists.ragged(column).tolist() == other_lists.ragged(column).tolist()


def test_on_pure_noise_it_does_no_better_than_chance_and_does_not_think_so(spark, monkeypatch):
    """A feature that had seen its label's window would make the ranker's own figure soar."""
    events = shop()
    events["item"] = np.random.default_rng(2).integers(ITEMS, size=len(events))
    events, items, users = described(events)
    # Columns are passed over only if they tell nothing, and that must not be all that saves it.
    monkeypatch.setattr(content, "CLEAR_EVIDENCE", -np.inf)
    monkeypatch.setattr(group_tastes, "spread_by_chance", lambda _: 0)
    _, fitted, lists = fitted_on(spark, events, items=items, users=users, days=WINDOW)
    assert {"content", "peers"} <= fitted.diagnostics.ndcg.keys()

    items, truth, history = (lists.ragged(name) for name in ("items", "truth", "history"))
    expected = (items.lengths * truth.lengths / (ITEMS - history.lengths)).sum()
    assert in_same_row(items, truth).sum() == pytest.approx(expected, abs=3 * np.sqrt(expected))
    own_estimate = fitted.diagnostics.ndcg
    assert own_estimate["ranker"] < 1.3 * own_estimate["blend"]


def test_with_little_to_learn_from_it_does_something_simpler_and_says_why(spark):
    _, fitted, lists = fitted_on(spark, shop(users=40)[["user", "item"]], name=FINAL_FOLD)
    assert fitted.diagnostics.method != "ranker"
    (warning,) = fitted.warnings
    assert f"{auto.MIN_USERS} users" in warning
    assert (lists["depth"] == 10).all()


@pytest.mark.parametrize(("days", "windows"), [(WINDOW, 2), (1_000, 1)])
def test_windows_go_back_without_seeing_ahead_even_in_a_log_too_short_for_the_days(
    spark, days, windows
):
    folded = prepare_in_memory(
        shop(users=40), [RECIPE], split={"days": days}, only=[FINAL_FOLD], spark=spark
    )
    later = folded.folds[FINAL_FOLD].training
    found = [window.training for window in islice(later.windows(), windows)]
    assert len(found) == windows
    for training in found:
        (row,) = training.histories.selectExpr("max(array_max(times))").collect()
        assert row[0] <= training.now < later.now
        later = training


def test_the_published_lists_use_the_method_that_the_test_fold_measures(spark):
    """Most users skip the week before the last, so only the final fold has enough for a ranker."""
    events = shop(users=200)
    is_skipped = events["time"].between(CUT - pd.Timedelta(days=WINDOW), CUT) & (
        events["user"] > 30
    )
    folds = prepare_in_memory(
        events[~is_skipped], [RECIPE], split={"days": WINDOW}, spark=spark
    ).folds
    final, test = (
        folds[name].training.fit(RECIPE.model).diagnostics for name in (FINAL_FOLD, TEST_FOLD)
    )
    assert final.method == test.method != "ranker"
    (window,) = auto.window_examples(RECIPE.model, folds[FINAL_FOLD].training)
    assert window.users_with_hits >= auto.MIN_USERS


def test_money_shares_the_fit_and_multiplies_each_chance_by_a_power_of_the_price(spark):
    events, _, _ = described(shop(users=60))
    training, plain, _ = fitted_on(spark, events, name=FINAL_FOLD, days=WINDOW)
    with_money = training.fit(Auto(money=0.5))
    assert with_money.scorer.generator is plain.scorer.generator
    before, after = (scores_of(x, training) for x in (plain, with_money))
    prices = events.groupby("item")["price"].first()[training.catalogue.items["id"].astype(int)]
    # The very best items are sure to be among the candidates, whose order is all that counts.
    best = top_unseen(before, False, 20)
    ratios = np.take_along_axis(after / before / np.sqrt(prices.to_numpy()), best, axis=1)
    np.testing.assert_allclose(ratios / ratios[:, :1], 1, rtol=1e-4)


def test_money_without_prices_is_refused(spark):
    with pytest.raises(InputError, match=r"source\.columns\.price"):
        training_of(spark, [[0, 1]]).fit(Auto(money=1))


def test_users_with_only_attributes_get_lists_through_the_api_and_in_a_hybrid(spark):
    events, _, users = described(shop(users=180))
    # No user of these events could have such an id.
    users = pd.concat([users, users[-1:].assign(user="C12")])
    hybrid = {"type": "hybrid", "models": [{"model": {"type": x}} for x in ("auto", "ease")]}
    lists = api.fit(events, {"model": hybrid, "rerank": []}, users=users, split={"days": 7}).lists
    assert lists["user"].dtype == events["user"].dtype
    new = lists[lists["user"] >= 1_000]
    assert new["user"].nunique() == AISLES
    assert (new["user"] % AISLES == new["item"] % AISLES).mean() > 0.7
