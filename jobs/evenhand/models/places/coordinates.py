"""The items' coordinates and the distances between them, for the geographic models."""

from __future__ import annotations

from evenhand.dataset import geo
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np, spatial
from evenhand.errors import InputError
from evenhand.models.base import Model
from evenhand.spark.ragged import Array


def coordinates_of(catalogue: Catalogue, settings: Model) -> Array:
    """Returns each item's latitude and longitude, or two NaNs. Raises if no item has both."""
    coordinates = catalogue.coordinates
    if coordinates is not None:
        located = ~np.isnan(coordinates).any(axis=1, keepdims=True)
        if located.any():
            return np.where(located, coordinates, np.nan)
    raise InputError(
        f"Model {settings.type} needs coordinates, but no item of the training events has any: "
        "check that the log and the items file use the same ids."
    )


def km_between(points: Array, others: Array) -> Array:
    """Returns the great-circle distance from each of `points` to each of `others`."""
    chords = spatial.distance.cdist(geo.unit_vectors(points), geo.unit_vectors(others))
    return np.asarray(2 * geo.EARTH_RADIUS_KM * np.arcsin(np.minimum(chords / 2, 1)))


def chord(km: float) -> float:
    """Returns how far apart the unit vectors of two points are, if the points are `km` apart."""
    return float(2 * np.sin(min(km / geo.EARTH_RADIUS_KM, np.pi) / 2))
