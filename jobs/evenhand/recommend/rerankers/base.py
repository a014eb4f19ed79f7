"""What a re-ranker is, the table of those that are built in, and the chain that they form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from evenhand import own_code
from evenhand.dataset.settings import Signal
from evenhand.models.base import Model
from evenhand.settings import Component, Share

if TYPE_CHECKING:
    from evenhand.dataset.catalogue import Catalogue
    from evenhand.recommend.rerankers.chain import Candidates, Chains
    from evenhand.recommend.rerankers.pool import Rerank
    from evenhand.spark.ragged import Array, Ragged


RERANKERS = {
    "eqnet": "evenhand.recommend.rerankers.eqnet:EqNet",
    "fair": "evenhand.recommend.rerankers.fair:Fair",
    "prices": "evenhand.recommend.rerankers.prices:Prices",
    "xquad": "evenhand.recommend.rerankers.xquad:XQuad",
    "calibrated": "evenhand.recommend.rerankers.calibrated:Calibrated",
    "by_model": "evenhand.recommend.rerankers.by_model:ByModel",
}
Weight = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Needs:
    """What a re-ranker reads besides the candidates, so that a run can have it ready."""

    # Each becomes a column of `catalogue.items`.
    signals: Sequence[Signal] = ()
    # Each is fitted too, and `pool.scores_by(model)` gives its opinion of the candidates.
    models: Sequence[Model] = ()
    # Of the items file, for `catalogue.column(name)`.
    columns: Sequence[str] = ()
    # Whether a user without training events gives it nothing to go by.
    histories: bool = False


@dataclass(frozen=True)
class Reserves:
    """Asks that each user's candidates hold at least `each` items of every group."""

    # A mask of the catalogue's items for each group. These are the items that it protects.
    groups: Mapping[str, Array] = field(default_factory=dict)
    each: int = 0


class Reranker(Component):
    """Reorders each user's candidates. Its fields are its settings."""

    built_in = RERANKERS
    # The setting that says how hard it pushes, and values for it from weak to strong. With these,
    # `max_ndcg_loss` may stand in for that setting. Its default should be a gentle one.
    strength_name: ClassVar[str] = ""
    ladder: ClassVar[tuple[float, ...]] = ()
    # If so, a strength between two on the ladder may cost as much as the stronger.
    moves_in_jumps: ClassVar[bool] = False
    # Whether half the strength costs about half the accuracy, which steadies a budget's choice.
    costs_in_proportion: ClassVar[bool] = False
    only_once: ClassVar[bool] = False
    # The settings that `title` tells, since they make one method of it or another.
    in_title: ClassVar[tuple[str, ...]] = ()

    max_ndcg_loss: Share | None = None

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        """Prepares on the driver, and returns the function that re-ranks each block of users."""
        raise own_code.complaint(type(self), "it needs a method fit(self, catalogue, k)")

    @classmethod
    def fit_all(cls, steps: Sequence[Self], before: Chains, candidates: Candidates) -> list[Rerank]:
        """Fits several steps of this class at once, and returns a function for each.

        Override this in place of `fit` if the re-ranker must see all users' candidates first. The
        input of `steps[n]` is what chain n of `before` makes of the candidates.
        """
        return [step.fit(candidates.catalogue, candidates.k) for step in steps]

    def needs(self) -> Needs:
        """What it reads besides the candidates. By default, nothing."""
        return Needs()

    def reserves(self, catalogue: Catalogue, k: int) -> Reserves:
        """The groups of items of which it needs some among every user's candidates."""
        return Reserves()

    def guarantee(self, catalogue: Catalogue, k: int) -> Callable[[Ragged], Array] | None:
        """A function that marks the lists that break its promise, or None if it makes none."""
        return None

    def warnings(self, catalogue: Catalogue, k: int, missed: int) -> list[str]:
        """What a run should tell the user. `missed` lists fell short of the chain's guarantees."""
        return []

    def check(self, k: int) -> None:
        """Raises ValueError if it cannot make lists of k items."""

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Its entries in the grid that `evenhand compare` tries if the file has none."""
        return [{cls.strength_name: cls.ladder}]

    @property
    def title(self) -> str:
        """What the report calls it."""
        return type(self).__name__

    @property
    def always_stated(self) -> tuple[str, ...]:
        return ("type", *self.in_title, *(() if self.has_budget() else (self.strength_name,)))

    @property
    def strength(self) -> Any:
        """The value of its `strength_name`. None if it has none, or a budget is yet to choose."""
        return self.model_dump().get(self.strength_name)

    def has_budget(self) -> bool:
        """Whether its strength has to be found on a validation fold. Until then it is off."""
        return self.max_ndcg_loss is not None

    def at(self, strength: float | None = None, max_ndcg_loss: float | None = None) -> Self:
        """A copy with that strength or that budget. With neither, it has its gentle default."""
        if not self.strength_name:
            raise ValueError(f"{self.type} has no strength to set")
        changes = {self.strength_name: strength, "max_ndcg_loss": max_ndcg_loss}
        return self.model_validate(dict(self) | {f"{self.strength_name}_": None} | changes)

    @model_validator(mode="before")
    @classmethod
    def _has_a_strength_or_a_budget(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # Python spells the setting `lambda` with an underscore.
        spellings = (cls.strength_name, f"{cls.strength_name}_")
        given = {k: v for k, v in given.items() if v is not None or k not in spellings}
        if given.get("max_ndcg_loss") is not None:
            if not (cls.strength_name and cls.ladder):
                raise ValueError("max_ndcg_loss needs a class with a strength_name and a ladder")
            if given.keys() & spellings:
                raise ValueError(
                    f"max_ndcg_loss finds {cls.strength_name}, so set only one of them"
                )
        return given

    @model_serializer(mode="wrap")
    def _without_an_unchosen_strength(
        self, dump: SerializerFunctionWrapHandler, options: SerializationInfo
    ) -> Any:
        settings = dump(self)
        if self.has_budget():
            settings[self.strength_name] = None
        return {k: v for k, v in settings.items() if v is not None or not options.exclude_none}
