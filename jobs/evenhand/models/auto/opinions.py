"""What one source thinks of the items that the rules allow a block's users."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from evenhand.dataset.exclusions import Exclusions
from evenhand.models.base import Scorer
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.sparse_scorer import SparseScorer, scores_at
from evenhand.models.solvers.topk import top_k, top_k_sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged


class SourceScores(NamedTuple):
    # Each user's best items, best first.
    best: Ragged
    # Gives the scores of some allowed items of each user, with -inf for no opinion.
    of: Callable[[Ragged], Array]


def scores_of_source(source: Scorer, users: Block, exclusions: Exclusions, k: int) -> SourceScores:
    """A source's opinions and k best items. Users without a history are left to the fallback."""
    is_known = users.ragged("history").lengths > 0
    if isinstance(source, SparseScorer):
        stored = source.sparse_scores(users)
        exclusions.apply_to_sparse(stored)
        return SourceScores(top_k_sparse(stored, k), partial(scores_at, stored))
    if isinstance(source, PopularScorer):
        best, shares = exclusions.first_allowed(source.ranking, k), source.shares
        return SourceScores(best.where(is_known[best.owners()]), lambda items: shares[items.values])
    scores = source.score(users, exclusions.apply)
    exclusions.apply(scores)
    scores[~is_known] = -np.inf
    return SourceScores(top_k(scores, k), lambda items: scores[items.owners(), items.values])


def scores_every_item(source: Scorer) -> bool:
    """Whether `scores_of_source` needs a users × items matrix for it."""
    return not isinstance(source, SparseScorer | PopularScorer)
