"""The ranker's features of items, of users, and of a user's earlier visits to an item.

A feature is named `group/name`, and the diagnostics add up importance by group. All come from a
fold's training events alone. To add one, return it from one of the functions here.

A *visit* is one event. A *basket* here is a user's events at one instant: `source.columns.basket`
is not read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.dataset.training import Training, goal_histories
from evenhand.deferred import np
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

Features = dict[str, Array]

# The half-lives are in days.
TREND_HALF_LIVES = (0.5, 2, 7, 28)
REPEAT_HALF_LIVES = (14, 60, 240)
# Interest in an item passes sooner than a habit of buying it.
INTEREST_HALF_LIVES = (1, 7, 28)
# Stands for the days since something that never happened.
NEVER = 1e6


def item_features(training: Training) -> Features:
    """Returns each item's popularity, trends, age and repeat buyers.

    Counts are shares of their total, so that they mean the same as the log grows.
    """
    catalogue, size = training.catalogue, training.catalogue.size
    now = (training.now or 0) / DAY_MICROS

    def count(users: Block) -> Totals:
        stats = RepeatStats.of(users)
        items = stats.history.values
        since_first, since_last = now - stats.days[stats.first], now - stats.days[stats.last]
        # The days since each item's first visit by anyone, and minus those since its last.
        extremes = np.full((2, size), -np.inf)
        np.maximum.at(extremes[0], items, since_first)
        np.maximum.at(extremes[1], items, -since_last)
        sizes = np.repeat(stats.history.lengths, stats.history.lengths)
        totals: Totals = {
            "extremes": _Highest(extremes),
            "repeaters": np.bincount(items, stats.count > 1, size),
            "user_size": np.bincount(items, np.log(sizes), size),
        }
        for days in TREND_HALF_LIVES:
            totals[days] = np.bincount(items, 0.5 ** (np.maximum(since_last, 0) / days), size)
        return totals

    totals = sum_blocks(
        select_keeping_fusion(training.histories, "history", "visits", "times"), count
    )
    users = np.maximum(catalogue.pop, 1)
    share = users / users.sum()
    features = {
        "item/popularity": share,
        "item/repeat_buyers": totals["repeaters"] / (users + 2),
        # The mean log length of the histories that hold the item, less that mean over all pairs.
        "item/user_size": totals["user_size"] / users - totals["user_size"].sum() / users.sum(),
    }
    if training.now is not None:
        features["item/age"], features["item/idle"] = np.abs(totals["extremes"].values)
        trends = {days: totals[days] / max(totals[days].sum(), 1e-300) for days in TREND_HALF_LIVES}
        for days, trend in trends.items():
            features[f"trending/{days:g}_days"] = trend
            features[f"trending/{days:g}_days_over_all_time"] = trend / share
        features["trending/7_over_28_days"] = trends[7] / (trends[28] + 1e-12)
    if "goals" in training.histories.columns:
        features |= _goal_features(training)
    return {name: values.astype(np.float32) for name, values in features.items()}


def _goal_features(training: Training) -> Features:
    """Returns each item's sales, their trends and its conversion, for a log with interests."""
    size, now = training.catalogue.size, (training.now or 0) / DAY_MICROS

    def count(users: Block) -> Totals:
        stats = RepeatStats.of(goal_histories(users))
        items, idle = stats.history.values, np.maximum(now - stats.days[stats.last], 0)
        faded = {days: np.bincount(items, 0.5 ** (idle / days), size) for days in TREND_HALF_LIVES}
        return {
            "users": np.bincount(items, minlength=size),
            "repeaters": np.bincount(items, stats.count > 1, size),
            **faded,
        }

    totals = sum_blocks(
        select_keeping_fusion(training.histories, "goals", "goal_visits", "goal_times"), count
    )
    buyers = totals["users"]
    features = {
        "item/goal_popularity": buyers / max(buyers.sum(), 1),
        "item/conversion": buyers / (training.catalogue.pop + 2),
        # This replaces the feature of all events, since another look is not a repeat purchase.
        "item/repeat_buyers": totals["repeaters"] / (buyers + 2),
    }
    for days in TREND_HALF_LIVES if training.now is not None else ():
        features[f"trending/goals_{days:g}_days"] = totals[days] / max(totals[days].sum(), 1e-300)
    return features


