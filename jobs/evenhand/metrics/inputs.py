"""What a metric sees: facts about items, a block of test users, and one list for each of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.geo import midpoints
from evenhand.dataset.item_columns import item_categories
from evenhand.dataset.weights import discounts
from evenhand.spark.ragged import Array, Ragged


@dataclass(frozen=True)
class ItemFacts:
    """What metrics know of each item, by number.

    Items unknown to training, from `size` on, are tail with a pop of 0.
    """

    size: int
    training_users: int
    pop: Array
    tail: Array
    # The mean place of the item's categories, from 1/K for the rarest to 1; NaN without any.
    category_place: Array
    coordinates: Array | None

    @staticmethod
    def of(catalogue: Catalogue) -> "ItemFacts":
        def extended(known: Array, fill: float) -> Array:
            shape = (catalogue.numbered_items - catalogue.size, *known.shape[1:])
            return np.concatenate([known, np.full(shape, fill, known.dtype)])

        coordinates = catalogue.coordinates
        return ItemFacts(
            size=catalogue.size,
            training_users=catalogue.training_users,
            pop=extended(catalogue.pop, 0),
            tail=extended(catalogue.tail, True),
            category_place=extended(_category_places(catalogue), np.nan),
            coordinates=None if coordinates is None else extended(coordinates, np.nan),
        )


@dataclass(frozen=True)
class Users:
    items: ItemFacts
    history: Ragged
    truth: Ragged

    @cached_property
    def midpoints(self) -> Array:
        assert self.items.coordinates is not None
        return midpoints(self.history, self.items.coordinates)


@dataclass(frozen=True)
class Lists:
    """Each user's top k. An entry is one item on one list."""

    entries: Ragged
    k: int

    @staticmethod
    def top(lists: Ragged, k: int) -> "Lists":
        too_long = lists.lengths.max(initial=0) > k
        return Lists(lists.where(lists.positions() < k) if too_long else lists, k)

    @property
    def items(self) -> Array:
        return self.entries.values

    @cached_property
    def owners(self) -> Array:
        return self.entries.owners()

    @cached_property
    def positions(self) -> Array:
        return self.entries.positions()

    @cached_property
    def served(self) -> Array:
        return self.entries.lengths > 0

    @cached_property
    def attention(self) -> Array:
        """Each entry's rank discount, scaled so that those of a list sum to 1."""
        weights = discounts(self.k)[self.positions]
        return weights / self.sum(weights)[self.owners]

    def where(self, keep: Array) -> "Lists":
        return Lists(self.entries.where(keep), self.k)

    def sum(self, values: Array) -> Array:
        """Adds up a value for each entry to one for each user; NaN for a user without a list."""
        return np.where(self.served, np.bincount(self.owners, values, self.entries.size), np.nan)

    def mean(self, values: Array) -> Array:
        return self.sum(values) / np.maximum(self.entries.lengths, 1)


def _category_places(catalogue: Catalogue) -> Array:
    events = catalogue.category_events
    ascending = sorted(events, key=lambda name: (events[name], name))
    places = {name: place / len(events) for place, name in enumerate(ascending, 1)}
    by_item = (
        item_categories(catalogue.with_untrained.items).map(places).astype(float).groupby(level=0)
    )
    return np.asarray(by_item.mean().reindex(range(catalogue.size)), np.float64)
