"""Which shelves suit a log. Each function takes rows of `init`'s sample."""

from typing import Any

import pandas as pd

from evenhand.limits import SESSION_GAP_MICROS

# Baskets say something if this share of the events has another item in its basket.
IN_COMPANY = 0.3
# Above this share of repeats, users would find a list of their own items useful.
SOME_REPEATS = 0.1
# The time of a shelf for items grows with the square of their number.
MOST_ITEMS = 100_000


def groups_items(rows: pd.DataFrame) -> bool:
    """Whether the column `basket` holds items together, and does not just number the rows."""
    lines = rows[["basket", "item"]].dropna().drop_duplicates()
    return bool(lines["basket"].duplicated(keep=False).mean() >= IN_COMPANY)


def has_sessions(events: pd.DataFrame) -> bool:
    """Whether users often take several items close in time."""
    ordered = events.sort_values(["user", "time"])
    opens = ordered["user"].ne(ordered["user"].shift()) | (
        ordered["time"].diff() > SESSION_GAP_MICROS
    )
    return groups_items(ordered.assign(basket=opens.cumsum()))


def suitable(
    items: int, has_baskets: bool, repeat_share: float, has_categories: bool
) -> dict[str, Any]:
    """The `shelves` section of a pipeline file."""
    shelves: dict[str, Any] = {"similar": {"for": "item"}} if items <= MOST_ITEMS else {}
    if has_baskets and items <= MOST_ITEMS:
        shelves["together"] = {"for": "item", "model": {"type": "together"}}
    # These two promise the user's own favourites and the best sellers, so nothing re-ranks them.
    if repeat_share > SOME_REPEATS:
        shelves["again"] = {"model": {"type": "repeat"}, "rules": {"repeats": True}, "rerank": []}
    if has_categories:
        shelves["by_category"] = {"for": "category", "rerank": []}
    return shelves
