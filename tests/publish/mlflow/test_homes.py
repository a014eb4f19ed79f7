"""Homes that are moved or copied, or that share an MLflow store with another."""

import datetime as dt
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.errors import InputError
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run
from evenhand.publish import sync
from evenhand.publish.mlflow.backend import sqlite_uri
from evenhand.publish.ownership import OWNER_FILE, claim_all_versions, owned_versions
from evenhand.publish.retention import apply_retention
from evenhand.publish.rollback import roll_back
from tests.support.mlflow_views import champion, model_states, served_item
from tests.support.publishing import (
    day,
    gated_run,
    ingest_result,
    publish_run,
    shop,
    store,
    store_version,
    write_config,
)

LATER = dt.datetime.now(dt.UTC) + dt.timedelta(99)


@pytest.fixture
def use(monkeypatch):
    def use(home):
        monkeypatch.setenv("EVENHAND_HOME", str(home))
        return home

    return use


@pytest.fixture
def shared(tmp_path, empty_mlflow_store, monkeypatch):
    """A client of a database that lies in no home."""
    shutil.copy(empty_mlflow_store, tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri(tmp_path))
    return MlflowClient(sqlite_uri(tmp_path), sqlite_uri(tmp_path))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_moved_home_serves_its_model_and_a_copy_touches_only_itself(client, home, tmp_path, use):
    publish_run(gated_run(day(1)), "first")
    moved = use(home.rename(tmp_path / "moved 100%"))
    CliRunner().invoke(app, ["versions", write_config(tmp_path)], catch_exceptions=False)
    assert served_item(sqlite_uri(moved)) == "first"
    after_move = MlflowClient(sqlite_uri(moved), sqlite_uri(moved))
    model_version = after_move.get_model_version("shop", "1")
    for page in (after_move.get_registered_model("shop"), model_version):
        assert sqlite_uri(moved) in page.description
    assert "report.html" in {file.path for file in after_move.list_artifacts(model_version.run_id)}

    before, copy = contents(moved), use(shutil.copytree(moved, tmp_path / "copy"))
    publish_run(gated_run(day(1)), "second")
    store_version(day(2)), store_version(day(3))
    assert served_item(sqlite_uri(copy)) == "second"
    apply_retention(shop(), LATER)
    assert not list(copy.rglob("MLmodel"))
    assert contents(moved) == before
    assert not home.exists()


def test_champion_belongs_to_one_home_until_it_is_taken_over(shared, home, tmp_path, use):
    ours = publish_run(gated_run(day(1))).details["version"]
    store_version(day(2)), store_version(day(3))
    before = contents(home)
    for other in (tmp_path / "laptop", shutil.copytree(home, tmp_path / "copy")):
        use(other)
        run = Run(shop(), "night", day(4))
        run.save_result(0, "ingest", ingest_result(day(4)))
        # Without Spark, no stage could even begin.
        with pytest.raises(InputError, match=f"champion .* holds version {ours}.*--take-over"):
            run_night(None, run, ["validate"])
    with pytest.raises(InputError, match="belongs to another"):
        roll_back(shop())
    apply_retention(shop(), LATER)
    assert publish_run(gated_run(day(4), publish=False)).details["state"] == "trial"
    assert (champion(shared), model_states(shared)) == (ours, ["live"])

    theirs = publish_run(gated_run(day(4), take_over=True), "theirs").details["version"]
    assert (champion(shared), model_states(shared)) == (theirs, ["published", "live"])
    assert contents(home) == before
    use(home)
    with pytest.raises(InputError, match="belongs to another"):
        sync.prepare_to_sync(shop())

    use((tmp_path / "copy").rename(tmp_path / "moved"))
    sync.prepare_to_sync(shop())
    assert served_item(shared.tracking_uri) == "theirs"


@pytest.mark.parametrize(
    ("is_copied", "is_left", "machine", "is_own"),
    [
        (False, False, None, True),
        (False, False, "another container", True),
        (True, False, None, True),
        (True, True, None, False),
        (True, False, "a laptop", False),
    ],
    ids=["renamed", "mounted elsewhere", "moved to another disk", "copied", "taken away"],
)
def test_only_a_copy_loses_its_claim(
    home, tmp_path, use, monkeypatch, is_copied, is_left, machine, is_own
):
    made = store_version(day(1)).name
    assert owned_versions(store()) == {made}
    use((shutil.copytree if is_copied else shutil.move)(home, tmp_path / "new"))
    if is_copied and not is_left:
        shutil.rmtree(home)
    if machine:
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
    assert (made in owned_versions(store())) == is_own
    assert store_version(day(2)).name in owned_versions(store())


def see_from(monkeypatch, machine):
    """As on a mount that numbers its inodes anew on each machine."""

    def stat(path, **options):
        found = os.stat(path, **options)  # noqa: PTH116
        inode = hash((machine, found.st_ino)) % 2**32
        return os.stat_result((found[0], inode, *found[2:]), {"st_ctime_ns": found.st_ctime_ns})

    monkeypatch.setattr(socket, "gethostname", lambda: machine)
    monkeypatch.setattr(Path, "stat", stat)


def test_a_home_on_a_mount_with_unstable_inodes_stays_the_owner(monkeypatch):
    made = set()
    for number in (1, 2, 3):
        with monkeypatch.context() as patch:
            see_from(patch, f"pod-{number}")
            assert owned_versions(store()) == made
        made.add(store_version(day(number)).name)


def test_a_copy_at_the_same_path_on_another_machine_needs_one_take_over(
    home, tmp_path, monkeypatch
):
    made, first_machine = store_version(day(1)).name, socket.gethostname()
    owned_versions(store())

    def carry_to(machine):
        # Two files that are made within a tick of the kernel's clock have the same time.
        time.sleep(0.05)
        shutil.copytree(home.rename(tmp_path / f"before {machine}"), home)
        monkeypatch.setattr(socket, "gethostname", lambda: machine)

    carry_to("staging")
    assert owned_versions(store()) == set()
    claim_all_versions(store())
    # A mount on which neither inodes nor times are stable looks like this.
    carry_to(first_machine)
    assert owned_versions(store()) == {made}
    carry_to("a laptop")
    assert owned_versions(store()) == set()


def test_an_earlier_releases_record_keeps_the_claim_in_another_container():
    made, root = store_version(day(1)).name, store().root
    inode = Path(root.path).stat().st_ino
    record = {"format": 1, "address": root.address, "machine": "gone", "inode": inode}
    (root / OWNER_FILE).write_json(record | {"inherited": []})
    assert owned_versions(store()) == {made}


def test_a_home_without_a_record_adopts_the_versions_that_it_holds():
    made = store_version(day(1)).name
    assert not (store().root / OWNER_FILE).exists()
    assert owned_versions(store()) == {made}
