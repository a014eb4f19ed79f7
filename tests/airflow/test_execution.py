"""Executes the DAG with real Airflow and spark-submit, on a pipeline with code of its own."""

import datetime as dt
import json
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.dataset.synthetic import synthetic_log
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location
from tests.support.airflow import (
    CHECKOUT,
    airflow_environment,
    file_notifier,
    with_own_code,
    write_pipeline,
)

pytestmark = pytest.mark.platform

SETTINGS = {
    "k": 5,
    "timezone": "Asia/Tokyo",
    "model": {"type": "shop_code:AlsoBought"},
    "rerank": [{"type": "shop_code:TailBonus"}, {"type": "eqnet"}, {"type": "fair", "p": 0.3}],
    "shelves": {"together": {"for": "item", "model": {"type": "together"}}},
    "delivery": {"type": "site_code:FilePerVersion", "path": "."},
    "schedule": {"start_date": "2030-01-01", "retries": 1, "retry_delay_minutes": 0},
}
OWN_TARGET = """
from pathlib import Path
from evenhand.protocols import Target

class FilePerVersion(Target):
    path: Path

    def deliver(self, lists):
        (self.path / lists.version).write_text(" ".join(row["item"] for row in lists.rows()))
"""
# Both dates are 10 January in Tokyo, which ends at 15:00 UTC.
DATE, END = "2024-01-09T20:00Z", pd.Timestamp("2024-01-10T15:00Z")
RUNS = {
    "misspelt": {"dag": "evenhand_shop.trial", "date": DATE, "conf": {"strenght": 3}},
    "publish off": {"dag": "evenhand_shop", "date": "2024-01-05", "conf": {"publish": False}},
    "bad data": {"dag": "evenhand_unreadable"},
    "no connection": {"dag": "evenhand_unconnected", "date": DATE},
    "broken": {"dag": "evenhand_broken", "date": DATE},
    "good": {"dag": "evenhand_shop", "date": DATE, "spoil_file": True},
    "spoilt": {"dag": "evenhand_shop", "date": "2024-01-11"},
}


@pytest.fixture(scope="module")
def log():
    events = synthetic_log(users=80, items=64, events=1_500, days=14)
    edge = {"user": ["last", "next"], "item": "i0", "time": [END - pd.Timedelta("1s"), END]}
    return pd.concat([events, pd.DataFrame(edge)]).drop_duplicates()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, log):
    folder = tmp_path_factory.mktemp("execution")
    conf = folder / "conf"
    with_own_code(conf)
    (conf / "site_code.py").write_text(OWN_TARGET)
    write_pipeline(conf, file="production.yaml", **SETTINGS)
    write_pipeline(conf, "unreadable", **SETTINGS, source={"path": "missing.csv"})
    write_pipeline(conf, "unconnected", schedule={"spark_connection": "cluster"})
    write_pipeline(
        conf, "broken", k=0, schedule={"on_failure": file_notifier(folder / "told", "!")}
    )
    log.to_csv(conf / "log.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    environment = airflow_environment(folder / "airflow") | {
        "EVENHAND_CONF": str(folder / "conf"),
        "EVENHAND_HOME": "relative-home",
        "EVENHAND_MLFLOW_URL": "http://127.0.0.1:5000",
    }
    environment.pop("MLFLOW_TRACKING_URI", None)
    results = folder / "results.json"
    command = [sys.executable, "-m", "tests.airflow.execute", json.dumps(RUNS), results]
    subprocess.run(command, cwd=CHECKOUT, env=environment, check=True)
    return json.loads(results.read_text())


@pytest.fixture
def live(runs, folder):
    assert runs["good"]["state"] == "success", runs["good"]
    return VersionStore(Location.of(folder / "relative-home" / "shop")).live()


