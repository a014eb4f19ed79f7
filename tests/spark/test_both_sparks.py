"""Spark 3.5 gives the lists that the installed Spark does, and opens the first release's home."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from evenhand.dataset.synthetic import synthetic_log
from tests.ingest.sources.conftest import database, postgres, warehouse  # noqa: F401
from tests.support.airflow import CHECKOUT, write_pipeline
from tests.support.warehouse import rows_of
from tests.upgrade.conftest import project_of_0_1  # noqa: F401

pytestmark = pytest.mark.platform

# A graph this small would not go to GraphFrames by itself.
ON_GRAPHFRAMES = (
    "from evenhand.dataset import pagerank; pagerank.ONE_TASK_EVENTS_PER_THREAD = 0\n"
    "from evenhand.cli.app import main; main()"
)


def evenhand(*arguments, home, path=None):
    variables = {"EVENHAND_HOME": str(home)}
    if path:
        variables["PYTHONPATH"] = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", ON_GRAPHFRAMES, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_a_whole_run_on_tables_gives_the_same_lists_on_both(warehouse, spark3, tmp_path):  # noqa: F811
    log = synthetic_log(users=150, items=96, events=3_000, days=14)
    items = [(item, item[-1]) for item in sorted(set(log["item"]))]
    warehouse.append("iceberg", items, "items", "item string, category string")
    config = write_pipeline(
        tmp_path,
        source=warehouse.append("delta", rows_of(log)) | {"filter": "kind <> 'view'"},
        items={"format": "iceberg", "path": "lake/shop/items"},
        model={"type": "als", "factors": 8, "l2": 5, "iterations": 3},
        rerank=[{"type": "eqnet", "signal": "pagerank", "lambda": 10}, {"type": "fair", "p": 0.5}],
        popularity={"pagerank": {"damping": 0.5}},
        split={"method": "none"},
    )
    for name, path in (("installed", None), ("3.5", spark3)):
        evenhand("run", config, home=tmp_path / name, path=path)
        evenhand("export", config, "--to", tmp_path / f"{name}.parquet", home=tmp_path / name)
    lists = [pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("installed", "3.5")]
    pd.testing.assert_frame_equal(*lists, rtol=1e-4)
    written_by = next((tmp_path / "3.5").rglob("users/*.parquet")).read_bytes()
    assert b"org.apache.spark.version\x18\x063.5." in written_by


def test_every_source_and_target_works_on_spark_3(spark3, tmp_path):
    """Those tests run on the installed Spark by themselves."""
    path = os.pathsep.join([str(spark3), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--basetemp",
            tmp_path / "tests",
            "-p",
            "no:cacheprovider",
            "tests/ingest/sources/test_sources_and_targets.py",
        ],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    written_by = next((tmp_path / "tests").rglob("users/*.parquet")).read_bytes()
    assert b"org.apache.spark.version\x18\x063.5." in written_by


def test_the_first_releases_home_goes_on_under_spark_3(project_of_0_1, spark3):  # noqa: F811
    project_of_0_1.put_back()
    config, place = (
        project_of_0_1.folder / "shop.yaml",
        {"home": project_of_0_1.folder / ".evenhand"},
    )
    before = json.loads(evenhand("versions", config, "--json", **place, path=spark3))
    night = json.loads(
        evenhand("run", config, "--date", "2024-01-20", "--json", **place, path=spark3)
    )
    assert len(before) == len(project_of_0_1.known["versions"])
    assert night["published"]
    assert night["counts"]["events"] == len(project_of_0_1.log)
