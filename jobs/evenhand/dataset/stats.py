"""Counts every fold's events by item in one pass, and builds the catalogues from the counts."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.histories import first_visits, pair_weights
from evenhand.dataset.item_columns import item_categories
from evenhand.dataset.selection import Selection
from evenhand.errors import InputError
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS

# An item is new until it has this many users, or its first event is this old.
NEW_BELOW_USERS, NEW_FOR_DAYS = 5, 30
# The time of the last goal of an item that has had none.
NEVER = np.iinfo(np.int64).min


@dataclass(frozen=True)
class GoalCounts:
    """What a fold knows of each item's goals, such as its sales, by the timelines' item number."""

    events: Array
    # The users and the guests' baskets of the last `popularity.recent_head_days`.
    recent_users: Array
    # In microseconds, and `NEVER` for an item that has had none.
    last_time: Array

    def __add__(self, other: "GoalCounts") -> "GoalCounts":
        return GoalCounts(
            self.events + other.events,
            self.recent_users + other.recent_users,
            np.maximum(self.last_time, other.last_time),
        )


@dataclass(frozen=True)
class FoldStats:
    """The counts of one fold's events, without dislikes.

    The arrays are indexed by the timelines' item numbers.
    """

    users: Array
    events: Array
    # Those of `events` that count towards popularity.
    counted: Array
    # Only goals.
    test_events: Array
    training_users: int
    value_sum: float = 0
    value_count: int = 0
    # For each outsized user: their number, and how many training events they have.
    outlier_users: list[tuple[int, int]] = field(default_factory=list)
    # Unlike all the other counts, these include guests.
    goals: GoalCounts | None = None
    # In a log with interests, those of `users` who have a goal.
    goal_users: Array | None = None
    # Where types differ in weight, `users` with each counted by their heaviest event.
    weighted_users: Array | None = None


def count_folds(
    timelines: DataFrame,
    folds: Mapping[str, Selection],
    items: int,
    guests: DataFrame | None = None,
    recent_days: int | None = None,
) -> tuple[dict[str, int], dict[str, FoldStats]]:
    """Counts the whole log, and each fold's events, in one Spark job, and guests in another."""

    def count(block: Block) -> Totals:
        totals: Totals = {
            ("log", "events"): len(block.ragged("items").values),
            ("log", "duplicates"): int(block["copies"].sum()),
            ("log", "users"): len(block),
        }
        for role in (role for role in ("dislikes", "interests") if role in block):
            totals["log", role] = int(block.ragged(role).values.sum())
        for name, selection in folds.items():
            found = count_block(block, selection, items, recent_days)
            totals |= {(name, key): amount for key, amount in found.items()}
        return totals

    def count_guests(block: Block) -> Totals:
        totals: Totals = {}
        for name, of_users in folds.items():
            selection = of_users.for_guests()
            training = selection.masks(block)[0]
            counted = selection.counted(block, training)
            totals[name] = _count_goals(block, selection, training, counted, items, recent_days)
        return totals

    with ThreadPoolExecutor(1) as beside:
        of_guests = beside.submit(
            lambda: {} if guests is None else sum_blocks(guests, count_guests)
        )
        of_users = sum_blocks(timelines, count)
    if not of_users:
        raise InputError(
            "No user has an event that is more than shown. Check the roles in source.events."
        )
    grouped: dict[str, Totals] = {}
    for (name, key), amount in of_users.items():
        grouped.setdefault(name, {})[key] = amount
    for name, goals in of_guests.result().items():
        grouped[name]["goals"] += goals
    return grouped["log"], {name: FoldStats(**grouped[name]) for name in folds}


def count_block(
    block: Block, selection: Selection, items: int, recent_days: int | None = None
) -> Totals:
    """One block's part of each field of a `FoldStats`."""
    events = block.ragged("items")
    training, test = selection.masks(block)
    likes = liked(block, training)
    values = block.ragged("values").values[likes] if "values" in block else np.empty(0)

    def by_item(mask: Array) -> Array:
        return np.bincount(events.values[mask], minlength=items)

    own, firsts = events.where(likes), first_visits(events, likes)
    totals: Totals = {
        "users": by_item(firsts),
        "events": np.bincount(own.values, minlength=items),
        "test_events": by_item(liked(block, without_interests(block, test))),
        "training_users": int(np.count_nonzero(own.lengths)),
        "value_sum": float(np.nansum(values, dtype=np.float64)),
        "value_count": int(np.count_nonzero(~np.isnan(values))),
    }
    counted = selection.counted(block, training)
    totals["counted"] = totals["events"] - by_item(likes & ~counted)
    totals["goals"] = _count_goals(block, selection, training, counted, items, recent_days)
    if "interests" in block:
        totals["goal_users"] = by_item(first_visits(events, without_interests(block, likes)))
    if (weights := pair_weights(block, likes)) is not None:
        totals["weighted_users"] = np.bincount(events.values[firsts], weights[firsts], items)
    if selection.user_limit is not None:
        lengths = events.where(training).lengths
        outsized = np.flatnonzero(lengths > selection.user_limit)
        totals["outlier_users"] = [(int(block["user"][at]), int(lengths[at])) for at in outsized]
    return totals


