"""Divides the users into shards, and the bounds among the shards, so that each is solved alone.

A user's shard follows from their number, so the lists do not depend on Spark's partitions. The
shards' bounds add up to the whole, so if each shard keeps its own, all lists together keep the
guarantees. Shards are large and alike, so little is lost by this, and the gap includes that.
"""

import math
from dataclasses import replace

import numpy as np

from evenhand.recommend.guarantees.bounds import NO_CEILING, PLACES, Bounds
from evenhand.spark.ragged import Array

# A shard has about so many options at most, which take about 500 MB in the auction.
SHARD_OPTIONS = 16_000_000


def shard_count(users: int, options_per_user: int) -> int:
    return min(math.ceil(users * options_per_user / SHARD_OPTIONS), users)


def shard_of(users: Array, shards: int) -> Array:
    return users % shards


def divide(
    bounds: Bounds, by_item: Array, options: Array, earlier: list[Bounds] | None = None
) -> list[Bounds]:
    """Returns each shard's bounds: what it has, and its part of what is missing or spare.

    Args:
        bounds: The bounds of all lists together.
        by_item: For each shard, its items' exposure, from `count_exposure`.
        options: Shards × items, with how many of the shard's users have the item as an option.
        earlier: If `by_item` is the outcome of a try that failed, the shards' bounds in that try.
            A shard that missed one is asked for no more of it.
    """
    if len(by_item) == 1:
        return [bounds]
    has = np.array([bounds.exposure(of_shard) for of_shard in by_item])
    could_give = (bounds.members @ options.T).T
    could_shed = np.ones_like(has)
    if earlier:
        could_give = could_give * (has >= np.array([each.floors for each in earlier]))
        could_shed = has <= np.array([each.ceilings for each in earlier])
    # Exposure by rank is divided in whole places, or each shard would spend one on a fraction.
    total = by_item.sum(axis=(0, 2))
    place = np.where(bounds.by_rank, total[1] // max(total[PLACES], 1), 1)

    floors = _moved_to(bounds.floors, has, could_give, has, place, round_up=True)
    least = np.maximum(has, floors)
    has_ceiling = bounds.ceilings < NO_CEILING
    ceiling = np.where(has_ceiling, bounds.ceilings, 0)
    spare = (least - np.maximum(floors, 0)) * could_shed
    ceilings = _moved_to(ceiling, least, np.ones_like(has), spare, place, round_up=False)
    ceilings = np.where(has_ceiling, ceilings, NO_CEILING)

    coverable, min_covered = _divide_coverage(bounds, by_item[:, PLACES], options, earlier)
    return [
        replace(bounds, floors=floor, ceilings=most, coverable=items, min_covered=int(count))
        for floor, most, items, count in zip(floors, ceilings, coverable, min_covered, strict=True)
    ]


def _divide_coverage(
    bounds: Bounds, places: Array, options: Array, earlier: list[Bounds] | None
) -> tuple[Array, Array]:
    """Gives each item to one shard, and returns each shard's items and how many it must list."""
    shards, items = places.shape
    # The shard that lists an item most, or else has it as an option most. Ties take turns.
    turns = (np.arange(shards)[:, None] + np.arange(items)) % shards
    claims = np.where(places.any(axis=0), places, options).astype(np.int64) * shards + turns
    coverable = (claims.argmax(axis=0) == np.arange(shards)[:, None]) & bounds.coverable
    covered = (coverable & (places > 0)).sum(axis=1, keepdims=True)
    could_add = (coverable & (places == 0) & (options > 0)).sum(axis=1, keepdims=True)
    if earlier:
        could_add = could_add * (covered >= np.array([[each.min_covered] for each in earlier]))
    wanted, one = np.array([bounds.min_covered]), np.ones(1, np.int64)
    min_covered = _moved_to(wanted, covered, could_add, covered, one, round_up=True)
    return coverable, np.maximum(min_covered[:, 0], 0)


def _moved_to(
    totals: Array, amounts: Array, to_add: Array, to_remove: Array, unit: Array, round_up: bool
) -> Array:
    """Changes shards × groups `amounts` until each column adds up to its total, in whole units.

    What is added is in proportion to `to_add`, and what is removed to `to_remove`.
    """
    difference = totals - amounts.sum(axis=0)
    units = -(-difference // unit) if round_up else difference // unit
    weights = np.where(units > 0, to_add, to_remove).astype(float)
    weights[:, ~weights.any(axis=0)] = 1
    # Each group's remainder goes to other shards, by a sequence that spreads evenly over [0, 1).
    offsets = np.arange(len(totals)) * (math.sqrt(5) - 1) / 2 % 1
    edges = np.floor(np.cumsum(weights, axis=0) / weights.sum(axis=0) * np.abs(units) + offsets)
    edges[-1] = np.abs(units)
    parts = np.diff(np.minimum(edges, np.abs(units)).astype(np.int64), axis=0, prepend=0)
    return np.asarray(amounts + np.sign(units) * parts * unit)
