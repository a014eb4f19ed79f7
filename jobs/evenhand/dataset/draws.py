"""Random numbers that are drawn from hashes of ids, and not from a generator.

A generator's numbers go by position, so one new item would change the numbers of all that follow
it, and with them everyone's lists. A *key* is a hash of a user's or an item's id, and gets the same
numbers on every night and in any partitioning.
"""

from __future__ import annotations

from typing import NamedTuple

from evenhand.deferred import np
from evenhand.spark.ragged import Array

# SplitMix64's step from one number of a sequence to the next (Steele et al., 2014).
STEP = 0x9E3779B97F4A7C15


class Keys(NamedTuple):
    """The keys of the rows and the columns of a users × items matrix."""

    users: Array
    items: Array

    @staticmethod
    def by_position(shape: tuple[int, int]) -> Keys:
        """Returns keys for a matrix whose users and items have no ids."""
        return Keys(np.arange(shape[0]), np.arange(shape[0], sum(shape)))


def draw(keys: Array, seed: int = 0) -> Array:
    """Returns a number between 0 and 1 for each key, from the finaliser of SplitMix64.

    Example:
        >>> bool(draw(np.array([7, 8]))[1] == draw(np.array([8, 9]))[0])
        True
    """
    return np.asarray(_mix(keys, seed) / 2.0**64)


def draw_for_pairs(user_keys: Array, item_keys: Array, seed: int = 0) -> Array:
    """Returns such a number for each pair of a user and an item. The two arrays are broadcast."""
    user, item = (keys.astype(np.uint32).astype(np.uint64) for keys in (user_keys, item_keys))
    return draw(user << 32 | item, seed)


def draw_rows(keys: Array, width: int, seed: int = 0) -> Array:
    """Returns a row of such numbers for each key, in 32 bits, such as an item's first factors."""
    starts, rows = _mix(keys, seed), np.empty((len(keys), width), np.float32)
    # One column at a time, since the table may take gigabytes even in 32 bits.
    for column in range(width):
        rows[:, column] = draw(starts, column)
    return rows


def draw_centred_rows(keys: Array, width: int, seed: int = 0) -> Array:
    """Returns `draw_rows`, shifted and stretched to a mean of 0 and a variance of 1."""
    rows = draw_rows(keys, width, seed)
    rows -= 0.5
    rows *= 12**0.5
    return rows


def _mix(keys: Array, seed: int) -> Array:
    mixed = keys.astype(np.uint64) + np.uint64((seed + 1) * STEP % 2**64)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> 31)
