"""Says why a comparison picked a setting."""

from collections.abc import Sequence

from evenhand.metrics.evaluation import Evaluation
from evenhand.pipeline.comparison_grid import Point
from evenhand.report.glossary import format_change
from evenhand.report.wording import chain_name


def why_picked(
    ladder: Sequence[Point], point: Point, is_within: bool, validation: Evaluation, budget: float
) -> str:
    """Says why `point` is its method's pick, or why the method has none.

    `ladder` is the method's settings from weak to strong. Without a pick, `point` is the weakest.
    """
    allowed = f"{budget * 100:g}% of nDCG on validation data"

    def cost(point: Point) -> str:
        found = validation.relative_change(point.label)
        return f"{format_change(found.estimate)} ± {found.standard_error:.1%}" if found else ""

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
