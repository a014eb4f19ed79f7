"""A project whose home was written by release 0.1 itself, which is taken from git's history."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import yaml

from evenhand.logs.synthetic import synthetic_log

FIRST_RELEASE = "113b580"
SETTINGS = {
    "name": "shop",
    "source": {"path": "logs", "columns": {"user": "user", "item": "item", "time": "time"}},
    "model": {"type": "als", "factors": 8, "l2": 5, "iterations": 3},
    "rerank": [{"type": "eqnet", "signal": "popcount", "lambda": 10}],
    "spark": {"master": "local[2]", "conf": {"spark.driver.memory": "2g"}},
    "validation": {
        "checks": [
            {
                "type": "expect_column_values_to_match_regex",
                "kwargs": {"column": "user", "regex": "^shopper"},
                "severity": "warning",
            }
        ]
    },
}


@dataclass(frozen=True)
class OldProject:
    """`known` is what `write_home.py` reports. `odd_user` fails a check and has a rejected row."""

    folder: Path
    pristine: Path
    log: pd.DataFrame
    known: dict
    odd_user: str

    def put_back(self):
        """To where it was written, since its files may name that place."""
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.pristine, self.folder)


@pytest.fixture(scope="session")
def old_project(tmp_path_factory, spark3):
    scratch, odd_user = tmp_path_factory.mktemp("upgrade"), "guest-0007"
    code, folder, known = _first_release(scratch), scratch / "project", scratch / "known.json"
    log = _write_project(folder, odd_user)
    environment = {name: x for name, x in os.environ.items() if not name.startswith("MLFLOW_TR")}
    # That release runs on Spark 3.5 alone.
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (code, spark3)))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("write_home.py"), known],
        cwd=folder,
        env=environment | {"EVENHAND_HOME": str(folder / ".evenhand")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    project = OldProject(folder, scratch / "pristine", log, json.loads(known.read_text()), odd_user)
    assert Path(project.known["code"]).is_relative_to(code)
    folder.rename(project.pristine)
    return project


def _first_release(folder):
    git = ["git", "-C", Path(__file__).parents[2]]
    archive = shutil.which("git") and subprocess.run(
        [*git, "archive", FIRST_RELEASE, "jobs"], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"this copy lacks git's history, which holds release 0.1 as {FIRST_RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "jobs"


def _write_project(folder, odd_user):
    log = synthetic_log(users=200, items=120, events=5_000, days=20)
    log["user"] = ("shopper-" + log["user"].str[1:].str.zfill(4)).replace("shopper-0007", odd_user)
    (folder / "logs").mkdir(parents=True)
    for date, day in log.groupby(log["time"].dt.date):
        day.to_csv(folder / "logs" / f"{date}.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    with (folder / "logs" / "2024-01-03.csv").open("a") as file:
        file.write(f"{odd_user},i1,never\n")
    (folder / "shop.yaml").write_text(yaml.safe_dump(SETTINGS))
    return log
