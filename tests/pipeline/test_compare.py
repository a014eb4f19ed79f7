"""A budgeted run and a comparison, from a synthetic log to lists, MLflow and the report."""

import datetime as dt
import json
import re
from html import unescape

import numpy as np
import pytest

from evenhand.cli.common import output, stderr
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.auto import model as auto
from evenhand.models.popular import Popular
from evenhand.models.random import Random
from evenhand.pipeline import night
from evenhand.pipeline.comparison.running import compare, for_comparison
from evenhand.pipeline.printing import comparison_json, print_comparison
from evenhand.pipeline.run import Run
from evenhand.publish.mlflow.client import open_tracker
from evenhand.publish.mlflow.runs import child_runs
from evenhand.publish.versions import VersionStore
from tests.models.auto.support import described, shop
from tests.support.datasets import count_fits
from tests.support.pages import Page

ALS = {"type": "als", "factors": 8, "iterations": 5}
FAIR = {"type": "fair", "p": 0.3}
SECOND = {"type": "by_model", "model": {"type": "popular"}, "lambda": 0.8}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "events.parquet"
    synthetic_log(users=900, items=400, events=20_000).to_parquet(log)
    return {"name": "shop", "source": {"path": str(log)}, "model": ALS, "depth": 50}


def test_a_budget_is_spent_before_the_test_fold_is_looked_at(spark, config):
    steps = [{"type": "prices", "max_ndcg_loss": 0.04}, FAIR]
    run = Run(Pipeline.model_validate(config | {"rerank": steps}), "run")
    for stage in (night.ingest, night.prepare, night.train, night.popularity):
        night.run_stage(spark, run, stage)
    run.test_fold.folder.delete()
    night.run_stage(spark, run, night.rerank)
    summary = run.summary()
    budget = summary.details["budget"]
    assert budget["outcome"] == "chosen"
    assert summary.details["labels"] == ["popular", "base", "1_prices", "2_fair"]
    assert summary.details["chain"][0] == {"type": "prices", "eta": budget["strength"]}
    weaker = [x for x in budget["curve"][1:] if x["strength"] <= budget["strength"]]
    stronger = budget["curve"][len(weaker) + 1]
    # For `prices`, the budget is read through the curve's noise, so it may fall on either side.
    *_, standard_error = weaker[-1]["ndcg_change"]
    assert -weaker[-1]["smoothed_change"] - standard_error < 0.04
    assert -stronger["smoothed_change"] + standard_error > 0.04
    assert summary.counts["lists_missing_fair_table"] == 0
    lists, tail = (
        run.final_fold.lists.read_table().to_pydict(),
        run.final_fold.read_catalogue().tail,
    )
    assert len(lists["user"]) == summary.counts["users"]
    assert all(tail[items[:7]].any() for items in lists["items"])
    assert len(set().union(*lists["items"])) > len(set().union(*lists["base"]))


def test_a_comparison_trains_each_model_once_a_fold_and_records_every_point(
    spark, config, monkeypatch, capsys, tmp_path
):
    trained = count_fits(monkeypatch, Als, Random, Popular)
    grid = {
        "models": [{"type": "random"}, ALS],
        "rerank": [
            {"type": "eqnet", "lambda": [1, 100]},
            [{"type": "prices", "eta": [0.01, 0.5]}, FAIR],
            [{"type": "fair", "p": 0.9}, {"type": "eqnet", "signal": "popcount", "lambda": 100}],
            SECOND,
            {"type": "fair", "p": {"hits": 0.2}},
        ],
        "max_ndcg_loss": 0.05,
    }
    # The block puts the whole catalogue out of reach.
    settings = {"compare": grid, "guarantees": {"coverage": 0.8}, "rules": {"block": ["i399"]}}
    run = Run(for_comparison(Pipeline.model_validate(config | settings)), "grid")
    found = compare(spark, run)

    assert trained == {"als": 2, "random": 2, "popular": 2}
    assert found.best.model.type == "als"
    assert [pick.point.strength for pick in found.picks[:2]] == [100, 0.01]
    assert not run.work.exists()
    assert not list(VersionStore(run.root).published())
    page = found.report.read_bytes().decode()
    assert "Exposure balancing + FA*IR (p 0.3)" in page
    assert page.count("<h3>A user ") == 3
    assert "This comparison published nothing." in Page(page).text
    assert "Re-ranking alone, on validation" in Page(page).part("picks")
    assert page.count("<b>picked</b>") > len(found.picked) > 0
    offered = [unescape(lines) for lines in re.findall("<pre>(.*?)</pre>", page, re.DOTALL)]
    shown = {point.label: point for point in (found.recommended, found.current, *found.picked)}
    for lines, point in zip(offered, shown.values(), strict=True):
        (tmp_path / "shop.yaml").write_text(f"name: shop\nsource: {{path: log.csv}}\n{lines}")
        pasted = load_pipeline(tmp_path / "shop.yaml")
        assert (pasted.model, pasted.rerank) == (found.best.model, point.steps)
        assert found.why(point) in Page(page).text

    with open_tracker(run.pipeline) as tracker:
        logged = {x.data.tags["label"]: x.data for x in child_runs(tracker, found.mlflow_run)}
    # The two baselines, the grid, the file's own chain, and that with three coverages guaranteed.
    assert len(logged) == 2 + 2 * (1 + 7) + 1 + 3
    als = "als(factors=8, iterations=5)"
    base, strong = logged[als], logged[f"{als} + prices(eta=0.5) + fair(p=0.3)"]
    wanted = {"model.factors": "8", "method": "prices + fair(p=0.3)", "strength": "0.5"}
    assert strong.params.items() >= wanted.items()
    assert strong.tags["mlflow.runName"] == "als, prices 0.5 + fair 0.3"
    assert strong.metrics["coverage_at_10"] > base.metrics["coverage_at_10"]
    assert strong.metrics["ndcg_change_at_10"] == pytest.approx(
        strong.metrics["ndcg_at_10"] / base.metrics["ndcg_at_10"] - 1
    )
    assert strong.metrics["lists_missing_fair_table"] == 0
    undone = logged[f"{als} + fair(p=0.9) + eqnet(signal=popcount, lambda=100)"]
    assert undone.metrics["lists_missing_fair_table"] > 0
    marked = {name: data.tags["picked"] for name, data in logged.items() if "picked" in data.tags}
    assert marked == {found.name(point): found.why(point) for point in found.picked}
    assert "highest nDCG of the 2 models" in marked[als]

    def tail_share_by_disparity(data):
        return data.metrics["aplt_at_10"] - data.metrics["demographic_disparity_at_10"]

    by_band = logged[f"{als} + fair(p={{'hits': 0.2}})"]
    assert tail_share_by_disparity(strong) == pytest.approx(0.8, abs=0.01)
    assert tail_share_by_disparity(by_band) != pytest.approx(0.8, abs=0.01)

    print_comparison(found, output, stderr)
    printed = capsys.readouterr().out
    assert f"The best of 2 models by validation nDCG is {als}" in printed
    assert offered[0] in printed

    costs = comparison_json(found)["guarantees"]
    asked = [(cost["guarantees"]["coverage"], cost["unmet"]) for cost in costs]
    assert asked == [(0.4, []), (0.8, []), (1, ["coverage"])]
    assert costs[0]["score_loss"] < costs[1]["score_loss"] < costs[2]["score_loss"]
    own, guaranteed = found.metrics(found.current), logged["guarantees × 1"].metrics
    assert guaranteed["coverage_at_10"] > own["coverage_at_10"]
    change = guaranteed["ndcg_at_10"] / own["ndcg_at_10"] - 1
    assert guaranteed["ndcg_change_at_10"] == pytest.approx(change)
    assert "100% of the catalogue is listed No" in Page(page).part("guarantee-costs")
    assert all("measured without its guarantees" in text for text in (Page(page).text, printed))


