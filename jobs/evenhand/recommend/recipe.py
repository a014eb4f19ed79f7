"""A recipe: all that decides which lists come of a fold.

Splits a recipe into its steps. It needs no Spark, so that stages' results can import it.
"""

import datetime as dt
from typing import Any, Self

from pydantic import Field, model_validator

from evenhand import limits
from evenhand.dataset.settings import HistoryContent, Signal
from evenhand.metrics.list_stats import BASE
from evenhand.models.base import AnyModel, Model
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import AnyChain, Chain, check_steps
from evenhand.recommend.rules.settings import ARRANGING, Rules
from evenhand.settings import Settings, Share, as_lines


def _default_chain(earlier: dict[str, Any]) -> Chain:
    return tuple(map(Reranker.parse, earlier.get("model", Model).default_chain))


class Recipe(Settings):
    """A model proposes `depth` candidates that the rules allow, and the chain picks k of them.

    It prints as the lines of a pipeline file.
    """

    model: AnyModel = Field(default_factory=lambda: Model.parse({"type": "als"}))
    rerank: AnyChain = Field(default_factory=_default_chain)
    k: int = Field(10, ge=1, le=limits.MAX_K, strict=True)
    depth: int = Field(200, ge=1, le=limits.MAX_DEPTH, strict=True)
    rules: Rules = Rules()

    @property
    def candidate_depth(self) -> int:
        return max(self.depth, self.k)

    def but(self, **changes: Any) -> "Recipe":
        """A plain recipe with these settings changed."""
        return Recipe(**{name: getattr(self, name) for name in Recipe.model_fields} | changes)

    def on(self, date: dt.date) -> "Recipe":
        """A plain recipe with the rules that are in force on that date."""
        return self.but(rules=self.rules.on(date))

    def without_list_rules(self) -> "Recipe":
        """A plain recipe with the same candidates, and no rule that arranges its lists."""
        kept = {name: rule for name, rule in self.rules if name not in ARRANGING}
        return self.but(rules=Rules(**kept))

    def top_level_models(self) -> list[Model]:
        """Its own model, and those that its steps need."""
        return [self.model, *(model for step in self.rerank for model in step.needs().models)]

    def models(self) -> list[Model]:
        """Every model that must be fitted for it, the parts of other models too."""
        return [part for model in self.top_level_models() for part in model.parts()]

    def inputs(self) -> set[HistoryContent]:
        """What its models read of the events."""
        models = self.models()
        inputs: set[HistoryContent] = {model.input for model in models}
        return inputs | {"times"} if any(model.reads_times for model in models) else inputs

    def signals(self) -> set[Signal]:
        return {signal for step in self.rerank for signal in step.needs().signals}

    def has_budget(self) -> bool:
        """Whether it has a choice to make on a validation fold."""
        return any(step.has_budget() for step in self.rerank)

    def __str__(self) -> str:
        return as_lines(self.but(), always=("model", "rerank"))

    def _repr_markdown_(self) -> str:
        """How a notebook shows it. The indent makes a block of code that no id can break out of."""
        return "\n".join(f"    {line}" for line in str(self).splitlines())

    @model_validator(mode="after")
    def _steps_can_serve_k(self) -> Self:
        check_steps(self.rerank, self.k)
        self.rules.check_length(self.k)
        return self

    @model_validator(mode="after")
    def _allows_the_repeats_it_needs(self) -> Self:
        self.rules.check(self.model)
        return self


class RerankSettings(Settings):
    """What `evenhand rerank` and its Python function are asked to do."""

    steps: AnyChain
    k: int = Field(ge=1, le=limits.MAX_K)
    head_share: Share

    @model_validator(mode="after")
    def _needs_only_the_candidates(self) -> Self:
        check_steps(self.steps, self.k)
        for step in self.steps:
            if step.needs().models:
                raise ValueError(f"{step.type} trains a model, so it runs only in a pipeline")
        return self


def step_by_step(recipe: Recipe) -> dict[str, Recipe]:
    """The recipe cut off after each step of its chain, labelled `base`, `1_eqnet` and so on.

    Rules that arrange the lists are a last step of their own, such as `3_rules`.
    """
    labels = [BASE, *(f"{n}_{step.short_name}" for n, step in enumerate(recipe.rerank, 1))]
    steps = {
        x: recipe.without_list_rules().but(rerank=recipe.rerank[:n]) for n, x in enumerate(labels)
    }
    return steps | ({f"{len(labels)}_rules": recipe.but()} if recipe.rules.arranges_lists else {})
