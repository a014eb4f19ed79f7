"""Small pipelines, and a client for the API that Airflow's UI uses."""

import os
import shutil
import time
from pathlib import Path

import httpx
import psutil
import yaml

CHECKOUT = Path(__file__).parents[2]


def airflow_environment(home):
    """The checkout's DAG and plugin folders, and none of the developer's own Airflow."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(CHECKOUT / "dags"),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(CHECKOUT / "plugins"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_CONN_SPARK_DEFAULT": '{"conn_type": "spark", "host": "local[2]"}',
    }


def write_pipeline(folder, name="shop", file=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (file or f"{name}.yaml")
    path.write_text(yaml.safe_dump({"name": name, "source": {"path": "log.csv"}, **settings}))
    return path


def with_own_code(folder):
    """Puts the example's classes there, and nowhere that an executor would look for them."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(CHECKOUT / "conf" / "own_code" / "shop_code.py", folder)


def file_notifier(file, label):
    arguments = {"file": str(file), "text": label + " {{ pipeline }}: {{ cause }}"}
    return {"type": "tests.airflow.notifier:FileNotifier", "arguments": arguments}


def eventually(condition, seconds=600):
    """The condition's first true value. The wait is long, for the sake of loaded machines."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(2)
    return found


def listeners(processes):
    """The address of every socket that these processes listen on."""
    found = set()
    for process in processes:
        try:
            sockets = process.net_connections()
        except psutil.Error:
            continue
        found |= {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    return found


class Airflow:
    def __init__(self, url, password, dag):
        self.dag = dag
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        login = self.http.post("/auth/token", json={"username": "admin", "password": password})
        self.http.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        eventually(lambda: self.http.get(f"/api/v2/dags/{dag}").is_success)

    def call(self, method, path, **body):
        response = self.http.request(method, f"/api/v2/{path}", json=body or None)
        assert response.is_success, response.text
        return response.json()

    def unpause(self):
        self.call("PATCH", f"dags/{self.dag}", is_paused=False)

    def trigger(self, logical_date, **conf):
        path = f"dags/{self.dag}/dagRuns"
        return self.call("POST", path, logical_date=logical_date, conf=conf)["dag_run_id"]

    def runs(self):
        """By id."""
        runs = self.call("GET", f"dags/{self.dag}/dagRuns")["dag_runs"]
        return {run["dag_run_id"]: run for run in runs}

    def finished_runs(self):
        runs = self.runs()
        return all(run["state"] in ("success", "failed") for run in runs.values()) and runs

    def is_backfilling(self):
        backfills = self.call("GET", f"backfills?dag_id={self.dag}")["backfills"]
        return any(not backfill["completed_at"] for backfill in backfills)

    def task(self, run_id, task, suffix=""):
        return self.call("GET", f"dags/{self.dag}/dagRuns/{run_id}/taskInstances/{task}{suffix}")

    def log(self, run_id, task):
        """The entries of its latest try, as text."""
        entries = self.task(run_id, task, f"/logs/{self.task(run_id, task)['try_number']}")
        return [str(entry) for entry in entries["content"]]
