"""How far each user would travel. Places without coordinates are passed over."""

import numpy as np

from evenhand.dataset.geo import distance_km
from evenhand.metrics.inputs import Lists, Users
from evenhand.spark.ragged import Array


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
