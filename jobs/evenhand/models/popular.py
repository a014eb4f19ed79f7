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
    """Gives everyone the items with the most users, and so also serves users without a history.

    An item's score is the share of users who have it, each counted with the weight of their
    heaviest event for it.
    """

    explanation = "Offers everyone the items that the most users have chosen."
    is_personal = False

    type: Literal["popular"] = "popular"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""

    def fit(self, training: Training) -> Fitted:
        return Fitted(
            PopularScorer(training.catalogue.fallback_scores("popular").astype(np.float32))
        )


@dataclass(frozen=True)
class PopularScorer:
    """Gives every user the same score for each item."""

    shares: Array

    @cached_property
    def ranking(self) -> Array:
        """All items, best first. `auto` reads this in place of a users × items matrix."""
        return np.argsort(-self.shares, kind="stable")

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        return np.tile(self.shares, (len(users), 1))