def _count_goals(
    block: Block,
    selection: Selection,
    training: Array,
    counted: Array,
    items: int,
    recent_days: int | None,
) -> GoalCounts:
    """The goals in a block of users or guests, given its `training` and its `counted` events."""
    events, times = block.ragged("items"), block.ragged("times")
    goals = without_interests(block, counted)
    recent = np.empty(0, np.int32)
    if recent_days and selection.now is not None:
        is_recent = times.values >= selection.now - recent_days * DAY_MICROS
        recent = events.values[first_visits(events, goals & is_recent)]
    # A sale shows that an item is on offer, even if it came back or lies before the window.
    is_sale = selection.seen(block, training)
    if "dislikes" in block:
        is_sale = is_sale & ~block.ragged("dislikes").values
    last_time = np.full(items, NEVER)
    np.maximum.at(last_time, events.where(is_sale).values, times.where(is_sale).values)
    return GoalCounts(
        np.bincount(events.where(goals).values, minlength=items),
        np.bincount(recent, minlength=items),
        last_time,
    )


def fold_numbers(census: FoldStats) -> Array:
    """The fold's number for each item of the timelines.

    Training items come first, so that nothing a model sees depends on the test events.
    """
    return np.argsort(np.argsort(census.users == 0, kind="stable")).astype(np.int32)


def build_catalogue(
    census: FoldStats, described: pd.DataFrame, now: int | None = None, by_time: bool = True
) -> Catalogue:
    """The catalogue of the items that have training events, with the tail still to be marked.

    `described` has a row for each item of the timelines. The training events end at `now`.
    Unless the fold is cut `by_time`, its held-out events lie before that too.
    """
    counted = described.assign(
        timeline_number=np.arange(len(described)), users=census.users, events=census.counted
    )
    by_role = {"goal_users": census.goal_users, "weighted_users": census.weighted_users}
    counted = counted.assign(**{name: x for name, x in by_role.items() if x is not None})
    if census.goals:
        counted["goal_events"] = census.goals.events
        counted["idle_days"] = _idle_days(census.goals.last_time, described, now)
    categories = item_categories(described)
    events = pd.Series((census.events + census.test_events)[categories.index], categories)
    by_category = {str(name): int(n) for name, n in events.groupby(level=0).sum().items() if n}
    counted["new"] = census.users < NEW_BELOW_USERS
    if "title" in described:
        # A row with neither a user nor a title corrects the stock, and launches no product.
        counted["new"] &= (
            (census.users > 0) | counted["title"].notna() | counted.get("listed", False)
        )
    if now is not None and "first_seen" in described:
        # An id that someone once typed in another case is still the old product.
        launched = counted.groupby(counted["id"].str.casefold())["first_seen"].transform("min")
        counted["new"] &= ~(launched < now - NEW_FOR_DAYS * DAY_MICROS)
        # Offering an item that only later events know would give the held-out events away.
        is_known = (counted["first_seen"] < now) | counted.get("listed", False)
        counted["allowed"] &= is_known | (census.users > 0)
    if not by_time:
        counted["new"] &= (census.users > 0) | counted.get("listed", False)
    items, untrained = (
        counted[among].reset_index(drop=True) for among in (census.users > 0, census.users == 0)
    )
    return Catalogue(items, census.training_users, len(described), by_category, untrained=untrained)


def _idle_days(last_goal: Array, described: pd.DataFrame, now: int | None) -> Array:
    """The days to `now` from each item's last goal, or from its first event if it has had none.

    It is NaN for an item without events before `now`, and in a log without times.
    """
    if now is None:
        return np.full(len(described), np.nan)
    since = np.where(last_goal > NEVER, last_goal, described.get("first_seen", np.nan))
    return np.where(since < now, (now - since) / DAY_MICROS, np.nan)