def user_features(stats: RepeatStats, by_item: Features, now: float | None) -> Features:
    """Returns each user's activity, and taste for popular and trending items. `now` is in days."""
    history, visits = stats.history, stats.visits
    size = np.maximum(history.lengths, 1)

    def mean(values: Array) -> Array:
        return np.bincount(history.owners(), values[history.values], history.size) / size

    features = {
        "user/items": history.lengths,
        "user/visits_per_item": visits.lengths / size,
        # The mean log popularity of the user's items.
        "user/taste": mean(np.log(by_item["item/popularity"])),
    }
    if now is not None:
        features |= {
            "user/idle": now - stats.at_visit(stats.days, newest=True),
            "user/baskets": stats.at_visit(stats.baskets_back, newest=False) + 1,
            "user/taste_for_trends": mean(np.sqrt(by_item["trending/28_days_over_all_time"])),
        }
    return features


def repeat_features(
    stats: RepeatStats,
    candidates: Ragged,
    now: float | None,
    group: str = "repeat",
    half_lives: Sequence[float] = REPEAT_HALF_LIVES,
) -> Features:
    """Returns how often and how recently each candidate's user has visited it, under `group`."""
    history, owners = stats.history, stats.history.owners()
    history_keys = np.append(history.pair_keys(), np.iinfo(np.int64).max)
    candidate_keys = candidates.pair_keys()
    positions = np.searchsorted(history_keys, candidate_keys)
    positions[history_keys[positions] != candidate_keys] = -1

    def of_candidates(values: Array, otherwise: float = 0) -> Array:
        return np.append(values, otherwise)[positions]

    features = {f"{group}/visits": of_candidates(stats.count)}
    if now is None:
        return features
    baskets = stats.at_visit(stats.baskets_back, newest=False)[owners] + 1
    first, last = stats.days[stats.first], stats.days[stats.last]
    gap = np.where(last > first, (last - first) / np.maximum(stats.count - 1, 1), NEVER)
    features |= {
        f"{group}/share_of_baskets": of_candidates(stats.count / (baskets + 1)),
        f"{group}/share_since_first": of_candidates(
            stats.count / (stats.baskets_back[stats.first] + 2)
        ),
        f"{group}/baskets_since": of_candidates(stats.baskets_back[stats.last], NEVER),
        f"{group}/days_since": of_candidates(now - last, NEVER),
        f"{group}/usual_gap": of_candidates(gap, NEVER),
        f"{group}/gaps_since": of_candidates((now - last) / gap),
    }
    for days in half_lives:
        weights = 0.5 ** (np.maximum(now - stats.days, 0) / days)
        faded = np.bincount(stats.positions, weights, len(history.values))
        features[f"{group}/{days}_days"] = of_candidates(faded)
    return features


@dataclass(frozen=True)
class RepeatStats:
    """How often and when the users of a block have visited each item of their histories."""

    history: Ragged
    # Aligned with the visits: the position of each one's item in `history`, and its time in days.
    positions: Array
    days: Array
    # Aligned with the visits too: how many later baskets the user has.
    baskets_back: Array
    # Aligned with `history`: the number of visits to the item.
    count: Array
    # Aligned with `history` too: the positions among the visits of the item's first and last.
    first: Array
    last: Array
    visits: Ragged

    @staticmethod
    def of(users: Block) -> RepeatStats:
        history, visits = users.ragged("history"), users.ragged("visits")
        times, owners = users.ragged("times").values, visits.owners()
        positions = np.searchsorted(history.pair_keys(), visits.pair_keys())
        first = np.full(len(history.values), len(positions))
        last = np.zeros(len(history.values), int)
        np.minimum.at(first, positions, np.arange(len(positions)))
        np.maximum.at(last, positions, np.arange(len(positions)))
        basket = np.cumsum(np.diff(times, prepend=times[:1]) != 0)
        baskets_back = basket[visits.offsets[owners + 1] - 1] - basket
        count = np.bincount(positions, minlength=len(first))
        return RepeatStats(
            history, positions, times / DAY_MICROS, baskets_back, count, first, last, visits
        )

    def at_visit(self, values: Array, newest: bool) -> Array:
        """Returns the value of each user's newest or oldest visit, and 0 for a user with none."""
        offsets = self.visits.offsets
        positions = np.where(
            self.visits.lengths > 0, offsets[1:] - 1 if newest else offsets[:-1], -1
        )
        return np.append(values, 0)[positions]


@dataclass(frozen=True)
class _Highest:
    """An array that keeps the higher of two values where `sum_blocks` would add them."""

    values: Array

    def __add__(self, other: _Highest) -> _Highest:
        return _Highest(np.maximum(self.values, other.values))
