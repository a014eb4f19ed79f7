"""Groups of items, for the re-rankers that balance a list among them."""

from __future__ import annotations

from collections.abc import Callable

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Pool, Rerank
from evenhand.spark.ragged import Array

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


def mixing_step(
    item_groups: Array, group_count: int, greedy: Callable[..., Array], weight: float, k: int
) -> Rerank:
    """Returns a step that fills each list with the user's own mix of groups in mind.

    Args:
        item_groups: Each item's group, from 0 to `group_count` - 1.
        group_count: The number of groups.
        greedy: The kernel that picks the places. It takes the candidates' groups, their relevance,
            the pool's depth, the users' `history_mix`, the weight and k.
        weight: How much the mix counts against the scores.
        k: The length of a list.
    """

    def rerank(pool: Pool) -> Pool:
        pool = pool.by_score()
        history = pool.block.ragged("history")
        cells = history.owners() * group_count + item_groups[history.values]
        visits = np.bincount(cells, minlength=history.size * group_count)
        # Each group's share of each user's history. An empty history has zeros.
        history_mix = visits.reshape(-1, group_count) / np.maximum(history.lengths, 1)[:, None]
        groups = pool.items.with_values(item_groups[pool.items.values])
        return pool.selected(greedy(groups, pool.relevance(), pool.depth, history_mix, weight, k))

    return rerank


@njit(cache=True)
def next_of_group(groups: Array, group: int, start: int, end: int) -> int:
    """Returns the group's first place from `start` on, or `end` if there is none before that."""
    while start < end and groups[start] != group:
        start += 1
    return start
