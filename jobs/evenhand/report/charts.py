"""The report's charts, laid out for `templates/chart.html` to draw as SVG.

First come the parts of any chart, and then a function for each section of the page.
"""

import datetime as dt
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import Literal, NamedTuple

import numpy as np

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import BASE, LAST_STEP, POPULAR, SKYLINE
from evenhand.recommend.budget import Budget
from evenhand.report.comparisons import MoneyPoint
from evenhand.report.content import Report
from evenhand.report.guarantees import QUANTILES, GuaranteeCost, ValueTable, format_loss
from evenhand.report.over_time import LIVE, OVER_TIME_EXPOSURE, ChangeMarker, RunFigures
from evenhand.report.wording import (
    FINAL_LISTS,
    METRIC_TERMS,
    METRIC_TITLES,
    MODEL_ALONE,
    format_change,
    format_number,
    setting_name,
)

MAX_TICKS = 6
# A colour is a class of `templates/style.css`.
PALETTE = [f"hue-{number}" for number in range(8)]
GREY, BLACK, GOLD, RED = "popular", "base", "skyline", PALETTE[6]


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    # The ends of a whisker, or of a band, in y.
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    """Points of one colour. If it has a name, it is in the legend."""

    name: str
    colour: str
    points: Sequence[Dot]
    style: Literal["line", "dashed", "dots", "rings", "dotted-line", "band"] = "line"


@dataclass(frozen=True)
class Axis:
    title: str
    kind: Literal["number", "percent", "log"] = "number"
    # Prints a tick, where a plain number will not do.
    format_tick: Callable[[float], str] | None = None
    min_step: float = 0

    @staticmethod
    def of_exposure(metric: str, users: str) -> "Axis":
        """Exposure depends on whose lists are counted, so the title names those `users`."""
        title = f"{METRIC_TITLES[metric]}, {users}"
        return Axis(title, "percent" if METRIC_TERMS[metric].is_share else "number")

    def tick_text(self, value: float, step: float) -> str:
        if self.format_tick:
            return self.format_tick(value)
        if self.kind == "log":
            return f"{value:,.0f}" if value >= 1 else f"{value:g}"
        is_percent = self.kind == "percent"
        decimals = max(0, -math.floor(math.log10(step) + 1e-9) - 2 * is_percent)
        return format_number(value, f"z,.{decimals}{'%' if is_percent else 'f'}")


@dataclass(frozen=True)
class Scale:
    """Maps an axis's values to pixels. On a log scale, `low` and `high` are logarithms."""

    ticks: dict[float, str]
    low: float
    high: float
    is_log: bool

    @staticmethod
    def fitting(values: Sequence[float], axis: Axis) -> "Scale":
        """Returns a scale that holds `values`, with ticks 1, 2 or 5 times a power of ten apart."""
        is_log = axis.kind == "log"
        low, high = (math.log10(end) if is_log else end for end in (min(values), max(values)))
        margin = 0.04 * ((high - low) or axis.min_step or abs(high) or 1)
        low, high = low - margin, high + margin
        min_step = max((high - low) / MAX_TICKS, 1 if is_log else axis.min_step)
        power = 10 ** math.floor(math.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        ticks = {}
        for multiple in range(math.ceil(low / step), math.floor(high / step) + 1):
            value = 10 ** (multiple * step) if is_log else multiple * step
            ticks[value] = axis.tick_text(value, step)
        return Scale(ticks, low, high, is_log)

    def __call__(self, value: float, start: float, end: float) -> float:
        share = ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)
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
    def x_scale(self) -> Scale:
        return Scale.fitting([*(point.x for point in self.points), *self.x_marks.values()], self.x)

    @cached_property
    def y_scale(self) -> Scale:
        values = [y for point in self.points for y in (point.y, *(point.interval or ()))]
        return Scale.fitting([*values, *self.y_marks.values()], self.y)


def label_colours(report: Report, evaluation: Evaluation) -> dict[str, str]:
    """Returns each label's colour, all over the page. In a comparison, that is its method's."""
    labels = [label for label in evaluation.metrics if label not in report.baseline_labels]
    # Each line overrides those before it.
    colours = dict(zip(labels, cycle(PALETTE[1:]))) | {report.after: PALETTE[0]}
    for method_labels, colour in zip(report.methods.values(), cycle(PALETTE)):
        colours |= dict.fromkeys(method_labels, colour)
    colours |= dict.fromkeys([report.before, *evaluation.compared_with.values()], BLACK)
    return colours | {label: label for label in (*report.baseline_labels, SKYLINE)}


