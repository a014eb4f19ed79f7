"""Earlier rows stay until a setting or `evenhand drop` says otherwise, and can then be restored."""

import datetime as dt

import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import InputError
from tests.ingest.support import HEADER, NOW, day_rows, ingested, stored_bytes, users, write

MONTH_LATER = NOW + dt.timedelta(31)


@pytest.fixture
def command(tmp_path):
    config = write(tmp_path / "log.yaml", "name: log", "source: {path: logs}")

    def command(name, *arguments):
        line = [name, str(config), *arguments]
        return CliRunner().invoke(app, line, catch_exceptions=False).output

    return command


@pytest.fixture
def deliver(tmp_path):
    """Writes a file of the log, and returns the log."""

    def deliver(name, *rows):
        write(tmp_path / "logs" / name, HEADER, *rows)
        return tmp_path / "logs"

    return deliver


def events(*arguments, **settings):
    return ingested(*arguments, **settings).note.counts["events"]


def is_stored(home, text):
    return any(text in copy.read_bytes() for copy in home.glob("log/ingest/copies/*"))


def test_late_rows_in_place_of_a_days_file_are_added_to_the_day(deliver):
    ingested(deliver("2024-01-01.csv", *day_rows(1, 178)))
    log = deliver("2024-01-01.csv", *(f"late{n},A,2024-01-01 01:{n:02}" for n in range(8)))
    result = ingested(log)
    assert result.note.counts["events"] == 186
    assert "2024-01-01.csv (178)" in result.warnings
    assert "evenhand drop CONFIG 2024-01-01.csv" in result.warnings
    assert events(log, now=MONTH_LATER) == 186


def test_a_days_file_that_is_rotated_within_a_second_keeps_both_halves(deliver):
    ingested(deliver("2024-01-01.csv", "a,A,2024-01-01 08:00", "b,A,2024-01-01 10:00"))
    log = deliver("2024-01-01.csv", "c,A,2024-01-01 10:00", "d,A,2024-01-01 12:00")
    assert users(ingested(log)) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("has_run_since", [True, False])
def test_drop_leaves_out_what_the_file_no_longer_holds_and_restore_undoes_it(
    deliver, command, has_run_since
):
    rows = day_rows(1)
    ingested(deliver("other.csv", *day_rows(2)))
    deliver("other.csv", *day_rows(3))
    ingested(deliver("day.csv", *rows))
    log = deliver("day.csv", *rows[:5], *rows[8:])
    if has_run_since:
        assert events(log) == 60
    assert "day.csv" in command("drop", "day.csv")
    result = ingested(log)
    assert result.note.counts["events"] == 57
    assert "day.csv" not in result.warnings
    assert "3 earlier events" in command("restore", "day.csv")
    assert events(log, {"changed_files": "replace"}) == 40
    command("restore", "--undo", "day.csv")
    assert events(log) == 57


def test_drop_can_take_back_one_bad_export_of_many_time_after_time(deliver, command):
    ingested(deliver("events.csv", *day_rows(1)))
    for day in (2, 3):
        for rows in ([f"bad,A,2024-01-0{day}"], day_rows(day)):
            ingested(log := deliver("events.csv", *rows))
        command("drop", "./logs/events.csv", "--last")
        result = users(ingested(log))
        assert (len(result), "bad" in result) == (20 * day, False)


def test_the_warning_names_one_of_the_partitions_that_share_a_file_name(deliver, command):
    for day in (1, 2):
        ingested(log := deliver(f"day={day}/part.csv", *day_rows(day)))
    (log / "day=1/part.csv").unlink()
    assert "evenhand drop CONFIG day=1/part.csv" in ingested(log).warnings
    command("drop", "day=1/part.csv")
    assert events(log) == 20


def test_a_name_without_such_rows_is_refused(deliver, command):
    with pytest.raises(InputError, match="holds no log files"):
        command("drop", "day.csv")
    ingested(deliver("day.csv", *day_rows(1)))
    deliver("day.csv", *day_rows(1, 30))
    for line in (["drop", "day.csv"], ["drop", "typo.csv"], ["restore", "day.csv"]):
        with pytest.raises(InputError, match=line[1]):
            command(*line)


def test_dropped_rows_are_deleted_after_thirty_days(deliver, command, home):
    ingested(deliver("day.csv", "wrong,A,2024-01-01"))
    ingested(log := deliver("day.csv", "right,A,2024-01-01"))
    command("drop", "day.csv")
    for days, expected in ((29, True), (31, False)):
        ingested(log, now=dt.datetime.now(dt.UTC) + dt.timedelta(days))
        assert is_stored(home, b"wrong") == expected


