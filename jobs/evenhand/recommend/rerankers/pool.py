"""What passes down a chain: the candidates of a block of users, in their present order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from evenhand.deferred import njit, np
from evenhand.models.base import Model
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged


@dataclass(frozen=True)
class Pool:
    """Each user's candidates, best first, with their scores.

    The first `depth` items of a row are in play. The rest are reserves, for steps that ask.
    `scores` and `origins` are aligned with `items.values`. An origin is the candidate's place in
    the array columns of `block`.
    """

    items: Ragged
    scores: Array
    depth: Array
    origins: Array
    block: Block

    @staticmethod
    def of(block: Block) -> Pool:
        """The pool with which a chain starts, from a block of `tables.CANDIDATES`."""
        items = block.ragged("items")
        return Pool(
            items=items.with_values(items.values.astype(np.int32)),
            scores=block.ragged("scores").values.astype(np.float64),
            depth=np.minimum(block["depth"], items.lengths),
            origins=np.arange(len(items.values)),
            block=block,
        )

    def arranged(self, places: Ragged, depth: Array) -> Pool:
        """The candidates at `places`, in that order. A place is an index into `items.values`."""
        at = places.values
        items = places.with_values(self.items.values[at])
        return Pool(items, self.scores[at], depth, self.origins[at], self.block)

    def selected(self, places: Array) -> Pool:
        """Only the candidates at `places`, a users × k matrix whose short rows end in -1."""
        kept = Ragged.from_padded(places, places >= 0)
        return self.arranged(kept, kept.lengths)

    def top(self, k: int) -> Pool:
        """Only each user's first k candidates in play."""
        ranks = np.arange(k)
        places = self.items.offsets[:-1, None] + ranks
        return self.selected(np.where(ranks < self.depth[:, None], places, -1))

    def scores_by(self, model: Model) -> Array:
        """What a model that the re-ranker `needs` makes of each candidate; -inf for no opinion."""
        return self.block.ragged(f"scores_{model.key}").values[self.origins]

    def with_scores(self, scores: Array) -> Pool:
        return replace(self, scores=scores)

    def by_score(self) -> Pool:
        """Sorts the candidates in play, best first and ties by id. Reserves keep their order."""
        places = _score_order(self.items, self.scores, self.depth)
        return self.arranged(self.items.with_values(places), self.depth)

    def relevance(self) -> Array:
        """The scores scaled for each user, from 1 for the best to 0 for the last in play.

        The pool must be in score order.
        """
        served = self.depth > 0
        first, lengths = self.items.offsets[:-1][served], self.items.lengths[served]
        best, worst = self.scores[first], self.scores[first + self.depth[served] - 1]
        spread = np.where(best > worst, best - worst, 1)
        return (self.scores - np.repeat(worst, lengths)) / np.repeat(spread, lengths)


Rerank = Callable[[Pool], Pool]


@njit(cache=True)
def _score_order(items: Ragged, scores: Array, depth: Array) -> Array:
    places = np.arange(len(scores))
    spare = np.empty(len(scores), np.int64)
    for user in range(len(depth)):
        first = items.offsets[user]
        _sort(places, spare, first, first + depth[user], scores, items.values)
    return places


@njit(cache=True)
def _sort(places: Array, spare: Array, first: int, end: int, scores: Array, ids: Array) -> None:
    """A bottom-up merge sort, which has little to do on rows that are nearly in order."""
    width = 1
    while first + width < end:
        for start in range(first, end - width, 2 * width):
            middle, stop = start + width, min(start + 2 * width, end)
            if not _precedes(places[middle], places[middle - 1], scores, ids):
                continue
            for at in range(start, middle):
                spare[at] = places[at]
            left, right = start, middle
            while left < middle and right < stop:
                from_right = _precedes(places[right], spare[left], scores, ids)
                places[left + right - middle] = places[right] if from_right else spare[left]
                right += from_right
                left += not from_right
            for at in range(left, middle):
                places[at + right - middle] = spare[at]
        width *= 2


@njit(cache=True, inline="always")
def _precedes(one: int, other: int, scores: Array, ids: Array) -> bool:
    if scores[one] == scores[other]:
        return ids[one] < ids[other]
    return scores[one] > scores[other]


@njit(cache=True)
def next_of_group(groups: Array, group: int, start: int, end: int) -> int:
    """The head of a group's queue: its first place from `start` on, or `end` if there is none."""
    while start < end and groups[start] != group:
        start += 1
    return start
