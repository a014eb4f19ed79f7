"""From timelines to a fold's histories.

A *timeline* is all of a user's events, in order. A *history* is their distinct training items in
one fold. The table of histories has each user's held-out items too.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.event_roles import disliked, liked, without_interests
from evenhand.dataset.settings import HistoryContent
from evenhand.dataset.splits import Selection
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
    mean_value: float = 1.0,
) -> DataFrame:
    """Returns a fold's `tables.HISTORIES`, with the optional columns that its models need.

    Args:
        timelines: The log's `tables.TIMELINES`.
        selection: Which events the fold trains on and holds out.
        numbers: The fold's number for each item of the timelines.
        catalogue_size: The number of items that have training events.
        inputs: What the models read.
        mean_value: The value of an event that has none.
    """
    extra = [tables.SEEN_UNTRAINED] if len(numbers) > catalogue_size else []
    if "counts" in inputs:
        extra.append(tables.COUNTS)
    if "value" in inputs:
        extra.append(tables.VALUES)
    if "times" in inputs:
        extra.append(tables.VISITS)
    if "types" in inputs and "types" in timelines.columns:
        extra.append(tables.VISIT_TYPES)
    if "relative_weights" in timelines.columns:
        extra.append(tables.HISTORY_WEIGHTS)
    if "interests" in timelines.columns:
        extra += [tables.GOALS, tables.GOAL_VISITS] if "times" in inputs else [tables.GOALS]
    if "dislikes" in timelines.columns and "value" in inputs:
        extra.append(tables.RATINGS)
    if "dislikes" in timelines.columns and selection.repeats:
        extra.append(tables.DISLIKED)
    schema = ", ".join([tables.HISTORIES, tables.KEY, *extra])
    kernel = HistoryBuilder(
        selection, numbers, catalogue_size, tables.field_names(schema), mean_value
    )
    return map_blocks(timelines, kernel, schema)


@dataclass(frozen=True)
class HistoryBuilder:
    """Turns a block of timelines into histories, with the optional columns that are `wanted`."""

    selection: Selection
    numbers: Array
    catalogue_size: int
    wanted: list[str]
    mean_value: float

    def __call__(self, block: Block) -> Columns:
        training, test = self.selection.masks(block)
        test = without_interests(block, test)
        events = block.ragged("items")
        events = events.with_values(self.numbers[events.values])
        in_catalogue = events.values < self.catalogue_size
        likes, seen = liked(block, training), self.selection.seen(block, training)
        goals = without_interests(block, likes)
        # An item that no list may offer a user cannot be a hit for them either.
        excluded = disliked(block, seen) if self.selection.repeats else seen
        in_truth = first_visits(events, liked(block, test), unless=excluded)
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
            relative = block.ragged("relative_weights").values[likes]
            np.maximum.at(highest, _positions(history, events, likes), relative)
            columns["history_weights"] = history.with_values(highest)
        if "seen_untrained" in self.wanted:
            columns["seen_untrained"] = _distinct(events, seen & ~in_catalogue)
        if "disliked" in self.wanted:
            columns["disliked"] = _distinct(events, excluded & in_catalogue)
        for prefix, among in (("", likes), ("goal_", goals)):
            if f"{prefix}visits" in self.wanted:
                visits = _without_simultaneous_repeats(events, block.ragged("times").values, among)
                columns[f"{prefix}visits"] = events.where(visits)
                columns[f"{prefix}times"] = block.ragged("times").where(visits)
                if not prefix and "visit_types" in self.wanted:
                    bits = _type_bits(block.ragged("types").values[among], visits[among])
                    columns["visit_types"] = events.where(visits).with_values(bits)
        if "counts" in self.wanted:
            weights = block.ragged("weights").values[likes] if "weights" in block else None
            counts = np.bincount(_positions(history, events, likes), weights, len(history.values))
            columns["counts"] = history.with_values(counts.astype(np.float32))
        if "values" in self.wanted:
            values = np.nan_to_num(block.ragged("values").values, nan=self.mean_value)
            latest = _latest(block, history, events, likes)
            columns["values"] = history.with_values(values[latest])
            columns["truth_values"] = events.with_values(values).where(in_truth)
        if "rated" in self.wanted:
            in_truth = first_visits(events, _rated(block, test), unless=excluded)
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


def first_visits(events: Ragged, among: Array, unless: Array | None = None) -> Array:
    """For each user and item, marks the first event under the mask `among`.

    It skips the items for which the user also has an event under the mask `unless`.
    """
    unless = np.zeros(len(among), bool) if unless is None else unless
    return _first_visits(events.offsets, events.values, among, unless)


def pair_weights(block: Block, among: Array) -> Array | None:
    """Returns, for each event, the highest relative weight in `among` of its user and item.

    It returns None if all events weigh the same.
    """
    if "relative_weights" not in block:
        return None
    offsets, items = block.ragged("items")
    return _pair_weights(offsets, items, block.ragged("relative_weights").values * among)


def _rated(block: Block, among: Array) -> Array:
    """Marks the ratings: likes, and dislikes with a value that no later goal has overruled."""
    is_rating = block.ragged("dislikes").values & ~np.isnan(block.ragged("values").values)
    return liked(block, among) | (disliked(block, among) & is_rating)


def _without_simultaneous_repeats(events: Ragged, times: Array, among: Array) -> Array:
    """Marks the events in `among`, less those with the user, item and time of the one before."""
    positions, kept = np.flatnonzero(among), events.where(among)
    repeated = (np.diff(kept.pair_keys()) == 0) & (np.diff(times[positions]) == 0)
    marked = among.copy()
    marked[positions[1:][repeated]] = False
    return marked


def _type_bits(types: Array, starts_visit: Array) -> Array:
    """Returns, for each visit, a bit for each of the types of the events that make it up."""
    bits = np.where(types >= 0, 1 << np.maximum(types, 0).astype(np.int32), 0).astype(np.int32)
    return np.asarray(np.bitwise_or.reduceat(bits, np.flatnonzero(starts_visit)))


def _distinct(events: Ragged, among: Array) -> Ragged:
    """Returns each row's items in `among`, once each and ascending."""
    firsts = events.where(first_visits(events, among))
    return firsts.with_values(np.sort(firsts.pair_keys()).astype(np.int32))


def _positions(distinct: Ragged, events: Ragged, among: Array) -> Array:
    """Returns, for each event in `among`, the position of its item in `distinct`."""
    return np.searchsorted(distinct.pair_keys(), events.where(among).pair_keys())


def _latest(block: Block, distinct: Ragged, events: Ragged, among: Array) -> Array:
    """Returns, for each item of `distinct`, the position of its latest event in `among`.

    Interests rank below all other events, so that a later view does not replace a rating.
    """
    latest, count = np.zeros(len(distinct.values), np.int64), max(len(among), 1)
    ranks = np.flatnonzero(among) + count * without_interests(block, among)[among]
    np.maximum.at(latest, _positions(distinct, events, among), ranks)
    return latest % count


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


@njit(cache=True)
def _pair_weights(offsets: Array, items: Array, weights: Array) -> Array:
    by_event = np.empty_like(weights)
    highest = np.zeros(items.max() + 1 if len(items) else 0, weights.dtype)
    for row in range(len(offsets) - 1):
        of_user = range(offsets[row], offsets[row + 1])
        for event in of_user:
            highest[items[event]] = max(highest[items[event]], weights[event])
        for event in of_user:
            by_event[event] = highest[items[event]]
        for event in of_user:
            highest[items[event]] = 0
    return by_event
