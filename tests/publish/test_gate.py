"""The gate: its checks on finished lists, and those that stop a run before it trains."""

import datetime as dt
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.airflow.job import in_airflow_terms
from evenhand.errors import GateError, InputError
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.stages.gate import check_before_training
from evenhand.publish.gate import FAULTS, decide
from evenhand.publish.list_checks import ListCheck, count_items_in_stock
from evenhand.publish.manifest import GateVerdict
from evenhand.publish.stored_config import redacted_config
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelves import MAIN
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.report.test_page import full_report
from tests.support.datasets import catalogue_of
from tests.support.publishing import COUNTS, day, ingest_result, shop, store, store_version

TODAY = day(20)


def verdict(result=None, faults=None, force=False, date=TODAY, **settings):
    result = result or ingest_result(date)
    pipeline, faults = shop(**settings), {MAIN: faults or {}}
    return decide(store(), pipeline, date, result.newest_event, result.figures, faults, force)


entries = st.lists(st.tuples(st.integers(-1, 4), st.sampled_from([0.5, -1, math.nan, math.inf])))


@given(st.lists(st.tuples(entries, st.lists(st.integers(0, 4))), min_size=1), st.booleans())
def test_faults_are_counted_as_plain_python_counts_them(users, repeats):
    # The timelines number the items differently, and know one that the catalogue does not.
    ids, log_ids = ["0", "1", "2", "3"], ["gone", "3", "2", "1", "0"]
    catalogue = catalogue_of([[0, 1, 2, 3]], allowed=[True, True, True, False])
    check = ListCheck.of(catalogue, pd.Series(log_ids), Rules(block=["1"], repeats=repeats), k=3)
    counts = check(
        Block.of(
            {
                "items": Ragged.from_rows([[item for item, _ in row] for row, _ in users]),
                "scores": Ragged.from_rows([[s for _, s in row] for row, _ in users], np.float32),
                "seen": Ragged.from_rows([seen for _, seen in users]),
                "sources": Ragged.from_rows([[0] * len(row) for row, _ in users]),
                "rows": np.ones(len(users), int),
            }
        )
    )
    expected = dict.fromkeys(FAULTS, 0)
    for row, seen in users:
        listed = [ids[item] for item, _ in row if 0 <= item < 4]
        expected["unknown"] += len(row) - len(listed)
        expected["blocked"] += sum(item in ("1", "3") for item in listed)
        expected["doubled"] += len(listed) - len(set(listed))
        expected["non_finite"] += sum(not math.isfinite(score) for _, score in row)
        expected["seen"] += 0 if repeats else sum(log_ids.index(item) in seen for item in listed)
        expected["past_k"] += len(row[3:])
    assert {name: counts[name] for name in FAULTS} == expected


@pytest.mark.parametrize("fault", FAULTS)
def test_force_never_waives_a_fault_in_the_lists(fault):
    assert verdict(faults={fault: 2}, force=True).reasons == [f"{FAULTS[fault]}: 2."]


def test_force_never_publishes_an_empty_table():
    assert verdict(ingest_result(TODAY, recommendations=1)).passed
    (reason,) = verdict(ingest_result(TODAY, recommendations=0), force=True).reasons
    assert reason.startswith("No user has a list")


@pytest.mark.parametrize(
    ("tolerated", "collapsed", "reason"),
    [
        ({"events": 800}, {"events": 799}, "events fell from 1,000 on 2024-03-19 to 799"),
        ({"users_served": 160}, {"users_served": 159}, "users served fell from 200"),
        ({"ndcg": 0.051}, {"ndcg": 0.049}, "nDCG fell from 0.1000"),
    ],
)
def test_a_collapse_is_refused_unless_forced(tolerated, collapsed, reason):
    store_version(day(19))
    assert verdict(ingest_result(TODAY, **tolerated)).passed
    (refusal,) = verdict(ingest_result(TODAY, **collapsed), model={"type": "popular"}).reasons
    assert reason in refusal
    forced = verdict(ingest_result(TODAY, **collapsed), force=True)
    assert (forced.passed, forced.waived) == (True, [refusal])


def test_a_run_is_compared_with_the_latest_earlier_published_version():
    earlier = store_version(day(15))
    store_version(day(16))
    store().withdraw_live()
    (
        store_version(day(17), gate=GateVerdict(reasons=["No."])),
        store_version(day(18), publish=False),
        store_version(day(21)),
    )
    assert verdict().compared_with == f"2024-03-15/{earlier.name}"


def test_a_second_attempt_at_a_first_date_is_compared_with_the_first():
    store_version(TODAY)
    assert verdict().passed
    assert not verdict(ingest_result(TODAY, ndcg=0.001)).passed
    assert not verdict(ingest_result(TODAY, events=5)).passed


