"""A recipe: the settings that decide which lists come of a fold."""

import datetime as dt
from typing import Any, Self

from pydantic import Field, model_validator

from evenhand import limits
from evenhand.dataset.settings import HistoryContent, Signal
from evenhand.metrics.list_stats import BASE
from evenhand.models.base import AnyModel, Model
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import AnyChain, Chain, check_steps
from evenhand.recommend.rules.settings import Rules
from evenhand.settings import Settings, Share, as_yaml_lines


def _default_chain(earlier_fields: dict[str, Any]) -> Chain:
    return tuple(map(Reranker.parse, earlier_fields.get("model", Model).default_chain))


class Recipe(Settings):
    """A model offers `depth` candidates that the rules allow, and the re-rankers pick k of them.

    It takes the keys of a pipeline file, and prints as the lines of one.

    Example:
        >>> recipe = Recipe(model={"type": "ease"}, rerank=[{"type": "fair", "p": 0.5}])
        >>> print(recipe.but(k=20))
        model: {type: ease}
        rerank:
          - {type: fair, p: 0.5}
        k: 20
    """

    model: AnyModel = Field(default_factory=lambda: Model.parse({"type": "als"}))
    """The model that scores items for each user. By default it is `als`."""
    rerank: AnyChain = Field(default_factory=_default_chain)
    """Up to 8 re-rankers, which are applied in order; `[]` for none. The run measures the lists
    after each. By default, the chain is `eqnet` and then `fair`. With the model `svd`, that
    `eqnet` has `lambda: 5000`."""
    k: int = Field(10, ge=1, le=limits.MAX_K, strict=True)
    """The length of a list."""
    depth: int = Field(200, ge=1, le=limits.MAX_DEPTH, strict=True)
    """How many candidates the model gives the re-rankers for each user. It gives at least `k`."""
    rules: Rules = Rules()
    """What a list may hold: blocks, caps, pins, boosts, new items and the fallback."""
    guarantees: Guarantees = Guarantees()
    """What all the lists together must hold: a coverage, and floors and ceilings on exposure."""

    def but(self, **changes: Any) -> "Recipe":
        """Returns a copy with some settings changed. That of a `Pipeline` is a plain recipe.

        Args:
            **changes: New values for `model`, `rerank`, `k`, `depth`, `rules` or `guarantees`.
        """
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields} | changes)

    def on(self, date: dt.date) -> "Recipe":
        """Returns the recipe with the rules that are in force on that date."""
        return self.but(rules=self.rules.on(date))

    def without_merchandising(self) -> "Recipe":
        """Returns the recipe with the same candidates, and no merchandising rule or guarantee."""
        rules = self.rules.without(lambda rule: rule.is_merchandising)
        return self.but(rules=rules, guarantees=Guarantees())

    def without_guarantees(self) -> "Recipe":
        return self.but(guarantees=Guarantees())

    @property
    def places_untrained_items(self) -> bool:
        """Whether a list may get items of the items file that have no events."""
        return self.rules.places_untrained_items or self.guarantees.places_untrained_items

    @property
    def candidate_depth(self) -> int:
        return max(self.depth, self.k)

    def top_level_models(self) -> list[Model]:
        """Returns its model, and those that its re-rankers need."""
        return [self.model, *(model for step in self.rerank for model in step.needs().models)]

    def models(self) -> list[Model]:
        """Returns every model that must be fitted for it, the parts of other models too."""
        return [part for model in self.top_level_models() for part in model.parts()]

    def inputs(self) -> set[HistoryContent]:
        """Returns what its models read of the events, which the folds' histories must hold."""
        models = self.models()
        inputs: set[HistoryContent] = {model.input for model in models}
        if any(model.reads_types for model in models):
            inputs |= {"times", "types"}
        return inputs | {"times"} if any(model.reads_times for model in models) else inputs

    def signals(self) -> set[Signal]:
        """Returns the measures of popularity that its re-rankers read."""
        return {signal for step in self.rerank for signal in step.needs().signals}

    def has_budget(self) -> bool:
        """Whether a re-ranker's strength has to be found on a validation fold."""
        return any(step.has_budget() for step in self.rerank)

    def __str__(self) -> str:
        return as_yaml_lines(self.but(), always=("model", "rerank"))

    def _repr_markdown_(self) -> str:
        """How a notebook shows it. The indent makes a block of code that no id can break out of."""
        return "\n".join(f"    {line}" for line in str(self).splitlines())

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        check_steps(self.rerank, self.k)
        self.rules.check(self.model, self.k)
        return self


def step_by_step(recipe: Recipe) -> dict[str, Recipe]:
    """Returns the recipe cut off after each step, under the labels "base", "1_eqnet" and so on.

    The merchandising rules are a step of their own, such as "3_rules", and so are the guarantees.
    """
    plain = recipe.without_merchandising()
    steps = {BASE: plain.but(rerank=())}
    for number, step in enumerate(recipe.rerank, 1):
        steps[f"{number}_{step.short_name}"] = plain.but(rerank=recipe.rerank[:number])
    if recipe.rules.has_merchandising:
        steps[f"{len(steps)}_rules"] = recipe.without_guarantees()
    if recipe.guarantees:
        steps[f"{len(steps)}_guarantees"] = recipe.but()
    return steps


class RerankSettings(Settings):
    """The settings of `evenhand rerank` and `api.rerank`, which re-rank a caller's candidates."""

    steps: AnyChain
    """The re-rankers, in order."""
    k: int = Field(ge=1, le=limits.MAX_K)
    """The length of a list."""
    head_share: Share
    """The share of the items that are not long tail."""

    @model_validator(mode="after")
    def _needs_only_the_candidates(self) -> Self:
        check_steps(self.steps, self.k)
        for step in self.steps:
            if step.needs().models:
                raise ValueError(f"{step.type} trains a model, so it runs only in a pipeline")
        return self
