"""Everyone gets the items with the most users."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from evenhand.dataset.training import Training
from evenhand.deferred import np
from evenhand.models.base import Fitted, Model
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


class Popular(Model):
    explanation = "Offers everyone the items that the most users have chosen."
    is_personal = False

    type: Literal["popular"] = "popular"
    input: Literal["binary"] = "binary"

    def fit(self, training: Training) -> Fitted:
        return Fitted(PopularScorer(training.catalogue.shares("popular").astype(np.float32)))


@dataclass(frozen=True)
class PopularScorer:
    shares: Array

    @cached_property
    def ranking(self) -> Array:
        return np.argsort(-self.shares, kind="stable")

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        return np.tile(self.shares, (len(users), 1))
