"""Copies that hold only some of their file's rows, after a rotation or an erasure."""

import bz2
import gzip
import json
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from evenhand.ingest.archive.row_removal import write_excerpt
from evenhand.ingest.readers import base, parquet
from evenhand.ingest.readers.files import File
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.storage import Location
from tests.ingest.support import (
    HEADER,
    day_rows,
    erase,
    ingested,
    leniently,
    users,
    utc,
    write,
)

GONE = "987654321"
USERS = [GONE, "1", "2", GONE, GONE, "3"] * 4
ORDERS = [
    {"user": user, "time": 1700000000, "items": [{"item_id": "é"}] * (n % 3), "note": f"by {user}"}
    for n, user in enumerate(USERS)
]
CSV = "Sales\n\nuser;item;time;note\nbroken\n" + "".join(
    f'{user};é;2024-01-31;"by\r\n{user}"\r\n' for user in USERS
)


def as_parquet(**options):
    table = pa.Table.from_pylist([order | {"time": utc("2024-01-31")} for order in ORDERS])
    table = table.set_column(0, "user", table["user"].dictionary_encode())
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, row_group_size=10, **options)
    return buffer.getvalue().to_pybytes()


FILES = {
    "log.csv": CSV.encode(),
    "log.csv.gz": gzip.compress(CSV.encode()),
    "utf-16.csv": CSV.encode("utf-16"),
    "log.jsonl.bz2": bz2.compress("\n".join([*map(json.dumps, ORDERS), "{broken"]).encode()),
    "log.json": json.dumps(ORDERS, indent=1).encode(),
    "ratings.dat": "".join(f"{user}::7::4::1700000000\n" for user in USERS).encode(),
    "mv_1.txt": "".join(
        f"{n}:\n{user},4,2005-09-06\n{user},5,2005-09-07\n" for n, user in enumerate(USERS)
    ).encode(),
    "log.parquet": as_parquet(compression="none"),
    "log.parquet.gz": as_parquet(
        compression="gzip", use_deprecated_int96_timestamps=True, store_schema=False
    ),
}


