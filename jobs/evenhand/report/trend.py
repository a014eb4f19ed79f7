"""The published dates before a run, and the changes of settings that set them apart."""

import datetime as dt
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from evenhand.config.pipeline import Pipeline
from evenhand.metrics.evaluation import BASE, FINAL
from evenhand.report.chart import Axis, Chart, Point, Series
from evenhand.report.glossary import TERMS
from evenhand.results import Metrics

METRICS = ("ndcg", "coverage", "aplt")
# The settings that are watched, each with the figures whose meaning it changes. One with none
# changes the lists and not their measure, so it is marked and the line goes on.
REDEFINES = {
    **dict.fromkeys(
        ("source.filter", "source.columns", "source.time_format", "timezone"), (*METRICS, "events")
    ),
    **dict.fromkeys(("source.dislikes", "k", "split", "prepare"), METRICS),
    **dict.fromkeys(("rules.repeats", "rules.max_distance_km"), METRICS),
    **dict.fromkeys(("popularity.head_share", "popularity.head_by"), ("aplt",)),
    **dict.fromkeys(("model", "rerank", "depth", "rules.block", "rules.fallback"), ()),
    **dict.fromkeys(("popularity.popcount", "popularity.pagerank", "source.type_weights"), ()),
}
# These can hold users' ids, so a change is named without its values.
CONDITIONS = ("source.filter", "source.dislikes")


@dataclass(frozen=True)
class Day:
    """One run. `metrics` is by label, under the logged names, and `config` is as in a manifest."""

    date: dt.date
    counts: dict[str, int]
    metrics: dict[str, Metrics]
    config: dict[str, Any] = field(default_factory=dict)
    # A trial or a refused run stands beside the line, and is no part of it.
    is_published: bool = True

    def value(self, label: str, figure: str) -> float | None:
        """The number of events, or a metric at this run's own k."""
        if figure == "events":
            return self.counts.get(figure)
        found = self.metrics.get(label, {})
        return next((found[x] for x in found if re.fullmatch(rf"{figure}_at_\d+", x)), None)


class Change(NamedTuple):
    text: str
    redefines: tuple[str, ...]


class Mark(NamedTuple):
    """The settings that changed between one day and the next."""

    before: Day
    day: Day
    changes: list[Change]

    def breaks(self, figure: str) -> bool:
        return any(figure in change.redefines for change in self.changes)


def changes(before: Day, after: Day) -> list[Change]:
    return [
        Change(text, figures)
        for key, figures in REDEFINES.items()
        for text in _differences(key, _setting(before.config, key), _setting(after.config, key))
    ]


def marks(days: Sequence[Day]) -> list[Mark]:
    return [Mark(*pair, found) for pair in pairwise(days) if (found := changes(*pair))]


def charts(days: Sequence[Day]) -> list[Chart]:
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
        apart = _points([day for day in days if not day.is_published], FINAL, figure)
        series.append(Series("This run, which is not published", "hue-1", apart, "dots"))
        places = {
            str(number): (mark.before.date.toordinal() + mark.day.date.toordinal()) / 2
            for number, mark in enumerate(marked, 1)
            if figure != "events" or mark.breaks(figure)
        }
        return Chart(dates, axis, series, x_marks=places)

    def runs_with(figure: str) -> int:
        return sum(day.value(FINAL, figure) is not None for day in days)

    lists = {BASE: ("Base", "base"), FINAL: ("Re-ranked", "hue-0")}
    axes = {"ndcg": Axis("Accuracy (nDCG)"), **{x: Axis.of(x) for x in METRICS[1:]}}
    found = [chart(figure, axis, lists) for figure, axis in axes.items() if runs_with(figure) > 1]
    if runs_with("events") > 1:
        found.append(chart("events", Axis("Events", least_step=1), {FINAL: ("", "popular")}))
    return found


def _stretches(
    days: Sequence[Day], starts: Sequence[Day], label: str, figure: str
) -> list[list[Day]]:
    """The published days that have the figure, cut before each of `starts`."""
    stretches: list[list[Day]] = [[]]
    for day in days:
        if day in starts:
            stretches.append([])
        if day.is_published and day.value(label, figure) is not None:
            stretches[-1].append(day)
    return list(filter(None, stretches))


def _points(days: Sequence[Day], label: str, figure: str) -> list[Point]:
    style = TERMS[figure].style if figure in TERMS else ","
    return [
        Point(day.date.toordinal(), value, f"{day.date}: {value:{style}}")
        for day in days
        if (value := day.value(label, figure)) is not None
    ]


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and key == "rerank" and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        is_retyped = key.startswith(("model", "rerank")) and old.get("type") != new.get("type")
        for name in ["type"] if is_retyped else new | old:
            default = _setting({}, f"{key}.{name}")
            yield from _differences(f"{key}.{name}", old.get(name, default), new.get(name, default))
    elif key in CONDITIONS or isinstance(old, list | dict) or isinstance(new, list | dict):
        yield f"{key} changed"
    else:
        yield f"{key} went from {_shown(old)} to {_shown(new)}"


def _setting(config: Mapping[str, Any], key: str) -> Any:
    """A manifest lacks the settings that later releases added, so those are at their defaults."""
    for node in (config, _defaults()):
        try:
            for part in key.split("."):
                node = node[part]
        except (KeyError, TypeError):
            continue
        return node
    return None


@cache
def _defaults() -> dict[str, Any]:
    return Pipeline.model_validate({"name": "x", "source": {"path": "x"}}).model_dump(mode="json")


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
