"""A fold: one choice of training events and held-out events, ready for any recipe.

Divides a numbered log into folds.
"""

import datetime as dt
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.dataset import splits
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.popularity import best_sellers, long_tail, popcount
from evenhand.dataset.selection import Selection, counted_timelines
from evenhand.dataset.settings import HistoryContent, PopCount, Popularity, Prepare, Signal, Split
from evenhand.dataset.stats import FoldStats, build_catalogue, count_folds, fold_numbers
from evenhand.dataset.table_store import TableStore
from evenhand.dataset.training import Training
from evenhand.dataset.trends import with_trends
from evenhand.errors import InputError
from evenhand.spark.ragged import Array


@dataclass(frozen=True)
class Signals:
    """Measures of each item's popularity, for re-rankers to read."""

    # A column for each signal, and a row for each item of the catalogue.
    table: pd.DataFrame
    # Of PageRank's graph, if it was built.
    edges: int | None = None


@dataclass(frozen=True)
class Fold:
    """Training events, held-out events, and the tables that have been computed from them."""

    log: NumberedLog
    selection: Selection
    training: Training
    tables: TableStore
    # What an event without a value counts as.
    usual_value: float = 1.0
    # Where a row can be tested many times, this has a `user` and a `truth` for each test.
    cases: DataFrame | None = None

    @property
    def catalogue(self) -> Catalogue:
        return self.training.catalogue

    @property
    def numbers(self) -> Array:
        """The fold's number for each item of the timelines."""
        return np.argsort(self.catalogue.with_untrained.items["timeline_number"].to_numpy()).astype(
            np.int32
        )

    def signals(self, wanted: Collection[Signal], settings: Popularity) -> Signals:
        """Computes PopCount, which by default costs next to nothing, and PageRank if wanted."""
        size = self.catalogue.size
        table = pd.DataFrame({"popcount": self.catalogue.items["events"].to_numpy(float)})
        if settings.popcount != PopCount():
            table["popcount"] = popcount(self._counted_events(), size, settings.popcount)
        if "pagerank" not in wanted:
            return Signals(table)
        from evenhand.dataset.pagerank import pagerank

        events = int(self.catalogue.items["events"].sum())
        table["pagerank"], count = pagerank(self._counted_events(), size, events, settings.pagerank)
        return Signals(table, count)

    def with_items(self, items: pd.DataFrame) -> "Fold":
        """The same fold, with `items` as its catalogue's table."""
        catalogue = replace(self.catalogue, items=items)
        return replace(self, training=replace(self.training, catalogue=catalogue))

    def with_goal_popularity(self) -> "Fold":
        """The same fold, whose fallback offers only items that have had a goal."""
        items = self.catalogue.items
        if "goal_users" not in items:
            return self
        buyers = items["goal_users"]
        return self.with_items(items.assign(users=buyers, weighted_users=buyers))

    def with_untrained(self) -> "Fold":
        """The same fold, with the untrained items in its catalogue."""
        return replace(
            self, training=replace(self.training, catalogue=self.catalogue.with_untrained)
        )

    def with_signals(self, wanted: Collection[Signal], settings: Popularity) -> "Fold":
        """The same fold, with a column for each signal in its catalogue."""
        return self.with_items(self.catalogue.items.join(self.signals(wanted, settings).table))

    def _counted_events(self) -> DataFrame:
        numbers = np.full(self.catalogue.numbered_items, -1, np.int32)
        numbers[self.catalogue.items["timeline_number"]] = np.arange(self.catalogue.size)
        # Without times, PageRank's graph would link each item to the one with the next id.
        ties_by_lot = not self.log.has_times
        return counted_timelines(self.log.timelines, self.selection, numbers, ties_by_lot)


FINAL, TEST, VALIDATION = "final", "test", "validation"


