"""Files that are overwritten, corrected, cut short or still being written."""

import datetime as dt
import gzip
import os

import pytest

from evenhand.errors import InputError
from tests.ingest.support import (
    HEADER,
    NOW,
    day_rows,
    ingested,
    stored_bytes,
    users,
    write,
)

STRAY = "stray,A,1980-01-01"
EXPORTS = {
    "each day": day_rows,
    "with one row from long ago": lambda day: [*day_rows(day), f"old{day},A,1980-01-01"],
    "under one old row": lambda day: [STRAY, *day_rows(day)],
    "the last three days": lambda day: [r for d in range(day, day + 3) for r in day_rows(d)],
    "three days under one old row": lambda day: [STRAY, *EXPORTS["the last three days"](day)],
    "the last hundred rows": lambda day: [STRAY, *day_rows(1, 200)[day : day + 100]],
    "everything so far": lambda day: [r for d in range(1, day + 1) for r in day_rows(d)][::-1],
}


def user_of(row):
    return row.partition(",")[0]


@pytest.mark.parametrize(
    ("name", "export"),
    [(name, export) for name in ("events.csv", "shop-2024-01-01/events.csv") for export in EXPORTS]
    + [("2024-01-01/events.csv", "each day"), ("from-2024-01-01.csv", "the last three days")],
)
def test_a_nightly_export_under_one_name_keeps_every_day_once(tmp_path, name, export):
    written = set()
    for day in (1, 2, 3, 4):
        rows = EXPORTS[export](day)
        written |= set(map(user_of, rows))
        result = ingested(write(tmp_path / name, HEADER, *rows))
        assert users(result) == sorted(written)
        assert result.note.counts["rows"] == len(written)


def test_a_row_dated_1970_does_not_keep_a_new_day_from_being_added(tmp_path):
    first = users(ingested(write(tmp_path / "events.csv", HEADER, *day_rows(1))))
    result = ingested(write(tmp_path / "events.csv", HEADER, *day_rows(2), "zero,A,1970-01-01"))
    assert users(result) == sorted([*first, *map(user_of, day_rows(2))])


def test_an_export_that_loses_its_ratings_does_not_take_the_earlier_ones_along(tmp_path):
    def rated(day):
        return write(tmp_path / "log.csv", f"{HEADER},rating", *(f"{r},4" for r in day_rows(day)))

    ingested(rated(1))
    log = write(tmp_path / "log.csv", HEADER, *day_rows(2))
    for _ in range(2):
        with pytest.raises(InputError, match="no column rating"):
            ingested(log)
    assert ingested(rated(2)).column("value") == [4] * 40


@pytest.mark.parametrize(
    ("source", "accept", "events"),
    [
        ({}, ["log.csv"], 40),
        ({"changed_files": "replace"}, [], 20),
    ],
)
def test_an_export_that_gains_ratings_says_what_to_do_about_its_earlier_rows(
    tmp_path, source, accept, events
):
    ingested(write(tmp_path / "log.csv", HEADER, *day_rows(1)))
    log = write(tmp_path / "log.csv", f"{HEADER},rating", *(f"{row},4" for row in day_rows(2)))
    rated = {"columns": {"value": "rating"}}
    with pytest.raises(InputError, match=r"no column rating.* before it was overwritten"):
        ingested(log, rated)
    assert len(users(ingested(log, rated | source, validation={"accept": accept}))) == events


def test_changed_files_decides_for_earlier_nights_too(tmp_path):
    log = write(tmp_path / "log.csv", HEADER, "a,A,2024-01-01 01:00", "b,B,2024-01-01 02:00")
    ingested(log)
    write(log, HEADER, "a,A,2024-01-01 06:00", "b,B,2024-01-01 07:00")
    both = ingested(log)
    assert users(both) == ["a", "a", "b", "b"]
    assert "still used: log.csv (2)" in both.warnings
    replaced = ingested(log, {"changed_files": "replace"})
    assert [time.hour for time in replaced.column("time")] == [6, 7]
    assert "(source.changed_files): log.csv (2)" in replaced.warnings
    confirmed = ingested(log, {"changed_files": "keep"})
    assert (users(confirmed), confirmed.warnings) == (["a", "a", "b", "b"], "")


