"""Runs whole nights with this checkout's code, or with that of another commit."""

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
from evenhand.spark.jvm_startup_cache import startup_cache_options

CHAIN = [{"type": "eqnet", "signal": "pagerank", "lambda": 20}, {"type": "fair"}]
ARCHIVE_SECONDS = 180


@dataclass(frozen=True)
class Checkout:
    name: str
    code: Path

    def environment(self, folder: Path) -> dict[str, str]:
        return {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.code),
            "EVENHAND_HOME": str(folder / "home"),
            "MLFLOW_TRACKING_URI": "",
        }

    def run(self, folder: Path, config: dict[str, Any], *options: str) -> Measured:
        """One whole `evenhand run`, with its home in `folder`."""
        path = folder / f"{config['name']}.yaml"
        path.write_text(yaml.safe_dump(config))
        arguments = ("-m", "evenhand", "run", str(path), "--json", *options)
        return measure(*arguments, **self.environment(folder))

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
def this_checkout() -> Checkout:
    checkout = Checkout("now", Path(__file__).parents[1] / "jobs")
    checkout.warm_up()
    deadline = time.monotonic() + ARCHIVE_SECONDS
    while "SharedArchiveFile" not in str(startup_cache_options()) and time.monotonic() < deadline:
        time.sleep(2)
    return checkout


def checkouts(against: str | None) -> list[Checkout]:
    """This checkout, after the commit that it is to be timed against, if there is one."""
    if against is None:
        return [this_checkout()]
    folder = Path(sys.prefix, "commits", against)
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", against, "jobs"])
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    other = Checkout(against, folder / "jobs")
    other.warm_up()
    return [other, this_checkout()]


def ndcg_of(run: Measured) -> float:
    return float(run.result["metrics"]["final"]["ndcg_at_10"])
