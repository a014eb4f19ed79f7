"""What is trending in each fold: each item's users, with recent ones counting for more.

Each fold tunes the half-life by a backtest. It splits its training events once more, and picks the
half-life whose trend on the earlier events best predicts the later ones. So its held-out events
have no influence. The later part is as long as the test period, or 14 days if the split gives none.

The best half-life must lead by a standard error, or else the default of 7 days stays. With the
splits `last_per_user` and `random`, users have no common "now", and the default is never to fade.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.event_roles import liked, without_interests
from evenhand.dataset.histories import first_visits, pair_weights
from evenhand.dataset.splits import Selection
from evenhand.dataset.weights import (
    FIXED_POINT_ONE,
    discounts,
    faded_users,
    ideal_dcg,
    trend_shares,
)
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.ragged import Array, Ragged

# Half-lives, in days.
NO_FADING, DEFAULT_HALF_LIFE = math.inf, 7.0
HALF_LIVES = (2.0, DEFAULT_HALF_LIFE, 28.0, 112.0, NO_FADING)
# Only this many of the most popular items take part in the backtest.
BACKTEST_ITEMS = 50_000
# A trend is judged on this many ranks, since users who have seen its first items get later ones.
JUDGED_RANKS = 30
# A user's hits are weighted as in nDCG at this length of list.
K = 10


def with_trends(
    timelines: DataFrame, selections: Mapping[str, Selection], catalogues: Mapping[str, Catalogue]
) -> dict[str, Catalogue]:
    """Adds its trend to each fold's catalogue, in one Spark job. A log without times has none."""
    counters = {
        name: TrendCounter.of(selections[name], catalogue)
        for name, catalogue in catalogues.items()
        if selections[name].next_cut
    }

    def count(block: Block) -> Totals:
        return {
            (name, key): amount
            for name, counter in counters.items()
            for key, amount in counter(block).items()
        }

    totals = sum_blocks(timelines, count) if counters else {}
    trended = dict(catalogues)
    for name, counter in counters.items():
        of_fold = {key: amount for (fold, key), amount in totals.items() if fold == name}
        trended[name] = counter.applied(catalogues[name], of_fold)
    return trended


@dataclass(frozen=True)
class TrendCounter:
    """Counts, in blocks of timelines, all that one fold's trend and its backtest need."""

    selection: Selection
    # By the timelines' item number: the rank among the `BACKTEST_ITEMS`, or -1.
    ranks: Array

    @staticmethod
    def of(selection: Selection, catalogue: Catalogue) -> "TrendCounter":
        timeline_numbers = catalogue.items["timeline_number"].to_numpy()
        most_popular = timeline_numbers[catalogue.by_popularity[:BACKTEST_ITEMS]]
        ranks = np.full(catalogue.numbered_items, -1, np.int32)
        ranks[most_popular] = range(len(most_popular))
        return TrendCounter(selection, ranks)

    def __call__(self, block: Block) -> Totals:
        """Counts each item's users, weighted by recency, and its hits in the backtest.

        The users are counted at the end of training (`now`) and at the backtest's cut (`then`).
        `gains` are the hits after that cut.
        """
        selection, cut = self.selection, self.selection.next_cut
        assert cut is not None
        now, then = selection.now, selection.then(cut).now
        assert now is not None
        assert then is not None
        events, times = block.ragged("items"), block.ragged("times").values
        training = selection.masks(block)[0]
        later = cut.holds_out(block, training, selection.item_keys)
        earlier = training & ~later

        ranked, size = events.with_values(self.ranks[events.values]), self.ranks.max() + 1
        known = liked(block, earlier) & (ranked.values >= 0)
        seen = None if selection.repeats else without_interests(block, earlier)
        goals = liked(block, without_interests(block, later))
        truth = ranked.where(first_visits(events, goals, unless=seen))
        takes_part = truth.values >= 0
        gains = 1 / ideal_dcg(truth, K)[truth.owners()[takes_part]]

        def by_item(amounts: Array) -> Array:
            totals = np.zeros(size, np.int64)
            fixed_point = (amounts * FIXED_POINT_ONE).astype(np.int64)
            np.add.at(totals, truth.values[takes_part], fixed_point)
            return totals

        def faded(items: Ragged, among: Array, at: int, days: Sequence[float], rows: int) -> Array:
            return faded_users(items, times, among, at, days, rows, pair_weights(block, among))

        return {
            "now": faded(events, liked(block, training), now, HALF_LIVES[:-1], len(self.ranks)),
            "then": faded(ranked, known, then, HALF_LIVES, size),
            "gains": by_item(gains),
            "squared_gains": by_item(gains**2),
        }

    def applied(self, catalogue: Catalogue, totals: Totals) -> Catalogue:
        """Returns the catalogue with its trend, given the sums of what was counted."""
        default = DEFAULT_HALF_LIFE if self.selection.horizon else NO_FADING
        gains = totals["gains"] / FIXED_POINT_ONE
        squares = totals["squared_gains"] / FIXED_POINT_ONE
        half_life = pick_half_life(totals["then"], gains, squares, default)
        if half_life == NO_FADING:
            return catalogue
        users = totals["now"][catalogue.items["timeline_number"], HALF_LIVES.index(half_life)]
        items = catalogue.items.assign(trend=trend_shares(users / FIXED_POINT_ONE, catalogue.pop))
        return replace(catalogue, items=items, half_life_days=half_life)


def pick_half_life(users: Array, gains: Array, squared_gains: Array, default: float) -> float:
    """Returns the best of `HALF_LIVES`, if it beats the `default` by more than a standard error.

    `users` is `faded_users` before the backtest's cut. `gains` is what each item would add to the
    users' nDCG after it, at the top of their lists.
    """
    rank_weights = np.zeros(users.T.shape)
    unfaded = users[:, -1]
    for row, faded in zip(rank_weights, users.T, strict=True):
        ranking = np.lexsort((-unfaded, -faded))[: min(JUDGED_RANKS, np.count_nonzero(unfaded))]
        row[ranking] = discounts(len(ranking))
    best = int(np.argmax(rank_weights @ gains))
    lead = rank_weights[best] - rank_weights[HALF_LIVES.index(default)]
    return HALF_LIVES[best] if lead @ gains > np.sqrt(lead**2 @ squared_gains) else default
