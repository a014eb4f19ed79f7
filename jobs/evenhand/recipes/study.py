"""The points of a comparison, and the one of each method that validation data speaks for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.config.compare import Method
from evenhand.config.models import Model
from evenhand.config.rerank import Chain, Reranker
from evenhand.config.wording import describe
from evenhand.metrics.evaluation import Evaluation
from evenhand.recipes.budget import cautious_losses


@dataclass(frozen=True)
class Point:
    """One model's lists after one chain. A model's base lists have no method and no steps."""

    label: str
    base: str
    model: Model
    method: str = "base"
    steps: Chain = ()
    swept: Reranker | None = None

    @property
    def chain(self) -> str:
        return " + ".join(map(describe, self.steps)) or "base"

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


def points_of(number: int, model: Model, methods: Sequence[Method]) -> list[Point]:
    """One model's points: its base lists first, then each method from weak to strong."""
    base = f"model_{number}"
    return [Point(base, base, model)] + [
        Point(f"{base}_{row}_{rung}", base, model, method.name, steps, steps[method.swept])
        for row, method in enumerate(methods)
        for rung, steps in enumerate(method.chains)
    ]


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
