"""Which day each scheduled, triggered and backfilled run is for."""

import datetime as dt
from itertools import pairwise
from zoneinfo import ZoneInfo

import pendulum
import pytest
from airflow.timetables.base import TimeRestriction
from airflow.utils.types import DagRunType

from evenhand.airflow.forms import day_of
from evenhand.airflow.timetable import DayBefore, TrialDays
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from tests.support.airflow import write_pipeline

at = pendulum.parse


@pytest.fixture
def next_run(monkeypatch):
    def scheduled(timetable, now, last=None):
        monkeypatch.setattr(pendulum, "now", lambda: at(now))
        return DayBefore.deserialize(timetable.serialize()).next_dagrun_info(
            last_automated_data_interval=last and last.data_interval,
            restriction=TimeRestriction(None, None, catchup=False),
        )

    return scheduled


def backfill(timetable, first, last):
    runs, bounds = [], TimeRestriction(at(first), at(last), catchup=True)
    while run := timetable.next_dagrun_info(
        last_automated_data_interval=runs[-1].data_interval if runs else None, restriction=bounds
    ):
        runs.append(run)
    return runs


def day(run, zone="UTC"):
    return str(day_of(run.logical_date, run.run_after, ZoneInfo(zone)))


def test_the_run_that_fires_on_the_second_covers_all_of_the_first(next_run):
    nightly = DayBefore("0 2 * * *", "UTC")
    run = next_run(nightly, now="2024-01-02T02:00:05Z")
    assert run.run_after == at("2024-01-02T02:00Z")
    assert tuple(run.data_interval) == (at("2024-01-01"), at("2024-01-02"))
    assert next_run(nightly, "2024-01-02T02:00:06Z", last=run).run_after == at("2024-01-03T02:00Z")


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize("cron", ["0 2 * * *", "@daily", "59 23 * * *"])
def test_scheduled_manual_and_backfilled_runs_agree_on_the_day(next_run, zone, cron):
    timetable = DayBefore(cron, zone)
    noon = pendulum.datetime(2024, 1, 1, 12, tz=zone).in_timezone("UTC")
    scheduled = next_run(timetable, str(noon.add(days=1, hours=11, minutes=59, seconds=30)))
    (backfilled,) = backfill(timetable, str(noon), str(noon))
    assert scheduled.data_interval == backfilled.data_interval
    assert timetable.infer_manual_data_interval(run_after=noon) == scheduled.data_interval
    dated, undated = (day_of(date, noon.add(days=1), ZoneInfo(zone)) for date in (noon, None))
    assert day(scheduled, zone) == str(dated) == str(undated) == "2024-01-01"


def test_a_weekly_run_reads_up_to_yesterday(next_run):
    assert day(next_run(DayBefore("0 2 * * mon", "UTC"), "2024-01-08T03:00Z")) == "2024-01-07"


def test_missed_nights_are_not_made_up_for(next_run):
    nightly = DayBefore("0 2 * * *", "UTC")
    last = next_run(nightly, "2024-01-02T03:00Z")
    assert day(next_run(nightly, "2024-01-20T03:00Z", last)) == "2024-01-19"


@pytest.mark.parametrize("cron", ["0 2 * * *", None])
def test_a_backfill_includes_both_ends_whatever_the_start_date(cron):
    runs = backfill(DayBefore(cron, "UTC", dt.date(2030, 1, 1)), "2024-01-10", "2024-01-12")
    assert list(map(day, runs)) == ["2024-01-10", "2024-01-11", "2024-01-12"]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Los_Angeles"])
