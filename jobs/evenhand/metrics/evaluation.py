"""What an evaluation found, and the intervals of its changes. It is stored as evaluation.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from evenhand.deferred import sparse, special
from evenhand.metrics.list_stats import REVENUE, WORST_GROUP_METRICS, GroupFigures, Metrics
from evenhand.spark.ragged import Array

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """An estimate with its 95% interval.

    That covers the choice of users, and not the model's seed or the choice of split. It is rough
    when only a few users have a hit.
    """

    estimate: float
    low: float
    high: float
    standard_error: float


def revenue_bounds(mean: Interval | None) -> Metrics:
    """Returns the ends of the mean revenue's interval as metrics, or none if it has no interval."""
    return {f"{REVENUE}_low": max(mean.low, 0.0), f"{REVENUE}_high": mean.high} if mean else {}


class Change(BaseModel):
    """How one accuracy metric differs from that of other lists, over the same users."""

    absolute: Interval
    # As a share of the other lists' value, so −0.02 is a loss of 2%. None if that value is zero.
    relative: Interval | None


class Group(BaseModel):
    """The metrics of a group of users, by label and then by plain name, such as `ndcg`.

    A metric that is undefined is left out, so none is ever NaN.
    """

    users: int = 0
    metrics: dict[str, Metrics] = Field(default_factory=dict)
    changes: dict[str, dict[str, Change]] = Field(default_factory=dict)

    def relative_change(self, label: str, metric: str = "ndcg") -> Interval | None:
        """Returns a label's change from the lists it is compared with, if any."""
        change = self.changes.get(label, {}).get(metric)
        return change.relative if change else None


class AgainstRest(BaseModel):
    """How one label's lists serve the users whom a group is compared with, and the verdicts."""

    # The nDCG of those other users, and its relative change.
    ndcg: float
    ndcg_change: float | None
    # Whether the group's nDCG is clearly lower, and whether it has clearly fallen further.
    is_served_worse: bool
    pays_more: bool


class UserGroup(Group):
    """A group of test users, such as the light ones or those of one country."""

    # What a sentence calls them, and who belongs to the group if its name does not say.
    who: str
    meaning: str = ""
    # By label: the means of the `GROUP_INTERVALS`.
    intervals: dict[str, dict[str, Interval]] = Field(default_factory=dict)
    # By label. It is empty if there are too few other users to compare with.
    against_rest: dict[str, AgainstRest] = Field(default_factory=dict)

    def figures(self, label: str) -> Metrics:
        """Returns `users`, figures such as `ndcg` and `ndcg_low`, and the verdicts as 0 or 1."""
        figures: Metrics = {"users": self.users}
        change = {"ndcg_change": found} if (found := self.relative_change(label)) else {}
        for name, (estimate, low, high, _) in (self.intervals[label] | change).items():
            figures |= {name: estimate, f"{name}_low": low, f"{name}_high": high}
        if rest := self.against_rest.get(label):
            figures |= {"served_worse": int(rest.is_served_worse), "pays_more": int(rest.pays_more)}
        return figures


class Curves(BaseModel):
    """Running shares over the catalogue, sampled after the first `ranks` items."""

    ranks: list[int] = Field(default_factory=list)
    # The head and then the tail, most popular item first: the share of the training pairs, and of
    # each label's recommendations.
    training: list[float] = Field(default_factory=list)
    exposure: dict[str, list[float]] = Field(default_factory=dict)
    # By label, for each n of `ranks`: of the summed popularity of all recommended items, the share
    # that is not in the n most recommended.
    popi: dict[str, list[float]] = Field(default_factory=dict)


class Evaluation(Group):
    """The metrics of all test users, and of groups of them. Without test users it has none.

    Attributes:
        k: The length at which the lists were measured.
        catalogue_items: The number of items with training events.
        head_items: How many of those are not long tail.
        counts: `test_users`; `cold_users`, who have no training events; `truth_pairs`; and
            `cold_items`, the held-out items that are unknown to training.
        compared_with: For each label in `changes`, the label that it is compared with.
        reranked_changes: By label, the relative change in nDCG among the users who have candidates
            to re-rank. For a chain without rules, that is what an accuracy budget limits.
        groups: The same for the "niche", "mixed", "mainstream", "warm" and "cold" users.
        user_groups: By what divides the users, such as "activity" or an attribute, and then by
            name: each group that is large enough to be shown.
        ungrouped: What would divide the users too, but gives fewer than two such groups.
        curves: What the report draws.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # For those who read evaluation.json.
    format_version: int = 1
    k: int
    catalogue_items: int
    head_items: int
    counts: dict[str, int]
    compared_with: dict[str, str] = Field(default_factory=dict, alias="baselines")
    reranked_changes: dict[str, Interval] = Field(default_factory=dict)
    groups: dict[str, Group] = Field(default_factory=dict)
    user_groups: dict[str, dict[str, UserGroup]] = Field(default_factory=dict)
    ungrouped: list[str] = Field(default_factory=list)
    curves: Curves = Curves()

    def group_figures(self, label: str) -> GroupFigures:
        """Returns how a label's lists serve each of the `user_groups`."""
        return {
            by: {name: group.figures(label) for name, group in groups.items()}
            for by, groups in self.user_groups.items()
        }

    def flat_metrics(self, label: str) -> Metrics:
        """Returns a label's metrics as a run records them: `ndcg_at_10`, `ndcg_change_at_10`."""
        values = dict(self.metrics.get(label, {}))
        for name, change in self.changes.get(label, {}).items():
            if change.relative:
                values[f"{name}_change"] = change.relative.estimate
                values[f"{name}_change_low"] = change.relative.low
                values[f"{name}_change_high"] = change.relative.high
        if reranked := self.reranked_changes.get(label):
            values["reranked_ndcg_change"] = reranked.estimate
        if "ndcg" in values:
            groups = [each for by in self.group_figures(label).values() for each in by.values()]
            # Where the users are too few to divide, they are all one group.
            for name, figure in WORST_GROUP_METRICS.items():
                values[name] = min((group[figure] for group in groups), default=values["ndcg"])
        return {f"{name}_at_{self.k}": value for name, value in values.items()}


