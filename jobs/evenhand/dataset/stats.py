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
from evenhand.dataset.splits import Selection
from evenhand.errors import InputError
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import DAY_MICROS

# An item is new until it has this many users, or its first event is this old.
NEW_BELOW_USERS, NEW_FOR_DAYS = 5, 30
# Guarantees go by the sales of so many days, and so do the items' prices.
RECENT_SALES_DAYS = 90
# The time of the last goal of an item that has had none.
NO_GOAL_TIME = np.iinfo(np.int64).min
# The logarithms of prices are whole multiples of 1 / this, so that they add up alike in any order.
LOG_PRICE_ONE = 2**28


@dataclass(frozen=True)
class GoalCounts:
    """What a fold knows of each item's goals, such as its sales, by the timelines' item number."""

    events: Array
    # Those of the last `RECENT_SALES_DAYS`, or all in a log without times.
    recent_events: Array
    # The users and the guests' baskets of the last `popularity.recent_head_days`.
    recent_users: Array
    # In microseconds, and `NO_GOAL_TIME` for an item that has had none.
    last_time: Array

    def __add__(self, other: "GoalCounts") -> "GoalCounts":
        return GoalCounts(
            self.events + other.events,
            self.recent_events + other.recent_events,
            self.recent_users + other.recent_users,
            np.maximum(self.last_time, other.last_time),
        )


@dataclass(frozen=True)
class FoldStats:
    """The counts of one fold's events, without dislikes. Arrays are by the timelines' item number.

    Attributes:
        users: Each item's distinct training users.
        events: Each item's training events.
        popularity_events: Those of `events` that count towards PopCount and PageRank.
        test_events: Each item's held-out goals.
        training_users: The number of users who have a training event.
        value_sum: The sum of the training events' values.
        value_count: The number of training events that have a value.
        outlier_users: For each outlier, the user's number and their count of training events.
        goals: Counts of goals. Unlike all the others, they include guests.
        goal_users: In a log with interests, those of `users` who have a goal for the item.
        weighted_users: If types differ in weight, `users` with each counted by their heaviest
            event for the item.
        price_sums: In a log with prices, what `_price_sums` returns.
    """

    users: Array
    events: Array
    popularity_events: Array
    test_events: Array
    training_users: int
    value_sum: float = 0
    value_count: int = 0
    outlier_users: list[tuple[int, int]] = field(default_factory=list)
    goals: GoalCounts | None = None
    goal_users: Array | None = None
    weighted_users: Array | None = None
    price_sums: Array | None = None


def count_folds(
    timelines: DataFrame,
    folds: Mapping[str, Selection],
    items: int,
    guests: DataFrame | None = None,
    recent_days: int | None = None,
) -> tuple[dict[str, int], dict[str, FoldStats]]:
    """Counts the events of all folds in one Spark job, and those of guests in another.

    Args:
        timelines: The log's `tables.TIMELINES`.
        folds: Each fold's selection, by its name.
        items: The number of items in the timelines.
        guests: The timelines of guests' baskets.
        recent_days: The setting `popularity.recent_head_days`.

    Returns:
        The counts of the whole log, and each fold's statistics.
    """

    def count(block: Block) -> Totals:
        totals: Totals = {
            ("log", "events"): len(block.ragged("items").values),
            # `copies` counts each user's exact duplicates, which the timelines leave out.
            ("log", "duplicates"): int(block["copies"].sum()),
            ("log", "users"): len(block),
        }
        if without_events := np.count_nonzero(block.ragged("items").lengths == 0):
            totals["log", "users_without_events"] = int(without_events)
        for role in (role for role in ("dislikes", "interests") if role in block):
            totals["log", role] = int(block.ragged(role).values.sum())
        for name, selection in folds.items():
            counts = count_block(block, selection, items, recent_days)
            totals |= {(name, key): amount for key, amount in counts.items()}
        return totals

    def count_guests(block: Block) -> Totals:
        totals: Totals = {}
        for name, for_users in folds.items():
            selection = for_users.for_guests()
            training = selection.masks(block)[0]
            counted = selection.popularity_events(block, training)
            totals[name] = _count_goals(block, selection, training, counted, items, recent_days)
        return totals

    with ThreadPoolExecutor(1) as thread:
        guest_totals = thread.submit(
            lambda: {} if guests is None else sum_blocks(guests, count_guests)
        )
        user_totals = sum_blocks(timelines, count)
    if not user_totals.get(("log", "events")):
        raise InputError(
            "Every event of a user has the role `shown`, so there is nothing to train on. List a "
            "type under source.events.goal."
        )
    grouped: dict[str, Totals] = {}
    for (name, key), amount in user_totals.items():
        grouped.setdefault(name, {})[key] = amount
    for name, goals in guest_totals.result().items():
        grouped[name]["goals"] += goals
    return grouped["log"], {name: FoldStats(**grouped[name]) for name in folds}


