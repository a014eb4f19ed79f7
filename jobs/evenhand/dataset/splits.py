"""Which events of a timeline a fold trains on, and which it holds out.

No events are copied: a `Selection` is a small description, from which kernels compute masks over a
block's events. It holds the `prepare` filters, and a `Cut` for each split: none for the final fold,
one for the test fold, and two for the validation fold. The functions below the two classes make
selections from the settings.
"""

import datetime as dt
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from evenhand.dataset.draws import draw_for_pairs
from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.popularity import user_limit, within_pair_limit
from evenhand.dataset.settings import Prepare, Split
from evenhand.spark.blocks import Block, Columns, Totals, map_blocks, sum_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS

EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
# The days ahead for which a trend is tuned, if the split does not say.
DEFAULT_HORIZON_DAYS = 14


@dataclass(frozen=True)
class Cut:
    """A rule that says which events are held out.

    Events of one instant are ordered by `tie_breakers`, random numbers from a hash, so that
    no id is likelier than another to be held out.

    Attributes:
        method: As in `Split`. With `external`, the timelines' column `held_out` decides.
        fraction: The share to hold out, for `last_per_user` and `random`.
        seed: Seeds the tie-breakers.
        first: The time and the tie-breaker of the first event that a time split holds out.
        events: For `last_per_user`, the number of events to hold out in place of a `fraction`.
    """

    method: Literal["time", "last_per_user", "random", "external"]
    fraction: float = 0.2
    seed: int = 0
    first: tuple[int, float] = (0, 0.0)
    events: int | None = None

    def holds_out(self, timelines: Block, eligible: Array, item_keys: Array) -> Array:
        """Marks the events that are held out, among those that `eligible` marks."""
        if self.method == "external":
            return eligible & timelines.ragged("held_out").values
        if self.method == "last_per_user":
            held = self._last_per_user(timelines, without_interests(timelines, eligible), item_keys)
            if "interests" in timelines:
                held |= eligible & self._later_interests(timelines, held, item_keys)
            return held
        if self.method == "random":
            events = np.arange(len(eligible))
            return eligible & (self.tie_breakers(timelines, events, item_keys) < self.fraction)
        time, tie_breaker = self.first
        times = timelines.ragged("times").values
        held, tied = times > time, np.flatnonzero(times == time)
        held[tied] = self.tie_breakers(timelines, tied, item_keys) >= tie_breaker
        return eligible & held

    def tie_breakers(self, timelines: Block, events: Array, item_keys: Array) -> Array:
        """Draws a number for each of the events at these positions, from the seed and its ids."""
        items = timelines.ragged("items")
        owners = np.searchsorted(items.offsets, events, side="right") - 1
        return draw_for_pairs(timelines["key"][owners], item_keys[items.values[events]], self.seed)

    def _last_per_user(self, timelines: Block, eligible: Array, item_keys: Array) -> Array:
        positions = np.flatnonzero(eligible)
        times = timelines.ragged("times").where(eligible)
        owners = times.owners()
        if self.events:
            counts = np.minimum(times.lengths - 1, self.events)
        else:
            counts = share_of(times.lengths, self.fraction)
        first_held = (times.offsets[1:] - counts)[owners]
        is_held = np.arange(len(positions)) >= first_held
        # Only the events of the instant at which a user's timeline is cut need tie-breakers.
        tied = np.flatnonzero(times.values == times.values[np.maximum(first_held - 1, 0)])
        by_tie_breaker = np.lexsort(
            (self.tie_breakers(timelines, positions[tied], item_keys), owners[tied])
        )
        is_held[tied[by_tie_breaker]] = is_held[tied]
        held = np.zeros_like(eligible)
        held[positions] = is_held
        return held

    def _later_interests(self, timelines: Block, held: Array, item_keys: Array) -> Array:
        """Marks the interests that do not come before their user's first `held` event."""
        times = timelines.ragged("times")
        owners = times.owners()
        first_time = np.full(times.size, np.iinfo(np.int64).max)
        np.minimum.at(first_time, owners[held], times.values[held])
        is_later = times.values > first_time[owners]
        tied = np.flatnonzero(times.values == first_time[owners])
        tie_breakers = self.tie_breakers(timelines, tied, item_keys)
        first_tie_breaker = np.ones(times.size)
        np.minimum.at(first_tie_breaker, owners[tied][held[tied]], tie_breakers[held[tied]])
        # A view gets the same tie-breaker as the purchase of its item, and so is held out with it.
        is_later[tied] = tie_breakers >= first_tie_breaker[owners[tied]]
        return np.asarray(is_later & timelines.ragged("interests").values)


