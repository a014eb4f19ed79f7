"""The archive through moves, crashes, overlapping runs and erasure."""

import gzip
import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow.parquet as pq
import pytest

from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from tests.ingest.support import (
    HEADER,
    day_rows,
    drop,
    erase,
    ingested,
    restore,
    stored_bytes,
    users,
    write,
    write_day,
)


@pytest.fixture
def rotated(logs):
    """The first day's file is gone, and the earlier row of the second's was dropped."""
    pipeline = ingested(logs).run.pipeline
    (logs / "2024-01-01.csv").unlink()
    write_day(logs, 2, "right,A")
    drop(pipeline, "2024-01-02.csv")
    ingested(logs)
    return logs


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_or_copied_keeps_its_history(tmp_path, monkeypatch, move):
    def night(project, day):
        monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / project / ".evenhand"))
        return ingested(write(tmp_path / project / "events.csv", HEADER, *day_rows(day, 1)))

    night("old", 1)
    night("old", 2)
    move(tmp_path / "old", tmp_path / "new")
    before = sorted((tmp_path / "old").rglob("*"))
    assert users(night("new", 3)) == ["u1x0", "u2x0", "u3x0"]
    assert sorted((tmp_path / "old").rglob("*")) == before


def test_a_moved_project_keeps_the_events_of_its_earlier_paths(tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    monkeypatch.setenv("EVENHAND_HOME", str(old / ".evenhand"))
    ingested(write_day(old / "before", 1, "restored,A"))
    gone = write_day(old / "logs", 2, "gone,A")
    write_day(old / "logs", 3, "present,A")
    ingested(old / "logs")
    gone.unlink()
    restore(ingested(old / "logs/*.csv").run.pipeline, "before/*")

    monkeypatch.setenv("EVENHAND_HOME", str(old.rename(new) / ".evenhand"))
    assert users(ingested(new / "logs/*.csv")) == ["gone", "present", "restored"]


def test_logs_that_are_moved_alone_keep_their_history(rotated):
    result = ingested(rotated.rename(rotated.with_name("archive")))
    assert (users(result), result.note.details["files_read"]) == (["right", "u1", "u3"], 0)
    assert f"source.path was {rotated}," in result.warnings


@pytest.mark.parametrize("damage", [b"", b"{}", b"[1]", b'{"format": 2, "entr', None])
def test_a_lost_ledger_is_rebuilt(rotated, home, damage):
    ledger = home / "log/ingest/ledger.json"
    ledger.unlink() if damage is None else ledger.write_bytes(damage)
    result = ingested(rotated)
    assert users(result) == ["right", "u1", "u3"]
    assert "rebuilt" in result.warnings


def test_copies_that_nothing_accounts_for_are_read_or_kept(logs, home):
    (logs / "2024-01-04.csv.gz").write_bytes(gzip.compress(f"{HEADER}\nu4,A,2024-01-04\n".encode()))
    ingested(logs)
    for file in [*home.glob("log/ingest/**/*.json"), logs / "2024-01-04.csv.gz"]:
        file.unlink()
    mystery = home / "log/ingest/copies/mystery"
    mystery.write_bytes(b"\xff\xfe")
    for _ in range(2):
        result = ingested(logs)
        assert users(result) == ["u1", "u2", "u3", "u4"]
    assert mystery.exists()
    assert "copies/mystery" in result.warnings


def test_an_outdated_ledger_loses_no_copy(logs, home):
    ledger = home / "log/ingest/ledger.json"
    ingested(logs)
    outdated = ledger.read_bytes()
    fourth = write_day(logs, 4, "u4,A")
    ingested(logs)
    fourth.unlink()
    ledger.write_bytes(outdated)
    assert users(ingested(logs)) == ["u1", "u2", "u3", "u4"]


def test_deleted_parts_are_made_again_and_a_deleted_copy_is_reported(rotated, home):
    shutil.rmtree(home / "log/ingest/parts")
    assert users(ingested(rotated)) == ["right", "u1", "u3"]
    shutil.rmtree(home / "log/ingest/copies")
    result = ingested(rotated)
    assert users(result) == ["right", "u3"]
    assert "2024-01-01.csv (1)" in result.warnings


@pytest.mark.parametrize("name", ["2024-01-01.csv", "2024-01-04.csv"])
def test_failed_nights_leave_nothing_behind(logs, home, name):
    source = {"columns": {"user": "user"}}
    ingested(logs, source)
    before = stored_bytes(home)
    for day in range(4, 8):
        write(logs / name, "renamed,item,time", *day_rows(day, 500))
        with pytest.raises(InputError, match="no column user"):
            ingested(logs, source)
    # The label of an overwritten file's copy gains a word.
    assert before <= stored_bytes(home) < before + 50
    write(logs / name, HEADER, *day_rows(4, 1))
    assert users(ingested(logs, source)) == ["u1", "u2", "u3", "u4x0"]


def test_a_write_that_fails_half_way_is_cleared_up(logs, home):
    ingested(logs)
    before, limits = stored_bytes(home), resource.getrlimit(resource.RLIMIT_FSIZE)
    (logs / "2024-01-04.csv").write_text(f"{HEADER}\n" + "u4,A,2024-01-04\n" * 1_000_000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            ingested(logs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored_bytes(home) == before


def test_a_killed_runs_leftovers_are_cleared(logs, home):
    ingested(logs)
    leftovers = [write(home / "log/ingest" / name, "x") for name in ("copies/a", "parts/a.parquet")]
    assert users(ingested(logs)) == ["u1", "u2", "u3"]
    assert not any(file.exists() for file in leftovers)


def test_overlapping_runs_read_each_file_once(logs):
    with ThreadPoolExecutor(4) as pool:
        result = list(pool.map(lambda _: ingested(logs), range(4)))
    assert [users(each) for each in result] == [["u1", "u2", "u3"]] * 4
    assert sum(each.note.details["files_read"] for each in result) == 3


def everything_in(folder):
    def decoded(file):
        content = file.read_bytes()
        if content.startswith(b"PAR1"):
            return str(pq.read_table(file).to_pylist())
        return str(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)

    return " ".join(decoded(file) for file in folder.rglob("*") if file.is_file())


def test_an_erased_user_leaves_every_copy_and_stays_out(tmp_path, home):
    logs, lenient = tmp_path / "logs", {"validation": {"max_rejected": 1}}
    rows = [{"user": user, "item": "A", "time": "2024-01-01"} for user in ("maria", "marian")]
    write(
        logs / "a.csv", HEADER, "maria,B,2024-01-01", "maria,B,never", "maria,B", "b,B,2024-01-01"
    )
    write(logs / "b.jsonl", *map(json.dumps, rows))
    pd.DataFrame(rows).assign(item="C").to_parquet(logs / "c.parquet")
    (logs / "d.csv.gz").write_bytes(gzip.compress(f"{HEADER}\nmaria,D,2024-01-01\n".encode()))
    write_day(logs, 2, "maria,E", "e,E")
    ingested(
        write(tmp_path / "other.csv", "who,item,time", "maria,F,2024-01-01"),
        {"columns": {"user": "who"}},
    )
    ingested(logs, **lenient)
    write_day(logs, 2, "e,E")
    (logs / "b.jsonl").unlink()
    run = ingested(logs, **lenient).run

    assert erase(run.pipeline, "maria") == 8
    assert "maria" not in everything_in(home).replace("marian", "")
    assert erase(run.pipeline, "maria") == 0

    write_day(logs, 3, "maria,G", "g,G")
    result = ingested(logs, **lenient)
    assert users(result) == ["b", "e", "g", "marian", "marian"]
    assert result.note.counts == {"rows": 13, "events": 5, "filtered": 8, "rejected": 0, "later": 0}
    assert "maria" not in everything_in(home).replace("marian", "")
    assert "maria,B" in (logs / "a.csv").read_text()


def test_settings_that_cannot_read_a_copy_erase_no_other_users_rows(tmp_path):
    rows = "7,1,A,2024-01-01", "8,7,A,2024-01-01", "9,2,B,2024-01-01"
    log = write(tmp_path / "orders.csv", "order_id,user_id,item,time", *rows)
    ingested(log)
    source = {"path": str(log), "columns": {"user": "user_id", "item": "not_yet_exported"}}
    erase(Pipeline(name="log", source=source), "7")
    assert users(ingested(log)) == ["1", "2"]


def test_a_night_that_fails_on_a_grown_file_with_an_erased_user_loses_nothing(tmp_path, spark):
    rows = [HEADER, "maria,A,2024-01-01", "first,A,2024-01-01"]
    run = ingested(log := write(tmp_path / "events.csv", *rows)).run
    erase(run.pipeline, "maria")
    with pytest.raises(InputError, match="typo"):
        ingested(write(log, *rows, "more,A,2024-01-01"), {"filter": "typo > 0"}, spark=spark)
    assert "first" in users(ingested(write(log, HEADER, "next,A,2024-01-02")))
