"""A night for 12M users with 96 factors, on a cluster that loses an executor while it trains.

The users' factors take 4.6 GB, and the driver must stay far below that. All else is kept small:
two events a user, two rounds of ALS, short lists and no split.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.checkouts import this_checkout
from evenhand.airflow.local import Processes
from evenhand.dataset.synthetic import FIRST_DAY
from tests.support.cluster import BARE, Cluster, kill_with_children

ITEMS, TASTES, FILE_USERS = 2_000, 40, 1_000_000
SETTINGS = {
    "name": "night",
    "model": {"type": "als", "factors": 96, "iterations": 2},
    "split": {"method": "none"},
    "rerank": [],
    "k": 3,
    "depth": 3,
}


def write_log(folder: Path, users: int) -> None:
    folder.mkdir()
    for first in range(0, users, FILE_USERS):
        random = np.random.default_rng(first)
        user = np.repeat(np.arange(first, min(first + FILE_USERS, users)), 2)
        item = random.integers(ITEMS // TASTES, size=len(user)) * TASTES + user % TASTES
        time = int(FIRST_DAY.timestamp()) + random.integers(30 * 86_400, size=len(user))
        pq.write_table(
            pa.table({"user": user, "item": item, "time": time}), folder / f"{first}.parquet"
        )


def kill_an_executor(worker: int, home: Path, after: float, killed: list[bool]) -> None:
    """Kills it `after` seconds past `prepare`, and notes whether training was still going on."""
    while not any(home.glob("night/work/*/notes/*-prepare.json")):
        time.sleep(1)
    time.sleep(after)
    (executor,) = (x for x in psutil.Process(worker).children() if x.name() == "java")
    kill_with_children(executor.pid)
    killed.append(not any(home.glob("night/work/*/final/factors")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=12_000_000)
    users, evenhand, killed = parser.parse_args().users, this_checkout(), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        Processes(Path(scratch, "logs"), BARE) as servers,
    ):
        folder = Path(scratch)
        write_log(folder / "log", users)
        cluster = Cluster(servers, folder, workers=2, memory="3g")
        arguments = cluster.pid("worker-1"), folder / "home", users / 200_000, killed
        threading.Thread(target=kill_an_executor, args=arguments, daemon=True).start()
        loopback = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
        spark = {"master": cluster.url, "conf": loopback | {"spark.executor.memory": "3g"}}
        run = evenhand.run(folder, SETTINGS | {"source": {"path": "log"}, "spark": spark})
    assert killed == [True], "no executor was lost during training"
    print(
        f"{run.result['counts']['users_served']:,} users have lists, after the loss of an executor"
    )
    print(f"{run.seconds:,.0f} s; peak of the Python driver {run.driver_gb:.2f} GB")
    print(", ".join(f"{stage} {seconds:.0f}" for stage, seconds in run.result["seconds"].items()))


if __name__ == "__main__":
    main()
