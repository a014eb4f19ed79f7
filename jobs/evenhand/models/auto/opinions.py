"""What one source thinks of the items that the rules allow a block's users."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from evenhand.deferred import njit
from evenhand.models.base import Scorer
from evenhand.models.solvers.sparse_scorer import SparseScorer, scores_at
from evenhand.models.solvers.topk import top_k, top_k_sparse
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block

# This source scores every item, so its -inf marks just what the rules forbid.
COMPLETE = "als"


@dataclass(frozen=True)
class DenseOpinions:
    """Users × items, with -inf for no opinion."""

    scores: Array

    def best(self, k: int) -> Ragged:
        return top_k(self.scores, k)

    def of(self, items: Ragged) -> Array:
        return self.scores[items.owners(), items.values]


@dataclass(frozen=True)
class SparseOpinions:
    """The same, where a missing cell is no opinion either."""

    scores: sparse.csr_array

    def best(self, k: int) -> Ragged:
        return top_k_sparse(self.scores, k)

    def of(self, items: Ragged) -> Array:
        return scores_at(self.scores, items)


Opinions = DenseOpinions | SparseOpinions


def opinions_of(
    sources: Mapping[str, Scorer], users: Block, exclude: Callable[[Array], None]
) -> tuple[dict[str, Opinions], Array]:
    """Each source's opinions within the rules, and the users × items scores of `COMPLETE`."""
    # Users without a history are the fallback's, as a visitor is.
    is_cold = users.ragged("history").lengths == 0

    def dense(source: Scorer) -> Array:
        scores = source.score(users, exclude)
        exclude(scores)
        scores[is_cold] = -np.inf
        return scores

    complete = dense(sources[COMPLETE])

    def of(name: str, source: Scorer) -> Opinions:
        if not isinstance(source, SparseScorer):
            return DenseOpinions(complete if name == COMPLETE else dense(source))
        scores = source.opinions(users)
        _forbid(scores.indptr, scores.indices, scores.data, complete)
        return SparseOpinions(scores)

    return {name: of(name, source) for name, source in sources.items()}, complete


@njit(cache=True, nogil=True)
def _forbid(offsets: Array, items: Array, scores: Array, complete: Array) -> None:
    for user, row in enumerate(complete):
        # Unsigned numbers spare each look-up the check for a negative index.
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            if row[np.uint32(items[at])] == -np.inf:
                scores[at] = -np.inf
