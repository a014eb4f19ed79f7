"""A line or point chart, laid out for `templates/chart.html` to draw as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from evenhand.report.glossary import HEADLINES, METRIC_TERMS, format_number

TICKS = 6


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    """Points of one `colour`, a class of the style sheet. With a name, it is in the legend."""

    name: str
    colour: str
    points: Sequence[Dot]
    style: Literal["line", "dashed", "dots", "rings", "dotted-line", "band"] = "line"


@dataclass(frozen=True)
class Axis:
    title: str
    kind: Literal["format_number", "percent", "log"] = "number"
    # Prints a tick, where a plain number will not do.
    show: Callable[[float], str] | None = None
    least_step: float = 0

    @staticmethod
    def of(metric: str, users: str) -> "Axis":
        """The axis of a metric of exposure, which depends on whose lists are counted."""
        title = f"{HEADLINES[metric]}, {users}"
        return Axis(title, "percent" if METRIC_TERMS[metric].is_share else "number")


@dataclass(frozen=True)
class Scale:
    ticks: dict[float, str]
    low: float
    high: float
    log: bool

    @staticmethod
    def fitting(values: Sequence[float], axis: Axis) -> "Scale":
        log = axis.kind == "log"
        low, high = (math.log10(end) if log else end for end in (min(values), max(values)))
        margin = 0.04 * ((high - low) or axis.least_step or abs(high) or 1)
        low, high = low - margin, high + margin
        rough = max((high - low) / TICKS, 1 if log else axis.least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        ticks = {}
        for multiple in range(math.ceil(low / step), math.floor(high / step) + 1):
            value = 10 ** (multiple * step) if log else multiple * step
            ticks[value] = axis.show(value) if axis.show else _tick(value, step, axis)
        return Scale(ticks, low, high, log)

    def __call__(self, value: float, start: float, end: float) -> float:
        share = ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return round(start + share * (end - start), 1)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Sequence[Series]
    # Named lines across the chart, at these values of x and of y.
    x_marks: dict[str, float] = field(default_factory=dict)
    y_marks: dict[str, float] = field(default_factory=dict)

    @cached_property
    def points(self) -> list[Dot]:
        return [point for series in self.series for point in series.points]

    @cached_property
    def across(self) -> Scale:
        return Scale.fitting([*(point.x for point in self.points), *self.x_marks.values()], self.x)

    @cached_property
    def up(self) -> Scale:
        values = [y for point in self.points for y in (point.y, *(point.interval or ()))]
        return Scale.fitting([*values, *self.y_marks.values()], self.y)


def _tick(value: float, step: float, axis: Axis) -> str:
    if axis.kind == "log":
        return f"{value:,.0f}" if value >= 1 else f"{value:g}"
    percent = axis.kind == "percent"
    decimals = max(0, -math.floor(math.log10(step) + 1e-9) - 2 * percent)
    return format_number(value, f"z,.{decimals}{'%' if percent else 'f'}")
