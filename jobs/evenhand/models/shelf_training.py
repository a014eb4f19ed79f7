"""Lets models that learn from users make lists for items, or for the values of a column."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_texts import ItemTexts
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import np
from evenhand.errors import InputError
from evenhand.models.base import Fitted, Model, Scorer
from evenhand.models.group_tastes import GroupTastes, group_tastes
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.dataset.user_attributes import Attribute

# The factors of an item with this many users are trusted by half. With few users, they only say who
# happened to take it.
HALF_TRUST_USERS = 10
TEXT_WEIGHT = 0.4
# The columns of a shelf's row that have an entry for each item of its history.
PER_ITEM_COLUMNS = ("history", "counts", "values", "visits", "times")


@dataclass(frozen=True, kw_only=True)
class ShelfTraining(Training):
    """A fold's training for a shelf whose lists are for items, or for a column's values.

    Each item or value has a row of `histories`, as a user would: an item's holds just that item,
    and a value's is empty. The catalogue includes the untrained items, so that each has a list.
    """

    # The same fold with its real users, on which the models are fitted.
    user_training: Training
    # Returns the training events as `tables.BASKETS`, sampled down to about so many basket lines.
    baskets: Callable[[int], DataFrame]
    # On a shelf with a row for each of the `group_names` of a users' attribute, that attribute.
    attribute: Attribute | None = None

    def fit(self, model: Model) -> Fitted:  # type: ignore[override]
        """Returns a scorer for the shelf's rows: the model's, or one for similar items."""
        if model.reads_baskets:
            return super().fit(model)
        fitted = model.fit_for_shelf(self.user_training)
        if model.finds_similar_items and not self.catalogue.shelf_column:
            if fitted.item_factors is None:
                raise InputError(
                    f"The model {model.type} sets finds_similar_items, so its fit must return a "
                    "Fitted with item_factors."
                )
            return Fitted(SimilarScorer.of(fitted.item_factors, self.catalogue))
        if fitted.per_user:
            raise InputError(
                f"The model {model.type} keeps a state for each user, so it can only make lists "
                "for users. Give this shelf another model."
            )
        sizes = self.user_training.catalogue.size, self.catalogue.size
        scorer = fitted.scorer
        if attribute := self.attribute:
            (tastes,) = self.cached("tastes", lambda: group_tastes(self.user_training, [attribute]))
            scorer = GroupScorer(scorer, tastes)
        return Fitted(PaddedScorer(scorer, *sizes))


@dataclass(frozen=True)
class GroupScorer:
    """Multiplies the scores that everyone gets by each item's lift in the row's group of users."""

    scorer: Scorer
    tastes: GroupTastes

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.scorer.score(users, exclude)
        lifts = np.exp(self.tastes.log_lift(users["user"][:, None], np.arange(scores.shape[1])))
        return np.asarray(scores * lifts)


@dataclass(frozen=True)
class SimilarScorer:
    """Scores the items that are similar to the one item of each row's history.

    Two items' similarity is the cosine of their factors, times users / (users + 10) of each, plus
    0.4 times the cosine of their texts. So an untrained item has a list by its text alone, but is
    on no other item's list.
    """

    # Each item's factors, scaled to the length users / (users + 10), which is 0 if it is untrained.
    directions: Array
    texts: ItemTexts
    trained_count: int

    @staticmethod
    def of(factors: Array, catalogue: Catalogue) -> SimilarScorer:
        """Returns the scorer for these factors of the catalogue's trained items."""
        lengths = np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)
        directions = np.pad(factors / lengths, ((0, catalogue.size - len(factors)), (0, 0)))
        directions *= (catalogue.pop / (catalogue.pop + HALF_TRUST_USERS))[:, None]
        texts = ItemTexts.of(catalogue.items)
        return SimilarScorer(directions.astype(np.float32), texts, len(factors))

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        histories = interaction_matrix(users, "binary", len(self.directions))
        scores: Array = (histories @ self.directions) @ self.directions.T
        self.texts.add_similarity(histories, scores, TEXT_WEIGHT)
        scores[scores == 0] = scores[:, self.trained_count :] = -np.inf
        return scores


@dataclass(frozen=True)
class PaddedScorer:
    """Hides the untrained items from a scorer that does not know them, and scores them -inf."""

    scorer: Scorer
    trained_count: int
    item_count: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        is_trained = users.ragged("history").values < self.trained_count
        trained = {name: users.ragged(name).where(is_trained) for name in PER_ITEM_COLUMNS}

        def exclude_among_trained(scores: Array) -> None:
            padded = self._padded(scores)
            exclude(padded)
            scores[:] = padded[:, : self.trained_count]

        return self._padded(
            self.scorer.score(Block.of(users.columns | trained), exclude_among_trained)
        )

    def _padded(self, scores: Array) -> Array:
        untrained_count = self.item_count - self.trained_count
        return np.pad(scores, ((0, 0), (0, untrained_count)), constant_values=-np.inf)
