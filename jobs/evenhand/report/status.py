"""What happened to a run's lists, and when, as the top of a report says it.

A page is stored and never changed, so it cannot know what is live when somebody reads it.
"""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from evenhand.metrics.evaluation import FINAL
from evenhand.publish.manifest import GateVerdict
from evenhand.publish.stored_config import measured_alike
from evenhand.report.glossary import METRIC_TERMS
from evenhand.report.trend import Night

Kind = Literal["passed", "forced", "backfill", "trial", "refused", "comparison"]

CHECKS = "the checks that come before publishing"
EVENTS: dict[Kind, str] = {
    "passed": f"These lists passed {CHECKS}.",
    "forced": f"These lists were forced past {CHECKS}.",
    "backfill": "These lists were made for a date before the newest published one.",
    "trial": "This run was a trial, so its lists were not published.",
    "refused": f"These lists failed {CHECKS}, and were not published.",
    "comparison": "This comparison published nothing.",
}


@dataclass(frozen=True)
class RunStatus:
    """The state of things just before the run published."""

    kind: Kind
    date: dt.date
    # Further sentences, such as why the lists were refused.
    details: Sequence[str] = ()
    written: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.UTC))

    @staticmethod
    def of_run(day: Night, newest: Night | None, is_trial: bool, gate: GateVerdict) -> "RunStatus":
        """`newest` is the version that was live while the report was written."""
        kind: Kind = "forced" if gate.waived else "passed"
        if is_trial:
            kind = "trial"
        elif not gate.passed:
            return RunStatus("refused", day.date, [*gate.reasons, _about_newest(day, newest)])
        elif newest and newest.date > day.date:
            kind = "backfill"
        return RunStatus(kind, day.date, [_about_newest(day, newest)])

    @property
    def sentence(self) -> str:
        return " ".join([EVENTS[self.kind], *self.details])


def _about_newest(day: Night, newest: Night | None) -> str:
    if not newest:
        return "No published lists existed at the time."
    sentence = f"The newest published lists at the time were those of {newest.date}"
    figures = [
        f"{name} {METRIC_TERMS[metric].show(value)}"
        for metric, name in {"coverage": "coverage", "ndcg": "nDCG"}.items()
        if (value := newest.value(FINAL, metric)) is not None
    ]
    # A run that takes their place is set beside them in the charts over time.
    if day.is_published or not figures:
        return f"{sentence}."
    caveat = "" if measured_alike(newest.config, day.config) else ", measured under other settings"
    return f"{sentence} ({', '.join(figures)}{caveat})."
