"""Folds: each is one choice of training events and held-out events, ready for any recipe.

A run has up to three. The final fold trains on all events, for the published lists. The test fold
holds some out, for the metrics. The validation fold splits the test fold's training events once
more, for budgets and comparisons. `select_fold_events` says which events each has, and
`build_folds` makes them. `TrainingWindows` makes still earlier folds, for the model `auto`.
"""

import datetime as dt
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.popularity import best_sellers, long_tail, popcount
from evenhand.dataset.settings import HistoryContent, PopCount, Popularity, Prepare, Signal, Split
from evenhand.dataset.splits import (
    Selection,
    counted_timelines,
    filtered_selection,
    split_selection,
    to_micros,
    with_end_time,
)
from evenhand.dataset.stats import FoldStats, build_catalogue, count_folds, fold_numbers
from evenhand.dataset.training import EarlierFold, Exclusions, Training
from evenhand.dataset.trends import with_trends
from evenhand.errors import InputError
from evenhand.spark.blocks import Block
from evenhand.spark.parquet import TableStore
from evenhand.spark.ragged import Array

T = TypeVar("T")
FINAL_FOLD, TEST_FOLD, VALIDATION_FOLD = "final", "test", "validation"
# A shop may close for some weeks, but after so many empty windows in a row its log has a gap.
MAX_EMPTY_WINDOWS = 4


@dataclass(frozen=True)
class Signals:
    """Measures of each item's popularity, for re-rankers to read."""

    # A column for each signal, and a row for each item of the catalogue.
    table: pd.DataFrame
    # The number of edges in PageRank's graph, if it was built.
    edges: int | None = None


@dataclass(frozen=True)
class Fold:
    """Training events, held-out events, and the tables that have been computed from them.

    Attributes:
        log: The whole log.
        selection: Which of its events the fold trains on and holds out.
        training: What models learn from. Its histories also have the held-out items.
        tables: Keeps the histories, and the candidates of each recipe.
        mean_value: The value of an event that has none: the mean of the others.
        cases: On a shelf whose rows can be tested many times, a `user` and a `truth` for each test.
    """

    log: NumberedLog
    selection: Selection
    training: Training
    tables: TableStore
    mean_value: float = 1.0
    cases: DataFrame | None = None

    @property
    def catalogue(self) -> Catalogue:
        return self.training.catalogue

    @property
    def number_by_log_number(self) -> Array:
        """Maps each item's number in the log, as the timelines have it, to its number here."""
        timeline_numbers = self.catalogue.with_untrained.items["timeline_number"].to_numpy()
        return np.argsort(timeline_numbers).astype(np.int32)

    def signals(self, wanted: Collection[Signal], settings: Popularity) -> Signals:
        """Computes PopCount, which by default costs next to nothing, and PageRank if wanted."""
        size = self.catalogue.size
        table = pd.DataFrame({"popcount": self.catalogue.items["events"].to_numpy(float)})
        if settings.popcount != PopCount():
            table["popcount"] = popcount(self._counted_events(), size, settings.popcount)
        if "pagerank" not in wanted:
            return Signals(table)
        # Only a run that needs it imports GraphFrames.
        from evenhand.dataset.pagerank import pagerank

        events = int(self.catalogue.items["events"].sum())
        table["pagerank"], count = pagerank(self._counted_events(), size, events, settings.pagerank)
        return Signals(table, count)

    def with_items(self, items: pd.DataFrame) -> "Fold":
        """Returns the same fold, with `items` as its catalogue's table."""
        return self._with_catalogue(replace(self.catalogue, items=items))

    def with_goal_popularity(self) -> "Fold":
        """Returns the same fold, whose fallback offers only items that have had a goal."""
        items = self.catalogue.items
        if "goal_users" not in items:
            return self
        buyers = items["goal_users"]
        return self.with_items(items.assign(users=buyers, weighted_users=buyers))

    def with_untrained(self) -> "Fold":
        """Returns the same fold, with the untrained items in its catalogue."""
        return self._with_catalogue(self.catalogue.with_untrained)

    def with_signals(self, wanted: Collection[Signal], settings: Popularity) -> "Fold":
        """Returns the same fold, with a column for each signal in its catalogue."""
        return self.with_items(self.catalogue.items.join(self.signals(wanted, settings).table))

    def _with_catalogue(self, catalogue: Catalogue) -> "Fold":
        return replace(self, training=replace(self.training, catalogue=catalogue))

    def _counted_events(self) -> DataFrame:
        """Returns the timelines with only the events that count towards popularity."""
        numbers = np.full(self.catalogue.numbered_items, -1, np.int32)
        numbers[self.catalogue.items["timeline_number"]] = np.arange(self.catalogue.size)
        # Without times, PageRank's graph would link each item to the one with the next id.
        shuffle_ties = not self.log.has_times
        return counted_timelines(self.log.timelines, self.selection, numbers, shuffle_ties)