def test_a_day_that_went_live_with_junk_events_can_be_mended():
    store_version(day(19)), store_version(TODAY, counts=COUNTS | {"events": 5000})
    assert verdict().passed


def measured(final, popular, k=10, **counts):
    result = ingest_result(TODAY, **counts)
    result.metrics = {"final": {f"ndcg_at_{k}": final}, "popular": {f"ndcg_at_{k}": popular}}
    return result


@pytest.mark.parametrize(
    ("result", "settings", "reason"),
    [
        (
            ingest_result(TODAY).model_copy(update={"metrics": {}}),
            {"model": {"type": "random"}, "split": {"method": "none"}},
            "nDCG could be checked on 2024-03-19 and cannot be now: this run measured none",
        ),
        (ingest_result(TODAY, test_users=43), {}, "test users fell from 200 to 43"),
        (ingest_result(TODAY, ndcg=0.01, test_users=199), {}, "nDCG fell"),
        (measured(0.1, 0.5, k=50), {"k": 50}, "as a multiple of the popular items', fell"),
        (measured(0.1, 0), {"split": {"method": "random"}}, "popular items score 0"),
        (ingest_result(TODAY, users_served=41), {"prepare": {"k_core": 5}}, "users served fell"),
        (
            ingest_result(TODAY, events=1),
            {"source": {"path": "/logs", "filter": "a > 1"}},
            "events fell",
        ),
    ],
)
def test_no_change_of_setting_gets_a_collapse_past_the_gate(result, settings, reason):
    store_version(day(19))
    (refusal,) = verdict(result, **settings).reasons
    assert reason in refusal
    forced = verdict(result, force=True, **settings)
    store_version(
        TODAY,
        gate=forced,
        config=redacted_config(shop(**settings)),
        counts=result.counts,
        metrics=result.metrics,
    )
    assert verdict(result, date=day(21), **settings).passed


def test_another_split_passes_if_the_lead_over_popular_items_holds():
    store_version(day(19))
    assert verdict(measured(0.01, 0.01), split={"method": "random"}).passed


def test_a_small_log_publishes_and_one_that_hovers_at_the_limit_stays_guarded():
    store_version(day(17), counts=COUNTS | {"test_users": 199})
    unguarded = verdict(ingest_result(TODAY, ndcg=0.01, test_users=20))
    assert unguarded.passed
    assert "had only 199 test users" in unguarded.skipped[0]
    store_version(day(18))
    dip = ingest_result(day(19), test_users=190)
    store_version(day(19), counts=dip.counts, gate=verdict(dip, date=day(19)))
    assert store().live().date == day(19)
    assert not verdict(ingest_result(TODAY, ndcg=0.01, test_users=195)).passed


@pytest.mark.parametrize("columns", [{}, {"available": True}])
def test_an_items_file_that_is_cut_in_half_is_refused(columns):
    ids = pd.Series(list("abcdefghij"))
    items = pd.DataFrame({"id": ids, **columns})
    store_version(day(19), counts=COUNTS | {"items_on_offer": count_items_in_stock(ids, items)})
    assert verdict(ingest_result(TODAY, items_on_offer=count_items_in_stock(ids, items[:9]))).passed
    (reason,) = verdict(
        ingest_result(TODAY, items_on_offer=count_items_in_stock(ids, items[:5]))
    ).reasons
    assert "items on offer fell from 10 on 2024-03-19 to 5" in reason


def test_a_silence_is_counted_in_the_pipelines_days():
    assert verdict(ingest_result(day(6))).passed
    assert "15 days old" in verdict(ingest_result(day(5))).reasons[0]
    assert verdict(ingest_result(day(5)), timezone="Pacific/Auckland").passed
    assert verdict(ingest_result(day(1)), gate={"max_silent_days": None}).passed
    timeless = ingest_result(TODAY)
    timeless.newest_event = None
    assert verdict(timeless).passed


def test_force_never_dates_lists_far_past_their_newest_event():
    def after_silence(newest, force, **gate):
        return verdict(ingest_result(newest), force=force, gate=gate)

    assert not after_silence(day(5), force=True).passed
    assert after_silence(day(5), force=True, max_silent_days=15).passed
    assert after_silence(day(17), force=True, max_silent_days=2).passed
    assert after_silence(day(17), force=False, max_silent_days=2).can_be_forced
    assert not after_silence(day(5), force=False, floors={"ndcg": 0.5}).can_be_forced


