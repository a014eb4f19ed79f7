"""What the geographic models ask of the catalogue."""

from __future__ import annotations

from evenhand.dataset import geo
from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import np, spatial
from evenhand.errors import InputError
from evenhand.models.base import Model
from evenhand.spark.ragged import Array


def coordinates_of(catalogue: Catalogue, settings: Model) -> Array:
    """Each item's latitude and longitude, both NaN if it lacks either. Raises if all do."""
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
    """The haversine distance from each of `points` to each of `others`, at one arcsine a pair."""
    chords = spatial.distance.cdist(geo.unit_vectors(points), geo.unit_vectors(others))
    return np.asarray(2 * geo.EARTH_RADIUS_KM * np.arcsin(np.minimum(chords / 2, 1)))


def chord(km: float) -> float:
    """How far apart the unit vectors of two points are, if the points are `km` apart."""
    return float(2 * np.sin(min(km / geo.EARTH_RADIUS_KM, np.pi) / 2))
