"""What a comparison says of a pick: why it was picked, and the lines that select it."""

import math
from collections.abc import Sequence
from typing import Any

import yaml

from evenhand.config.base import Settings
from evenhand.config.models import ModelSettings
from evenhand.config.rerank import Steps
from evenhand.metrics.evaluation import Evaluation
from evenhand.report.glossary import change
from evenhand.report.names import chain_name
from evenhand.rerank.study import Point

# Said even at their defaults, because they tell one method from another.
ALWAYS = ("type", "signal")


def why_picked(
    ladder: Sequence[Point], point: Point, is_within: bool, validation: Evaluation, budget: float
) -> str:
    """`ladder` is the method from weak to strong, and `point` its pick or else its weakest."""
    allowed = f"{budget * 100:g}% of nDCG on validation data"

    def cost(point: Point) -> str:
        found = validation.relative_change(point.label)
        return f"{change(found.estimate)} ± {found.standard_error:.1%}" if found else ""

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


def pipeline_lines(model: ModelSettings, steps: Steps) -> str:
    """The `model` and `rerank` sections that give these settings, without their defaults."""
    chain = "".join(f"\n  - {_one_line(step)}" for step in steps) or " []"
    return f"model: {_one_line(model)}\nrerank:{chain}"


def _one_line(settings: Settings) -> str:
    text = yaml.safe_dump(
        _plain(settings),
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return text.strip()


def _plain(value: Any) -> Any:
    match value:
        case Settings():
            return {
                field.alias or name: _plain(getattr(value, name))
                for name, field in type(value).model_fields.items()
                if name in ALWAYS or getattr(value, name) != field.default
            }
        case tuple():
            return list(map(_plain, value))
        case float() if value.is_integer():
            return int(value)
    return value
