"""How a set of lists, taken together, spreads over the catalogue.

These figures grow with the number of lists, so compare them only among the same users.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics.list_stats import BASE, LAST_STEP, ListStats, Metrics
from evenhand.metrics.per_user import ItemFacts, Lists, list_popularity
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array

# The column of `tables.LISTS` that holds the lists of each label.
LIST_COLUMNS = {LAST_STEP: "items", BASE: "base"}


def spread(lists_by_item: Array, items: ItemFacts) -> Metrics:
    """Returns how widely lists spread over the n items of the catalogue.

    - `coverage`, `tail_coverage`: the share of the catalogue, and of the long tail, on some list.
    - `gini`: the Gini index of how many lists hold each item, zeros included.
    - `gini_diversity`: 1 − `gini` × n / (n − 1), which Sánchez et al. (2023) call Gini.
    - `popi`: the area under the `popi_curve`.

    Args:
        lists_by_item: How many lists hold each item.
        items: The catalogue's items.
    """
    n = items.size
    counts, tail = lists_by_item[:n], items.tail[:n]
    metrics: dict[str, Any] = {"coverage": np.mean(counts > 0)}
    if tail.any():
        metrics["tail_coverage"] = np.mean(counts[tail] > 0)
    if counts.any():
        metrics["gini"] = np.arange(1 - n, n, 2.0) @ np.sort(counts) / n / counts.sum()
        if n > 1:
            metrics["gini_diversity"] = 1 - metrics["gini"] * n / (n - 1)
        curve = popi_curve(counts, items.pop[:n])
        metrics["popi"] = (curve[:-1] + curve[1:]).sum() / (2 * n)
    return {name: float(value) for name, value in metrics.items()}


def popi_curve(lists_by_item: Array, pop: Array) -> Array:
    """Returns the running share of the listed items' pop, with the least listed items first."""
    listed_pop = np.where(lists_by_item > 0, pop, 0)
    running = np.cumsum(listed_pop[np.lexsort((pop, lists_by_item))])
    return np.asarray(running / running[-1])


def exposure_gaps(exposure: Array, items: ItemFacts, held_out_per_item: Array) -> Metrics:
    """Returns how far the items' shares of the rank-weighted exposure are from two ideals.

    - `expp`: Σ (share − 1/n)², the gap from equal exposure.
    - `expr`: Σ (share − the item's share of the held-out items)².

    Args:
        exposure: For each item, the sum of `Lists.rank_weights` over the lists that hold it.
        items: The catalogue's items.
        held_out_per_item: For each item, how many users' truth holds it.
    """
    if not exposure.any():
        return {}
    shares = exposure / exposure.sum()
    return {
        "expp": float(np.sum((shares[: items.size] - 1 / items.size) ** 2)),
        "expr": float(np.sum((shares - held_out_per_item / held_out_per_item.sum()) ** 2)),
    }


@dataclass(frozen=True)
class ExposureCounter:
    """Counts the exposure that finished lists give, over all of them. It needs no held-out events.

    Add up the `totals` of all blocks of `tables.LISTS`, and hand the sum to `figures`.
    """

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

    def figures(self, totals: Totals) -> ListStats:
        """Returns the `exposure` of the finished lists, and that of the base lists.

        Each has the metrics of `spread` and the means of `list_popularity`. It also counts the
        `lists` that are not empty, the `catalogue_items`, and those of them that are on some list.
        """
        return ListStats(
            exposure=self._metrics(totals, LAST_STEP), base_exposure=self._metrics(totals, BASE)
        )

    def lists_by_item(self, totals: Totals, label: str = LAST_STEP) -> Array:
        """Returns how many lists hold each numbered item."""
        return totals.get(("lists_by_item", label), np.zeros(len(self.items.pop), np.int64))

    def _metrics(self, totals: Totals, label: str) -> Metrics:
        lists, lists_by_item = totals.get(("lists", label), 0), self.lists_by_item(totals, label)
        means = {
            key[2]: float(total / lists)
            for key, total in totals.items()
            if lists and key[:2] == ("sum", label)
        }
        sizes = {
            "lists": float(lists),
            "items_listed": float(np.count_nonzero(lists_by_item[: self.items.size])),
            "catalogue_items": float(self.items.size),
        }
        return spread(lists_by_item, self.items) | means | sizes
