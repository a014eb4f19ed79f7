"""The gate's checks on the lists themselves. They trust nothing that the scorer was told."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit
from evenhand.recommend.rules.rulebook import on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block, Totals
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import FROM_MODEL


@dataclass(frozen=True)
class ListCheck:
    """Counts what is wrong in blocks of `tables.LISTS` that also have the user's timeline.

    The timeline is the column `seen`, and `rows` is how many rows the user has.
    """

    k: int
    repeats: bool
    forbidden: Array
    # The number that each catalogue item has in the timelines.
    log_numbers: Array

    @staticmethod
    def of(catalogue: Catalogue, log_ids: pd.Series, rules: Rules, k: int) -> "ListCheck":
        items = catalogue.with_untrained.items
        forbidden = ~on_offer(rules, items)
        return ListCheck(k, rules.repeats, forbidden, pd.Index(log_ids).get_indexer(items["id"]))

    def __call__(self, block: Block) -> Totals:
        listed = block.ragged("items")
        items = listed.where((listed.values >= 0) & (listed.values < len(self.forbidden)))
        scores, sources = block.ragged("scores"), block.ragged("sources")
        doubled = np.count_nonzero(np.diff(np.sort(items.pair_keys())) == 0)
        in_log = items.with_values(self.log_numbers[items.values])
        unscored = np.abs(listed.lengths - scores.lengths).sum()
        counts = {
            "recommendations": len(listed.values),
            "users_served": np.count_nonzero(sources.where(sources.values == FROM_MODEL).lengths),
            "unknown": len(listed.values) - len(items.values),
            "blocked": self.forbidden[items.values].sum(),
            "doubled": doubled + listed.lengths[block["rows"] > 1].sum(),
            "non_finite": np.sum(~np.isfinite(scores.values)) + unscored,
            "seen": 0 if self.repeats else _count_seen(in_log, block.ragged("seen")),
            "past_k": np.maximum(listed.lengths - self.k, 0).sum(),
        }
        return {name: int(count) for name, count in counts.items()}


@njit(cache=True)
def _count_seen(listed: Ragged, seen: Ragged) -> int:
    if not (len(listed.values) and len(seen.values)):
        return 0
    last_visitor, count = np.full(max(listed.values.max(), seen.values.max()) + 2, -1), 0
    for user in range(len(listed.offsets) - 1):
        for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
            last_visitor[item] = user
        for item in listed.values[listed.offsets[user] : listed.offsets[user + 1]]:
            count += last_visitor[item] == user
    return count