def test_the_dag_gives_the_lists_and_the_summary_of_evenhand_run(runs, live, folder, spark, home):
    assert len(runs["good"]["tasks"]) == 8
    assert all(task == ["success", 1] for task in runs["good"]["tasks"].values())
    config = write_pipeline(folder / "conf", file="production.yaml", **SETTINGS)
    arguments = ["run", str(config), "--date", "2024-01-10"]
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert printed.exit_code == 0
    figures = [line.split() for line in printed.stdout.splitlines() if "%" in line]
    logged = [line.split() for line in runs["good"]["summary"].splitlines()]
    assert len(figures) >= 6
    assert all(line in logged for line in figures)

    for shelf, key in {"": "user", "together": "for_item"}.items():
        by_dag, by_command = (
            version.files.shelf(shelf)
            .lists.read_table()
            .to_pandas()
            .sort_values([key, "rank"], ignore_index=True)
            for version in (live, VersionStore(Location.of(home / "shop")).live())
        )
        pd.testing.assert_frame_equal(by_dag, by_command, rtol=1e-4)
        assert by_dag["rank"].max() == 5


def test_a_runs_page_shows_its_day_its_figures_and_its_verdict(runs, live):
    headlines = runs["good"]["headlines"]
    assert headlines["plan"] == "2024-01-10, with the file's settings"
    assert f"{live.manifest.metrics['final']['ndcg_at_5']:.4f}" in headlines["rerank"]
    verdict, _, exposure = headlines["publish"].partition(". ")
    assert verdict.startswith(f"2024-01-10 went live at {live.manifest.written:%Y-%m-%d %H:%M}")
    assert verdict in runs["good"]["summary"]
    assert f"{live.manifest.exposure['coverage']:.1%}" in exposure


def test_a_users_own_target_gets_the_lists(live, folder):
    items = live.files.lists.read_table()["item"].to_pylist()
    assert (folder / "conf" / live.name).read_text().split() == items


def test_a_home_that_a_dag_creates_is_private(runs, folder):
    assert (folder / "relative-home").stat().st_mode & 0o077 == 0


def test_even_a_broken_files_notifier_hears_of_the_failure(runs, folder):
    assert (folder / "told").read_text() == f"! broken: {runs['broken']['errors'][0]}\n"


def test_a_run_reads_its_day_to_the_last_second_in_the_pipelines_zone(live, log):
    assert live.date == dt.date(2024, 1, 10)
    assert live.manifest.counts["events"] == (log["time"] < END).sum()
    users = set(live.files.lists.read_table()["user"].to_pylist())
    assert {"last", "next"} & users == {"last"}


def test_only_publishing_updates_the_asset(runs, live):
    event = {"date": "2024-01-10", "lists": str(live.files.lists), "live": True}
    assert {name: run["asset_events"] for name, run in runs.items() if run["asset_events"]} == {
        "good": [event]
    }


def test_tasks_link_to_mlflow_the_checks_and_the_report(runs, live):
    run = f"experiments/{live.manifest.mlflow_experiment}/runs/{live.manifest.mlflow_run}"
    assert runs["good"]["links"] == {
        "MLflow run": f"http://127.0.0.1:5000/#/{run}",
        "Data quality": f"http://127.0.0.1:5000/#/{run}/artifacts/data_quality/index.html",
        "Report": f"http://127.0.0.1:5000/#/{run}/artifacts/report.html",
    }


def test_a_run_without_a_date_is_for_the_day_before_it_was_triggered(runs):
    assert runs["bad data"]["plan"]["date"] == "2024-01-10"


@pytest.mark.parametrize(
    ("name", "task", "cause"),
    [
        ("misspelt", "plan", "did you mean strength?"),
        ("publish off", "plan", "carries publish=false"),
        ("spoilt", "plan", "production.yaml"),
        ("broken", "plan", "broken.yaml: k: "),
        ("no connection", "ingest", "Airflow has no connection cluster"),
        ("bad data", "ingest", "missing.csv"),
    ],
)
def test_bad_input_fails_at_the_first_try_with_its_cause(runs, name, task, cause):
    assert runs[name]["state"] == "failed"
    assert runs[name]["tasks"][task] == ["failed", 1]
    (error,) = runs[name]["errors"]
    assert cause in error
    assert cause in runs[name]["headlines"][task]
