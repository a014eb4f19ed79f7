import csv
import json
import secrets

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand import storage
from evenhand.airflow.local import Processes
from evenhand.errors import InputError
from evenhand.publish.export import export
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
)
from evenhand.publish.targets.delta import Delta
from evenhand.storage import Location
from tests.support.cluster import BARE, start_s3
from tests.support.publishing import day, store, store_version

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
