"""The tutorial's commands work in order on the demo's log, and print what it shows."""

import datetime as dt
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from evenhand.dataset.synthetic import write_shop
from evenhand.publish.versions import VersionStore
from evenhand.storage import Location
from tests.airflow.up import evenhand_up
from tests.support.mlflow_views import champion

pytestmark = pytest.mark.platform
TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def commands():
    """Each command, with the lines that the tutorial shows below it."""
    blocks = re.findall(r"```console\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    for step in re.split(r"(?m)^\$ ", "".join(blocks))[1:]:
        command, *shown = step.splitlines()
        yield command, [line for line in shown if line != "…"]


def without_figures(text):
    """Figures vary with the processor and the clock, and a user's last picks with the figures."""
    return " ".join(re.sub(r"\S*\d\S*", "", text).split())


def test_the_tutorial(tmp_path):
    write_shop(tmp_path / ".evenhand" / "_samples" / "shop")
    folder = tmp_path / "tutorial"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "EVENHAND_HOME": "state", "COLUMNS": "100"}
    with ExitStack() as servers:
        for command, shown in commands():
            if command.startswith("evenhand up"):
                up = servers.enter_context(evenhand_up(folder, environment))
                printed = up.printed
                run_in_airflow(up)
            else:
                place = folder if folder.exists() else tmp_path
                done = subprocess.run(
                    command, shell=True, cwd=place, env=environment, capture_output=True, text=True
                )
                assert done.returncode == 0, done.stderr
                printed = done.stdout + done.stderr
            for line in shown:
                if "long tail" not in line:
                    assert without_figures(line) in without_figures(printed), command

    store = VersionStore(Location.of(folder / "state" / "shop"))
    assert str(store.live().date) == "2024-02-10"
    assert champion(up.mlflow_client()) == store.live().name
    assert sorted(store.states(dt.date(2024, 2, 11)).values()) == ["trial", "withdrawn"]


def run_in_airflow(up):
    """What the tutorial has its reader do in the browser."""
    dag = up.dag("evenhand_shop")
    dag.unpause()
    triggered = dag.trigger("2024-02-11T12:00:00Z")
    states = {name: run["state"] for name, run in up.watch_until(dag.finished_runs).items()}
    assert states.pop(triggered) == "success"
    assert list(states.values()) == ["failed"]
