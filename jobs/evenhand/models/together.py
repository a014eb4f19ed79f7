"""Bought together: the items that share the most baskets with an item, of late."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from evenhand.config.models import Model
from evenhand.config.shelves import ONLY_FOR_ITEMS
from evenhand.deferred import njit, np, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted, Training, interaction_matrix
from evenhand.models.shelf_training import ShelfTraining
from evenhand.models.solvers.recency import HalfLife, as_number
from evenhand.models.solvers.topk import kth_highest
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block, in_one_task
from evenhand.tables import DAY_MICROS

# A basket counts its size to this power, and a partner's count is divided by its own to that one.
SIZE_POWER, PARTNER_POWER = -0.75, 0.2
# However old a basket is, it still orders the partners of an item that has no newer one.
MOST_HALVINGS = 60
# The table is learnt inside one task, from about this many items of baskets at most.
MAX_LINES = 20_000_000
# The table is broadcast. A wide catalogue gets fewer neighbours an item, to stay within this.
MAX_NEIGHBOUR_PAIRS = 30_000_000
# Pairs are counted for so few items at a time that there cannot be more than this many.
SLICE_PAIRS = 20_000_000


class Together(Model):
    type: Literal["together"] = "together"
    input: Literal["binary"] = "binary"
    half_life_days: HalfLife = 30.0
    neighbours: int = Field(100, ge=1, le=1_000)

    def fit(self, training: Training) -> Fitted:
        if not isinstance(training, ShelfTraining):
            raise InputError(f"{ONLY_FOR_ITEMS.capitalize()}.")
        items, half_life = training.catalogue.size, as_number(self.half_life_days)
        neighbours = min(self.neighbours, MAX_NEIGHBOUR_PAIRS // items)

        def learnt(block: Block) -> sparse.csr_array:
            days = (block["time"].max() - block["time"]) / DAY_MICROS
            recency = np.exp2(-np.minimum(days / half_life, MOST_HALVINGS))
            return partners(block.ragged("items"), recency, items, neighbours)

        share = MAX_LINES / max(training.catalogue.items["events"].sum(), 1)
        baskets = training.baskets().where(f"lot < {share}")
        nothing = sparse.csr_array((items, items), dtype=np.float32)
        return Fitted(TogetherScorer(in_one_task(baskets, learnt, "lot", if_empty=nothing)))


@dataclass(frozen=True)
class TogetherScorer:
    # Row i holds the partners of item i.
    partners: sparse.csr_array

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        own = interaction_matrix(users, "binary", self.partners.shape[0])
        found = (own @ self.partners).tocoo()
        scores = np.full(found.shape, -np.inf, np.float32)
        scores[found.row, found.col] = found.data
        return scores


def partners(baskets: Ragged, recency: Array, items: int, neighbours: int) -> sparse.csr_array:
    """Items × items, with each item's strongest partners, scaled so that its best has 1.

    A tie goes to the smaller item.
    """
    weights = np.repeat(recency * baskets.lengths**SIZE_POWER, baskets.lengths)
    totals = np.bincount(baskets.values, weights, items)

    def matrix(values: Array) -> sparse.csr_array:
        return sparse.csr_array((values, baskets.values, baskets.offsets), (baskets.size, items))

    holders = matrix(weights).T.tocsr()
    contents = matrix(totals[baskets.values] ** -PARTNER_POWER)
    step, slices = max(1, SLICE_PAIRS // items), []
    for first in range(0, items, step):
        # Going through CSC leaves each row's items ascending, without sorting them.
        shared = (holders[first : first + step] @ contents).tocsc().tocsr()
        # In 32 bits, sums that differ only in the order of their terms tie.
        shared = shared.astype(np.float32)
        _keep_strongest(shared.indptr, shared.indices, shared.data, first, neighbours)
        shared.eliminate_zeros()
        slices.append(shared)
    return sparse.vstack(slices, "csr")


@njit(cache=True)
def _keep_strongest(starts: Array, others: Array, strengths: Array, first: int, most: int) -> None:
    """Scales each row's `most` strongest, and sets the rest and the item's own to 0, in place."""
    for row in range(len(starts) - 1):
        own, ids = strengths[starts[row] : starts[row + 1]], others[starts[row] : starts[row + 1]]
        best, room = 0.0, most
        for at in range(len(own)):
            own[at] *= ids[at] != first + row
            best = max(best, own[at])
        floor = kth_highest(own, most)
        for strength in own:
            room -= strength > floor
        for at in range(len(own)):
            is_kept = own[at] > floor or (own[at] == floor and room > 0)
            room -= own[at] == floor
            own[at] = own[at] / best if is_kept and best else 0
