"""The metrics that have a value for each user: accuracy, and a list's popularity and distances.

To add one, write a function from `Lists` and `Users` to a value for each user, with NaN for the
users whom it leaves out, and add it to `PER_USER`. Its name goes in `list_stats.METRIC_NAMES` and
in the report's terms. Means, groups of users and logging then follow, in the same Spark job.

An item's *pop* is its number of training users, and a rank's *discount* is 1 / log2(rank + 1).
The papers are Machado, Brandão and Marques-Neto (2024) and Sánchez, Bellogín and Boratto (2023).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.dataset import geo
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_categories
from evenhand.dataset.weights import discounts, ideal_dcg
from evenhand.metrics.list_stats import REVENUE
from evenhand.spark.ragged import Array, Ragged

# What a metric is given


@dataclass(frozen=True)
class ItemFacts:
    """What metrics know of each item, by number.

    Items unknown to training, from `size` on, are long tail with a pop of 0.
    """

    size: int
    training_users: int
    pop: Array
    tail: Array
    # The mean rank of the item's categories, from 1/K for the rarest of K to 1; NaN without any.
    category_rank: Array
    coordinates: Array | None
    # 0 for an item without one.
    prices: Array | None = None

    @staticmethod
    def of(catalogue: Catalogue) -> "ItemFacts":
        def extended(trained: Array, fill: float) -> Array:
            shape = (catalogue.numbered_items - len(trained), *trained.shape[1:])
            return np.concatenate([trained, np.full(shape, fill, trained.dtype)])

        coordinates = catalogue.coordinates
        prices = catalogue.with_untrained.prices if "price" in catalogue.items else None
        return ItemFacts(
            size=catalogue.size,
            training_users=catalogue.training_users,
            pop=extended(catalogue.pop, 0),
            tail=extended(catalogue.tail, True),
            category_rank=extended(_category_ranks(catalogue), np.nan),
            coordinates=None if coordinates is None else extended(coordinates, np.nan),
            prices=None if prices is None else extended(np.nan_to_num(prices), 0),
        )


@dataclass(frozen=True)
class Users:
    """A block of test users: their training items, and the held-out items to be found."""

    items: ItemFacts
    history: Ragged
    truth: Ragged

    @cached_property
    def midpoints(self) -> Array:
        assert self.items.coordinates is not None
        return geo.midpoints(self.history, self.items.coordinates)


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
        """Each entry's item."""
        return self.entries.values

    @cached_property
    def owners(self) -> Array:
        """Each entry's user, as a row of the block."""
        return self.entries.owners()

    @cached_property
    def positions(self) -> Array:
        """Each entry's position in its list, from 0."""
        return self.entries.positions()

    @cached_property
    def served(self) -> Array:
        """Marks the users whose list is not empty."""
        return self.entries.lengths > 0

    @cached_property
    def rank_weights(self) -> Array:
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


def _category_ranks(catalogue: Catalogue) -> Array:
    events = catalogue.category_events
    ascending = sorted(events, key=lambda name: (events[name], name))
    ranks = {name: rank / len(events) for rank, name in enumerate(ascending, 1)}
    by_entry = item_categories(catalogue.with_untrained.items).map(ranks).astype(float)
    return np.asarray(by_entry.groupby(level=0).mean().reindex(range(catalogue.size)), np.float64)


# Accuracy


def hit_metrics(lists: Lists, truth: Ragged) -> dict[str, Array]:
    """Returns each accuracy metric for each user. All must have some truth.

    A user without a list scores zero, and is left out of the two metrics that end in `_served`.

    - `ndcg`: the discounts of the hits, over those of an ideal list of min(k, size of truth).
    - `precision`: hits / k, also for a short list.
    - `recall`: hits / size of truth.
    - `hit_rate`: 1 if there is a hit.
    - `map`: the sum of the precision at each hit, over min(k, size of truth).
    - `user_coverage`: 1 if the user has a list.
    """
    is_hit = in_same_row(lists.entries, truth)
    owners, positions = lists.owners[is_hit], lists.positions[is_hit]
    hits = np.bincount(owners, minlength=truth.size)
    hits_so_far = lists.entries.where(is_hit).positions() + 1
    summed_precisions = np.bincount(owners, hits_so_far / (positions + 1), truth.size)
    precision, gain = hits / lists.k, _ndcg(lists, truth, is_hit)
    return {
        "ndcg": gain,
        "precision": precision,
        "recall": hits / truth.lengths,
        "hit_rate": np.minimum(hits, 1.0),
        "map": summed_precisions / np.minimum(truth.lengths, lists.k),
        "ndcg_served": np.where(lists.served, gain, np.nan),
        "precision_served": np.where(lists.served, precision, np.nan),
        "user_coverage": lists.served.astype(float),
    }


