"""`evenhand up`, used as a team would use it: in a browser east of UTC, and in a hurry.

The fixtures are the steps of one story, and each test looks at what a step left behind.
"""

import json
import os
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from mlflow import MlflowClient

from evenhand.airflow.processes import Processes
from evenhand.errors import EvenhandError
from evenhand.logs.synthetic import synthetic_log
from evenhand.storage import Location
from evenhand.store.versions import Store
from tests.platform.browser import logged_in
from tests.platform.support import eventually, file_notifier, write_pipeline
from tests.platform.up import EVENHAND, evenhand_up, up_environment
from tests.ports import free_port
from tests.store.postgres import postgres  # noqa: F401
from tests.store.views import champion

NIGHTLY, TRIAL, FORCE = "evenhand_shop", "evenhand_shop.trial", "evenhand_shop.force"
OVERRIDE = "Override parameters on existing runs"
INHERITS, BACKFILLED = "2024-01-05", "2024-01-06"
LAST_DAY, REFUSED = "2024-01-14", "2024-01-15"


def write_shop(folder, **settings):
    notifiers = {key: file_notifier(folder / "told", key) for key in ("on_failure", "on_refusal")}
    write_pipeline(
        folder / "conf",
        model={"type": "als", "factors": 8, "iterations": 3},
        rerank=[{"type": "eqnet", "lambda": 10}],
        delivery={"table": "shop_lists"},
        schedule={"delivery_connection": "lists", **notifiers},
        **settings,
    )


@pytest.fixture(scope="module")
def up(tmp_path_factory, postgres):  # noqa: F811
    """As in the README: one run from the command line, on a log that ended long ago."""
    folder = tmp_path_factory.mktemp("up")
    write_shop(folder)
    log = synthetic_log(users=300, items=160, events=6_000, days=14)
    log.to_csv(folder / "conf" / "log.csv", index=False)
    environment = up_environment(folder, AIRFLOW_CONN_LISTS=postgres.url)
    delivering = environment | {"EVENHAND_POSTGRES_URL": postgres.url}
    subprocess.run([EVENHAND, "run", "conf/shop.yaml"], cwd=folder, env=delivering, check=True)
    with evenhand_up(folder, environment) as running:
        yield running


@pytest.fixture(scope="module")
def browser(up):
    up.dag(NIGHTLY)
    with logged_in(up.url, up.password, "Asia/Tokyo") as opened:
        yield opened


@pytest.fixture(scope="module")
def store(up):
    return Store(Location.of(up.home / "shop"))


@pytest.fixture(scope="module")
def live(up, store, postgres):  # noqa: F811
    def live_everywhere():
        """The store's live version, once MLflow and PostgreSQL are found to agree with it."""
        version = store.live()
        assert champion(MlflowClient(up.mlflow, up.mlflow)) == version.name
        lists = version.files.lists.read_table(columns=["user", "item", "rank"]).to_pylist()
        delivered = postgres.query("SELECT user_id, item_id, rank FROM shop_lists")
        assert sorted(delivered) == sorted(tuple(row.values()) for row in lists)
        return version

    return live_everywhere


@pytest.fixture(scope="module")
def production(live):
    return live()


def finished(up, dag, count):
    """The DAG's runs by id, once there are that many and all have ended."""
    airflow = up.dag(dag)
    return up.watch_until(lambda: len(runs := airflow.finished_runs() or {}) >= count and runs)


def backfill(up, browser, dag, *days, **form):
    """Airflow takes one backfill of a DAG at a time."""
    airflow = up.dag(dag)
    up.watch_until(lambda: not airflow.is_backfilling())
    browser.backfill(dag, *days, **form)


def told(up):
    return (up.home.parent / "told").read_text().splitlines()


@pytest.fixture(scope="module")
def switched_on(up, browser, production):
    """The trigger form as it opens runs today, and switches the DAG on, which runs yesterday."""
    page = browser.text_of(f"/dags/{NIGHTLY}", once_it_shows="0 2 * * *")
    backfill(up, browser, TRIAL, LAST_DAY, LAST_DAY, strength=3)
    browser.trigger(NIGHTLY)
    return page, finished(up, NIGHTLY, 2)


@pytest.fixture(scope="module")
def trials(up, browser, switched_on):
    """Oldest first. The first, a backfill without Override, was asked for in the step before."""
    backfill(up, browser, TRIAL, LAST_DAY, LAST_DAY, clicks=[OVERRIDE], strength=3)
    browser.trigger(TRIAL, k=5)
    backfill(up, browser, TRIAL, LAST_DAY, LAST_DAY, strength=7)
    return sorted(finished(up, TRIAL, 4).values(), key=lambda run: run["queued_at"])


