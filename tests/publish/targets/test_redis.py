"""Delivering to a real Redis."""

import json
import os
import shutil
import signal
import threading

import pytest

from evenhand.errors import EvenhandError, InputError
from evenhand.pipeline.stages.publish import publish_version
from evenhand.publish.erasure.forget import forget
from evenhand.publish.ownership import owned_versions
from evenhand.publish.rollback import roll_back
from evenhand.publish.targets import redis as redis_target
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    require_usable_target,
)
from evenhand.publish.targets.redis import Redis
from evenhand.spark.tasks import Workers
from tests.publish.targets.support import USERS, write_lists, write_shop
from tests.support.ports import free_port
from tests.support.processes import together
from tests.support.publishing import day, gated_run, shop, store, store_version
from tests.support.redis import items_of

pytestmark = [pytest.mark.platform, pytest.mark.usefixtures("site")]

DELIVERY = Redis(prefix="shop")


def publish(spark, number):
    run = gated_run(day(number), shop(delivery=DELIVERY))
    publish_version(run, lambda files: write_shop(files, f"of day {number}"), Workers(spark))


def publish_and_die(number):
    add = redis_target._add_fields

    def add_and_die(*arguments):
        add(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    redis_target._add_fields = add_and_die
    publish(None, number)


def test_a_reader_sees_whole_versions_through_a_publish_a_kill_and_a_rollback(spark, site, client):
    seen, done = [], threading.Event()

    def poll():
        while not done.wait(0.001):
            with site.pipeline() as at_once:
                at_once.hmget("shop:lists", USERS[0], USERS[-1]).hmget("shop:lists:similar", "u1")
                values = [value for found in at_once.execute() for value in found]
            found = {value and json.loads(value)["items"][0] for value in values}
            if [found] != seen[-1:]:
                seen.append(found)

    publish(spark, 1)
    reader = threading.Thread(target=poll)
    reader.start()
    try:
        publish(spark, 2)
        assert together((publish_and_die, 3)) == [-signal.SIGKILL]
        assert site.keys("shop:draft:*")
        publish(spark, 4)
        for _ in range(2):
            roll_back(shop(delivery=DELIVERY))
        done.wait(0.05)
    finally:
        done.set()
        reader.join()
    assert seen == [{f"of day {number}"} for number in (1, 2, 4, 3, 2)]
    assert set(site.keys()) == {"shop:live", "shop:lists", "shop:lists:similar"}
    assert site.hget("shop:live", "date") == str(day(2))


def test_ids_stay_text_and_no_batch_cuts_a_list(site, monkeypatch):
    monkeypatch.setattr(redis_target, "BATCH_ROWS", 3)
    ids = ["007", 'a "b"\r\n\\', "*", "{x}:lists", "東京", "$3\r\nDEL"]
    files = store().files(store_version(day(1)))
    write_lists(files, "user", ids, ids[1], because=[ids[4], None] * len(ids))
    deliver_live_lists(DELIVERY, store())
    found = {key: json.loads(value) for key, value in site.hgetall("shop:lists").items()}
    own = {"items": [ids[1], "top"], "because": [ids[4], None]}
    assert found == dict.fromkeys(ids, own) | {"": {"items": ["top"]}}


def test_a_shelf_that_is_gone_goes_and_a_flushed_hash_comes_back(site):
    write_shop(store().files(store_version(day(1))), "old")
    deliver_live_lists(DELIVERY, store())
    store_version(day(2), item="new")
    deliver_live_lists(DELIVERY, store())
    assert set(site.keys()) == {"shop:live", "shop:lists"}
    site.delete("shop:lists")
    deliver_live_lists(DELIVERY, store())
    assert items_of(site, "007") == ["new", "top"]


def test_a_full_redis_keeps_the_old_lists_and_gets_its_memory_back(site, spark):
    store_version(day(1), item="old")
    deliver_live_lists(DELIVERY, store())
    write_shop(store().files(store_version(day(2))), "new" * 150)
    site.config_set("maxmemory", site.info("memory")["used_memory"] + 500_000)
    with pytest.raises(
        EvenhandError, match=r"^Redis \(\w+\) .* stays as it was .*maxmemory[^\n]*$"
    ):
        deliver_live_lists(DELIVERY, store(), workers=Workers(spark))
    assert items_of(site, "007") == ["old", "top"]
    assert set(site.keys()) == {"shop:live", "shop:lists"}


@pytest.mark.parametrize("meanwhile", ["erasure", "newer version", "eviction"])
def test_what_happens_during_a_delivery_is_heeded(site, monkeypatch, meanwhile):
    write_shop(store().files(store_version(day(1))), "old")
    pipeline, write, calls = shop(delivery=DELIVERY), redis_target.PipelineKeys._write_drafts, []

    def write_and_interfere(keys, lists, drafts):
        sizes = write(keys, lists, drafts)
        calls.append(lists.version)
        if len(calls) == 1 and meanwhile == "erasure":
            written = site.hgetall(drafts[""])
            forget(pipeline, ["u1"])
            # As an executor would that had read its file before.
            write(keys, lists, drafts)
            site.hset(drafts[""], mapping=written)
        elif len(calls) == 1:
            site.hdel(drafts[""], "u1") if meanwhile == "eviction" else store_version(
                day(2), item="new"
            )
        return sizes

    monkeypatch.setattr(redis_target.PipelineKeys, "_write_drafts", write_and_interfere)
    deliver_live_lists(DELIVERY, store())
    assert items_of(site, "u1") == (["old", "top"] if meanwhile == "eviction" else None)
    assert site.hget("shop:live", "version") == store().require_published().name
    assert not site.keys("shop:draft*")


def test_forget_takes_a_user_but_not_the_item_of_the_same_id(site):
    write_shop(store().files(store_version(day(1))), "A")
    deliver_live_lists(DELIVERY, store())
    erasure = forget(shop(delivery=DELIVERY), ["u1"])
    assert (erasure.problems, erasure.removed["Redis"]) == ([], {"recommendation": 2})
    assert (items_of(site, "u1"), items_of(site, "u2")) == (None, ["A", "top"])
    assert items_of(site, "u1", "shop:lists:similar") == ["A", "top"]


def test_others_keys_and_another_homes_lists_are_left_alone(site, home, monkeypatch, tmp_path):
    store_version(day(1))
    site.set("shop:lists", "the site's own")
    with pytest.raises(InputError, match="did not write shop:lists"):
        require_usable_target(DELIVERY, store())
    site.delete("shop:lists")
    deliver_live_lists(DELIVERY, store())
    owned_versions(store())
    monkeypatch.setenv("EVENHAND_HOME", str(shutil.copytree(home, tmp_path / "copy")))
    owned_versions(store())
    store_version(day(2), item="B")
    with pytest.raises(InputError, match="belongs to another"):
        deliver_live_lists(DELIVERY, store())
    deliver_live_lists(DELIVERY, store(), take_over=True)
    assert items_of(site, "007") == ["B", "top"]


def test_a_missing_right_address_or_extra_stops_a_run_and_an_outage_does_not(site, monkeypatch):
    store_version(day(1))
    place = os.environ["EVENHAND_REDIS_URL"].partition("@")[2]
    site.execute_command("ACL", "SETUSER", "reader", "on", ">hunter2", "~*", "+@all", "-rename")
    for address, message in {
        "": "address in the variable EVENHAND_REDIS_URL",
        f"redis://:hunter2/x@{place}": "percent-encoded",
        f"redis://:hunter2@{place}?ssl_cert_reqs=none": "options that redis-py knows",
        f"redis://:hunter2@{place}": "invalid username-password",
        f"redis://reader:hunter2@{place}": "no permissions",
    }.items():
        monkeypatch.setenv("EVENHAND_REDIS_URL", address)
        with pytest.raises(InputError, match=message) as raised:
            require_usable_target(DELIVERY, store())
        assert "hunter2" not in str(raised.value)
    monkeypatch.setenv("EVENHAND_REDIS_URL", f"redis://127.0.0.1:{free_port()}")
    require_usable_target(DELIVERY, store())
    with pytest.raises(EvenhandError, match="stays as it was"):
        deliver_live_lists(DELIVERY, store())
    monkeypatch.setattr("evenhand.publish.targets.delivery.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[redis\]'"):
        require_usable_target(DELIVERY, store())
