"""Recipes on a table of events, with no home, pipeline file or MLflow."""

import datetime as dt

import pandas as pd
import pytest

from evenhand import api, testing
from evenhand.api.inputs import to_spark
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.ingest.sources.base import IngestRequest
from evenhand.ingest.sources.dataframe import DataFrameSource
from evenhand.models.als import Als
from evenhand.models.popular import Popular
from evenhand.spark.tasks import Workers
from tests.support.datasets import count_fits

EVENTS, ITEMS = testing.shop()
ALS = {"type": "als", "factors": 3, "l2": 3}
POPULAR = {"model": {"type": "popular"}, "rerank": []}


def ingest(spark, events, settings=None):
    source = DataFrameSource(to_spark(spark, events), settings)
    return source, source.ingest(IngestRequest(Workers(spark), dt.datetime.now(dt.UTC)))


def test_a_recipe_is_fitted_on_a_pandas_table(spark, home, tmp_path):
    events = EVENTS.assign(time=pd.to_datetime(EVENTS["time"], unit="s"))
    steps = [{"type": "prices", "max_ndcg_loss": 0.05}]
    pins = [{"item": 99, "rank": 5, "from": "2023-01-01"}, {"item": 1, "until": "2023-01-01"}]
    recipe = api.Recipe(model=ALS, rerank=steps, k=5, rules={"block": [0], "pin": pins})
    items = pd.concat([ITEMS, ITEMS[:1].assign(item=99)])
    users = pd.DataFrame({"user": range(testing.USERS), "is_member": [True, False] * 60})
    result = api.fit(events, recipe, items=items.assign(title="<b>"), users=users)
    groups = result.evaluation.user_groups["is_member"]
    assert groups["true"].users + groups["false"].users == result.evaluation.users

    lists = result.lists
    assert lists.dtypes[["user", "item"]].equals(events.dtypes[["user", "item"]])
    assert lists.groupby("user")["rank"].agg(list).tolist() == [[1, 2, 3, 4, 5]] * testing.USERS
    assert lists.merge(events, on=["user", "item"]).empty
    assert 0 not in set(lists["item"])
    assert lists.groupby("rank")["item"].nunique().eq(1).tolist() == [False] * 4 + [True]
    assert 99 in set(lists["item"])
    ndcg = result.metrics["ndcg_at_5"]
    assert ndcg["base"] > ndcg["popular"]
    listed = lists["item"][lists["item"].isin(events["item"])].nunique()
    assert result.exposure["coverage"] == pytest.approx(listed / events["item"].nunique())
    assert f"{result.exposure['coverage']:.1%}" in result.summary
    assert "Catalogue coverage" in result._repr_html_()
    assert result.summary in repr(result)
    result.write_report(tmp_path / "report.html")
    assert "&lt;b&gt;" in (tmp_path / "report.html").read_text()
    assert not home.exists()

    assert not result.recipe.has_budget()
    (tmp_path / "shop.yaml").write_text(f"name: shop\nsource: {{path: log.csv}}\n{result.recipe}")
    assert load_pipeline(tmp_path / "shop.yaml").but() == result.recipe


def test_recipes_are_compared_on_a_spark_table_and_equal_models_are_fitted_once(spark, monkeypatch):
    fits = count_fits(monkeypatch, Als, Popular)
    blend = {"type": "hybrid", "models": [{"model": ALS}, {"model": {"type": "popular"}}]}
    recipes = {
        "plain <als>": {"model": ALS, "rerank": []},
        "fairer": {"model": ALS, "rerank": [{"type": "eqnet", "lambda": 1}]},
        "blend": {"model": blend, "rerank": [{"type": "by_model", "model": {"type": "popular"}}]},
    }
    events = spark.createDataFrame(EVENTS.drop(columns="time").assign(aisle=EVENTS["user"] % 3))
    result = api.compare(events, recipes, source={"columns": {"user_attributes": "aisle"}})
    assert list(result.evaluation.user_groups["aisle"]) == ["0", "1", "2"]
    assert fits == {"als": 1, "popular": 1}
    assert list(result.metrics.index) == ["popular", "trending", *recipes]
    plain, fairer = (result.metrics.loc[name] for name in list(recipes)[:2])
    assert fairer["arp_at_10"] < plain["arp_at_10"]
    assert fairer["ndcg_change_at_10"] == pytest.approx(
        fairer["ndcg_at_10"] / plain["ndcg_at_10"] - 1
    )
    assert "plain &lt;als&gt;" in result._repr_html_()


