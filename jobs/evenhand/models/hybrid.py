"""Eq. 6 of Sánchez et al. (2023): a weighted sum of several models' min-max scaled top lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat

from evenhand import limits
from evenhand.dataset.training import Training
from evenhand.deferred import np
from evenhand.models.base import AnyModel, Fitted, Model, Scorer
from evenhand.models.reasons import Reasons, explain_by_strongest
from evenhand.models.topk import top_k
from evenhand.settings import Settings, describe
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged


class Member(Settings):
    """One model of a hybrid, and its weight."""

    model: AnyModel
    """Any model, with its own settings."""
    weight: PositiveFloat = 1
    """What its scaled scores are multiplied by."""

    def __str__(self) -> str:
        return f"{self.weight:g} × {describe(self.model)}"


class Hybrid(Model):
    """The weighted sum of several models' scores: Eq. 6 of Sánchez, Bellogín and Boratto (2023).

    For each user, each member's `top` allowed scores are scaled from 0 to 1 before they are added.
    It serves users without a history if one of its members does.
    """

    explanation = "Adds up the scores of several models, each with its weight."
    lists_for = ("user",)
    reads_type_weights: ClassVar[bool] = False

    type: Literal["hybrid"] = "hybrid"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted. Each member has an `input` of its own."""
    models: tuple[Member, ...] = Field(min_length=2)
    """The members."""
    top: int = Field(100, ge=1, le=limits.MAX_DEPTH)
    """How many of each member's best items get a score from it."""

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
    item_count: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        total = np.full((len(users), self.item_count), -np.inf)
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
        # Sums that differ only by rounding must tie.
        return total.round(9)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        return explain_by_strongest(self.members, users, items, blocked)
