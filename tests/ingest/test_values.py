"""Numbers and ids, from text and from typed columns."""

import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.cli.lists import show
from evenhand.ingest.readers.times import read_times
from evenhand.ingest.readers.values import as_ids, as_numbers, as_text
from evenhand.publish.files import VersionFiles
from evenhand.publish.reading import similar_user_ids
from evenhand.storage import Location
from tests.ingest.support import HEADER, ingested, leniently, write


@given(st.lists(st.text("0123456789-/.,:+ eTZ٣", max_size=24)))
def test_no_text_makes_a_parser_raise(texts):
    column = pa.array(texts, pa.string())
    assert len(read_times(column, None, "Europe/Paris")) == len(as_numbers(column)) == len(texts)


@pytest.mark.parametrize(
    ("text", "decimal", "number"),
    [
        ("12,5", None, 12.5),
        ("12.5", ",", 12.5),
        ("1.234,5", None, 1234.5),
        ("1,234.5", None, 1234.5),
        ("1\u00a0234,5", None, 1234.5),
        ("0,125", None, 0.125),
        ("−2.5e1", None, -25),
        ("(2.5)", None, -2.5),
        ("1.234,5-", None, -1234.5),
        ("1,234", None, None),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("NaN", None, None),
        ("1e999", None, None),
        ("$5", None, None),
    ],
)
def test_numbers(text, decimal, number):
    assert as_numbers(pa.array([text]), decimal).to_pylist() == [number]


def test_ids_that_pandas_made_floats_are_whole_again():
    ids = pa.array([17850.0, float("nan"), 1e15, 0.5])
    assert as_text(ids).to_pylist() == ["17850", None, "1000000000000000", "0.5"]


def parquet(path, users, compression="snappy", **more):
    rest = {"item": ["A"] * len(users), "time": [1700000000] * len(users)}
    pq.write_table(pa.table({"user": users} | rest | more), path, compression=compression)
    return path


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        (pa.array([b"alice", b"\xff"]), ["alice", "ff"]),
        (pa.array([b"alice", b"\xff"]).view(pa.string()), ["alice", "ff"]),
        (pa.array([17850, 0, Decimal("1.5")], pa.decimal128(38, 9)), ["17850", "0", "1.5"]),
        (pa.array([10**30], pa.decimal128(38, 0)), [str(10**30)]),
        (pa.array([b"a" * 16], pa.uuid()), [str(uuid.UUID(bytes=b"a" * 16))]),
    ],
    ids=["binary", "invalid text", "decimal", "long decimal", "uuid"],
)
def test_typed_ids(tmp_path, users, expected):
    assert ingested(parquet(tmp_path / "log.parquet", users)).column("user") == expected


@given(
    st.lists(st.binary(max_size=3), min_size=1).map(pa.array)
    | st.lists(st.decimals(-1000, 1000, places=9), min_size=1).map(
        lambda values: pa.array(values, pa.decimal128(38, 9))
    )
)
def test_an_ids_text_depends_on_its_value_alone(column):
    alone = [as_ids(column[n : n + 1])[0].as_py() for n in range(len(column))]
    assert as_ids(column).to_pylist() == alone


@pytest.mark.parametrize(("kind", "bits"), [(pa.float64(), 53), (pa.float32(), 24)])
def test_floats_that_may_have_merged_ids_are_rejected(tmp_path, kind, bits):
    users = pa.array([2.0**bits - 1, 2.0**bits], kind)
    result = leniently(parquet(tmp_path / "log.parquet", users))
    assert result.column("user") == [str(2**bits - 1)]
    assert "user is a float too large to be exact" in result.rejected[0]["reason"]


def test_typed_numbers_ignore_the_decimal_mark(tmp_path):
    ratings = pa.array([Decimal("4.5")], pa.decimal128(6, 3))
    parquet(write(tmp_path / "logs/a.parquet"), ["a"], rating=ratings)
    start = '{"item": "A", "time": 1700000000, "user": '
    write(
        tmp_path / "logs/b.jsonl",
        start + '"b", "rating": 4.500}',
        start + '"c", "rating": "4.500"}',
    )
    result = ingested(tmp_path / "logs", {"decimal": ","})
    assert dict(result.column("user", "value")) == {"a": 4.5, "b": 4.5, "c": 4500}


def test_an_id_with_a_nul_is_rejected(tmp_path):
    rows = ["u\0,A,2024-01-31", "u,A\0B,2024-01-31", "u,A,2024-01-31"]
    items = {"path": str(write(tmp_path / "items.csv", "id,title", "A,a", "B\0,b"))}
    result = leniently(write(tmp_path / "log.csv", HEADER, *rows), items=items)
    assert result.column("user", "item") == [("u", "A")]
    reasons = [row["reason"] for row in result.rejected]
    assert reasons == [f"{name} holds a NUL character" for name in ("user", "item")]
    assert result.note.counts["rejected_items"] == 1


def test_whole_ids_lose_their_point_in_the_named_column_only(tmp_path):
    rows = (f"{user},1.0,2024-01-31" for user in ("17.0", "17", "007.00", "1.5", "v1.0"))
    result = ingested(write(tmp_path / "log.csv", HEADER, *rows), {"whole_ids": ["user"]})
    assert result.column("user") == ["17", "17", "007", "1.5", "v1.0"]
    assert set(result.column("item")) == {"1.0"}


def test_parquet_whose_name_tells_its_inner_compression(tmp_path):
    assert ingested(parquet(tmp_path / "log.parquet.gz", ["u"], "gzip")).column("user") == ["u"]


@pytest.mark.parametrize(
    ("typed", "near"),
    [("17850", ["17850.0"]), ("12.0", ["12"]), ("7", ["007"]), ("ab", ["AB"]), ("1785", [])],
)
def test_an_unknown_id_leads_to_its_near_spellings(tmp_path, typed, near):
    files = VersionFiles(Location.of(tmp_path))
    (files.users / "0.parquet").write_table(pa.table({"user": ["17850.0", "12", "007", "AB"]}))
    assert similar_user_ids(files, typed) == near


def test_show_suggests_the_near_id(tmp_path, home, capsys):
    shutil.copytree(Path(__file__).parents[1] / "publish/format1", home / "shop")
    show(write(tmp_path / "shop.yaml", "name: shop", "source: {path: log.csv}"), "7.0")
    assert "Did you mean 007 or 7?" in capsys.readouterr().out
