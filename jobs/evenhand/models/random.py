"""A seeded shuffle of the catalogue for each user, which any model has to beat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import NonNegativeInt

from evenhand.dataset.draws import draw_for_pairs
from evenhand.dataset.training import Training
from evenhand.models.base import Fitted, Model
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


class Random(Model):
    """Shuffles the catalogue for each user, with or without a history.

    A user's order follows from their id and the items' ids, so it is the same on every night.
    On a shelf that is not for users, the orders change as items or values come and go.
    """

    explanation = "Offers items at random, which any model should beat."
    is_personal = False
    reads_type_weights: ClassVar[bool] = False

    type: Literal["random"] = "random"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    seed: NonNegativeInt = 0
    """The seed of the shuffles."""

    def fit(self, training: Training) -> Fitted:
        return Fitted(RandomScorer(self.seed, training.catalogue.keys))


@dataclass(frozen=True)
class RandomScorer:
    seed: int
    item_keys: Array

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        return draw_for_pairs(users["key"][:, None], self.item_keys, self.seed)
