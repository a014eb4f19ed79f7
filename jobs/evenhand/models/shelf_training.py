"""Lets the models that learn from users score the rows of a shelf, which stand for other things.

Similar items: those whose factors point the same way as an item's, and whose text is alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_texts import ItemTexts
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import np
from evenhand.errors import InputError
from evenhand.models.als import Als
from evenhand.models.base import Fitted, Model, Scorer
from evenhand.models.random import PLACE
from evenhand.recommend.shelves import FACTOR_MODELS, TOGETHER
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


# The columns of a history that have an entry for each of its items.
BY_ITEM = ("history", "counts", "values", "visits", "times")


@dataclass(frozen=True, kw_only=True)
class ShelfTraining(Training):
    """A fold's training for a shelf whose lists are for items, or for a column's values.

    Each of those has a row of `histories`, as a user would: an item's holds just that item, and a
    value's is empty. The catalogue is the widened one, so that every item can have a list.
    """

    user_training: Training
    # Gives the training events as `tables.BASKETS`, sampled down to about so many lines.
    baskets: Callable[[int], DataFrame]

    def fit(self, model: Model) -> Fitted:
        if model.type == TOGETHER:
            return super().fit(model)
        fitted = self.user_training.fit(model)
        if fitted.item_factors is not None:
            return Fitted(SimilarScorer.of(fitted.item_factors, self.catalogue))
        if model.type in FACTOR_MODELS:
            # `bpr` has factors for each region, which cannot be compared with another's.
            return self.fit(Als())
        # `random` does without its state here.
        if any(PLACE not in state.columns for state in fitted.per_user):
            raise InputError(
                f"{model.type} keeps a state for each user, so its lists are for users."
            )
        sizes = self.user_training.catalogue.size, self.catalogue.size
        return Fitted(WidenedScorer(fitted.scorer, *sizes))


@dataclass(frozen=True)
class WidenedScorer:
    """Hides the untrained items from a scorer, and has no opinion of them."""

    scorer: Scorer
    trained: int
    items: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        is_known = users.ragged("history").values < self.trained
        known = {name: users.ragged(name).where(is_known) for name in BY_ITEM}

        def exclude_among_trained(scores: Array) -> None:
            widened = self._widened(scores)
            exclude(widened)
            scores[:] = widened[:, : self.trained]

        return self._widened(
            self.scorer.score(Block.of(users.columns | known), exclude_among_trained)
        )

    def _widened(self, scores: Array) -> Array:
        return np.pad(scores, ((0, 0), (0, self.items - self.trained)), constant_values=-np.inf)


# The factors of an item with this many users are trusted by half. With few, they only say who
# happened to take it.
HALF_TRUST_USERS = 10
TEXT_WEIGHT = 0.4


@dataclass(frozen=True)
class SimilarScorer:
    """Scores rows whose history is one item, by the cosines of the factors and of the texts."""

    # Each has the length of the trust in it, which is 0 for an untrained item.
    directions: Array
    texts: ItemTexts
    trained: int

    @staticmethod
    def of(factors: Array, catalogue: Catalogue) -> SimilarScorer:
        lengths = np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)
        directions = np.pad(factors / lengths, ((0, catalogue.size - len(factors)), (0, 0)))
        directions *= (catalogue.pop / (catalogue.pop + HALF_TRUST_USERS))[:, None]
        return SimilarScorer(
            directions.astype(np.float32), ItemTexts.of(catalogue.items), len(factors)
        )

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        own = interaction_matrix(users, "binary", len(self.directions))
        scores: Array = (own @ self.directions) @ self.directions.T
        self.texts.add_similarity(own, scores, TEXT_WEIGHT)
        scores[scores == 0] = scores[:, self.trained :] = -np.inf
        return scores
