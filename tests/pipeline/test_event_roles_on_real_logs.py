"""Whole nights on real logs of several event types, with the file that `init` writes."""

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.event_roles import INTEREST_WEIGHT
from tests.pipeline.test_event_roles import Night, pairs

pytestmark = [pytest.mark.platform, pytest.mark.usefixtures("spark")]


def first_night(path, folder):
    """The night, its settings, and the log."""
    config = folder / "log.yaml"
    CliRunner().invoke(app, ["init", str(path), "--to", str(config)], catch_exceptions=False)
    log = pd.read_parquet(path).astype({"user": str, "item": str})
    return Night(config), yaml.safe_load(config.read_text()), log


def assert_only_goals_are_hits(night, settings, log, goals):
    """Works out the truth, and the nDCG of the most popular items, in plain pandas."""
    is_goal = log["type"].isin(goals)
    if days := settings["split"].get("days"):
        cut = log["time"].max().normalize() + pd.Timedelta(days=1 - days)
    else:
        times = log[is_goal].drop_duplicates()["time"].sort_values()
        cut = times.iloc[len(times) * 4 // 5]
    held_out = log["time"] >= cut
    training = log[~held_out]
    repeats = settings.get("rules", {}).get("repeats", False)
    seen = set() if repeats else pairs(log[is_goal & ~held_out])
    truth = pd.DataFrame(pairs(log[is_goal & held_out]) - seen, columns=["user", "item"])
    counts = night.summary["counts"]
    assert (counts["truth_pairs"], counts["test_users"]) == (len(truth), truth["user"].nunique())

    weights = training.assign(weight=np.where(training["type"].isin(goals), 1, INTEREST_WEIGHT))
    popularity = weights.groupby(["item", "user"])["weight"].max().groupby("item").sum()
    if idle_days := settings["rules"].get("max_idle_days"):
        last_goal = log[is_goal & ~held_out].groupby("item")["time"].max()
        since = last_goal.combine_first(training.groupby("item")["time"].min())
        popularity = popularity[since >= cut - pd.Timedelta(days=idle_days)]
    ranking = sorted(popularity.index, key=lambda item: (-popularity[item], int(item)))[:1_000]
    discounts, gains = 1 / np.log2(np.arange(10) + 2), []
    for user, wanted in truth.groupby("user")["item"]:
        top = [item for item in ranking if (user, item) not in seen][:10]
        gains.append(discounts @ np.isin(top, wanted) / discounts[: len(wanted)].sum())
    assert night.summary["metrics"]["popular"]["ndcg_at_10"] == pytest.approx(np.mean(gains))


def test_on_tmall_buy_again_and_the_metrics_know_only_purchases(real_data, tmp_path):
    night, settings, log = first_night(real_data / "tmall" / "events.parquet", tmp_path)
    purchases, again = log[log["type"] == "purchase"], night.lists("again")
    assert pairs(again) <= pairs(purchases)
    is_recent = purchases["time"] > log["time"].max() - pd.Timedelta(days=30)
    assert set(again["user"]) >= set(purchases["user"][is_recent])
    assert_only_goals_are_hits(night, settings, log, ["purchase"])


def test_on_ebnerd_impressions_attract_nothing(real_data, tmp_path):
    night, settings, log = first_night(real_data / "ebnerd" / "events.parquet", tmp_path)
    taken, lists = log[log["type"] != "impression"], night.lists()
    assert night.summary["counts"]["shown"] == len(log) - len(taken)
    for name in settings.get("shelves", {}):
        assert set(night.lists(name)["item"]) <= set(taken["item"])
    assert set(lists["item"]) <= set(taken["item"])
    # Nor does an impression hide its item.
    assert pairs(lists) & (pairs(log) - pairs(taken))
    assert_only_goals_are_hits(night, settings, taken, ["click", "read"])
