"""Delivering to a real PostgreSQL."""

import os
import shutil
import threading

import psycopg
import pyarrow as pa
import pytest

from evenhand.errors import EvenhandError, InputError
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.ownership import owned_versions
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    erase_from_target,
    require_usable_target,
)
from evenhand.publish.targets.postgres import LOCK, Postgres
from evenhand.recommend.shelves import Shelf
from tests.support.publishing import day, store, store_version

pytestmark = [pytest.mark.platform, pytest.mark.usefixtures("database")]

DELIVERY = Postgres(table="public.lists")
FIRST = "SELECT item_id FROM lists WHERE rank = 1"


def test_ids_arrive_as_written_with_the_visitors_list(database):
    ids = ["007", 'a,"b"\n\\.\n', "\\N", "'); DROP TABLE lists; --", "東京", "=1"]
    rows = [[id_, id_, 1, -0.5, "model"] for id_ in ids]
    part = store().files(store_version(day(1))).lists / "part-00000.parquet"
    part.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=PUBLISHED_SCHEMA))
    deliver_live_lists(DELIVERY, store())
    assert sorted(map(list, database.query("SELECT * FROM lists"))) == sorted(rows)
    assert database.query("SELECT * FROM lists_visitors") == [("top", 1, 0.25, "popular")]


def test_readers_see_the_old_lists_or_the_new_and_keep_their_views(database):
    store_version(day(1), item="old")
    deliver_live_lists(DELIVERY, store())
    database.query(f"CREATE VIEW firsts AS {FIRST}")
    with psycopg.connect(database.url) as early, psycopg.connect(database.url) as holding:
        early.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        early.execute("SELECT 1")
        holding.execute(FIRST)
        store_version(day(2), item="new")
        deliver_live_lists(DELIVERY, store())
        assert early.execute(FIRST).fetchall() == [("old",)]
    assert database.query("SELECT * FROM firsts") == [("new",)]


def test_a_delivery_that_fails_half_way_changes_nothing(database):
    old = store_version(day(1), item="old")
    deliver_live_lists(DELIVERY, store())
    lists = store().files(store_version(day(2), item="new")).lists
    (lists / "part-00000.parquet").copy_to(lists / "part-00001.parquet")
    with pytest.raises(EvenhandError, match=r"stays as it was .* duplicate key"):
        deliver_live_lists(DELIVERY, store())
    assert database.query(FIRST) == [("old",)]
    assert database.query("SELECT version FROM evenhand_live") == [(old.name,)]


def test_what_is_live_is_read_under_the_lock(database):
    store_version(day(1), item="old")
    waiting = threading.Thread(target=deliver_live_lists, args=(DELIVERY, store()))
    with psycopg.connect(database.url) as rival:
        rival.execute("SELECT pg_advisory_xact_lock(%s)", [LOCK])
        waiting.start()
        while not database.query("SELECT 1 FROM pg_locks WHERE NOT granted"):
            assert waiting.is_alive()
        store_version(day(2), item="new")
    waiting.join()
    assert database.query(FIRST) == [("new",)]


def test_a_table_that_holds_anything_else_is_left_alone(database):
    database.query("CREATE TABLE orders AS SELECT 1 AS id")
    store_version(day(1))
    deliver_live_lists(DELIVERY, store())
    database.query("UPDATE evenhand_live SET pipeline = 'other'")
    for table in ("orders", "lists"):
        with pytest.raises(InputError, match="did not write"):
            deliver_live_lists(Postgres(table=table), store())
    assert database.query("SELECT * FROM orders") == [(1,)]


def test_a_table_that_was_made_beforehand_is_filled_by_name(database):
    database.query(
        "CREATE TABLE lists (id serial, item_id text, user_id text, source text, score real, "
        "rank int, at timestamp DEFAULT now()); CREATE TABLE short (user_id text)"
    )
    store_version(day(1))
    deliver_live_lists(DELIVERY, store())
    assert database.query("SELECT user_id, item_id FROM lists WHERE rank = 1") == [("007", "A")]
    with pytest.raises(InputError, match="short has no column item_id"):
        deliver_live_lists(Postgres(table="short"), store())