def count_block(
    block: Block, selection: Selection, items: int, recent_days: int | None = None
) -> Totals:
    """Returns one block's part of each field of a `FoldStats`."""
    events = block.ragged("items")
    training, test = selection.masks(block)
    likes = liked(block, training)
    values = block.ragged("values").values[likes] if "values" in block else np.empty(0)

    def by_item(mask: Array) -> Array:
        return np.bincount(events.values[mask], minlength=items)

    liked_items, firsts = events.where(likes), first_visits(events, likes)
    totals: Totals = {
        "users": by_item(firsts),
        "events": np.bincount(liked_items.values, minlength=items),
        "test_events": by_item(liked(block, without_interests(block, test))),
        "training_users": int(np.count_nonzero(liked_items.lengths)),
        "value_sum": float(np.nansum(values, dtype=np.float64)),
        "value_count": int(np.count_nonzero(~np.isnan(values))),
    }
    counted = selection.popularity_events(block, training)
    totals["popularity_events"] = totals["events"] - by_item(likes & ~counted)
    totals["goals"] = _count_goals(block, selection, training, counted, items, recent_days)
    if "interests" in block:
        totals["goal_users"] = by_item(first_visits(events, without_interests(block, likes)))
    if (weights := pair_weights(block, likes)) is not None:
        totals["weighted_users"] = np.bincount(events.values[firsts], weights[firsts], items)
    if "prices" in block:
        totals["price_sums"] = _price_sums(block, likes, selection.now, items)
    if selection.user_limit is not None:
        lengths = events.where(training).lengths
        outliers = np.flatnonzero(lengths > selection.user_limit)
        totals["outlier_users"] = [(int(block["user"][at]), int(lengths[at])) for at in outliers]
    return totals


def _price_sums(block: Block, likes: Array, now: int | None, items: int) -> Array:
    """Returns each item's count of prices and the sum of their logarithms: lately, and in all."""
    prices, times = block.ragged("prices").values, block.ragged("times").values
    is_priced, sums = likes & (prices > 0), np.zeros((2, 2, items), np.int64)
    is_recent = times >= (now or 0) - RECENT_SALES_DAYS * DAY_MICROS
    for (counts, logs), among in zip(sums, (is_priced & is_recent, is_priced), strict=True):
        of_events = block.ragged("items").values[among]
        counts += np.bincount(of_events, minlength=items)
        fixed_point = np.rint(np.log(prices[among], dtype=float) * LOG_PRICE_ONE)
        np.add.at(logs, of_events, fixed_point.astype(np.int64))
    return sums


def _usual_prices(price_sums: Array) -> Array:
    """Returns the geometric mean of each item's recent prices, or else of all, or else NaN.

    One mistyped price moves that mean far less than it would the ordinary one.
    """
    counts, logs = np.where(price_sums[0, 0] > 0, *price_sums)
    return np.where(counts > 0, np.exp(logs / np.maximum(counts, 1) / LOG_PRICE_ONE), np.nan)


