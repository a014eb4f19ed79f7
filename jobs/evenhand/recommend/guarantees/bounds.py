"""Guarantees as numbers: a floor and a ceiling for each group of items, and a count of items.

A *group* is the items of one value under one guarantee, such as one seller's. Exposure is counted
in whole numbers, so that its sum is the same in any order: in places, or by rank in millionths of a
first place.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_values, membership_matrix
from evenhand.dataset.weights import discounts
from evenhand.recommend.guarantee_settings import COVERAGE_KEY, ExposureGuarantee, Guarantees
from evenhand.recommend.rules.apply import on_offer
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.ragged import Array, Ragged

FIRST_PLACE = 1_000_000
NO_CEILING = 2**60
# The rows of what `count_exposure` returns.
PLACES, BY_RANK = 0, 1
# A product such as 0.29 × 100 must count as the whole number that it stands for.
ROUNDING_MARGIN = 1e-7


def rank_weights(k: int) -> Array:
    """Returns the exposure by rank of each of the first k places."""
    return np.asarray(np.rint(FIRST_PLACE * discounts(k)), np.int64)


def count_exposure(lists: Ragged, items: int) -> Array:
    """Returns each item's exposure on these lists, in the two rows `PLACES` and `BY_RANK`."""
    weights = rank_weights(int(lists.lengths.max(initial=0)))[lists.positions()]
    counts = np.bincount(lists.values, minlength=items), np.bincount(lists.values, weights, items)
    return np.array(counts).astype(np.int64)


class Prices(NamedTuple):
    """What the bounds add to a listed item's score: the multipliers of the linear programme."""

    # For each group: above 0 where its floor binds, and below 0 where its ceiling does.
    groups: Array
    # For each item, what it gets for the sake of coverage.
    items: Array


@dataclass(frozen=True)
class Bounds:
    """What some lists must hold together: those of all users, or of one shard.

    Attributes:
        members: Groups × numbered items, with a 1 for each item of a group.
        by_rank: Marks the groups whose exposure is weighted by rank.
        floors: Each group's least exposure.
        ceilings: Each group's most exposure, or `NO_CEILING`.
        coverable: Marks the items that count towards coverage.
        min_covered: How many of those must be on some list.
    """

    members: sparse.csr_array
    by_rank: Array
    floors: Array
    ceilings: Array
    coverable: Array
    min_covered: int

    @property
    def place(self) -> Array:
        """For each group, the exposure of a first place."""
        return np.where(self.by_rank, FIRST_PLACE, 1)

    def exposure(self, by_item: Array) -> Array:
        """Returns each group's exposure, given the items' from `count_exposure`."""
        return np.where(self.by_rank, *(self.members @ by_item[row] for row in (BY_RANK, PLACES)))

    def outside(self, by_item: Array) -> Array:
        """Marks the groups that are below their floor or above their ceiling."""
        exposure = self.exposure(by_item)
        return np.asarray((exposure < self.floors) | (exposure > self.ceilings))

    def covered(self, by_item: Array) -> int:
        return int(np.count_nonzero(by_item[PLACES][self.coverable]))

    def hold(self, by_item: Array) -> bool:
        return self.covered(by_item) >= self.min_covered and not self.outside(by_item).any()

    def fewest_replacements(self, by_item: Array) -> float:
        """Returns a number of entries below which no replacements can meet the floors."""
        short = np.maximum(self.floors - self.exposure(by_item), 0) / self.place
        return float(short.sum() / self.members.sum(axis=0).max(initial=1))

    def bonuses(self, prices: Prices) -> Array:
        """Returns what the prices add to each item, in the two columns `PLACES` and `BY_RANK`."""
        for_places = self.members.T @ np.where(self.by_rank, 0, prices.groups) + prices.items
        return np.column_stack([for_places, self.members.T @ (prices.groups * self.by_rank)])

    def least_bonus(self, prices: Prices) -> float:
        """Returns the least sum of bonuses that any lists within these bounds collect."""
        binding = np.where(prices.groups < 0, self.ceilings, self.floors) / self.place
        cheapest_items = np.sort(prices.items[self.coverable])[: self.min_covered]
        return float(prices.groups @ binding + cheapest_items.sum())


