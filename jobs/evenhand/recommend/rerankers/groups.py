"""Groups of items, for the re-rankers that balance a list among them."""

from __future__ import annotations

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit, np
from evenhand.spark.ragged import Array, Ragged

# The popularity bands from the most popular items down, and each one's share of the events.
BANDS = {"hits": 0.2, "middle": 0.6, "niche": 0.2}


def bands(catalogue: Catalogue) -> Array:
    """Returns each item's index in `BANDS`. An item on a border is in the more popular band."""
    order = np.argsort(-catalogue.pop, kind="stable")
    events = catalogue.items["events"].to_numpy(np.int64)[order]
    share_before = (np.cumsum(events) - events) / max(events.sum(), 1)
    borders = np.cumsum(list(BANDS.values()))[:-1]
    band = np.empty(catalogue.size, np.int8)
    band[order] = np.searchsorted(borders, share_before, side="right")
    return band


def history_shares(history: Ragged, groups: Array, count: int) -> Array:
    """Returns each group's share of each history, as users × groups. An empty one has zeros."""
    cells = history.owners() * count + groups[history.values]
    visits = np.bincount(cells, minlength=history.size * count).reshape(history.size, count)
    return visits / np.maximum(history.lengths, 1)[:, None]


@njit(cache=True)
def next_of_group(groups: Array, group: int, start: int, end: int) -> int:
    """Returns the group's first place from `start` on, or `end` if there is none before that."""
    while start < end and groups[start] != group:
        start += 1
    return start
