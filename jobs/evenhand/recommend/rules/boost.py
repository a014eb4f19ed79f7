"""Boosts, as a step that goes before the chain, so that every re-ranker sees boosted scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.recommend.rerankers.base import Reranker, Reserves
from evenhand.recommend.rerankers.chain import Chain
from evenhand.recommend.rerankers.pool import Pool, Rerank
from evenhand.recommend.rules.base import Boost
from evenhand.recommend.rules.filters import matches
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.ragged import Array


class Boosting(Reranker):
    type: Literal["boosting"] = "boosting"
    boosts: tuple[Boost, ...]

    def reserves(self, catalogue: Catalogue, k: int) -> Reserves:
        """A boost must be able to lift items that the model alone would not have proposed."""
        lifting = (boost for boost in self.boosts if boost.by > 1)
        return Reserves({str(n): matches(x, catalogue.items) for n, x in enumerate(lifting)}, k)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        by_item = boost_factors(self.boosts, catalogue)

        def rerank(pool: Pool) -> Pool:
            scores, factors = pool.scores, by_item[pool.items.values]
            # Multiplying a negative score would push a boosted item further down.
            boosted = pool.with_scores(np.where(scores > 0, scores * factors, scores / factors))
            with_reserves = replace(boosted, depth=pool.items.lengths)
            return replace(with_reserves.by_score(), depth=pool.depth)

        return rerank


def boosting(rules: Rules) -> Chain:
    """The steps that the rules put before a chain: one, or none."""
    return (Boosting(boosts=rules.boost),) if rules.boost else ()


def boost_factors(boosts: Sequence[Boost], catalogue: Catalogue) -> Array:
    """For each item, the product of its boosts."""
    factors = np.ones(catalogue.size)
    for boost in boosts:
        factors[matches(boost, catalogue.items)] *= boost.by
    return factors