def test_a_comparison_needs_a_split(config):
    with pytest.raises(InputError, match="held-out"):
        for_comparison(Pipeline.model_validate(config | {"split": {"method": "none"}}))


def test_a_backtest_pools_tests_that_single_comparisons_would_give(spark, config, capsys):
    grid = {"models": [{"type": "popular"}], "rerank": [{"type": "prices", "eta": [0.01, 0.5]}]}
    settings = config | {"model": {"type": "graph"}, "rerank": [], "split": {"days": 7}}
    pipeline = Pipeline.model_validate(settings | {"compare": grid})
    found = compare(spark, Run(for_comparison(pipeline, 2), "backtest"))
    older, newer = found.backtest.cutoffs
    assert newer - older == dt.timedelta(7)

    single = compare(spark, Run(for_comparison(pipeline), "single", newer - dt.timedelta(1)))
    own, *others = found.backtest.rows
    assert own.by_cutoff[0] == pytest.approx(single.test.metrics[own.label]["ndcg"])
    weights = single.test.users, found.test.users - single.test.users
    assert own.pooled.estimate == pytest.approx(np.average(own.by_cutoff, weights=weights))
    assert found.test.metrics[own.label]["ndcg"] == pytest.approx(own.pooled.estimate)
    (popular,) = (row for row in others if row.name == "popular")
    assert popular.change.high < 0

    print_comparison(found, output, stderr)
    assert "nDCG at 2 cut-offs" in capsys.readouterr().out
    assert f"{older}{newer}" in Page(found.report.read_bytes().decode()).part("backtest")
    assert json.loads(json.dumps(comparison_json(found)))["cutoffs"] == [str(older), str(newer)]
    with pytest.raises(InputError, match="split by time"):
        for_comparison(Pipeline.model_validate(config | {"split": {"events": 1}}), 2)


def test_with_prices_a_comparison_shows_what_money_buys_from_one_fit(spark, tmp_path, monkeypatch):
    described(shop())[0].to_parquet(log := tmp_path / "log.parquet")
    monkeypatch.setattr(auto, "MAX_WINDOWS", 1)
    trained = count_fits(monkeypatch, Als)
    settings = {"name": "shop", "source": {"path": str(log)}, "split": {"days": 7}, "rerank": []}
    settings |= {"model": {"type": "auto", "money": 0.5}, "compare": {"rerank": []}}
    found = compare(spark, Run(for_comparison(Pipeline.model_validate(settings)), "money"))

    assert trained == {"als": 3}
    plain, _, own, _, by_revenue = found.money_curve
    assert own.is_from_file
    assert own.ndcg == pytest.approx(found.test.metrics[found.current.label]["ndcg"])
    assert by_revenue.ndcg_change.high < 0 < by_revenue.revenue_change.low
    part = Page(found.report.read_bytes().decode()).part("money")
    assert f"{plain.revenue.estimate:.2f}" in part
