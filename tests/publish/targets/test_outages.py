"""Rolling back and delivering again while the delivery target is down."""

import datetime as dt
from types import SimpleNamespace

import pytest

from evenhand.errors import EvenhandError
from evenhand.publish import sync
from evenhand.publish.rollback import roll_back
from evenhand.publish.stored_config import redacted_config
from tests.support.mlflow_views import champion
from tests.support.ports import free_port
from tests.support.publishing import day, shop, store, store_version


@pytest.fixture
def unreachable(monkeypatch):
    """A pipeline whose Redis is down."""
    monkeypatch.setenv("EVENHAND_REDIS_URL", f"redis://127.0.0.1:{free_port()}")
    return shop(delivery={"type": "redis", "prefix": "shop"})


def roll_back_half_way(pipeline, *arguments):
    with pytest.raises(EvenhandError, match="is withdrawn"):
        roll_back(pipeline, *arguments)


def test_lists_that_went_live_after_an_unfinished_rollback_can_be_rolled_back(client, unreachable):
    first, _ = store_version(day(1)), store_version(day(2))
    roll_back_half_way(unreachable)
    store_version(day(3))
    assert roll_back(shop()).date == day(3)
    assert store().live().name == champion(client) == first.name
    assert store().unsynced_rollbacks() == []


def test_finishing_a_rollback_is_recorded_with_the_attempt_that_it_withdrew(client, unreachable):
    first, second, third = (
        store_version(day(1), config=redacted_config(shop(k=k))) for k in (3, 4, 5)
    )
    roll_back(shop(), "ann")
    roll_back_half_way(unreachable, "bob")
    assert roll_back(shop(), "bob").name == second.name
    by = {x.name: [action.by for action in x.actions()] for x in store().versions(day(1))}
    assert by == {third.name: ["ann"], second.name: ["bob"], first.name: []}


def test_deliver_moves_the_alias_although_the_target_is_down(client, unreachable):
    first, _ = store_version(day(1)), store_version(day(2))
    sync.sync_targets(shop(), {day(2)})
    store().withdraw_live()
    with pytest.raises(EvenhandError, match="did not take the lists"):
        sync.deliver_again(unreachable, "ann", None)
    assert champion(client) == first.name
    assert (store().live().actions(), store().unsynced_rollbacks()) == ([], [day(2)])


@pytest.mark.platform
def test_a_retried_rollback_does_not_claim_to_have_restored_newer_lists(client, unreachable):
    from evenhand.airflow.operators import RollbackOperator

    store_version(day(1)), store_version(day(2))
    dag_run = SimpleNamespace(triggering_user_name="ann", start_date=dt.datetime.now(dt.UTC))
    roll_back_half_way(unreachable, "ann", "Dull lists.", dag_run.start_date)
    store_version(day(3))
    task = RollbackOperator(task_id="rollback", kind="rollback", path="", home="", problem=None)
    action, sentences = task.act(shop(), dag_run, "Dull lists.")
    assert (action.date, store().live().date) == (day(2), day(3))
    assert sentences[0].startswith("2024-03-02 was rolled back")
