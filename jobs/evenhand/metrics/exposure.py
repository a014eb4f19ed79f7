"""How all the lists together spread over the catalogue.

The exposure that finished lists give, counted over all of them. It needs no held-out events.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics.bias import list_popularity
from evenhand.metrics.inputs import ItemFacts, Lists
from evenhand.metrics.list_stats import BASE, FINAL, ListStats, Metrics
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array


@dataclass(frozen=True)
class Exposure:
    """By item number: the lists that hold the item, and the attention that they give it."""

    counts: Array
    attention: Array

    @staticmethod
    def of(lists: Lists, items: ItemFacts) -> "Exposure":
        size = len(items.pop)
        return Exposure(
            np.bincount(lists.items, minlength=size),
            np.bincount(lists.items, lists.attention, size),
        )

    def __add__(self, other: "Exposure") -> "Exposure":
        return Exposure(self.counts + other.counts, self.attention + other.attention)


def spread(lists_by_item: Array, items: ItemFacts) -> dict[str, float]:
    """Returns coverage, Gini and PopI, given how many lists hold each item."""
    n = items.size
    counts, tail = lists_by_item[:n], items.tail[:n]
    found: dict[str, Any] = {"coverage": np.mean(counts > 0)}
    if tail.any():
        found["tail_coverage"] = np.mean(counts[tail] > 0)
    if counts.any():
        found["gini"] = gini(counts)
        if n > 1:
            found["gini_diversity"] = 1 - found["gini"] * n / (n - 1)
        curve = popi_curve(counts, items.pop[:n])
        found["popi"] = (curve[:-1] + curve[1:]).sum() / (2 * n)
    return {name: float(value) for name, value in found.items()}


def attention_gaps(exposure: Exposure, items: ItemFacts, demand: Array) -> dict[str, float]:
    """Returns ExpP and ExpR. `demand` is, for each item, how many users' truth holds it."""
    if not exposure.counts.any():
        return {}
    shares = exposure.attention / exposure.attention.sum()
    return {
        "expp": float(np.sum((shares[: items.size] - 1 / items.size) ** 2)),
        "expr": float(np.sum((shares - demand / demand.sum()) ** 2)),
    }


def gini(counts: Array) -> float:
    n = len(counts)
    return float(np.arange(1 - n, n, 2.0) @ np.sort(counts) / n / counts.sum())


def popi_curve(counts: Array, pop: Array) -> Array:
    """The running share of the recommended items' popularity, least recommended first."""
    mass = np.cumsum(np.where(counts > 0, pop, 0)[np.lexsort((pop, counts))])
    return np.asarray(mass / mass[-1])


# The column of `tables.LISTS` that holds the lists of each label.
LIST_COLUMNS = {FINAL: "items", BASE: "base"}


@dataclass(frozen=True)
class ExposureCounter:
    """Counts blocks of `tables.LISTS`. Add up their `totals`, and hand the sum to `figures`."""

    items: ItemFacts

    @staticmethod
    def of(catalogue: Catalogue) -> "ExposureCounter":
        return ExposureCounter(ItemFacts.of(catalogue))

    def totals(self, block: Block) -> Totals:
        numbered_items = len(self.items.pop)
        totals: Totals = {}
        for label, column in LIST_COLUMNS.items():
            entries = block.ragged(column)
            # Lists that the gate refuses are counted too, and may hold numbers of no item.
            entries = entries.where((entries.values >= 0) & (entries.values < numbered_items))
            lists = Lists(entries, k=int(entries.lengths.max(initial=0)))
            totals["lists", label] = np.count_nonzero(lists.served)
            totals["lists_by_item", label] = np.bincount(lists.items, minlength=numbered_items)
            for name, values in list_popularity(lists, self.items).items():
                totals["sum", label, name] = np.nansum(values)
        return totals

    def lists_by_item(self, totals: Totals, label: str = FINAL) -> Array:
        """Returns how many lists hold each numbered item."""
        return totals.get(("lists_by_item", label), np.zeros(len(self.items.pop), np.int64))

    def figures(self, totals: Totals) -> ListStats:
        return ListStats(
            exposure=self._metrics(totals, FINAL), base_exposure=self._metrics(totals, BASE)
        )

    def _metrics(self, totals: Totals, label: str) -> Metrics:
        lists, counts = totals.get(("lists", label), 0), self.lists_by_item(totals, label)
        means = {
            key[2]: float(total / lists)
            for key, total in totals.items()
            if lists and key[:2] == ("sum", label)
        }
        sizes = {
            "lists": float(lists),
            "items_listed": float(np.count_nonzero(counts[: self.items.size])),
            "catalogue_items": float(self.items.size),
        }
        return spread(counts, self.items) | means | sizes
