"""Projects whose homes were written by earlier releases, which are taken from git's history."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from evenhand.dataset.synthetic import synthetic_log

RELEASES = {"0.1": "113b580", "0.2": "01849e0"}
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
# It fails a check and has a rejected row.
ODD_USER = "guest-0007"
# Release 0.2 names it in its warning about a bot.
BOT = "crawler-0001"


@dataclass(frozen=True)
class OldProject:
    """`known` is what the script that wrote the home reports."""

    folder: Path
    pristine: Path
    log: pd.DataFrame
    known: dict
    odd_user: str = ODD_USER
    bot: str = BOT

    def put_back(self):
        """To where it was written, since its files may name that place."""
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.pristine, self.folder)


@pytest.fixture(scope="session")
def project_of_0_1(tmp_path_factory, spark3):
    # That release runs on Spark 3.5 alone.
    return _old_project(tmp_path_factory, "0.1", "write_home_0_1.py", _log(), SETTINGS, spark3)


@pytest.fixture(scope="session")
def project_of_0_2(tmp_path_factory):
    log = _log()
    log = pd.concat([log, log[::5].assign(user=BOT)], ignore_index=True)
    log["event"] = np.random.default_rng(0).choice(["view", "view", "cart", "purchase"], len(log))
    source = {"path": "logs", "columns": SETTINGS["source"]["columns"] | {"type": "event"}}
    settings = SETTINGS | {"source": source}
    return _old_project(tmp_path_factory, "0.2", "write_home_0_2.py", log, settings)


@pytest.fixture(scope="session")
def archive_of_0_2(tmp_path_factory):
    """A project with no versions, whose ingest folder has a copy in each possible state."""
    settings = {"name": "log", "source": {"path": "logs"}}
    return _old_project(tmp_path_factory, "0.2", "write_archive_0_2.py", None, settings)


def _old_project(tmp_path_factory, release, script, log, settings, *libraries):
    scratch = tmp_path_factory.mktemp("upgrade")
    code, folder, known = _code_of(release, scratch), scratch / "project", scratch / "known.json"
    (folder / "logs").mkdir(parents=True)
    (folder / "shop.yaml").write_text(yaml.safe_dump(settings))
    if log is not None:
        _write_log(log, folder / "logs")
    environment = {key: os.environ[key] for key in os.environ if not key.startswith("MLFLOW_TR")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (code, *libraries)))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(script), known],
        cwd=folder,
        env=environment | {"EVENHAND_HOME": str(folder / ".evenhand")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    project = OldProject(folder, scratch / "pristine", log, json.loads(known.read_text()))
    assert Path(project.known["code"]).is_relative_to(code)
    folder.rename(project.pristine)
    return project


def _code_of(release, folder):
    git, commit = ["git", "-C", Path(__file__).parents[2]], RELEASES[release]
    archive = shutil.which("git") and subprocess.run(
        [*git, "archive", commit, "jobs"], capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"this copy lacks git's history, which holds release {release} as {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "jobs"


def _log():
    log = synthetic_log(users=200, items=120, events=5_000, days=20)
    log["user"] = ("shopper-" + log["user"].str[1:].str.zfill(4)).replace("shopper-0007", ODD_USER)
    return log


def _write_log(log, folder):
    for date, day in log.groupby(log["time"].dt.date):
        day.to_csv(folder / f"{date}.csv", index=False, date_format="%Y-%m-%dT%H:%M:%SZ")
    with (folder / "2024-01-03.csv").open("a") as file:
        file.write(f"{ODD_USER},i1,never\n")