@pytest.mark.parametrize(
    "browser", ["UTC", "Europe/Berlin", "Asia/Kolkata", "Pacific/Auckland", "Pacific/Honolulu"]
)
# Berlin's clocks change on 31 March and on 27 October.
@pytest.mark.parametrize(
    "days", [["2024-01-10"], ["2024-03-31"], ["2024-10-26", "2024-10-27", "2024-10-28"]], ids=str
)
def test_the_backfill_form_runs_the_dates_that_were_picked_in_any_browser(zone, browser, days):
    first, last = at(days[0], tz=browser), at(f"{days[-1]}T23:59:59.999", tz=browser)
    runs = backfill(DayBefore("0 2 * * *", zone), str(first), str(last))
    assert [day(run, zone) for run in runs] == days


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/New_York"])
def test_every_run_is_named_for_its_day(zone):
    timetable = DayBefore("0 2 * * *", zone)
    noon = pendulum.datetime(2024, 1, 10, 12, tz=zone)
    (backfilled,) = backfill(timetable, str(noon), str(noon))
    assert backfilled.run_after.isoformat().startswith("2024-01-10")

    def name(run_type, interval):
        return timetable.generate_run_id(
            run_type=run_type, run_after=noon.add(days=1), data_interval=interval
        )

    assert name(DagRunType.SCHEDULED, backfilled.data_interval) == "scheduled__2024-01-10"
    dated, undated = (name(DagRunType.MANUAL, each) for each in (backfilled.data_interval, None))
    assert dated != undated
    assert dated[:19] == undated[:19] == "manual__2024-01-10_"


def test_a_trigger_cannot_take_the_slot_of_a_night_that_is_still_to_come(monkeypatch):
    monkeypatch.setattr(pendulum, "now", lambda: at("2024-01-10T09:00Z"))
    infer = DayBefore("0 2 * * *", "UTC").infer_manual_data_interval
    with pytest.raises(ValueError, match="kept for the night"):
        infer(run_after=at("2024-01-10T00:00Z"))
    assert infer(run_after=at("2024-01-10T09:00Z")).start == at("2024-01-10")
    assert infer(run_after=at("2024-01-09T00:00Z")).start == at("2024-01-09")


def test_each_backfill_of_a_trial_is_a_new_run_of_the_same_day(monkeypatch):
    trials, runs = TrialDays(None, "Europe/Berlin"), []
    for now in ("2024-06-01T08:00Z", "2024-06-01T08:00:00.001Z", "2024-06-01T21:59:59Z"):
        monkeypatch.setattr(pendulum, "now", lambda now=now: at(now))
        runs += backfill(trials, "2024-03-31T12:00Z", "2024-03-31T12:00Z")
    assert [day(run, "Europe/Berlin") for run in runs] == ["2024-03-31"] * 3
    assert len({run.logical_date for run in runs}) == len({run.run_after for run in runs}) == 3


def test_nothing_is_scheduled_before_the_start_date_or_without_a_cron(next_run):
    later = DayBefore("0 2 * * *", "UTC", dt.date(2030, 1, 1))
    assert day(next_run(later, "2024-01-02T03:00Z")) == "2030-01-01"
    assert next_run(DayBefore(None, "UTC"), "2024-01-02T03:00Z") is None


# London's 01:30 is skipped in March and comes twice in October. Santiago skips a midnight.
@pytest.mark.parametrize(
    ("zone", "cron"), [("Europe/London", "30 1 * * *"), ("America/Santiago", "@daily")]
)
def test_every_day_runs_once_when_clocks_change(zone, cron):
    runs = backfill(DayBefore(cron, zone), "2024-01-01T12:00Z", "2024-12-31T12:00Z")
    assert [day(run, zone) for run in runs] == [
        str(dt.date(2024, 1, 1) + dt.timedelta(n)) for n in range(366)
    ]
    assert all(run.data_interval.end == after.data_interval.start for run, after in pairwise(runs))


@pytest.mark.parametrize(
    ("cron", "complaint"),
    [
        ("nightly", "not a cron schedule"),
        ("0 2 30 2 *", "not a cron schedule"),
        ("0 2 * * * *", "not a cron schedule"),
        ("@hourly", "one minute and one hour"),
        ("0 2,14 * * *", "one minute and one hour"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(tmp_path, cron, complaint):
    with pytest.raises(InputError, match=f"schedule.cron: .*{complaint}"):
        load_pipeline(write_pipeline(tmp_path, schedule={"cron": cron}))
