"""The nights before a run, and the changes of settings between them, for the part "Over time"."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from evenhand.metrics.list_stats import Metrics, metric_of
from evenhand.publish.stored_config import (
    DEFINES_EVENTS,
    DEFINES_METRICS,
    DEFINES_TAIL,
    StoredConfig,
    changed_settings,
    is_under,
    list_affecting_settings,
    without_implied,
)
from evenhand.report.wording import PRINTABLE_SECTIONS

OVER_TIME_EXPOSURE = ("coverage", "aplt")
# A further label of `RunFigures`: the lists that were live before the run, on later events.
LIVE = "live"


@dataclass(frozen=True)
class RunFigures:
    """The figures of one run."""

    date: dt.date
    counts: dict[str, int]
    # By label, under names such as `ndcg_at_10`.
    metrics: dict[str, Metrics]
    config: StoredConfig = field(default_factory=dict)
    # A trial or a refused run stands beside the line, and is no part of it.
    is_published: bool = True
    release: str = ""
    # By label, the exposure of all users' lists, if the version recorded it.
    exposure: dict[str, Metrics] = field(default_factory=dict)

    def value(self, label: str, figure: str) -> float | None:
        """Returns the number of `events`, a figure of exposure, or a metric at the night's k."""
        if figure in OVER_TIME_EXPOSURE:
            return self.exposure.get(label, {}).get(figure)
        if figure == "events":
            return self.counts.get(figure)
        return metric_of(self.metrics, label, figure)


class SettingChange(NamedTuple):
    text: str
    # The figures that mean something else afterwards.
    redefines: tuple[str, ...]


class ChangeMarker(NamedTuple):
    """What changed between one night and the next. The charts show it as a numbered line."""

    before: RunFigures
    night: RunFigures
    changes: list[SettingChange]

    def redefines(self, figure: str) -> bool:
        return any(figure in change.redefines for change in self.changes)


def over_time_marks(nights: Sequence[RunFigures]) -> list[ChangeMarker]:
    return [
        ChangeMarker(*pair, changes) for pair in pairwise(nights) if (changes := _changes(*pair))
    ]


def _changes(before: RunFigures, after: RunFigures) -> list[SettingChange]:
    """Returns what differs in the release, and in the settings behind the lists or the metrics."""
    new = changed_settings(before.config, after.config)
    old = changed_settings(after.config, before.config)
    keys = [
        key for key in new if key in list_affecting_settings(new) or is_under(key, DEFINES_METRICS)
    ]
    changes = [
        SettingChange(_describe(key, old[key], new[key]), _figures_redefined_by(key))
        for key in without_implied(keys)
    ]
    if before.release != after.release:
        changes.append(SettingChange(f"Evenhand went from {before.release} to {after.release}", ()))
    return changes


def _describe(key: str, old: str, new: str) -> str:
    if not is_under(key, PRINTABLE_SECTIONS) or key == "rerank":
        return f"{key} changed"
    old, new = ("unset" if text == "null" else text.removesuffix(".0") for text in (old, new))
    return f"{key} went from {old} to {new}"


def _figures_redefined_by(key: str) -> tuple[str, ...]:
    """A setting that changes only the lists, such as the model, redefines none."""
    if is_under(key, DEFINES_EVENTS):
        return ("ndcg", *OVER_TIME_EXPOSURE, "events")
    if is_under(key, ["split"]):
        return ("ndcg",)
    if is_under(key, DEFINES_METRICS):
        return ("ndcg", *OVER_TIME_EXPOSURE)
    return ("aplt",) if key in DEFINES_TAIL else ()
