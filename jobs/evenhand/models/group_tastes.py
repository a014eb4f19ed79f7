"""How much more or less than everyone a group of users takes each item, such as those in France.

An item's *lift* in a group is its users there, over the number that its popularity would predict.
Few users give a wild ratio, so each is drawn towards 1 by empirical Bayes: a group's lifts are
taken to come from a gamma distribution, whose variance is estimated from all its items. A group
whose counts vary no more than chance explains gets no lifts at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from evenhand.dataset.training import Training
from evenhand.deferred import np, special
from evenhand.models.base import with_states
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array

if TYPE_CHECKING:
    from evenhand.dataset.user_attributes import Attribute

# Only so many of the most popular items get lifts that groups × items stays within this.
MAX_CELLS = 5_000_000
# About so often does some group of an attribute get lifts by chance alone.
FALSE_ALARMS = 0.001


@dataclass(frozen=True)
class GroupTastes:
    """The lifts of one attribute's groups."""

    # By item, its column of `log_lifts`.
    columns: Array
    # A row for each group. The last row and the last column are 0, so that -1 stands for none.
    log_lifts: Array

    @property
    def differ(self) -> bool:
        """Whether any group has a taste of its own."""
        return bool(self.log_lifts.any())

    def log_lift(self, groups: Array, items: Array) -> Array:
        """Returns the logarithm of each item's lift in its group. The arrays are broadcast."""
        return np.asarray(self.log_lifts[groups, self.columns[items]])


def group_tastes(training: Training, attributes: Sequence[Attribute]) -> list[GroupTastes]:
    """Returns the tastes of each attribute's groups, from one pass over the training events."""
    assert training.user_attributes
    pop, sizes = training.catalogue.pop, [len(each.group_names) for each in attributes]
    head = np.argsort(-pop, kind="stable")[: MAX_CELLS // max(sum(sizes), 1)]
    columns = np.full(len(pop), -1, np.int32)
    columns[head] = np.arange(len(head))
    groups = training.user_attributes.groups(attributes, before=training.now)
    users = with_states(training.histories.select("user", "history"), [groups])
    counts = sum_blocks(users, partial(_count, columns, sizes))
    return [GroupTastes(columns, np.pad(log_lifts(counts[n]), (0, 1))) for n in range(len(sizes))]


def log_lifts(counts: Array) -> Array:
    """Returns the logarithms of the shrunken lifts, given the users of each group and item."""
    shares = counts.sum(axis=1, keepdims=True) / max(counts.sum(), 1)
    expected = shares * counts.sum(axis=0)
    spread = ((counts - expected) ** 2).sum(axis=1, keepdims=True)
    excess = np.maximum(spread - spread_by_chance(expected * (1 - shares)), 0)
    squares = np.maximum((expected**2).sum(axis=1, keepdims=True), 1e-12)
    variance = excess / squares
    return np.asarray(np.log1p(variance * counts) - np.log1p(variance * expected), np.float32)


def spread_by_chance(variances: Array) -> Array:
    """Returns, for each row of Poisson counts, a sum of squared deviations that is seldom passed.

    That sum is far from normal, so its quantile is corrected for skew (Cornish and Fisher, 1938).
    """
    v = variances
    mean, variance, third = (
        terms.sum(axis=1, keepdims=True) for terms in (v, 2 * v**2 + v, 8 * v**3 + 22 * v**2 + v)
    )
    z = -special.ndtri(FALSE_ALARMS / len(variances))
    skew_term = (z**2 - 1) / 6 * third / np.maximum(variance, 1e-12)
    return np.asarray(mean + z * np.sqrt(variance) + skew_term)


def _count(columns: Array, sizes: Sequence[int], users: Block) -> Totals:
    history, width = users.ragged("history"), int(columns.max()) + 1
    history = history.with_values(columns[history.values])
    history = history.where(history.values >= 0)
    owners, totals = history.owners(), {}
    for number, size in enumerate(sizes):
        groups = users.ragged("groups").values[number :: len(sizes)][owners]
        cells = (groups * width + history.values)[groups >= 0]
        totals[number] = np.bincount(cells, minlength=size * width).reshape(size, width)
    return totals
