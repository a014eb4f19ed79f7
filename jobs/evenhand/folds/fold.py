"""A fold: one choice of training events and held-out events, ready for any recipe."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.popularity import popcount
from evenhand.dataset.selection import Selection, counted_timelines
from evenhand.dataset.settings import PopCount, Popularity
from evenhand.dataset.table_store import TableStore
from evenhand.folds.log import NumberedLog
from evenhand.models.base import Training
from evenhand.recommend.rerankers.base import Signal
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
