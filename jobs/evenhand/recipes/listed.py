"""The finished lists of a block of users, and how a chain's result is cut to them."""

from typing import NamedTuple

import numpy as np

from evenhand.dataset.settings import Fallback
from evenhand.deferred import njit
from evenhand.recommend.rerankers.pool import Pool
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import FROM_MODEL, SOURCES

LARGEST_SCORE = np.finfo(np.float32).max
NO_CANDIDATE = -1


class FinishedLists(NamedTuple):
    """Each user's items in display order. The other arrays are aligned with `items.values`."""

    items: Ragged
    # Places in `tables.SOURCES`.
    sources: Array
    scores: Array
    # As in a `Pool`, or `NO_CANDIDATE` for an entry that the model did not propose.
    origins: Array


def finite(scores: Array) -> Array:
    """The scores in 32 bits, in which a boosted one might otherwise be infinite."""
    return np.asarray(np.clip(scores, -LARGEST_SCORE, LARGEST_SCORE), np.float32)


def cut(pool: Pool, k: int, fallback: Fallback, shares: Array) -> FinishedLists:
    """Each user's `top_items`. Those of the fallback have their `shares` for scores."""
    items, top = top_items(pool, k, fallback), pool.top(k)
    from_model = items.positions() < top.depth[items.owners()]
    scores, origins = shares[items.values].astype(float), np.full(len(from_model), NO_CANDIDATE)
    scores[from_model], origins[from_model] = top.scores, top.origins
    sources = np.where(from_model, FROM_MODEL, source_of(fallback)).astype(np.int8)
    return FinishedLists(items, sources, finite(scores), origins)


def top_items(pool: Pool, k: int, fallback: Fallback) -> Ragged:
    """Each user's first k items, filled up to k from the fallback, if there is one."""
    top = pool.top(k)
    if fallback == "none" or (top.depth == k).all():
        return top.items
    lists = top.items.padded(-1, k)
    _fill(lists, top.depth, top.block.ragged(fallback).padded(-1, k))
    return Ragged.from_padded(lists, lists >= 0)


def source_of(fallback: Fallback) -> int:
    """The source of a fallback's entries. Visitors get the popular items if there is none."""
    return SOURCES.index("popular" if fallback == "none" else fallback)


@njit(cache=True)
def _fill(lists: Array, lengths: Array, fallback: Array) -> None:
    """Appends to each short row the user's fallback items that it does not hold yet, in place."""
    for user, own in enumerate(lengths):
        length = own
        for item in fallback[user]:
            if length == lists.shape[1]:
                break
            if item not in lists[user, :own]:
                lists[user, length] = item
                length += 1
