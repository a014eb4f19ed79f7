"""Which columns give the time, and which times an event can have."""

import datetime as dt

import pandas as pd
import pytest

from evenhand.errors import InputError
from tests.ingest.support import HEADER, ingested, leniently, utc, write


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("day,month,year", "3,2,2024", "2024-02-03"),
        ("Month,Day,Year,Hour", "Feb,3.0,24,9", "2024-02-03 09:00"),
        ("year,month,day,time", "2024,2,3,9:05 PM", "2024-02-03 21:05"),
        ("at_day,at_month,at_year,at_hour,at_minute", "3,2,2024,9,5", "2024-02-03 09:05"),
        ("time,date", "09:05:07,13/02/2024", "2024-02-13 09:05:07"),
        ("order_date,order_time", "20240203,09:05", "2024-02-03 09:05"),
        ("date,time", "2024-02-03 00:00:00,09:05", "2024-02-03 09:05"),
        ("date,play_time", "2024-02-03,3:45", "2024-02-03"),
        ("year,month,day,timestamp", "2024,2,3,2024-02-03 09:05", "2024-02-03 09:05"),
        ("year,month,day", "2024,2,2024-02-03", "2024-02-03"),
    ],
)
def test_a_time_is_built_from_its_parts(tmp_path, header, cells, expected):
    log = write(tmp_path / "log.csv", f"user,item,{header}", f"u,A,{cells}")
    assert ingested(log).column("time") == [utc(expected)]


def test_parts_with_other_names_go_from_the_largest_to_the_smallest(tmp_path):
    rows = ["u,A,3,2,2024,9:05", "v,A,3,2,2024,", "w,A,30,2,2024,9:05", "x,A,,2,2024,9:05"]
    log = write(tmp_path / "log.csv", "user,item,Tag,Monat,Jahr,Zeit", *rows)
    columns = {"time": ["Jahr", "Monat", "Tag", "Zeit"]}
    found = leniently(log, {"columns": columns}, timezone="Europe/Berlin")
    assert found.column("time") == [utc("2024-02-03 08:05"), utc("2024-02-02 23:00")]
    assert [row["content"][0] for row in found.rejected] == ["w", "x"]


def test_a_typed_date_beside_a_typed_time_of_day(tmp_path):
    columns = {"user": ["u"], "item": "A", "date": pd.Timestamp("2024-02-03"), "time": dt.time(9)}
    pd.DataFrame(columns).to_parquet(tmp_path / "log.parquet")
    assert ingested(tmp_path / "log.parquet").column("time") == [utc("2024-02-03 09:00")]


def test_folders_may_hold_the_parts(tmp_path):
    write(tmp_path / "logs/year=2024/month=2/day=3/a.csv", "user,item", "u,A")
    assert ingested(tmp_path / "logs").column("time") == [utc("2024-02-03")]


def test_small_numbers_are_refused_as_times(tmp_path):
    log = write(tmp_path / "log.csv", HEADER, "u,A,35", "u,B,210")
    with pytest.raises(InputError, match=r"time has small numbers.* source\.time_format to none"):
        ingested(log)
    with pytest.raises(InputError, match="time is too early to be the time of an event"):
        ingested(log, {"time_format": "seconds"})


@pytest.mark.parametrize("time_format", [None, "seconds"])
def test_zero_is_a_missing_time_however_it_is_written(tmp_path, time_format):
    times = ["0", "1970-01-01T00:00:00Z", "1969-12-31 16:00", "1700000000", "1965-03-01"]
    log = write(tmp_path / "log.csv", HEADER, *(f"u,A,{time}" for time in times))
    found = leniently(log, {"time_format": time_format})
    assert [time.year for time in found.column("time")] == [2023, 1965]
    assert found.rejected[0]["reason"] == "time is 0, which is a missing time"


def test_a_column_has_one_role_however_it_is_spelled(tmp_path):
    log = write(tmp_path / "log.csv", "user,Article ID", "u,0663713020")
    with pytest.raises(InputError, match="item and time are both Article ID"):
        ingested(log, {"columns": {"item": "article_id", "time": "articleid"}})
    with pytest.raises(InputError, match=r"Set source\.columns\.item"):
        ingested(log, {"columns": {"time": "article_id"}})


def test_a_log_without_times_says_so_and_is_read(tmp_path):
    log = write(tmp_path / "log.csv", "user,item,rating", "u,A,5", ",A,5")
    with pytest.raises(InputError, match=r"without times, set source\.time_format to none"):
        ingested(log)
    found = leniently(log, {"time_format": "none"})
    assert found.events == [("u", "A", utc("1970-01-01"), 5)]
    assert found.note.counts["rejected"] == 1
