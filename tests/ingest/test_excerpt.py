import bz2
import gzip
import json
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from evenhand.ingest.archive.excerpts import write_excerpt
from evenhand.ingest.readers import base, parquet
from evenhand.ingest.readers.files import File
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.storage import Location
from tests.ingest.support import utc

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
    mapping = infer_schema(source, "UTC", [file])
    return mapping, mapping.open(file)


def all_rows(table):
    blocks = (
        pa.table(rows.columns | {"problem": rows.problem}) for rows in table.read(table.header)
    )
    return [row for block in blocks for row in block.to_pylist()]


@pytest.mark.parametrize("name", FILES)
@mock.patch.object(base, "BLOCK_CHARACTERS", 100)
@mock.patch.object(parquet, "BLOCK_ROWS", 7)
def test_an_excerpt_reads_as_the_kept_rows_and_holds_nothing_else(tmp_path, name):
    mapping, table = opened(tmp_path, name)
    user, target = mapping.columns["user"], Location.of(tmp_path / "copies/excerpt")

    def keep(rows):
        return pc.not_equal(rows.columns[user], GONE).fill_null(True)

    write_excerpt(table, [user], keep, target)
    kept = [row for row in all_rows(table) if row[user] != GONE]
    assert len(kept) >= 12
    assert all_rows(mapping.open(File(table.file.path, target))) == kept
    unpack = {"log.csv.gz": gzip.decompress, "log.jsonl.bz2": bz2.decompress}.get(name, bytes)
    assert GONE.encode() not in unpack(target.read_bytes()).replace(b"\0", b"")


@pytest.mark.parametrize("name", FILES)
def test_an_excerpt_may_be_empty(tmp_path, name):
    mapping, table = opened(tmp_path, name)
    target = Location.of(tmp_path / "excerpt")
    write_excerpt(table, mapping.names_in(table), lambda rows: pa.repeat(False, len(rows)), target)
    assert all_rows(mapping.open(File(table.file.path, target))) == []


@pytest.mark.parametrize("name", ["log.json", "log.parquet"])
def test_an_order_stays_whole_if_one_of_its_rows_does(tmp_path, name):
    mapping, table = opened(tmp_path, name)
    target = Location.of(tmp_path / "excerpt")

    def first_row_of_user_2(rows):
        users = rows.columns["user"].to_pylist()
        return pa.array(user == "2" and n == users.index("2") for n, user in enumerate(users))

    write_excerpt(table, ["user"], first_row_of_user_2, target)
    kept = all_rows(mapping.open(File(table.file.path, target)))
    assert [row["user"] for row in kept[:2]] == ["2", "2"]
    assert {row["user"] for row in kept} == {"2"}
