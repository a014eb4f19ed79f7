"""How a run counts the rows of files, and what changes from one night to the next."""

import datetime as dt
import gzip
import os

import pytest

from evenhand import limits
from evenhand.config.load import validated
from evenhand.errors import InputError
from evenhand.ingest.settings import SourceSettings
from tests.ingest.support import HEADER, NOW, ingested, leniently, users, utc, write, write_day


def test_rejected_rows_are_kept_with_reason_file_and_content(tmp_path):
    bad = {
        ",A,2024-01-01,1": "user is empty",
        "u,,2024-01-01,1": "item is empty",
        f"{'u' * (limits.MAX_ID_CHARACTERS + 1)},A,2024-01-01,1": "user is longer than the limit",
        "u,A,,1": "time is empty",
        "u,A,soon,1": "time is not a time",
        "u,A,0001-01-01,1": "time is too early",
        "u,A,01/02/2024,1": "day and month in time could be either",
        "u,A,2025-06-15 13:00,1": "time is in the future",
        "u,A,2024-01-01,": "n is empty",
        "u,A,2024-01-01,many": "n is not a number",
        'u,A,2024-01-01,"1,234"': "n could have thousands or decimals",
        "u,A": "the row has 2 fields and the header has 4",
    }
    log = write(tmp_path / "log.csv", f"{HEADER},n", "u,A,2024-01-01,1", *bad)
    result = leniently(log, {"columns": {"value": "n"}})
    assert result.note.counts == {
        "rows": 13,
        "events": 1,
        "rejected": 12,
        "filtered": 0,
        "later": 0,
    }
    for row, (content, reason) in zip(result.rejected, bad.items(), strict=True):
        assert (row["file"], row["content"]) == (str(log), content)
        assert row["reason"].startswith(reason)
    assert result.note.details["rejected_rows"] in result.warnings


def test_the_run_stops_just_past_the_share_of_rejects(tmp_path):
    assert ingested(write_day(tmp_path, 1, ",A", *["u,A"] * 19)).note.counts["rejected"] == 1
    with pytest.raises(
        InputError, match=r"(?s)1 of 19 rows .*01\.csv: user is empty\n.*`user` is not"
    ):
        ingested(write_day(tmp_path, 1, ",A", *["u,A"] * 18))


def test_removing_a_bad_file_lets_the_run_go_on(logs):
    bad = write_day(logs, 4, ",A")
    with pytest.raises(InputError, match="rejected"):
        ingested(logs)
    bad.unlink()
    assert users(ingested(logs)) == ["u1", "u2", "u3"]


def test_rows_and_files_after_the_date_change_nothing(logs):
    before = ingested(logs, date="2024-01-02")
    write_day(logs, 4, *[",A"] * 50)
    write(logs / "2024-01-05.csv", HEADER, *["u,A,never"] * 50)
    (logs / "2024-01-06.csv").write_bytes(b"\xff\xfe")
    after = ingested(logs, date="2024-01-02")
    assert after.events == before.events
    assert after.note.details["input_files"] == before.note.details["input_files"]
    assert after.note.counts == before.note.counts | {"rows": 103, "later": 101}
    with pytest.raises(InputError, match=r"2024-01-06\.csv has bytes"):
        ingested(logs)


def test_a_date_within_a_file_counts_only_the_rows_up_to_it(tmp_path):
    rows = ["a,A,2024-01-01 14:59Z", "b,A,2024-01-01 15:00Z", "c,A,?", ",A,2024-01-03"]
    result = ingested(
        write(tmp_path / "log.csv", HEADER, *rows), date="2024-01-01", timezone="Asia/Tokyo"
    )
    assert result.note.counts == {"rows": 4, "events": 1, "rejected": 0, "filtered": 0, "later": 3}
    assert result.note.details["newest_event"] == "2024-01-01T14:59:00+00:00"


def test_the_default_date(logs):
    def date(now, **settings):
        return ingested(logs, now=utc(now), **settings).note.details["date"]

    assert date("2024-02-01") == "2024-01-03"
    assert date("2024-01-03 11:00") == "2024-01-02"
    write(logs / "today.csv", HEADER, "u,A,2024-01-09 20:00Z")
    assert date("2024-01-09 21:00") == "2024-01-08"
    assert date("2024-02-01", timezone="Asia/Tokyo") == "2024-01-10"


def test_dates_without_events(logs):
    with pytest.raises(InputError, match="2025-06-16 is in the future"):
        ingested(logs, date="2025-06-16")
    with pytest.raises(InputError, match="no events up to 2023-12-31: its first is on 2024-01-01"):
        ingested(logs, date="2023-12-31")


def test_a_retry_keeps_its_date(logs):
    ingested(logs, run_id="nightly")
    write_day(logs, 4, "u4,A")
    assert ingested(logs, run_id="nightly").note.details["date"] == "2024-01-03"


def test_a_future_row_becomes_an_event_in_time(logs):
    write(logs / "early.csv", HEADER, "u9,A,2025-06-16")
    assert "u9" not in users(leniently(logs))
    assert "u9" in users(ingested(logs, now=NOW + dt.timedelta(3)))


