"""How all the lists together spread over the catalogue."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenhand.metrics.inputs import ItemFacts, Lists
from evenhand.spark.ragged import Array


@dataclass(frozen=True)
class Exposure:
    """By item number: the lists that hold the item, and the attention that they give it."""

    counts: Array
    attention: Array

    @staticmethod
    def of(lists: Lists, items: ItemFacts) -> "Exposure":
        size = len(items.pop)
        return Exposure(
            np.bincount(lists.items, minlength=size),
            np.bincount(lists.items, lists.attention, size),
        )

    def __add__(self, other: "Exposure") -> "Exposure":
        return Exposure(self.counts + other.counts, self.attention + other.attention)


def spread(lists_by_item: Array, items: ItemFacts) -> dict[str, float]:
    """Returns coverage, Gini and PopI, given how many lists hold each item."""
    n = items.size
    counts, tail = lists_by_item[:n], items.tail[:n]
    found: dict[str, Any] = {"coverage": np.mean(counts > 0)}
    if tail.any():
        found["tail_coverage"] = np.mean(counts[tail] > 0)
    if counts.any():
        found["gini"] = gini(counts)
        if n > 1:
            found["gini_diversity"] = 1 - found["gini"] * n / (n - 1)
        curve = popi_curve(counts, items.pop[:n])
        found["popi"] = (curve[:-1] + curve[1:]).sum() / (2 * n)
    return {name: float(value) for name, value in found.items()}


def attention_gaps(exposure: Exposure, items: ItemFacts, demand: Array) -> dict[str, float]:
    """Returns ExpP and ExpR. `demand` is, for each item, how many users' truth holds it."""
    if not exposure.counts.any():
        return {}
    shares = exposure.attention / exposure.attention.sum()
    return {
        "expp": float(np.sum((shares[: items.size] - 1 / items.size) ** 2)),
        "expr": float(np.sum((shares - demand / demand.sum()) ** 2)),
    }


def gini(counts: Array) -> float:
    n = len(counts)
    return float(np.arange(1 - n, n, 2.0) @ np.sort(counts) / n / counts.sum())


def popi_curve(counts: Array, pop: Array) -> Array:
    """The running share of the recommended items' popularity, least recommended first."""
    mass = np.cumsum(np.where(counts > 0, pop, 0)[np.lexsort((pop, counts))])
    return np.asarray(mass / mass[-1])
