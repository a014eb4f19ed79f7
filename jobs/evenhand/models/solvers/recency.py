"""Half-life settings, and the weights that they give to the items of a history.

A user's events of one instant are a basket, and have no order. In a log without times, a whole
history is one basket.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from evenhand.deferred import njit, np, sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

# A history ends this many half-lives back, which keeps a long one cheap to score.
MAX_HALVINGS = 10


def _single_error(words: str) -> WrapValidator:
    """Reports a wrong half-life once, and not once for each type of value that it could be."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"it must be a number from 0.001 up, or {words}") from None

    return WrapValidator(check)


_Positive = Annotated[float, Field(ge=0.001)]
HalfLife = Annotated[_Positive | Literal["never"], _single_error("never")]
HalfLifeOrAuto = Annotated[_Positive | Literal["auto", "never"], _single_error("auto or never")]


def as_number(half_life: HalfLife) -> float:
    return math.inf if half_life == "never" else half_life


@dataclass(frozen=True)
class Fading:
    """Halves a history's weights every so many `items` back, and `days` before its latest visit."""

    items: float = math.inf
    days: float = math.inf

    def weights(self, users: Block, catalogue_size: int) -> sparse.csr_array:
        """Returns a block's users × items, with the weight of the latest visit to each item.

        The items of a basket share the mean weight of the places that it takes up.
        """
        items, times = latest_visits(users)
        sizes = basket_sizes(times).values
        ends = np.cumsum(sizes)
        later = np.repeat(items.offsets[1:], items.lengths) - np.repeat(ends, sizes)
        halvings = later / self.items + days_before_latest(times) / self.days
        weights = np.exp2(-halvings)
        if self.items < math.inf:
            rate = math.log(2) / self.items
            weights *= np.repeat(np.expm1(-rate * sizes) / (sizes * math.expm1(-rate)), sizes)
        if (by_type := history_weights(users, items)) is not None:
            weights *= by_type
        is_kept = halvings <= MAX_HALVINGS
        kept = items.where(is_kept)
        parts = weights[is_kept].astype(np.float32), kept.values, kept.offsets.astype(np.int32)
        return sparse.csr_array(parts, shape=(len(users), catalogue_size))


def history_weights(users: Block, items: Ragged) -> Array | None:
    """Returns the event-type weights of these items of the histories, or None if all are 1."""
    if "history_weights" not in users:
        return None
    positions = np.searchsorted(users.ragged("history").pair_keys(), items.pair_keys())
    return np.asarray(users.ragged("history_weights").values[positions])


def latest_visits(users: Block) -> tuple[Ragged, Ragged]:
    """Returns each user's distinct items by their latest visits, and those visits' times."""
    visits = users.ragged("visits")
    is_latest = _mark_latest(visits.offsets, visits.values)
    return visits.where(is_latest), users.ragged("times").where(is_latest)


def basket_sizes(times: Ragged) -> Ragged:
    """Returns, for each user, the length of each run of equal times."""
    is_start = np.ones(len(times.values) + 1, bool)
    is_start[1:-1] = times.values[1:] != times.values[:-1]
    is_start[times.offsets] = True
    return times.where(is_start[:-1]).with_values(np.diff(np.flatnonzero(is_start)))


def days_before_latest(times: Ragged) -> Array:
    """Returns how many days before its user's latest visit each visit was."""
    latest = times.values[np.repeat(times.offsets[1:] - 1, times.lengths)]
    return (latest - times.values) / DAY_MICROS


@njit(cache=True)
def _mark_latest(offsets: Array, items: Array) -> Array:
    is_latest = np.zeros(len(items), np.bool_)
    last_visitor = np.full(items.max() + 1 if len(items) else 0, -1, np.int32)
    for user in range(len(offsets) - 1):
        for visit in range(offsets[user + 1] - 1, offsets[user] - 1, -1):
            is_latest[visit] = last_visitor[items[visit]] != user
            last_visitor[items[visit]] = user
    return is_latest
