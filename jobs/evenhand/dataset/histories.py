"""From timelines to a fold's `tables.HISTORIES`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.event_roles import disliked, liked, without_interests
from evenhand.dataset.selection import Selection
from evenhand.dataset.settings import HistoryContent
from evenhand.deferred import njit
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged


def build_histories(
    timelines: DataFrame,
    selection: Selection,
    numbers: Array,
    catalogue_size: int,
    inputs: Collection[HistoryContent],
    usual_value: float = 1.0,
) -> DataFrame:
    """Each user's training items and held-out items in one fold, as `tables.HISTORIES`.

    `numbers` maps a timeline's item numbers to the fold's. An event without a value takes
    `usual_value`.
    """
    extra = [tables.SEEN_UNTRAINED] if len(numbers) > catalogue_size else []
    if "counts" in inputs:
        extra.append("counts array<float>")
    if "value" in inputs:
        extra.append("values array<float>, truth_values array<float>")
    if "times" in inputs:
        extra.append(tables.VISITS)
    if "relative_weights" in timelines.columns:
        extra.append(tables.HISTORY_WEIGHTS)
    if "interests" in timelines.columns:
        extra += [tables.GOALS, tables.GOAL_VISITS] if "times" in inputs else [tables.GOALS]
    if "dislikes" in timelines.columns and "value" in inputs:
        extra.append(tables.RATINGS)
    if "dislikes" in timelines.columns and selection.repeats:
        extra.append("disliked array<int>")
    schema = ", ".join([tables.HISTORIES, *extra])
    kernel = HistoryBuilder(
        selection, numbers, catalogue_size, tables.field_names(schema), usual_value
    )
    return map_blocks(timelines, kernel, schema)


@dataclass(frozen=True)
class HistoryBuilder:
    """Turns a block of timelines into histories, with the optional columns that are `wanted`."""

    selection: Selection
    numbers: Array
    catalogue_size: int
    wanted: list[str]
    usual_value: float

    def __call__(self, block: Block) -> Columns:
        training, test = self.selection.masks(block)
        test = without_interests(block, test)
        events = block.ragged("items")
        events = events.with_values(self.numbers[events.values])
        in_catalogue = events.values < self.catalogue_size
        likes, seen = liked(block, training), self.selection.seen(block, training)
        goals = without_interests(block, likes)
        # What no list may offer a user is not expected of it either.
        barred = disliked(block, seen) if self.selection.repeats else seen
        in_truth = first_visits(events, liked(block, test), unless=barred)
        history = _distinct(events, likes)
        columns = {
            "history": history,
            "truth": events.where(in_truth),
            "also_seen": events.where(first_visits(events, seen & in_catalogue, unless=goals)),
        }
        if "goals" in self.wanted:
            columns["goals"] = _distinct(events, goals)
        if "history_weights" in self.wanted:
            highest = np.zeros(len(history.values), np.float32)
            own = block.ragged("relative_weights").values[likes]
            np.maximum.at(highest, _places(history, events, likes), own)
            columns["history_weights"] = history.with_values(highest)
        if "seen_untrained" in self.wanted:
            columns["seen_untrained"] = _distinct(events, seen & ~in_catalogue)
        if "disliked" in self.wanted:
            columns["disliked"] = _distinct(events, barred & in_catalogue)
        for prefix, among in (("", likes), ("goal_", goals)):
            if f"{prefix}visits" in self.wanted:
                visits = _once_an_instant(events, block.ragged("times").values, among)
                columns[f"{prefix}visits"] = events.where(visits)
                columns[f"{prefix}times"] = block.ragged("times").where(visits)
        if "counts" in self.wanted:
            weights = block.ragged("weights").values[likes] if "weights" in block else None
            counts = np.bincount(_places(history, events, likes), weights, len(history.values))
            columns["counts"] = history.with_values(counts.astype(np.float32))
        if "values" in self.wanted:
            values = np.nan_to_num(block.ragged("values").values, nan=self.usual_value)
            latest = _latest(block, history, events, likes)
            columns["values"] = history.with_values(values[latest])
            columns["truth_values"] = events.with_values(values).where(in_truth)
        if "rated" in self.wanted:
            in_truth = first_visits(events, _rated(block, test), unless=barred)
            ratings = _rated(block, training) & in_catalogue
            rated = _distinct(events, ratings)
            latest = _latest(block, rated, events, ratings)
            signed = np.where(block.ragged("dislikes").values, np.minimum(values, 0), values)
            columns |= {
                "rated": rated,
                "ratings": rated.with_values(values[latest]),
                "signed_ratings": rated.with_values(signed[latest]),
                "truth_rated": events.where(in_truth),
                "truth_ratings": events.with_values(values).where(in_truth),
            }
        return columns


def _rated(block: Block, among: Array) -> Array:
    """Marks the events that count as ratings: likes, and dislikes that stand and have a value."""
    is_rating = block.ragged("dislikes").values & ~np.isnan(block.ragged("values").values)
    return liked(block, among) | (disliked(block, among) & is_rating)


def _once_an_instant(events: Ragged, times: Array, among: Array) -> Array:
    """Marks the events in `among`, less those with the user, item and time of the one before."""
    places, own = np.flatnonzero(among), events.where(among)
    repeated = (np.diff(own.pair_keys()) == 0) & (np.diff(times[places]) == 0)
    marked = among.copy()
    marked[places[1:][repeated]] = False
    return marked


def _distinct(events: Ragged, among: Array) -> Ragged:
    """Each row's items in `among`, once each and ascending."""
    firsts = events.where(first_visits(events, among))
    return firsts.with_values(np.sort(firsts.pair_keys()).astype(np.int32))


