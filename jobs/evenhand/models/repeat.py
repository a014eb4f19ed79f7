"""Buy again: users get their own items, by how often and how lately they took them.

It reads goals alone: what a user only looked at was never theirs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from evenhand.dataset.training import Training, goal_histories, interaction_matrix
from evenhand.deferred import np, sparse
from evenhand.models.base import Fitted, Model
from evenhand.models.solvers.recency import HalfLife, as_number, days_before_latest
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

# The most that popularity adds to a score, as a share of it. It orders the items of one basket.
TIE_BREAK = 1e-3


class Repeat(Model):
    reads_times: ClassVar[bool] = True
    explanation = "Offers what the user has had before, by how often and how lately."
    lists_for = ("user",)
    gives_reasons = True
    offers_only_repeats = True

    type: Literal["repeat"] = "repeat"
    input: Literal["binary"] = "binary"
    half_life_days: HalfLife = 60.0

    @property
    def reads_type_weights(self) -> bool:
        return False

    @property
    def needs_repeats(self) -> bool:
        return True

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

    def faded_visits(self, users: Block) -> sparse.csr_array:
        visits = users.ragged("visits")
        # Ages count from the user's latest visit, so that a long absence does not fade all to 0.
        weights = np.exp2(-days_before_latest(users.ragged("times")) / self.half_life_days)
        amounts = (weights * self.tie_break[visits.values]).astype(np.float32)
        # Visits to one item add up.
        cells, shape = (visits.owners(), visits.values), (len(users), len(self.tie_break))
        return sparse.csr_array((amounts, cells), shape)


class InterestScorer(RepeatScorer):
    """Scores all that the user has lately looked at or taken. It is one of `auto`'s sources."""

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        weights = interaction_matrix(users, "binary", len(self.tie_break))
        return self.faded_visits(users).multiply(weights)
