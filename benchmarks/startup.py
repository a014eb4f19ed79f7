"""A default run on ml-latest-small: by itself, and as a DAG.

Each run starts from an empty home. A DAG's time is from its trigger until its version is live,
under `evenhand up`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.checkouts import Checkout, checkouts, ndcg_of
from benchmarks.harness import real_data
from evenhand.pipeline.stage_names import TASKS
from tests.support.airflow import Airflow
from tests.support.ports import free_port

# The day of the log's last event.
LAST_DAY = "2018-09-24T12:00:00Z"
DAG_SECONDS = 1_200
TURNS = 3


def films() -> dict[str, Any]:
    return {
        "name": "films",
        "source": {"path": str(real_data() / "ml-latest-small" / "ratings.csv")},
    }


def by_itself(checkout: Checkout) -> tuple[float, float]:
    """The seconds and the nDCG of one `evenhand run`."""
    run = checkout.night(films())
    return run.seconds, ndcg_of(run)


def as_a_dag(checkout: Checkout) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port()
        (folder / "films.yaml").write_text(yaml.safe_dump(films() | {"schedule": {"cron": None}}))
        ports = ["--airflow-port", str(port), "--mlflow-port", str(free_port())]
        command, home = [sys.executable, "-m", "evenhand", "up", folder, *ports], folder / "home"
        environment = os.environ | checkout.environment(folder) | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as up:
            try:
                next(line for line in up.stdout if "Ctrl-C" in line)
                password = json.loads((home / "_airflow" / "passwords.json").read_text())["admin"]
                airflow = Airflow(f"http://127.0.0.1:{port}", password, "evenhand_films")
                airflow.unpause()
                started = time.perf_counter()
                run = airflow.trigger(LAST_DAY)
                while not (found := list(home.glob("films/versions/*/*/manifest.json"))):
                    assert time.perf_counter() - started < DAG_SECONDS, "the DAG did not publish"
                    time.sleep(0.2)
                seconds = time.perf_counter() - started
                took = {task: airflow.task(run, task)["duration"] for task in ("plan", *TASKS)}
                print(f"dag, {checkout.name}:", *(f"{x} {s:.0f}" for x, s in took.items() if s))
                return seconds, json.loads(found[0].read_text())["metrics"]["final"]["ndcg_at_10"]
            finally:
                up.terminate()


WAYS = {"run": by_itself, "dag": as_a_dag}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=", ".join(WAYS))
    parser.add_argument("--against", metavar="COMMIT", help="take turns with that commit")
    options = parser.parse_args()
    contenders = checkouts(options.against)
    for way in options.ways:
        turns = [[WAYS[way](checkout) for checkout in contenders] for _ in range(TURNS)]
        for checkout, runs in zip(contenders, zip(*turns, strict=True), strict=True):
            median = statistics.median(seconds for seconds, _ in runs)
            print(f"{way}, {checkout.name}: {median:.1f} s, nDCG {runs[0][1]:.4f}", flush=True)


if __name__ == "__main__":
    main()
