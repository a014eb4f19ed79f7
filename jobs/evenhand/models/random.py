"""A seeded shuffle of the catalogue for each user: the floor that any model has to beat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt

from evenhand.config.models import Model
from evenhand.deferred import F, np
from evenhand.models.base import Fitted, Training
from evenhand.ragged import Array
from evenhand.spark.blocks import Block


class Random(Model):
    type: Literal["random"] = "random"
    input: Literal["binary"] = "binary"
    seed: NonNegativeInt = 0

    def fit(self, training: Training) -> Fitted:
        cold = training.histories.where(F.size("history") == 0)
        numbers = cold.agg(F.sort_array(F.collect_list("user"))).collect()[0][0]
        return Fitted(RandomScorer(self.seed, training.catalogue.size, np.array(numbers, np.int32)))


@dataclass(frozen=True)
class RandomScorer:
    seed: int
    items: int
    cold_users: Array

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        # Users are counted among their own kind, so that one who appears only in the test events
        # does not change what the training users get.
        cold = users.ragged("history").lengths == 0
        cold_before = np.searchsorted(self.cold_users, users["user"])
        places = np.where(cold, cold_before, users["user"] - cold_before)
        scores = np.empty((len(users), self.items))
        for row, kind, place in zip(scores, cold.tolist(), places.tolist(), strict=True):
            np.random.default_rng([self.seed, kind, place]).random(out=row)
        return scores
