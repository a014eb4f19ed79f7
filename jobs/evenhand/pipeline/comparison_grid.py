"""The points of a comparison, and the one of each method that validation data speaks for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.config.compare import Method
from evenhand.metrics.evaluation import Evaluation
from evenhand.models.base import Model
from evenhand.recommend.budget import cautious_losses
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.chain import Chain
from evenhand.settings import describe

# The methods of the points that no entry of the grid gives.
RULES_ONLY, OWN_CHAIN = "rules", "own"


@dataclass(frozen=True)
class Point:
    """One model's lists after one chain and the rules. Its base lists have neither, as in a run."""

    label: str
    base: str
    model: Model
    method: str = "base"
    steps: Chain = ()
    swept: Reranker | None = None

    @property
    def is_base(self) -> bool:
        return self.label == self.base

    def recipe(self, pipeline: Recipe) -> Recipe:
        """The recipe of its lists, with the rest of its settings from the pipeline's."""
        recipe = pipeline.but(model=self.model, rerank=self.steps)
        return recipe.without_list_rules() if self.is_base else recipe

    @property
    def chain(self) -> str:
        return " + ".join(map(describe, self.steps)) or self.method

    @property
    def strength(self) -> float | None:
        return (
            self.swept.strength if self.swept and isinstance(self.swept.strength, float) else None
        )


@dataclass(frozen=True)
class Pick:
    """The point that a comparison recommends for one method."""

    point: Point
    # If not, even the method's weakest setting loses too much, and `point` is that one.
    within_budget: bool


def points_of(
    number: int, model: Model, methods: Sequence[Method], has_rules: bool = False
) -> list[Point]:
    """One model's points: its base lists first, then each method from weak to strong.

    Where rules arrange the lists, those that have only the rules follow the base lists.
    """
    base = f"model_{number}"
    ruled = [Point(f"{base}_{RULES_ONLY}", base, model, RULES_ONLY)] if has_rules else []
    return [Point(base, base, model), *ruled] + [
        Point(f"{base}_{row}_{rung}", base, model, method.name, steps, steps[method.swept])
        for row, method in enumerate(methods)
        for rung, steps in enumerate(method.chains)
    ]


def point_for(chain: Chain, points: Sequence[Point]) -> Point:
    """The one among a model's `points` that has this chain and the rules, or else a new point."""
    base = points[0]
    new = Point(f"{base.label}_{OWN_CHAIN}", base.label, base.model, OWN_CHAIN, chain)
    return next((point for point in reversed(points) if point.steps == chain), new)


def by_method(points: Iterable[Point]) -> dict[str, list[Point]]:
    methods: dict[str, list[Point]] = {}
    for point in points:
        if point.steps:
            methods.setdefault(point.method, []).append(point)
    return methods


def picks(points: Sequence[Point], validation: Evaluation, max_ndcg_loss: float) -> list[Pick]:
    """For each method among one model's `points`, the strongest that stays within the budget."""

    def pick(ladder: list[Point]) -> Pick:
        # If the base scores zero there are no changes, and nothing shows that a strength is safe.
        changes = [change for x in ladder if (change := validation.relative_change(x.label))]
        within = np.count_nonzero(cautious_losses(changes) <= max_ndcg_loss) if changes else 0
        return Pick(ladder[max(within - 1, 0)], bool(within))

    return [pick(ladder) for ladder in by_method(points).values()]
