"""The spellings of a time, and time zones."""

import datetime as dt
import time

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.ingest.readers.times import read_times
from tests.ingest.support import utc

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