@pytest.mark.parametrize("lines", [0, 1, 11])
@pytest.mark.parametrize("packed", [False, True])
def test_a_file_that_is_cut_short_keeps_its_events(tmp_path, lines, packed):
    write(tmp_path / "logs/2024-01-01.csv", HEADER, *day_rows(1))
    day = write(tmp_path / "logs/2024-01-02.csv", HEADER, *day_rows(2))
    whole, everyone = day.read_bytes(), users(ingested(day.parent))
    cut = b"".join(whole.splitlines(keepends=True)[:lines])
    if packed:
        day.unlink()
        day, cut = day.with_suffix(".csv.gz"), gzip.compress(cut)
    day.write_bytes(cut)
    result = ingested(day.parent)
    assert users(result) == everyone
    assert "earlier events are still used: 2024-01-02.csv" in result.warnings
    day.unlink()
    assert users(ingested(day.parent)) == everyone
    day.with_name("2024-01-02.csv").write_bytes(whole)
    mended = ingested(day.parent)
    assert users(mended) == everyone
    assert mended.warnings == ""


def test_a_broken_gzip_file_in_place_of_a_file_loses_nothing(logs):
    ingested(logs)
    day = logs / "2024-01-02.csv"
    day.with_suffix(".csv.gz").write_bytes(gzip.compress(day.read_bytes())[:-12])
    day.unlink()
    with pytest.raises(InputError, match=r"Cannot read .*02\.csv\.gz"):
        ingested(logs)
    day.with_suffix(".csv.gz").unlink()
    result = ingested(logs)
    assert users(result) == ["u1", "u2", "u3"]
    assert "still used: 2024-01-02.csv" in result.warnings


def test_a_gzip_file_of_no_bytes_in_place_of_a_file_loses_nothing(logs):
    ingested(logs)
    archive = (logs / "2024-01-02.csv").rename(logs / "2024-01-02.csv.gz")
    archive.write_bytes(b"")
    assert users(ingested(logs)) == ["u1", "u2", "u3"]
    archive.unlink()
    result = ingested(logs)
    assert users(result) == ["u1", "u2", "u3"]
    assert "still used: 2024-01-02.csv" in result.warnings


def test_a_file_that_grows_unreadable_loses_nothing(logs):
    ingested(logs)
    day = logs / "2024-01-02.csv"
    day.write_bytes(day.read_bytes() + b"\xff,A,2024-01-02\n")
    with pytest.raises(InputError, match="not utf-8"):
        ingested(logs)
    day.unlink()
    assert users(ingested(logs)) == ["u1", "u2", "u3"]


def test_a_garbled_row_in_a_resent_file_loses_no_event(tmp_path):
    rows = day_rows(1)
    everyone = users(ingested(write(tmp_path / "2024-01-01.csv", HEADER, *rows)))
    rows[7] = "u1x7,A,########"
    assert users(ingested(write(tmp_path / "2024-01-01.csv", HEADER, *rows))) == everyone


def test_changed_settings_that_leave_fewer_events_say_so(tmp_path):
    log = write(
        tmp_path / "log.csv", f"{HEADER},n", *(f"{row},1" for row in day_rows(1)), "u,A,2024-01-01,"
    )
    ingested(log, {"columns": {"user": "user"}})
    assert "fewer events in log.csv (1)" in ingested(log, {"columns": {"value": "n"}}).warnings


def test_a_half_written_line_of_a_growing_file_waits_for_the_next_run(tmp_path):
    log = write(tmp_path / "log.csv", "time,user,item", "2024-01-01,a,item1")
    ingested(log)
    log.write_text(log.read_text() + "2024-01-02,b,item22\n2024-01-02,c,item12")
    for _ in range(2):
        result = ingested(log)
        assert result.column("item") == ["item1", "item22"]
        assert (result.note.counts["rows"], result.note.counts["later"]) == (3, 1)
        assert "half written" in result.warnings
    log.write_text(log.read_text() + "345\n")
    result = ingested(log)
    assert (result.column("item"), result.warnings) == (["item1", "item22", "item12345"], "")