def test_times_and_settings_are_read_as_a_run_reads_them(spark):
    days = pd.to_datetime(EVENTS["time"], unit="s").dt.normalize()
    compact = EVENTS.assign(time=days.dt.strftime("%Y%m%d").astype(int))
    result = api.fit(compact, POPULAR, split={"at": "2024-02-01", "days": 14})

    before = compact[days < "2024-02-01"]
    held_out = compact[days >= "2024-02-01"].merge(before[["user", "item"]], "left", indicator=True)
    new = held_out[held_out["_merge"] == "left_only"]
    assert result.evaluation.users == new["user"].nunique()
    assert any("split.days" in warning for warning in result.warnings)


def test_gaps_in_values_and_odd_columns_lose_no_event(spark):
    events = EVENTS.assign(value=EVENTS["value"].where(EVENTS.index % 2 == 0))
    events["promoted"] = pd.arrays.SparseArray([0] * len(events))
    source, stats = ingest(spark, events)
    assert (source.events(spark).count(), stats.warnings) == (len(events), [])


def test_columns_event_types_and_stock_are_recognised(spark):
    names = {"user": "customer_id", "item": "sku", "time": "timestamp"}
    bought = EVENTS.drop(columns="value").rename(columns=names).assign(event_type="purchase")
    each_user = bought.drop_duplicates("customer_id")
    shown = each_user.assign(sku=1000, event_type="impression")
    viewed = each_user.assign(sku=1001, event_type="view")
    best_seller = bought["sku"].mode()[0]
    items = pd.DataFrame({"sku": [*ITEMS["item"], 1000, 1001]})
    items["In stock?"] = (items["sku"] != best_seller).map({True: "yes", False: "no"})
    events = pd.concat([bought, shown, viewed], ignore_index=True)

    result = api.fit(events, POPULAR, items=items)
    listed = set(result.lists["item"])
    assert not {1000, best_seller} & listed
    # A view does not make an item seen.
    assert 1001 in listed
    assert result.lists["user"].dtype == events["customer_id"].dtype
    assert "goal: purchase" in result.recognised

    unknown = events.replace({"event_type": {"view": "glance"}})
    with pytest.raises(InputError, match="glance"):
        api.fit(unknown, POPULAR)
    answered = api.fit(unknown, POPULAR, items=items, source={"events": {"interest": ["glance"]}})
    assert answered.lists.equals(result.lists)


def test_an_unknown_status_is_asked_about_wherever_it_is(spark):
    statuses = ["paid"] * 10_050 + ["quote"]
    orders = pd.DataFrame({"user": "u", "item": "a", "time": "2024-01-01", "status": statuses})
    with pytest.raises(InputError, match="quote"):
        ingest(spark, orders)


def test_a_recipe_prints_as_the_lines_of_a_pipeline_file():
    recipe = api.Recipe(model=ALS, k=5, rules={"block": ["007"]})
    assert str(recipe).splitlines() == [
        "model: {type: als, factors: 3, l2: 3}",
        "rerank:",
        "  - {type: eqnet, signal: popcount, lambda: 50}",
        "  - {type: fair, p: 0.3}",
        "k: 5",
        "rules: {block: ['007']}",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.fit(EVENTS, {"model": {"type": "als", "factor": 3}}), "did you mean factors"),
        (lambda: api.fit(EVENTS.drop(columns="item")), "Set source.columns.item"),
        (lambda: api.fit(EVENTS.assign(time="soon")), "Column time has times of the form"),
        (lambda: api.fit(EVENTS[["user", "item"]], split={"method": "time"}), "needs times"),
        (lambda: api.fit(EVENTS, source={"encoding": "utf-8"}), "no setting for a DataFrame"),
        (lambda: api.compare(EVENTS, {"a": {"k": 5}, "b": {"k": 6}}), "agree in k"),
    ],
)
def test_what_cannot_be_fitted_is_explained(spark, call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_session_that_would_garble_lists_is_refused(spark):
    session = spark.newSession()
    session.conf.set("spark.sql.execution.arrow.useLargeVarTypes", "true")
    with pytest.raises(InputError, match="useLargeVarTypes"):
        api.fit(session.range(3).selectExpr("id as user", "id as item"))