@dataclass(frozen=True)
class Folds:
    """The folds of one log, and what was counted while making them."""

    # The folds that were built. One with no events on a side that it needs is left out.
    by_name: dict[str, Fold]
    # The statistics of every fold that was asked for.
    stats: dict[str, FoldStats]
    # The counts of the whole log: events, users, items and so on.
    counts: dict[str, int]

    @property
    def warnings(self) -> list[str]:
        return [
            f"The split leaves one side of the {name} fold empty, so it is skipped."
            for name in self.stats
            if name not in self.by_name
        ]


def select_fold_events(
    log: NumberedLog,
    item_table: pd.DataFrame,
    prepare: Prepare,
    split: Split,
    end: dt.datetime,
    repeats: bool,
    with_validation: bool,
) -> dict[str, Selection]:
    """Decides which events each fold trains on and holds out.

    Args:
        log: The whole log.
        item_table: A row for each item of the log, from the log and the items file.
        prepare: The pipeline's filters.
        split: The pipeline's split.
        end: The instant at which the run's date ends, in the pipeline's time zone.
        repeats: Whether an item that the user has seen can be a hit.
        with_validation: Whether a validation fold is needed.

    Returns:
        Each fold's selection, by its name. The final fold comes first.
    """
    usable = np.ones(len(item_table), bool)
    if prepare.require_location:
        usable = item_table["lat"].notna().to_numpy()

    def divided(selection: Selection, by: Split) -> Selection:
        return split_selection(
            log.timelines, selection, by, end.tzinfo or dt.UTC, prepare.window_days
        )

    final = filtered_selection(log.timelines, prepare, end, usable)
    final = replace(final, repeats=repeats, item_keys=log.item_keys)
    selections = {FINAL_FOLD: with_end_time(final, split, end) if log.has_times else final}
    if split.method != "none":
        selections[TEST_FOLD] = divided(selections[FINAL_FOLD], split)
    if split.method == "time" and not (split.at or split.days):
        # Only the cut shows how long a time the newest fraction of the events takes.
        now, cut = to_micros(end), selections[TEST_FOLD].cuts[0].first[0]
        selections[FINAL_FOLD] = selections[FINAL_FOLD].ending(now, now - cut)
        selections[TEST_FOLD] = selections[TEST_FOLD].ending(cut, now - cut)
    if with_validation:
        inner = inner_split(split, log.has_times)
        selections[VALIDATION_FOLD] = divided(
            selections.get(TEST_FOLD, selections[FINAL_FOLD]), inner
        )
    return selections


def inner_split(split: Split, has_times: bool) -> Split:
    """Returns how to split a fold's training events once more."""
    if split.method == "none":
        return Split(method="time" if has_times else "last_per_user", days=split.days)
    return split.model_copy(update={"at": None})


