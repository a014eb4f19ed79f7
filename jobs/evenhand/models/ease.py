"""EASE (Steck, 2019): a ridge regression of each item on all the others, in closed form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field

from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import linalg, njit, np, sparse, threadpoolctl
from evenhand.models.reasons import Reasons, kernel_form
from evenhand.models.solvers.recency import HalfLife
from evenhand.models.solvers.sparse_scorers import TableModel, TableScorer, in_threads, sample_users
from evenhand.spark.blocks import Block, Columns, in_one_task, map_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import single_task_threads

# Time grows with the cube of the items, and the weights of this many take 576 MB.
MAX_ITEMS = 12_000
# Up to this condition number, 32-bit floats invert the matrix well enough, in half the time.
MAX_FLOAT32_CONDITION = 1e4


class Ease(TableModel):
    """EASE (Steck, 2019): a ridge regression of each item on all the others, in closed form.

    A user's scores are their history, weighted by recency, times the table of regression weights.
    The table is learnt in one task, from a sample of users if there are over 20 million user-item
    pairs.
    """

    explanation = "Offers the items that most often go with those in the user's history."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["ease"] = "ease"
    l2: float = Field(300, ge=0.01)
    """The penalty on the regression weights."""
    items: int = Field(4_000, ge=2, le=MAX_ITEMS)
    """How many of the most popular items it knows. It never offers the others, so on a wide
    catalogue it needs a partner in a `hybrid` to reach the long tail. Training time grows with
    the cube of this."""
    half_life_items: HalfLife = 10.0
    """An item of the history counts half for every so many later items, and not at all after ten
    halvings. With `never`, its place does not matter."""

    def learn(self, training: Training) -> EaseScorer:
        pop = training.catalogue.pop
        head = np.sort(np.argsort(-pop, kind="stable")[: min(self.items, np.count_nonzero(pop))])
        positions = _positions_in(head, len(pop))
        threads = single_task_threads(training.histories.sparkSession)
        pairs = int(pop[head].sum())

        def keep_head(block: Block) -> Columns:
            users = sample_users(block, pairs)
            history = users.ragged("history")
            renumbered = history.with_values(positions[history.values])
            return {"user": users["user"], "history": renumbered.where(renumbered.values >= 0)}

        users = select_keeping_fusion(training.histories, "user", "key", "history")
        weights = in_one_task(
            map_blocks(users, keep_head, "user int, history array<int>"),
            lambda block: solve(interaction_matrix(block, "binary", len(head)), self.l2, threads),
        )
        return EaseScorer(head, weights, item_count=len(pop))


@dataclass(frozen=True)
class EaseScorer(TableScorer):
    # The items that the model knows, ascending, and the weight of each in each one's regression.
    head: Array
    weights: Array

    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        in_head = histories[:, self.head]
        scores = _weighted_sums(in_head.indptr, in_head.indices, in_head.data, self.weights)
        # Where all are 0, the history has no item that the model knows, and the user gets none.
        has_scores = scores.any(axis=1)
        offsets = np.cumsum(np.append(0, has_scores), dtype=np.int32) * np.int32(len(self.head))
        items = np.tile(self.head.astype(np.int32), has_scores.sum())
        parts = (scores if has_scores.all() else scores[has_scores]).ravel(), items, offsets
        return sparse.csr_array(parts, shape=histories.shape)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        histories = kernel_form(self.fading.weights(users, self.item_count))
        positions, reasons = _positions_in(self.head, self.item_count), Reasons.none_for(items)
        _add_terms(histories, positions, self.weights, items, blocked, reasons)
        return reasons


def solve(visited: sparse.csr_array, l2: float, threads: int = 1) -> Array:
    """Returns the B with a zero diagonal that minimises ‖X − XB‖² + l2·‖B‖² (Eq. 8)."""
    by_item = visited.T.tocsr()
    shared = np.zeros((visited.shape[1],) * 2, np.int32)
    sides = visited.indptr, visited.indices, by_item.indptr, by_item.indices
    in_threads(partial(_count_shared_users, *sides, shared), threads)
    # No eigenvalue is above the largest sum of a row.
    largest = (shared.sum(axis=0) + shared.sum(axis=1)).max()
    gram: Array = shared.astype(np.float32 if largest < MAX_FLOAT32_CONDITION * l2 else np.float64)
    del shared
    gram[np.diag_indices_from(gram)] += l2
    factorise, invert = linalg.get_lapack_funcs(("potrf", "potri"), [gram])
    with threadpoolctl.threadpool_limits(threads):
        # Both work in place on one triangle, which in LAPACK's layout is the upper one.
        factor, _ = factorise(gram.T, overwrite_a=True)
        triangle, _ = invert(factor, overwrite_c=True)
    weights = np.add(triangle, triangle.T, dtype=np.float32, order="C")
    weights /= -triangle.diagonal()
    np.fill_diagonal(weights, 0)
    return weights


def _positions_in(head: Array, item_count: int) -> Array:
    """Returns, by item number, the item's row and column in the table, or -1."""
    positions = np.full(item_count, -1, np.int32)
    positions[head] = np.arange(len(head))
    return positions


@njit(cache=True, nogil=True)
def _weighted_sums(offsets: Array, rows: Array, amounts: Array, weights: Array) -> Array:
    """Multiplies a sparse matrix by the weights, four rows at a time: twice as fast as SciPy."""
    sums = np.zeros((len(offsets) - 1, weights.shape[1]), np.float32)
    for user, row_sums in enumerate(sums):
        at, stop = offsets[user], offsets[user + 1]
        while at + 4 <= stop:
            a, b = weights[rows[at]], weights[rows[at + 1]]
            c, d = weights[rows[at + 2]], weights[rows[at + 3]]
            p, q, r, s = amounts[at], amounts[at + 1], amounts[at + 2], amounts[at + 3]
            for column in range(len(row_sums)):
                row_sums[column] += p * a[column] + q * b[column] + r * c[column] + s * d[column]
            at += 4
        for rest in range(at, stop):
            a, p = weights[rows[rest]], amounts[rest]
            for column in range(len(row_sums)):
                row_sums[column] += p * a[column]
    return sums


@njit(cache=True, nogil=True)
def _count_shared_users(
    user_starts: Array,
    items: Array,
    item_starts: Array,
    users: Array,
    shared: Array,
    first: int,
    step: int,
) -> None:
    """Fills rows of the lower triangle of XᵀX. Each user's items must be ascending."""
    for item in range(first, len(shared), step):
        row = shared[item]
        for user in users[item_starts[item] : item_starts[item + 1]]:
            # Unsigned numbers spare each look-up the check for a negative index.
            for at in range(np.uint64(user_starts[user]), np.uint64(user_starts[user + 1])):
                if items[at] > item:
                    break
                row[np.uint32(items[at])] += 1


@njit(cache=True)
def _add_terms(
    histories: tuple[Ragged, Array],
    positions: Array,
    table: Array,
    items: Ragged,
    blocked: Array,
    reasons: Reasons,
) -> None:
    """Fills `reasons` with each candidate's score, and the item behind its largest term."""
    ((starts, visited), weights), (because, scores) = histories, reasons
    largest = np.zeros(len(scores))
    for user in range(len(starts) - 1):
        for visit in range(starts[user], starts[user + 1]):
            row = positions[visited[visit]]
            for at in range(items.offsets[user], items.offsets[user + 1] if row >= 0 else 0):
                column = positions[items.values[at]]
                term = weights[visit] * table[row, column] if column >= 0 else 0
                scores[at] += term
                if term > largest[at] and not blocked[visited[visit]]:
                    largest[at], because[at] = term, visited[visit]
