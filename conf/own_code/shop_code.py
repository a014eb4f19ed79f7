"""A model and a re-ranker of one's own. pipeline.yaml names both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from evenhand import protocols
from evenhand.protocols import Array, Block, Catalogue, Pool, Rerank, Training


class AlsoBought(protocols.Model):
    """Recommends what the buyers of a user's items have also bought."""

    # How far an item's popularity is held against it.
    damping: float = Field(0.5, ge=0, le=1)

    def fit(self, training: Training) -> protocols.Scorer:
        bought = training.matrix()
        together = bought.T @ bought
        return AlsoBoughtScorer(together.multiply(training.catalogue.pop**-self.damping).tocsr())


@dataclass
class AlsoBoughtScorer:
    likeness: Any

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        histories = protocols.interaction_matrix(users, "binary", self.likeness.shape[0])
        scores = (histories @ self.likeness).toarray()
        return np.where(scores > 0, scores, -np.inf)


class TailBonus(protocols.Reranker):
    """Gives each long-tail item a bonus, in units of the spread of its user's scores."""

    # With these two, a budget can choose the bonus.
    strength_name = "bonus"
    ladder = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1)

    bonus: float = Field(0.05, ge=0)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        bonuses = self.bonus * catalogue.tail

        def rerank(pool: Pool) -> Pool:
            pool = pool.by_score()
            return pool.with_scores(pool.relevance() + bonuses[pool.items.values]).by_score()

        return rerank