def opened(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    file = File.at(Location.of(tmp_path / name))
    source = SourceSettings(path=file.path, encoding="utf-16" if "16" in name else None)
    schema = infer_schema(source, "UTC", [file])
    return schema, schema.open(file)


def all_rows(file):
    blocks = (pa.table(rows.columns | {"problem": rows.problem}) for rows in file.read(file.header))
    return [row for block in blocks for row in block.to_pylist()]


@pytest.mark.parametrize("name", FILES)
@mock.patch.object(base, "BLOCK_CHARACTERS", 100)
@mock.patch.object(parquet, "BLOCK_ROWS", 7)
def test_an_excerpt_reads_as_the_kept_rows_and_holds_nothing_else(tmp_path, name):
    schema, file = opened(tmp_path, name)
    user, target = schema.columns["user"], Location.of(tmp_path / "copies/excerpt")

    def keep(rows):
        return pc.not_equal(rows.columns[user], GONE).fill_null(True)

    write_excerpt(file, [user], keep, target)
    kept = [row for row in all_rows(file) if row[user] != GONE]
    assert len(kept) >= 12
    assert all_rows(schema.open(File(file.file.path, target))) == kept
    unpack = {"log.csv.gz": gzip.decompress, "log.jsonl.bz2": bz2.decompress}.get(name, bytes)
    assert GONE.encode() not in unpack(target.read_bytes()).replace(b"\0", b"")


@pytest.mark.parametrize("name", FILES)
def test_an_excerpt_may_be_empty(tmp_path, name):
    schema, file = opened(tmp_path, name)
    target = Location.of(tmp_path / "excerpt")
    write_excerpt(file, schema.names_in(file), lambda rows: pa.repeat(False, len(rows)), target)
    assert all_rows(schema.open(File(file.file.path, target))) == []


@pytest.mark.parametrize("name", ["log.json", "log.parquet"])
def test_an_order_stays_whole_if_one_of_its_rows_does(tmp_path, name):
    schema, file = opened(tmp_path, name)
    target = Location.of(tmp_path / "excerpt")

    def first_row_of_user_2(rows):
        users = rows.columns["user"].to_pylist()
        return pa.array(user == "2" and n == users.index("2") for n, user in enumerate(users))

    write_excerpt(file, ["user"], first_row_of_user_2, target)
    kept = all_rows(schema.open(File(file.file.path, target)))
    assert [row["user"] for row in kept[:2]] == ["2", "2"]
    assert {row["user"] for row in kept} == {"2"}


TIME = 1704103200


def erase_after(result, user):
    result.run.work.delete()
    return erase(result.run.pipeline, user)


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
            {"item": "A", "price": 1.5, "users": ids, "times": [TIME] * len(ids), "notes": ids}
            for ids in (["ann", "erased", "bob"], ["erased"], ["cy"])
        ],
    ),
    "nested": (
        {"user": "batch.user", "item": "batch.items", "time": "time", "value": "price"},
        [
            {"time": TIME, "price": 1.5, "batch": [{"user": u, "items": ["A"]} for u in ids]}
            for ids in (["ann", "erased", "bob"], ["erased"], ["cy"])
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
    assert erase_after(before, "erased") == 2
    after = ingested(log, {"columns": columns})
    assert (users(after), after.events) == (["ann", "bob", "cy"], others)
    assert after.note.counts["rows"] == 5
    assert "'erased'" not in stored_text(home).replace('"', "'")


def test_an_erased_user_leaves_a_record_of_uneven_arrays(tmp_path, home):
    records = line(["ann"], time=[TIME]), line(["bob", "erased"], time=[TIME] * 3)
    columns = {"user": "user", "item": "item", "time": "time"}
    erase_after(leniently(write(tmp_path / "log.jsonl", *records), {"columns": columns}), "erased")
    assert "ann" in stored_text(home)
    assert '"erased"' not in stored_text(home)


def test_a_copy_keeps_the_decimal_mark_that_its_lost_rows_showed(tmp_path):
    rows = ["a;A;2024-01-01;2,5", "b;A;2024-01-01;1.250", "c;A;2024-01-01;1,250"]
    log = write(tmp_path / "log.csv", "user;item;time;value", *rows)
    erase_after(ingested(log), "a")
    assert ingested(log).column("value") == [1250, 1.25]
    write(log, "user;item;time;value", "d;A;2024-01-02;0,5", rows[2])
    assert sorted(ingested(log).column("value")) == [0.5, 1.25, 1250]


@pytest.mark.parametrize("broken", ['{"user": "x", "it', '["x"]'])
def test_a_rotation_that_leaves_only_a_broken_line_stops_nothing(tmp_path, broken):
    log = write(tmp_path / "logs/log.jsonl", line("a"), broken, line("b"))
    leniently(log.parent).run.work.delete()
    log.unlink()
    write(tmp_path / "logs/merged.jsonl", line("a"), line("b"), line("c"))
    result = leniently(log.parent)
    assert (users(result), result.note.counts["rejected"]) == (["a", "b", "c"], 1)
    assert erase_after(result, "x") == 1


def test_an_erasure_does_not_make_a_last_line_look_half_written(tmp_path):
    log = tmp_path / "events.csv"
    log.write_text("\n".join([HEADER, *day_rows(1, 3)]))
    erase_after(ingested(log), "u1x0")
    log.write_text("\n".join([HEADER, *day_rows(2, 2)]))
    assert users(ingested(log)) == ["u1x1", "u1x2", "u2x0", "u2x1"]


def test_an_earlier_log_loses_the_erased_user_and_no_item_of_that_id(tmp_path, home):
    rows = [{"member": user, "item": item, "time": TIME} for user, item in ("78", "97")]
    old = write(tmp_path / "old.jsonl", *map(json.dumps, rows))
    ingested(old).run.work.delete()
    result = ingested(write(tmp_path / "new/log.csv", HEADER, "1,A,2024-01-01"))
    assert erase_after(result, "7") == 1
    assert ingested(old).column("user", "item") == [("9", "7")]
