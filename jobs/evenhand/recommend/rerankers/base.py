"""What a re-ranker is, the table of those that are built in, and the chain that they form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from evenhand import own_code
from evenhand.config.base import Share
from evenhand.config.models import Model
from evenhand.settings import ByType, Component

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
MAX_STEPS = 8

Signal = Literal["popcount", "pagerank"]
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


Chain = tuple[Reranker, ...]


def _is_a_chain(chain: Chain) -> Chain:
    if len(chain) > MAX_STEPS:
        raise ValueError(f"a chain has at most {MAX_STEPS} steps")
    if sum(step.has_budget() for step in chain) > 1:
        raise ValueError("only one step may take max_ndcg_loss, which covers the whole chain")
    for name, count in Counter(step.type for step in chain if step.only_once).items():
        if count > 1:
            raise ValueError(f"a chain has at most one {name} step")
    return chain


def check_steps(steps: Iterable[Reranker], k: int) -> None:
    """Raises ValueError if a step cannot make lists of k, and finds a user's mistakes early."""
    for step in steps:
        with own_code.blaming(type(step), but=ValueError):
            step.check(k)
        if step.is_own_code:
            _check_declarations(step)


def _check_declarations(step: Reranker) -> None:
    with own_code.blaming(type(step)):
        needs = step.needs()
    if not isinstance(needs, Needs):
        raise own_code.complaint(step.needs, "it must return a Needs")
    if not step.has_budget():
        return
    between = [] if step.moves_in_jumps else [(a + b) / 2 for a, b in pairwise(step.ladder)]
    for strength in (*step.ladder, *between):
        try:
            step.at(strength)
        except ValueError:
            fault = f"a budget may choose {step.strength_name}={strength:g}, which it refuses"
            advice = "; set moves_in_jumps = True" if strength in between else ""
            raise own_code.complaint(type(step), fault + advice) from None


AnyChain = Annotated[tuple[Annotated[Reranker, ByType()], ...], AfterValidator(_is_a_chain)]

RECOMMENDED_CHAIN_YAML = """\
# Re-rankers, applied in order; [] for none. This one spreads exposure over the catalogue as far as
# 2% of nDCG buys, and finds its own strength on a validation split each night.
rerank:
  - {type: prices, max_ndcg_loss: 0.02}
  # - {type: fair, p: 0.3}   # also guarantee long-tail items in every list
"""


def adjustable_position(chain: Chain) -> int:
    """The position of the step that a strength is meant for: the budgeted one, or the first."""
    return next((at for at, step in enumerate(chain) if step.has_budget()), 0)


def with_strength(
    chain: Chain, strength: float | None = None, max_ndcg_loss: float | None = None
) -> Chain:
    """Gives the chain's `adjustable` step this strength or this budget.

    Raises ValueError, as pydantic does, if the chain cannot take it.
    """
    if strength is None and max_ndcg_loss is None:
        return chain
    if not chain:
        raise ValueError("the pipeline has no re-ranker to set a strength for")
    at = adjustable_position(chain)
    return (*chain[:at], chain[at].at(strength, max_ndcg_loss), *chain[at + 1 :])
