"""What a comparison shows besides its picks: the curve of `money`, and a backtest's cut-offs."""

import datetime as dt
from typing import NamedTuple

from evenhand.metrics.evaluation import Interval
from evenhand.metrics.list_stats import Metrics


class MoneyPoint(NamedTuple):
    """What the pipeline file's model, with no re-ranker, scored at one value of `money`."""

    money: float
    is_from_file: bool
    ndcg: float
    revenue: Interval
    # From `money: 0`, which itself has none.
    ndcg_change: Interval | None
    revenue_change: Interval | None
    # As a run records them.
    metrics: Metrics


class BacktestRow(NamedTuple):
    """One recipe's nDCG at each cut-off, and pooled."""

    label: str
    name: str
    # It is None where a cut-off has no test user.
    by_cutoff: list[float | None]
    pooled: Interval | None
    # From the pipeline file's own recipe, which itself has none.
    change: Interval | None


class Backtest(NamedTuple):
    """A comparison over several cut-offs, the oldest first."""

    # The first day that each test holds out.
    cutoffs: list[dt.date]
    rows: list[BacktestRow]
    # The number of earlier periods on which the settings were picked.
    validation_periods: int

    @property
    def sentence(self) -> str:
        periods = "period" if self.validation_periods == 1 else f"{self.validation_periods} periods"
        return (
            f"The test figures pool {len(self.cutoffs)} held-out periods from {self.cutoffs[0]} "
            f"on, and count a user once for each. Settings were picked on the {periods} before."
        )
