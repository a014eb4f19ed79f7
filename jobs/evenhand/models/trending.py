"""Everyone gets the items with the most users of late."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from evenhand.dataset.training import Training, input_columns
from evenhand.dataset.weights import FIXED_POINT_ONE, faded_users, trend_shares
from evenhand.deferred import np
from evenhand.models.base import Fitted, Model
from evenhand.models.popular import PopularScorer
from evenhand.models.solvers.recency import Span, as_number, history_weights, one_complaint
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array


class Trending(Model):
    reads_times: ClassVar[bool] = True
    explanation = "Offers everyone the items that the most users have chosen lately."
    is_personal = False

    type: Literal["trending"] = "trending"
    input: Literal["binary"] = "binary"
    half_life_days: Annotated[Span | Literal["auto", "never"], one_complaint("auto or never")] = (
        "auto"
    )

    def fit(self, training: Training) -> Fitted:
        if self.half_life_days == "auto":
            return Fitted(PopularScorer(training.catalogue.trend))
        users = trend(training, as_number(self.half_life_days))
        return Fitted(PopularScorer(trend_shares(users, training.catalogue.pop)))


def trend(training: Training, half_life_days: float) -> Array:
    """Each item's users, faded since their latest visit."""
    now, items = training.now, training.catalogue.size
    if now is None:
        return training.catalogue.weighted_pop

    def count(block: Block) -> Totals:
        visits, times = block.ragged("visits"), block.ragged("times").values
        everything, weights = np.ones(len(times), bool), history_weights(block, visits)
        faded = faded_users(visits, times, everything, now, [half_life_days], items, weights)
        return {"users": faded}

    weighted = input_columns("binary", training.histories.columns)
    read = select_columns(
        training.histories, "visits", "times", *(["history", *weighted] if weighted else [])
    )
    return sum_blocks(read, count)["users"][:, 0] / FIXED_POINT_ONE
