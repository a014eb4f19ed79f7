"""What a power cut or a full disk leaves behind, and what the user is told."""

import errno
import os

import pytest
from sqlalchemy import Engine, event

from evenhand.cli.common import explain_unexpected
from evenhand.errors import EvenhandError
from evenhand.publish.mlflow.client import open_tracker
from tests.ingest.support import ingested, write, write_day
from tests.support.publishing import day, gated_run, publish_run, shop, store


@pytest.fixture
def before_each_sync(monkeypatch):
    """Takes a function, and calls it with the inode of each file that is about to be synced."""

    def watch(look, real=os.fsync):
        def fsync(descriptor):
            look(os.fstat(descriptor).st_ino)
            real(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)

    return watch


def not_synced_by(commit, synced):
    """The files in and under the folder of `commit` that did not reach the disk before it did."""
    last = {inode: position for position, inode in enumerate(synced)}
    deadline = last.get(commit.stat().st_ino, -1)
    files = [file for file in commit.parent.rglob("*") if file.is_file()]
    assert len(files) > 3
    return [file.name for file in files if last.get(file.stat().st_ino, len(synced)) > deadline]


def test_the_ledger_reaches_the_disk_after_all_that_it_names(tmp_path, home, before_each_sync):
    synced = []
    before_each_sync(synced.append)
    for number in (1, 2):
        write_day(tmp_path / "logs", number, "u,A")
    ingested(tmp_path / "logs")
    assert not_synced_by(home / "log/ingest/ledger.json", synced) == []


def test_a_manifest_reaches_the_disk_after_its_version(client, home, before_each_sync):
    synced = []
    before_each_sync(synced.append)
    publish_run(gated_run(day(1)))
    assert not_synced_by(home / store().live().files.manifest.path, synced) == []


def test_leftovers_are_cleared_before_a_new_copy_needs_their_room(tmp_path, home, before_each_sync):
    ingested(write_day(tmp_path / "logs", 1, "u,A").parent)
    leftover, was_there = write(home / "log/ingest/copies/killed", "x"), []
    before_each_sync(lambda inode: was_there.append(leftover.exists()))
    ingested(write_day(tmp_path / "logs", 2, "u,A").parent)
    assert set(was_there) == {False}


def test_mlflows_database_on_a_full_disk_prints_no_stack_trace(client, capfd):
    def forbid_growing(connection):
        connection.connection.cursor().execute("PRAGMA max_page_count = 1")

    with open_tracker(shop()) as tracker:
        run_id = client.create_run(tracker.experiment).info.run_id
    event.listen(Engine, "engine_connect", forbid_growing)
    try:
        with pytest.raises(EvenhandError, match="disk is full"), open_tracker(shop()):  # noqa: PT012
            for number in range(100):
                client.set_tag(run_id, f"tag {number}", "x" * 5_000)
    finally:
        event.remove(Engine, "engine_connect", forbid_growing)
    assert "Traceback" not in capfd.readouterr().err


def test_a_write_to_a_full_disk_says_where_and_what_to_do(home):
    home.mkdir()
    message = str(
        explain_unexpected(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "The command")
    )
    assert f"a disk is full. {home} has " in message
    assert "TMPDIR" in message
