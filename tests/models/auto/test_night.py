"""One `evenhand run` with `auto`, an extra place model, a budget, FA*IR and rules."""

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
from tests.models.auto.support import AISLES, ITEMS, WINDOW, shop
from tests.support.datasets import count_fits

pytestmark = pytest.mark.platform

BLOCKED = "7"
SETTINGS = {
    "name": "shop",
    "source": {"path": "log.parquet", "columns": {"user": "user", "item": "item", "time": "time"}},
    "items": {"path": "items.csv", "columns": {"item": "item", "lat": "lat", "lon": "lon"}},
    "split": {"days": WINDOW},
    "model": {"type": "auto", "extra_sources": [{"type": "popgeonn", "neighbours": 10}]},
    "rerank": [{"type": "prices", "max_ndcg_loss": 0.2}, {"type": "fair", "p": 0.3}],
    "rules": {"block": [BLOCKED], "repeats": True},
}


@pytest.fixture(scope="module")
def night(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    shop().to_parquet(folder / "log.parquet")
    item = np.arange(ITEMS)
    places = pd.DataFrame({"item": item, "lat": item % AISLES / 10, "lon": item / 10_000})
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
    return SimpleNamespace(summary=json.loads(done.stdout), lists=lists, fits=fits, folder=folder)


def test_three_folds_and_their_windows_share_their_fits(night):
    assert night.fits["als"] == 3 + 1


def test_the_ranker_beats_every_candidate_model(night):
    diagnostics = night.summary["details"]["auto"]
    ndcg = dict(diagnostics["ndcg"])
    assert ndcg.keys() >= {"als", "trending", "ease", "sequence", "repeat", "popgeonn"}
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
    assert run.tags["auto"] == diagnostics["sentence"]
