"""What a task asks of spark-submit, for which a script stands in."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook

from evenhand.airflow.connections import spark_master
from evenhand.airflow.operators import JOB, StagesOperator
from evenhand.airflow.plan import Plan
from evenhand.config.load import load_pipeline
from evenhand.errors import EvenhandError
from evenhand.storage import Location
from tests.platform.support import write_pipeline


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", '{"conn_type": "spark", "host": "local[1]"}')

    def run(task, script, *overrides):
        program = tmp_path / "spark-submit"
        program.write_text(f"#!{sys.executable}\nimport json, subprocess, sys\n{script}")
        program.chmod(0o700)
        pipeline = load_pipeline(write_pipeline(tmp_path), overrides)
        plan = Plan(pipeline=pipeline, id="a", date="2024-01-01", publish=True, force=False)
        return task._submit(plan, Location.of(tmp_path / "plan.json"), str(tmp_path))

    return run


@pytest.mark.parametrize(
    "connection",
    [
        "spark://127.0.0.1:7077",
        '{"conn_type": "spark", "host": "local[2]"}',
        '{"conn_type": "spark", "host": "yarn"}',
        '{"conn_type": "spark", "host": "spark://127.0.0.1", "port": 7077}',
    ],
)
def test_the_settings_are_made_for_the_master_that_the_hook_uses(monkeypatch, connection):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", connection)
    assert spark_master("cluster") == SparkSubmitHook(conn_id="cluster")._connection["master"]


@pytest.mark.parametrize(
    ("overrides", "master"), [((), "local[1]"), (("spark.master=local[3]",), "local[3]")]
)
def test_the_pipelines_master_overrules_the_connections(submit, overrides, master):
    script = "json.dump({'summary': json.dumps(sys.argv)}, open(sys.argv[-1], 'w'))"
    command = json.loads(submit(StagesOperator(task_id="ingest"), script, *overrides).summary)
    options = dict(zip(command[1:-4:2], command[2:-4:2], strict=True))
    assert (options["--master"], options["--deploy-mode"]) == (master, "client")
    assert (command[-4], command[-2]) == (str(JOB), "ingest")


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
