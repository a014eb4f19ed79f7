"""`export`, `show` and `versions`, on a version that the first release wrote.

Never rewrite format1/: it proves that later releases still open what users have stored.
"""

import csv
import json
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from evenhand import storage
from evenhand.airflow.local import Processes
from evenhand.cli.app import app
from evenhand.errors import InputError
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.manifest import GateVerdict
from evenhand.publish.reading import export
from evenhand.publish.targets.delivery import deliver_live_lists
from evenhand.publish.targets.delta import Delta
from evenhand.storage import Location
from tests.support.cluster import BARE, start_s3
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


ORDINARY = ["007", "17850.0", "-5", "+4470", "a-b=c", 'a,"b"\nc', "NA", "null", "é東\\", "1e5"]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1", "-1\n=1"]


def table_of(ids):
    rows = [ids, ids, [1] * len(ids), [-0.1] * len(ids), ["model"] * len(ids)]
    return pa.table(rows, schema=PUBLISHED_SCHEMA)


def exported(folder, name, ids):
    export(table_of(ids).to_batches(4), PUBLISHED_SCHEMA, Location.of(folder / name))
    return folder / name


def test_csv_defuses_formulas_and_leaves_the_rest_as_written(tmp_path):
    with exported(tmp_path, "lists.CSV", ORDINARY + FORMULAS).open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["user", "item", "rank", "score", "source"]
    cells = ORDINARY + [f"'{formula}" for formula in FORMULAS]
    assert rows == [[cell, cell, "1", "-0.1", "model"] for cell in cells]


def test_an_export_says_how_many_cells_it_changed(tmp_path):
    def notes(name, ids):
        return export(table_of(ids).to_batches(), PUBLISHED_SCHEMA, Location.of(tmp_path / name))

    (note,) = notes("lists.csv", ["-Nx3", "plain"])
    assert "apostrophe" in note
    assert "changed: 2" in note
    assert notes("lists.csv", ORDINARY) == notes("lists.parquet", FORMULAS) == []


def test_parquet_and_json_lines_keep_every_id(tmp_path):
    ids = ORDINARY + FORMULAS
    assert pq.read_table(exported(tmp_path, "lists.parquet", ids)) == table_of(ids)
    lines = exported(tmp_path, "lists.jsonl", ids).read_text().splitlines()
    assert [json.loads(line) for line in lines] == [
        {"user": id_, "item": id_, "rank": 1, "score": -0.1, "source": "model"} for id_ in ids
    ]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def failing():
        yield from table_of(["new"]).to_batches()
        raise OSError("No space left on device")

    file = exported(tmp_path, "lists.csv", ["old"])
    with pytest.raises(InputError, match="No space left"):
        export(failing(), PUBLISHED_SCHEMA, Location.of(file))
    assert "old" in file.read_text()
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("name", ["lists.xlsx", "csv", "folder.csv", "file/lists.csv"])
def test_an_unusable_target_is_named(tmp_path, name):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=name):
        exported(tmp_path, name, ["a"])


@pytest.mark.platform
def test_a_large_export_reaches_s3_in_parts_and_delta_is_delivered_there(tmp_path, monkeypatch):
    ids = pa.table({"user": [secrets.token_hex(50) for _ in range(100_000)]})
    with Processes(tmp_path / "logs", BARE) as processes:
        access = start_s3(processes, tmp_path / "s3") | {"AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in access.items():
            monkeypatch.setenv(name, value)
        storage._file_system.cache_clear()
        target = Location.of("s3://shop/out/lists.csv")
        export(ids.to_batches(), ids.schema, target)
        assert target.parent.children() == [target]
        assert target.read_bytes().count(b"\n") == len(ids) + 1
        # S3 ends the tag of a file that came in parts with their number.
        found = boto3.Session().client("s3").head_object(Bucket="shop", Key="out/lists.csv")
        assert found["ETag"].endswith('-2"')

        for number in (1, 2):
            store_version(day(number))
            deliver_live_lists(Delta(path="s3://shop/lists"), store())
        assert (Location.of("s3://shop/lists/_delta_log") / f"{1:020}.json").exists()
    storage._file_system.cache_clear()