@dataclass(frozen=True)
class Selection:
    """Says which events a fold trains on and which it holds out, as masks over timelines.

    The `prepare` filters apply first, and then each cut in turn divides what is left. The fold's
    held-out events are those that the last cut holds out.

    Attributes:
        since: The start of `prepare.window_days`, in microseconds.
        dropped_items: The items that the filters remove.
        min_user_events: Users with fewer events are removed.
        cuts: The splits, in the order in which they are made.
        repeats: Whether an item that the user has seen can be a hit.
        user_limit: A user with more training events than this is an outlier.
        now: The instant at which the training events end. None for a log without times.
        next_cut: Would split the training events once more, much as the last cut did. A fold tunes
            its trend on that. None for a log without times.
        item_keys: By item number, a hash of the id, from which the cuts draw their tie-breakers.
    """

    since: int | None = None
    dropped_items: tuple[int, ...] = ()
    min_user_events: int = 0
    cuts: tuple[Cut, ...] = ()
    repeats: bool = False
    user_limit: int | None = None
    now: int | None = None
    next_cut: Cut | None = None
    item_keys: Array = field(default_factory=lambda: np.empty(0, np.int32), compare=False)

    @staticmethod
    def from_json(fields: dict[str, Any], item_keys: Array) -> "Selection":
        cuts = tuple(Cut(**cut) for cut in fields["cuts"])
        next_cut = Cut(**fields["next_cut"]) if fields.get("next_cut") else None
        return replace(Selection(**fields), cuts=cuts, next_cut=next_cut, item_keys=item_keys)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "item_keys"}

    @property
    def horizon(self) -> int | None:
        """The length of time that `next_cut` holds out, if it cuts all users at one instant."""
        if self.now is None or self.next_cut is None or self.next_cut.method != "time":
            return None
        return self.now - self.next_cut.first[0]

    @property
    def is_cut_by_time(self) -> bool:
        return all(cut.method == "time" for cut in self.cuts)

    def then(self, cut: Cut) -> "Selection":
        """Returns this selection, with its training events divided once more."""
        divided = replace(self, cuts=(*self.cuts, cut))
        if self.next_cut is None:
            return divided
        if cut.method != "time" or self.horizon is None:
            return replace(divided, next_cut=replace(cut, seed=cut.seed + 1))
        return divided.ending(cut.first[0], self.horizon)

    def ending(self, now: int, horizon: int) -> "Selection":
        """Returns this selection ending at `now`, with a next cut that is `horizon` before that."""
        return replace(self, now=now, next_cut=Cut("time", first=(now - horizon, 0.0)))

    def for_guests(self) -> "Selection":
        """Returns this selection for timelines that are one basket each, and so have few events."""
        return replace(self, min_user_events=0)

    def masks(self, timelines: Block) -> tuple[Array, Array]:
        """Marks the training events, and the held-out events. Both include dislikes."""
        items = timelines.ragged("items")
        training = np.ones(len(items.values), bool)
        if self.since is not None:
            training &= timelines.ragged("times").values >= self.since
        if self.dropped_items:
            training &= ~np.isin(items.values, self.dropped_items)
        if self.min_user_events:
            active = items.where(training).lengths >= self.min_user_events
            training &= np.repeat(active, items.lengths)
        test = np.zeros_like(training)
        for cut in self.cuts:
            test = cut.holds_out(timelines, training, self.item_keys)
            training &= ~test
        return training, test

    def seen(self, timelines: Block, training: Array) -> Array:
        """Marks the events that make an item seen, so that the rules keep it off the user's list.

        For published lists that is all of them. For a measured fold it is the `training` events and
        those from before the window. What the other filters remove never happened, as in the
        papers. An interest makes nothing seen.
        """
        known = training if self.cuts else np.ones_like(training)
        if self.cuts and self.since is not None:
            known = training | (timelines.ragged("times").values < self.since)
        return without_interests(timelines, known)

    def without_outlier_users(self, timelines: Block, training: Array) -> Array:
        """Marks the `training` events of the users who are no outliers."""
        if self.user_limit is None:
            return training
        items = timelines.ragged("items")
        return training & np.repeat(items.where(training).lengths <= self.user_limit, items.lengths)

    def popularity_events(self, timelines: Block, training: Array) -> Array:
        """Marks the `training` events that PopCount and PageRank count. No user dominates those."""
        events = liked(timelines, self.without_outlier_users(timelines, training))
        return within_pair_limit(timelines.ragged("items"), events)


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
    """Sets `now` and `next_cut` in the selection of a log with times, which stops at `end`."""
    if settings.method in ("last_per_user", "random"):
        cut = Cut(settings.method, settings.fraction, settings.seed, events=settings.events)
        return replace(selection, now=to_micros(end), next_cut=cut)
    return selection.ending(to_micros(end), (settings.days or DEFAULT_HORIZON_DAYS) * DAY_MICROS)


