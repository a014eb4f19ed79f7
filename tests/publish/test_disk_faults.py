"""The order in which files reach the disk, which decides what a power cut or a full disk leaves."""

import os

import pytest

from tests.ingest.support import ingested, write, write_day
from tests.support.publishing import day, gated_run, publish_run, store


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
