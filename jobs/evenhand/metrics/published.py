"""The exposure that finished lists give, counted over all of them. It needs no held-out events."""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.metrics.bias import list_popularity
from evenhand.metrics.evaluation import BASE, FINAL
from evenhand.metrics.exposure import spread
from evenhand.metrics.inputs import ItemFacts, Lists
from evenhand.results import ListStats, Metrics
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array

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