def test_floors_and_ceilings():
    assert verdict(gate={"floors": {"ndcg_at_10": 0.1}, "ceilings": {"aplt_at_10": 0.3}}).passed
    decision = verdict(gate={"floors": {"ndcg": 0.2}, "ceilings": {"aplt_at_10": 0.2}})
    too_low, too_high = decision.reasons
    assert all(fact in too_low for fact in ("ndcg_at_10", "0.1", "floor", "0.2"))
    assert all(fact in too_high for fact in ("aplt_at_10", "0.3", "ceiling", "0.2"))
    assert not verdict(
        ingest_result(TODAY, ndcg=math.nan), gate={"floors": {"ndcg_at_10": 0}}
    ).passed
    rated = ingest_result(TODAY)
    rated.metrics["base"]["rmse"] = 0.9
    assert not verdict(rated, gate={"ceilings": {"rmse": 0.8}}).passed
    with pytest.raises(InputError, match="ndgc is not one of aplt_at_10, ndcg_at_10"):
        verdict(gate={"floors": {"ndgc": 0.1}})


def test_only_force_revives_a_withdrawn_date():
    store_version(day(19)), store_version(TODAY)
    store().withdraw_live()
    assert "only --force revives" in verdict().reasons[0]
    store_version(TODAY, gate=verdict(force=True))
    assert store().live().date == TODAY
    ordinary = store_version(TODAY, gate=verdict())
    assert store().live().name == ordinary.name


def test_lost_purchases_are_noticed_among_many_views():
    store_version(day(19), counts=COUNTS | {"goals": 50})
    assert verdict(ingest_result(TODAY, goals=40)).passed
    (reason,) = verdict(ingest_result(TODAY, goals=39)).reasons
    assert "goals fell from 50" in reason


def test_the_first_night_with_roles_is_judged_by_its_events_and_not_by_its_hits():
    store_version(day(19))
    decision = verdict(ingest_result(TODAY, ndcg=0.01, users_served=100, goals=50))
    assert decision.passed
    assert "no roles" in decision.skipped[0]
    assert not verdict(ingest_result(TODAY, events=500, goals=50)).passed


def test_event_roles_that_are_swapped_by_mistake_are_refused():
    def with_roles(goal, interest):
        return {
            "path": "/logs",
            "columns": {"type": "event"},
            "events": {"goal": [goal], "interest": [interest]},
        }

    config = redacted_config(shop(source=with_roles("buy", "view")))
    store_version(day(19), counts=COUNTS | {"goals": 900}, config=config)
    swapped = verdict(ingest_result(TODAY, goals=100), source=with_roles("view", "buy"))
    assert "goals fell from 900" in swapped.reasons[0]
    assert swapped.can_be_forced


SHELVES = {"pairs": {"for": "item", "k": 4}}


def check_early(date, pipeline=None, newest_event=None, **flags):
    run = Run(pipeline or shop(), new_run_id(), date, **flags)
    run.save_result(0, "ingest", ingest_result(newest_event or date))
    check_before_training(run, dt.datetime.now(dt.UTC))


def test_a_date_that_was_rolled_back_is_stopped_until_it_is_forced(client):
    store_version(day(1)), store_version(day(2))
    store().withdraw_live()
    with pytest.raises(GateError, match="2024-03-02 was rolled back") as refusal:
        check_early(day(2))
    assert "evenhand_shop.force" in in_airflow_terms(str(refusal.value), "shop")
    check_early(day(2), publish=False)
    check_early(day(2), force=True)
    store_version(
        day(2), gate=GateVerdict(overrides_withdrawal=store().withdrawal(day(2)).whole_date_id)
    )
    check_early(day(2))


def test_a_date_long_after_the_newest_event_is_stopped(client):
    with pytest.raises(GateError, match="--date 2024-03-05"):
        check_early(day(20), newest_event=day(5))
    with pytest.raises(GateError, match="--date 2024-03-05"):
        check_early(day(20), newest_event=day(5), force=True)
    check_early(day(19), newest_event=day(5))
    check_early(day(20), newest_event=day(5), publish=False)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("ndgc", "ndcg"), ("aplt_at_5", "aplt_at_10"), ("pair/ndcg", "pairs/ndcg")],
)
def test_a_bound_on_a_metric_that_does_not_exist_stops_even_a_trial(name, meant):
    pipeline = shop(gate={"floors": {name: 0.1}}, shelves=SHELVES)
    with pytest.raises(InputError, match=f"gate.floors: {name} .*did you mean {meant}"):
        check_early(day(1), pipeline, publish=False)


def test_every_metric_that_is_measured_can_have_a_bound():
    evaluation = full_report("city").evaluation
    measured = [*evaluation.flat_metrics("step"), "rmse", "pairs/ndcg_at_4", "pairs/aplt"]
    assert "ndcg_change_low_at_2" in measured
    pipeline = shop(k=2, gate={"ceilings": dict.fromkeys(measured, 1)}, shelves=SHELVES)
    check_early(day(1), pipeline, publish=False)
