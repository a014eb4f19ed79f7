"""Bought together: the items that have recently shared the most baskets with an item."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal

from pydantic import Field

from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import np, sparse
from evenhand.errors import InputError
from evenhand.limits import MAX_BASKET_PAIRS
from evenhand.models.base import Fitted, Model
from evenhand.models.shelf_training import ShelfTraining
from evenhand.models.solvers.recency import HalfLife, as_number
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.models.topk import scores_at, top_k_sparse
from evenhand.spark.blocks import Block, in_one_task
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import DAY_MICROS

# A basket counts as size ** SIZE_POWER, so that large baskets do not dominate.
SIZE_POWER = -0.75
# A pair's count is divided by the partner's total ** PARTNER_POWER, so that best sellers do not.
PARTNER_POWER = 0.2
# However old a basket is, it still orders the partners of an item that has no newer one.
MAX_HALVINGS = 60
# The table is learnt inside one task, from about this many items of baskets at most.
MAX_LINES = 20_000_000
# Pairs are counted for a few items at a time: about this many, and one item's more.
SLICE_PAIRS = 20_000_000


class Together(Model):
    """Bought together: counts the baskets that two items share. It is for a shelf with `for: item`.

    A basket counts its size to the power −0.75, and a partner's count is divided by its own total
    to the power 0.2, so that large baskets and best sellers do not dominate. An item's best partner
    scores 1. Only goals count, guests' too. Baskets of over 500 items are left out, and beyond 20
    million events baskets are sampled.
    """

    explanation = "Offers the items that have lately shared the most baskets with an item."
    lists_for = ("item",)
    reads_baskets = True
    reads_type_weights: ClassVar[bool] = False

    type: Literal["together"] = "together"
    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    half_life_days: HalfLife = 30.0
    """A basket counts half for every so many days before the newest one. With `never`, all count
    alike."""
    neighbours: int = Field(100, ge=1, le=1_000)
    """How many partners each item keeps. It is lowered if the table would pass 30 million
    entries."""

    def fit(self, training: Training) -> Fitted:
        # A pipeline file is refused earlier, but a notebook's recipe gets this far.
        if not isinstance(training, ShelfTraining):
            raise InputError(
                "The model together makes lists for items, so it needs a shelf with for: item."
            )
        items, half_life = training.catalogue.size, as_number(self.half_life_days)
        neighbours = min(self.neighbours, MAX_BASKET_PAIRS // items)

        def learn(block: Block) -> sparse.csr_array:
            days = (block["time"].max() - block["time"]) / DAY_MICROS
            recency = np.exp2(-np.minimum(days / half_life, MAX_HALVINGS))
            return partner_table(block.ragged("items"), recency, items, neighbours)

        baskets = training.baskets(MAX_LINES)
        empty = sparse.csr_array((items, items), dtype=np.float32)
        return Fitted(TogetherScorer(in_one_task(baskets, learn, "lot", if_empty=empty)))


@dataclass(frozen=True)
class TogetherScorer(SparseScorer):
    # Row i holds the partners of item i.
    partners: sparse.csr_array

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        return interaction_matrix(users, "binary", self.partners.shape[0]) @ self.partners


def partner_table(baskets: Ragged, recency: Array, items: int, neighbours: int) -> sparse.csr_array:
    """Returns items × items, with each item's strongest partners, scaled so that its best has 1.

    `recency` has a weight for each basket. A tie goes to the smaller item.
    """
    weights = np.repeat(recency * baskets.lengths**SIZE_POWER, baskets.lengths)
    totals = np.bincount(baskets.values, weights, items)

    def matrix(values: Array) -> sparse.csr_array:
        return sparse.csr_array((values, baskets.values, baskets.offsets), (baskets.size, items))

    baskets_by_item = matrix(weights).T.tocsr()
    items_by_basket = matrix(totals[baskets.values] ** -PARTNER_POWER)
    sizes = np.repeat(baskets.lengths, baskets.lengths)
    pairs = np.cumsum(np.bincount(baskets.values, sizes, items))
    cuts, slices = np.flatnonzero(np.diff(pairs // SLICE_PAIRS)) + 1, []
    for first, stop in pairwise([0, *cuts, items]):
        # In 32 bits, sums that differ only in the order of their terms tie.
        shared = (baskets_by_item[first:stop] @ items_by_basket).astype(np.float32)
        rows = Ragged(shared.indptr, shared.indices)
        shared.data[rows.values == first + rows.owners()] = -np.inf
        kept = top_k_sparse(shared, neighbours)
        strengths = scores_at(shared, kept)
        strengths /= strengths[kept.offsets[kept.owners()]]
        slices.append(sparse.csr_array((strengths, kept.values, kept.offsets), shared.shape))
    return sparse.vstack(slices, "csr")
