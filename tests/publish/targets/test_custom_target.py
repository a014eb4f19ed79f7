"""A target that a user wrote, under each command that reaches it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.protocols import Target, TargetError
from evenhand.publish.erasure.forget import forget
from evenhand.publish.ownership import owned_versions
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    holds_live_lists,
    require_usable_target,
)
from evenhand.recommend.shelves import Shelf
from tests.support.publishing import (
    day,
    gated_run,
    publish_run,
    store,
    store_version,
    write_config,
)

SQLITE_TARGET = """\
import sqlite3
from contextlib import closing

from evenhand.protocols import Target


class Sqlite(Target):
    path: str

    def deliver(self, lists):
        with closing(sqlite3.connect(self.path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS lists (user, item, rank)")
            database.execute("DELETE FROM lists")
            database.executemany("INSERT INTO lists VALUES (:user, :item, :rank)", lists.rows())
"""


def configure(folder, code=SQLITE_TARGET, **settings):
    (folder / "site_code.py").write_text(code)
    delivery = {"type": "site_code:Sqlite", "path": "site.db", **settings}
    return Path(write_config(folder, delivery=delivery))


def first_items(folder):
    with closing(sqlite3.connect(folder / "site.db")) as database:
        return dict(database.execute("SELECT user, item FROM lists WHERE rank = 1"))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_it_follows_runs_a_rollback_a_repeated_delivery_and_an_erasure(client, tmp_path):
    config = configure(tmp_path)
    for number in (1, 2):
        result = publish_run(gated_run(day(number), load_pipeline(config)), f"item {number}")
        assert (first_items(tmp_path), result.warnings) == ({"007": f"item {number}"}, [])
    command("rollback", config)
    assert first_items(tmp_path) == {"007": "item 1"}
    (tmp_path / "site.db").unlink()
    assert "Sqlite" in command("deliver", config)
    assert first_items(tmp_path) == {"007": "item 1"}
    command("forget", config, "007")
    assert first_items(tmp_path) == {}


def test_a_copy_of_the_home_must_take_it_over(home, tmp_path, monkeypatch):
    pipeline = load_pipeline(configure(tmp_path))
    store_version(day(1)), owned_versions(store())
    monkeypatch.setenv("EVENHAND_HOME", str(shutil.copytree(home, tmp_path / "copy")))
    for step in (require_usable_target, deliver_live_lists):
        with pytest.raises(InputError, match="--take-over"):
            step(pipeline.delivery, store())
    (problem,) = forget(pipeline, ["7"]).problems
    assert "another home" in problem
    assert not (tmp_path / "site.db").exists()
    deliver_live_lists(pipeline.delivery, store(), take_over=True)
    assert first_items(tmp_path) == {"007": "A"}


@pytest.mark.parametrize(
    ("interfere", "last_items"),
    [
        (lambda: store_version(day(2), item="new"), ["new", "top"]),
        (lambda: ErasedUsers.record(store().root, ["007"]), []),
    ],
    ids=["a newer version", "an erasure"],
)
def test_a_delivery_that_was_overtaken_is_repeated(interfere, last_items):
    deliveries = []

    class Slow(Target):
        def deliver(self, lists):
            deliveries.append([row["item"] for row in lists.rows()])
            if len(deliveries) == 1:
                interfere()

    store_version(day(1), item="old")
    deliver_live_lists(Slow(), store())
    assert deliveries == [["old", "top"], last_items]
    assert holds_live_lists(Slow(), store()) is None


@pytest.mark.parametrize(
    ("error", "stops_a_run"),
    [
        (ConnectionError("no answer"), False),
        (TargetError("no answer"), False),
        (TargetError("no such bucket", is_permanent=True), True),
    ],
)
def test_a_refusal_stops_a_run_and_an_outage_fails_only_the_delivery(error, stops_a_run):
    class Failing(Target):
        def check(self, planned):
            raise error

        deliver = check

    store_version(day(1))
    if stops_a_run:
        with pytest.raises(InputError, match=str(error)):
            require_usable_target(Failing(), store())
    else:
        require_usable_target(Failing(), store())
    with pytest.raises(EvenhandError, match=f"^Failing .*{error}") as raised:
        deliver_live_lists(Failing(), store())
    assert raised.value.exit_status == (2 if stops_a_run else 1)


@pytest.mark.parametrize(
    ("right", "wrong", "facts"),
    [
        ("(Target)", "", r"line 7.*protocols\.Target\b"),
        ("def deliver", "def write", r"line 7.*deliver"),
        ("path: str", "file: str", r"delivery\.path.*file"),
        ("lists.rows()", "lists.row()", r"site_code\.py, line 14.*AttributeError"),
    ],
    ids=["no subclass", "no deliver", "no such setting", "an exception"],
)
def test_a_faulty_class_is_named_with_its_fault(tmp_path, right, wrong, facts):
    config = configure(tmp_path, SQLITE_TARGET.replace(right, wrong))
    store_version(day(1))
    with pytest.raises(InputError, match=facts):
        deliver_live_lists(load_pipeline(config).delivery, store())


def test_the_check_is_told_of_reasons_on_every_shelf_for_users():
    with_reasons = set()

    class Checking(Target):
        def check(self, planned):
            with_reasons.update(x for x, columns in planned.columns.items() if "because" in columns)

        deliver = check

    shelves = {"again": Shelf(), "similar": Shelf(for_="item")}
    require_usable_target(Checking(), store(), shelves=shelves, has_reasons=True)
    assert with_reasons == {"", "again"}
