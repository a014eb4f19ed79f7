"""Runs docker/compose.yaml's own commands, settings and health checks as plain processes.

It is too slow for every change, so name it: `pytest tests/airflow/check_topology.py`.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
import yaml
from mlflow import MlflowClient

from evenhand.airflow.local import Processes
from evenhand.dataset.synthetic import synthetic_log
from tests.support.airflow import CHECKOUT, Airflow, eventually, listeners, write_pipeline
from tests.support.mlflow_views import champion
from tests.support.ports import free_port
from tests.support.postgres import postgres  # noqa: F401

SHOP = {
    "model": {"type": "als", "factors": 4, "iterations": 2},
    "rerank": [{"type": "eqnet", "signal": "pagerank", "lambda": 10}],
    "delivery": {"table": "shop_lists"},
    "schedule": {"cron": None, "retries": 0},
    "compare": {"rerank": [{"type": "eqnet", "signal": "pagerank", "lambda": [20, 5]}]},
}


def services_on_this_machine(folder, database, ports):
    """Every host becomes loopback, every port a free one, and every volume a folder."""
    text = (CHECKOUT / "docker" / "compose.yaml").read_text()
    for pattern, replacement in {
        r"\$\{POSTGRES_PASSWORD.*?\}": f"'{database.password}'",
        r"\$\{AIRFLOW_PASSWORD.*?\}": f"'{database.password[::-1]}'",
        r"(?<=: )\$\{SPARK_WORKER_CORES.*?\}": "'1'",
        r"\$\{SPARK_WORKER_CORES.*?\}": "1",
        r"\$\{\w+:-(.*?)\}": r"\1",
        r"\$\$": "$",
        r"evenhand@postgres:5432": f"shop@127.0.0.1:{database.port}",
        r"(?<=//)(airflow-api|mlflow|spark-master)|(?<=--host )\S+(?= )": "127.0.0.1",
        r"\b(5000|7077|8080|8081)\b": lambda port: str(ports[port[0]]),
        r"/tmp/spark-work|/state|/opt/evenhand/conf": lambda path: f"{folder}{path[0]}",
        r"(?<= )/opt/evenhand": str(CHECKOUT),
    }.items():
        text = re.sub(pattern, replacement, text)
    services = yaml.safe_load(text)["services"]
    worker = json.dumps(services.pop("spark-worker"))
    for name in ("spark-worker-1", "spark-worker-2"):
        own = re.sub(r"\b8082\b", str(free_port()), worker).replace("spark-work ", f"{name} ")
        services[name] = json.loads(own)
    return services


@pytest.mark.platform
def test_both_dags_run_on_the_compose_files_topology(tmp_path, postgres):  # noqa: F811
    for statement in (CHECKOUT / "docker" / "databases.sql").read_text().splitlines():
        with psycopg.connect(postgres.url, autocommit=True) as connection:
            connection.execute(statement)
    conf = tmp_path / "opt" / "evenhand" / "conf"
    write_pipeline(conf, **SHOP)
    synthetic_log(users=200, items=96, events=4_000, days=14).to_csv(conf / "log.csv", index=False)
    (tmp_path / "state" / "airflow").mkdir(parents=True)
    ports = {port: free_port() for port in ("5000", "7077", "8080", "8081")}
    services = services_on_this_machine(tmp_path, postgres, ports)
    image = {
        name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")
    } | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def is_healthy(service):
        _, *check = service["healthcheck"]["test"]
        done = subprocess.run(check, env=image | service["environment"], capture_output=True)
        return done.returncode == 0

    with Processes(tmp_path / "logs", image) as processes:

        def bring_up(*names):
            for name in names:
                command = shlex.split(services[name]["command"])
                processes.start(name, command, **services[name]["environment"])
            for name in names:
                processes.wait_until(lambda name=name: is_healthy(services[name]), name)

        init = services["airflow-init"]
        processes.run("airflow-init", shlex.split(init["command"]), **init["environment"])
        bring_up("mlflow", "spark-master", "airflow-api", "airflow-dag-processor")
        bring_up("spark-worker-1", "spark-worker-2", "airflow-scheduler")

        for dag in ("evenhand_shop", "evenhand_shop.compare"):
            airflow = Airflow(f"http://127.0.0.1:{ports['8080']}", postgres.password[::-1], dag)
            airflow.unpause()
            run_id = airflow.trigger("2024-01-14T00:00Z")
            assert eventually(airflow.finished_runs, 1_800)[run_id]["state"] == "success"
            assert all(airflow.task(run_id, "plan", "/links")["extra_links"].values())

        with psycopg.connect(postgres.url, dbname="lists") as connection:
            ((version,),) = connection.execute("SELECT version FROM evenhand_live")
        mlflow = f"http://127.0.0.1:{ports['5000']}"
        assert champion(MlflowClient(mlflow, mlflow)) == version
        cluster = httpx.get(f"http://127.0.0.1:{ports['8081']}/json/", trust_env=False).json()
        assert (cluster["aliveworkers"], len(cluster["completedapps"])) == (2, 7)
        assert listeners(psutil.Process().children(recursive=True)) == {"127.0.0.1"}
