"""A block's lists while they are made, and when they are finished.

An item joins a draft only if all the rules let it in, so they hold throughout.
"""

from __future__ import annotations

from typing import NamedTuple

from evenhand.dataset.settings import Fallback
from evenhand.dataset.training import Exclusions
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Pool
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NEW, PINNED, SOURCES

NO_CANDIDATE = -1
NO_TITLE = -1
MIN_SHARED_WORDS = 2


class BlockLists(NamedTuple):
    """Each user's items in display order. The other arrays are aligned with `items.values`."""

    items: Ragged
    # Indices into `tables.SOURCES`.
    sources: Array
    scores: Array
    # As in a `Pool`, or `NO_CANDIDATE` for an entry that was not among the model's candidates.
    origins: Array

    def columns(self) -> dict[str, Ragged]:
        """Returns the columns `items`, `scores` and `sources` of `tables.LISTS`."""
        scores, sources = map(self.items.with_values, (self.scores, self.sources))
        return {"items": self.items, "scores": scores, "sources": sources}

    @staticmethod
    def of_fallback(items: Ragged, fallback: Fallback, item_scores: Array) -> BlockLists:
        """Returns lists whose entries all come from the fallback, with its score for each item."""
        sources = np.full(len(items.values), fallback_source(fallback), np.int8)
        origins = np.full(len(items.values), NO_CANDIDATE)
        return BlockLists(items, sources, finite_float32(item_scores[items.values]), origins)


def fallback_source(fallback: Fallback) -> int:
    """Returns the `source` of a fallback's entries."""
    return SOURCES.index("popular" if fallback == "none" else fallback)


def finite_float32(scores: Array) -> Array:
    """Returns the scores in 32 bits, in which a boosted one might otherwise be infinite."""
    largest = np.finfo(np.float32).max
    return np.asarray(np.clip(scores, -largest, largest), np.float32)


class Caps(NamedTuple):
    """The limits on what one list may hold, in a form that Numba accepts."""

    # For each item, the numbers of its values in the capped columns.
    values: Ragged
    # For each of those values, how many items of a list may have it, and its column's number.
    limits: Array
    columns: Array
    # 0 stands for no cap on near-twins.
    max_twins: int
    # For each item, a number that equal titles share or `NO_TITLE`, and the numbers of its words.
    titles: Array
    words: Ragged

    @staticmethod
    def none(catalogue_size: int) -> Caps:
        """Returns the caps that limit nothing."""
        no_values = Ragged(np.zeros(catalogue_size + 1, np.int64), np.empty(0, np.int32))
        nothing = np.empty(0, np.int64)
        return Caps(no_values, nothing, nothing, 0, np.empty(0, np.int32), Ragged.from_rows([]))

    def longest_list(self, items: Array) -> int:
        """Returns a length that no list of these items can exceed under the caps on columns."""
        values = self.values.where(np.isin(self.values.owners(), items))
        places = np.minimum(np.bincount(values.values, minlength=len(self.limits)), self.limits)
        bounds = [len(items)]
        for column in np.unique(self.columns):
            is_capped = values.where(self.columns[values.values] == column).lengths > 0
            bounds.append(places[self.columns == column].sum() + len(items) - is_capped.sum())
        return int(min(bounds))


