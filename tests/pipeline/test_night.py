"""The order of a night, and `evenhand run` on a small synthetic log with every rule on."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import GateError
from evenhand.metrics.list_stats import flat_group_figures
from evenhand.pipeline.stage_names import STAGES

DATE, END = "2024-01-20", pd.Timestamp("2024-01-21T00:00Z")
BLOCKED, SOLD_OUT, LAUNCHED = "i0", "i1", "i160"
SETTINGS = {
    "name": "shop",
    "source": {
        "path": "log.parquet",
        "columns": {
            "user": "user",
            "item": "item",
            "time": "time",
            "type": "type",
            "user_attributes": "shop",
        },
        "events": {"goal": ["view", "buy"]},
        "type_weights": {"view": 1, "buy": 5},
    },
    "items": {"path": "items.csv", "columns": {"item": "item", "available": "in_stock"}},
    "users": {"path": "users.csv"},
    "prepare": {"min_user_events": 3, "window_days": 15},
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 5, "input": "counts"},
    "popularity": {"popcount": {"weight": "type", "recency": "linear"}},
    "rerank": [{"type": "eqnet", "lambda": 10}, {"type": "fair", "p": 0.5}],
    "rules": {
        "block": [BLOCKED],
        "max_per": {"aisle": 3},
        "pin": [{"item": LAUNCHED, "rank": 2, "from": DATE}, {"item": "i9", "until": "2024-01-19"}],
    },
    "guarantees": {"exposure": [{"each": "item", "at_least": 0.002}]},
}


@pytest.fixture(scope="module")
def log():
    events = synthetic_log(users=300, items=160, events=7_000, days=28)
    rare = {"user": ["007", "7", "7"], "item": ["i2", "i3", "i4"], "time": END - pd.Timedelta("1s")}
    events = pd.concat([events, pd.DataFrame(rare)], ignore_index=True)
    events.loc[events["time"] >= END, "item"] += "-new"
    events["shop"] = np.where(events["time"].dt.hour < 12, "North", "South")
    return events.assign(type=np.where(events.index % 7, "view", "buy"))


def run(folder, log, partitions, settings=SETTINGS):
    log.to_parquet(folder / "log.parquet")
    items = pd.DataFrame({"item": [f"i{number}" for number in range(161)]})
    items["Aisle"] = items.index % 8
    items.assign(in_stock=items["item"] != SOLD_OUT).to_csv(folder / "items.csv", index=False)
    users = pd.DataFrame({"id": [f"u{number}" for number in range(240)]})
    users.assign(Age=18 + users.index % 60).to_csv(folder / "users.csv", index=False)
    config = folder / "shop.yaml"
    config.write_text(yaml.safe_dump(settings | {"spark": {"partitions": partitions}}))
    cli = CliRunner(env={"EVENHAND_HOME": str(folder / "a [home]"), "MLFLOW_TRACKING_URI": None})
    done = cli.invoke(app, ["run", str(config), "--date", DATE, "--json"])
    if isinstance(done.exception, GateError):
        return json.loads(done.stdout), None
    if done.exception:
        raise done.exception
    export = ["export", str(config), "--to", str(folder / "lists.parquet")]
    cli.invoke(app, export, catch_exceptions=False)
    lists = pd.read_parquet(folder / "lists.parquet")
    return json.loads(done.stdout), lists.sort_values(["user", "rank"], ignore_index=True)


@pytest.fixture(scope="module")
def night(spark, log, tmp_path_factory):
    return run(tmp_path_factory.mktemp("night"), log[log["time"] < END], partitions=1)


def test_partitions_row_order_and_later_events_change_nothing(night, log, tmp_path):
    summary, lists = run(tmp_path, log.sample(frac=1, random_state=0), partitions=7)
    pd.testing.assert_frame_equal(lists, night[1], rtol=1e-4)
    assert summary["metrics"]["final"] == pytest.approx(night[0]["metrics"]["final"])
    groups, others = (flat_group_figures(x["user_groups"]) for x in (summary, night[0]))
    assert groups == pytest.approx(others)


def test_groups_of_users_are_in_the_json_the_report_and_mlflow(night):
    groups, details = night[0]["user_groups"], night[0]["details"]
    assert list(groups) == ["activity", "taste", "users file", "Age", "shop"]
    assert (list(groups["Age"]), list(groups["shop"])) == (
        ["under 50", "50 or more"],
        ["North", "South"],
    )
    sizes = {by: sum(group["users"] for group in groups[by].values()) for by in groups}
    assert sizes["shop"] == sizes["users file"] == night[0]["counts"]["test_users"]
    assert sizes["Age"] == groups["users file"]["listed"]["users"]
    north, final = groups["shop"]["North"], night[0]["metrics"]["final"]
    summed = sum(group["users"] * group["ndcg"] for group in groups["shop"].values())
    assert summed / sizes["shop"] == pytest.approx(final["ndcg_at_10"])
    assert (
        f"{north['ndcg_low']:.4f} to {north['ndcg_high']:.4f}"
        in Path(details["report"]).read_text()
    )
    home = Path(details["artifacts"]).parents[4]
    logged = MlflowClient(f"sqlite:///{home}/mlflow.db").get_run(details["mlflow_run"]).data.metrics
    assert logged["groups/shop/north/ndcg"] == north["ndcg"] >= logged["worst_group_ndcg_at_10"]


def test_the_json_has_what_scripts_rely_on(night, log):
    summary, known = night[0], log[log["time"] < END]
    assert (summary["date"], summary["published"]) == (DATE, True)
    counts = {"events": len(known), "rejected": 0, "duplicates": 0}
    counts |= {"users": known["user"].nunique(), "items": known["item"].nunique()}
    counts["catalogue_items"] = summary["exposure"]["catalogue_items"]
    assert counts.items() <= summary["counts"].items()
    assert "score" in summary["seconds"]


def test_a_night_runs_the_stages_that_airflow_shares_out(night):
    assert tuple(name for name in night[0]["seconds"] if name != "score") == STAGES


def test_the_stages_import_great_expectations_and_mlflow_only_when_they_run():
    script = "import sys; sys.modules.update(great_expectations=None, mlflow=None); "
    subprocess.run([sys.executable, "-c", f"{script}import evenhand.pipeline.night"], check=True)


def test_the_model_beats_popularity_and_the_chain_helps_the_tail(night):
    popular, base, final = (night[0]["metrics"][label] for label in ("popular", "base", "2_fair"))
    assert base["ndcg_at_10"] > 1.2 * popular["ndcg_at_10"]
    assert final["aplt_at_10"] > base["aplt_at_10"]
    assert final["arp_at_10"] < base["arp_at_10"]


def test_lists_are_full_and_obey_the_rules(night, log):
    lists, known = night[1], log[log["time"] < END]
    assert lists.groupby("user").size().to_dict() == dict.fromkeys(known["user"], 10)
    assert not lists["item"].isin([BLOCKED, SOLD_OUT]).any()
    assert lists.merge(known, on=["user", "item"]).empty
    assert lists.groupby(["user", lists["item"].str[1:].astype(int) % 8]).size().max() == 3
    pinned = lists[(lists["rank"] == 2) | (lists["source"] == "pin")]
    assert pinned[["item", "source"]].drop_duplicates().to_numpy().tolist() == [[LAUNCHED, "pin"]]


def test_the_floor_holds_on_the_published_lists_and_the_suppliers_table_says_so(night):
    summary, lists = night
    table = pd.read_csv(Path(summary["details"]["artifacts"], "guarantees.csv"), index_col="value")
    places = lists["item"].value_counts().drop(LAUNCHED)
    assert table["places_after"].to_dict() == places.to_dict()
    assert table["places_before"].min() < 0.002 * len(lists) <= places.min()
    assert len(places) == summary["exposure"]["catalogue_items"] - len([BLOCKED, SOLD_OUT])


def test_the_gate_refuses_only_the_guarantee_that_cannot_be_met(spark, log, tmp_path):
    possible = {"coverage": 0.95, "exposure": [{"each": "aisle", "at_least": 0.6, "of": "sales"}]}
    shelves = {"similar": {"for": "item", "rerank": [], "k": 3, "guarantees": possible}}
    settings = {"guarantees": {"coverage": 1}, "shelves": shelves, "split": {"method": "none"}}
    summary, lists = run(tmp_path, log, 1, SETTINGS | settings)
    (reason,) = summary["details"]["gate"]["reasons"]
    assert reason.startswith("guarantees.coverage cannot be met")
    assert (summary["published"], lists) == (False, None)
    assert summary["shelves"]["similar"]["exposure"]["coverage"] >= 0.95


def test_the_cost_of_the_rules_is_a_step_of_its_own(night):
    metrics, counts = night[0]["metrics"], night[0]["counts"]
    assert metrics["final"] == metrics["4_guarantees"]
    assert metrics["3_rules"]["ndcg_at_10"] < metrics["2_fair"]["ndcg_at_10"]
    # The pinned item has no events, so it is long tail itself. Only the cap can override FA*IR.
    assert counts["lists_where_rules_overrode_fair"] < 0.01 * night[1]["user"].nunique()


def test_users_whom_the_model_cannot_serve_get_a_labelled_fallback(night):
    sources = (
        night[1].query("source not in ('pin', 'guarantee')").groupby("user")["source"].agg(set)
    )
    assert sources["007"] == sources["7"] == {"popular"}
    assert (sources == {"model"}).mean() > 0.8
