"""Eq. 6 of Sánchez et al. (2023): a weighted sum of several models' min-max scaled top lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveFloat

from evenhand import limits
from evenhand.dataset.training import Training
from evenhand.deferred import np
from evenhand.models.base import AnyModel, Fitted, Model, Scorer
from evenhand.models.topk import top_k
from evenhand.settings import Settings, describe
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


class Member(Settings):
    model: AnyModel
    weight: PositiveFloat = 1

    def __str__(self) -> str:
        return f"{self.weight:g} × {describe(self.model)}"


class Hybrid(Model):
    explanation = "Adds up the scores of several models, each with its weight."
    lists_for = ("user",)

    type: Literal["hybrid"] = "hybrid"
    input: Literal["binary"] = "binary"
    models: tuple[Member, ...] = Field(min_length=2)
    top: int = Field(100, ge=1, le=limits.MAX_DEPTH)

    @property
    def reads_type_weights(self) -> bool:
        return False

    def parts(self) -> list[Model]:
        return [self, *(part for member in self.models for part in member.model.parts())]

    @property
    def needs_repeats(self) -> bool:
        return any(member.model.needs_repeats for member in self.models)

    def fit(self, training: Training) -> Fitted:
        members = [(member.weight, training.fit(member.model)) for member in self.models]
        scorers = [(weight, fitted.scorer) for weight, fitted in members]
        per_user = tuple(state for _, fitted in members for state in fitted.per_user)
        return Fitted(HybridScorer(scorers, self.top, training.catalogue.size), per_user)

    @property
    def title(self) -> str:
        return " + ".join(f"{member.weight:g} × {member.model.type}" for member in self.models)


@dataclass(frozen=True)
class HybridScorer:
    members: list[tuple[float, Scorer]]
    top: int
    items: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        total = np.full((len(users), self.items), -np.inf)
        for weight, member in self.members:
            scores = member.score(users, exclude)
            exclude(scores)
            best = top_k(scores, self.top)
            owners = best.owners()
            cells = owners, best.values
            listed = scores[cells].astype(np.float64)
            high, low = listed[best.offsets[owners]], listed[best.offsets[owners + 1] - 1]
            scaled = np.divide(listed - low, high - low, np.ones_like(listed), where=high > low)
            total[cells] = np.maximum(total[cells], 0) + weight * scaled
        return total.round(9)
