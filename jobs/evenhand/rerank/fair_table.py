"""FA*IR's table of minimum counts, with the exact adjustment for testing every prefix.

Zehlike et al. (2017) for one protected group and (2022) for several; the first is a case of the
second. Arrays over counts have an axis for each group.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache

from evenhand.deferred import np
from evenhand.spark.ragged import Array

Proportions = tuple[float, ...]

# Probabilities that are equal as fractions do occur, and rounding must not tell them apart.
EQUAL_UP_TO = 1 + 1e-10


@lru_cache(maxsize=256)
def fair_table(k: int, p: Proportions, alpha: float) -> Array:
    """k × groups: how many items of each group every prefix needs.

    A ranking drawn at random with proportions `p` fails the test behind it with probability at
    most `alpha`, and would fail any stricter one more often than that.
    """
    cdf = prefix_cdf(k, p)
    levels = np.unique(np.append(cdf[cdf <= alpha * EQUAL_UP_TO], 0))
    too_strict = bisect_right(levels, alpha * EQUAL_UP_TO, key=lambda c: failure(cdf, p, c))
    return minimum_counts(cdf, levels[too_strict - 1])


def prefix_cdf(k: int, p: Proportions) -> Array:
    """At [n - 1, x]: the chance that n draws give each group g at most x[g] items."""
    cdf = np.empty((k, *_no_draws(k, p).shape))
    mass = _no_draws(k, p)
    for position in range(k):
        cdf[position] = mass = _draw(mass, p)
    for axis in range(1, cdf.ndim):
        np.cumsum(cdf, axis=axis, out=cdf)
    return cdf


def failure(cdf: Array, p: Proportions, level: float) -> float:
    """The chance that some prefix of a random ranking fails the test at `level`."""
    mass, failed = _no_draws(len(cdf), p), 0.0
    for prefix in cdf:
        mass = _draw(mass, p)
        fails = ~_passes(prefix, level)
        failed += mass[fails].sum()
        mass[fails] = 0
    return failed


def minimum_counts(cdf: Array, level: float) -> Array:
    """The table for a test at this level, built a position at a time.

    Where a prefix would fail, it asks for one more of the group that helps most, or the first such.
    """
    groups = cdf.ndim - 1
    counts = np.zeros(groups, np.int64)
    table = np.empty((len(cdf), groups), np.int64)
    for position, prefix in enumerate(cdf):
        if not _passes(prefix[tuple(counts)], level):
            chances = np.array(
                [prefix[tuple(child)] for child in counts + np.eye(groups, dtype=int)]
            )
            counts[np.argmax(chances * EQUAL_UP_TO >= chances.max())] += 1
        table[position] = counts
    return table


def _passes(chance: Array, level: float) -> Array:
    return chance > level * EQUAL_UP_TO


def _no_draws(k: int, p: Proportions) -> Array:
    mass = np.zeros((k + 1,) * len(p))
    mass.flat[0] = 1
    return mass


def _draw(mass: Array, p: Proportions) -> Array:
    # No mass wraps around, because no count reaches k before the last draw.
    moved = sum(share * np.roll(mass, 1, axis=group) for group, share in enumerate(p))
    return max(0, 1 - sum(p)) * mass + moved
