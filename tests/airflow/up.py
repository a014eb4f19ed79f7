"""Runs `evenhand up`, and watches the processes that it starts."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from mlflow import MlflowClient

from evenhand.publish.mlflow.backend import sqlite_uri
from tests.support.airflow import CHECKOUT, Airflow, eventually, listeners
from tests.support.ports import free_port, listens

EVENHAND = str(Path(sys.executable).with_name("evenhand"))


@dataclass
class Up:
    process: subprocess.Popen
    environment: dict
    home: Path
    airflow_port: int
    mlflow: str
    printed: str = ""
    # What was seen of its processes at each look.
    addresses: set = field(default_factory=set)
    commands: set = field(default_factory=set)
    api_listened_while_scheduling: set = field(default_factory=set)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.airflow_port}"

    @property
    def password(self):
        return json.loads((self.home / "_airflow" / "passwords.json").read_text())["admin"]

    def mlflow_client(self):
        """It reads the store that the server shows, as runs do."""
        return MlflowClient(sqlite_uri(self.home), sqlite_uri(self.home))

    def dag(self, dag_id):
        return Airflow(self.url, self.password, dag_id)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def watch_until(self, condition):
        def look():
            assert self.process.poll() is None, (self.home.parent / "up.txt").read_text()
            family, commands = self.family(), set()
            for process in family:
                with suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()))
            if any("airflow scheduler" in command for command in commands):
                self.api_listened_while_scheduling.add(listens(self.airflow_port))
            self.addresses |= listeners(family)
            self.commands |= commands
            return condition()

        return eventually(look, seconds=2_400)


def up_environment(folder, **variables):
    """With a relative home, and a stray Airflow setting that `up` must not follow."""
    environment = os.environ | variables | {"EVENHAND_HOME": "state"}
    environment.pop("MLFLOW_TRACKING_URI", None)
    environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{folder}/someone-elses.db"
    # For the tests' notifier.
    paths = [os.environ.get("PYTHONPATH"), str(CHECKOUT)]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def evenhand_up(folder, environment):
    airflow, mlflow, printed = free_port(), free_port(), folder / "up.txt"
    command = [EVENHAND, "up", "--airflow-port", str(airflow), "--mlflow-port", str(mlflow)]
    with printed.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
    try:
        up = Up(process, environment, folder / "state", airflow, f"http://127.0.0.1:{mlflow}")
        up.watch_until(lambda: "Ctrl-C" in printed.read_text())
        up.printed = printed.read_text()
        yield up
    finally:
        process.terminate()
        process.wait()
