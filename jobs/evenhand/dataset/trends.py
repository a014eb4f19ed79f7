"""What is trending in each fold, under the half-life that its own training events speak for.

A fold rehearses: it splits its training events once more, and sees which half-life's trend on the
earlier ones best foresees the later ones. So its held-out events have no say.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.histories import first_visits, pair_weights
from evenhand.dataset.selection import Selection
from evenhand.dataset.weights import (
    FIXED_POINT_ONE,
    discounts,
    faded_users,
    ideal_dcg,
    trend_shares,
)
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array, Ragged

NEVER, USUAL = math.inf, 7.0
HALF_LIVES = (2.0, USUAL, 28.0, 112.0, NEVER)
# Only this many of the most popular items take part in the rehearsal.
CONTENDERS = 50_000
# A trend is judged on this many places, since users who have seen its first items get later ones.
PLACES = 30
# The gain of a hit is that in nDCG at this length.
K = 10


@dataclass(frozen=True)
class TrendCounter:
    """Counts, in blocks of timelines, all that one fold's trend and its rehearsal need."""

    selection: Selection
    # By the timelines' item number: the place among the contenders, or -1.
    places: Array

    @staticmethod
    def of(selection: Selection, catalogue: Catalogue) -> "TrendCounter":
        contenders = catalogue.by_popularity[:CONTENDERS]
        places = np.full(catalogue.numbered_items, -1, np.int32)
        places[catalogue.items["timeline_number"].to_numpy()[contenders]] = range(len(contenders))
        return TrendCounter(selection, places)

    def __call__(self, block: Block) -> Totals:
        selection, cut = self.selection, self.selection.next_cut
        assert cut is not None
        now, then = selection.now, selection.then(cut).now
        assert now is not None
        assert then is not None
        events, times = block.ragged("items"), block.ragged("times").values
        training = selection.masks(block)[0]
        later = cut.holds_out(block, training, selection.item_keys)
        earlier = training & ~later

        placed, size = events.with_values(self.places[events.values]), self.places.max() + 1
        known = liked(block, earlier) & (placed.values >= 0)
        seen = None if selection.repeats else without_interests(block, earlier)
        goals = liked(block, without_interests(block, later))
        truth = placed.where(first_visits(events, goals, unless=seen))
        contends = truth.values >= 0
        gains = 1 / ideal_dcg(truth, K)[truth.owners()[contends]]

        def by_item(amounts: Array) -> Array:
            totals = np.zeros(size, np.int64)
            np.add.at(totals, truth.values[contends], (amounts * FIXED_POINT_ONE).astype(np.int64))
            return totals

        def faded(items: Ragged, among: Array, at: int, days: Sequence[float], rows: int) -> Array:
            return faded_users(items, times, among, at, days, rows, pair_weights(block, among))

        return {
            "now": faded(events, liked(block, training), now, HALF_LIVES[:-1], len(self.places)),
            "then": faded(placed, known, then, HALF_LIVES, size),
            "gains": by_item(gains),
            "squared_gains": by_item(gains**2),
        }

    def applied(self, catalogue: Catalogue, totals: Totals) -> Catalogue:
        """The catalogue with its trend, given the sums of what was counted."""
        usual = USUAL if self.selection.horizon else NEVER
        gains, squares = (
            totals["gains"] / FIXED_POINT_ONE,
            totals["squared_gains"] / FIXED_POINT_ONE,
        )
        half_life = pick_half_life(totals["then"], gains, squares, usual)
        if half_life == NEVER:
            return catalogue
        users = totals["now"][catalogue.items["timeline_number"], HALF_LIVES.index(half_life)]
        items = catalogue.items.assign(trend=trend_shares(users / FIXED_POINT_ONE, catalogue.pop))
        return replace(catalogue, items=items, half_life_days=half_life)


def with_trends(
    timelines: DataFrame, selections: Mapping[str, Selection], catalogues: Mapping[str, Catalogue]
) -> dict[str, Catalogue]:
    """The folds' catalogues with their trends, in one Spark job. A log without times has none."""
    counters = {
        name: TrendCounter.of(selections[name], catalogue)
        for name, catalogue in catalogues.items()
        if selections[name].next_cut
    }

    def count(block: Block) -> Totals:
        return {(name, key): n for name, own in counters.items() for key, n in own(block).items()}

    found = sum_blocks(timelines, count) if counters else {}
    return dict(catalogues) | {
        name: own.applied(
            catalogues[name], {key: n for (of, key), n in found.items() if of == name}
        )
        for name, own in counters.items()
    }


def pick_half_life(users: Array, gains: Array, squared_gains: Array, usual: float) -> float:
    """The best of `HALF_LIVES`, if it beats the `usual` one by more than a standard error.

    `users` is `faded_users` before the rehearsal's cut. `gains` is what each item would add to the
    users' nDCG after it, in the first place of their lists.
    """
    attention = np.zeros(users.T.shape)
    for row, faded in zip(attention, users.T, strict=True):
        ranking = np.lexsort((-users[:, -1], -faded))[: min(PLACES, np.count_nonzero(users[:, -1]))]
        row[ranking] = discounts(len(ranking))
    best = int(np.argmax(attention @ gains))
    lead = attention[best] - attention[HALF_LIVES.index(usual)]
    return HALF_LIVES[best] if lead @ gains > np.sqrt(lead**2 @ squared_gains) else usual
