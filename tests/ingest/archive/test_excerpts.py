"""Copies that hold only some of their file's rows, after a rotation or an erasure."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenhand.ingest.archive.commands import erase_from_archive
from evenhand.ingest.erased import ErasedUsers
from tests.ingest.support import HEADER, day_rows, ingested, leniently, users, write

TIME = 1704103200


def erase(found, user):
    found.run.work.delete()
    return erase_from_archive(found.run.pipeline, ErasedUsers.record(found.run.root, [user]))


def line(user, **fields):
    return json.dumps({"user": user, "item": "A", "time": TIME} | fields)


def stored_text(home):
    def text(file):
        content = file.read_bytes()
        return str(pq.read_table(file).to_pylist() if content[:4] == b"PAR1" else content)

    return " ".join(text(file) for file in home.rglob("*") if file.is_file())


SHARED_RECORDS = {
    "parallel": (
        {"user": "users", "item": "item", "time": "times", "value": "price"},
        [
            {"item": "A", "price": 1.5, "users": own, "times": [TIME] * len(own), "notes": own}
            for own in (["ann", "erased", "bob"], ["erased"], ["cy"])
        ],
    ),
    "nested": (
        {"user": "batch.user", "item": "batch.items", "time": "time", "value": "price"},
        [
            {"time": TIME, "price": 1.5, "batch": [{"user": u, "items": ["A"]} for u in own]}
            for own in (["ann", "erased", "bob"], ["erased"], ["cy"])
        ],
    ),
}


@pytest.mark.parametrize("shape", SHARED_RECORDS)
@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
def test_an_erased_user_leaves_a_record_that_others_share(tmp_path, home, name, shape):
    columns, records = SHARED_RECORDS[shape]
    log = write(tmp_path / name, *map(json.dumps, records))
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), log)
    before = ingested(log, {"columns": columns})
    others = [event for event in before.events if event[0] != "erased"]
    assert erase(before, "erased") == {"row": 2}
    after = ingested(log, {"columns": columns})
    assert (users(after), after.events) == (["ann", "bob", "cy"], others)
    assert after.note.counts["rows"] == 5
    assert "'erased'" not in stored_text(home).replace('"', "'")


def test_an_erased_user_leaves_a_record_of_uneven_arrays(tmp_path, home):
    records = line(["ann"], time=[TIME]), line(["bob", "erased"], time=[TIME] * 3)
    columns = {"user": "user", "item": "item", "time": "time"}
    erase(leniently(write(tmp_path / "log.jsonl", *records), {"columns": columns}), "erased")
    assert "ann" in stored_text(home)
    assert '"erased"' not in stored_text(home)


def test_a_copy_keeps_the_decimal_mark_that_its_lost_rows_showed(tmp_path):
    rows = ["a;A;2024-01-01;2,5", "b;A;2024-01-01;1.250", "c;A;2024-01-01;1,250"]
    log = write(tmp_path / "log.csv", "user;item;time;value", *rows)
    erase(ingested(log), "a")
    assert ingested(log).column("value") == [1250, 1.25]
    write(log, "user;item;time;value", "d;A;2024-01-02;0,5", rows[2])
    assert sorted(ingested(log).column("value")) == [0.5, 1.25, 1250]


@pytest.mark.parametrize("broken", ['{"user": "x", "it', '["x"]'])
def test_a_rotation_that_leaves_only_a_broken_line_stops_nothing(tmp_path, broken):
    log = write(tmp_path / "logs/log.jsonl", line("a"), broken, line("b"))
    leniently(log.parent).run.work.delete()
    log.unlink()
    write(tmp_path / "logs/merged.jsonl", line("a"), line("b"), line("c"))
    found = leniently(log.parent)
    assert (users(found), found.note.counts["rejected"]) == (["a", "b", "c"], 1)
    assert erase(found, "x") == {"row": 1}


def test_an_erasure_does_not_make_a_last_line_look_half_written(tmp_path):
    log = tmp_path / "events.csv"
    log.write_text("\n".join([HEADER, *day_rows(1, 3)]))
    erase(ingested(log), "u1x0")
    log.write_text("\n".join([HEADER, *day_rows(2, 2)]))
    assert users(ingested(log)) == ["u1x1", "u1x2", "u2x0", "u2x1"]


def test_an_earlier_log_loses_the_erased_user_and_no_item_of_that_id(tmp_path, home):
    rows = [{"member": user, "item": item, "time": TIME} for user, item in ("78", "97")]
    old = write(tmp_path / "old.jsonl", *map(json.dumps, rows))
    ingested(old).run.work.delete()
    found = ingested(write(tmp_path / "new/log.csv", HEADER, "1,A,2024-01-01"))
    assert erase(found, "7") == {"row": 1}
    assert ingested(old).column("user", "item") == [("9", "7")]