class Draft:
    """A block's lists, as users × k matrices with the entries in the order in which they joined."""

    def __init__(self, k: int, caps: Caps, exclusions: Exclusions) -> None:
        self.k, self.caps, self.exclusions = k, caps, exclusions
        shape = exclusions.per_user.size, k
        self.lengths = np.zeros(exclusions.per_user.size, np.int64)
        self.items, self.sources = np.zeros(shape, np.int32), np.zeros(shape, np.int8)
        self.scores, self.origins = np.zeros(shape), np.full(shape, NO_CANDIDATE)
        # Only pinned entries have a rank.
        self.ranks = np.zeros(shape, np.int64)

    def add_from_pool(
        self, pool: Pool, eligible: Array, up_to: Array, source: int, rank: int = 0
    ) -> None:
        """Adds the items of each user's pool, in order, that the exclusions and the caps let in.

        Args:
            pool: The users' candidates, reserves included.
            eligible: Marks the catalogue's items that may be added. It must leave out those that
                are forbidden to everybody.
            up_to: For each user, the length at which to stop.
            source: The new entries' index in `tables.SOURCES`.
            rank: For pinned entries, their rank.
        """
        offsets = pool.items.offsets
        added, places = self._add(pool.items.values, offsets[:-1], offsets[1:], eligible, up_to)
        self.scores[added], self.origins[added] = pool.scores[places], pool.origins[places]
        self.sources[added], self.ranks[added] = source, rank

    def add_from_ranking(
        self, ranking: Array, item_scores: Array, up_to: Array, source: int, rank: int = 0
    ) -> None:
        """Does as `add_from_pool`, from one ranking for all users and a score for each item."""
        starts, eligible = np.zeros_like(self.lengths), np.ones(len(item_scores), bool)
        added, places = self._add(ranking, starts, starts + len(ranking), eligible, up_to)
        self.scores[added] = item_scores[ranking[places]]
        self.sources[added], self.ranks[added] = source, rank

    def finished(self) -> BlockLists:
        """Returns the lists in display order."""
        is_filled, order = np.arange(self.k) < self.lengths[:, None], self._display_order()
        items, sources, scores, origins = (
            np.take_along_axis(matrix, order, 1)[is_filled]
            for matrix in (self.items, self.sources, self.scores, self.origins)
        )
        lists = Ragged.from_lengths(self.lengths, items)
        return BlockLists(lists, sources, finite_float32(scores), origins)

    def _add(
        self, queue: Array, starts: Array, ends: Array, eligible: Array, up_to: Array
    ) -> tuple[Array, Array]:
        """Adds items from each user's stretch of `queue`.

        Returns a mask of the cells that it filled, and for each the index of its item in `queue`.
        """
        places = np.full(self.items.shape, -1)
        _add_from_queues(
            (queue.astype(np.int32), starts.astype(np.int64), ends.astype(np.int64), eligible),
            (self.exclusions.per_user, self.exclusions.out_of_area),
            self.caps,
            np.minimum(up_to, self.k),
            self.items,
            self.lengths,
            places,
        )
        return places >= 0, places[places >= 0]

    def _display_order(self) -> Array:
        """Returns, for each list, the columns of its entries from the top down.

        Pins stand at their ranks, or at the end of a list that is shorter than that. The other
        entries keep their order around them, with the new items last.
        """
        k, columns, lengths = self.k, np.arange(self.k), self.lengths[:, None]
        # Sort the pins by rank, and behind them the ordinary entries, new items and empty cells.
        kinds = [columns >= lengths, self.sources == NEW, self.sources != PINNED]
        sort_keys = np.select(kinds, [k + 3, k + 2, k + 1], self.ranks)
        sorted_columns = np.argsort(sort_keys, axis=1, kind="stable")
        sort_keys = np.take_along_axis(sort_keys, sorted_columns, 1)
        is_pin = sort_keys <= k
        # A pin must leave room for the pins below it.
        lowest_place = lengths - is_pin.sum(axis=1, keepdims=True) + columns
        holds_pin, order = np.zeros_like(is_pin), np.empty_like(sorted_columns)
        holds_pin[np.nonzero(is_pin)[0], np.minimum(sort_keys - 1, lowest_place)[is_pin]] = True
        order[holds_pin], order[~holds_pin] = sorted_columns[is_pin], sorted_columns[~is_pin]
        return order


@njit(cache=True)
def _add_from_queues(
    queues: tuple[Array, Array, Array, Array],
    exclusions: tuple[Ragged, Array],
    caps: Caps,
    up_to: Array,
    items: Array,
    lengths: Array,
    places: Array,
) -> None:
    """The kernel of `Draft._add`. It changes `items`, `lengths` and `places` in place."""
    (queue, starts, ends, eligible), (seen, out_of_area) = queues, exclusions
    # For each item, the last user who has seen it or has it on their list.
    closed_to = np.full(len(eligible), -1)
    for user in range(len(items)):
        if lengths[user] >= up_to[user]:
            continue
        for at in range(seen.offsets[user], seen.offsets[user + 1]):
            closed_to[seen.values[at]] = user
        for at in range(lengths[user]):
            closed_to[items[user, at]] = user
        # No queue has an item twice, so those that join now need no mark.
        for place in range(starts[user], ends[user]):
            item, length = queue[place], lengths[user]
            if (
                not eligible[item]
                or closed_to[item] == user
                or (len(out_of_area) and out_of_area[user, item])
            ):
                continue
            if has_room(caps, items[user, :length], item):
                items[user, length], places[user, length] = item, place
                lengths[user] += 1
                if lengths[user] == up_to[user]:
                    break


@njit(cache=True)
def has_room(caps: Caps, listed: Array, item: int) -> bool:
    """Whether a list that holds the `listed` items keeps every cap if `item` joins them."""
    offsets, values = caps.values
    for at in range(offsets[item], offsets[item + 1]):
        sharing = 0
        for other in listed:
            for other_at in range(offsets[other], offsets[other + 1]):
                sharing += values[other_at] == values[at]
        if sharing >= caps.limits[values[at]]:
            return False
    if not caps.max_twins:
        return True
    # Being near-twins is not transitive, so each twin's own count has to be looked at too.
    for other in listed:
        if _are_twins(caps, item, other) and _count_twins(caps, listed, other) >= caps.max_twins:
            return False
    return _count_twins(caps, listed, item) < caps.max_twins


@njit(cache=True)
def _count_twins(caps: Caps, listed: Array, item: int) -> int:
    """Counts the `listed` items that are the item's near-twins, or the item itself."""
    count = 0
    for other in listed:
        count += _are_twins(caps, item, other)
    return count


@njit(cache=True, inline="always")
def _are_twins(caps: Caps, one: int, other: int) -> bool:
    """Whether the titles are equal, or share two words or more that make up half of each."""
    if caps.titles[one] == caps.titles[other]:
        return caps.titles[one] != NO_TITLE
    offsets, words = caps.words
    shared = 0
    for at in range(offsets[one], offsets[one + 1]):
        for other_at in range(offsets[other], offsets[other + 1]):
            shared += words[at] == words[other_at]
    longest = max(offsets[one + 1] - offsets[one], offsets[other + 1] - offsets[other])
    return shared >= MIN_SHARED_WORDS and 2 * shared >= longest
