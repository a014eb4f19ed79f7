"""Targets that have lost their lists, that refuse a delivery, or that are set up unusually."""

import json
import re
import shutil
from pathlib import Path

import pytest
from deltalake import DeltaTable

from evenhand.errors import EvenhandError, InputError
from evenhand.publish.erasure.forget import forget
from evenhand.publish.sync import target_warning
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    erase_from_target,
    holds_live_lists,
    require_usable_target,
)
from evenhand.publish.targets.delta import Delta
from evenhand.publish.targets.postgres import Postgres
from evenhand.publish.targets.redis import Redis
from tests.publish.targets.support import USERS, write_shop
from tests.support.ports import free_port
from tests.support.publishing import day, gated_run, publish_run, shop, store, store_version
from tests.support.redis import items_of

pytestmark = pytest.mark.platform

POSTGRES, REDIS = Postgres(table="lists"), Redis(prefix="shop")


@pytest.fixture
def delta(tmp_path):
    return Delta(path=str(tmp_path / "lake" / "lists"))


@pytest.fixture
def clerk(database, monkeypatch):
    """Makes a role that has no rights, and delivers as that role."""
    database.query(
        f"DROP ROLE IF EXISTS clerk; CREATE ROLE clerk LOGIN PASSWORD '{database.password}';"
        "GRANT USAGE ON SCHEMA public TO clerk"
    )
    return lambda: monkeypatch.setenv(POSTGRES.url_env, database.url.replace("//shop:", "//clerk:"))


def publish_shop(number=1):
    write_shop(store().files(store_version(day(number))), f"of day {number}")


def assert_noticed_and_refilled(target, lose, read):
    publish_shop()
    assert not holds_live_lists(target, store())
    deliver_live_lists(target, store())
    whole = read()
    assert holds_live_lists(target, store())
    lose()
    assert not holds_live_lists(target, store())
    require_usable_target(target, store())
    deliver_live_lists(target, store())
    assert read() == whole
    assert holds_live_lists(target, store())
    publish_shop(2)
    assert not holds_live_lists(target, store())


@pytest.mark.parametrize(
    "loss",
    [
        "TRUNCATE lists",
        "DELETE FROM lists WHERE user_id = 'u7'",
        "DROP TABLE lists_similar",
        "DELETE FROM lists_visitors",
        "DROP TABLE lists, lists_visitors, lists_similar, evenhand_live",
    ],
)
def test_postgres_that_lost_rows_is_noticed_and_refilled(database, loss):
    def read():
        tables = ("lists", "lists_visitors", "lists_similar")
        return [sorted(database.query(f"SELECT * FROM {table}")) for table in tables]

    assert_noticed_and_refilled(POSTGRES, lambda: database.query(loss), read)


@pytest.mark.parametrize(
    "loss", ["FLUSHALL", "DEL shop:lists:similar", "DEL shop:live", "HDEL shop:lists u7"]
)
def test_redis_that_lost_keys_is_noticed_and_refilled(site, loss):
    def read():
        return [site.hgetall(key) for key in ("shop:lists", "shop:lists:similar")]

    assert_noticed_and_refilled(REDIS, lambda: site.execute_command(*loss.split()), read)


def data_files(delta):
    return sorted(Path(delta.path).rglob("shelf=*/*.parquet"))


@pytest.mark.parametrize(
    "loss",
    [
        lambda delta: data_files(delta)[-1].unlink(),
        lambda delta: [file.unlink() for file in data_files(delta)],
        lambda delta: data_files(delta)[0].write_bytes(b"cut short"),
        lambda delta: DeltaTable(delta.path).delete("shelf = 'similar'"),
        lambda delta: shutil.rmtree(delta.path),
    ],
    ids=["a file", "all files", "half a file", "rows", "the folder"],
)
def test_delta_that_lost_files_is_noticed_and_refilled(delta, loss):
    def read():
        return sorted(map(str, DeltaTable(delta.path).to_pyarrow_table().to_pylist()))

    assert_noticed_and_refilled(delta, lambda: loss(delta), read)


def test_a_damaged_delta_table_of_unknown_origin_is_mended_by_taking_it_over(delta):
    publish_shop()
    deliver_live_lists(delta, store())
    # As an earlier release wrote it, without the origin in its commit.
    commit = Path(delta.path, "_delta_log", f"{0:020}.json")
    actions = [json.loads(line) for line in commit.read_text().splitlines()]
    for action in actions:
        action.get("commitInfo", {}).pop("evenhand", None)
    commit.write_text("\n".join(map(json.dumps, actions)))
    for file in data_files(delta):
        file.unlink()
    for step in (require_usable_target, deliver_live_lists):
        with pytest.raises(InputError, match=r"lost a data file.*--take-over"):
            step(delta, store())
    deliver_live_lists(delta, store(), take_over=True)
    assert holds_live_lists(delta, store())


