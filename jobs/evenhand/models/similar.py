"""Similar items: those whose factors point the same way as an item's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from evenhand.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.models.base import interaction_matrix
from evenhand.ragged import Array
from evenhand.spark.blocks import Block


@dataclass(frozen=True)
class SimilarScorer:
    """Scores rows whose history is one item by the cosine of its factors and every other item's."""

    # At unit length, and 0 for the untrained items.
    directions: Array
    trained: int

    @staticmethod
    def of(factors: Array, catalogue: Catalogue) -> SimilarScorer:
        lengths = np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)
        directions = np.pad(factors / lengths, ((0, catalogue.size - len(factors)), (0, 0)))
        return SimilarScorer(directions.astype(np.float32), len(factors))

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        own = interaction_matrix(users, "binary", len(self.directions)) @ self.directions
        scores: Array = own @ self.directions.T
        scores[:, self.trained :] = scores[~own.any(axis=1)] = -np.inf
        return scores
