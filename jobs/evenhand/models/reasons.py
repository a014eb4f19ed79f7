"""Finds, for each candidate, the item of the user's history that adds most to the model's score.

A scorer that can do so has a method `explain`, and its model sets `gives_reasons`. Its scores are
sums with a term for each item of the history, so the reason is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from evenhand.deferred import njit, np, sparse
from evenhand.models.base import Scorer
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NO_REASON

# To put models on one scale, each one's scores are divided by the mean of this many of its best.
SCALE_TOP = 10


class Reasons(NamedTuple):
    """For each candidate: its reason, an item or `NO_REASON`, and the sum of all its terms."""

    because: Array
    scores: Array

    @staticmethod
    def none_for(items: Ragged) -> Reasons:
        return Reasons(np.full(len(items.values), NO_REASON, np.int32), np.zeros(len(items.values)))


@runtime_checkable
class Explainable(Protocol):
    """A scorer that gives reasons. Its method takes what the function `explain` does."""

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons: ...


def explain(scorer: Scorer, users: Block, items: Ragged, blocked: Array) -> Reasons:
    """Returns the reasons for the users' candidates. There is none where no term is above 0.

    Args:
        scorer: Any scorer. One without `explain` gives no reasons.
        users: The block that was scored.
        items: Each user's candidates.
        blocked: Marks the items that are never given as a reason. They still add to the scores.
    """
    if isinstance(scorer, Explainable):
        return scorer.explain(users, items, blocked)
    return Reasons.none_for(items)


def explain_by_strongest(
    parts: Sequence[tuple[float, Scorer]], users: Block, items: Ragged, blocked: Array
) -> Reasons:
    """Explains a model made of weighted parts, by the part that supports each candidate most.

    A part's support is its weight, times its score over the mean of its best scores for that user.
    """
    because, strongest = Reasons.none_for(items)
    for weight, part in parts:
        reasons = explain(part, users, items, blocked)
        best = -np.sort(-items.with_values(reasons.scores).padded(0), axis=1)[:, :SCALE_TOP]
        scale = np.maximum(best, 0).sum(axis=1)[items.owners()] / SCALE_TOP
        support = weight * reasons.scores / np.maximum(scale, 1e-30)
        wins = (support > strongest) & (reasons.because != NO_REASON)
        because[wins], strongest[wins] = reasons.because[wins], support[wins]
    return Reasons(because, strongest)


def explain_by_table(
    histories: sparse.csr_array, table: sparse.csr_array, items: Ragged, blocked: Array
) -> Reasons:
    """Explains scores that are the product of the users' histories and an items × items table."""
    reasons = Reasons.none_for(items)
    _add_terms(kernel_form(histories), kernel_form(table), items, blocked, reasons)
    return reasons


def kernel_form(matrix: sparse.csr_array) -> tuple[Ragged, Array]:
    """Returns each row's columns and their values, in fixed types, so a kernel compiles once."""
    columns = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))
    return columns, matrix.data.astype(np.float32, copy=False)


@njit(cache=True)
def _add_terms(
    histories: tuple[Ragged, Array],
    table: tuple[Ragged, Array],
    items: Ragged,
    blocked: Array,
    reasons: Reasons,
) -> None:
    ((starts, visited), weights), ((row_starts, targets), strengths) = histories, table
    largest, position_of = np.zeros(len(reasons.scores)), np.full(len(row_starts) - 1, -1)
    for user in range(len(starts) - 1):
        for at in range(items.offsets[user], items.offsets[user + 1]):
            position_of[items.values[at]] = at
        for visit in range(starts[user], starts[user + 1]):
            for entry in range(row_starts[visited[visit]], row_starts[visited[visit] + 1]):
                at, term = position_of[targets[entry]], weights[visit] * strengths[entry]
                # Earlier users' candidates have earlier positions.
                if at >= items.offsets[user]:
                    reasons.scores[at] += term
                    if term > largest[at] and not blocked[visited[visit]]:
                        largest[at], reasons.because[at] = term, visited[visit]
