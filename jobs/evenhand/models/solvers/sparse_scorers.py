"""The base classes of models that score few items for each user, whatever the catalogue's size.

Among them, `ease`, `graph` and `sequence` multiply a history, weighted by recency, by a table of
items × items. The weights of event types count in the history, but not in the table.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal

from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse
from evenhand.models.base import Fitted, Model
from evenhand.models.reasons import Reasons, explain_by_table
from evenhand.models.solvers.recency import Fading, HalfLife, as_number
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# A table is learnt inside one task, from about this many user-item pairs at most.
MAX_PAIRS = 20_000_000
# The multiplier of Fibonacci hashing.
GOLDEN_RATIO_BITS = 0x9E3779B1


class SparseScorer(ABC):
    """A scorer that scores few items for each user, and lets `auto` read just those."""

    @abstractmethod
    def sparse_scores(self, users: Block) -> sparse.csr_array:
        """Returns a new users × items matrix. A stored 0 is a score, and a missing cell is none."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        stored = self.sparse_scores(users)
        scores = np.full(stored.shape, -np.inf, np.float32)
        scores[Ragged(stored.indptr, stored.indices).owners(), stored.indices] = stored.data
        return scores


@dataclass(frozen=True, kw_only=True)
class TableScorer(SparseScorer):
    """Scores users by the table's rows for the items of their histories."""

    item_count: int
    fading: Fading = field(default_factory=Fading)

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        return self.score_histories(self.fading.weights(users, self.item_count))

    @abstractmethod
    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        """Returns the product of these weighted histories and the table."""


@dataclass(frozen=True)
class SparseTableScorer(TableScorer):
    """The scorer of a table that keeps only each item's strongest neighbours."""

    # Row i holds what item i of a history adds to the score of each of its neighbours.
    table: sparse.csr_array

    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        return table_product(histories, self.table)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        histories = self.fading.weights(users, self.item_count)
        return explain_by_table(histories, self.table, items, blocked)


class TableModel(Model):
    """Learns a table once for all variants that differ only in how the history fades."""

    reads_times = True

    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    half_life_items: HalfLife = "never"
    """An item of the history counts half for every so many later items."""
    half_life_days: HalfLife = "never"
    """An item of the history counts half for every so many days before the user's latest event,
    and not at all after ten halvings. With `never`, its age does not matter."""

    @abstractmethod
    def learn(self, training: Training) -> TableScorer:
        """Learns the table, and returns it in a scorer under which nothing fades."""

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


def sample_users(users: Block, pairs: int) -> Block:
    """Returns a block's part of a sample by id, which holds about `MAX_PAIRS` of so many pairs."""
    # `auto` takes its examples from the users with the lowest keys, so the keys are hashed again.
    hashes = users["key"].astype(np.uint32) * np.uint32(GOLDEN_RATIO_BITS)
    return users.where(hashes < 2**32 * MAX_PAIRS / max(pairs, 1))


def in_threads(kernel: Callable[[int, int], None], threads: int) -> None:
    """Calls `kernel(first, step)` on each thread, to fill every step-th row from the first on."""
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, range(threads), [threads] * threads))


def table_product(histories: sparse.csr_array, table: sparse.csr_array) -> sparse.csr_array:
    """Returns the product of users × items and items × items."""
    parts = _multiply(
        *(histories.indptr, histories.indices, histories.data),
        *(table.indptr, table.indices, table.data),
    )
    return sparse.csr_array(parts, shape=histories.shape)


def sparse_table(targets: Array, weights: Array) -> sparse.csr_array:
    """Returns items × items, from each item's row of neighbours and their weights, if above 0."""
    is_kept = weights > 0
    kept = Ragged.from_padded(targets, is_kept)
    parts = weights[is_kept], kept.values, kept.offsets.astype(np.int32)
    return sparse.csr_array(parts, shape=(len(targets), len(targets)))


@njit(cache=True, nogil=True)
def _multiply(
    offsets: Array, origins: Array, amounts: Array, starts: Array, targets: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Multiplies sparse histories by the sparse table. SciPy would pass over them twice."""
    totals, ends = np.zeros(len(starts) - 1, np.float32), np.zeros(len(offsets), np.int32)
    is_reached, count = np.zeros(len(totals), np.bool_), np.uint64(0)
    capacity = min((starts[origins + 1] - starts[origins]).sum(), len(offsets) * len(totals))
    items, scores = np.empty(capacity + 1, np.int32), np.empty(capacity, np.float32)
    for user in range(len(offsets) - 1):
        for visit in range(offsets[user], offsets[user + 1]):
            origin, amount = origins[visit], amounts[visit]
            # Unsigned numbers spare each look-up the check for a negative index.
            for at in range(np.uint64(starts[origin]), np.uint64(starts[origin + 1])):
                items[count] = target = np.uint32(targets[at])
                count += np.uint64(not is_reached[target])
                is_reached[target] = True
                totals[target] += amount * weights[at]
        for at in range(np.uint64(ends[user]), count):
            target = np.uint32(items[at])
            scores[at], totals[target], is_reached[target] = totals[target], 0, False
        ends[user + 1] = count
    return scores[:count], items[:count], ends
