"""How `evenhand run` ends when the machine, not the log, is at fault."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from evenhand.cli.app import main
from evenhand.pipeline import night, session
from tests.ingest.support import HEADER, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the exit status, and what was printed besides progress."""
    write(tmp_path / "log.csv", HEADER, "u,A,2024-01-31")
    config = write(tmp_path / "shop.yaml", "name: shop", "source: {path: log.csv}")
    monkeypatch.setattr(sys, "argv", ["evenhand", "run", str(config)])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run():
        with pytest.raises(SystemExit) as ended:
            main()
        lines = "".join(capsys.readouterr()).splitlines()
        return ended.value.code, [line for line in lines if not line.startswith("[")]

    return run


@pytest.fixture
def on_spark(spark, monkeypatch):
    monkeypatch.setattr(session, "start_spark_for", lambda _: spark)


def test_a_home_that_cannot_be_written(run, home):
    home.write_text("a file")
    status, (message,) = run()
    assert status == 2
    assert str(home) in message
    assert "EVENHAND_HOME" in message


@pytest.mark.usefixtures("on_spark")
def test_a_failed_task_gives_its_cause_and_keeps_its_trace_aside(run, monkeypatch):
    def ingest(spark, _):
        spark.sql("select raise_error('no room at s3://me:hunter2@bucket')").collect()

    monkeypatch.setattr(night, "ingest", ingest)
    status, (message,) = run()
    trace = Path(re.search(r"details are in (.+)\.$", message)[1]).read_text()
    assert status == 1
    assert re.match(r"The stage `ingest` failed \(\w*RuntimeException: no room at", message)
    assert "Traceback" in trace
    assert "hunter2" not in message + trace


@pytest.mark.usefixtures("on_spark")
@pytest.mark.parametrize(
    ("function", "stage"),
    [("remove_expired", "ingest"), ("ingest", "ingest"), ("check_before_training", "validate")],
)
def test_an_interruption_names_the_stage(run, monkeypatch, function, stage):
    interrupted = mock.Mock(side_effect=KeyboardInterrupt, __name__=function)
    monkeypatch.setattr(night, function, interrupted)
    status, (message,) = run()
    assert status == 1
    assert f"Interrupted at `{stage}`" in message


def test_file_names_do_not_depend_on_the_locale(tmp_path):
    write(tmp_path / "logs/März 商.csv", HEADER, "u,A,2024-01-31")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "evenhand", "init", "logs"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ascii_only, check=True)
    assert "user: user" in (tmp_path / "logs.yaml").read_text()
