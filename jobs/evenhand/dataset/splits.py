"""Works out the selections that the `prepare` and `split` settings describe."""

import datetime as dt
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand.dataset.event_roles import without_interests
from evenhand.dataset.outliers import user_limit
from evenhand.dataset.selection import Cut, Selection, share_of
from evenhand.dataset.settings import Prepare, Split
from evenhand.spark.blocks import Block, Columns, Totals, map_blocks, sum_blocks
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS

EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
# How far ahead lists are taken to be judged, where the split does not say.
USUAL_DAYS = 14


def to_micros(instant: dt.datetime) -> int:
    return (instant - EPOCH) // dt.timedelta(microseconds=1)


def filtered_selection(
    timelines: DataFrame, settings: Prepare, end: dt.datetime, usable: Array
) -> Selection:
    """Selects the events that pass the `prepare` filters, all of which hold at once in the result.

    `usable` marks the items that may stay.
    """
    selection = Selection(
        since=to_micros(end - dt.timedelta(settings.window_days)) if settings.window_days else None,
        dropped_items=tuple(np.flatnonzero(~usable).tolist()),
        min_user_events=max(settings.k_core or 0, settings.min_user_events or 0),
    )
    while settings.k_core:
        events = sum_blocks(timelines, partial(_item_events, selection, len(usable)))["events"]
        if not ((events > 0) & (events < settings.k_core)).any():
            break
        dropped = np.flatnonzero(events < settings.k_core)
        selection = replace(selection, dropped_items=tuple(dropped.tolist()))
    return replace(selection, user_limit=_user_limit(timelines, selection))


def with_end_time(selection: Selection, settings: Split, end: dt.datetime) -> Selection:
    """The selection of a log with times, which knows when it ends and how it would be split."""
    if settings.method in ("last_per_user", "random"):
        cut = Cut(settings.method, settings.fraction, settings.seed)
        return replace(selection, now=to_micros(end), next_cut=cut)
    return selection.ending(to_micros(end), (settings.days or USUAL_DAYS) * DAY_MICROS)


def split_selection(
    timelines: DataFrame,
    selection: Selection,
    settings: Split,
    zone: dt.tzinfo,
    window_days: int | None = None,
) -> Selection:
    """Divides the training events of `selection`.

    A time split moves the window back to end at the cut, as that of a run at that time would.
    """
    assert settings.method != "none"
    # Splitting twice with one seed would hold out nothing the second time.
    cut = Cut(settings.method, settings.fraction, settings.seed + len(selection.cuts))
    if settings.method != "time":
        return selection.then(cut)
    if settings.at:
        first = to_micros(settings.at.replace(tzinfo=settings.at.tzinfo or zone)), 0.0
    elif settings.days:
        assert selection.now is not None
        # Days of the calendar, which are not all 24 hours long.
        now = (EPOCH + dt.timedelta(microseconds=selection.now)).astimezone(zone)
        first = to_micros(now - dt.timedelta(settings.days)), 0.0
    else:
        first = _first_test_event(timelines, selection, cut)
    since = first[0] - window_days * DAY_MICROS if window_days else selection.since
    return replace(selection, since=since).then(replace(cut, first=first))


def _user_limit(timelines: DataFrame, selection: Selection) -> int | None:
    def by_activity(block: Block) -> Totals:
        times = block.ragged("times")
        if selection.since is not None:
            times = times.where(times.values >= selection.since)
        is_active = times.lengths >= max(selection.min_user_events, 1)
        events, users = np.unique(times.lengths[is_active], return_counts=True)
        return dict(zip(events, users, strict=True))

    histogram = sorted(sum_blocks(select_columns(timelines, "times"), by_activity).items())
    return user_limit(*np.array(histogram, np.int64).reshape(-1, 2).T)


def _item_events(selection: Selection, items: int, block: Block) -> Totals:
    return {"events": np.bincount(selection.training(block, "items").values, minlength=items)}


def _first_test_event(timelines: DataFrame, selection: Selection, cut: Cut) -> tuple[int, float]:
    """The time and the lot at which the newest fraction of the ordinary users' events begins.

    Interests do not count. It finds the day by counting, so that only that day's are sorted.
    """

    def ordinary(block: Block) -> Array:
        return without_interests(block, selection.ordinary(block, selection.masks(block)[0]))

    def by_day(block: Block) -> Totals:
        days = block.ragged("times").values[ordinary(block)] // DAY_MICROS
        first = days.min(initial=2**40)
        return {first + n: events for n, events in enumerate(np.bincount(days - first)) if events}

    per_day = Counter(sum_blocks(timelines, by_day))
    if not per_day:
        return (0, 0.0)
    earlier = min(int(share_of(per_day.total(), 1 - cut.fraction)), per_day.total() - 1)
    for day in sorted(per_day):
        if earlier < per_day[day]:
            break
        earlier -= per_day[day]

    def on_that_day(block: Block) -> Columns:
        times = block.ragged("times").values
        places = np.flatnonzero(ordinary(block) & (times // DAY_MICROS == day))
        return {"time": times[places], "lot": cut.lots(block, places, selection.item_keys)}

    events = map_blocks(timelines, on_that_day, "time long, lot double")
    ranked = events.withColumn("rank", F.row_number().over(Window.orderBy(*events.columns)))
    (first,) = ranked.where(F.col("rank") - 1 == int(earlier)).collect()
    return first["time"], first["lot"]