def build_folds(
    log: NumberedLog,
    item_table: pd.DataFrame,
    selections: Mapping[str, Selection],
    popularity: Popularity,
    inputs: Collection[HistoryContent],
    tables_of: Callable[[str], TableStore],
) -> Folds:
    """Makes a fold of each selection, unless a side that it needs is empty.

    Args:
        log: The whole log.
        item_table: A row for each item of the log, from the log and the items file.
        selections: Each fold's selection, by its name.
        popularity: Says which items are long tail.
        inputs: What the models will read.
        tables_of: Given a fold's name, returns where it keeps its tables.
    """
    counts, all_stats = count_folds(
        log.timelines, selections, len(item_table), log.guests, popularity.recent_head_days
    )
    catalogues = {
        name: build_catalogue(
            stats, item_table, selections[name].now, selections[name].is_cut_by_time
        )
        for name, stats in all_stats.items()
        if stats.training_users and (stats.test_events.any() or not selections[name].cuts)
    }
    folds = {}
    for name, catalogue in with_trends(log.timelines, selections, catalogues).items():
        stats, selection, tables = all_stats[name], selections[name], tables_of(name)
        catalogue.items["tail"] = _mark_long_tail(catalogue, stats, popularity)
        mean_value = stats.value_sum / max(stats.value_count, 1)
        numbers = fold_numbers(stats)
        rows = build_histories(
            log.timelines, selection, numbers, catalogue.size, inputs, mean_value
        )
        kept = tables.keep("histories", rows)
        training = Training(kept, catalogue, counts["users"], selection.now)
        folds[name] = Fold(log, selection, training, tables, mean_value)
    return Folds(folds, all_stats, counts | {"items": int(log.items["has_users"].sum())})


def _mark_long_tail(catalogue: Catalogue, stats: FoldStats, popularity: Popularity) -> Array:
    """Marks the items that are in the head neither of all training events nor of recent goals."""
    assert stats.goals
    sells_now = best_sellers(stats.goals.recent_users, popularity.head_share, popularity.head_by)
    tail = long_tail(catalogue.pop, popularity.head_share, popularity.head_by)
    return np.asarray(tail & ~sells_now[catalogue.items["timeline_number"]])


def require_events(folds: Folds, needs_values: bool) -> None:
    """Raises if there is nothing to learn from, and says why."""
    stats, counts = next(iter(folds.stats.values())), folds.counts
    if not stats.training_users and counts.get("dislikes"):
        raise InputError(
            f"Nothing is left: {counts['dislikes']:,} of {counts['events']:,} events are "
            "dislikes. Check source.dislikes, and the `prepare` filters."
        )
    if not stats.training_users:
        raise InputError("No events are left after the `prepare` filters; loosen them.")
    if counts.get("interests", 0) + counts.get("dislikes", 0) == counts["events"]:
        raise InputError(
            "No user has an event that is a goal, so the lists have nothing to aim at. "
            "List the types that they should aim at under source.events.goal."
        )
    if needs_values and not stats.value_count:
        raise InputError(
            "The model or PopCount is set to read values, but the events have none; "
            "set source.columns.value, or model.input: binary."
        )