def _count_goals(
    block: Block,
    selection: Selection,
    training: Array,
    counted: Array,
    items: int,
    recent_days: int | None,
) -> GoalCounts:
    """Counts the goals in a block of users or guests, given its `training` and `counted` masks."""
    events, times = block.ragged("items"), block.ragged("times")
    goals = without_interests(block, counted)
    recent = np.empty(0, np.int32)
    if recent_days and selection.now is not None:
        is_recent = times.values >= selection.now - recent_days * DAY_MICROS
        recent = events.values[first_visits(events, goals & is_recent)]
    recent_goals = goals
    if selection.now is not None:
        recent_goals = goals & (times.values >= selection.now - RECENT_SALES_DAYS * DAY_MICROS)
    # A sale shows that an item is on offer, even if it came back or lies before the window.
    is_sale = selection.seen(block, training)
    if "dislikes" in block:
        is_sale = is_sale & ~block.ragged("dislikes").values
    last_time = np.full(items, NO_GOAL_TIME)
    np.maximum.at(last_time, events.where(is_sale).values, times.where(is_sale).values)
    return GoalCounts(
        np.bincount(events.where(goals).values, minlength=items),
        np.bincount(events.where(recent_goals).values, minlength=items),
        np.bincount(recent, minlength=items),
        last_time,
    )


def fold_numbers(stats: FoldStats) -> Array:
    """Returns the fold's number for each item of the timelines.

    Training items come first, so that nothing a model sees depends on the test events.
    """
    return np.argsort(np.argsort(stats.users == 0, kind="stable")).astype(np.int32)


def build_catalogue(
    stats: FoldStats, item_table: pd.DataFrame, now: int | None = None, by_time: bool = True
) -> Catalogue:
    """Returns a fold's catalogue, still without its columns `tail` and `trend`.

    Args:
        stats: The fold's statistics.
        item_table: A row for each item of the timelines, from the log and the items file.
        now: The instant at which the training events end.
        by_time: Whether the fold is cut by time. If not, held-out events lie before `now` too.
    """
    # A catalogue's `events` are only those that count towards popularity.
    table = item_table.assign(
        timeline_number=np.arange(len(item_table)),
        users=stats.users,
        trained=stats.users > 0,
        events=stats.popularity_events,
    )
    by_role = {"goal_users": stats.goal_users, "weighted_users": stats.weighted_users}
    table = table.assign(**{name: users for name, users in by_role.items() if users is not None})
    if stats.goals:
        table["goal_events"] = stats.goals.events
        table["recent_sales"] = stats.goals.recent_events
        table["idle_days"] = _idle_days(stats.goals.last_time, item_table, now)
    if stats.price_sums is not None:
        paid = _usual_prices(stats.price_sums)
        table["price"] = np.where(np.isnan(paid), table.get("price", np.nan), paid)
    categories = item_categories(item_table)
    events = pd.Series((stats.events + stats.test_events)[categories.index], categories)
    by_category = {
        str(name): int(total) for name, total in events.groupby(level=0).sum().items() if total
    }
    table["new"] = stats.users < NEW_BELOW_USERS
    if "title" in item_table:
        # An id with neither a user nor a title is a stock correction, and not a new product.
        table["new"] &= (stats.users > 0) | table["title"].notna() | table.get("listed", False)
    if now is not None and "first_seen" in item_table:
        # An id that someone once typed in another case is still the old product.
        launched = table.groupby(table["id"].str.casefold())["first_seen"].transform("min")
        table["new"] &= ~(launched < now - NEW_FOR_DAYS * DAY_MICROS)
        # Offering an item that only later events know would give the held-out events away.
        is_known = (table["first_seen"] < now) | table.get("listed", False)
        table["allowed"] &= is_known | (stats.users > 0)
    if not by_time:
        # Without a cut in time, an item whose only events are held out is not a new product.
        table["new"] &= (stats.users > 0) | table.get("listed", False)
    items, untrained = (
        table[among].reset_index(drop=True) for among in (stats.users > 0, stats.users == 0)
    )
    return Catalogue(items, stats.training_users, len(item_table), by_category, untrained=untrained)


def _idle_days(last_goal: Array, item_table: pd.DataFrame, now: int | None) -> Array:
    """Returns the days to `now` from each item's last goal, or else from its first event.

    It is NaN for an item without events before `now`, and in a log without times.
    """
    if now is None:
        return np.full(len(item_table), np.nan)
    since = np.where(last_goal > NO_GOAL_TIME, last_goal, item_table.get("first_seen", np.nan))
    return np.where(since < now, (now - since) / DAY_MICROS, np.nan)
