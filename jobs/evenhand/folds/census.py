"""Counts every fold's events by item in one pass, and builds the catalogues from the counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from evenhand.catalogue import Catalogue
from evenhand.folds.dislikes import liked
from evenhand.folds.histories import first_visits
from evenhand.folds.selection import Selection
from evenhand.ragged import Array
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.tables import DAY_MICROS

# An item is new until it has this many users, or its first event is this old.
NEW_BELOW_USERS, NEW_FOR_DAYS = 5, 30


@dataclass(frozen=True)
class Census:
    """The counts of one fold's events, without dislikes.

    The arrays are indexed by the timelines' item numbers.
    """

    users: Array
    events: Array
    # Those of `events` that count towards popularity.
    counted: Array
    test_events: Array
    training_users: int
    value_sum: float = 0
    value_count: int = 0
    # For each outsized user: their number, and how many training events they have.
    outsized_users: list[tuple[int, int]] = field(default_factory=list)


def take_census(
    timelines: DataFrame, folds: Mapping[str, Selection], items: int
) -> tuple[dict[str, int], dict[str, Census]]:
    """Counts the whole log, and each fold's events, in one Spark job."""

    def count(block: Block) -> Totals:
        totals: Totals = {
            ("log", "events"): len(block.ragged("items").values),
            ("log", "duplicates"): int(block["copies"].sum()),
            ("log", "users"): len(block),
        }
        if "dislikes" in block:
            totals["log", "dislikes"] = int(block.ragged("dislikes").values.sum())
        for name, selection in folds.items():
            totals |= {(name, key): n for key, n in _count(block, selection, items).items()}
        return totals

    grouped: dict[str, Totals] = {}
    for (name, key), amount in sum_blocks(timelines, count).items():
        grouped.setdefault(name, {})[key] = amount
    return grouped["log"], {name: Census(**grouped[name]) for name in folds}


def _count(block: Block, selection: Selection, items: int) -> Totals:
    """One block's part of each field of a `Census`."""
    events = block.ragged("items")
    training, test = selection.masks(block)
    likes = liked(block, training)
    values = block.ragged("values").values[likes] if "values" in block else np.empty(0)

    def by_item(mask: Array) -> Array:
        return np.bincount(events.values[mask], minlength=items)

    own = events.where(likes)
    totals: Totals = {
        "users": by_item(first_visits(events, likes)),
        "events": np.bincount(own.values, minlength=items),
        "test_events": by_item(liked(block, test)),
        "training_users": int(np.count_nonzero(own.lengths)),
        "value_sum": float(np.nansum(values, dtype=np.float64)),
        "value_count": int(np.count_nonzero(~np.isnan(values))),
    }
    totals["counted"] = totals["events"] - by_item(likes & ~selection.counted(block, training))
    if selection.user_limit is not None:
        lengths = events.where(training).lengths
        outsized = np.flatnonzero(lengths > selection.user_limit)
        totals["outsized_users"] = [(int(block["user"][at]), int(lengths[at])) for at in outsized]
    return totals


def fold_numbers(census: Census) -> Array:
    """The fold's number for each item of the timelines.

    Training items come first, so that nothing a model sees depends on the test events.
    """
    return np.argsort(np.argsort(census.users == 0, kind="stable")).astype(np.int32)


def build_catalogue(
    census: Census, described: pd.DataFrame, now: int | None = None, by_time: bool = True
) -> Catalogue:
    """The catalogue of the items that have training events, with the tail still to be marked.

    `described` has a row for each item of the timelines. The training events end at `now`.
    Unless the fold is cut `by_time`, its held-out events lie before that too.
    """
    counted = described.assign(
        timeline_number=np.arange(len(described)), users=census.users, events=census.counted
    )
    by_category = {}
    if "category" in described:
        events = pd.Series(census.events + census.test_events).groupby(described["category"]).sum()
        by_category = {str(name): int(count) for name, count in events.items() if count}
    counted["new"] = census.users < NEW_BELOW_USERS
    if now is not None and "first_seen" in described:
        counted["new"] &= ~(counted["first_seen"] < now - NEW_FOR_DAYS * DAY_MICROS)
        # Offering an item that only later events know would give the held-out events away.
        is_known = (counted["first_seen"] < now) | counted.get("listed", False)
        counted["allowed"] &= is_known | (census.users > 0)
    if not by_time:
        counted["new"] &= (census.users > 0) | counted.get("listed", False)
    items, untrained = (
        counted[among].reset_index(drop=True) for among in (census.users > 0, census.users == 0)
    )
    return Catalogue(items, census.training_users, len(described), by_category, untrained=untrained)
