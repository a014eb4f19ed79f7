"""The finished lists of a block of users, and how a chain's result is cut to them.

Lists in the making. An item joins one only if the rules let it in, so they hold throughout.
"""

from typing import NamedTuple

import numpy as np

from evenhand.dataset.exclusions import Exclusions
from evenhand.dataset.settings import Fallback
from evenhand.deferred import njit
from evenhand.recommend.rerankers.pool import Pool
from evenhand.recommend.rules.caps import Caps, has_room
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import FROM_MODEL, NEW, PINNED, SOURCES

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


class Draft:
    """A block's lists, as users × k matrices with the entries in the order of their joining."""

    def __init__(self, k: int, caps: Caps, barred: Exclusions) -> None:
        self.k, self.caps, self.barred = k, caps, barred
        shape = barred.seen.size, k
        self.lengths = np.zeros(barred.seen.size, np.int64)
        self.items, self.sources = np.zeros(shape, np.int32), np.zeros(shape, np.int8)
        self.scores, self.origins = np.zeros(shape), np.full(shape, NO_CANDIDATE)
        # Only pinned entries have one.
        self.ranks = np.zeros(shape, np.int64)

    def take(self, pool: Pool, wanted: Array, goals: Array, source: int, rank: int = 0) -> None:
        """Adds the `wanted` items of each user's pool, in order, until a list has its goal."""
        offsets = pool.items.offsets
        joined, places = self._take(pool.items.values, offsets[:-1], offsets[1:], wanted, goals)
        self.scores[joined], self.origins[joined] = pool.scores[places], pool.origins[places]
        self.sources[joined], self.ranks[joined] = source, rank

    def fill(self, ranking: Array, shares: Array, goals: Array, source: int, rank: int = 0) -> None:
        """Does the same from one ranking for all users. The items' `shares` are their scores."""
        starts, anything = np.zeros_like(self.lengths), np.ones(len(shares), bool)
        joined, places = self._take(ranking, starts, starts + len(ranking), anything, goals)
        self.scores[joined] = shares[ranking[places]]
        self.sources[joined], self.ranks[joined] = source, rank

    def finished(self) -> FinishedLists:
        """The lists in display order."""
        present, order = np.arange(self.k) < self.lengths[:, None], self._display_order()
        items, sources, scores, origins = (
            np.take_along_axis(own, order, 1)[present]
            for own in (self.items, self.sources, self.scores, self.origins)
        )
        return FinishedLists(
            Ragged.from_lengths(self.lengths, items), sources, finite(scores), origins
        )

    def _take(
        self, queue: Array, starts: Array, ends: Array, wanted: Array, goals: Array
    ) -> tuple[Array, Array]:
        """Marks the cells that it fills, and gives the place in `queue` of each one's item."""
        places, limits = np.full(self.items.shape, -1), (self.barred.seen, self.barred.out_of_area)
        offered = queue.astype(np.int32), starts.astype(np.int64), ends.astype(np.int64), wanted
        _join(
            offered, limits, self.caps, np.minimum(goals, self.k), self.items, self.lengths, places
        )
        return places >= 0, places[places >= 0]

    def _display_order(self) -> Array:
        """For each list, the columns of its entries from the top down.

        Pins stand at their ranks, or at the end of a list that is shorter than that. New items
        come after all the others.
        """
        k, columns, lengths = self.k, np.arange(self.k), self.lengths[:, None]
        kinds = [columns >= lengths, self.sources == NEW, self.sources != PINNED]
        turns = np.select(kinds, [k + 3, k + 2, k + 1], self.ranks)
        in_turn = np.argsort(turns, axis=1, kind="stable")
        turns = np.take_along_axis(turns, in_turn, 1)
        is_pin = turns <= k
        last_possible = lengths - is_pin.sum(axis=1, keepdims=True) + columns
        for_pins, order = np.zeros_like(is_pin), np.empty_like(in_turn)
        for_pins[np.nonzero(is_pin)[0], np.minimum(turns - 1, last_possible)[is_pin]] = True
        order[for_pins], order[~for_pins] = in_turn[is_pin], in_turn[~is_pin]
        return order


@njit(cache=True)
def _join(
    offered: tuple[Array, Array, Array, Array],
    limits: tuple[Ragged, Array],
    caps: Caps,
    goals: Array,
    items: Array,
    lengths: Array,
    places: Array,
) -> None:
    (queue, starts, ends, wanted), (seen, outside) = offered, limits
    closed_to = np.full(len(wanted), -1)
    for user in range(len(items)):
        if lengths[user] >= goals[user]:
            continue
        for at in range(seen.offsets[user], seen.offsets[user + 1]):
            closed_to[seen.values[at]] = user
        for at in range(lengths[user]):
            closed_to[items[user, at]] = user
        # No queue has an item twice, so those that join now need no mark.
        for place in range(starts[user], ends[user]):
            item, length = queue[place], lengths[user]
            if (
                not wanted[item]
                or closed_to[item] == user
                or (len(outside) and outside[user, item])
            ):
                continue
            if has_room(caps, items[user, :length], item):
                items[user, length], places[user, length] = item, place
                lengths[user] += 1
                if lengths[user] == goals[user]:
                    break
