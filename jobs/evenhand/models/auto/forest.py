"""LightGBM's trees as plain arrays, and a kernel that scores many rows with them at once.

It is QuickScorer (Lucchese et al., 2015), vectorised over rows. A tree's leaves are the bits of a
mask, from left to right. Each test that sends a row to the right clears the leaves on its left, and
the first leaf that remains is the row's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evenhand.deferred import njit
from evenhand.spark.ragged import Array

MAX_LEAVES = 16
# So many rows of every feature stay in the processor's cache while all trees read them.
ROWS_AT_ONCE = 512


class Forest(NamedTuple):
    """Each array has a row for each tree. The first three have a column for each of its tests."""

    features: Array
    thresholds: Array
    # The leaves that a row can still reach if its feature is above the threshold.
    survivors: Array
    leaves: Array

    @staticmethod
    def mean_of(models: Sequence[dict[str, Any]]) -> Forest:
        """The forest that scores the mean of these models, each from `Booster.dump_model`."""
        roots = [tree["tree_structure"] for model in models for tree in model["tree_info"]]
        tests = len(roots), MAX_LEAVES - 1
        forest = Forest(
            np.zeros(tests, np.int32),
            np.full(tests, np.inf, np.float32),
            np.zeros(tests, np.uint32),
            np.zeros((len(roots), MAX_LEAVES)),
        )
        for tree, root in enumerate(roots):
            forest._plant(tree, root, 0)
        return forest._replace(leaves=forest.leaves / len(models))

    def score(self, features: Array) -> Array:
        """The raw score of each column of `features`, which has a row for each feature."""
        return _score_rows(*self, np.ascontiguousarray(features, np.float32))

    def _plant(self, tree: int, node: dict[str, Any], first: int) -> int:
        """Writes a subtree whose leaves are numbered from `first`, and returns the next number."""
        if "leaf_value" in node:
            self.leaves[tree, first] = node["leaf_value"]
            return first + 1
        middle = self._plant(tree, node["left_child"], first)
        # Rounded down, it divides 32-bit features just as LightGBM's 64-bit threshold does.
        threshold = np.float32(node["threshold"])
        if float(threshold) > node["threshold"]:
            threshold = np.nextafter(threshold, -np.inf)
        test = tree, middle - 1
        self.features[test], self.thresholds[test] = node["split_feature"], threshold
        self.survivors[test] = (1 << MAX_LEAVES) - 1 - ((1 << middle) - (1 << first))
        return self._plant(tree, node["right_child"], middle)


@njit(cache=True, nogil=True)
def _score_rows(
    features: Array, thresholds: Array, survivors: Array, leaves: Array, x: Array
) -> Array:
    scores = np.zeros(x.shape[1])
    every_leaf = np.uint32((1 << MAX_LEAVES) - 1)
    reachable = np.empty(ROWS_AT_ONCE, np.uint32)
    # Modulo 19, the powers of two below 2^18 all differ.
    by_lowest_bit = np.zeros((len(leaves), 19))
    for leaf in range(MAX_LEAVES):
        by_lowest_bit[:, (1 << leaf) % 19] = leaves[:, leaf]
    for start in range(0, len(scores), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        totals = scores[rows]
        for tree in range(len(leaves)):
            reachable[:] = every_leaf
            tested, limits, kept = features[tree], thresholds[tree], survivors[tree]
            # Three tests at a time spare two thirds of the writes to `reachable`.
            for at in range(0, MAX_LEAVES - 1, 3):
                a, b, c = x[tested[at]][rows], x[tested[at + 1]][rows], x[tested[at + 2]][rows]
                a_limit, b_limit, c_limit = limits[at], limits[at + 1], limits[at + 2]
                a_kept, b_kept, c_kept = kept[at], kept[at + 1], kept[at + 2]
                for row in range(len(a)):
                    reachable[row] &= (
                        (a_kept if a[row] > a_limit else every_leaf)
                        & (b_kept if b[row] > b_limit else every_leaf)
                        & (c_kept if c[row] > c_limit else every_leaf)
                    )
            for row in range(len(totals)):
                lowest_bit = np.uint32(reachable[row] & ~(reachable[row] - np.uint32(1)))
                totals[row] += by_lowest_bit[tree, lowest_bit % np.uint32(19)]
    return scores
