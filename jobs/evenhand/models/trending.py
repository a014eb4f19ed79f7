"""Everyone gets the items with the most recent users."""

from __future__ import annotations

from typing import Literal

from evenhand.dataset.training import Training, input_columns
from evenhand.dataset.weights import FIXED_POINT_ONE, faded_users, trend_shares
from evenhand.deferred import np
from evenhand.models.base import Fitted, Model
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.recency import HalfLifeOrAuto, as_number, history_weights
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array


class Trending(Model):
    """Gives every user, with or without a history, the items with the most recent users.

    Each user of an item counts half for every half-life since their latest event for it. Popularity
    breaks ties, and in a log without times this is `popular`.
    """

    reads_times = True
    explanation = "Offers everyone the items that the most users have chosen lately."
    is_personal = False

    type: Literal["trending"] = "trending"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    half_life_days: HalfLifeOrAuto = "auto"
    """A number of days, `never` or `auto`. With `auto`, each fold splits its training events
    once more, and takes whichever of 2, 7, 28 or 112 days, or never, best predicts the later
    part. The best must lead by a standard error, or else it is 7 days, or never for a split
    without a common cut in time. The `trending` baseline and fallback use that choice too."""

    def fit(self, training: Training) -> Fitted:
        if self.half_life_days == "auto":
            return Fitted(PopularScorer(training.catalogue.trend))
        users = recent_users(training, as_number(self.half_life_days))
        return Fitted(PopularScorer(trend_shares(users, training.catalogue.pop)))


def recent_users(training: Training, half_life_days: float) -> Array:
    """Counts each item's users, halved for every half-life since their latest visit to it."""
    now, items = training.now, training.catalogue.size
    if now is None:
        return training.catalogue.weighted_pop

    def count(block: Block) -> Totals:
        visits, times = block.ragged("visits"), block.ragged("times").values
        everything, weights = np.ones(len(times), bool), history_weights(block, visits)
        faded = faded_users(visits, times, everything, now, [half_life_days], items, weights)
        return {"users": faded}

    weighted = input_columns("binary", training.histories.columns)
    histories = select_keeping_fusion(
        training.histories, "visits", "times", *(["history", *weighted] if weighted else [])
    )
    return sum_blocks(histories, count)["users"][:, 0] / FIXED_POINT_ONE
