"""This checkout and the first release, each in an environment of its own."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import Measured, measure
from evenhand.dataset.synthetic import synthetic_log
from evenhand.spark.class_archive import archive_options

FIRST_COMMIT = "113b580"
CHAIN = [{"type": "eqnet", "signal": "pagerank", "lambda": 20}, {"type": "fair"}]
ARCHIVE_SECONDS = 180


@dataclass(frozen=True)
class Release:
    name: str
    programs: Path

    def environment(self, folder: Path) -> dict[str, str]:
        path = f"{self.programs}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "EVENHAND_HOME": str(folder / "home"), "MLFLOW_TRACKING_URI": ""}

    def run(self, folder: Path, config: dict[str, Any], *options: str) -> Measured:
        """One whole `evenhand run`, with its home in `folder`."""
        path = folder / f"{config['name']}.yaml"
        path.write_text(yaml.safe_dump(config))
        arguments = ("-m", "evenhand", "run", str(path), "--json", *options)
        return measure(*arguments, python=str(self.programs / "python"), **self.environment(folder))

    def night(self, config: dict[str, Any]) -> Measured:
        """A run from an empty home."""
        with tempfile.TemporaryDirectory() as folder:
            return self.run(Path(folder), config)

    def warm_up(self) -> None:
        """Does what only the first run after an install has to: fetching jars, and compiling."""
        with tempfile.TemporaryDirectory() as folder:
            synthetic_log().to_csv(log := Path(folder, "log.csv"), index=False)
            self.night({"name": "first", "source": {"path": str(log)}, "rerank": CHAIN})


@cache
def this_checkout() -> Release:
    release = Release("now", Path(sys.executable).parent)
    release.warm_up()
    deadline = time.monotonic() + ARCHIVE_SECONDS
    while "SharedArchiveFile" not in str(archive_options()) and time.monotonic() < deadline:
        time.sleep(2)
    return release


@cache
def first_release() -> Release:
    """It is installed once, from git's history, with the versions that it pinned."""
    folder, uv = Path(sys.prefix, "first-release"), [sys.executable, "-m", "uv", "--quiet"]
    if not (folder / "bin" / "evenhand").exists():
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        with tempfile.TemporaryDirectory() as code:
            archive = subprocess.check_output(["git", "archive", FIRST_COMMIT])
            subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
            options = ["--compile-bytecode", "--constraint", "constraints.txt"]
            install = [*uv, "pip", "install", "--python", folder / "bin" / "python", *options, "."]
            subprocess.run(install, cwd=code, check=True)
    release = Release(FIRST_COMMIT, folder / "bin")
    release.warm_up()
    return release


def ndcg_of(run: Measured) -> float:
    return float(run.result["metrics"]["final"]["ndcg_at_10"])
