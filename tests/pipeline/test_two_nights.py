"""Two nights of a shop whose fashions pass, with a model and the fallback that know of time."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from typer.testing import CliRunner

from evenhand.cli.app import app

FIRST, SECOND, K = "2024-02-08", "2024-02-09", 5
SETTINGS = {
    "name": "fashions",
    "source": {"path": "log.parquet"},
    "timezone": "Asia/Tokyo",
    "model": {"type": "sequence", "half_life_items": 0.5},
    "rerank": [],
    "k": K,
    "rules": {"fallback": "trending", "block": ["i39"]},
}


def fashions():
    """On day d users choose among items d to d + 5. Fewer come each day, and the last are new."""
    random = np.random.default_rng(0)
    days = np.repeat(np.arange(40), np.arange(100, 60, -1))
    users = random.integers(150 + 30 * (days == 39))
    log = pd.DataFrame({"user": users, "item": days + random.integers(6, size=len(days))})
    log = log.astype(str).radd(["u", "i"])
    seconds = pd.to_timedelta(days * 86_400 + random.integers(86_400, size=len(days)), unit="s")
    return log.assign(time=pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + seconds)


LOG = fashions()
IS_LATER = LOG["time"] >= pd.Timestamp(SECOND, tz="Asia/Tokyo")


@pytest.fixture(scope="module")
def nights(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fashions")
    LOG.to_parquet(folder / "log.parquet")
    config = folder / "shop.yaml"
    cli = CliRunner(env={"EVENHAND_HOME": str(folder / "home"), "MLFLOW_TRACKING_URI": None})
    runs = []
    for date, split in ((FIRST, {"method": "none"}), (SECOND, {"days": 4})):
        config.write_text(yaml.safe_dump(SETTINGS | {"split": split}))
        command = ["run", str(config), "--date", date, "--json"]
        runs.append(cli.invoke(app, command, catch_exceptions=False))
    return [json.loads(run.stdout) for run in runs], folder / "home"


def published(night):
    folder = Path(night["details"]["lists"])
    return pd.read_parquet(folder), pd.read_parquet(folder.with_name("visitors.parquet"))


def test_trending_is_a_baseline_and_beats_popular_on_the_last_days(nights):
    night = nights[0][1]
    assert night["counts"]["training_events"] == (LOG["time"] < "2024-02-06T00:00+09:00").sum()
    ndcg = {label: found[f"ndcg_at_{K}"] for label, found in night["metrics"].items()}
    assert ndcg["trending"] > ndcg["popular"] + 0.1
    assert ndcg["base"] > ndcg["popular"]
    page = Path(night["details"]["report"]).read_text()
    assert all(text in page for text in ("the last 4 days", "Against the trending items"))


def test_visitors_get_what_is_trending_within_the_rules(nights):
    visitors = published(nights[0][0])[1]
    assert set(visitors["source"]) == {"trending"}
    assert set(visitors["item"]) <= {f"i{number}" for number in range(34, 44)} - {"i39"}
    assert visitors["score"].is_monotonic_decreasing


def test_the_second_night_says_how_much_its_lists_changed(nights):
    (first, second), home = nights
    before, after = (
        published(night)[0].sort_values("rank").groupby("user")["item"].agg(list)
        for night in (first, second)
    )
    users = {"all": before.index, "idle": before.index.difference(LOG["user"][IS_LATER])}
    changes, page = second["details"]["changes"], Path(second["details"]["report"]).read_text()
    logged = MlflowClient(f"sqlite:///{home}/mlflow.db").get_run(second["details"]["mlflow_run"])

    assert "changes" not in first["details"]
    assert changes["date"] == FIRST
    for group, members in users.items():
        first_picks = np.mean([before[user][0] != after[user][0] for user in members])
        picks = np.mean([item not in before[user] for user in members for item in after[user]])
        expected = {"first_pick_changed": first_picks, "picks_replaced": picks}
        assert changes[group] == pytest.approx(expected | {"users": len(members)})
        assert first_picks > 0
        assert f"{first_picks:.1%}" in page
        assert logged.data.metrics[f"changes/{group}/picks_replaced"] == pytest.approx(picks)


def test_the_first_nights_lists_are_scored_on_the_second_day(nights):
    (first, second), home = nights
    lists, visitors = published(first)
    offered = lists.sort_values("rank").groupby("user")["item"].agg(list)
    seen, gains = LOG[~IS_LATER].groupby("user")["item"].agg(set), []
    for user, items in LOG[IS_LATER].groupby("user")["item"]:
        if truth := set(items) - seen.get(user, set()):
            own = offered.get(user, list(visitors["item"]))
            gain = sum(1 / math.log2(at + 2) for at, item in enumerate(own) if item in truth)
            gains.append(gain / sum(1 / math.log2(at + 2) for at in range(min(len(truth), K))))
    assert set(LOG["user"][IS_LATER]) - set(offered.index)

    assert "live_score" not in first["details"]
    score = second["details"]["live_score"]
    assert (score["date"], score["users"]) == (FIRST, len(gains))
    assert 0 < score["metrics"][f"ndcg_at_{K}"] == pytest.approx(np.mean(gains))
    assert f"{np.mean(gains):.4f}" in Path(second["details"]["report"]).read_text()
    logged = MlflowClient(f"sqlite:///{home}/mlflow.db").get_run(second["details"]["mlflow_run"])
    assert logged.data.metrics[f"live/ndcg_at_{K}"] == pytest.approx(np.mean(gains))
