"""How popular the items on each user's list are.

How far each user would travel. Places without coordinates are passed over.
"""

import numpy as np

from evenhand.dataset.geo import distance_km
from evenhand.metrics.inputs import ItemFacts, Lists, Users
from evenhand.spark.ragged import Array


def popularity(lists: Lists, users: Users) -> dict[str, Array]:
    return list_popularity(lists, users.items)


def list_popularity(lists: Lists, items: ItemFacts) -> dict[str, Array]:
    """Eqs. 5 to 7 of Machado et al. (2024), and EPC of Sánchez et al. (2023)."""
    arp, tail = lists.mean(items.pop[lists.items]), items.tail[lists.items]
    return {
        "arp": arp,
        "arp_norm": arp / items.pop.max(),
        "epc": 1 - arp / items.training_users,
        "aplt": lists.mean(tail),
        "aplt_discounted": lists.sum(tail * lists.attention),
        "aclt": lists.sum(tail),
    }


def disparity(lists: Lists, users: Users, protected: Array | None) -> dict[str, Array]:
    """Eq. 3 of Machado et al. (2024). `protected` marks catalogue items, and None is the tail."""
    items = users.items
    if protected is None:
        protected = items.tail
    else:
        protected = np.pad(protected, (0, len(items.tail) - items.size))
    share_of_catalogue = protected[: items.size].mean()
    return {"demographic_disparity": lists.mean(protected[lists.items]) - share_of_catalogue}


def category_popularity(lists: Lists, users: Users) -> dict[str, Array]:
    places = users.items.category_place[lists.items]
    known = ~np.isnan(places)
    return {"popc": lists.where(known).mean(places[known])}


def distance(lists: Lists, users: Users) -> dict[str, Array]:
    """DistT and DistU of Sánchez et al. (2023). Both are sums over the list, in km."""
    coordinates = users.items.coordinates
    if coordinates is None:
        return {}
    located = lists.where(~np.isnan(coordinates[lists.items, 0]))
    places = coordinates[located.items]
    legs = np.where(located.positions > 0, distance_km(np.roll(places, 1, axis=0), places), 0)
    return {
        "distt": located.sum(legs),
        "distu": located.sum(distance_km(users.midpoints[located.owners], places)),
    }
