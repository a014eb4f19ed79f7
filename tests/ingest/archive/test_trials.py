"""A trial, a backfill or a comparison never changes what another run reads."""

import datetime as dt
import json
from unittest import mock

import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.pipeline import night, session
from tests.ingest.support import (
    HEADER,
    NOW,
    day_rows,
    ingested,
    restore,
    users,
    write,
    write_day,
)
from tests.support.id_search import holders

MONTHS_LATER = NOW + dt.timedelta(70)


def test_a_trial_whose_filter_removes_the_day_that_left_a_window_loses_nothing(tmp_path, spark):
    def export(*days):
        rows = (f"{row},{'old' if day == 1 else 'new'}" for day in days for row in day_rows(day))
        return write(tmp_path / "events.csv", f"{HEADER},shop", *rows)

    ingested(export(1, 2))
    ingested(log := export(2, 3), {"filter": "shop = 'new'"}, spark=spark, publish=False)
    for now in (NOW, MONTHS_LATER):
        assert ingested(log, now=now).note.counts["events"] == 60


@pytest.mark.parametrize(
    "source",
    [
        {"changed_files": "replace"},
        {"missing_files": "drop"},
        {"columns": {"user": "item", "item": "user"}},
        {"time_format": "none"},
        {"path": "logs/*3.csv"},
        {"path": "."},
    ],
    ids=str,
)
def test_nights_are_the_same_with_and_without_a_trial_between_them(
    tmp_path, logs, monkeypatch, source
):
    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / ".home"))
    for name in ("tried", "control"):
        run = ingested(logs, name=name).run
        # Under the trial's mapping, this is every row's user.
        ErasedUsers.record(run.root, ["A"])
    (logs / "2024-01-01.csv").unlink()
    write_day(logs, 2, "late,A")
    passing = write_day(tmp_path / "logs", 4, "only-tried,B")
    source = source | {"path": str(tmp_path / source.get("path", "logs"))}
    write_day(logs, 3, "u3,A", "more,B")
    for now in (NOW, MONTHS_LATER):
        ingested(logs, source, name="tried", publish=False, now=now)
    passing.unlink()
    tried, control = (ingested(logs, name=name, now=MONTHS_LATER) for name in ("tried", "control"))
    assert users(tried) == ["late", "more", "u1", "u2", "u3"]
    assert tried.note.counts == control.note.counts
    other_warnings = [text for text in tried.note.warnings if "only by a trial" not in text]
    assert other_warnings == control.note.warnings


def test_content_that_came_and_went_between_two_nights_can_be_restored_if_a_trial_read_it(tmp_path):
    def run(day, **settings):
        return ingested(write(tmp_path / "events.csv", HEADER, *day_rows(day)), **settings)

    run(1)
    run(2, publish=False)
    third = run(3)
    assert third.note.counts["events"] == 40
    assert "files have changed: events.csv (20). `evenhand restore`" in third.warnings
    restore(third.run.pipeline, "events.csv")
    assert run(3).note.counts["events"] == 60


def test_it_can_also_be_restored_before_the_next_night(logs):
    pipeline = ingested(logs).run.pipeline
    passing = write_day(logs, 4, "only-tried,A")
    ingested(logs, publish=False)
    passing.unlink()
    restore(pipeline, passing.name)
    assert "only-tried" in users(ingested(logs))


def test_a_sensitive_file_that_only_a_trial_read_is_deleted_with_the_missing_files(logs, home):
    ingested(logs)
    sensitive = write_day(logs, 4, "secret,A")
    ingested(logs, publish=False).run.work.delete()
    sensitive.unlink()
    ingested(logs, {"missing_files": "drop"})
    assert holders(home, "secret") == []


def test_what_only_a_trial_read_is_not_taken_into_a_rebuilt_ledger(logs, home):
    ingested(logs)
    passing = write_day(logs, 4, "only-tried,A")
    ingested(logs, publish=False)
    passing.unlink()
    (home / "log/ingest/ledger.json").unlink()
    assert users(ingested(logs)) == ["u1", "u2", "u3"]


def test_trials_and_nights_do_not_repeat_each_others_work(logs):
    def files_read(source=None, **settings):
        return ingested(logs, source, **settings).note.files_read

    swapped = {"columns": {"user": "item", "item": "user"}}
    ingested(logs)
    assert [files_read(swapped, publish=False) for _ in range(2)] == [3, 0]
    assert files_read() == 0
    write_day(logs, 4, "u4,A")
    assert [files_read(publish=False), files_read()] == [1, 0]


def test_before_the_first_night_trials_keep_the_files_that_rotate_and_drop_none(logs):
    ingested(logs, publish=False)
    (logs / "2024-01-01.csv").unlink()
    assert users(ingested(logs, {"missing_files": "drop"}, publish=False)) == ["u2", "u3"]
    assert users(ingested(logs, now=MONTHS_LATER)) == ["u1", "u2", "u3"]


def test_only_an_ordinary_run_of_the_command_drops_a_missing_file(tmp_path, spark, monkeypatch):
    monkeypatch.setattr(session, "start_spark_for", lambda _: spark)
    for day in (1, 2, 3):
        write_day(tmp_path / "logs", day, *(f"u{n},i{(n + day) % 9}" for n in range(20)))
    settings = "model: {type: popular}", "rerank: []", "split: {method: none}"
    config = write(tmp_path / "log.yaml", "name: log", "source: {path: logs}", *settings)

    def evenhand(command, *arguments):
        line = [command, str(config), *arguments]
        return CliRunner().invoke(app, line, catch_exceptions=False).stdout

    assert json.loads(evenhand("run", "--json"))["published"]
    (tmp_path / "logs/2024-01-01.csv").unlink()
    monkeypatch.setattr(
        night, "check_before_training", mock.Mock(side_effect=InputError("Only ingest matters"))
    )

    def is_dropped_by(*arguments):
        with pytest.raises(InputError, match="Only ingest matters"):
            evenhand("run", "--set", "source.missing_files=drop", *arguments)
        return "2024-01-01.csv" in "".join(evenhand("restore").split())

    assert not is_dropped_by("--date", "2024-01-02")
    assert not is_dropped_by("--date", "2024-01-03", "--set", "k=3")
    assert not is_dropped_by("--no-publish")
    assert is_dropped_by("--date", "2024-01-03")
