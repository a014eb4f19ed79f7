"""The published dates before a run, and the changes of settings that set them apart."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from evenhand.metrics.list_stats import BASE, FINAL, Metrics, metric_of
from evenhand.publish.stored_config import (
    DEFINES_EVENTS,
    DEFINES_METRICS,
    DEFINES_TAIL,
    changed_settings,
    is_under,
    principal,
    shaping,
)
from evenhand.report.charts import Axis, Chart, Dot, Series
from evenhand.report.wording import FINAL_LISTS, METHOD_SECTIONS, METRIC_TERMS, MODEL_ALONE

EXPOSURE = ("coverage", "aplt")
METRICS = ("ndcg", *EXPOSURE)
# Among the labels of a `Day`: the lists that were live before it, on the events after them.
LIVE = "live"


@dataclass(frozen=True)
class Night:
    """One run. `metrics` is by label, under the logged names, and `config` is as in a manifest."""

    date: dt.date
    counts: dict[str, int]
    metrics: dict[str, Metrics]
    config: dict[str, Any] = field(default_factory=dict)
    # A trial or a refused run stands beside the line, and is no part of it.
    is_published: bool = True
    release: str = ""
    # By label, the exposure of all users' lists. Versions of earlier releases have none.
    exposure: dict[str, Metrics] = field(default_factory=dict)

    def value(self, label: str, figure: str) -> float | None:
        """The number of events, the exposure of all lists, or the test's accuracy at its own k."""
        if figure in EXPOSURE:
            return self.exposure.get(label, {}).get(figure)
        if figure == "events":
            return self.counts.get(figure)
        return metric_of(self.metrics, label, figure)


class Change(NamedTuple):
    text: str
    redefines: tuple[str, ...]


class Mark(NamedTuple):
    """The settings that changed between one day and the next."""

    before: Night
    day: Night
    changes: list[Change]

    def breaks(self, figure: str) -> bool:
        return any(figure in change.redefines for change in self.changes)


def changes(before: Night, after: Night) -> list[Change]:
    """What differs in the settings that shape the lists or their measure, and in the release."""
    new, old = (
        changed_settings(before.config, after.config),
        changed_settings(after.config, before.config),
    )
    keys = [key for key in new if key in shaping(new) or is_under(key, DEFINES_METRICS)]
    found = [
        Change(_described(key, old[key], new[key]), _redefined_by(key)) for key in principal(keys)
    ]
    if before.release != after.release:
        found.append(Change(f"Evenhand went from {before.release} to {after.release}", ()))
    return found


def marks(days: Sequence[Night]) -> list[Mark]:
    return [Mark(*pair, found) for pair in pairwise(days) if (found := changes(*pair))]


def charts(days: Sequence[Night]) -> list[Chart]:
    """A chart for each figure that at least two runs have. Its marks are numbered from 1."""
    dates = Axis("", show=lambda day: f"{dt.date.fromordinal(round(day)):%-d %b}", least_step=1)
    marked = marks(days)

    def chart(figure: str, axis: Axis, lines: Mapping[str, tuple[str, str]]) -> Chart:
        starts = [mark.day for mark in marked if mark.breaks(figure)]
        series = [
            Series("" if number else name, colour, _points(stretch, label, figure), "dotted-line")
            for label, (name, colour) in lines.items()
            for number, stretch in enumerate(_stretches(days, starts, label, figure))
        ]
        apart = _points([day for day in days if not day.is_published], list(lines)[-1], figure)
        series.append(Series("This run, which was not published", "hue-1", apart, "dots"))
        places = {
            str(number): (mark.before.date.toordinal() + mark.day.date.toordinal()) / 2
            for number, mark in enumerate(marked, 1)
            if figure != "events" or mark.breaks(figure)
        }
        return Chart(dates, axis, series, x_marks=places)

    def runs_with(figure: str, label: str = FINAL) -> int:
        return sum(day.value(label, figure) is not None for day in days)

    lists = {BASE: (MODEL_ALONE, "base"), FINAL: (FINAL_LISTS, "hue-0")}
    axes = {metric: Axis.of(metric, "all users") for metric in EXPOSURE}
    axes["ndcg"] = Axis("Accuracy (nDCG) on held-out events")
    found = [chart(figure, axis, lists) for figure, axis in axes.items() if runs_with(figure) > 1]
    if runs_with("ndcg", LIVE) > 1:
        found.append(
            chart(
                "ndcg",
                Axis("nDCG of the previous lists, on the events after them"),
                {LIVE: ("", "hue-2")},
            )
        )
    if runs_with("events") > 1:
        found.append(chart("events", Axis("Events", least_step=1), {FINAL: ("", "popular")}))
    return found


def _stretches(
    days: Sequence[Night], starts: Sequence[Night], label: str, figure: str
) -> list[list[Night]]:
    """The published days that have the figure, cut before each of `starts`."""
    stretches: list[list[Night]] = [[]]
    for day in days:
        if day in starts:
            stretches.append([])
        if day.is_published and day.value(label, figure) is not None:
            stretches[-1].append(day)
    return list(filter(None, stretches))


def _points(days: Sequence[Night], label: str, figure: str) -> list[Dot]:
    style = METRIC_TERMS[figure].style if figure in METRIC_TERMS else ","
    return [
        Dot(day.date.toordinal(), value, f"{day.date}: {value:{style}}")
        for day in days
        if (value := day.value(label, figure)) is not None
    ]


def _described(key: str, old: str, new: str) -> str:
    if not is_under(key, METHOD_SECTIONS) or key == "rerank":
        return f"{key} changed"
    old, new = ("unset" if text == "null" else text.removesuffix(".0") for text in (old, new))
    return f"{key} went from {old} to {new}"


def _redefined_by(key: str) -> tuple[str, ...]:
    """The figures whose meaning a setting changes. One that changes only the lists has none."""
    if is_under(key, DEFINES_EVENTS):
        return (*METRICS, "events")
    if is_under(key, ["split"]):
        return ("ndcg",)
    if is_under(key, DEFINES_METRICS):
        return METRICS
    return ("aplt",) if key in DEFINES_TAIL else ()