def revenue(lists: Lists, users: Users) -> dict[str, Array]:
    """Returns the sum of the prices of each user's hits, at one unit of each."""
    if users.items.prices is None:
        return {}
    hits = lists.where(in_same_row(lists.entries, users.truth))
    return {REVENUE: np.bincount(hits.owners, users.items.prices[hits.items], users.truth.size)}


def ndcg(lists: Ragged, truth: Ragged, k: int) -> Array:
    """Returns each row's nDCG at k. It is NaN where `truth` is empty, as that is no test user."""
    top = Lists.top(lists, k)
    return _ndcg(top, truth, in_same_row(top.entries, truth))


def in_same_row(entries: Ragged, truth: Ragged) -> Array:
    """Marks the entries that are in the same row of `truth`."""
    # The last key is one that no entry has, so that every search ends on a key.
    truth_keys = np.append(np.sort(truth.pair_keys()), np.iinfo(np.int64).max)
    entry_keys = entries.pair_keys()
    return np.asarray(truth_keys[np.searchsorted(truth_keys, entry_keys)] == entry_keys)


def _ndcg(lists: Lists, truth: Ragged, is_hit: Array) -> Array:
    weights = discounts(lists.k)
    gain = np.bincount(lists.owners[is_hit], weights[lists.positions[is_hit]], truth.size)
    return gain / ideal_dcg(truth, lists.k)


# Bias. These leave out the users without a list.


def list_popularity(lists: Lists, items: ItemFacts) -> dict[str, Array]:
    """Returns how popular each list is: Eqs. 5 to 7 of Machado et al., and EPC of Sánchez et al.

    - `arp`: the mean pop. `arp_norm` is that over the largest pop.
    - `epc`: the mean of 1 − pop / training users.
    - `aplt`: the long tail's share. `aplt_discounted` weighs the entries by their discounts.
    - `aclt`: the number of long-tail items.
    """
    arp, tail = lists.mean(items.pop[lists.items]), items.tail[lists.items]
    return {
        "arp": arp,
        "arp_norm": arp / items.pop.max(),
        "epc": 1 - arp / items.training_users,
        "aplt": lists.mean(tail),
        "aplt_discounted": lists.sum(tail * lists.rank_weights),
        "aclt": lists.sum(tail),
    }


def disparity(lists: Lists, items: ItemFacts, protected: Array | None) -> dict[str, Array]:
    """Returns the protected items' share of each list, less their share of the catalogue.

    That is Eq. 3 of Machado et al. `protected` marks catalogue items, and None is the long tail.
    """
    if protected is None:
        protected = items.tail
    else:
        protected = np.pad(protected, (0, len(items.tail) - items.size))
    share_of_catalogue = protected[: items.size].mean()
    return {"demographic_disparity": lists.mean(protected[lists.items]) - share_of_catalogue}


def category_popularity(lists: Lists, users: Users) -> dict[str, Array]:
    """Returns PopC of Sánchez et al.: the mean `category_rank` of the items that have one."""
    ranks = users.items.category_rank[lists.items]
    has_category = ~np.isnan(ranks)
    return {"popc": lists.where(has_category).mean(ranks[has_category])}


def distance(lists: Lists, users: Users) -> dict[str, Array]:
    """Returns DistT and DistU of Sánchez et al., in km. Places without coordinates are passed over.

    - `distt`: the sum of the distances between consecutive places.
    - `distu`: the sum of the distances from the midpoint of the user's training places. A user
      without such places is left out.
    """
    coordinates = users.items.coordinates
    if coordinates is None:
        return {}
    located = lists.where(~np.isnan(coordinates[lists.items, 0]))
    places = coordinates[located.items]
    legs = np.where(located.positions > 0, geo.distance_km(np.roll(places, 1, axis=0), places), 0)
    return {
        "distt": located.sum(legs),
        "distu": located.sum(geo.distance_km(users.midpoints[located.owners], places)),
    }


# The evaluator adds `disparity`, whose protected items differ from one label to the next.
PER_USER: tuple[Callable[[Lists, Users], dict[str, Array]], ...] = (
    lambda lists, users: hit_metrics(lists, users.truth),
    lambda lists, users: list_popularity(lists, users.items),
    revenue,
    category_popularity,
    distance,
)
