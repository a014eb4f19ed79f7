"""Scores for only some items of each user, which cost the same however wide the catalogue is.

What the models share that multiply a faded history by a table of items × items.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse
from evenhand.models.base import Fitted, Model
from evenhand.models.solvers.recency import Fading, HalfLife, as_number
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


# The table is learnt inside one task, from about this many user-item pairs at most.
MAX_PAIRS = 20_000_000
GOLDEN_RATIO_BITS = 0x9E3779B1


@dataclass(frozen=True, kw_only=True)
class TableScorer(SparseScorer):
    """Scores users by the table's rows for the items of their histories."""

    items: int
    fading: Fading = field(default_factory=Fading)

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        return self.score_histories(self.fading.weights(users, self.items))

    @abstractmethod
    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array: ...


class TableModel(Model):
    """Learns a table once for all variants that differ only in how the history fades."""

    reads_times: ClassVar[bool] = True

    input: Literal["binary"] = "binary"
    half_life_items: HalfLife = "never"
    half_life_days: HalfLife = "never"

    @abstractmethod
    def learn(self, training: Training) -> TableScorer:
        """The table, in a scorer under which nothing fades."""

    def parts(self) -> list[Model]:
        unfaded = self._unfaded()
        return [self] if self == unfaded else [self, unfaded]

    def fit(self, training: Training) -> Fitted:
        fading = Fading(as_number(self.half_life_items), as_number(self.half_life_days))
        if fading == Fading():
            return Fitted(self.learn(training))
        scorer = training.fit(self._unfaded()).scorer
        assert isinstance(scorer, TableScorer)
        return Fitted(replace(scorer, fading=fading))

    def _unfaded(self) -> TableModel:
        return self.model_copy(update={"half_life_items": "never", "half_life_days": "never"})


def sampled(users: Block, pairs: int) -> Block:
    """A block's part of a sample, drawn by id, that holds about `MAX_PAIRS` of so many pairs."""
    # `auto` takes its examples from the users with the lowest keys, so the keys are stirred.
    lots = users["key"].astype(np.uint32) * np.uint32(GOLDEN_RATIO_BITS)
    return users.where(lots < 2**32 * MAX_PAIRS / max(pairs, 1))


def in_threads(kernel: Callable[[int, int], None], threads: int) -> None:
    """Calls `kernel(first, step)` on each thread, to fill every step-th row from the first on."""
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, range(threads), [threads] * threads))