def test_a_half_written_line_still_waits_when_its_file_is_renamed(tmp_path):
    log = write(tmp_path / "logs/log.csv", "time,user,item", "2024-01-01,a,item1")
    ingested(log.parent)
    log.write_text(log.read_text() + "2024-01-02,b,item12")
    log.rename(log.with_name("log.csv.1"))
    assert ingested(log.parent).column("item") == ["item1"]


def test_a_line_that_is_finished_after_a_renaming_replaces_its_start(tmp_path):
    log = write(tmp_path / "logs/log.csv")
    log.write_text("time,user,item\n2024-01-01,a,item1\n2024-01-02,b,item12")
    ingested(log.parent)
    log.write_text(log.read_text() + "345\n")
    log.rename(log.with_name("log.csv.1"))
    assert ingested(log.parent).column("item") == ["item1", "item12345"]


@pytest.mark.parametrize("content", [b"who,what,when\na,A,2024-01-01\n", b"\xff\xfe"])
def test_an_unreadable_file_can_be_accepted_even_if_it_comes_first(logs, content):
    (logs / "2023-12-31.csv").write_bytes(content)
    source = {"columns": {"user": "user"}}
    with pytest.raises(InputError, match="2023-12-31"):
        ingested(logs, source)
    result = ingested(logs, source, validation={"accept": ["2023-12-31.csv"]})
    assert users(result) == ["u1", "u2", "u3"]


def test_a_cut_epoch_shows_a_new_file_to_be_unfinished(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text(f"{HEADER}\na,A,1704103200\nb,A,1704103201\nc,A,170410320")
    assert users(ingested(log)) == ["a", "b"]


def test_a_finished_file_needs_no_last_line_end(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("time,user,item\n2024-01-01,a,item10\n2024-01-01,b,item7\n2024-01-01,c,item1")
    assert users(ingested(log)) == ["a", "b", "c"]
    log.write_text(log.read_text() + "\n")
    ingested(log)
    log.write_text(log.read_text() + "2024-01-01,d,item2")
    os.utime(log, (0, (NOW - dt.timedelta(2)).timestamp()))
    assert users(ingested(log)) == ["a", "b", "c", "d"]


def test_logrotate_with_delayed_compression_stores_each_day_once(tmp_path, home):
    logs = tmp_path / "logs"
    for day in range(1, 8):
        rows = day_rows(day, 200)
        log = write(logs / "events.csv", HEADER, *rows[:150])
        ingested(logs).run.work.delete()
        write(log, HEADER, *rows)
        if (logs / "events.csv.2.gz").exists():
            (logs / "events.csv.2.gz").rename(logs / "events.csv.3.gz")
        if (logs / "events.csv.1").exists():
            packed = gzip.compress((logs / "events.csv.1").read_bytes())
            (logs / "events.csv.2.gz").write_bytes(packed)
        log.rename(logs / "events.csv.1")
    result = ingested(logs)
    assert result.note.counts["rows"] == len(set(users(result))) == 7 * 200
    assert len(list(home.glob("log/ingest/parts/*"))) == 7


def test_a_growing_file_is_stored_once(tmp_path, home):
    rows = []
    for day in range(1, 6):
        rows += day_rows(day, 200)
        ingested(write(tmp_path / "log.csv", HEADER, *rows)).run.work.delete()
    ingested(tmp_path / "log.csv")
    nightly = stored_bytes(home)
    ingested(tmp_path / "log.csv", name="fresh")
    assert nightly == pytest.approx(stored_bytes(home) - nightly, rel=0.01)


def test_a_run_does_not_list_every_file(tmp_path):
    for number, row in enumerate(day_rows(1, 40)):
        write(tmp_path / f"logs/{number:02}.csv", HEADER, row)
    details = ingested(tmp_path / "logs").note.details
    assert (details["input"]["files"], len(details["input_files"])) == (40, 20)


def test_files_are_compared_on_spark(tmp_path, spark):
    for day in (1, 2):
        log = write(tmp_path / "events.csv", HEADER, *EXPORTS["the last three days"](day))
        result = ingested(log, {"filter": "user != 'u1x0'"}, spark=spark)
    assert (result.note.counts["events"], result.note.counts["filtered"]) == (79, 1)
