"""`rules.boost`: multiplies items' scores before the chain, so every re-ranker sees the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np
from evenhand.recommend.rerankers.base import Pool, Rerank, Reranker, Reserves
from evenhand.recommend.rules.base import ChoiceRule, ItemChoice, WarningContext, matches
from evenhand.spark.ragged import Array


class Boost(ItemChoice):
    """Multiplies the chosen items' scores, before the re-rankers and in the fallback."""

    by: float = Field(ge=1e-6, le=1e6)
    """The factor. Below 1, it buries the items. A negative score is divided by it instead, and an
    item that several boosts match gets their product."""


class Boosts(ChoiceRule[Boost]):
    """Boosts the model's candidates by a step before the chain, and the fallback by its factors."""

    effect = "move chosen items up or down"

    def steps_before_chain(self) -> tuple[Reranker, ...]:
        return (BoostStep(boosts=self.setting),)

    def fallback_multipliers(self, catalogue: Catalogue) -> Array:
        return _factors(self.setting, catalogue)

    def warnings(self, context: WarningContext) -> Iterator[str]:
        yield from self.unmatched_warnings(context)
        yield from self.forbidden_warnings(context)


class BoostStep(Reranker):
    """The re-ranker that applies the boosts. No pipeline file names it."""

    type: Literal["boosting"] = "boosting"
    boosts: tuple[Boost, ...]

    def reserves(self, catalogue: Catalogue, k: int) -> Reserves:
        """A boost must be able to lift items that are not among the model's first `depth`."""
        lifting = (boost for boost in self.boosts if boost.by > 1)
        groups = {str(n): matches(boost, catalogue.items) for n, boost in enumerate(lifting)}
        return Reserves(groups, k)

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        factors = _factors(self.boosts, catalogue)

        def rerank(pool: Pool) -> Pool:
            # Reserves are sorted along with the rest, so a boosted one can come into play.
            with_reserves = replace(pool.boosted(factors), depth=pool.items.lengths)
            return replace(with_reserves.by_score(), depth=pool.depth)

        return rerank


def _factors(boosts: Sequence[Boost], catalogue: Catalogue) -> Array:
    """Returns the product of each item's boosts."""
    factors = np.ones(catalogue.size)
    for boost in boosts:
        factors[matches(boost, catalogue.items)] *= boost.by
    return factors