# The trade-off


def trade_off_charts(report: Report, evaluation: Evaluation) -> list[Chart]:
    """Returns accuracy against each of four measures of exposure."""
    series_of = _comparison_series if report.methods else _chain_series
    accuracy, charts = Axis(f"Accuracy (nDCG at {evaluation.k})"), []
    for metric in ("coverage", "aplt", "arp", "aclt"):
        points = {
            label: _trade_off_point(report, evaluation, label, metric)
            for label, metrics in evaluation.metrics.items()
            if metric in metrics and label != SKYLINE
        }
        series = series_of(report, evaluation, points)
        charts.append(Chart(Axis.of_exposure(metric, "test users"), accuracy, series))
    return [chart for chart in charts if chart.points]


def _trade_off_point(report: Report, evaluation: Evaluation, label: str, metric: str) -> Dot:
    metrics, term = evaluation.metrics[label], METRIC_TERMS[metric]
    exposure, ndcg = metrics[metric], metrics["ndcg"]
    interval = None
    if changes := evaluation.changes.get(label):
        change = changes["ndcg"].absolute
        ndcg_before = ndcg - change.estimate
        interval = ndcg_before + change.low, ndcg_before + change.high
    tip = f"{report.name_of(label)}: nDCG {ndcg:.4f}, {term.name} {term.show(exposure)}"
    return Dot(exposure, ndcg, tip, interval)


def _chain_series(report: Report, evaluation: Evaluation, points: dict[str, Dot]) -> list[Series]:
    """Returns a dot for each set of lists, and a line that joins the steps of the chain."""
    colours = label_colours(report, evaluation)
    chain = [points[label] for label in report.step_labels if label in points]
    series = [Series("", GREY, chain)]
    for label, point in points.items():
        if label not in report.baseline_labels:
            series.append(Series(report.name_of(label), colours[label], [point], "dots"))
        # Far below the chain, a baseline would squeeze its steps into a corner.
        elif len(chain) < 2 or point.y >= min(step.y for step in chain):
            dot = point._replace(interval=None)
            series.append(Series(report.name_of(label), colours[label], [dot], "dots"))
    return series


def _comparison_series(
    report: Report, evaluation: Evaluation, points: dict[str, Dot]
) -> list[Series]:
    """Returns a line for each method. Other lists appear if they are as accurate as some point."""

    def dots(labels: Sequence[str]) -> list[Dot]:
        return [points[label]._replace(interval=None) for label in labels if label in points]

    series = [
        Series(name, colour, dots(labels), "dotted-line")
        for (name, labels), colour in zip(report.methods.items(), cycle(PALETTE))
    ]
    lowest = min((point.y for line in series for point in line.points), default=0)
    shown = [label for label in points if points[label].y >= lowest and label != report.before]
    models = [
        label
        for label in shown
        if label not in (*report.baseline_labels, *evaluation.compared_with)
    ]
    picked = [choice.label for choice in report.picks if choice.is_picked]
    of_the_file = [choice.label for choice in report.picks if choice.is_from_file]
    series += [
        Series(report.name_of(label), label, dots([label]), "dots")
        for label in report.baseline_labels
        if label in shown
    ]
    series += [
        Series("Other models", PALETTE[-1], dots(models), "dots"),
        Series(report.name_of(report.before), BLACK, dots([report.before]), "dots"),
        Series("Picked", BLACK, dots(picked), "rings"),
        Series("The file's own recipe", GOLD, dots(of_the_file), "dots"),
    ]
    if report.after != report.before and report.after in points:
        colour = label_colours(report, evaluation)[report.after]
        series.append(Series(report.name_of(report.after), colour, [points[report.after]], "dots"))
    return series


# What the budget bought


def budget_charts(budget: Budget) -> list[Chart]:
    """Returns the change in accuracy at each strength, against coverage and against APLT."""
    charts = (_budget_chart(budget, metric) for metric in ("coverage", "aplt"))
    return [chart for chart in charts if chart.points]


