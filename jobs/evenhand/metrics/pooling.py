"""Pools the evaluations of several cut-offs into one, for a backtest.

A user who is tested at several cut-offs is still one observation. So users are divided into buckets
by their numbers, each cut-off sums its metrics by bucket, and the buckets are the observations.
What works in one fortnight may also fail in the next. So the cut-offs are taken as observations
too, and an interval has the larger of the two standard errors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.deferred import special
from evenhand.metrics.evaluation import (
    CONFIDENCE,
    Change,
    Evaluation,
    Interval,
    PairedSums,
    revenue_bounds,
)
from evenhand.metrics.list_stats import REVENUE
from evenhand.spark.blocks import Totals
from evenhand.spark.ragged import Array

BUCKETS = 1_024
# Beside the metrics, the buckets count their users, and sum the nDCG of those who have candidates,
# before re-ranking and after.
USERS, RERANKED = "users", ("ndcg_before", "ndcg_after")


def by_bucket(users: Array, label: str, metrics: Mapping[str, Array]) -> Totals:
    """Returns a block's sums of each user's metrics, for `Pooled` to read."""
    buckets, columns = users % BUCKETS, {USERS: None, **metrics}
    return {
        ("buckets", label, name): np.bincount(buckets, values, BUCKETS)
        for name, values in columns.items()
    }


@dataclass(frozen=True)
class Pooled:
    """The evaluations of the same labels at one or more cut-offs, the newest first."""

    evaluations: Sequence[Evaluation]
    # The `Evaluator`'s totals behind each.
    totals: Sequence[Totals]

    def mean(self, label: str, metric: str = "ndcg") -> Interval | None:
        """Returns a metric's mean over all tests of a user."""
        return _mean(self._users(label, metric), self._sums(label, metric))

    def relative_change(self, label: str, other: str, metric: str = "ndcg") -> Interval | None:
        """Returns a label's metric as a change from that of any other label."""
        return _ratio(self._users(label, metric), *(self._sums(x, metric) for x in (other, label)))

    def evaluation(self) -> Evaluation:
        """Returns one evaluation for all cut-offs. Of several, it has no groups of users.

        A metric is the mean of the cut-offs' values, weighted by their test users. The curves are
        those of the newest.
        """
        tested = [each for each in self.evaluations if each.users]
        if len(self.evaluations) == 1 or not tested:
            return self.evaluations[0]
        newest, changes = tested[0], {}
        metrics = {label: self._metrics(label, tested) for label in newest.metrics}
        for label, other in newest.compared_with.items():
            names = newest.changes.get(label, ())
            changes[label] = {x: found for x in names if (found := self._change(label, other, x))}
        reranked = {
            label: _ratio(*(self._sums(label, name) for name in (USERS, *RERANKED)))
            for label in newest.compared_with
        }
        pooled = {
            "users": sum(each.users for each in tested),
            "counts": {name: sum(each.counts[name] for each in tested) for name in newest.counts},
            "metrics": metrics,
            "changes": {label: of_label for label, of_label in changes.items() if of_label},
            "reranked_changes": {label: change for label, change in reranked.items() if change},
        }
        return newest.model_copy(update=pooled | {"groups": {}, "user_groups": {}, "ungrouped": []})

    def _metrics(self, label: str, tested: Sequence[Evaluation]) -> dict[str, float]:
        metrics = {}
        for name in tested[0].metrics[label]:
            known = [each for each in tested if name in each.metrics[label]]
            values, users = (
                [each.metrics[label][name] for each in known],
                [x.users for x in known],
            )
            metrics[name] = float(np.average(values, weights=users))
        metrics["users_served"] = sum(each.metrics[label]["users_served"] for each in tested)
        if REVENUE in metrics:
            metrics |= revenue_bounds(self.mean(label, REVENUE))
        return metrics

    def _change(self, label: str, other: str, metric: str) -> Change | None:
        difference = self._sums(label, metric) - self._sums(other, metric)
        if not (absolute := _mean(self._users(label, metric), difference)):
            return None
        return Change(absolute=absolute, relative=self.relative_change(label, other, metric))

    def _users(self, label: str, metric: str) -> Array:
        """Returns the users at the cut-offs that have the metric. Older ones may lack prices."""
        has_metric = [[("buckets", label, metric) in totals] for totals in self.totals]
        return np.asarray(self._sums(label, USERS) * has_metric)

    def _sums(self, label: str, name: str) -> Array:
        """Returns cut-offs × buckets."""
        return np.array([x.get(("buckets", label, name), np.zeros(BUCKETS)) for x in self.totals])


def _mean(users: Array, sums: Array) -> Interval | None:
    # A mean is a ratio of two sums as well: that of the values, over that of the users.
    return _ratio(users, users, users + sums)


def _ratio(users: Array, before: Array, after: Array) -> Interval | None:
    """Returns the relative change from `before` to `after`. All three are cut-offs × buckets."""

    def summed_over(axis: int) -> Interval | None:
        has_users = users.sum(axis=axis) > 0
        return PairedSums.of(
            *(x.sum(axis=axis)[has_users] for x in (before, after))
        ).relative_change()

    by_user, by_date = summed_over(0), summed_over(1)
    if not (by_user and by_date and 0 < by_user.standard_error < by_date.standard_error):
        return by_user
    estimate, error = by_user.estimate, by_date.standard_error
    # Satterthwaite's degrees of freedom: only what the users do not explain rests on the dates.
    share_of_dates = 1 - (by_user.standard_error / error) ** 2
    buckets, dates = (np.count_nonzero(users.sum(axis=axis)) for axis in (0, 1))
    freedom = 1 / (share_of_dates**2 / (dates - 1) + (1 - share_of_dates) ** 2 / (buckets - 1))
    margin = float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2) * error)
    return Interval(estimate, estimate - margin, estimate + margin, error)