@dataclass(frozen=True)
class Folds:
    """The folds of one log, and what was counted while making them."""

    # Those that have events on each side that they need, by name.
    by_name: dict[str, Fold]
    # Of every fold that was asked for.
    stats: dict[str, FoldStats]
    # Of the whole log.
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
    described: pd.DataFrame,
    prepare: Prepare,
    split: Split,
    end: dt.datetime,
    repeats: bool,
    with_validation: bool,
) -> dict[str, Selection]:
    """Decides which events each fold trains on and holds out.

    `described` has a row for each item of the log. `end` is the instant after the log's last day,
    in the log's time zone.
    """
    usable = np.ones(len(described), bool)
    if prepare.require_location:
        usable = described["lat"].notna().to_numpy()

    def divided(selection: Selection, by: Split) -> Selection:
        return splits.split_selection(
            log.timelines, selection, by, end.tzinfo or dt.UTC, prepare.window_days
        )

    final = splits.filtered_selection(log.timelines, prepare, end, usable)
    final = replace(final, repeats=repeats, item_keys=log.item_keys)
    selections = {FINAL: splits.with_end_time(final, split, end) if log.has_times else final}
    if split.method != "none":
        selections[TEST] = divided(selections[FINAL], split)
    if split.method == "time" and not (split.at or split.days):
        # Only the cut shows how long a time the newest fraction of the events takes.
        now, cut = splits.to_micros(end), selections[TEST].cuts[0].first[0]
        selections[FINAL] = selections[FINAL].ending(now, now - cut)
        selections[TEST] = selections[TEST].ending(cut, now - cut)
    if with_validation:
        inner = inner_split(split, log.has_times)
        selections[VALIDATION] = divided(selections.get(TEST, selections[FINAL]), inner)
    return selections


def inner_split(split: Split, has_times: bool) -> Split:
    """How to split a fold's training events once more."""
    if split.method == "none":
        return Split(method="time" if has_times else "last_per_user", days=split.days)
    return split.model_copy(update={"at": None})


def build_folds(
    log: NumberedLog,
    described: pd.DataFrame,
    selections: Mapping[str, Selection],
    head: Popularity,
    inputs: Collection[HistoryContent],
    tables_of: Callable[[str], TableStore],
) -> Folds:
    """Makes a fold of each selection, unless a side that it needs is empty.

    `described` has a row for each item of the log. `inputs` are what the models will read, and
    `tables_of` says where the fold of each name keeps its tables.
    """
    counts, censuses = count_folds(
        log.timelines, selections, len(described), log.guests, head.recent_head_days
    )
    catalogues = {
        name: build_catalogue(
            census, described, selections[name].now, selections[name].is_cut_by_time
        )
        for name, census in censuses.items()
        if census.training_users and (census.test_events.any() or not selections[name].cuts)
    }
    made = {}
    for name, catalogue in with_trends(log.timelines, selections, catalogues).items():
        census, selection, tables = censuses[name], selections[name], tables_of(name)
        catalogue.items["tail"] = _tail(catalogue, census, head)
        usual_value = census.value_sum / max(census.value_count, 1)
        numbers = fold_numbers(census)
        rows = build_histories(
            log.timelines, selection, numbers, catalogue.size, inputs, usual_value
        )
        kept = tables.keep("histories", rows)
        training = Training(kept, catalogue, counts["users"], selection.now)
        made[name] = Fold(log, selection, training, tables, usual_value)
    return Folds(made, censuses, counts | {"items": int(log.items["has_users"].sum())})


def _tail(catalogue: Catalogue, census: FoldStats, head: Popularity) -> Array:
    """Marks the items that are in the head neither of all training events nor of recent goals."""
    assert census.goals
    sells_now = best_sellers(census.goals.recent_users, head.head_share, head.head_by)
    tail = long_tail(catalogue.pop, head.head_share, head.head_by)
    return np.asarray(tail & ~sells_now[catalogue.items["timeline_number"]])


def require_events(folds: Folds, needs_values: bool) -> None:
    """Raises if there is nothing to learn from, and says why."""
    census, counts = next(iter(folds.stats.values())), folds.counts
    if not census.training_users and counts.get("dislikes"):
        raise InputError(
            f"No liked item is left: {counts['dislikes']:,} of {counts['events']:,} events are "
            "dislikes. Check source.dislikes, and the `prepare` filters."
        )
    if not census.training_users:
        raise InputError("No events are left after the `prepare` filters; loosen them.")
    if counts.get("interests", 0) + counts.get("dislikes", 0) == counts["events"]:
        raise InputError(
            "No user has an event that is a goal, so the lists have nothing to aim at. "
            "List the types that they should aim at under source.events.goal."
        )
    if needs_values and not census.value_count:
        raise InputError(
            "The model or PopCount is set to read values, but the events have none; "
            "set source.columns.value, or model.input: binary."
        )
