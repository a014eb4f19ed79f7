"""Merges the models' best items into one set of candidates for each user, with their features.

Each model votes for its best 150 allowed items by reciprocal rank fusion (Cormack et al., 2009),
and the 200 items with the most votes are the candidates.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from evenhand.dataset.training import Exclusions, goal_histories
from evenhand.deferred import njit, np, sparse
from evenhand.models.auto.features import (
    INTEREST_HALF_LIVES,
    PRICE,
    TOP,
    Features,
    RepeatStats,
    mean_of_best,
    repeat_features,
    type_features,
    user_features,
)
from evenhand.models.base import Scorer
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.factorisation import FactorScorer
from evenhand.models.solvers.recency import Fading
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.models.topk import scores_at, top_k, top_k_sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

PER_MODEL, CANDIDATES = 150, 200
# A model's item of rank r gets 1 / (RANK_OFFSET + r) votes.
RANK_OFFSET = 20
# In a log with interests, the model that offers what the user has recently looked at.
INTEREST = "interest"
# The model that offers everyone what is trending.
TRENDING = "trending"
# Where users have attributes, the model that offers what is trending among those like them.
PEERS = "peers"
# The ranker also reads these models' own scores, which say how sure they are of a user's best.
WITH_RAW_SCORES = ("graph", "sequence", "sequence/last")
# Weighs the history for the feature `als/like_recent`.
RECENT = Fading(items=5)


@dataclass(frozen=True)
class CandidateSet:
    """The candidates of a block of users, in the order of their votes."""

    items: Ragged
    # These four are aligned with `items.values`.
    votes: Array
    # By model, its scores, with -inf where it has none.
    scores: Features
    # By model, its scores as multiples of the mean of the user's best.
    relative_scores: Features
    # What the ranker reads.
    features: Features
    # Each model's own best items.
    best_by_model: dict[str, Ragged]
    # For each user, a magnitude that no score of `als` exceeds.
    als_bounds: Array

    def matrix(self, names: Sequence[str]) -> Array:
        """Returns a row for each of these features, and a column for each candidate.

        A ranker may have learnt from a column that this fold passes over. Its features are 0.
        """
        missing = np.zeros(len(self.votes))
        return np.array([self.features.get(name, missing) for name in names], np.float32)


@dataclass(frozen=True)
class CandidateGenerator:
    """One fold's fitted models and item features. Call it to get a block's candidates."""

    # By name. Variants of one model are named `model/variant`, and share its votes.
    scorers: Mapping[str, Scorer]
    item_features: Features
    # The item factors of `als`, at unit length.
    unit_factors: Array
    now: int | None
    repeats: bool
    # What `features.common_types` returns.
    event_types: Mapping[str, int] = field(default_factory=dict)
    # Each gives some features of a block of users' candidates.
    further_features: Sequence[Callable[[Block, Ragged], Features]] = ()

    @property
    def als(self) -> FactorScorer:
        scorer = self.scorers["als"]
        assert isinstance(scorer, FactorScorer)
        return scorer

    @property
    def has_dense_scorers(self) -> bool:
        """Whether `scores_of_model` needs a users × items matrix for any model besides `als`."""
        others = (scorer for scorer in self.scorers.values() if scorer is not self.als)
        return not all(isinstance(scorer, SparseScorer | PopularScorer) for scorer in others)

    @cached_property
    def _largest_item_norm(self) -> Array:
        return np.asarray(np.linalg.norm(self.als.item_factors, axis=1).max())

    def __call__(self, users: Block, exclusions: Exclusions, als_best: Ragged) -> CandidateSet:
        """Returns the users' candidates. `als_best` must begin with the best items of `als`."""
        user_factors = self.als.user_factors(users)
        als_scores = ModelScores(
            als_best.where(als_best.positions() < PER_MODEL),
            partial(_dot_products, user_factors, self.als.item_factors),
        )
        by_model = {
            name: als_scores if scorer is self.als else scores_of_model(scorer, users, exclusions)
            for name, scorer in self.scorers.items()
        }
        best = {name: scores.best for name, scores in by_model.items()}
        votes = _votes(best, (len(users), len(self.unit_factors)))
        items = top_k_sparse(votes, CANDIDATES)
        raw, relative = {}, {}
        for name, scores in by_model.items():
            raw[name], relative[name] = _raw_and_relative_scores(scores, items)
        # The ranker reads neither the votes nor what is trending, since those jump from night to
        # night. The items' own features have steadier trends.
        steady = [name for name in relative if name not in (TRENDING, PEERS)]
        features = {f"{name}/relative": relative[name] for name in steady}
        features |= {
            f"{name}/score": np.maximum(raw[name], 0) for name in raw if name in WITH_RAW_SCORES
        }
        features |= self._features(users, items, relative)
        als_bounds = np.linalg.norm(user_factors, axis=1) * self._largest_item_norm
        return CandidateSet(
            items, scores_at(votes, items), raw, relative, features, best, als_bounds
        )

    def _features(self, users: Block, items: Ragged, relative: Features) -> Features:
        """Returns the features of each candidate's item, its user, and the two together."""
        stats, owners = RepeatStats.of(users), items.owners()
        now = None if self.now is None else self.now / DAY_MICROS
        features = {name: values[items.values] for name, values in self.item_features.items()}
        by_user = user_features(stats, self.item_features, now)
        features |= {name: values[owners] for name, values in by_user.items()}
        features["user/more_popular"] = np.log(features["item/popularity"]) - features["user/taste"]
        recent = RECENT.weights(users, len(self.unit_factors)) @ self.unit_factors
        features["als/like_recent"] = _dot_products(unit_rows(recent), self.unit_factors, items)
        if f"{PRICE}/log" in features:
            gap = features[f"{PRICE}/log"] - features[f"{PRICE}/of_history"]
            features[f"{PRICE}/gap"] = np.abs(gap)
        for function in self.further_features:
            features |= function(users, items)
        if self.event_types:
            types = users.ragged("visit_types").values
            features |= type_features(stats, types, self.event_types, items, now)
        goal_stats = stats
        if "goals" in users:
            goal_stats = RepeatStats.of(goal_histories(users))
            features |= repeat_features(stats, items, now, INTEREST, INTEREST_HALF_LIVES)
            goal_shares = goal_stats.history.lengths / np.maximum(stats.history.lengths, 1)
            features["user/conversion"] = goal_shares[owners]
        if self.repeats:
            features |= repeat_features(goal_stats, items, now)
        if now is not None:
            features["item/known_before_last_visit"] = features["item/age"] - features["user/idle"]
            # A small network can only approximate a product, so it is given it.
            lift = np.sqrt(features["trending/short_over_all_time"])
            for name in ("als", "ease"):
                features[f"{name}/times_trend"] = relative[name] * lift
        return features


