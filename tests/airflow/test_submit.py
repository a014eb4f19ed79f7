"""What a task asks of spark-submit, for which a script stands in."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import psutil
import pytest

from evenhand.airflow.job import Plan
from evenhand.airflow.operators import JOB_SCRIPT, StagesOperator
from evenhand.airflow.submit import require_connection, spark_master
from evenhand.config.load import load_pipeline
from evenhand.errors import EvenhandError
from evenhand.storage import Location
from tests.support.airflow import write_pipeline


@pytest.fixture
def submit(tmp_path, monkeypatch):
    for folder in ("bin", "jars"):
        (tmp_path / folder).mkdir()
    (tmp_path / "jars" / f"spark-core_2.13-{version('pyspark')}.jar").touch()
    # This Spark has no Ivy to fetch jars with, and none may come from an earlier test's cache.
    (tmp_path / "jars" / "postgresql-42.jar").touch()
    monkeypatch.setenv("EVENHAND_JARS", str(tmp_path / "fetched"))
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", '{"conn_type": "spark", "host": "local[1]"}')

    def run(task, script, *overrides):
        program = tmp_path / "bin" / "spark-submit"
        program.write_text(f"#!{sys.executable}\nimport json, os, subprocess, sys\n{script}")
        program.chmod(0o700)
        pipeline = load_pipeline(write_pipeline(tmp_path), overrides)
        plan = Plan(pipeline=pipeline, id="a", date="2024-01-01", publish=True, force=False)
        return task._submit(plan, Location.of(tmp_path / "plan.json"), str(tmp_path))

    return run


def seen_by_the_job(submit, task, *overrides):
    """Its command line as one text, and its environment."""
    script = (
        "json.dump({'summary': json.dumps([sys.argv, dict(os.environ)])}, open(sys.argv[-1], 'w'))"
    )
    words, variables = json.loads(submit(StagesOperator(task_id=task), script, *overrides).summary)
    return " ".join(words), variables


@pytest.mark.parametrize(
    ("connection", "master"),
    [
        ("spark://127.0.0.1:7077", "spark://127.0.0.1:7077"),
        ('{"conn_type": "spark", "host": "local[2]"}', "local[2]"),
        ('{"conn_type": "generic", "host": "yarn"}', "yarn"),
        ('{"conn_type": "generic", "host": "spark://127.0.0.1:7077"}', "spark://127.0.0.1:7077"),
        (
            '{"conn_type": "spark", "host": "spark://127.0.0.1", "port": 7077}',
            "spark://127.0.0.1:7077",
        ),
    ],
)
def test_the_master_of_a_connection(monkeypatch, connection, master):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", connection)
    assert spark_master(require_connection("cluster")) == master


def test_a_clusters_python_is_the_executors_alone_and_the_driver_has_memory(submit, monkeypatch):
    connection = {"conn_type": "spark", "host": "yarn", "extra": {"queue": "nights"}}
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", json.dumps(connection))
    monkeypatch.setenv("PYSPARK_PYTHON", "/opt/cluster/python")
    command, _ = seen_by_the_job(submit, "train")
    assert f"spark.pyspark.driver.python={sys.executable} " in command
    assert "spark.pyspark.python=/opt/cluster/python " in command
    assert "spark.yarn.queue=nights " in command
    assert "spark.driver.memory=" in command


def test_a_secret_reaches_only_the_job_that_needs_it_and_no_command_line(submit, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_EVENTS", "postgres://reader:s3%40cret@127.0.0.1:5432/shop")
    monkeypatch.setenv("AIRFLOW_CONN_SITE", "redis://:s3%40cret@127.0.0.1:6379?db=2")
    settings = (
        "source={format: jdbc, table: events}",
        "delivery={type: redis, prefix: shop}",
        "schedule={source_connection: events, delivery_connection: site}",
    )
    addresses = {}
    for task in ("ingest", "train", "publish"):
        command, variables = seen_by_the_job(submit, task, *settings)
        assert not re.search("s3(@|%40)cret", command)
        addresses[task] = [variables.get(f"EVENHAND_{x}_URL") for x in ("JDBC", "REDIS")]
    assert addresses == {
        "ingest": ["postgres://127.0.0.1:5432/shop?user=reader&password=s3%40cret", None],
        "train": [None, None],
        "publish": [None, "redis://:s3%40cret@127.0.0.1:6379/2?"],
    }


@pytest.mark.parametrize(
    ("overrides", "master"), [((), "local[1]"), (("spark.master=local[3]",), "local[3]")]
)
def test_the_pipelines_master_overrules_the_connections(submit, overrides, master):
    script = "json.dump({'summary': json.dumps(sys.argv)}, open(sys.argv[-1], 'w'))"
    command = json.loads(submit(StagesOperator(task_id="ingest"), script, *overrides).summary)
    options = dict(zip(command[1:-4:2], command[2:-4:2], strict=True))
    assert (options["--master"], options["--deploy-mode"]) == (master, "client")
    assert (command[-4], command[-2]) == (str(JOB_SCRIPT), "ingest")


def test_a_killed_task_takes_its_driver_along(submit, tmp_path):
    pid, task = tmp_path / "pid", StagesOperator(task_id="publish")
    script = f"subprocess.run(['sh', '-c', 'echo $$ > {pid}; exec sleep 60'])\nsys.exit(1)"
    with ThreadPoolExecutor() as threads:
        job = threads.submit(submit, task, script)
        while not job.done() and not (pid.exists() and pid.read_text()):
            time.sleep(0.02)
        driver = psutil.Process(int(pid.read_text()))
        task.on_kill()
        with pytest.raises(EvenhandError, match="Spark ended early"):
            job.result(timeout=30)
    assert not driver.is_running() or driver.status() == psutil.STATUS_ZOMBIE
