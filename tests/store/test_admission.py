"""A refusal that no lists could avoid stops a run after ingest, before it has trained."""

import datetime as dt

import pytest

from evenhand.airflow.guide import in_airflow_terms
from evenhand.errors import GateError, InputError
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.stages.gate import check_before_training
from evenhand.publish.manifest import GateVerdict
from tests.report.test_page import full_report
from tests.support.publishing import day, ingest_result, shop, store, store_version

SHELVES = {"pairs": {"for": "item", "k": 4}}


def admit_run(date, pipeline=None, newest_event=None, **flags):
    run = Run(pipeline or shop(), new_run_id(), date, **flags)
    run.save_result(0, "ingest", ingest_result(newest_event or date))
    check_before_training(run, dt.datetime.now(dt.UTC))


def test_a_date_that_was_rolled_back_is_stopped_until_it_is_forced(client):
    store_version(day(1)), store_version(day(2))
    store().withdraw_live()
    with pytest.raises(GateError, match="2024-03-02 was rolled back") as refusal:
        admit_run(day(2))
    assert "evenhand_shop.force" in in_airflow_terms(str(refusal.value), "shop")
    admit_run(day(2), publish=False)
    admit_run(day(2), force=True)
    store_version(day(2), gate=GateVerdict(revives=store().withdrawal(day(2)).id))
    admit_run(day(2))


def test_a_date_long_after_the_newest_event_is_stopped(client):
    with pytest.raises(GateError, match="--date 2024-03-05"):
        admit_run(day(20), newest_event=day(5))
    admit_run(day(19), newest_event=day(5))
    admit_run(day(20), newest_event=day(5), publish=False)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("ndgc", "ndcg"), ("aplt_at_5", "aplt_at_10"), ("pair/ndcg", "pairs/ndcg")],
)
def test_a_bound_on_a_metric_that_does_not_exist_stops_even_a_trial(name, meant):
    pipeline = shop(gate={"floors": {name: 0.1}}, shelves=SHELVES)
    with pytest.raises(InputError, match=f"gate.floors: {name} .*did you mean {meant}"):
        admit_run(day(1), pipeline, publish=False)


def test_every_metric_that_is_measured_can_have_a_bound():
    evaluation = full_report("city").evaluation
    measured = [*evaluation.logged("step"), "rmse", "pairs/ndcg_at_4", "pairs/aplt"]
    assert "ndcg_change_low_at_2" in measured
    pipeline = shop(k=2, gate={"ceilings": dict.fromkeys(measured, 1)}, shelves=SHELVES)
    admit_run(day(1), pipeline, publish=False)
