"""`evenhand up`, used as a team would use it: in a browser east of UTC, and in a hurry.

The fixtures are the steps of one story, and each test looks at what a step left behind.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import redis

from evenhand.airflow.local import Processes
from evenhand.dataset.synthetic import synthetic_log
from evenhand.errors import EvenhandError
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location
from tests.airflow.browser import logged_in
from tests.airflow.mail import mail_server
from tests.airflow.up import EVENHAND, evenhand_up, up_environment
from tests.support.airflow import eventually, file_notifier, write_pipeline
from tests.support.mlflow_views import champion
from tests.support.ports import free_port
from tests.support.redis import redis_server  # noqa: F401

NIGHTLY, TRIAL, FORCE = "evenhand_shop", "evenhand_shop.trial", "evenhand_shop.force"
ROLLBACK, DELIVER = "evenhand_shop.rollback", "evenhand_shop.deliver"
OVERRIDE = "Override parameters on existing runs"
INHERITS, BACKFILLED = "2024-01-05", "2024-01-06"
LAST_DAY, REFUSED = "2024-01-14", "2024-01-15"
WHY_FORCED, WHY_ROLLED_BACK = "The ceiling is too low.", "<b>Dull</b> lists, {{ 6 * 7 }} complaints"
# What a run's page shows of its note, in a window of 1280 pixels.
NOTE_WIDTH = 100
BY_MAIL = {
    "type": "airflow.providers.smtp.notifications.smtp:SmtpNotifier",
    "arguments": {
        "to": "data-team@example.com",
        "subject": "{{ pipeline }} refused: {{ run_id }}",
        "html_content": "{{ cause | e }}",
    },
}


def write_shop(folder, **settings):
    write_pipeline(
        folder / "conf",
        model={"type": "als", "factors": 8, "iterations": 3},
        rerank=[{"type": "eqnet", "lambda": 10}],
        delivery={"type": "redis", "prefix": "shop"},
        schedule={
            "delivery_connection": "lists",
            "on_failure": file_notifier(folder / "told", "on_failure"),
            "on_refusal": BY_MAIL,
        },
        **settings,
    )


@pytest.fixture(scope="module")
def mail():
    with mail_server() as server:
        yield server


@pytest.fixture(scope="module")
def site(redis_server):  # noqa: F811
    with redis.Redis.from_url(redis_server, decode_responses=True) as client:
        yield client


@pytest.fixture(scope="module")
def up(tmp_path_factory, redis_server, mail):  # noqa: F811
    """As in the README: one run from the command line, on a log that ended long ago."""
    folder = tmp_path_factory.mktemp("up")
    write_shop(folder)
    log = synthetic_log(users=300, items=160, events=6_000, days=14)
    log.to_csv(folder / "conf" / "log.csv", index=False)
    environment = up_environment(
        folder,
        AIRFLOW_CONN_LISTS=redis_server,
        AIRFLOW_CONN_SMTP_DEFAULT=mail.connection,
        FOLLOWER_FILE=str(folder / "followed"),
    )
    delivering = environment | {"EVENHAND_REDIS_URL": redis_server}
    subprocess.run([EVENHAND, "run", "conf/shop.yaml"], cwd=folder, env=delivering, check=True)
    (dags := folder / "state" / "_airflow" / "dags").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("follower.py"), dags)
    with evenhand_up(folder, environment) as running:
        yield running


@pytest.fixture(scope="module")
def browser(up):
    up.dag(NIGHTLY), up.dag("follower")
    with logged_in(up.url, up.password, "Asia/Tokyo") as opened:
        yield opened


@pytest.fixture(scope="module")
def store(up):
    return VersionStore(Location.of(up.home / "shop"))


@pytest.fixture(scope="module")
def live(up, store, site):
    def live_everywhere():
        """The store's live version, once MLflow and Redis are found to agree with it."""
        version, published = store.live(), defaultdict(list)
        assert champion(up.mlflow_client()) == site.hget("shop:live", "version") == version.name
        for row in version.files.lists.read_table().sort_by("rank").to_pylist():
            published[row["user"]].append(row["item"])
        assert read_lists(site) == published
        return version

    return live_everywhere


def read_lists(site):
    """Each user's items, as the shop's pages would read them."""
    lists = site.hgetall("shop:lists").items()
    return {user: json.loads(value)["items"] for user, value in lists if user}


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