def _budget_chart(budget: Budget, metric: str) -> Chart:
    measured, smoothed, by_strength = [], [], []
    for point in (point for point in budget.curve if metric in point.metrics):
        exposure, change, setting = point.metrics[metric], point.ndcg_change, "off"
        if point.strength is not None:
            setting = setting_name(budget.setting, point.strength)
            by_strength.append((point.strength, exposure, point.smoothed_change))
        shown_exposure = METRIC_TERMS[metric].show(exposure)
        tip = f"{setting}: nDCG {format_change(change.estimate)}, {shown_exposure}"
        measured.append(Dot(exposure, change.estimate, tip, (change.low, change.high)))
        smoothed.append(Dot(exposure, point.smoothed_change))
    tried = [dot._replace(interval=None) for dot in measured]
    series = [
        Series("95% interval", PALETTE[0], measured, "band"),
        Series("Smoothed", PALETTE[0], smoothed),
        Series("Strengths tried", GREY, tried, "dots"),
    ]
    if budget.strength is not None and by_strength:
        # The chosen strength may lie between two that were tried.
        strengths, xs, ys = np.array(sorted(by_strength)).T
        x, y = (float(np.interp(budget.strength, strengths, values)) for values in (xs, ys))
        name = f"Chosen: {setting_name(budget.setting, budget.strength)}"
        series.append(Series(name, PALETTE[1], [Dot(x, y, name)], "dots"))
    return Chart(
        Axis.of_exposure(metric, "validation users"),
        Axis("Change in accuracy (nDCG) on validation events", "percent"),
        series,
        y_marks={"Budget": -budget.max_ndcg_loss},
    )


# Accuracy against revenue


def money_charts(curve: Sequence[MoneyPoint]) -> list[Chart]:
    """Returns the revenue against the accuracy, with a dot for each value of `money`."""

    def dot(point: MoneyPoint) -> Dot:
        revenue, low, high, _ = point.revenue
        shown = METRIC_TERMS["revenue"].show(revenue)
        tip = f"money {point.money:g}: nDCG {point.ndcg:.4f}, revenue {shown}"
        return Dot(point.ndcg, revenue, tip, (max(low, 0), high))

    series = [Series("", GREY, [dot(point)._replace(interval=None) for point in curve])]
    for point, colour in zip(curve, cycle(PALETTE)):
        series.append(Series(f"money {point.money:g}", colour, [dot(point)], "dots"))
    axes = Axis(METRIC_TITLES["ndcg"]), Axis(METRIC_TITLES["revenue"])
    return [Chart(*axes, series)] if curve else []


# Guarantees

# The chart of floors ends at this multiple of a floor, or the best off would squeeze the rest.
MAX_OF_FLOOR = 2


def floors_chart(table: ValueTable) -> Chart:
    """Returns how much of its floor each value has, before the guarantees' step and after it."""
    series = [
        Series(when.capitalize(), colour, list(map(Dot, QUANTILES, np.fmin(ratios, MAX_OF_FLOOR))))
        for (when, ratios), colour in zip(table.of_floor.items(), (GREY, PALETTE[0]), strict=True)
    ]
    return Chart(
        Axis("All that have a floor, the worst off first", "percent"),
        Axis(f"Exposure as a share of the floor, cut off at {MAX_OF_FLOOR:.0%}", "percent"),
        series,
        y_marks={"Floor": 1},
    )


def guarantee_cost_charts(costs: Sequence[GuaranteeCost]) -> list[Chart]:
    """Returns the change in score and that in accuracy, against how much is guaranteed."""
    floor = Axis("The floor", "percent")
    if not all(cost.only_floor for cost in costs):
        floor = Axis("How much is guaranteed, as a multiple of what the file asks")

    def chart(title: str, figures: Sequence[tuple[GuaranteeCost, Dot]]) -> Chart:
        dots = [(cost, dot._replace(tip=f"{cost.promise}: {dot.tip}")) for cost, dot in figures]
        met = [Dot(0, 0, "No guarantees"), *(dot for cost, dot in dots if not cost.broken)]
        series = [
            Series("Can be met", PALETTE[0], met, "dotted-line"),
            Series("Cannot be met", RED, [dot for cost, dot in dots if cost.broken], "dots"),
            Series(
                "As in the file",
                BLACK,
                [x._replace(interval=None) for cost, x in dots if cost.factor == 1],
                "rings",
            ),
        ]
        return Chart(floor, Axis(title, "percent"), series)

    scores, accuracies = [], []
    for cost in costs:
        x = cost.only_floor or cost.factor
        scores.append((cost, Dot(x, -cost.score_loss, format_loss(cost.score_loss))))
        if change := cost.ndcg_change:
            tip, interval = format_change(change.estimate), (change.low, change.high)
            accuracies.append((cost, Dot(x, change.estimate, tip, interval)))
    figures = {
        "Change in score": scores,
        "Change in accuracy (nDCG), with its 95% interval": accuracies,
    }
    return [chart(title, dots) for title, dots in figures.items() if dots]