def split_selection(
    timelines: DataFrame,
    selection: Selection,
    settings: Split,
    zone: dt.tzinfo,
    window_days: int | None = None,
) -> Selection:
    """Returns the selection that divides the training events of `selection` as `settings` say.

    A time split moves the window back to end at the cut, as that of a run at that time would.
    """
    assert settings.method != "none"
    # Splitting twice with one seed would hold out nothing the second time.
    seed = settings.seed + len(selection.cuts)
    cut = Cut(settings.method, settings.fraction, seed, events=settings.events)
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


def counted_timelines(
    timelines: DataFrame, selection: Selection, numbers: Array, shuffle_ties: bool = False
) -> DataFrame:
    """Returns the timelines' arrays with only the `popularity_events`, and the items' `numbers`.

    Events of one instant stay in the order of their items' ids, unless `shuffle_ties` is set.
    """
    arrays = {name: kind for name, kind in timelines.dtypes if kind.startswith("array")}

    def cut(block: Block) -> Columns:
        counted = selection.popularity_events(block, selection.masks(block)[0])
        positions, times = np.flatnonzero(counted), block.ragged("times").where(counted)
        if shuffle_ties:
            # With a seed that no split has, or the order would depend on what was held out.
            tie_breakers = Cut("random", seed=-1).tie_breakers(
                block, positions, selection.item_keys
            )
            positions = positions[np.lexsort((tie_breakers, times.values, times.owners()))]
        kept = {name: times.with_values(block.ragged(name).values[positions]) for name in arrays}
        return kept | {"items": times.with_values(numbers[kept["items"].values])}

    return map_blocks(timelines, cut, ", ".join(f"{name} {kind}" for name, kind in arrays.items()))


def to_micros(instant: dt.datetime) -> int:
    """Returns the microseconds since 1970, which is how timelines hold times."""
    return (instant - EPOCH) // dt.timedelta(microseconds=1)


def share_of(count: Any, fraction: float) -> Any:
    """Returns floor(count × fraction), where 0.7 × 10 is 7 in spite of floating point."""
    return np.floor(np.round(count * fraction, 6)).astype(np.int64)


def _user_limit(timelines: DataFrame, selection: Selection) -> int | None:
    """Returns the number of events above which a user is an outlier, or None if nobody is."""

    def by_activity(block: Block) -> Totals:
        times = block.ragged("times")
        if selection.since is not None:
            times = times.where(times.values >= selection.since)
        is_active = times.lengths >= max(selection.min_user_events, 1)
        events, users = np.unique(times.lengths[is_active], return_counts=True)
        return dict(zip(events, users, strict=True))

    histogram = sorted(sum_blocks(select_keeping_fusion(timelines, "times"), by_activity).items())
    return user_limit(*np.array(histogram, np.int64).reshape(-1, 2).T)


def _item_events(selection: Selection, items: int, block: Block) -> Totals:
    kept = block.ragged("items").where(selection.masks(block)[0])
    return {"events": np.bincount(kept.values, minlength=items)}


def _first_test_event(timelines: DataFrame, selection: Selection, cut: Cut) -> tuple[int, float]:
    """Returns the time and the tie-breaker at which the newest fraction of the events begins.

    Interests and outlier users do not count. It finds the day by counting, so that only the events
    of that day have to be sorted.
    """

    def counted_goals(block: Block) -> Array:
        return without_interests(
            block, selection.without_outlier_users(block, selection.masks(block)[0])
        )

    def by_day(block: Block) -> Totals:
        days = block.ragged("times").values[counted_goals(block)] // DAY_MICROS
        first = days.min(initial=2**40)
        counts = enumerate(np.bincount(days - first))
        return {first + offset: events for offset, events in counts if events}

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
        positions = np.flatnonzero(counted_goals(block) & (times // DAY_MICROS == day))
        return {
            "time": times[positions],
            "tie_breaker": cut.tie_breakers(block, positions, selection.item_keys),
        }

    events = map_blocks(timelines, on_that_day, "time long, tie_breaker double")
    ranked = events.withColumn("rank", F.row_number().over(Window.orderBy(*events.columns)))
    (first,) = ranked.where(F.col("rank") - 1 == int(earlier)).collect()
    return first["time"], first["tie_breaker"]