def _places(distinct: Ragged, events: Ragged, among: Array) -> Array:
    """For each event in `among`, the place of its item in `distinct`."""
    return np.searchsorted(distinct.pair_keys(), events.where(among).pair_keys())


def _latest(block: Block, distinct: Ragged, events: Ragged, among: Array) -> Array:
    """For each item of `distinct`, the place of its latest event in `among`.

    Interests rank below all other events, so that a later view does not replace a rating.
    """
    latest, count = np.zeros(len(distinct.values), np.int64), max(len(among), 1)
    ranks = np.flatnonzero(among) + count * without_interests(block, among)[among]
    np.maximum.at(latest, _places(distinct, events, among), ranks)
    return latest % count


def pair_weights(block: Block, among: Array) -> Array | None:
    """For each event in `among`, the highest relative weight there of its user and item.

    It is None where all events weigh the same.
    """
    if "relative_weights" not in block:
        return None
    offsets, items = block.ragged("items")
    return _pair_weights(offsets, items, block.ragged("relative_weights").values * among)


def first_visits(events: Ragged, among: Array, unless: Array | None = None) -> Array:
    """Marks each row's first event of an item in `among`, if no event in `unless` has the item."""
    unless = np.zeros(len(among), bool) if unless is None else unless
    return _first_visits(events.offsets, events.values, among, unless)


@njit(cache=True)
def _pair_weights(offsets: Array, items: Array, weights: Array) -> Array:
    found = np.empty_like(weights)
    highest = np.zeros(items.max() + 1 if len(items) else 0, weights.dtype)
    for row in range(len(offsets) - 1):
        own = range(offsets[row], offsets[row + 1])
        for event in own:
            highest[items[event]] = max(highest[items[event]], weights[event])
        for event in own:
            found[event] = highest[items[event]]
        for event in own:
            highest[items[event]] = 0
    return found


@njit(cache=True)
def _first_visits(offsets: Array, items: Array, among: Array, unless: Array) -> Array:
    first = np.zeros(len(items), np.bool_)
    last_visitor = np.full(items.max() + 1 if len(items) else 0, -1, np.int32)
    for row in range(len(offsets) - 1):
        for event in range(offsets[row], offsets[row + 1]):
            if unless[event]:
                last_visitor[items[event]] = row
        for event in range(offsets[row], offsets[row + 1]):
            if among[event] and last_visitor[items[event]] != row:
                last_visitor[items[event]] = row
                first[event] = True
    return first
