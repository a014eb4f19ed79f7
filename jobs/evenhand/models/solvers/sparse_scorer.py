"""Scores for only some items of each user, which cost the same however wide the catalogue is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from evenhand.deferred import njit, np, sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged


class SparseScorer(ABC):
    """A scorer that has an opinion of few items, and lets `auto` read just those."""

    @abstractmethod
    def sparse_scores(self, users: Block) -> sparse.csr_array:
        """A new users × items matrix. A stored 0 is a score, and a missing cell is no opinion."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        opinions = self.sparse_scores(users)
        scores = np.full(opinions.shape, -np.inf, np.float32)
        scores[Ragged(opinions.indptr, opinions.indices).owners(), opinions.indices] = opinions.data
        return scores


def scores_at(scores: sparse.csr_array, items: Ragged) -> Array:
    """Each row's scores for its own `items`, with -inf for a missing cell."""
    return _look_up(scores.indptr, scores.indices, scores.data, scores.shape[1], *items)


@njit(cache=True, nogil=True)
def _look_up(
    offsets: Array, items: Array, scores: Array, width: int, wanted_offsets: Array, wanted: Array
) -> Array:
    found = np.full(len(wanted), -np.inf, scores.dtype)
    places = np.full(width, -1, np.int32)
    for user in range(len(offsets) - 1):
        # The places that earlier users left are all below this one.
        first = wanted_offsets[user]
        for place in range(first, wanted_offsets[user + 1]):
            places[wanted[place]] = place
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            own = places[np.uint32(items[at])]
            if own >= first:
                found[own] = scores[at]
    return found
