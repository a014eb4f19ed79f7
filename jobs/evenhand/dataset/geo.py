"""Distances and midpoints on the globe. A point is (latitude, longitude) in degrees."""

from __future__ import annotations

from evenhand.deferred import np
from evenhand.spark.ragged import Array, Ragged

EARTH_RADIUS_KM = 6371.0


def distance_km(here: Array, there: Array) -> Array:
    """Returns haversine distances, broadcast over leading axes. NaN if either point is unknown."""
    here, there = np.radians(here), np.radians(there)
    half_sines = np.sin((there - here) / 2) ** 2
    chord = half_sines[..., 0] + np.cos(here[..., 0]) * np.cos(there[..., 0]) * half_sines[..., 1]
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(chord, 1)))


def unit_vectors(points: Array) -> Array:
    """Returns the points as (x, y, z) on a sphere of radius 1."""
    lat, lon = np.radians(points).T
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def midpoints(history: Ragged, coordinates: Array) -> Array:
    """Returns the centre of each user's located places; NaN for a user who has none."""
    located = history.where(~np.isnan(coordinates[history.values, 0]))
    owners, vectors = located.owners(), unit_vectors(coordinates[located.values])
    x, y, z = (np.bincount(owners, axis, minlength=located.size) for axis in vectors.T)
    centres = np.degrees(np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], axis=-1))
    centres[located.lengths == 0] = np.nan
    return centres