def triggered(up, browser, dag, **form):
    """The run that the DAG's form starts, once it has ended."""
    run_id, airflow = browser.trigger(dag, **form), up.dag(dag)
    up.watch_until(lambda: airflow.runs()[run_id]["state"] in ("success", "failed"))
    return airflow.runs()[run_id]


def followed(up, action):
    """The one event of that kind, once the DAG that follows the asset has got it."""

    def heard():
        file = up.home.parent / "followed"
        events = map(json.loads, file.read_text().splitlines() if file.exists() else ())
        return [event for event in events if event.get("action") == action]

    (event,) = eventually(heard)
    return event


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
    backfill(up, browser, TRIAL, LAST_DAY, LAST_DAY, strength=7)
    return sorted(finished(up, TRIAL, 3).values(), key=lambda run: run["queued_at"])


@pytest.fixture(scope="module")
def nights(up, browser, switched_on, trials):
    """By day: a backfill over the run of a script that was written for trials."""
    up.dag(NIGHTLY).trigger(f"{INHERITS}T00:00Z", publish=False, strength=3)
    earlier = len(finished(up, NIGHTLY, len(switched_on[1]) + 1))
    backfill(up, browser, NIGHTLY, INHERITS, BACKFILLED, clicks=["All Runs"])
    runs = finished(up, NIGHTLY, earlier + 1)
    return {run["logical_date"][:10]: run for id_, run in runs.items() if id_ not in switched_on[1]}


@pytest.fixture(scope="module")
def refused(up, browser, production, site):
    """A night that the gate refuses, just after Redis has restarted empty.

    A trial was asked for just before it, and there is room for one task at a time.
    """
    block = {"block": [read_lists(site)["u1"][0]]}
    write_shop(up.home.parent, gate={"ceilings": {"arp": 20}}, rules=block)
    site.flushall()
    set_slots(up, 1)
    trial = browser.trigger(TRIAL, k=5)
    night = triggered(up, browser, NIGHTLY, on=REFUSED)
    set_slots(up, 2)
    return night | block | {"trial": trial}


def set_slots(up, slots):
    path = "pools/default_pool?update_mask=slots"
    up.dag(NIGHTLY).call("PATCH", path, slots=slots, include_deferred=False)


@pytest.fixture(scope="module")
def delivered(up, browser, refused):
    return triggered(up, browser, DELIVER, reason="Redis restarted.")


@pytest.fixture(scope="module")
def overtaken_trial(up, refused, delivered):
    return finished(up, TRIAL, 1)[refused["trial"]]


@pytest.fixture(scope="module")
def forced(up, browser, overtaken_trial):
    return triggered(up, browser, FORCE, day=REFUSED, reason=WHY_FORCED)


