"""The grid of a comparison, and how each method's strength is picked.

A *point* of the grid is one model with one chain. A *method* is a set of chains that differ only in
one step's strength, and its *ladder* is those chains from weak to strong.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.config.compare import Method
from evenhand.metrics.evaluation import Evaluation
from evenhand.models.base import Model
from evenhand.recommend.budget import (
    cautious_losses,
)
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain
from evenhand.report.wording import (
    chain_name,
    format_change,
)
from evenhand.settings import describe

# The methods of the points that the grid does not list: the rules alone, and the file's own chain.
RULES_ONLY, OWN_CHAIN = "rules", "own"


@dataclass(frozen=True)
class Point:
    """One model's lists after one chain and the rules. Its base lists have neither, as in a run."""

    label: str
    # The label of the same model's base lists.
    base: str
    model: Model
    method: str = "base"
    steps: Chain = ()
    # The step whose strength varies along the method's ladder.
    swept: Reranker | None = None

    @property
    def is_base(self) -> bool:
        return self.label == self.base

    def recipe(self, file_recipe: Recipe) -> Recipe:
        """Returns the recipe of its lists, with the other settings from the pipeline file."""
        recipe = file_recipe.but(model=self.model, rerank=self.steps).without_guarantees()
        return recipe.without_merchandising() if self.is_base else recipe

    @property
    def chain(self) -> str:
        return " + ".join(map(describe, self.steps)) or self.method

    @property
    def strength(self) -> float | None:
        return numeric_strength(self.swept) if self.swept else None


@dataclass(frozen=True)
class Pick:
    """The point that a comparison picks for one method."""

    point: Point
    # If not, even the method's weakest setting loses too much, and `point` is that one.
    within_budget: bool


def points_of(
    number: int, model: Model, methods: Sequence[Method], has_rules: bool = False
) -> list[Point]:
    """Returns the points of the grid's model of that number: its base lists, then each ladder.

    If rules arrange the lists, a point with only those rules follows the base lists.
    """
    base = f"model_{number}"
    rules_only = [Point(f"{base}_{RULES_ONLY}", base, model, RULES_ONLY)] if has_rules else []
    return [Point(base, base, model), *rules_only] + [
        Point(f"{base}_{row}_{rung}", base, model, method.name, steps, steps[method.swept])
        for row, method in enumerate(methods)
        for rung, steps in enumerate(method.chains)
    ]


def point_for(chain: Chain, points: Sequence[Point]) -> Point:
    """Returns the one of a model's points that has this chain and the rules, or else a new one."""
    base = points[0]
    new = Point(f"{base.label}_{OWN_CHAIN}", base.label, base.model, OWN_CHAIN, chain)
    return next((point for point in reversed(points) if point.steps == chain), new)


def ladders(points: Iterable[Point]) -> dict[str, list[Point]]:
    """Groups one model's re-ranked points by their method."""
    by_method: dict[str, list[Point]] = {}
    for point in points:
        if point.steps:
            by_method.setdefault(point.method, []).append(point)
    return by_method


def pick_strengths(
    points: Sequence[Point], validation: Evaluation, max_ndcg_loss: float
) -> list[Pick]:
    """Picks each method's strongest point whose loss, plus one standard error, is within budget."""

    def pick(ladder: list[Point]) -> Pick:
        # If the base scores zero there are no changes, and nothing shows that a strength is safe.
        changes = list(filter(None, (validation.relative_change(point.label) for point in ladder)))
        within = np.count_nonzero(cautious_losses(changes) <= max_ndcg_loss) if changes else 0
        return Pick(ladder[max(within - 1, 0)], bool(within))

    return [pick(ladder) for ladder in ladders(points).values()]


def why_picked(
    ladder: Sequence[Point], point: Point, is_within: bool, validation: Evaluation, budget: float
) -> str:
    """Says why `point` is its method's pick, or why the method has none within the budget."""
    allowed = f"{budget * 100:g}% of nDCG on validation data"

    def cost(point: Point) -> str:
        change = validation.relative_change(point.label)
        return f"{format_change(change.estimate)} ± {change.standard_error:.1%}" if change else ""

    if not cost(point):
        return "The model has no hit on validation data, so no setting can be shown to be safe."
    if not is_within:
        return f"Even the weakest setting tried is not safely within {allowed}: {cost(point)}."
    if len(ladder) == 1:
        return f"It is the only setting tried, and stays within {allowed}."
    if point == ladder[-1]:
        return f"It is the strongest of the {len(ladder)} settings tried, and is within {allowed}."
    stronger = ladder[ladder.index(point) + 1]
    return (
        f"Of {len(ladder)} settings, it is the strongest within {allowed}. The next, "
        f"{chain_name(stronger.steps)}, is not safely within that: {cost(stronger)}."
    )


def numeric_strength(step: Reranker) -> float | None:
    """Returns the step's strength, unless that is no single number, as FA*IR's shares by group."""
    return step.strength if isinstance(step.strength, int | float) else None
