"""Similar items: those whose factors point the same way as an item's, and whose text is alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_texts import ItemTexts
from evenhand.deferred import np
from evenhand.models.base import interaction_matrix
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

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