@pytest.mark.parametrize(
    ("source", "days"), [({"changed_files": "replace"}, 30), ({"missing_files": "drop"}, 1)]
)
def test_rows_that_a_setting_leaves_out_are_deleted_in_time(deliver, command, home, source, days):
    deliver("day.csv", "wrong,A,2024-01-01")
    ingested(log := deliver("other.csv", *day_rows(2)))
    deliver("day.csv", "right,A,2024-01-01") if days == 30 else (log / "day.csv").unlink()
    until = f"{NOW + dt.timedelta(days):%Y-%m-%d}"
    assert (
        f"day.csv (1). `evenhand restore` brings them back until {until}"
        in ingested(log, source).warnings
    )
    assert until in command("restore")
    for later, expected in ((days - 0.1, True), (days + 0.1, False)):
        ingested(log, source, now=NOW + dt.timedelta(later))
        assert is_stored(home, b"wrong") == expected


def test_restore_adds_the_files_of_an_earlier_path(tmp_path, deliver, command):
    ingested(write(tmp_path / "before/day.csv", HEADER, *day_rows(1)))
    log = deliver("today.csv", *day_rows(2))
    assert events(log) == 20
    command("restore", "before/*")
    assert events(log) == 40


def test_an_earlier_path_is_named_each_night_until_it_is_restored(tmp_path, deliver, command):
    before = write(tmp_path / "before/day.csv", HEADER, *day_rows(1)).parent
    ingested(before)
    ingested(deliver("day.csv", "wrong,A,2024-01-02"))
    log = deliver("day.csv", *day_rows(2))
    command("drop", "day.csv")
    assert f"day.csv (20). Run `evenhand restore CONFIG {before}`" in ingested(log).warnings
    command("restore", str(before))
    result = ingested(log)
    assert (result.note.counts["events"], result.warnings) == (40, "")


def test_an_earlier_path_that_is_dropped_is_deleted_in_time(tmp_path, deliver, command, home):
    before = write(tmp_path / "before/day.csv", HEADER, "wrong,A,2024-01-01").parent
    ingested(before)
    ingested(deliver("day.csv", *day_rows(1)), {"changed_files": "keep"})
    ingested(log := deliver("day.csv", *day_rows(2)), {"changed_files": "keep"})
    command("drop", str(before))
    for days, expected in ((29, True), (31, False)):
        now = dt.datetime.now(dt.UTC) + dt.timedelta(days)
        result = ingested(log, {"changed_files": "keep"}, now=now)
        assert (result.note.counts["events"], result.warnings) == (40, "")
        assert is_stored(home, b"wrong") == expected


def test_a_night_that_ignores_the_times_loses_no_repeated_event(deliver):
    ingested(deliver("events.csv", "u,A,2024-01-01"))
    ingested(log := deliver("events.csv", "u,A,2024-01-02"), {"time_format": "none"})
    assert events(log) == 2


def test_a_file_that_comes_back_within_another_is_no_longer_kept_apart(deliver):
    deliver("2024-01-01.csv", *day_rows(1))
    ingested(log := deliver("2024-01-02.csv", *day_rows(2)))
    (log / "2024-01-01.csv").unlink()
    ingested(log)
    result = ingested(deliver("january.csv", *day_rows(1), *day_rows(3)))
    assert (result.note.counts["rows"], result.warnings) == (60, "")


def test_a_log_without_times_that_was_cut_short_and_mended_is_stored_once(deliver):
    for count in (20, 5, 30):
        result = ingested(deliver("likes.csv", *day_rows(1, count)), {"time_format": "none"})
    assert (result.note.counts["rows"], result.warnings) == (30, "")


def test_a_dump_with_the_time_of_its_export_in_each_row_is_stored_once(tmp_path, home):
    for night in range(1, 6):
        rows = (f"{row},{night}" for day in range(1, night + 1) for row in day_rows(day, 200))
        dump = write(tmp_path / "dump.csv", f"{HEADER},exported", *rows)
        ingested(dump).run.work.delete()
    assert ingested(dump).warnings == ""
    nightly = stored_bytes(home)
    ingested(dump, name="fresh")
    assert nightly == pytest.approx(stored_bytes(home) - nightly, rel=0.01)


def test_rows_that_differ_only_in_their_basket_or_in_what_is_filtered_both_stay(tmp_path, spark):
    source = {"columns": {"basket": "order"}, "filter": "paid = 'yes'"}
    for rows in (["1,yes", "2,yes"], ["1,no", "3,yes"]):
        lines = (f"u,A,2024-01-01,{row}" for row in rows)
        log = write(tmp_path / "log.csv", f"{HEADER},order,paid", *lines)
        result = ingested(log, source, spark=spark)
    assert sorted(result.column("basket")) == ["1", "2", "3"]
