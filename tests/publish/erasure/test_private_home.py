"""Under the usual umask, nobody else can read what a new home or Spark's scratch folder holds."""

import os
import stat
import sys
from pathlib import Path

import pytest

from evenhand.airflow.local import Processes
from evenhand.home import create_home, private_scratch
from tests.support.ports import free_port
from tests.support.publishing import write_config

COMMANDS = [
    "demo",
    "run shop.yaml",
    "compare shop.yaml",
    "forget shop.yaml ann",
    "audit logs/a.csv --train logs/a.csv --test logs/a.csv",
    "rerank logs/a.csv --train logs/a.csv --to lists.csv",
    "up . --airflow-port {} --mlflow-port {}",
]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.platform
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_new_home_is_private_whichever_command_makes_it(command, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path)
    Path("logs").mkdir()
    Path("logs/a.csv").write_text("user,item,time,rank,score\nann,tea,2024-01-01,1,0.5\n")
    arguments = command.format(free_port(), free_port()).split()
    with Processes(tmp_path / "output", os.environ) as processes:
        processes.start("evenhand", [sys.executable, "-m", "evenhand", *arguments])
        processes.wait_until(lambda: any(home.glob("*")), "The home")
    assert mode(home) == 0o700


def test_an_empty_folder_is_closed_but_a_shared_or_used_one_keeps_its_mode(home):
    home.mkdir()
    assert mode(create_home()) == 0o700
    home.chmod(0o2770)
    assert mode(create_home()) == 0o2770
    home.chmod(0o750)
    (home / "shop").mkdir()
    assert mode(create_home()) == 0o750


def test_spark_shuffles_inside_a_private_folder(spark):
    def shuffle_files():
        return set(private_scratch().glob("blockmgr-*/*/shuffle_*"))

    before, shuffled = shuffle_files(), spark.range(9).repartition(2)
    shuffled.collect()
    assert shuffle_files() - before
    assert mode(private_scratch()) == 0o700
