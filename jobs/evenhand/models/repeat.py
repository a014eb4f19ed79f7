"""Buy again: users get their own items, by how often and how recently they took them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from evenhand.dataset.training import Training, goal_histories, interaction_matrix
from evenhand.deferred import np, sparse
from evenhand.models.base import Fitted, Model
from evenhand.models.reasons import Reasons
from evenhand.models.solvers.recency import HalfLife, as_number, days_before_latest
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.models.topk import scores_at
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NO_REASON

# The most that popularity adds to a score, as a share of it. It orders the items of one basket.
TIE_BREAK = 1e-3


class Repeat(Model):
    """Buy again: scores the user's own items by how often and how recently they took them.

    It counts goals only, since what a user only looked at was never theirs. Popularity breaks ties.
    It needs `rules.repeats`.
    """

    reads_times = True
    explanation = "Offers what the user has had before, by how often and how lately."
    lists_for = ("user",)
    gives_reasons = True
    offers_only_repeats = True
    reads_type_weights: ClassVar[bool] = False

    type: Literal["repeat"] = "repeat"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    half_life_days: HalfLife = 60.0
    """A goal counts half for every so many days before the user's latest goal. With `never`, all
    count alike."""

    def fit(self, training: Training) -> Fitted:
        return Fitted(RepeatScorer.of(as_number(self.half_life_days), training.catalogue.pop))


@dataclass(frozen=True)
class RepeatScorer(SparseScorer):
    half_life_days: float
    # By item, a factor of just over 1.
    tie_break: Array

    @classmethod
    def of(cls, half_life_days: float, pop: Array) -> RepeatScorer:
        return cls(half_life_days, 1 + TIE_BREAK * pop / pop.max())

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        return self.faded_visits(goal_histories(users))

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        """The reason for an item is that item itself."""
        scores = np.maximum(scores_at(self.sparse_scores(users), items), 0)
        return Reasons(np.where(scores > 0, items.values, NO_REASON), scores)

    def faded_visits(self, users: Block) -> sparse.csr_array:
        visits = users.ragged("visits")
        # Ages count from the user's latest visit, so that a long absence does not fade all to 0.
        weights = np.exp2(-days_before_latest(users.ragged("times")) / self.half_life_days)
        amounts = (weights * self.tie_break[visits.values]).astype(np.float32)
        # Visits to one item add up.
        cells, shape = (visits.owners(), visits.values), (len(users), len(self.tie_break))
        return sparse.csr_array((amounts, cells), shape)


class InterestScorer(RepeatScorer):
    """Scores all that the user has recently looked at or taken. `auto` takes candidates from it."""

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        weights = interaction_matrix(users, "binary", len(self.tie_break))
        return self.faded_visits(users).multiply(weights)