def test_only_new_and_changed_files_are_read(logs):
    first, again = ingested(logs), ingested(logs)
    assert (first.note.details["files_read"], again.note.details["files_read"]) == (3, 0)
    assert (again.parts, again.note.counts) == (first.parts, first.note.counts)
    write_day(logs, 1, "u1,A")
    write_day(logs, 4, "u4,A")
    assert ingested(logs).note.details["files_read"] == 1


def test_a_correction_is_seen_even_with_the_same_size_and_time(logs):
    write_day(logs, 2, "u2,A", ",B")
    leniently(logs)
    before = (logs / "2024-01-02.csv").stat()
    os.utime(write_day(logs, 2, "u,A", "v,B"), ns=(before.st_atime_ns, before.st_mtime_ns))
    result = ingested(logs)
    assert users(result) == ["u", "u1", "u2", "u3", "v"]
    assert result.rejected == []


def test_a_file_that_disappears_keeps_its_events_unless_told(logs):
    ingested(logs)
    (logs / "2024-01-01.csv").unlink()
    kept = ingested(logs)
    assert users(kept) == ["u1", "u2", "u3"]
    assert "still used: 2024-01-01.csv" in kept.warnings
    dropped = ingested(logs, {"missing_files": "drop"})
    assert users(dropped) == ["u2", "u3"]
    assert "events are dropped: 2024-01-01.csv" in dropped.warnings


def test_a_changed_mapping_reaches_files_that_are_gone(logs):
    ingested(logs)
    (logs / "2024-01-01.csv").unlink()
    swapped = ingested(logs, {"columns": {"user": "item", "item": "user"}})
    assert sorted(swapped.column("item")) == ["u1", "u2", "u3"]


def test_a_renamed_or_compressed_file_is_not_counted_twice(logs):
    ingested(logs)
    (logs / "2024-01-01.csv").rename(logs / "old.csv")
    (logs / "2024-01-02.csv.gz").write_bytes(gzip.compress((logs / "2024-01-02.csv").read_bytes()))
    (logs / "2024-01-02.csv").unlink()
    result = ingested(logs)
    assert (users(result), result.note.warnings) == (["u1", "u2", "u3"], [])


def test_another_path_is_another_log_and_erases_nothing(logs, tmp_path):
    ingested(logs)
    (logs / "2024-01-01.csv").unlink()
    other = ingested(write_day(tmp_path / "other", 1, "x,A"))
    assert users(other) == ["x"]
    assert "no longer names: 2024-01-01.csv" in other.warnings
    assert users(ingested(logs / "*.csv")) == ["u1", "u2", "u3"]


def test_a_runs_parts_outlive_corrections_until_its_work_is_removed(logs):
    first, next_week = ingested(logs), dt.datetime.now(dt.UTC) + dt.timedelta(7)
    parts, replacing = first.parts, {"changed_files": "replace"}
    write_day(logs, 1, "corrected,A")
    for _ in range(2):
        assert users(ingested(logs, replacing, now=next_week)) == ["corrected", "u2", "u3"]
    assert users(first) == ["u1", "u2", "u3"]
    first.run.work.delete()
    ingested(logs, replacing, now=next_week)
    assert [part.exists() for part in parts] == [False, True, True]


def test_the_home_and_the_items_file_may_lie_in_the_logs_folder(logs, monkeypatch):
    monkeypatch.setenv("EVENHAND_HOME", str(logs / "state"))
    items = {"path": str(write(logs / "items.csv", "id,title", "A,Apple"))}
    ingested(logs, items=items)
    assert users(ingested(logs, items=items)) == ["u1", "u2", "u3"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"columns": {"user": "Customer"}}, r"no column Customer \(source.columns.user\); its col"),
        ({"columns": {"value": "price"}}, r"no column price \(source.columns.value\)"),
        ({"columns": {"user": "item"}}, "Set source.columns.item"),
        ({"type_weights": {"view": 1}}, "needs source.columns.type"),
        ({"format": "parquet"}, r"Cannot read .*01\.csv"),
        ({"path": "/nowhere/*.csv"}, r"no file at /nowhere/\*\.csv"),
    ],
)
def test_settings_that_do_not_fit_the_log(logs, source, message):
    with pytest.raises(InputError, match=message):
        ingested(logs, source)


@pytest.mark.parametrize(
    "source",
    [
        {"encoding": "klingon"},
        {"format": "kafka"},
        {"delimiter": ";;"},
        {"time_format": "dd/MM/yyyy"},
        {"time_format": "%Y-%M-%d"},
        {"path": "s3://key:hunter2@bucket/log"},
    ],
)
def test_settings_that_fit_no_log(source):
    with pytest.raises(InputError, match=f"shop.yaml: {next(iter(source))}: ") as caught:
        validated(SourceSettings, {"path": "log.csv"} | source, "shop.yaml")
    assert "hunter2" not in str(caught.value)


def test_files_at_a_uri_that_cannot_be_read_are_refused_but_not_a_table():
    with pytest.raises(InputError, match=r"ftp://.*s3://"):
        validated(SourceSettings, {"path": "ftp://localhost/log.csv"}, "shop.yaml")
    assert SourceSettings(path="abfss://lake/events", format="delta").is_table