class ModelScores(NamedTuple):
    """One model's scores for a block of users."""

    # Each user's best allowed items, best first.
    best: Ragged
    # Returns the scores of some allowed items of each user, with -inf where there is none.
    at: Callable[[Ragged], Array]


def scores_of_model(
    scorer: Scorer, users: Block, exclusions: Exclusions, k: int = PER_MODEL
) -> ModelScores:
    """Returns a model's scores and k best items. Without a history, only `peers` has any."""
    has_history = users.ragged("history").lengths > 0
    if isinstance(scorer, SparseScorer):
        stored = scorer.sparse_scores(users)
        exclusions.apply_to_sparse(stored)
        return ModelScores(top_k_sparse(stored, k), partial(scores_at, stored))
    if isinstance(scorer, PopularScorer):
        best, shares = exclusions.first_allowed(scorer.ranking, k), scorer.shares
        best = best.where(has_history[best.owners()])
        return ModelScores(best, lambda items: shares[items.values])
    scores = scorer.score(users, exclusions.apply)
    exclusions.apply(scores)
    scores[~has_history] = -np.inf
    return ModelScores(top_k(scores, k), lambda items: scores[items.owners(), items.values])


def group_of(name: str) -> str:
    """Returns the model that a variant belongs to, or the group that a feature belongs to."""
    return name.partition("/")[0]


def unit_rows(table: Array) -> Array:
    return np.asarray(table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12))


def _votes(best: Mapping[str, Ragged], shape: tuple[int, int]) -> sparse.csr_array:
    total = sparse.csr_array(shape, dtype=np.float32)
    variants = Counter(map(group_of, best))
    for name, items in best.items():
        votes = 1 / (variants[group_of(name)] * (RANK_OFFSET + 1 + items.positions()))
        parts = votes.astype(np.float32), items.values, items.offsets.astype(np.int32)
        total += sparse.csr_array(parts, shape)
    return total


def _raw_and_relative_scores(scores: ModelScores, items: Ragged) -> tuple[Array, Array]:
    """Returns a model's scores of the candidates, and those over the mean of the user's `TOP` best.

    A missing score counts as 0. Where even some of a user's best are negative, as a model of
    distances would have them, the lowest of those takes the place of 0.
    """
    # A look-up passes over all of a user's scores, so one serves both sets of items.
    both = items.joined(scores.best)
    found, is_candidate = scores.at(both), both.positions() < items.lengths[both.owners()]
    raw, top = found[is_candidate], scores.best.with_values(found[~is_candidate].astype(float))
    floor = top.padded(0, PER_MODEL).min(axis=1, initial=0)
    owners = items.owners()
    known = np.where(raw > -np.inf, raw, floor[owners])
    relative = (known - floor[owners]) / np.maximum(
        mean_of_best(top.with_values(top.values - floor[top.owners()])), 1e-30
    )[owners]
    # Ties among a user's best, or a custom model's extreme scores, could otherwise overflow.
    return raw, np.asarray(np.nan_to_num(relative).clip(-TOP, TOP))


@njit(cache=True, nogil=True, fastmath=True)
def _dot_products(user_factors: Array, item_factors: Array, items: Ragged) -> Array:
    """Returns the product of each user's factors and those of each of their `items`."""
    products = np.empty(len(items.values), np.float32)
    for user, of_user in enumerate(user_factors):
        for at in range(items.offsets[user], items.offsets[user + 1]):
            of_item, total = item_factors[items.values[at]], np.float32(0)
            for d in range(len(of_user)):
                total += of_user[d] * of_item[d]
            products[at] = total
    return products
