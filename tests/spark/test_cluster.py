"""The pipeline on a standalone cluster, with its log and its home on S3."""

import itertools
import json
import subprocess
import sys

import pandas as pd
import psutil
import pytest
from graphframes.lib import Pregel
from typer.testing import CliRunner

from evenhand.airflow.local import Processes
from evenhand.cli.app import app
from evenhand.dataset import pagerank
from evenhand.dataset.synthetic import synthetic_log
from evenhand.models.solvers import factorisation
from evenhand.models.solvers.factorisation import DistributedMatrix
from evenhand.pipeline.stages import ingest
from evenhand.storage import Location
from tests.support.airflow import eventually, listeners, with_own_code, write_pipeline
from tests.support.cluster import BARE, Cluster, kill_with_children, start_s3
from tests.support.processes import together

pytestmark = pytest.mark.platform

SETTINGS = {
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 4},
    "rerank": [
        {"type": "eqnet", "signal": "pagerank", "lambda": 10},
        {"type": "shop_code:TailBonus"},
        {"type": "fair", "p": 0.5},
        {"type": "by_model", "model": {"type": "shop_code:AlsoBought"}},
    ],
    "split": {"method": "none"},
}


def run_and_export(config, lists):
    cli = CliRunner()
    done = cli.invoke(app, ["run", str(config), "--json"], catch_exceptions=False)
    assert json.loads(done.stdout)["published"]
    cli.invoke(app, ["export", str(config), "--to", str(lists)], catch_exceptions=False)


def run_and_lose_two_workers(config, log, lists, workers):
    """Works in Spark's rounds, as on a large log. Each worker dies with its cached blocks."""
    Location.of(log).copy_to(Location.of("s3://shop/logs/log.csv"))
    rounds, solve = itertools.count(), DistributedMatrix.round

    def solve_or_kill(*arguments):
        if next(rounds) == 3:
            assert "evenhand.spark.daemon" in kill_with_children(workers.pop())
        return solve(*arguments)

    def rank_and_kill(pregel, rank=Pregel.run):
        ranked = rank(pregel)
        if workers:
            # The ranks now lie in local checkpoints, which Spark cannot make again.
            kill_with_children(workers.pop())
        return ranked

    partitions_at_ingest = []

    def note_partitions(executors, *arguments, read=ingest.ingest_with):
        partitions_at_ingest.append(executors.spark.conf.get("spark.sql.shuffle.partitions"))
        return read(executors, *arguments)

    Pregel.run, ingest.ingest_with = rank_and_kill, note_partitions
    factorisation.ONE_TASK_PAIRS_PER_THREAD, DistributedMatrix.round = 0, solve_or_kill
    pagerank.ONE_TASK_EVENTS_PER_THREAD = 0
    run_and_export(config, lists)
    assert not workers
    assert partitions_at_ingest == ["3"]


def test_a_cluster_that_loses_workers_gives_the_lists_of_local_mode(spark, tmp_path, monkeypatch):
    log = tmp_path / "local" / "log.csv"
    for folder in (log.parent, tmp_path / "submitted"):
        with_own_code(folder)
    config = write_pipeline(log.parent, **SETTINGS)
    synthetic_log(users=300, items=160, events=7_000, days=14).to_csv(log, index=False)
    run_and_export(config, tmp_path / "local.parquet")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Processes(tmp_path / "servers", BARE) as processes:
        access = start_s3(processes, tmp_path / "s3")
        cluster = Cluster(processes, tmp_path)
        servers = [psutil.Process(server.pid) for server in processes.running.values()]
        assert listeners(servers) == {"127.0.0.1"}
        for name, value in access.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("EVENHAND_HOME", "s3://shop/home")
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        source = {"path": "s3://shop/logs", "filter": "user is not null"}
        config = write_pipeline(
            tmp_path / "submitted", **SETTINGS, source=source, spark={"master": cluster.url}
        )
        call = (
            config,
            log,
            tmp_path / "cluster.parquet",
            [cluster.pid(f"worker-{n}") for n in (1, 2)],
        )
        assert together((run_and_lose_two_workers, *call)) == [0]
        eventually(lambda: cluster.status()["aliveworkers"] == 1)
        show = [sys.executable, "-m", "evenhand", "show", config, "u1"]
        assert "u1" in subprocess.run(show, check=True, capture_output=True, text=True).stdout

    local, on_cluster = (pd.read_parquet(tmp_path / f"{n}.parquet") for n in ("local", "cluster"))
    pd.testing.assert_frame_equal(on_cluster, local, rtol=1e-4)
    secret = access["AWS_SECRET_ACCESS_KEY"].encode()
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".jar"]
    assert [path.name for path in written if secret in path.read_bytes()] == ["s3.json"]
