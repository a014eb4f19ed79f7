"""A seeded shuffle of the catalogue for each user: the floor that any model has to beat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt

from evenhand.dataset.training import Training
from evenhand.deferred import F, np
from evenhand.models.base import Fitted, Model
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

PLACE = "optional_random_place"


class Random(Model):
    explanation = "Offers items at random, as a yardstick."
    is_personal = False

    type: Literal["random"] = "random"
    input: Literal["binary"] = "binary"
    seed: NonNegativeInt = 0

    @property
    def reads_type_weights(self) -> bool:
        return False

    def fit(self, training: Training) -> Fitted:
        # Users are counted among their own kind, so that one who appears only in the test events
        # does not change what the training users get.
        place = F.expr("row_number() over (partition by size(history) = 0 order by user) - 1")
        places = training.histories.select("user", place.alias(PLACE))
        return Fitted(RandomScorer(self.seed, training.catalogue.size), per_user=(places,))


@dataclass(frozen=True)
class RandomScorer:
    seed: int
    items: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        cold = users.ragged("history").lengths == 0
        # The rows of a shelf for items or values are no users, and have no place.
        places = users[PLACE] if PLACE in users else np.where(cold, 0, users["user"])
        scores = np.empty((len(users), self.items))
        for row, kind, place in zip(scores, cold.tolist(), places.tolist(), strict=True):
            np.random.default_rng([self.seed, kind, place]).random(out=row)
        return scores