@pytest.fixture(scope="module")
def rolled_back(up, browser, forced):
    return triggered(up, browser, ROLLBACK, reason=WHY_ROLLED_BACK)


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

    def test_tasks_wait_for_a_slot_in_a_pool_where_their_priority_counts(self, up, browser):
        assert up.dag(NIGHTLY).call("GET", "pools/default_pool")["slots"] == 2

    def test_a_log_that_ended_long_ago_is_pointed_out_beforehand(self, up, switched_on):
        assert f"logical date {LAST_DAY} 12:00" in up.printed
        assert f"trigger {LAST_DAY}" in switched_on[0]

    def test_its_nights_stop_at_ingest_and_name_the_date(self, up, switched_on, live, production):
        airflow = up.dag(NIGHTLY)
        for run_id, run in switched_on[1].items():
            assert run_id.startswith(f"{run['run_type']}__{run['logical_date'][:10]}")
            ingest = airflow.task(run_id, "ingest")
            assert (ingest["state"], ingest["try_number"]) == ("failed", 1)
            assert f"logical date {LAST_DAY} 12:00" in run["note"][:NOTE_WIDTH]
            assert "force" not in run["note"]
        assert live() == production

    def test_a_backfilled_trial_leaves_production_live(self, trials, store, live, production):
        assert (trials[1]["state"], live()) == ("success", production)
        assert "would pass" in trials[1]["note"]
        (trial,) = (version for version in store.all_versions() if version.state == "trial")
        assert (str(trial.date), trial.manifest.config["rerank"][0]["lambda"]) == (LAST_DAY, 3)

    def test_a_trial_backfill_without_override_fails_and_inherits_nothing(self, trials):
        assert len(trials) == 3
        for run in (trials[0], trials[2]):
            assert (run["state"], run["dag_run_id"][:20]) == ("failed", f"backfill__{LAST_DAY}")
            assert OVERRIDE in run["note"]

    def test_a_trial_is_a_row_in_mlflow_that_is_named_for_its_settings(self, up, trials, store):
        trial = next(v for v in store.versions(store.live().date) if v.state == "trial")
        name = up.mlflow_client().get_run(trial.manifest.mlflow_run).info.run_name
        assert name.startswith(f"lambda=3.0 {LAST_DAY}")

    def test_a_backfill_publishes_its_day_behind_the_live_one(
        self, nights, store, live, production
    ):
        states = {day: run["state"] for day, run in nights.items()}
        assert states == {INHERITS: "failed", BACKFILLED: "success"}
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
        page = browser.text_of(run, once_it_shows="nDCG")
        assert f"{BACKFILLED}, with the file's settings" in page
        note = nights[BACKFILLED]["note"].removeprefix("Evenhand: ")
        verdict = note.partition(". ")[0]
        assert BACKFILLED in verdict
        assert "of the catalogue" in note
        assert note in page
        for task in ("publish", "announce"):
            log = browser.text_of(f"{run}/tasks/{task}", once_it_shows="Report:")
            assert verdict in log

    def test_the_asset_says_that_backfilled_dates_did_not_go_live(self, up, nights):
        found = up.dag(NIGHTLY).call("GET", "assets/events")["asset_events"]
        events = sorted((event["extra"]["date"], event["extra"]["live"]) for event in found)
        assert events == [(BACKFILLED, False)]

    def test_a_refusal_shows_its_figures_and_is_mailed(self, up, refused, mail, store, production):
        assert (refused["state"], store.live()) == ("failed", production)
        assert "past its ceiling" in refused["note"]
        assert any(
            "nDCG" in entry for entry in up.dag(NIGHTLY).log(refused["dag_run_id"], "publish")
        )
        subject = f"shop refused: {refused['dag_run_id']}"
        (message,) = eventually(lambda: [x for x in mail.inbox if x["Subject"] == subject])
        assert message["To"] == "data-team@example.com"
        text = message.get_body(["html"]).get_content()
        assert all(part in text for part in ("past its ceiling", FORCE, DELIVER))

    def test_a_refused_night_notices_that_redis_is_empty(self, refused, site):
        assert DELIVER in refused["note"][:NOTE_WIDTH]
        assert read_lists(site) == {}

    def test_delivering_again_refills_redis(self, up, delivered, live, production):
        assert (delivered["state"], live()) == ("success", production)
        assert "Redis was refilled" in delivered["note"]
        event = followed(up, "deliver")
        assert (event["date"], event["by"]) == (LAST_DAY, "admin")

    def test_a_night_goes_before_a_trial(self, up, refused, overtaken_trial):
        def starts(dag, run):
            path = f"dags/{dag}/dagRuns/{run['dag_run_id']}/taskInstances"
            tasks = up.dag(dag).call("GET", path)["task_instances"]
            return sorted(task["queued_when"] for task in tasks if task["queued_when"])

        first, *_, last = starts(NIGHTLY, refused)
        # One may slip in, if a night's task ends at the very moment when the scheduler looks.
        assert sum(first < start < last for start in starts(TRIAL, overtaken_trial)) <= 1
        assert starts(TRIAL, overtaken_trial)[-1] > last

    def test_the_trial_forms_own_date_is_the_logs_last_day(
        self, overtaken_trial, store, production
    ):
        trial = store.versions(production.date)[0]
        assert (trial.state, trial.manifest.config["k"]) == ("trial", 5)
        assert "past its ceiling" in overtaken_trial["note"][:NOTE_WIDTH]
        assert "days old" not in overtaken_trial["note"]

    def test_forcing_publishes_the_refused_day_and_records_why(
        self, up, refused, forced, live, site
    ):
        version = live()
        assert (forced["state"], str(version.date)) == ("success", REFUSED)
        assert not any(refused["block"][0] in items for items in read_lists(site).values())
        assert (version.manifest.by, version.manifest.reason) == ("admin", WHY_FORCED)
        assert all(part in forced["note"][:NOTE_WIDTH] for part in ("admin", WHY_FORCED))
        tags = up.mlflow_client().get_run(version.manifest.mlflow_run).data.tags
        assert (tags["force.by"], tags["force.reason"]) == ("admin", WHY_FORCED)
        event = followed(up, "force")
        assert (event["date"], event["live"], event["reason"]) == (REFUSED, True, WHY_FORCED)

    def test_one_page_says_what_is_live(self, up, browser, forced, live):
        assert f"{REFUSED} is live, as version {live().name}" in browser.live_lists()
        assert httpx.get(f"{up.url}/evenhand/live", trust_env=False).status_code == 401

    def test_a_rollback_reaches_readers_and_followers(self, up, rolled_back, live, production):
        assert (rolled_back["state"], live()) == ("success", production)
        assert followed(up, "rollback") == {
            "date": LAST_DAY,
            "lists": str(production.files.lists),
            "live": True,
            "withdrawn": REFUSED,
            "action": "rollback",
            "by": "admin",
            "reason": WHY_ROLLED_BACK,
        }

    def test_a_rollback_is_recorded_and_names_the_blocked_item_that_is_back(
        self, up, browser, refused, rolled_back, store
    ):
        assert f"{refused['block'][0]} (on " in rolled_back["note"]
        withdrawn = next(v for v in store.all_versions() if v.state == "withdrawn")
        tags = up.mlflow_client().get_run(withdrawn.manifest.mlflow_run).data.tags
        assert (tags["rollback.by"], tags["rollback.reason"]) == ("admin", WHY_ROLLED_BACK)
        page = browser.live_lists()
        assert all(x in page for x in (f"{LAST_DAY} is live", WHY_FORCED, WHY_ROLLED_BACK))
        notes = [run["note"] for dag in (NIGHTLY, FORCE) for run in up.dag(dag).runs().values()]
        assert not any(claim in note for note in notes for claim in ("is live", "stays live"))

    def test_a_cleared_run_neither_forces_nor_rolls_back_again(
        self, up, forced, rolled_back, live, production
    ):
        for dag, run in ((FORCE, forced), (ROLLBACK, rolled_back)):
            up.dag(dag).call("POST", f"dags/{dag}/dagRuns/{run['dag_run_id']}/clear", dry_run=False)
        for dag, run in ((FORCE, forced), (ROLLBACK, rolled_back)):
            assert "not repeated" in finished(up, dag, 1)[run["dag_run_id"]]["note"]
        assert live() == production

    def test_a_rollback_waits_for_no_run(self, up, refused, rolled_back):
        train = up.dag(NIGHTLY).task(refused["dag_run_id"], "train")
        assert up.dag(ROLLBACK).task(rolled_back["dag_run_id"], "rollback")["pool"] != train["pool"]

    def test_mlflow_asks_for_airflows_login(self, up, production):
        path = "/api/2.0/mlflow/registered-models/alias"
        query = {"name": "shop", "alias": "champion"}
        for login in (None, ("admin", "not the password")):
            assert from_mlflow(up, path, query, login).status_code == 401
        model = from_mlflow(up, path, query, ("admin", up.password)).json()["model_version"]
        assert model["run_id"] == production.manifest.mlflow_run
        report = {"run_uuid": model["run_id"], "path": "report.html"}
        assert from_mlflow(up, "/get-artifact", report, None).status_code == 401
        assert "<html" in from_mlflow(up, "/get-artifact", report, ("admin", up.password)).text

    def test_no_task_can_start_before_the_api_server_listens(self, up):
        assert up.api_listened_while_scheduling == {True}

    def test_every_listener_is_on_loopback(self, up, forced):
        assert any("SparkSubmit" in command for command in up.commands)
        assert up.addresses == {"127.0.0.1"}

    def test_the_delivery_password_is_in_no_command_line_or_file(self, up, rolled_back):
        password = urlsplit(up.environment["AIRFLOW_CONN_LISTS"]).password
        assert not any(password in command for command in up.commands)
        files = [file for file in up.home.rglob("*") if file.is_file()]
        assert [file for file in files if password.encode() in file.read_bytes()] == []

    def test_even_the_first_task_links_to_pages_that_mlflow_serves(self, up, nights):
        run_id = nights[BACKFILLED]["dag_run_id"]
        links = up.dag(NIGHTLY).task(run_id, "ingest", "/links")["extra_links"]
        mlflow_run = links["MLflow run"].rpartition("/")[2]
        assert up.mlflow_client().get_run(mlflow_run).info.run_name.startswith(BACKFILLED)
        for name in ("Data quality", "Report"):
            path = links[name].removeprefix(f"{links['MLflow run']}/artifacts/")
            query = {"run_uuid": mlflow_run, "path": path}
            page = from_mlflow(up, "/get-artifact", query, login=("admin", up.password))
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


def from_mlflow(up, path, query, login):
    return httpx.get(up.mlflow + path, params=query, auth=login, trust_env=False, timeout=60)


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
