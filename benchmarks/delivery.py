"""Delivers a million lists to Redis, in turns with `redis-cli --pipe` loading the same ones."""

import datetime as dt
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import redis

from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.manifest import GateVerdict, Manifest
from evenhand.publish.targets.delivery import deliver_live_lists
from evenhand.publish.targets.redis import Redis, hash_fields
from evenhand.publish.versions import VersionStore
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings
from evenhand.spark.tasks import Workers
from evenhand.storage import Location
from tests.support.ports import free_port

USERS, K, ITEMS, PARTS, TURNS = 1_000_000, 10, 20_000, 4, 3


def store_with_lists(folder: Path) -> VersionStore:
    store, now, random = (
        VersionStore(Location.of(folder / "shop")),
        dt.datetime.now(dt.UTC),
        np.random.default_rng(0),
    )
    ids = dict.fromkeys(("run_id", "mlflow_experiment", "mlflow_run", "code_version"), "0")
    empty = {
        "config": {},
        "input_files": [],
        "counts": {},
        "metrics": {},
        "seconds": {},
        "warnings": [],
    }
    manifest = Manifest(
        date=now.date(),
        started=now,
        written=now,
        pipeline="shop",
        publish=True,
        force=False,
        gate=GateVerdict(),
        **ids,
        **empty,
    )
    files = store.files(manifest)
    for number, users in enumerate(np.array_split(np.arange(USERS), PARTS)):
        rows = len(users) * K
        columns = [
            pa.array(np.repeat(users, K)).cast(pa.string()),
            pa.array(random.integers(ITEMS, size=rows)).cast(pa.string()),
            np.tile(np.arange(1, K + 1, dtype=np.int32), len(users)),
            random.random(rows, np.float32),
            pa.repeat("model", rows),
        ]
        table = pa.table(columns, schema=PUBLISHED_SCHEMA)
        (files.lists / f"part-{number}.parquet").write_table(table)
    files.visitors.write_table(table.drop_columns("user")[:K])
    manifest.write(files.manifest)
    return store


def write_commands(store: VersionStore, file: Path) -> None:
    """One HSET for each list, in Redis's own protocol, so `redis-cli` only has to send them."""
    with file.open("wb") as commands:
        for fields in (
            some for part in store.require_published().files.parts() for some in hash_fields(part)
        ):
            for key, value in zip(fields[::2], fields[1::2], strict=True):
                commands.write(
                    b"*4\r\n$4\r\nHSET\r\n$10\r\nshop:lists\r\n$%d\r\n%s\r\n$%d\r\n%s\r\n"
                    % (len(key), key, len(value), value)
                )


def measure(folder: Path, port: int) -> dict[str, list[float]]:
    store, target = store_with_lists(folder), Redis(prefix="shop")
    address = os.environ[target.url_env] = f"redis://127.0.0.1:{port}"
    write_commands(store, folder / "commands")
    workers = Workers(start_spark("delivery benchmark", SparkSettings(), folder / "spark.log"))
    # In a run, the executors' Python is long started by the time of delivery.
    workers.map(abs, range(PARTS))

    def pipe() -> None:
        with (folder / "commands").open("rb") as commands:
            command = ["redis-cli", "-h", "127.0.0.1", "-p", str(port), "--pipe"]
            subprocess.run(command, stdin=commands, check=True, capture_output=True)

    contenders = {
        "redis-cli --pipe": pipe,
        "Evenhand": lambda: deliver_live_lists(target, store, workers=workers),
        "Evenhand without Spark, as in a rollback": lambda: deliver_live_lists(target, store),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    client = redis.Redis.from_url(address)
    for name, load in [*contenders.items()] * TURNS:
        client.flushall()
        started = time.perf_counter()
        load()
        seconds[name].append(time.perf_counter() - started)
        assert client.hlen("shop:lists") >= USERS
    print(f"{client.memory_usage('shop:lists') / 1e6:.0f} MB in Redis")
    return seconds


def main() -> None:
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            seconds = measure(Path(folder), port)
        finally:
            server.kill()
    medians = {name: statistics.median(turns) for name, turns in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians['redis-cli --pipe']:.2f} times")


if __name__ == "__main__":
    main()