def test_a_second_role_is_told_the_grant_that_it_needs(database, monkeypatch):
    store_version(day(1))
    deliver_live_lists(DELIVERY, store())
    database.query(f"CREATE ROLE other LOGIN PASSWORD '{database.password}'")
    database.query("GRANT USAGE, CREATE ON SCHEMA public TO other")
    monkeypatch.setenv(DELIVERY.url_env, database.url.replace("//shop:", "//other:"))
    with pytest.raises(InputError, match="GRANT") as caught:
        deliver_live_lists(Postgres(table="theirs"), store())
    database.query(str(caught.value).partition("give: ")[2])
    deliver_live_lists(Postgres(table="theirs"), store())
    assert database.query("SELECT count(*) FROM theirs") == [(2,)]


def test_a_table_belongs_to_one_home_until_it_is_taken_over(database, home, tmp_path, monkeypatch):
    store_version(day(1), item="ours")
    owned_versions(store())
    deliver_live_lists(DELIVERY, store())
    for other in (tmp_path / "laptop", shutil.copytree(home, tmp_path / "copy")):
        monkeypatch.setenv("EVENHAND_HOME", str(other))
        store_version(day(2), item="theirs")
        for step in (require_usable_target, deliver_live_lists):
            with pytest.raises(InputError, match="belongs to another"):
                step(DELIVERY, store())
    assert database.query(FIRST) == [("ours",)]
    deliver_live_lists(DELIVERY, store(), take_over=True)
    assert database.query(FIRST) == [("theirs",)]
    monkeypatch.setenv("EVENHAND_HOME", str(home))
    with pytest.raises(InputError, match="belongs to another"):
        deliver_live_lists(DELIVERY, store())


def test_a_wrong_password_is_not_repeated(database, monkeypatch):
    store_version(day(1))
    url = os.environ[DELIVERY.url_env].replace(database.password, "hunter2")
    monkeypatch.setenv(DELIVERY.url_env, url)
    with pytest.raises(EvenhandError, match="password authentication failed") as caught:
        deliver_live_lists(DELIVERY, store())
    assert "hunter2" not in str(caught.value)


def test_shelves_are_delivered_erased_and_withdrawn_with_the_main_lists(database):
    store_version(day(1), item="old")
    files = store().files(store_version(day(2), item="new"))
    for part in ("lists", "visitors.parquet"):
        (files.folder / part).copy_to(files.shelf("again").folder / part)
    by_item = files.lists.read_table().rename_columns({"user": "for_item"})
    (files.shelf("similar").lists / "part-00000.parquet").write_table(by_item)
    database.query("CREATE TABLE lists_similar AS SELECT 1 AS id")
    with pytest.raises(InputError, match=r"lists_similar .* did not write"):
        require_usable_target(DELIVERY, store(), shelves={"similar": Shelf(for_="item")})
    database.query("DROP TABLE lists_similar")

    def sizes():
        tables = ("lists", "lists_again", "lists_again_visitors", "lists_similar", "evenhand_live")
        return [database.query(f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    deliver_live_lists(DELIVERY, store())
    assert sizes() == [2, 2, 1, 2, 3]
    assert ("007", "new") in database.query("SELECT for_item, item_id FROM lists_similar")
    # An item may have the same id as a user.
    assert (erase_from_target(DELIVERY, store(), ["007"]), sizes()) == (4, [0, 0, 1, 2, 3])
    store().withdraw_live()
    deliver_live_lists(DELIVERY, store())
    assert (database.query(FIRST), sizes()) == ([("old",)], [2, 0, 0, 0, 1])


def test_a_table_gains_the_column_of_reasons_and_keeps_it_after_a_rollback(database):
    store_version(day(1))
    deliver_live_lists(DELIVERY, store())
    part = store().files(store_version(day(2), item="B")).lists / "part-00000.parquet"
    part.write_table(part.read_table().append_column("because", [["X", None]]))
    deliver_live_lists(DELIVERY, store())
    query = "SELECT item_id, because FROM lists ORDER BY rank"
    assert database.query(query) == [("B", "X"), ("top", None)]
    store().withdraw_live()
    deliver_live_lists(DELIVERY, store())
    assert database.query(query) == [("A", None), ("top", None)]
