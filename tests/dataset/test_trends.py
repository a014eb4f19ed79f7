"""`split.days`, and the half-life that a fold picks for its trend."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from evenhand.config.pipeline import Pipeline
from evenhand.dataset import splits
from evenhand.dataset.settings import Split
from evenhand.dataset.splits import Selection
from evenhand.dataset.stats import FoldStats, build_catalogue, count_block
from evenhand.dataset.trends import TrendCounter
from evenhand.pipeline.stages.prepare import measurement_warnings
from evenhand.report.wording import split_name
from evenhand.spark.tables import DAY_MICROS
from tests.support.datasets import KEYS, timelines_of

DAYS, ITEMS = 200, 220
END = splits.EPOCH + dt.timedelta(DAYS)


def held_out(split, end=END, times=1):
    selection = splits.with_end_time(Selection(item_keys=KEYS), split, end)
    for _ in range(times):
        selection = splits.split_selection(None, selection, split, end.tzinfo)
    return selection


def catalogue_for(log, selection):
    block = timelines_of([(user, day * DAY_MICROS, item, 0) for user, day, item in log])
    described = pd.DataFrame({"id": range(ITEMS), "allowed": True})
    catalogue = build_catalogue(FoldStats(**count_block(block, selection, ITEMS)), described)
    counter = TrendCounter.of(selection, catalogue)
    return counter.applied(catalogue, counter(block))


def log_of(item_on):
    """600 users, each of whom comes on five days of one month and never again."""
    random = np.random.default_rng(0)
    days = (random.integers(-30, DAYS, (600, 1)) + random.integers(30, size=(600, 5))).tolist()
    visits = [(user, day) for user, own in enumerate(days) for day in own if 0 <= day < DAYS]
    return [(user, day, item_on(day, random)) for user, day in visits]


FASHIONS = log_of(lambda day, random: day + random.integers(12))
CLASSICS = log_of(lambda day, random: int(ITEMS * random.random() ** 1.5) * 7 % ITEMS)


def test_days_are_those_of_the_calendar_and_validation_takes_as_many_again():
    london, split = ZoneInfo("Europe/London"), Split(days=7)
    end = dt.datetime(2024, 4, 3, tzinfo=london)
    for times, day in ((1, 27), (2, 20)):
        fold = held_out(split, end, times)
        assert fold.now == splits.to_micros(dt.datetime(2024, 3, day, tzinfo=london))
        assert fold.horizon == 7 * DAY_MICROS
        edges = [fold.now - 1, fold.now, splits.to_micros(end) - 1]
        training, test = fold.masks(timelines_of([(0, time, 0, 0) for time in edges]))
        assert training.tolist() == [True, False, False]
        assert test.tolist() == [False, True, times == 1]
        assert Selection.from_json(fold.to_json(), KEYS) == fold
    assert split_name(split, True) == "the last 7 days"


def test_days_need_times_and_give_way_to_another_split_with_a_warning():
    source = {"path": "log.csv", "columns": {"user": "u", "item": "i"}}
    with pytest.raises(ValidationError, match=r"split\.days needs times"):
        Pipeline(name="a", source=source | {"time_format": "none"}, split={"days": 7})
    other = Pipeline(name="a", source={"path": "log.csv"}, split={"days": 7, "method": "random"})
    (warning,) = measurement_warnings(other)
    assert "split.method: random" in warning


def test_the_half_life_is_short_where_fashions_pass_and_long_where_they_do_not():
    fold = held_out(Split(days=5))
    fashions = catalogue_for(FASHIONS, fold)
    assert fashions.half_life_days <= 7
    assert fashions.items["id"][np.argsort(-fashions.trend)[:5]].min() > DAYS - 15
    assert (catalogue_for(CLASSICS, held_out(Split(days=40))).half_life_days or np.inf) > 28


def test_nothing_fades_where_users_have_no_common_now():
    catalogue = catalogue_for(CLASSICS, held_out(Split(method="last_per_user", fraction=0.4)))
    assert catalogue.half_life_days is None
    assert catalogue.trend == pytest.approx(catalogue.pop / catalogue.pop.sum())


def test_a_log_too_short_to_tell_gets_a_week():
    log = [(0, DAYS - 20, 0), (1, DAYS - 20, 0), (2, DAYS - 1, 1)]
    catalogue = catalogue_for(log, held_out(Split(days=14), times=0))
    users = np.array([2 * 0.5 ** (20 / 7), 0.5 ** (1 / 7)])
    assert catalogue.trend == pytest.approx(users / users.sum(), abs=1e-3)


def test_held_out_events_change_neither_the_half_life_nor_the_trend():
    fold = held_out(Split(days=40))
    changed = [(user, day, item if day < DAYS - 40 else day) for user, day, item in CLASSICS]
    one, other = catalogue_for(CLASSICS, fold), catalogue_for(changed, fold)
    assert one.half_life_days == other.half_life_days
    assert one.trend.tolist() == other.trend.tolist()
