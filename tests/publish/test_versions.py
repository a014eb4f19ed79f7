"""Which version is live, what a rollback withdraws, and what retention spares."""

import datetime as dt
import os

import pytest

from evenhand.errors import EvenhandError, InputError
from evenhand.publish import retention
from evenhand.publish.manifest import Attempt, GateVerdict
from tests.support.publishing import day, store, store_version

NOW = dt.datetime.now(dt.UTC)


def ago(days):
    return NOW - dt.timedelta(days)


def test_live_is_the_newest_good_attempt_of_the_newest_good_date():
    good = store_version(day(5))
    store_version(day(5), started=ago(1))
    store_version(day(2))
    store_version(day(5), gate=GateVerdict(reasons=["No."]))
    store_version(day(6), publish=False)
    store().files(store_version(day(7))).manifest.delete()
    (store().root / "versions" / ".DS_Store").write_bytes(b"")
    assert store().live().name == good.name
    assert [version.date for version in store().published()] == [day(5), day(2)]


def test_a_rollback_withdraws_every_attempt_even_one_that_finishes_later():
    store_version(day(1)), store_version(day(2)), store_version(day(2))
    assert store().withdraw_live().date == day(2)
    store_version(day(2))
    assert {version.state for version in store().versions(day(2))} == {"withdrawn"}
    with pytest.raises(InputError, match="Nothing was published before 2024-03-01"):
        store().withdraw_live()
    assert store().live().date == day(1)


def test_a_rollback_returns_to_the_dates_last_attempt_with_other_lists():
    earlier, first = store_version(day(1)), store_version(day(2), "first")
    second, _, _ = (
        store_version(day(2), "second"),
        store_version(day(2), "third"),
        store_version(day(2), "third"),
    )
    for expected in (second, first, earlier):
        store().withdraw_live()
        assert store().live().name == expected.name


def test_renamed_fields_keep_their_stored_keys():
    store_version(day(1))
    manifest = store().files(store_version(day(2))).manifest
    store().withdraw_live()
    assert {"held", "revives"} <= set(manifest.read_json()["gate"])
    assert {"id", "followed"} <= set((manifest.parent.parent / "withdrawn.json").read_json())


def test_a_revived_date_can_be_withdrawn_again():
    store_version(day(1)), store_version(day(2))
    store().withdraw_live()
    revived = store_version(
        day(2), gate=GateVerdict(overrides_withdrawal=store().withdrawal(day(2)).whole_date_id)
    )
    assert store().live().name == revived.name
    store().withdraw_live()
    assert store().live().date == day(1)


@pytest.mark.parametrize(
    ("content", "message"), [(b'{"format": 2}', "newer Evenhand"), (b"{", "damaged")]
)
def test_an_unreadable_manifest_is_not_passed_over(content, message):
    store_version(day(1))
    store().files(store_version(day(2))).manifest.write_bytes(content)
    with pytest.raises(EvenhandError, match=message):
        store().live()


def test_retention_spares_the_live_date_the_one_before_and_unfinished_runs():
    old = store_version(day(1), written=ago(31))
    backfilled_yesterday = store_version(day(2), written=ago(1))
    unfinished = store_version(day(3), written=ago(31))
    store_version(day(4), written=ago(99)), store_version(day(5), written=ago(99))
    refused = store_version(day(6), written=ago(31), gate=GateVerdict(reasons=["No."]))
    writing = Attempt(**old.model_dump() | {"mlflow_run": "writing"})
    writing.write(store().files(writing).attempt)

    def expired(days, now=NOW):
        return set(retention.expired_versions(store(), days, now, {unfinished.run_id}))

    assert expired(30) == {store().files(m) for m in (old, refused)}
    assert expired(0) == {store().files(m) for m in (old, refused, backfilled_yesterday)}
    assert store().files(writing) in expired(0, NOW + dt.timedelta(8))


def test_retention_spares_what_a_target_that_has_fallen_behind_may_still_hold():
    delivered = store_version(day(1), written=ago(31))
    store().mark_sync_pending()
    store_version(day(2)), store_version(day(3))
    assert not retention.expired_versions(store(), 30, NOW, set())
    store().mark_synced([])
    assert retention.expired_versions(store(), 30, NOW, set()) == [store().files(delivered)]


def test_a_folder_is_abandoned_only_when_all_of_it_is(home):
    for name in ("dead/notes/a", "busy/notes/a"):
        (store().root / "work" / name).write_bytes(b"")
    for path in home.rglob("*"):
        os.utime(path, (ago(40).timestamp(),) * 2)
    os.utime(home / "shop/work/busy/notes/a")
    assert retention.is_abandoned(store().root / "work/dead", 30, NOW)
    assert not retention.is_abandoned(store().root / "work/busy", 30, NOW)
