"""`export`, `show` and `versions`, on a version that the first release wrote.

Never rewrite format1/: it proves that later releases still open what users have stored.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import InputError
from evenhand.publish.manifest import GateVerdict
from tests.support.publishing import day, store, store_version, write_config

LISTS = """\
user,item,rank,score,source
"007","A",1,0.5,"model"
"007","C",2,0.25,"popular"
"7","'=D",1,0.9,"model"
"7","B",2,-0.5,"model"
"""


@pytest.fixture
def evenhand(home, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format1"), home / "shop")
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path, timezone="Asia/Tokyo")

    def invoke(command, *arguments):
        return CliRunner().invoke(app, [command, config, *arguments], catch_exceptions=False).stdout

    return invoke


def test_export_needs_neither_spark_nor_mlflow(evenhand):
    script = "import sys; sys.modules.update(pyspark=None, mlflow=None); "
    script += "from evenhand.cli.app import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "export", "shop.yaml", "--to", "a.csv"], check=True
    )
    assert Path("a.csv").read_text() == LISTS


def test_export_of_a_date_and_of_the_visitors_list(evenhand):
    store_version(day(2))
    evenhand("export", "--to", "old.csv", "--date", "2024-03-01")
    assert Path("old.csv").read_text() == LISTS
    evenhand("export", "--to", "visitors.csv", "--visitors")
    assert Path("visitors.csv").read_text() == 'item,rank,score,source\n"top",1,0.25,"popular"\n'
    with pytest.raises(InputError, match="no published lists for 2024-03-09"):
        evenhand("export", "--to", "a.csv", "--date", "2024-03-09")


def test_export_keeps_out_of_the_logs(evenhand):
    with pytest.raises(InputError, match="among this pipeline's inputs"):
        evenhand("export", "--to", "logs/monday.csv")
    assert not Path("logs").exists()


def test_show(evenhand):
    lines = [" ".join(line.split()) for line in evenhand("show", "7").splitlines()]
    assert lines == [
        "User 7 has 2 events up to 2024-03-01. The latest:",
        "2024-03-01 21:00 Anvil (A)",
        "2024-03-01 21:00 Old lamp (old)",
        "",
        "# Before re-ranking Published",
        "1 B [red]Drum [2J (=D) new, long tail",
        "2 C B down 1, long tail",
    ]
    assert "gets the list for visitors" in evenhand("show", "07")
    assert "nothing to recommend" in evenhand("show", "all")


def test_a_manifest_without_a_chain_gets_that_of_its_settings(evenhand):
    live = store().live()
    assert "chain" not in live.files.manifest.read_json()
    assert live.manifest.chain == live.manifest.config["rerank"] != []


def test_versions(evenhand):
    (
        store_version(day(2)),
        store_version(day(2)),
        store_version(day(3), gate=GateVerdict(reasons=["The [feed] is dead."])),
    )
    states = [row["state"] for row in json.loads(evenhand("versions", "--json"))]
    assert states == ["refused", "live", "replaced", "published"]
    assert "The [feed] is dead." in evenhand("versions")