@dataclass
class TrainingWindows:
    """Makes earlier folds for a model that learns from held-out events of its own, as `auto` does.

    It splits a fold's training events again and again, as the pipeline's split would, and builds
    each earlier fold once. The window before the final fold is then the test fold, and the one
    before that is the validation fold, so a model that one of them has fitted serves the others.

    Attributes:
        log: The log of all the folds.
        load_item_table: Returns a row for each item of the log. Called only if a window is built.
        prepare: The pipeline's filters.
        split: The pipeline's split.
        zone: The time zone that bounds the days.
        popularity: Says which items are long tail.
        exclusions_of: Given a window's catalogue, returns its `EarlierFold.exclusions`.
        inputs: What the models read.
        tables_of: Given a window's name, returns where it keeps its tables.
    """

    log: NumberedLog
    load_item_table: Callable[[], pd.DataFrame]
    prepare: Prepare
    split: Split
    zone: dt.tzinfo
    popularity: Popularity
    exclusions_of: Callable[[Catalogue], Callable[[Block], Exclusions]]
    inputs: Collection[HistoryContent]
    tables_of: Callable[[str], TableStore]
    # By `_window_name`: the run's own folds, and those that were built here. None if it is empty.
    _adopted: dict[str, Training] = field(default_factory=dict)
    _built: dict[str, Training | None] = field(default_factory=dict)
    _split_cache: dict[tuple[str, Split], Selection] = field(default_factory=dict)

    def register_fold(self, fold: Fold, follows_test_fold: bool = True) -> Fold:
        """Returns one of the run's folds with `windows` set in its training.

        So is `test_training`, unless the fold is a test of its own, which may know of no later one.
        """
        training = self._with_windows(fold)
        if follows_test_fold:
            training = replace(training, test_training=partial(self._test_training, fold.selection))
        self._adopted[_window_name(fold.selection)] = training
        return replace(fold, training=training)

    def folds_before(self, fold: Fold, count: int) -> list[Fold]:
        """Returns up to `count` earlier folds, newest first. Empty periods are passed over."""
        split = inner_split(self.split, self.log.has_times)
        periods = self._earlier_periods(fold.selection, split, self._build)
        return [earlier for _, earlier in islice(periods, count)]

    def _with_windows(self, fold: Fold) -> Training:
        selection, windows = fold.selection, partial(self._windows, fold.selection)
        return replace(
            fold.training,
            repeats=selection.repeats,
            windows=windows,
            horizon=selection.horizon,
            event_types=self.log.event_types,
            user_attributes=self.log.user_attributes,
        )

    def _test_training(self, selection: Selection) -> Training | None:
        """Returns the test fold's training, given the final or the validation fold's selection."""
        if self.split.method == "none" or len(selection.cuts) == 1:
            return None
        if selection.cuts:
            return self._adopted.get(_window_name(replace(selection, cuts=selection.cuts[:1])))
        return self._training(self._split_again(selection, self.split))

    def _windows(self, selection: Selection) -> Iterator[EarlierFold]:
        """Yields the windows before a fold, newest first."""
        split, has_any = inner_split(self.split, self.log.has_times), False
        for window in self._step_back(selection, split):
            has_any = True
            yield window
        # A log that is too short for the days, or ends after a long gap, still has a newest part.
        if split.days and not has_any:
            yield from self._step_back(selection, split.model_copy(update={"days": None}))

    def _step_back(self, selection: Selection, split: Split) -> Iterator[EarlierFold]:
        for earlier, training in self._earlier_periods(selection, split, self._training):
            try:
                yield EarlierFold(training, self.exclusions_of(training.catalogue))
            finally:
                # Nobody will score users with these models.
                if _window_name(earlier) not in self._adopted:
                    training.release_models()

    def _earlier_periods(
        self, selection: Selection, split: Split, build: Callable[[Selection], T | None]
    ) -> Iterator[tuple[Selection, T]]:
        """Yields each earlier selection and what `build` makes of it, unless a side is empty."""
        empty = 0
        while empty < MAX_EMPTY_WINDOWS:
            selection = self._split_again(selection, split)
            built = build(selection)
            empty = 0 if built else empty + 1
            if built:
                yield selection, built

    def _split_again(self, selection: Selection, split: Split) -> Selection:
        if (key := (_window_name(selection), split)) not in self._split_cache:
            self._split_cache[key] = split_selection(
                self.log.timelines, selection, split, self.zone, self.prepare.window_days
            )
        return self._split_cache[key]

    def _training(self, selection: Selection) -> Training | None:
        """Returns the training of the fold with this selection, or None if a side is empty."""
        name = _window_name(selection)
        if name in self._adopted:
            return self._adopted[name]
        if name not in self._built:
            fold = self._build(selection)
            self._built[name] = self._with_windows(fold) if fold else None
        return self._built[name]

    def _build(self, selection: Selection) -> Fold | None:
        selections = {_window_name(selection): selection}
        folds = build_folds(
            self.log, self._item_table, selections, self.popularity, self.inputs, self.tables_of
        )
        return next(iter(folds.by_name.values()), None)

    @cached_property
    def _item_table(self) -> pd.DataFrame:
        return self.load_item_table()


def _window_name(selection: Selection) -> str:
    """Returns a hash of the cuts, which is what tells apart the folds of one log."""
    return hashlib.sha256(json.dumps(selection.to_json()["cuts"]).encode()).hexdigest()[:12]