@dataclass(frozen=True)
class Groups:
    """The groups that some guarantees are about, on one catalogue.

    Attributes:
        guarantees: The settings.
        table: A row for each group: its guarantee's `key`, its `value`, its `items` on offer, and
            the `own_share` of which its bounds are multiples.
        members: Groups × numbered items, with a 1 for each item of a group.
        gets_floor: Marks the groups to which their guarantee's floor applies.
        coverable: Marks the items that count towards coverage.
    """

    guarantees: Guarantees
    table: pd.DataFrame
    members: sparse.csr_array
    gets_floor: Array
    coverable: Array

    @staticmethod
    def of(guarantees: Guarantees, catalogue: Catalogue, rules: Rules) -> "Groups":
        items, is_trained = catalogue.with_untrained.items, catalogue.with_untrained.is_trained
        offered = on_offer(rules, items)
        columns = {"key": "", "value": "", "items": 0, "own_share": 0.0, "gets_floor": True}
        tables = [pd.DataFrame(columns, index=[])]
        members = [sparse.csr_array((0, len(items)), dtype=np.int64)]
        for key, guarantee in guarantees.by_key().items():
            table, of_values = _groups_of(guarantee, items, offered, is_trained)
            tables.append(table.assign(key=key))
            members.append(of_values)
        table = pd.concat(tables, ignore_index=True)
        all_members, gets_floor = sparse.vstack(members, format="csr"), table.pop("gets_floor")
        return Groups(guarantees, table, all_members, gets_floor.to_numpy(bool), is_trained)

    @property
    def catalogue_size(self) -> int:
        return int(self.coverable.sum())

    def without_empty_floors(self) -> "Groups":
        """Returns these groups, with no floor for a stated value that has no item on offer."""
        return replace(self, gets_floor=self.gets_floor & (self.table["items"].to_numpy() > 0))

    def bounds(self, places: int, by_rank: int) -> Bounds:
        """Returns the bounds for lists that have this much exposure in all, in each measure."""
        count = len(self.table)
        floors, ceilings = np.zeros(count, np.int64), np.full(count, NO_CEILING)
        is_by_rank = np.zeros(count, bool)
        for key, guarantee in self.guarantees.by_key().items():
            rows = (self.table["key"] == key).to_numpy()
            is_by_rank[rows] = guarantee.by == "rank"
            own_places = self.table["own_share"].to_numpy(float)[rows] * places
            place = by_rank / max(places, 1) if guarantee.by == "rank" else 1
            # A share that the user has stated holds strictly. One that follows from sales or from
            # the catalogue is rounded in the lists' favour, since most are a fraction of a place.
            if guarantee.floor:
                least = guarantee.floor * own_places
                floors[rows] = _up(place * (_down(least) if guarantee.of else least))
            if guarantee.at_most:
                most = guarantee.at_most * own_places
                ceilings[rows] = _down(place * (_up(most) if guarantee.of else most))
        floors *= self.gets_floor
        to_cover = (self.guarantees.coverage or 0) * self.catalogue_size
        min_covered = math.ceil(to_cover - ROUNDING_MARGIN)
        return Bounds(self.members, is_by_rank, floors, ceilings, self.coverable, min_covered)

    def bounds_for(self, by_item: Array) -> Bounds:
        """Returns the bounds for lists as long as those whose exposure this is."""
        return self.bounds(*by_item.sum(axis=1).tolist())

    def broken(self, by_item: Array) -> dict[str, int]:
        """Returns, by the key of each guarantee that lists break, how many groups or items miss."""
        bounds = self.bounds_for(by_item)
        broken = dict(self.table["key"][bounds.outside(by_item)].value_counts(sort=False))
        broken[COVERAGE_KEY] = bounds.min_covered - bounds.covered(by_item)
        return {key: int(count) for key, count in broken.items() if count > 0}


def _groups_of(
    guarantee: ExposureGuarantee, items: pd.DataFrame, offered: Array, is_trained: Array
) -> tuple[pd.DataFrame, sparse.csr_array]:
    """Returns one guarantee's rows of `Groups.table` and of `Groups.members`."""
    if guarantee.column:
        written = item_values(items, guarantee.column)
        values = written.str.casefold()
    else:
        values = written = items["id"].reset_index(drop=True)
    membership, names = membership_matrix(values, len(items))
    members = membership.T.tocsr().astype(np.int64)

    if guarantee.shares:
        stated = [
            name.strip().casefold() if guarantee.column else name for name in guarantee.shares
        ]
        # A value that no item has gets the empty last row, so that its floor is reported as unmet.
        with_empty_row = sparse.vstack([members, sparse.csr_array((1, len(items)), dtype=np.int64)])
        members = with_empty_row.tocsr()[names.get_indexer(stated)]
        table = {"value": list(guarantee.shares), "own_share": list(guarantee.shares.values())}
        return pd.DataFrame(table | {"items": members @ offered, "gets_floor": True}), members

    counted = offered & is_trained
    amounts = counted * (items["recent_sales"].to_numpy() if guarantee.of == "sales" else 1)
    rows = pd.DataFrame(
        {
            "value": written.groupby(values.to_numpy()).first().reindex(names).to_numpy(),
            # A value without events has no share of its own, but a plain ceiling binds it too.
            "items": members @ (offered if guarantee.at_most and not guarantee.of else counted),
            "gets_floor": members @ counted > 0,
            "own_share": members @ amounts / max(amounts.sum(), 1) if guarantee.of else 1.0,
        }
    )
    has_items = np.flatnonzero(rows["items"] > 0)
    return rows.iloc[has_items], members[has_items]


def _up(amounts: Array) -> Array:
    return np.ceil(amounts - ROUNDING_MARGIN)


def _down(amounts: Array) -> Array:
    return np.floor(amounts + ROUNDING_MARGIN)
