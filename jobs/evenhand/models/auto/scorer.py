"""Scores users on the executors: the sources propose, and one method orders them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import expit

from evenhand.dataset.exclusions import Exclusions
from evenhand.models.auto.candidates import (
    CANDIDATES,
    PER_SOURCE,
    VOTES,
    CandidateGenerator,
    CandidateSet,
    mean_of_top,
)
from evenhand.models.auto.forest import Forest
from evenhand.models.search import (
    Search,
    SearchRequest,
    ShortlistSearch,
    TopItems,
    search_for,
    users_per_slice,
)
from evenhand.models.solvers.sparse_scorers import scores_at
from evenhand.models.topk import cut_with_reserves, top_k, top_k_sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# What the votes add where one source decides. They order what it has no opinion of.
TIE_BREAK = 1e-6
SLICE_USERS, SLICE_SCORES = 500, 8_000_000


@dataclass(frozen=True)
class AutoScorer:
    """Items that are not candidates follow all that are, in the order of `als`.

    FA*IR's reserves and a `depth` beyond the candidates are drawn from those.
    """

    generator: CandidateGenerator
    # The ranker's, or the name of a source that decides alone. With neither, the votes decide.
    forest: Forest | None = None
    source: str | None = None

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.generator.als.score(users, exclude)
        exclude(scores)
        own, scale, middle = self._judge(
            users, Exclusions.from_scores(scores), top_k(scores, PER_SOURCE)
        )
        scores = scores * scale[:, None] + middle[:, None]
        scores[Ragged(own.indptr, own.indices).owners(), own.indices] = own.data
        return scores

    def search(self, request: SearchRequest) -> Search | None:
        groups_overlap = (request.groups.sum(axis=0) > 1).any()
        return None if groups_overlap else AutoSearch(self, request)

    def ranked(
        self, users: Block, exclusions: Exclusions, by_als: Ragged, als_scores: Array
    ) -> tuple[Ragged, Array]:
        """The candidates and the other items `by_als`, best first, and their scores.

        `by_als` must begin with the `PER_SOURCE` best. No users × items matrix is needed.
        """
        own, scale, middle = self._judge(users, exclusions, by_als)
        first = top_k_sparse(own, CANDIDATES)
        owners, is_other = by_als.owners(), scores_at(own, by_als) == -np.inf
        below = by_als.with_values(als_scores * scale[owners] + middle[owners])
        scores = first.with_values(scores_at(own, first)).joined(below.where(is_other))
        return first.joined(by_als.where(is_other)), scores.values

    def _judge(
        self, users: Block, exclusions: Exclusions, by_als: Ragged
    ) -> tuple[sparse.csr_array, Array, Array]:
        """The candidates' scores, and for each user a factor and a term for those of `als`.

        These squeeze them between 0 and half the lowest candidate's.
        """
        found = self.generator(users.without_truth(), exclusions, by_als)
        own = found.items.with_values(self._of_candidates(found).astype(np.float32))
        lowest = own.padded(np.inf).min(axis=1, initial=1)
        parts = own.values, found.items.values, own.offsets.astype(np.int32)
        scores = sparse.csr_array(parts, (len(users), len(self.generator.factors)))
        return scores, 0.2 * lowest / np.maximum(found.als_bounds, 1e-15), 0.3 * lowest

    def _of_candidates(self, found: CandidateSet) -> Array:
        if self.source:
            own = np.maximum(found.features[f"{self.source}/relative"], 0)
            return own + TIE_BREAK * found.features[VOTES]
        if self.forest is None:
            return found.features[VOTES]
        return tempered(found.items.with_values(expit(self.forest.score(found.matrix()))))


class AutoSearch:
    def __init__(self, scorer: AutoScorer, request: SearchRequest) -> None:
        self._scorer, self._request = scorer, request
        deep = replace(request, depth=max(request.depth, PER_SOURCE))
        self._als_search, item_count = search_for(scorer.generator.als, deep), len(request.allowed)
        if not scorer.generator.is_narrow:
            self.slice_users = users_per_slice(item_count)
        elif isinstance(self._als_search, ShortlistSearch):
            self.slice_users = SLICE_USERS
        else:
            self.slice_users = min(SLICE_USERS, users_per_slice(item_count, SLICE_SCORES))

    def top_items(self, users: Block, exclusions: Exclusions) -> TopItems:
        request, by_als = self._request, self._als_search.top_items(users, exclusions)
        items, scores = self._scorer.ranked(users, exclusions, by_als.items, by_als.scores)
        kept = cut_with_reserves(items, request.depth, request.groups, request.per_group)
        return TopItems(items.where(kept), scores[kept], np.minimum(items.lengths, request.depth))


def tempered(chances: Ragged) -> Array:
    """Each user's chances, over the square root of the mean of their best.

    Exposure prices are the same for everyone. On bare chances, they would take the whole list of a
    user whose chances are all small, and leave alone that of a regular.
    """
    rows = np.sort(chances.padded(-1), axis=1)[:, ::-1]
    best_first = Ragged.from_padded(rows, rows >= 0)
    return np.asarray(chances.values / np.sqrt(mean_of_top(best_first))[chances.owners()])
