"""Paired 95% intervals over users, from sums that blocks can add up."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from evenhand.spark.ragged import Array

CONFIDENCE = 0.95


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float
    standard_error: float


@dataclass(frozen=True)
class PairedSums:
    """The same users, measured before and after. `+` pools users.

    `sums` has a column for each stratum, with n, Σb, Σd, Σb², Σbd and Σd², where d = after − b.
    """

    sums: Array

    @staticmethod
    def of(
        before: Array, after: Array, stratum: Array | None = None, strata: int = 1
    ) -> "PairedSums":
        """Users whose value is NaN are left out."""
        change = after - before
        keep = ~np.isnan(change)
        b, d = before[keep], change[keep]
        stratum = np.zeros(len(b), int) if stratum is None else stratum[keep]
        terms = (None, b, d, b * b, b * d, d * d)
        return PairedSums(np.array([np.bincount(stratum, term, strata) for term in terms], float))

    def __add__(self, other: "PairedSums") -> "PairedSums":
        return PairedSums(self.sums + other.sums)

    def within(self, strata: Array) -> "PairedSums":
        return PairedSums(self.sums[:, strata])

    @property
    def users(self) -> int:
        return int(self.sums[0].sum())

    def change(self) -> Interval | None:
        """Student's interval for the mean change. None for fewer than two users."""
        n, _, d, _, _, dd = self.sums.sum(axis=1)
        return None if n < 2 else _interval(d / n, dd - d * d / n, n, scale=1)

    def relative_change(self) -> Interval | None:
        """The change as a share of the mean before, so −0.02 is a loss of 2%.

        That mean is an estimate too, which the delta method allows for. None if it is zero.
        """
        n, b, d, bb, bd, dd = self.sums.sum(axis=1)
        if n < 2 or b == 0:
            return None
        ratio = d / b
        return _interval(ratio, dd - 2 * ratio * bd + ratio**2 * bb, n, scale=b / n)


def _interval(estimate: float, squared_residuals: float, n: float, scale: float) -> Interval:
    error = np.sqrt(max(squared_residuals, 0) / (n - 1) / n) / scale
    margin = stdtrit(n - 1, (1 + CONFIDENCE) / 2) * error
    return Interval(*map(float, (estimate, estimate - margin, estimate + margin, error)))
