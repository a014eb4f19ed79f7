"""A default run on ml-latest-small, in turns with the first release: by itself, and as a DAG.

Each run starts from an empty home. A DAG's time is from its trigger until its version is live,
under `evenhand up`.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import real_data
from benchmarks.releases import Release, first_release, ndcg_of, this_checkout
from evenhand.pipeline.tasks import TASKS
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


def by_itself(release: Release) -> tuple[float, float]:
    """The seconds and the nDCG of one `evenhand run`."""
    run = release.night(films())
    return run.seconds, ndcg_of(run)


def as_a_dag(release: Release) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port()
        (folder / "films.yaml").write_text(yaml.safe_dump(films() | {"schedule": {"cron": None}}))
        ports = ["--airflow-port", str(port), "--mlflow-port", str(free_port())]
        command, home = [release.programs / "evenhand", "up", folder, *ports], folder / "home"
        environment = os.environ | release.environment(folder) | {"PYTHONUNBUFFERED": "1"}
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
                print(f"dag, {release.name}:", *(f"{x} {s:.0f}" for x, s in took.items() if s))
                return seconds, json.loads(found[0].read_text())["metrics"]["final"]["ndcg_at_10"]
            finally:
                up.terminate()


WAYS = {"run": by_itself, "dag": as_a_dag}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=", ".join(WAYS))
    ways, releases = parser.parse_args().ways, (first_release(), this_checkout())
    for way in ways:
        found = [[WAYS[way](release) for release in releases] for _ in range(TURNS)]
        medians = []
        for release, own in zip(releases, zip(*found, strict=True), strict=True):
            medians.append(statistics.median(seconds for seconds, _ in own))
            print(f"{way}, {release.name}: {medians[-1]:.1f} s, nDCG {own[0][1]:.4f}")
        print(f"{way}: {medians[0] / medians[1]:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
