"""Finds, for each candidate, the item of the user's history that adds most to the model's score.

The scores of these models are sums with a term for each item of the history, so this is exact. A
model made of others takes the reason of the part that backs the candidate most.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from evenhand.dataset.training import interaction_matrix
from evenhand.deferred import njit
from evenhand.models.als import AlsScorer
from evenhand.models.auto.scorer import AutoScorer
from evenhand.models.base import Scorer
from evenhand.models.ease import EaseScorer
from evenhand.models.hybrid import HybridScorer
from evenhand.models.item_knn import ItemKnnScorer
from evenhand.models.repeat import RepeatScorer
from evenhand.models.sequence import SequenceScorer
from evenhand.models.solvers.sparse_scorers import scores_at
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NO_REASON

# Those whose scorers `explain` knows, besides the ones that are made of other models.
EXPLAINED_MODELS = ("als", "ease", "sequence", "item_knn", "repeat")
# A part's score of a candidate is compared with the mean of this many of its best.
TOP = 10


class Reasons(NamedTuple):
    """For each candidate: its reason, an item or `NO_REASON`, and the sum of all its terms."""

    because: Array
    scores: Array


def explain(scorer: Scorer, users: Block, items: Ragged, blocked: Array) -> Reasons:
    """The reasons for each user's `items`. There are none where no term is above 0.

    An item that `blocked` marks adds to the scores, but is never given as a reason.
    """
    found = Reasons(np.full(len(items.values), NO_REASON, np.int32), np.zeros(len(items.values)))
    match scorer:
        case AutoScorer(source=str(alone)):
            return explain(scorer.generator.sources[alone], users, items, blocked)
        case AutoScorer():
            # A variant such as `ease/month` shares the table of its source.
            sources = [(1.0, x) for name, x in scorer.generator.sources.items() if "/" not in name]
            return _of_strongest(sources, users, items, blocked)
        case HybridScorer():
            return _of_strongest(scorer.members, users, items, blocked)
        case AlsScorer():
            _by_factors(scorer, users, items, blocked, found)
        case EaseScorer():
            places = np.full(scorer.items, -1, np.int32)
            places[scorer.head] = np.arange(len(scorer.head))
            histories = _parts(scorer.fading.weights(users, scorer.items))
            _by_dense_table(histories, places, scorer.weights, items, blocked, found)
        case SequenceScorer():
            histories = _parts(scorer.fading.weights(users, scorer.items))
            _by_sparse_table(histories, _parts(scorer.followers), items, blocked, found)
        case ItemKnnScorer():
            visits = interaction_matrix(users, scorer.input, scorer.neighbours.shape[0])
            _by_sparse_table(_parts(visits), _parts(scorer.neighbours), items, blocked, found)
        case RepeatScorer():
            scores = np.maximum(scores_at(scorer.sparse_scores(users), items), 0)
            return Reasons(np.where(scores > 0, items.values, NO_REASON), scores)
    return found


def _of_strongest(
    parts: Sequence[tuple[float, Scorer]], users: Block, items: Ragged, blocked: Array
) -> Reasons:
    """Each part backs a candidate by its weight, times its score over the mean of its best."""
    because, most = np.full(len(items.values), NO_REASON, np.int32), np.zeros(len(items.values))
    for weight, part in parts:
        own = explain(part, users, items, blocked)
        best = -np.sort(-items.with_values(own.scores).padded(0), axis=1)[:, :TOP]
        usual = np.maximum(best, 0).sum(axis=1)[items.owners()] / TOP
        backing = weight * own.scores / np.maximum(usual, 1e-30)
        wins = (backing > most) & (own.because != NO_REASON)
        because[wins], most[wins] = own.because[wins], backing[wins]
    return Reasons(because, most)


def _parts(matrix: sparse.csr_array) -> tuple[Ragged, Array]:
    """The columns of each row, and their values, in the same types whatever the model's are."""
    columns = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))
    return columns, matrix.data.astype(np.float32, copy=False)


def _by_factors(
    scorer: AlsScorer, users: Block, items: Ragged, blocked: Array, found: Reasons
) -> None:
    """Section 5 of Hu et al. (2008): item j adds c_j · y_iᵀ W y_j to the score of i."""
    factors, (histories, surplus) = scorer.item_factors, _parts(scorer.surplus(users))
    surpluses = histories.with_values(surplus)
    for user in np.flatnonzero((histories.lengths > 0) & (items.lengths > 0)).tolist():
        own, places = histories.row(user), slice(*items.offsets[user : user + 2])
        rows = factors[own]
        extra = rows * surpluses.row(user)[:, None]
        inverse = np.linalg.inv(scorer.shared_term + extra.T @ rows).astype(np.float32)
        terms = factors[items.row(user)] @ inverse @ (rows + extra).T
        found.scores[places] = terms.sum(axis=1)
        terms[:, blocked[own]] = 0
        found.because[places] = np.where(
            terms.max(axis=1) > 0, own[terms.argmax(axis=1)], NO_REASON
        )


@njit(cache=True)
def _by_dense_table(
    histories: tuple[Ragged, Array],
    places: Array,
    table: Array,
    items: Ragged,
    blocked: Array,
    found: Reasons,
) -> None:
    """Fills `found` from a dense table, in which `places` has each item's row and column, or -1."""
    ((starts, visited), weights), (because, scores) = histories, found
    largest = np.zeros(len(scores))
    for user in range(len(starts) - 1):
        for visit in range(starts[user], starts[user + 1]):
            row = places[visited[visit]]
            for at in range(items.offsets[user], items.offsets[user + 1] if row >= 0 else 0):
                column = places[items.values[at]]
                term = weights[visit] * table[row, column] if column >= 0 else 0
                scores[at] += term
                if term > largest[at] and not blocked[visited[visit]]:
                    largest[at], because[at] = term, visited[visit]


@njit(cache=True)
def _by_sparse_table(
    histories: tuple[Ragged, Array],
    table: tuple[Ragged, Array],
    items: Ragged,
    blocked: Array,
    found: Reasons,
) -> None:
    ((starts, visited), weights), ((rows, targets), strengths) = histories, table
    largest, place_of = np.zeros(len(found.scores)), np.full(len(rows) - 1, -1)
    for user in range(len(starts) - 1):
        for at in range(items.offsets[user], items.offsets[user + 1]):
            place_of[items.values[at]] = at
        for visit in range(starts[user], starts[user + 1]):
            for entry in range(rows[visited[visit]], rows[visited[visit] + 1]):
                at, term = place_of[targets[entry]], weights[visit] * strengths[entry]
                # Earlier users' candidates have earlier places.
                if at >= items.offsets[user]:
                    found.scores[at] += term
                    if term > largest[at] and not blocked[visited[visit]]:
                        largest[at], found.because[at] = term, visited[visit]