# Where the test users' lists go


def exposure_charts(report: Report, evaluation: Evaluation) -> list[Chart]:
    """Returns the running share of recommendations down the catalogue, and the PopI curve."""
    curves, colours = evaluation.curves, label_colours(report, evaluation)
    wanted = dict.fromkeys([POPULAR, *report.before_and_after, SKYLINE])
    if not (labels := [label for label in wanted if label in curves.exposure]):
        return []

    def lines(xs: Sequence[float], ys_of: Callable[[str], Sequence[float]]) -> list[Series]:
        return [
            Series(report.short_name_of(label), colours[label], list(map(Dot, xs, ys_of(label))))
            for label in labels
        ]

    training = list(map(Dot, curves.ranks, curves.training))
    running_share = Chart(
        Axis("Items, most popular first", "log"),
        Axis("Share of all recommendations that go to these items", "percent"),
        [
            *lines(curves.ranks, lambda label: curves.exposure[label]),
            Series("What users did in training", GREY, training, "dashed"),
        ],
        x_marks={"long tail →": evaluation.head_items},
    )
    # Past so many ranks every curve is zero, which with low coverage would be most of the chart.
    shown = 1 + max(np.count_nonzero(curves.popi[label]) for label in labels)
    shares = [1 - rank / evaluation.catalogue_items for rank in (0, *curves.ranks[:shown])]
    popi = Chart(
        Axis("Items, least recommended first", "percent"),
        Axis("PopI curve: running share of recommended items' popularity", "percent"),
        lines(shares, lambda label: [1.0, *curves.popi[label]]),
    )
    return [running_share, popi]


# Over time


def over_time_charts(nights: Sequence[RunFigures], marks: Sequence[ChangeMarker]) -> list[Chart]:
    """Returns a chart for each figure that at least two nights have."""
    # By label, the name and the colour of its line.
    both_lists = {BASE: (MODEL_ALONE, BLACK), LAST_STEP: (FINAL_LISTS, PALETTE[0])}
    live_axis = Axis("nDCG of the previous lists, on the events after them")
    charts = [
        *(
            (metric, Axis.of_exposure(metric, "all users"), both_lists)
            for metric in OVER_TIME_EXPOSURE
        ),
        ("ndcg", Axis("Accuracy (nDCG) on held-out events"), both_lists),
        ("ndcg", live_axis, {LIVE: ("", PALETTE[2])}),
        ("events", Axis("Events", min_step=1), {LAST_STEP: ("", GREY)}),
    ]
    return [
        _over_time_chart(nights, marks, figure, axis, lines)
        for figure, axis, lines in charts
        if len(_over_time_points(nights, list(lines)[-1], figure)) > 1
    ]


def _over_time_chart(
    nights: Sequence[RunFigures],
    marks: Sequence[ChangeMarker],
    figure: str,
    axis: Axis,
    lines: Mapping[str, tuple[str, str]],
) -> Chart:
    # The published nights, cut wherever a change of settings makes the figure mean something else.
    cuts = [mark.night for mark in marks if mark.redefines(figure)]
    stretches: list[list[RunFigures]] = [[]]
    for night in nights:
        if night in cuts:
            stretches.append([])
        if night.is_published:
            stretches[-1].append(night)

    series = []
    for label, (name, colour) in lines.items():
        pieces = filter(None, (_over_time_points(stretch, label, figure) for stretch in stretches))
        for number, points in enumerate(pieces):
            series.append(Series("" if number else name, colour, points, "dotted-line"))
    unpublished = [night for night in nights if not night.is_published]
    beside_the_line = _over_time_points(unpublished, list(lines)[-1], figure)
    series.append(Series("This run, which was not published", PALETTE[1], beside_the_line, "dots"))

    x_marks = {
        str(number): (mark.before.date.toordinal() + mark.night.date.toordinal()) / 2
        for number, mark in enumerate(marks, 1)
        if figure != "events" or mark.redefines(figure)
    }
    dates = Axis(
        "", format_tick=lambda day: f"{dt.date.fromordinal(round(day)):%-d %b}", min_step=1
    )
    return Chart(dates, axis, series, x_marks)


def _over_time_points(nights: Sequence[RunFigures], label: str, figure: str) -> list[Dot]:
    style = METRIC_TERMS[figure].style if figure in METRIC_TERMS else ","
    return [
        Dot(night.date.toordinal(), value, f"{night.date}: {value:{style}}")
        for night in nights
        if (value := night.value(label, figure)) is not None
    ]
