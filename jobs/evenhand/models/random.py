"""A seeded shuffle of the catalogue for each user, which any model has to beat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import NonNegativeInt

from evenhand.dataset.training import Training
from evenhand.deferred import F, np
from evenhand.models.base import Fitted, Model
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

# The column with each user's own part of the seed. A shelf for items or values does without it.
USER_SEED = "user_seed"


class Random(Model):
    """Shuffles the catalogue for each user, with or without a history."""

    explanation = "Offers items at random, which any model should beat."
    is_personal = False
    reads_type_weights: ClassVar[bool] = False

    type: Literal["random"] = "random"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    seed: NonNegativeInt = 0
    """The seed of the shuffles."""

    def fit(self, training: Training) -> Fitted:
        # Users with and without a history are numbered apart, so that one who appears only in the
        # test events does not change what the training users get.
        user_seed = F.expr("row_number() over (partition by size(history) = 0 order by user) - 1")
        user_seeds = training.histories.select("user", user_seed.alias(USER_SEED))
        scorer = RandomScorer(self.seed, training.catalogue.size)
        return Fitted(scorer, per_user=(user_seeds,), is_state_optional=True)


@dataclass(frozen=True)
class RandomScorer:
    seed: int
    item_count: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        cold = users.ragged("history").lengths == 0
        # On a shelf, the row of an item has a seed of its own, and those of values share one.
        user_seeds = users[USER_SEED] if USER_SEED in users else np.where(cold, 0, users["user"])
        scores = np.empty((len(users), self.item_count))
        for row, is_cold, user_seed in zip(scores, cold.tolist(), user_seeds.tolist(), strict=True):
            np.random.default_rng([self.seed, is_cold, user_seed]).random(out=row)
        return scores
