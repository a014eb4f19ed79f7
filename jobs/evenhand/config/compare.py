"""The grid that `evenhand compare` runs. A list in place of a value tries each of its entries."""

from itertools import product
from math import prod
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from evenhand import limits
from evenhand.models.base import AnyModel, Model
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import AnyChain, Chain
from evenhand.settings import Settings, Share, describe

MAX_POINTS = 500
TOO_MANY = f"a comparison is limited to {MAX_POINTS} combinations of model and chain"


class Method(NamedTuple):
    """Chains that differ only in the strength of one step, from weak to strong.

    `swept` is the position of that step.
    """

    name: str
    swept: int
    chains: list[Chain]


def _variants(node: Any) -> list[Any]:
    """Every way to pick one entry from each list in a section, however deeply it is nested."""
    if isinstance(node, dict):
        # A hybrid's `models` is the one setting that is itself a list.
        choices = [
            _sequences(value) if name == "models" else _variants(value)
            for name, value in node.items()
        ]
        return [dict(zip(node, values, strict=True)) for values in _product(choices)]
    if isinstance(node, list | tuple):
        if not node:
            raise ValueError("a list of values to try is empty")
        return [variant for entry in node for variant in _variants(entry)]
    return [node]


def _sequences(entries: Any) -> list[Any]:
    """Every way to pick one variant for each entry of a sequence, such as a chain."""
    if not isinstance(entries, list | tuple):
        return [entries]
    return _product([_variants(entry) for entry in entries])


def _product(choices: list[list[Any]]) -> list[tuple[Any, ...]]:
    if prod(map(len, choices)) > MAX_POINTS:
        raise ValueError(TOO_MANY)
    return list(product(*choices))


def _model_grid(entry: Any) -> list[Any]:
    return list(map(TypeAdapter(AnyModel).validate_python, _variants(entry)))


def _chain_grid(entry: Any) -> list[Any]:
    """The chains of one entry: a step, a chain, or the list of chains in a saved config."""
    steps = entry if isinstance(entry, list | tuple) else [entry]
    expanded = steps and all(isinstance(step, list | tuple) for step in steps)
    return list(
        map(TypeAdapter(AnyChain).validate_python, steps if expanded else _sequences(steps))
    )


def _every_method() -> tuple[tuple[Chain, ...], ...]:
    """The default grid, to which each built-in re-ranker adds its own entries."""
    entries = (
        {"type": name, **entry}
        for name, kind in zip(Reranker.built_in, Reranker.built_in_classes(), strict=True)
        for entry in kind.compared()
    )
    return tuple(tuple(_chain_grid(entry)) for entry in entries)


class CompareSettings(Settings):
    """A grid in which every model meets every chain, up to 500 combinations.

    A list in place of any value tries each of its entries, so a setting cannot itself be a list.
    The pipeline's own model and chain are always added.
    """

    models: tuple[Annotated[tuple[AnyModel, ...], BeforeValidator(_model_grid)], ...] = ()
    """Further models, as in `[{type: als, factors: [16, 32]}]`."""
    rerank: tuple[Annotated[tuple[AnyChain, ...], BeforeValidator(_chain_grid)], ...] = Field(
        default_factory=_every_method
    )
    """Re-rankers, or lists of them for chains. By default, every built-in method but `by_model`
    at a range of strengths. `[]` compares models only."""
    max_ndcg_loss: Share = 0.05
    """The share of nDCG within which each method's strongest setting is picked."""
    cutoffs: int = Field(1, ge=1, le=limits.MAX_CUTOFFS, strict=True)
    """Above 1 the comparison is a backtest, as with `--cutoffs`. It tests on this many held-out
    periods in a row, and pools them. Settings are picked on as many periods before those, or on all
    that the log has. It needs a split by time, and takes about this many times as long."""

    def all_models(self) -> list[Model]:
        """The grid's distinct models."""
        return list({model.key: model for grid in self.models for model in grid}.values())

    def models_with(self, pipeline_model: Model) -> list[Model]:
        """The grid's models, followed by the pipeline's own unless it is one of them."""
        return list({model.key: model for model in (*self.all_models(), pipeline_model)}.values())

    def recipes(self, base: Recipe) -> list[Recipe]:
        """Each model with each chain, and with none."""
        chains = [(), *(chain for grid in self.rerank for chain in grid)]
        models = self.models_with(base.model)
        return [base.but(model=model, rerank=chain) for model in models for chain in chains]

    def all_steps(self) -> list[Reranker]:
        """Every re-ranker of every chain."""
        return [step for grid in self.rerank for steps in grid for step in steps]

    def methods(self) -> list[Method]:
        """Groups the chains that differ only in one strength."""
        by_name: dict[str, tuple[int, dict[Any, Chain]]] = {}
        for grid in self.rerank:
            for steps in filter(None, grid):
                swept = _swept(grid)
                name = " + ".join(
                    describe(
                        step, omit=step.strength_name if at == swept and _is_number(step) else ""
                    )
                    for at, step in enumerate(steps)
                )
                by_name.setdefault(name, (swept, {}))[1][_strength_order(steps[swept])] = steps
        return [
            Method(name, swept, [chains[order] for order in sorted(chains)])
            for name, (swept, chains) in by_name.items()
        ]

    @model_validator(mode="after")
    def _is_a_grid_of_fixed_chains(self) -> Self:
        if any(step.has_budget() for step in self.all_steps()):
            raise ValueError(
                "its steps take lists of strengths; the budget is compare.max_ndcg_loss"
            )
        chains = sum(len(grid) for grid in self.rerank)
        if max(len(self.all_models()), 1) * (1 + chains) > MAX_POINTS:
            raise ValueError(TOO_MANY)
        return self


def _swept(grid: tuple[Chain, ...]) -> int:
    """The position of the last step that takes several strengths in the grid, or else 0."""
    varies = [
        any(step.strength != same[0].strength for step in same) for same in zip(*grid, strict=False)
    ]
    return max((position for position, does in enumerate(varies) if does), default=0)


def _is_number(step: Reranker) -> bool:
    return isinstance(step.strength, int | float)


def _strength_order(step: Reranker) -> float:
    """A sort key that rises as the step gets stronger, whichever way its setting runs."""
    direction = -1 if step.ladder and step.ladder[0] > step.ladder[-1] else 1
    return direction * step.strength if _is_number(step) else 0
