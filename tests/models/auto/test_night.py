"""One `evenhand run` with `auto` on all that a shop knows, a budget, FA*IR and rules."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.models.als import Als
from evenhand.models.auto import model as auto
from tests.models.auto.support import AISLES, ITEMS, WINDOW, described, shop
from tests.support.datasets import count_fits

pytestmark = pytest.mark.platform

BLOCKED = "7"
SETTINGS = {
    "name": "shop",
    "source": {"path": "log.parquet"},
    "items": {"path": "items.csv", "columns": {"item": "item", "lat": "lat", "lon": "lon"}},
    "users": {"path": "users.csv"},
    "shelves": {"local": {"for": "Country", "rerank": []}},
    "split": {"days": WINDOW},
    "model": {
        "type": "auto",
        "money": 0.25,
        "extra_sources": [{"type": "popgeonn", "neighbours": 10}],
    },
    "rerank": [{"type": "prices", "max_ndcg_loss": 0.2}, {"type": "fair", "p": 0.3}],
    "rules": {"block": [BLOCKED], "repeats": True},
}


@pytest.fixture(scope="module")
def night(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    events, items, users = described(shop())
    events.to_parquet(folder / "log.parquet")
    users.to_csv(folder / "users.csv", index=False)
    item = np.arange(ITEMS)
    places = items.assign(lat=item % AISLES / 10, lon=item / 10_000)
    places.to_csv(folder / "items.csv", index=False)
    config = folder / "shop.yaml"
    config.write_text(yaml.safe_dump(SETTINGS))
    cli = CliRunner(env={"EVENHAND_HOME": str(folder / "home"), "MLFLOW_TRACKING_URI": None})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "MAX_WINDOWS", 1)
        fits = count_fits(patch, Als)
        done = cli.invoke(app, ["run", str(config), "--json"], catch_exceptions=False)
    export = ["export", str(config), "--to", str(folder / "lists.parquet")]
    cli.invoke(app, export, catch_exceptions=False)
    lists = pd.read_parquet(folder / "lists.parquet")
    cli.invoke(app, [*export, "--shelf", "local"], catch_exceptions=False)
    local = pd.read_parquet(folder / "lists.parquet")
    return SimpleNamespace(
        summary=json.loads(done.stdout), lists=lists, local=local, fits=fits, folder=folder
    )


def test_three_folds_and_their_windows_share_their_fits(night):
    assert night.fits["als"] == 3 + 1


def test_the_ranker_beats_every_candidate_model(night):
    diagnostics = night.summary["details"]["auto"]
    ndcg = dict(diagnostics["ndcg"])
    assert ndcg.keys() >= {"als", "trending", "ease", "graph", "sequence", "repeat", "popgeonn"}
    assert diagnostics["method"] == "ranker"
    assert ndcg.pop("ranker") > max(ndcg.values())
    assert sum(diagnostics["reliance"].values()) == pytest.approx(1)


def test_the_budget_the_guarantee_and_the_rules_hold_on_top_of_it(night):
    metrics = night.summary["metrics"]
    assert night.summary["details"]["budget"]["strength"] > 0
    assert metrics["final"]["coverage_at_10"] > metrics["base"]["coverage_at_10"]
    assert night.summary["counts"]["lists_missing_fair_table"] == 0
    assert set(night.lists.groupby("user").size()) == {10}
    assert BLOCKED not in set(night.lists["item"])


def test_the_report_and_mlflow_show_the_models_and_the_feature_importance(night):
    diagnostics, details = night.summary["details"]["auto"], night.summary["details"]
    page = Path(details["report"]).read_text().partition('id="auto"')[2].partition("</section>")[0]
    assert f"{diagnostics['ndcg']['popgeonn']:.4f}" in page
    assert f"{diagnostics['reliance']['trending']:.0%}" in page
    client = MlflowClient(f"sqlite:///{night.folder}/home/mlflow.db")
    run = client.get_run(details["mlflow_run"]).data
    assert run.metrics["auto/ndcg_at_10/ease"] == pytest.approx(diagnostics["ndcg"]["ease"])
    assert run.metrics["auto/reliance/als"] == pytest.approx(diagnostics["reliance"]["als"])
    brand = diagnostics["reliance"]["items.brand (eu uk)"]
    assert run.metrics["auto/reliance/items_brand_eu_uk"] == pytest.approx(brand)
    assert "The item&#39;s brand (eu uk)" in page
    assert 0 < run.metrics["revenue_low_at_10"] < run.metrics["revenue_at_10"]
    assert run.tags["auto"] == diagnostics["sentence"]


def test_a_user_with_only_a_country_gets_what_that_country_takes(night):
    lists = night.lists.astype({"user": int, "item": int}).query("user >= 1000")
    assert lists["user"].nunique() == AISLES
    assert (lists["user"] % AISLES == lists["item"] % AISLES).mean() > 0.7


def test_each_country_has_a_list_of_its_own_which_beats_that_of_everyone(night):
    aisles = "c" + (night.local["item"].astype(int) % AISLES).astype(str)
    assert night.local["for_country"].nunique() == AISLES
    assert (night.local["for_country"] == aisles).mean() > 0.9
    metrics = night.summary["shelves"]["local"]["metrics"]
    assert metrics["final"]["ndcg_at_10"] > 2 * metrics["trending"]["ndcg_at_10"]
