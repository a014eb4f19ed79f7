"""Scores for only some items of each user, which cost the same however wide the catalogue is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from evenhand.deferred import np, sparse
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block


class SparseScorer(ABC):
    """A scorer that has an opinion of few items, and lets `auto` read just those."""

    @abstractmethod
    def opinions(self, users: Block) -> sparse.csr_array:
        """A new users × items matrix. A stored 0 is a score, and a missing cell is no opinion."""

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        opinions = self.opinions(users)
        scores = np.full(opinions.shape, -np.inf, np.float32)
        scores[Ragged(opinions.indptr, opinions.indices).owners(), opinions.indices] = opinions.data
        return scores
