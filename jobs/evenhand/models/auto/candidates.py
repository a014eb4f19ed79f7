"""What one source thinks of the items that the rules allow a block's users.

Merges the sources' best items into one set of candidates for each user, and describes each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from evenhand.dataset.exclusions import Exclusions
from evenhand.dataset.training import goal_histories
from evenhand.deferred import njit
from evenhand.models.auto.features import (
    INTEREST_HALF_LIVES,
    Features,
    RepeatStats,
    repeat_features,
    user_features,
)
from evenhand.models.auto.model import INTEREST
from evenhand.models.base import Scorer
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.factorisation import FactorScorer
from evenhand.models.solvers.recency import Fading
from evenhand.models.solvers.sparse_scorers import SparseScorer, scores_at
from evenhand.models.topk import top_k, top_k_sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS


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


PER_SOURCE, CANDIDATES = 150, 200
# A source's item of rank r gets 1 / (RANK_OFFSET + r) votes: Cormack et al. (2009).
RANK_OFFSET = 20
# A user's scores are compared with the mean of this many of their best.
TOP = 10
VOTES = "agreement/votes"
RECENT = Fading(items=5)


@dataclass(frozen=True)
class CandidateSet:
    """The candidates of a block of users, in the order of their votes."""

    items: Ragged
    # Each is aligned with `items`.
    features: Features
    # Each source's own best items.
    best: dict[str, Ragged]
    # For each user, a size that no score of `als` exceeds.
    als_bounds: Array

    def matrix(self) -> Array:
        """A row for each feature, and a column for each candidate."""
        return np.array(list(self.features.values()), np.float32)


@dataclass(frozen=True)
class CandidateGenerator:
    """One fold's fitted sources, and what is known of its items."""

    # By name. Variants of one source are named `source/variant`, and share its votes.
    sources: Mapping[str, Scorer]
    items: Features
    # Those of `als`, at unit length.
    factors: Array
    now: int | None
    repeats: bool

    @property
    def als(self) -> FactorScorer:
        scorer = self.sources["als"]
        assert isinstance(scorer, FactorScorer)
        return scorer

    @property
    def is_narrow(self) -> bool:
        """Whether no source but `als` scores every item."""
        return not any(scores_every_item(x) for x in self.sources.values() if x is not self.als)

    @cached_property
    def _longest_item(self) -> Array:
        return np.asarray(np.linalg.norm(self.als.item_factors, axis=1).max())

    def __call__(self, users: Block, exclusions: Exclusions, by_als: Ragged) -> CandidateSet:
        """The users' candidates. `by_als` must begin with the `PER_SOURCE` best items of `als`."""
        tastes = self.als.user_factors(users)
        of_als = SourceScores(
            by_als.where(by_als.positions() < PER_SOURCE),
            partial(_products, tastes, self.als.item_factors),
        )
        opinions = {
            name: of_als
            if own is self.als
            else scores_of_source(own, users, exclusions, PER_SOURCE)
            for name, own in self.sources.items()
        }
        best = {name: own.best for name, own in opinions.items()}
        votes = _votes(best, (len(users), len(self.factors)))
        items = top_k_sparse(votes, CANDIDATES)
        features = {VOTES: scores_at(votes, items)}
        for name, own in opinions.items():
            raw, relative = _scaled(own, items)
            features |= {f"{name}/score": raw, f"{name}/relative": relative}
        bounds = np.linalg.norm(tastes, axis=1) * self._longest_item
        return CandidateSet(items, features | self._facts(users, items, features), best, bounds)

    def _facts(self, users: Block, items: Ragged, scored: Features) -> Features:
        habits, owners = RepeatStats.of(users), items.owners()
        now = None if self.now is None else self.now / DAY_MICROS
        facts = {name: values[items.values] for name, values in self.items.items()}
        facts |= {name: x[owners] for name, x in user_features(habits, self.items, now).items()}
        facts["user/more_popular"] = np.log(facts["item/popularity"]) - facts["user/taste"]
        facts["als/like_recent"] = self._likeness(RECENT.weights(users, len(self.factors)), items)
        goal_habits = habits
        if "goals" in users:
            goal_habits = RepeatStats.of(goal_histories(users))
            facts |= repeat_features(habits, items, now, INTEREST, INTEREST_HALF_LIVES)
            goal_shares = goal_habits.history.lengths / np.maximum(habits.history.lengths, 1)
            facts["user/conversion"] = goal_shares[owners]
        if self.repeats:
            facts |= repeat_features(goal_habits, items, now)
        if now is not None:
            facts["item/known_before_last_visit"] = facts["item/age"] - facts["user/idle"]
            # Trees can only approximate a product.
            lift = np.sqrt(facts["trending/7_days_over_all_time"])
            for name in ("als", "ease"):
                facts[f"{name}/times_trend"] = scored[f"{name}/relative"] * lift
        return facts

    def _likeness(self, histories: sparse.csr_array, items: Ragged) -> Array:
        """The cosine of each candidate's factors and the sum of those of its user's history."""
        return _products(unit_rows(histories @ self.factors), self.factors, items)


def group_of(name: str) -> str:
    """The source or the kind of fact that a variant or a feature belongs to."""
    return name.partition("/")[0]


def is_support(feature: str) -> bool:
    """Whether it says how much a source likes a candidate, so that more must never hurt."""
    return feature.endswith(("/votes", "/score", "/relative", "/times_trend", "/like_recent"))


def unit_rows(table: Array) -> Array:
    return np.asarray(table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12))


def mean_of_top(scores: Ragged) -> Array:
    """The mean of the first `TOP` of each row, or 0 for an empty one."""
    return np.asarray(scores.padded(0, TOP).sum(axis=1) / np.clip(scores.lengths, 1, TOP))


def _votes(best: Mapping[str, Ragged], shape: tuple[int, int]) -> sparse.csr_array:
    votes = sparse.csr_array(shape, dtype=np.float32)
    variants = Counter(map(group_of, best))
    for name, items in best.items():
        own = 1 / (variants[group_of(name)] * (RANK_OFFSET + 1 + items.positions()))
        parts = own.astype(np.float32), items.values, items.offsets.astype(np.int32)
        votes += sparse.csr_array(parts, shape)
    return votes


@njit(cache=True, nogil=True, fastmath=True)
def _products(users: Array, factors: Array, items: Ragged) -> Array:
    """The product of each user's factors and those of each of their `items`."""
    products = np.empty(len(items.values), np.float32)
    for user, own in enumerate(users):
        for at in range(items.offsets[user], items.offsets[user + 1]):
            other, total = factors[items.values[at]], np.float32(0)
            for d in range(len(own)):
                total += own[d] * other[d]
            products[at] = total
    return products


def _scaled(opinions: SourceScores, items: Ragged) -> tuple[Array, Array]:
    """One source's scores of the candidates: as they are, and over the mean of its user's top.

    No opinion counts as 0. Where even some of a user's best are negative, as a model of distances
    would have them, the second kind counts from the lowest of those.
    """
    tops = opinions.best.with_values(opinions.of(opinions.best).astype(float))
    floor = tops.padded(0, PER_SOURCE).min(axis=1, initial=0)
    owners = items.owners()
    raw = opinions.of(items).astype(float)
    raw = np.where(raw > -np.inf, raw, floor[owners])
    return raw, (raw - floor[owners]) / np.maximum(mean_of_top(tops) - floor, 1e-30)[owners]
