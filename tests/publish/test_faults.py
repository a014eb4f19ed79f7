"""Whole runs that are killed, overlap, read rubbish or lose a service."""

import signal
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import EvenhandError, GateError, InputError
from evenhand.pipeline import attempts
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import STAGES, TASKS
from evenhand.publish.mlflow.backend import home_store_uri
from tests.support.mlflow_server import mlflow_server
from tests.support.mlflow_views import all_runs, champion, model_states, run_states, top_runs
from tests.support.ports import free_port
from tests.support.processes import CONTEXT, publish_with_others, run_until, together
from tests.support.publishing import day, gated_run, publish_run, shop, store, write_config

pytestmark = pytest.mark.platform

DELIVERED = shop(delivery={"table": "lists"})
USERS = 400


@pytest.fixture
def config(tmp_path, database):
    """A log that ends on 10 March, and a pipeline that delivers to PostgreSQL."""
    log = synthetic_log(users=USERS, items=160, events=6000, days=10)
    log["time"] += pd.Timestamp(day(1), tz="UTC") - log["time"].min().normalize()
    (tmp_path / "logs").mkdir()
    log.to_csv(tmp_path / "logs/log.csv", index=False)
    return write_config(
        tmp_path,
        model={"type": "als", "factors": 8, "iterations": 3},
        rerank=[{"type": "eqnet", "signal": "popcount"}],
        delivery={"table": "lists"},
        spark={"master": "local[1]", "conf": {"spark.driver.memory": "1g"}},
    )


