"""A line or point chart, laid out for `templates/chart.html` to draw as SVG.

The report's charts. Each function gives those of one section, or none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import POPULAR, SKYLINE
from evenhand.recommend.budget import Budget
from evenhand.report.wording import (
    HEADLINES,
    METRIC_TERMS,
    format_change,
    format_number,
    setting_name,
)

if TYPE_CHECKING:
    from evenhand.report.content import Report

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


PALETTE = [f"hue-{number}" for number in range(8)]


def colours(report: Report, evaluation: Evaluation) -> dict[str, str]:
    """Each label's colour, all over the page. In a comparison, that is its method's."""
    methods = zip(report.methods.values(), cycle(PALETTE))
    of_methods = {label: colour for labels, colour in methods for label in labels}
    fixed = {label: label for label in (*report.impersonal, SKYLINE)}
    labels = [label for label in evaluation.metrics if label not in report.impersonal[1:]]
    own = dict(zip(labels, cycle(PALETTE[1:]))) | {report.after: PALETTE[0]}
    bases = dict.fromkeys([report.before, *evaluation.baselines.values()], "base")
    return own | of_methods | bases | fixed


def trade_offs(report: Report, evaluation: Evaluation) -> list[Chart]:
    series_of = _methods if report.methods else _sets
    accuracy = Axis(f"Accuracy (nDCG at {evaluation.k})")
    charts = [
        Chart(Axis.of(metric, "test users"), accuracy, series_of(report, evaluation, metric))
        for metric in ("coverage", "aplt", "arp", "aclt")
    ]
    return [chart for chart in charts if chart.points]


def _sets(report: Report, evaluation: Evaluation, metric: str) -> list[Series]:
    """A dot for each set of lists, joined in the order of the chain."""
    colour, points = colours(report, evaluation), _points(report, evaluation, metric)
    chain = [points[label] for label in report.chain if label in points]
    # Far below the chain, Popular or Trending would squeeze its steps into a corner.
    for label in report.impersonal:
        if len(chain) > 1 and label in points and points[label].y < min(x.y for x in chain):
            del points[label]
    series = [Series("", "popular", chain)]
    for label, point in points.items():
        dot = point._replace(interval=None) if label in report.impersonal else point
        series.append(Series(report.called(label), colour[label], [dot], "dots"))
    return series


def _methods(report: Report, evaluation: Evaluation, metric: str) -> list[Series]:
    """A line for each method. Other lists appear only if they are as accurate as some point."""
    points = _points(report, evaluation, metric)

    def dots(labels: list[str]) -> list[Dot]:
        return [points[label]._replace(interval=None) for label in labels if label in points]

    series = [
        Series(name, hue, dots(labels), "dotted-line")
        for (name, labels), hue in zip(report.methods.items(), cycle(PALETTE))
    ]
    lowest = min((point.y for line in series for point in line.points), default=0)
    rivals = [x for x, point in points.items() if point.y >= lowest and x != report.before]
    models = [x for x in rivals if x not in (*report.impersonal, *evaluation.baselines)]
    series += [
        *(Series(report.called(x), x, dots([x]), "dots") for x in report.impersonal if x in rivals),
        Series("Other models", PALETTE[-1], dots(models), "dots"),
        Series(report.called(report.before), "base", dots([report.before]), "dots"),
        Series("Picked", "base", dots([x.label for x in report.choices if x.is_picked]), "rings"),
    ]
    own = [x.label for x in report.choices if x.is_own]
    series.append(Series("The file's own recipe", "skyline", dots(own), "dots"))
    if report.after != report.before and report.after in points:
        colour = colours(report, evaluation)[report.after]
        series.append(Series(report.called(report.after), colour, [points[report.after]], "dots"))
    return series


def _points(report: Report, evaluation: Evaluation, metric: str) -> dict[str, Dot]:
    labels = [x for x, found in evaluation.metrics.items() if metric in found and x != SKYLINE]
    return {label: _measured(report, evaluation, label, metric) for label in labels}


def _measured(report: Report, evaluation: Evaluation, label: str, metric: str) -> Dot:
    found, term = evaluation.metrics[label], METRIC_TERMS[metric]
    tip = (
        f"{report.called(label)}: nDCG {found['ndcg']:.4f}, {term.name} {term.show(found[metric])}"
    )
    interval = None
    if changes := evaluation.changes.get(label):
        moved = changes["ndcg"].absolute
        start = found["ndcg"] - moved.estimate
        interval = start + moved.low, start + moved.high
    return Dot(found[metric], found["ndcg"], tip, interval)


def budget_curves(budget: Budget) -> list[Chart]:
    def curve(metric: str) -> Chart:
        tried = [point for point in budget.curve if metric in point.metrics]
        measured, smooth = [], []
        for point in tried:
            x, moved = point.metrics[metric], point.ndcg_change
            setting = (
                "off" if point.strength is None else setting_name(budget.setting, point.strength)
            )
            tip = f"{setting}: nDCG {format_change(moved.estimate)}, {METRIC_TERMS[metric].show(x)}"
            measured.append(Dot(x, moved.estimate, tip, (moved.low, moved.high)))
            smooth.append(Dot(x, point.smoothed_change))
        series = [
            Series("95% interval", PALETTE[0], measured, "band"),
            Series("Smoothed", PALETTE[0], smooth),
            Series(
                "Strengths tried", "popular", [x._replace(interval=None) for x in measured], "dots"
            ),
        ]
        rungs = sorted(
            (p.strength, at) for p, at in zip(tried, smooth, strict=True) if p.strength is not None
        )
        if budget.strength is not None and rungs:
            strengths, xs, ys = np.array([(strength, at.x, at.y) for strength, at in rungs]).T
            x, y = (float(np.interp(budget.strength, strengths, values)) for values in (xs, ys))
            chosen = f"Chosen: {setting_name(budget.setting, budget.strength)}"
            series.append(Series(chosen, PALETTE[1], [Dot(x, y, chosen)], "dots"))
        y_axis = Axis("Change in accuracy (nDCG) on validation events", "percent")
        x_axis = Axis.of(metric, "validation users")
        return Chart(x_axis, y_axis, series, y_marks={"Budget": -budget.max_ndcg_loss})

    return [chart for chart in map(curve, ("coverage", "aplt")) if chart.points]


def exposure_curves(report: Report, evaluation: Evaluation) -> list[Chart]:
    curves, colour = evaluation.curves, colours(report, evaluation)
    labels = [x for x in dict.fromkeys([POPULAR, *report.pair, SKYLINE]) if x in curves.exposure]
    if not labels:
        return []

    def running(shares: list[float]) -> list[Dot]:
        return list(map(Dot, curves.ranks, shares))

    # Left of here every curve is zero, which with low coverage would be most of the chart.
    shown = 1 + max(np.count_nonzero(curves.popi[label]) for label in labels)

    def popi(label: str) -> list[Dot]:
        places = [1 - rank / evaluation.catalogue_items for rank in (0, *curves.ranks[:shown])]
        return list(map(Dot, places, [1.0, *curves.popi[label]]))

    exposure = Chart(
        Axis("Items, most popular first", "log"),
        Axis("Share of all recommendations that go to these items", "percent"),
        [Series(report.called_in_pair(x), colour[x], running(curves.exposure[x])) for x in labels]
        + [Series("What users did in training", "popular", running(curves.training), "dashed")],
        x_marks={"long tail →": evaluation.head_items},
    )
    return [
        exposure,
        Chart(
            Axis("Items, least recommended first", "percent"),
            Axis("PopI curve: running share of recommended items' popularity", "percent"),
            [Series(report.called_in_pair(x), colour[x], popi(x)) for x in labels],
        ),
    ]