@dataclass(frozen=True)
class PairedSums:
    """Sums over users who were measured before and after a change, from which intervals follow.

    `+` pools the users of two blocks. `sums` has a column for each stratum of users, with n, Σb,
    Σd, Σb², Σbd and Σd², where b is the value before and d is the difference.
    """

    sums: Array

    @staticmethod
    def of(before: Array, after: Array, strata: sparse.csc_array | None = None) -> PairedSums:
        """Sums up each user's two values. A user for whom either is NaN is left out.

        `strata` has a row for each stratum, which marks its users. By default all are in one.
        """
        keep = ~np.isnan(after - before)
        b, d = np.where(keep, before, 0.0), np.where(keep, after - before, 0.0)
        terms = np.column_stack((keep, b, d, b * b, b * d, d * d))
        return PairedSums(
            (terms.sum(axis=0, keepdims=True) if strata is None else strata @ terms).T
        )

    @staticmethod
    def of_values(values: Array, strata: sparse.csc_array) -> PairedSums:
        """Sums up one value for each user as the difference from 1, so its mean is the `change`."""
        keep = ~np.isnan(values)
        d = np.where(keep, values, 0.0)
        return PairedSums((strata @ np.column_stack((keep, d, d * d))).T[[0, 0, 1, 0, 1, 2]])

    def __add__(self, other: PairedSums) -> PairedSums:
        return PairedSums(self.sums + other.sums)

    def within(self, strata: Array) -> PairedSums:
        """Returns the sums of the strata with these numbers only."""
        return PairedSums(self.sums[:, strata])

    def mean(self) -> float:
        """Returns the mean change, or NaN without users."""
        n, _, d, *_ = self.sums.sum(axis=1)
        return float(d / n) if n else np.nan

    def change(self) -> Interval | None:
        """Returns Student's paired interval of the mean change, or None for under two users."""
        n, _, d, _, _, dd = self.sums.sum(axis=1)
        return None if n < 2 else _interval(d / n, dd - d * d / n, n, scale=1)

    def relative_change(self) -> Interval | None:
        """Returns the change as a share of the mean before, or None if that mean is zero.

        That mean is an estimate too, which the delta method allows for.
        """
        n, b, d, bb, bd, dd = self.sums.sum(axis=1)
        if n < 2 or b == 0:
            return None
        ratio = d / b
        return _interval(ratio, dd - 2 * ratio * bd + ratio**2 * bb, n, scale=b / n)

    def errors_below(self, others: PairedSums) -> float:
        """Returns by how many standard errors the relative change is below that of other users.

        Most users have no hit, so a small group's own spread is often far too low, or even zero.
        The variance is therefore the larger of two, both around the common change: that from each
        side's own spread, and that from the spread of all users.
        """
        _, b, d, bb, bd, dd = np.column_stack([self.sums.sum(axis=1), others.sums.sum(axis=1)])
        if not b.all():
            return 0.0
        common = d.sum() / b.sum()
        squares = np.maximum(dd - 2 * common * bd + common**2 * bb, 0)
        variance = max((squares / b**2).sum(), squares.sum() / b.sum() * (1 / b).sum())
        return float((d[1] / b[1] - d[0] / b[0]) / np.sqrt(variance)) if variance else 0.0


def _interval(estimate: float, squared_residuals: float, n: float, scale: float) -> Interval:
    error = np.sqrt(max(squared_residuals, 0) / (n - 1) / n) / scale
    margin = special.stdtrit(n - 1, (1 + CONFIDENCE) / 2) * error
    return Interval(*map(float, (estimate, estimate - margin, estimate + margin, error)))
