"""What became of a run's lists and what is live, as the top of a report says it."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from evenhand.report.trend import Day
from evenhand.store.settings import measured_alike

Kind = Literal["live", "backfill", "trial", "refused", "comparison"]


@dataclass(frozen=True)
class Status:
    """The state of things just before the run published. It is never brought up to date."""

    kind: Kind
    # The run, and the version that was live while its report was written.
    day: Day
    live: Day | None
    written: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.UTC))
    # Why the gate refused the lists.
    reasons: Sequence[str] = ()

    @staticmethod
    def of_run(day: Day, live: Day | None, is_trial: bool, reasons: Sequence[str]) -> "Status":
        if is_trial:
            return Status("trial", day, live)
        if reasons:
            return Status("refused", day, live, reasons=reasons)
        return Status("backfill" if live and live.date > day.date else "live", day, live)

    @property
    def verdict(self) -> str:
        """What this is, and what is live."""
        if self.kind == "live":
            return f"These lists passed the gate and go live. {self._what_goes}"
        this = {
            "backfill": f"These lists are kept for {self.day.date}, and do not go live.",
            "trial": "These lists do not go live.",
            "refused": "The gate refused these lists.",
            "comparison": "It publishes nothing.",
        }[self.kind]
        return f"{this} {self._what_stays}"

    @property
    def _what_goes(self) -> str:
        if not self.live:
            return "Nothing was live before them."
        is_redone = self.live.date == self.day.date
        return f"They replace {'an earlier run' if is_redone else 'those'} of {self.live.date}."

    @property
    def _what_stays(self) -> str:
        if not self.live:
            return "Nothing is live."
        run = "The published run" if self.live.date == self.day.date else "The run"
        stays = f"{run} of {self.live.date} stays live"
        ndcg, coverage = (self.live.value("final", metric) for metric in ("ndcg", "coverage"))
        if ndcg is None or coverage is None:
            return f"{stays}."
        is_alike = measured_alike(self.live.config, self.day.config)
        caveat = "" if is_alike else ", measured under other settings"
        return f"{stays} (nDCG {ndcg:.4f}, coverage {coverage:.1%}{caveat})."
