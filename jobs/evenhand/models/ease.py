"""EASE (Steck, 2019): a ridge regression of each item on all the others, in closed form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field

from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import linalg, njit, np, sparse, threadpoolctl
from evenhand.models.solvers.recency import HalfLife
from evenhand.models.solvers.sparse_scorers import TableModel, TableScorer, in_threads, sampled
from evenhand.spark.blocks import Block, Columns, in_one_task, map_blocks
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import single_task_threads

# Time grows with the cube of the items, and the weights of this many take 576 MB.
MAX_ITEMS = 12_000
# Up to this condition number, 32-bit floats invert the matrix well enough, in half the time.
WELL_CONDITIONED = 1e4


class Ease(TableModel):
    explanation = "Offers the items that most often go with those in the user's history."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["ease"] = "ease"
    l2: float = Field(300, ge=0.01)
    items: int = Field(4_000, ge=2, le=MAX_ITEMS)
    half_life_items: HalfLife = 10.0

    def learn(self, training: Training) -> EaseScorer:
        pop = training.catalogue.pop
        head = np.sort(np.argsort(-pop, kind="stable")[: min(self.items, np.count_nonzero(pop))])
        places = np.full(len(pop), -1, np.int32)
        places[head] = np.arange(len(head))
        threads = single_task_threads(training.histories.sparkSession)

        pairs = int(pop[head].sum())

        def within_head(block: Block) -> Columns:
            users = sampled(block, pairs)
            history = users.ragged("history")
            renumbered = history.with_values(places[history.values])
            return {"user": users["user"], "history": renumbered.where(renumbered.values >= 0)}

        users = select_columns(training.histories, "user", "key", "history")
        weights = in_one_task(
            map_blocks(users, within_head, "user int, history array<int>"),
            lambda block: solve(interaction_matrix(block, "binary", len(head)), self.l2, threads),
        )
        return EaseScorer(head, weights, items=len(pop))


@dataclass(frozen=True)
class EaseScorer(TableScorer):
    # The items that the model knows, ascending, and the weight of each in each one's regression.
    head: Array
    weights: Array

    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        own = histories[:, self.head]
        scores = _weighted_sums(own.indptr, own.indices, own.data, self.weights)
        # Where all are 0, nothing in the history has anything to say of any item.
        has_opinions = scores.any(axis=1)
        offsets = np.cumsum(np.append(0, has_opinions), dtype=np.int32) * np.int32(len(self.head))
        items = np.tile(self.head.astype(np.int32), has_opinions.sum())
        parts = (scores if has_opinions.all() else scores[has_opinions]).ravel(), items, offsets
        return sparse.csr_array(parts, shape=histories.shape)


def solve(visited: sparse.csr_array, l2: float, threads: int = 1) -> Array:
    """The B with a zero diagonal that minimises ‖X − XB‖² + l2·‖B‖²: Eq. 8 of the paper."""
    by_item = visited.T.tocsr()
    shared = np.zeros((visited.shape[1],) * 2, np.int32)
    sides = visited.indptr, visited.indices, by_item.indptr, by_item.indices
    in_threads(partial(_count_shared_users, *sides, shared), threads)
    # No eigenvalue is above the largest sum of a row.
    largest = (shared.sum(axis=0) + shared.sum(axis=1)).max()
    gram: Array = shared.astype(np.float32 if largest < WELL_CONDITIONED * l2 else np.float64)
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


@njit(cache=True, nogil=True)
def _weighted_sums(offsets: Array, rows: Array, amounts: Array, weights: Array) -> Array:
    """A sparse matrix times the weights, four rows at a time, which is twice as fast as SciPy."""
    sums = np.zeros((len(offsets) - 1, weights.shape[1]), np.float32)
    for user, own in enumerate(sums):
        at, stop = offsets[user], offsets[user + 1]
        while at + 4 <= stop:
            a, b = weights[rows[at]], weights[rows[at + 1]]
            c, d = weights[rows[at + 2]], weights[rows[at + 3]]
            p, q, r, s = amounts[at], amounts[at + 1], amounts[at + 2], amounts[at + 3]
            for column in range(len(own)):
                own[column] += p * a[column] + q * b[column] + r * c[column] + s * d[column]
            at += 4
        for rest in range(at, stop):
            a, p = weights[rows[rest]], amounts[rest]
            for column in range(len(own)):
                own[column] += p * a[column]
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
