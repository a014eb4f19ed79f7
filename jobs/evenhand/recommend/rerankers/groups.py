"""Popularity bands, and how users' histories divide among groups of items."""

from __future__ import annotations

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.spark.ragged import Array, Ragged

# From the most popular items down, with the share of training events that each band holds.
BANDS = {"hits": 0.2, "middle": 0.6, "niche": 0.2}


def bands(catalogue: Catalogue) -> Array:
    """Each item's index in `BANDS`. An item on a border belongs to the more popular band."""
    order = np.argsort(-catalogue.pop, kind="stable")
    events = catalogue.items["events"].to_numpy(np.int64)[order]
    share_before = (np.cumsum(events) - events) / max(events.sum(), 1)
    borders = np.cumsum(list(BANDS.values()))[:-1]
    band = np.empty(catalogue.size, np.int8)
    band[order] = np.searchsorted(borders, share_before, side="right")
    return band


def history_shares(history: Ragged, groups: Array, count: int) -> Array:
    """users × groups: each group's share of the user's history; zeros for an empty one."""
    cells = history.owners() * count + groups[history.values]
    visits = np.bincount(cells, minlength=history.size * count).reshape(history.size, count)
    return visits / np.maximum(history.lengths, 1)[:, None]