@pytest.mark.parametrize("name", ["a%20b", "lake[1]", "a|b", "a\\b"])
def test_a_path_that_delta_cannot_use_is_refused_before_anything_is_written(tmp_path, name):
    store_version(day(1))
    target = Delta(path=str(tmp_path / name / "lists"))
    for step in (require_usable_target, deliver_live_lists):
        with pytest.raises(InputError, match=r"^delivery\.path: .* Name a path without it"):
            step(target, store())
    assert not (tmp_path / name).exists()


def test_a_delta_path_below_a_file_is_a_refusal(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be used"):
        require_usable_target(Delta(path=str(tmp_path / "file" / "lists")), store())


def test_every_target_is_still_whole_after_an_erasure(database, site, delta):
    publish_shop()
    for target in (POSTGRES, REDIS, delta):
        deliver_live_lists(target, store())
    for target in (POSTGRES, REDIS, delta):
        assert not forget(shop(delivery=target), ["u1"]).problems
        assert holds_live_lists(target, store())


def test_a_redis_over_its_memory_still_erases_a_user_and_frees_a_draft(site):
    publish_shop()
    deliver_live_lists(REDIS, store())
    site.hset("shop:draft:of-a-killed-run", "u1", "x")
    site.sadd("shop:drafts", "shop:draft:of-a-killed-run")
    site.config_set("maxmemory", 1)
    assert erase_from_target(REDIS, store(), ["u1"]) == 2
    assert (items_of(site, "u1"), site.keys("shop:draft*")) == (None, [])


def test_a_draft_that_filled_redis_is_freed_by_the_next_delivery(site):
    publish_shop()
    usual = site.info("memory")["used_memory"]
    site.hset("shop:draft:of-a-killed-run", mapping=dict.fromkeys(USERS[:50], "x" * 200_000))
    site.sadd("shop:drafts", "shop:draft:of-a-killed-run")
    site.config_set("maxmemory", usual + 5_000_000)
    require_usable_target(REDIS, store())
    deliver_live_lists(REDIS, store())
    assert holds_live_lists(REDIS, store())


def test_a_user_is_erased_from_a_redis_that_lost_its_state(site):
    publish_shop()
    deliver_live_lists(REDIS, store())
    site.delete("shop:live")
    assert (erase_from_target(REDIS, store(), ["u1"]), items_of(site, "u1")) == (2, None)


def test_a_replica_or_a_database_that_redis_lacks_stops_a_run(site, redis_server, monkeypatch):
    site.replicaof("127.0.0.1", free_port())
    try:
        with pytest.raises(InputError, match="read only replica"):
            require_usable_target(REDIS, store())
    finally:
        site.replicaof("NO", "ONE")
    monkeypatch.setenv(REDIS.url_env, redis_server.removesuffix("/0") + "/99")
    with pytest.raises(InputError, match="DB index is out of range"):
        require_usable_target(REDIS, store())


def test_deliveries_pass_through_pgbouncer(database, monkeypatch):
    with database.behind_pgbouncer() as address:
        monkeypatch.setenv(POSTGRES.url_env, address)
        for number in (1, 2, 3):
            publish_shop(number)
            require_usable_target(POSTGRES, store())
            deliver_live_lists(POSTGRES, store())
        assert erase_from_target(POSTGRES, store(), ["u1"]) == 2
    assert database.query("SELECT DISTINCT item_id FROM lists WHERE rank = 1") == [("of day 3",)]


@pytest.mark.parametrize(
    ("part", "changed", "message"),
    [
        ("//shop:", "//clerk:", "permission denied for schema public.*GRANT USAGE, CREATE"),
        ("//shop:", "//nobody:", "authentication failed"),
        ("/postgres$", "/nowhere", 'database "nowhere" does not exist'),
        ("$", "?options=-cdefault_transaction_read_only%3Don", "read-only transaction"),
        ("$", "?options=-csearch_path%3Dnowhere", "no schema has been selected"),
        ("$", "?sslmode=require", "does not support SSL"),
    ],
)
def test_a_lasting_refusal_of_postgres_stops_a_run(
    database, clerk, monkeypatch, part, changed, message
):
    monkeypatch.setenv(POSTGRES.url_env, re.sub(part, changed, database.url))
    with pytest.raises(InputError, match=message):
        require_usable_target(POSTGRES, store())


def test_the_early_check_leaves_no_table_and_lets_an_outage_pass(database, monkeypatch):
    require_usable_target(POSTGRES, store())
    assert database.query("SELECT * FROM pg_tables WHERE schemaname = 'public'") == []
    monkeypatch.setenv(POSTGRES.url_env, f"postgresql://shop@127.0.0.1:{free_port()}/postgres")
    require_usable_target(POSTGRES, store())
    publish_shop()
    with pytest.raises(EvenhandError) as raised:
        holds_live_lists(POSTGRES, store())
    assert not isinstance(raised.value, InputError)


@pytest.mark.parametrize(
    ("change", "has_reasons", "message"),
    [
        ("SELECT 1", True, "ALTER TABLE .* ADD because text"),
        ("TRUNCATE lists; ALTER TABLE lists ADD shop int NOT NULL", False, "column shop"),
        ("ALTER TABLE lists ENABLE ROW LEVEL SECURITY", False, "row-level security"),
    ],
)
def test_a_table_that_could_not_be_filled_stops_a_run(
    database, clerk, change, has_reasons, message
):
    store_version(day(1))
    deliver_live_lists(POSTGRES, store())
    database.query("GRANT SELECT, INSERT, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    clerk()
    require_usable_target(POSTGRES, store())
    database.query(change)
    with pytest.raises(InputError, match=message):
        require_usable_target(POSTGRES, store(), has_reasons=has_reasons)


def sample_ids(database):
    """The users' ids that the planner's statistics hold."""
    query = (
        "SELECT unnest(most_common_vals::text::text[] || histogram_bounds::text::text[]) "
        "FROM pg_stats WHERE attname = 'user_id'"
    )
    return {row[0] for row in database.query(query)}


def test_an_id_that_stays_in_the_statistics_is_reported_until_the_owner_analyses(database, clerk):
    publish_shop()
    deliver_live_lists(POSTGRES, store())
    user = min(sample_ids(database))
    database.query("GRANT SELECT, INSERT, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    clerk()
    with pytest.raises(EvenhandError, match=r"rows are deleted.*`VACUUM ANALYZE lists`") as raised:
        erase_from_target(POSTGRES, store(), [user])
    assert user not in str(raised.value)
    assert database.query(f"SELECT * FROM lists WHERE user_id = '{user}'") == []
    database.query("ANALYZE lists")
    assert erase_from_target(POSTGRES, store(), [user]) == 0


def test_a_table_that_is_left_empty_keeps_no_id_in_its_statistics(database):
    store_version(day(1))
    files = store().files(store_version(day(2)))
    for part in ("lists", "visitors.parquet"):
        (files.folder / part).copy_to(files.shelf("again").folder / part)
    deliver_live_lists(POSTGRES, store())
    store().withdraw_live()
    deliver_live_lists(POSTGRES, store())
    assert "007" in sample_ids(database)
    erase_from_target(POSTGRES, store(), ["007"])
    assert "007" not in sample_ids(database)
    assert database.query("SELECT * FROM lists UNION ALL SELECT * FROM lists_again") == []


def test_a_vacuum_that_times_out_does_not_fail_a_delivery(database, monkeypatch):
    store_version(day(1), item="old")
    deliver_live_lists(POSTGRES, store())
    store_version(day(2), item="new")
    # Only ANALYZE works out the expression of these statistics.
    database.query(
        "CREATE FUNCTION slow(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(30); RETURN $1; END';"
        "CREATE STATISTICS slowly ON (slow(item_id)) FROM lists"
    )
    monkeypatch.setenv(POSTGRES.url_env, f"{database.url}?options=-cstatement_timeout%3D2000")
    deliver_live_lists(POSTGRES, store())
    assert database.query("SELECT item_id FROM lists WHERE rank = 1") == [("new",)]


def damage_live_lists():
    store().require_published().files.parts()[0].write_bytes(b"cut short")


@pytest.mark.parametrize("name", ["postgres", "redis", "delta"])
def test_a_night_replaces_live_lists_whose_files_are_damaged(client, database, site, delta, name):
    pipeline = shop(delivery={"postgres": POSTGRES, "redis": REDIS, "delta": delta}[name])
    publish_run(gated_run(day(1), pipeline))
    damage_live_lists()
    assert "could not be checked" in target_warning(pipeline)
    publish_run(gated_run(day(2), pipeline))
    assert store().live().date == day(2)
    assert holds_live_lists(pipeline.delivery, store())


@pytest.mark.parametrize("target", [POSTGRES, REDIS], ids=lambda target: target.type)
def test_a_user_is_erased_from_the_target_although_the_live_files_are_damaged(
    database, site, target
):
    store_version(day(1))
    deliver_live_lists(target, store())
    damage_live_lists()
    assert forget(shop(delivery=target), ["007"]).removed[target.title] == {"recommendation": 2}


def test_tables_that_were_emptied_by_hand_keep_no_id_in_their_statistics(database):
    store_version(day(1))
    deliver_live_lists(POSTGRES, store())
    database.query("DELETE FROM lists; DELETE FROM lists_visitors; DELETE FROM evenhand_live")
    assert "007" in sample_ids(database)
    erase_from_target(POSTGRES, store(), ["007"])
    assert "007" not in sample_ids(database)


def test_a_role_that_cannot_clear_an_emptied_tables_statistics_says_so(database, clerk):
    store_version(day(1))
    deliver_live_lists(POSTGRES, store())
    database.query("DELETE FROM lists; DELETE FROM lists_visitors; DELETE FROM evenhand_live")
    database.query("GRANT SELECT, INSERT, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    clerk()
    with pytest.raises(EvenhandError, match="pg_stats"):
        erase_from_target(POSTGRES, store(), ["007"])
