"""Ids and numbers in typed columns."""

import datetime as dt
import shutil
import time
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
from evenhand.publish.lookup import similar_user_ids
from evenhand.storage import Location
from tests.ingest.support import HEADER, ingested, leniently, utc, write

MOMENT = utc("2023-11-14 22:13:20")


def read(text, time_format=None, zone="UTC"):
    """Alone, and beside a bad value, which takes it off the quick path."""
    (alone,) = read_times(pa.array([text]), time_format, zone).to_pylist()
    assert read_times(pa.array([text, "?"]), time_format, zone).to_pylist() == [alone, None]
    return alone


@pytest.mark.parametrize(
    "text",
    [
        "1700000000",
        "1700000000.0",
        "1.7e9",
        "1,700,000,000",
        "1700000000000",
        "1700000000000000",
        "1700000000000000000",
        "2023-11-14T22:13:20",
        "2023-11-14 22:13:20Z",
        "2023-11-14 22:13:20 UTC",
        "2023-11-14T22:13:20.000000000",
        "2023-11-15T03:43:20+05:30",
        "2023-11-14 17:13:20-05",
        "2023/11/14 22:13:20",
        "14/11/2023 22:13:20",
        "11/14/23 10:13:20\u202fPM",
        "14.11.2023, 22:13:20",
        "14 Nov 2023 22:13:20",
        "14/Nov/2023:23:13:20 +0100",
        "Tue, 14 Nov 2023 22:13:20 GMT",
        "November 14, 2023 10:13:20 pm",
        "Tue Nov 14 23:13:20 +0100 2023",
        "Tue Nov 14 22:13:20 2023",
        "Tue Nov 14 2023 23:13:20 GMT+0100 (Central European Standard Time)",
        "2023-11-14 23:13:20 +0100 CET",
        "20231114221320",
        "20231114T221320Z",
    ],
)
def test_spellings_of_one_moment(text):
    assert read(text) == MOMENT


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0",
        "-5",
        "40513.35",
        "01/02/2024",
        "2023-02-30",
        "2023-11-14 25:00",
        "14 Foo 2023",
        "NaN",
    ],
)
def test_what_is_no_time_or_could_be_two(text):
    assert read(text) is None


@pytest.mark.parametrize(
    ("text", "time_format", "expected"),
    [
        ("01/02/2024", "day_first", "2024-02-01"),
        ("01/02/2024 12:05 AM", "month_first", "2024-01-02 00:05"),
        ("20240201", None, "2024-02-01"),
        ("202402011230", None, "2024-02-01 12:30"),
        ("2024-02-01", "month_first", "2024-02-01"),
        ("45323,5", "spreadsheet", "2024-02-01 12:00"),
        ("60", "seconds", "1970-01-01 00:01"),
        ("1700000000.123", None, "2023-11-14 22:13:20.123"),
        ("2024_032 07h", "%Y_%j %Hh", "2024-02-01 07:00"),
        ("2024_032 07h+0200", "%Y_%j %Hh%z", "2024-02-01 05:00"),
    ],
)
def test_time_formats(text, time_format, expected):
    assert read(text, time_format) == utc(expected)


def test_only_the_pipelines_zone_moves_times(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        spellings = [
            "2023-11-15 07:13:20",
            "15 Nov 2023 07:13:20",
            "2023-11-14T22:13:20Z",
            "1700000000",
        ]
        found = [read(text, zone="Asia/Tokyo") for text in spellings]
    time.tzset()
    assert found == [MOMENT] * 4


def test_times_around_a_change_of_clocks_are_kept():
    assert read("2023-10-29 01:30", zone="Europe/London") == utc("2023-10-29 00:30")
    assert read("2023-03-26 01:30", zone="Europe/London") == utc("2023-03-26 01:00")


@given(
    st.lists(st.datetimes(dt.datetime(1980, 1, 1), dt.datetime(2060, 1, 1)), min_size=1),
    st.integers(-14 * 60, 14 * 60),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f%z", "%m/%d/%y %I:%M:%S.%f %p %z", "%d %B %Y %X.%f%z"]),
)
def test_times_survive_being_written(moments, offset, pattern):
    moments = [
        moment.replace(tzinfo=dt.timezone(dt.timedelta(minutes=offset))) for moment in moments
    ]
    written = pa.array([moment.strftime(pattern) for moment in moments])
    assert read_times(written, "month_first", "Asia/Tokyo").to_pylist() == moments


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
    found = leniently(parquet(tmp_path / "log.parquet", users))
    assert found.column("user") == [str(2**bits - 1)]
    assert "user is a float too large to be exact" in found.rejected[0]["reason"]


def test_typed_numbers_ignore_the_decimal_mark(tmp_path):
    ratings = pa.array([Decimal("4.5")], pa.decimal128(6, 3))
    parquet(write(tmp_path / "logs/a.parquet"), ["a"], rating=ratings)
    start = '{"item": "A", "time": 1700000000, "user": '
    write(
        tmp_path / "logs/b.jsonl",
        start + '"b", "rating": 4.500}',
        start + '"c", "rating": "4.500"}',
    )
    found = ingested(tmp_path / "logs", {"decimal": ","})
    assert dict(found.column("user", "value")) == {"a": 4.5, "b": 4.5, "c": 4500}


def test_an_id_with_a_nul_is_rejected(tmp_path):
    rows = ["u\0,A,2024-01-31", "u,A\0B,2024-01-31", "u,A,2024-01-31"]
    items = {"path": str(write(tmp_path / "items.csv", "id,title", "A,a", "B\0,b"))}
    found = leniently(write(tmp_path / "log.csv", HEADER, *rows), items=items)
    assert found.column("user", "item") == [("u", "A")]
    reasons = [row["reason"] for row in found.rejected]
    assert reasons == [f"{name} holds a NUL character" for name in ("user", "item")]
    assert found.note.counts["rejected_items"] == 1


def test_whole_ids_lose_their_point_in_the_named_column_only(tmp_path):
    rows = (f"{user},1.0,2024-01-31" for user in ("17.0", "17", "007.00", "1.5", "v1.0"))
    found = ingested(write(tmp_path / "log.csv", HEADER, *rows), {"whole_ids": ["user"]})
    assert found.column("user") == ["17", "17", "007", "1.5", "v1.0"]
    assert set(found.column("item")) == {"1.0"}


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
    shutil.copytree(Path(__file__).parents[1] / "store/format1", home / "shop")
    show(write(tmp_path / "shop.yaml", "name: shop", "source: {path: log.csv}"), "7.0")
    assert "Did you mean 007 or 7?" in capsys.readouterr().out
