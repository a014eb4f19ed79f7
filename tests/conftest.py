import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from evenhand.spark.settings import SparkSettings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# Each takes about ten minutes, and if it started late, would run alone at the end.
LONGEST_FILES = ("test_up.py", "test_both_sparks.py", "test_tutorial.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda test: test.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    from evenhand.spark.session import start_spark

    small = SparkSettings(master="local[2]", conf={"spark.driver.memory": "3g"})
    log = tmp_path_factory.mktemp("spark") / "spark.log"
    # A process has one JVM, which gets the tables' jars only if a test is going to use them.
    has_tables = any("warehouse" in test.fixturenames for test in request.session.items)
    libraries = ["graphframes", *(["delta", "iceberg", "postgresql"] if has_tables else [])]
    return start_spark("tests", small, log, libraries, short_job=True)


@pytest.fixture(scope="session")
def spark3():
    """The folder that puts a process on Spark 3.5, if it is first on its PYTHONPATH."""
    folder = Path(sys.prefix, "spark3")
    if not folder.exists():
        pytest.skip("Spark 3.5 is not installed beside this one; `make test` does that")
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps every test away from the user's own state and tracking server."""
    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("EVENHAND_TEST_DATA")
    if not folder:
        pytest.skip("EVENHAND_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()
