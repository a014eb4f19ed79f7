"""A real MLflow server on loopback. Import the `server` fixture to use one of each kind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from mlflow import MlflowClient
from mlflow.store.artifact import s3_artifact_repo

from evenhand.airflow.local import Processes
from evenhand.publish.mlflow.backend import home_store_uri
from tests.support.cluster import BARE, start_s3
from tests.support.ports import free_port, listens


@contextmanager
def mlflow_server(home, port, *options):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", home_store_uri(home)]
    command += options or ["--artifacts-destination", str(home / "served")]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=home, env=environment, start_new_session=True)
    try:
        while not listens(port):
            assert server.poll() is None
            time.sleep(0.2)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(params=["mlflow-artifacts:", "s3://shop/"], ids=["proxied", "on S3"])
def server(request, tmp_path, monkeypatch):
    """A client of the server, and how its artifacts' addresses begin."""
    port, options = free_port(), ()
    with Processes(tmp_path / "logs", BARE) as processes:
        if request.param.startswith("s3"):
            variables = start_s3(processes, tmp_path / "s3") | {"AWS_EC2_METADATA_DISABLED": "true"}
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            # boto3 would keep the keys of an earlier test's S3 server, and MLflow its address.
            monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
            s3_artifact_repo._cached_get_s3_client.cache_clear()
            options = ("--no-serve-artifacts", "--default-artifact-root", "s3://shop/mlflow")
        with mlflow_server(tmp_path / "server", port, *options):
            uri = f"http://127.0.0.1:{port}"
            monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
            yield MlflowClient(uri, uri), request.param