def evenhand(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def live_rows():
    rows = pd.read_parquet(store().live().files.lists.path, columns=["user", "item", "rank"])
    return sorted(rows.itertuples(index=False, name=None))


def everywhere(client, database):
    """The live date and its rows, once the store, the alias and PostgreSQL are seen to agree."""
    live, rows = store().live(), live_rows()
    assert champion(client) == live.name
    assert sorted(database.query("SELECT user_id, item_id, rank FROM lists")) == rows
    return live.date, rows


def assert_once_each(client, *dates, replaced=0):
    """Each date has one row and one model that stand, and the last date's are live."""
    runs = all_runs(client)
    standing = sorted(run.data.tags["date"] for run in runs if run.data.tags["state"] != "replaced")
    assert standing == [str(date) for date in dates]
    assert {run.info.status for run in runs} == {"FINISHED"}
    states = ["live", *["published"] * (len(dates) - 1), *["replaced"] * replaced]
    assert sorted(run_states(client).values()) == sorted(model_states(client)) == states


def test_a_kill_in_each_stage_leaves_the_live_lists_whole(config, client, database):
    publish_run(gated_run(day(1), DELIVERED))
    before, start = everywhere(client, database), 0
    for fatal in [*STAGES, "sync"]:
        assert together((run_until, config, "night", day(10), STAGES[start:], fatal)) == [
            -signal.SIGKILL
        ], fatal
        if fatal != "sync":
            assert everywhere(client, database) == before, fatal
            # Airflow would now run the whole of the failed task again.
            start = STAGES.index(next(task for task in TASKS.values() if fatal in task)[0])
    rows = live_rows()
    assert len(rows) == len(set(rows)) == 10 * store().live().manifest.counts["users"]
    assert together((run_until, config, "night", day(10), STAGES[start:])) == [0]
    assert everywhere(client, database) == (day(10), rows)
    assert len(store().versions(day(10))) == 1
    assert_once_each(client, day(1), day(10))


def test_two_whole_runs_of_one_date_on_a_new_home(config, home, database):
    assert together(*((run_until, config, name, day(10), STAGES) for name in "ab")) == [0, 0]
    client = MlflowClient(home_store_uri(home), home_store_uri(home))
    assert everywhere(client, database)[0] == day(10)
    first, second = (pd.read_parquet(v.files.lists.path) for v in store().versions(day(10)))
    assert first.equals(second)
    assert_once_each(client, day(10), replaced=1)


def test_runs_of_two_dates_that_publish_in_the_same_instant(client, database):
    dates, barrier = [day(2), day(1), day(2), day(1)], CONTEXT.Barrier(4)
    calls = [
        (publish_with_others, barrier, DELIVERED, date, str(n)) for n, date in enumerate(dates)
    ]
    assert together(*calls) == [0] * 4
    assert everywhere(client, database)[0] == day(2)
    assert_once_each(client, day(1), day(2), replaced=2)


def test_a_trial_goes_live_only_when_asked_and_is_rolled_back(spark, config, client, database):
    evenhand("run", config)
    first = everywhere(client, database)
    with pytest.raises(GateError, match="No event has come since 2024-03-10"):
        evenhand("run", config)

    other_chain = ("--set", "rerank.0.lambda=2")
    assert "run it again with --publish" in evenhand("run", config, *other_chain)
    assert run_states(client) == {
        "2024-03-10": "live",
        "lambda=2.0 2024-03-10 #2 trial": "trial",
    }
    assert everywhere(client, database) == first

    evenhand("run", config, *other_chain, "--publish")
    assert everywhere(client, database) != first
    assert "2024-03-10 is live again" in evenhand("rollback", config)
    assert everywhere(client, database) == first
    assert not (store().root / "work").children()


def test_corrupt_days_are_refused_and_rollback_restores(spark, config, client, database):
    evenhand("run", config, "--date", day(9))
    earlier = everywhere(client, database)
    evenhand("run", config)
    good = everywhere(client, database)
    assert good[0] == day(10)
    assert good[1] != earlier[1]

    corrupt = Path(config).with_name("logs") / "new.csv"
    # Every row is well formed, so only the gate can tell that the item ids are scrambled.
    rows = {"user": [f"u{n % USERS}" for n in range(2000)], "item": range(2000)}
    pd.DataFrame(rows | {"time": "2024-03-11 12:00:00+00:00"}).to_csv(corrupt, index=False)
    with pytest.raises(GateError, match=r"nDCG fell .* 2024-03-10 stayed live"):
        evenhand("run", config)
    assert "nDCG fell" in evenhand("versions", config)
    pd.DataFrame(rows | {"time": "#####"}).to_csv(corrupt, index=False)
    with pytest.raises(InputError):
        evenhand("run", config, "--date", day(11))
    assert everywhere(client, database) == good

    corrupt.with_name("log.csv").unlink()
    assert "2024-03-09 is live again" in evenhand("rollback", config)
    assert everywhere(client, database) == earlier


def test_retries_complete_a_run_that_lost_mlflow_a_write_and_postgres(
    spark, config, home, client, database, monkeypatch
):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    run = Run(load_pipeline(Path(config)), "night", day(10))

    def publish():
        return run_night(spark, run, TASKS["publish"])

    with pytest.raises(EvenhandError, match=f"MLflow at http://127.0.0.1:{port} does not answer"):
        run_night(spark, run)
    with mlflow_server(home, port):
        publish_run(gated_run(day(1), DELIVERED))
        run_night(spark, run, STAGES[1 : STAGES.index("gate")])
    before = everywhere(client, database)
    with pytest.raises(EvenhandError, match="does not answer"):
        publish()
    assert everywhere(client, database) == before

    with mlflow_server(home, port):
        obstacle = store().files(attempts.open_attempt(run)).items
        obstacle.delete()
        (obstacle / "in the way").write_bytes(b"")
        with pytest.raises(EvenhandError, match="a write failed"):
            publish()
        assert everywhere(client, database) == before
        obstacle.delete()

        database.stop()
        try:
            with pytest.raises(EvenhandError, match=r"PostgreSQL.* Connection refused"):
                publish()
        finally:
            database.start()
        assert ("2024-03-10", "FAILED") in [(name[:10], end) for name, end in top_runs(client)]
        assert publish().details["published"]
        assert everywhere(client, database)[0] == day(10)
        assert_once_each(client, day(1), day(10))