@pytest.fixture(scope="module")
def nights(up, browser, switched_on, trials):
    """By day: a backfill over the run of a script that was written for trials, and a refusal."""
    # Items' counts grow with the log, so an early day passes this, and a late one does not.
    write_shop(up.home.parent, gate={"ceilings": {"arp": 35}})
    up.dag(NIGHTLY).trigger(f"{INHERITS}T00:00Z", publish=False, strength=3)
    earlier = len(finished(up, NIGHTLY, len(switched_on[1]) + 1))
    backfill(up, browser, NIGHTLY, INHERITS, BACKFILLED, clicks=["All Runs"])
    browser.trigger(NIGHTLY, on=REFUSED)
    runs = finished(up, NIGHTLY, earlier + 2)
    return {run["logical_date"][:10]: run for id_, run in runs.items() if id_ not in switched_on[1]}


@pytest.fixture(scope="module")
def forced(up, browser, nights):
    run_id = browser.trigger(FORCE, day=REFUSED, reason="The ceiling is too low.")
    return finished(up, FORCE, 1)[run_id]


@pytest.mark.platform
class TestUp:
    def test_the_password_is_its_owners_alone(self, up):
        file = up.home / "_airflow" / "passwords.json"
        password = json.loads(file.read_text())["admin"]
        assert file.stat().st_mode & 0o077 == 0
        assert str(file) in up.printed
        assert up.mlflow in up.printed
        logs = [log.read_text() for log in (file.parent / "servers").iterdir()]
        assert not any(password in text for text in [up.printed, *logs])
        assert not (up.home.parent / "someone-elses.db").exists()

    def test_a_log_that_ended_long_ago_is_pointed_out_beforehand(self, up, switched_on):
        assert f"logical date {LAST_DAY} 12:00" in up.printed
        assert f"trigger {LAST_DAY}" in switched_on[0]

    def test_its_nights_stop_at_ingest_and_name_the_date(self, up, switched_on, live, production):
        airflow = up.dag(NIGHTLY)
        for run_id, run in switched_on[1].items():
            assert run_id.startswith(f"{run['run_type']}__{run['logical_date'][:10]}")
            ingest = airflow.task(run_id, "ingest")
            assert (ingest["state"], ingest["try_number"]) == ("failed", 1)
            assert f"logical date {LAST_DAY} 12:00" in run["note"]
        assert live() == production

    def test_a_trial_from_either_form_leaves_production_live(self, trials, store, live, production):
        assert [run["state"] for run in trials[1:3]] == ["success", "success"]
        assert live() == production
        tried = [v for day in store.dates() for v in store.versions(day) if v.state == "trial"]
        settings = [
            (v.manifest.config["k"], v.manifest.config["rerank"][0]["lambda"]) for v in tried
        ]
        assert settings == [(5, 10), (10, 3)]
        assert str(tried[1].date) == LAST_DAY

    def test_a_trial_backfill_without_override_fails_and_inherits_nothing(self, trials):
        assert len(trials) == 4
        for run in (trials[0], trials[3]):
            assert (run["state"], run["dag_run_id"][:20]) == ("failed", f"backfill__{LAST_DAY}")
            assert OVERRIDE in run["note"]

    def test_a_trial_is_a_row_in_mlflow_that_is_named_for_its_settings(self, up, trials, store):
        trial = next(v for v in store.versions(store.live().date) if v.state == "trial")
        name = MlflowClient(up.mlflow).get_run(trial.manifest.mlflow_run).info.run_name
        assert LAST_DAY in name
        assert "lambda=3" in name

    def test_a_backfill_publishes_its_day_behind_the_live_one(
        self, nights, store, live, production
    ):
        states = {day: run["state"] for day, run in nights.items()}
        assert states == {INHERITS: "failed", BACKFILLED: "success", REFUSED: "failed"}
        assert all(f"__{day}" in run["dag_run_id"] for day, run in nights.items())
        assert live() == production
        assert sorted(str(v.date) for v in store.published()) == [BACKFILLED, LAST_DAY]

    def test_a_day_with_old_parameters_says_so_and_notifies(self, up, browser, nights):
        run_id = nights[INHERITS]["dag_run_id"]
        page = browser.text_of(f"/dags/{NIGHTLY}/runs/{run_id}", once_it_shows="Nothing was run")
        assert "publish=false" in page
        assert sum(line.startswith("on_failure shop: Nothing was run") for line in told(up)) == 2

    def test_a_green_run_shows_its_verdict_and_its_summary(self, browser, nights):
        run = f"/dags/{NIGHTLY}/runs/{nights[BACKFILLED]['dag_run_id']}"
        page = browser.text_of(run, once_it_shows="Accuracy (nDCG)")
        assert f"{BACKFILLED}, with the file's settings" in page
        verdict = nights[BACKFILLED]["note"].removeprefix("Evenhand: ")
        assert BACKFILLED in verdict
        assert verdict in page
        for task in ("publish", "announce"):
            log = browser.text_of(f"{run}/tasks/{task}", once_it_shows="Catalogue coverage")
            assert verdict in log

    def test_the_asset_says_that_backfilled_dates_did_not_go_live(self, up, nights):
        found = up.dag(NIGHTLY).call("GET", "assets/events")["asset_events"]
        events = sorted((event["extra"]["date"], event["extra"]["live"]) for event in found)
        assert events == [(BACKFILLED, False)]

    def test_a_refusal_shows_its_figures_and_notifies(self, up, nights, live, production):
        refused = nights[REFUSED]
        assert "past its ceiling" in refused["note"]
        assert live() == production
        assert any(
            "Accuracy (nDCG)" in e for e in up.dag(NIGHTLY).log(refused["dag_run_id"], "publish")
        )
        message = eventually(lambda: [line for line in told(up) if "past its ceiling" in line])
        assert [line.partition(":")[0] for line in message] == ["on_refusal shop"]
        assert FORCE in message[0]

    def test_forcing_publishes_the_refused_day_once(self, up, forced, live):
        version, airflow = live(), up.dag(FORCE)
        assert (forced["state"], str(version.date)) == ("success", REFUSED)
        airflow.call("POST", f"dags/{FORCE}/dagRuns/{forced['dag_run_id']}/clear", dry_run=False)
        assert finished(up, FORCE, 1)[forced["dag_run_id"]]["state"] == "failed"
        assert live() == version

    def test_no_task_can_start_before_the_api_server_listens(self, up):
        assert up.api_listened_while_scheduling == {True}

    def test_every_listener_is_on_loopback(self, up, nights):
        assert any("SparkSubmit" in command for command in up.commands)
        assert up.addresses == {"127.0.0.1"}

    def test_the_delivery_password_is_in_no_command_line_or_file(self, up, nights, postgres):  # noqa: F811
        assert not any(postgres.password in command for command in up.commands)
        files = [file for file in up.home.rglob("*") if file.is_file()]
        assert [file for file in files if postgres.password.encode() in file.read_bytes()] == []

    def test_even_the_first_task_links_to_pages_that_mlflow_serves(self, up, nights):
        run_id = nights[BACKFILLED]["dag_run_id"]
        links = up.dag(NIGHTLY).task(run_id, "ingest", "/links")["extra_links"]
        mlflow_run = links["MLflow run"].rpartition("/")[2]
        assert MlflowClient(up.mlflow).get_run(mlflow_run).info.run_name.startswith(BACKFILLED)
        for name in ("Data quality", "Report"):
            path = links[name].removeprefix(f"{links['MLflow run']}/artifacts/")
            query = {"run_uuid": mlflow_run, "path": path}
            page = httpx.get(f"{up.mlflow}/get-artifact", params=query, trust_env=False, timeout=60)
            assert "<html" in page.text

    def test_clearing_one_task_of_a_finished_run_says_what_to_do(self, up, nights):
        run_id = nights[BACKFILLED]["dag_run_id"]
        clear = {
            "dag_run_id": run_id,
            "task_ids": ["train"],
            "only_failed": False,
            "dry_run": False,
        }
        up.dag(NIGHTLY).call("POST", "dags/evenhand_shop/clearTaskInstances", **clear)
        eventually(lambda: up.dag(NIGHTLY).task(run_id, "train")["state"] == "failed")
        assert (
            "clear the whole DAG run" in up.dag(NIGHTLY).task(run_id, "train")["rendered_map_index"]
        )

    def test_a_second_up_for_the_same_home_is_refused(self, up):
        ports = ["--airflow-port", str(free_port()), "--mlflow-port", str(free_port())]
        options = {"cwd": up.home.parent, "env": up.environment, "capture_output": True}
        second = subprocess.run([EVENHAND, "up", *ports], **options, text=True, timeout=300)
        assert second.returncode == 2
        assert "already running" in second.stderr

    def test_ctrl_c_stops_everything(self, up):
        family = up.family()
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(120) == 0
        eventually(lambda: all(map(has_ended, family)), seconds=30)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_busy_port_is_named_with_the_remedy(tmp_path, home):
    write_pipeline(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        command = [
            EVENHAND,
            "up",
            tmp_path,
            "--airflow-port",
            str(free_port()),
            "--mlflow-port",
            port,
        ]
        refused = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert refused.returncode == 2
    assert f"Port {port} cannot be used" in refused.stderr
    assert "--mlflow-port" in refused.stderr
    assert not home.exists()


def test_when_one_server_dies_the_others_and_their_children_are_stopped(tmp_path):
    detach = "import subprocess; subprocess.run(['sleep', '600'], start_new_session=True)"
    with Processes(tmp_path, os.environ) as processes:
        processes.start("parent", [sys.executable, "-c", detach])
        parent = psutil.Process(processes.running["parent"].pid)
        (child,) = eventually(parent.children)
        processes.start("short-lived", [sys.executable, "-c", "exit('no luck')"])
        with pytest.raises(EvenhandError, match=r"short-lived stopped; .*short-lived\.log"):
            processes.wait_until(lambda: False, "Nothing")
    assert "no luck" in (tmp_path / "short-lived.log").read_text()
    assert has_ended(parent)
    assert has_ended(child)
