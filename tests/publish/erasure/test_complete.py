"""Exit status 0 of `evenhand forget` means that the user is gone, and stays out."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from evenhand.errors import EvenhandError, InputError
from tests.ingest.support import ingested, users, write_day
from tests.publish.erasure.support import ANN, invoke, night
from tests.support.id_search import holders
from tests.support.publishing import shop, write_config

# Stands in for a run: it spills an id where Spark would, says so, and waits.
SPILLING = """
import sys
from evenhand.home import private_scratch
(private_scratch() / sys.argv[1]).mkdir()
(private_scratch() / sys.argv[1] / "shuffle.data").write_text(sys.argv[1])
print(flush=True)
input()
"""


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def config(tmp_path, logs):
    return write_config(tmp_path, source={"path": str(logs)})


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files, of this process and of those that it starts."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@contextmanager
def running(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            os.kill(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("typed", "written"),
    [("17042", "17042.0"), ("17042.0", "17042"), ("17042", "17042.00"), (" 17042", "17042")],
)
def test_a_user_is_erased_and_stays_out_in_every_spelling(config, logs, home, typed, written):
    write_day(logs, 1, f"{written},A", "170420,A")
    ingested(logs, name="shop")
    assert invoke("forget", config, typed).exit_code == 0
    assert holders(home, f"{written},") == []

    write_day(logs, 2, "17042,B", "17042.0,B", "017042,B", "17042.5,B")
    assert users(ingested(logs, name="shop")) == ["017042", "17042.5", "170420"]


def test_a_user_is_erased_after_the_record_of_another_was_lost(config, logs, home):
    write_day(logs, 1, "first-user,A", "second-user,A", "third-user,A")
    ingested(logs, name="shop")
    assert invoke("forget", config, "first-user").exit_code == 0
    ingested(logs, name="shop")
    shutil.rmtree(home / "shop" / "erased")

    assert invoke("forget", config, "second-user").exit_code == 0
    assert holders(home, "second-user") == []
    assert users(ingested(logs, name="shop")) == ["third-user"]


def test_the_scratch_files_of_a_killed_run_go_and_those_of_a_living_one_stay(
    config, logs, temporary
):
    write_day(logs, 1, f"{ANN},A", "bob,A")
    ingested(logs, name="shop")
    with running(SPILLING, "living-user"):
        with running(SPILLING, "earlier-user"):
            pass
        with running(SPILLING, ANN):
            assert holders(temporary, "earlier-user") == []
        assert holders(temporary, ANN)
        assert invoke("forget", config, ANN).exit_code == 0
        assert holders(temporary, ANN) == []
        assert holders(temporary, "living-user")


def test_the_shared_scratch_folder_of_the_last_release_goes_once_no_jvm_uses_it(
    config, logs, temporary
):
    write_day(logs, 1, f"{ANN},A", "bob,A")
    ingested(logs, name="shop")
    shared = temporary / f"evenhand-spark-{os.geteuid()}"
    shared.mkdir()
    (shared / "shuffle.data").write_text(ANN)
    (temporary / "evenhand-crash.log").write_text(f"KeyError: {ANN}\n")
    with running("print(flush=True); input()", f"-Djava.io.tmpdir={shared}"):
        invoke("forget", config, ANN)
        assert shared.exists()
    invoke("forget", config, ANN)
    assert holders(temporary, ANN) == []


def test_a_home_that_does_not_hold_the_pipeline_is_no_success(config, logs):
    for _ in range(2):
        error = invoke("forget", config, ANN).exception
        assert type(error) is InputError
        assert "EVENHAND_HOME" in str(error)
    # If it is the right home after all, its first run heeds the request.
    write_day(logs, 1, f"{ANN},A", "bob,A")
    assert users(ingested(logs, name="shop")) == ["bob"]


def test_runs_in_an_mlflow_store_that_is_not_named_are_no_success(
    config, tmp_path, empty_mlflow_store, monkeypatch
):
    elsewhere = shutil.copy(empty_mlflow_store, tmp_path / "team.db")
    with monkeypatch.context() as nightly:
        nightly.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{elsewhere}")
        night(1)
        assert invoke("forget", config, "7").exit_code == 0
    error = invoke("forget", config, ANN).exception
    assert type(error) is EvenhandError
    assert "MLFLOW_TRACKING_URI" in str(error)


def test_an_id_that_stays_in_recorded_settings_is_no_success(client, config):
    night(1, shop(source={"path": "/logs", "filter": f"user <> '{ANN}' and price < 10000"}))
    assert invoke("forget", config, "10000").exit_code == 0
    _, versions, mlflow = str(invoke("forget", config, ANN).exception).splitlines()
    assert "source.filter" in versions
    assert "mlflow gc" in mlflow
    assert ANN not in versions + mlflow
