"""Trains `auto`'s ranker: examples from a window, LightGBM on those, and its trees as arrays.

An example is a candidate of a user at the start of a window. Its label is whether the user had a
goal for it in that window. LightGBM runs only on the driver, and the executors get a `Forest`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.training import EarlierFold
from evenhand.dataset.weights import ideal_dcg
from evenhand.deferred import njit
from evenhand.metrics.per_user import in_same_row, ndcg
from evenhand.models.auto.candidates import TOP, CandidateGenerator, is_monotone, scores_of_model
from evenhand.models.base import with_states
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.ragged import Array, Ragged

# The most users that are sampled from one window.
MAX_USERS = 2_500
# Their candidates are made for as many users at a time as have so many scores, but at least 16.
# Other sizes, such as those of `search.users_per_slice`, could round otherwise and change trees.
EXAMPLE_SLICE_SCORES, EXAMPLE_SLICE_USERS = 1_000_000, 16

MAX_TREES, MAX_LEAVES = 120, 16
# `_score_rows` tells at most 18 leaves apart, and takes a tree's tests three at a time.
assert MAX_LEAVES <= 18
assert (MAX_LEAVES - 1) % 3 == 0
# The users are divided into so many parts, for cross-validation.
PARTS = 3
# Boosting stops when so many trees in a row have not helped the users who were left out.
PATIENCE = 10
# One set for all logs. It was picked on validation windows of four of the benchmark's logs.
LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "num_leaves": MAX_LEAVES,
    "learning_rate": 0.12,
    # Thresholds drawn at random fit the accidents of one window less.
    "extra_trees": True,
    "feature_fraction": 0.5,
    "lambda_l2": 10,
    "min_data_in_leaf": 100,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}
# Of the negative examples below this rank by votes, one in so many is used, and weighs as many.
KEEP_ALL_NEGATIVES, ONE_NEGATIVE_IN = 20, 8
# So many rows of every feature stay in the processor's cache while all trees read them.
ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Examples:
    """The candidates of a sample of the users who have both a history and held-out items."""

    # A hash of each user's id.
    keys: Array
    truth: Ragged
    items: Ragged
    # The features' names.
    names: list[str]
    # A row for each of the `names`, and a column for each of the `items`.
    features: Array
    # By model, each user's nDCG under it alone.
    ndcg: dict[str, Array]

    @staticmethod
    def pooled(parts: Sequence[Examples]) -> Examples:
        def stacked(rows: list[Ragged]) -> Ragged:
            lengths, values = [row.lengths for row in rows], [row.values for row in rows]
            return Ragged.from_lengths(np.concatenate(lengths), np.concatenate(values))

        return Examples(
            np.concatenate([part.keys for part in parts]),
            stacked([part.truth for part in parts]),
            stacked([part.items for part in parts]),
            parts[0].names,
            np.concatenate([part.features for part in parts], axis=1),
            {name: np.concatenate([part.ndcg[name] for part in parts]) for name in parts[0].ndcg},
        )

    @property
    def labels(self) -> Array:
        """Whether its user took each candidate."""
        return in_same_row(self.items, self.truth)

    @property
    def users_with_hits(self) -> int:
        return int(np.count_nonzero(self.items.where(self.labels).lengths))

    def ndcg_by(self, scores: Array) -> Array:
        """Returns each user's nDCG, with the candidates in the order of these scores."""
        order = np.lexsort((-scores, self.items.owners()))
        return ndcg(self.items.with_values(self.items.values[order]), self.truth, TOP)


def examples_of(
    window: EarlierFold, generator: CandidateGenerator, states: Sequence[DataFrame]
) -> Examples:
    """Returns the examples of one window, from models that were fitted on the events before it.

    Some user must have both a history and held-out items. One task makes all examples, in slices
    that no partitioning changes, because a change in a score's last bit can lead to other trees.
    """
    histories = window.training.histories
    schema = ", ".join(f"{name} {kind}" for name, kind in histories.dtypes)
    sample = map_partitions(histories, _sample_of_partition, schema)
    slice_users = max(EXAMPLE_SLICE_USERS, EXAMPLE_SLICE_SCORES // window.training.catalogue.size)
    # Spark sends the functions below to an executor, so they must not hold the window.
    exclusions_of = window.exclusions

    def of_slice(users: Block) -> Examples:
        exclusions, truth = exclusions_of(users), users.ragged("truth")
        als_best = scores_of_model(generator.als, users, exclusions).best
        candidates = generator(users.without_truth(), exclusions, als_best)
        ndcgs = {name: ndcg(best, truth, TOP) for name, best in candidates.best_by_model.items()}
        names = list(candidates.features)
        return Examples(users["key"], truth, candidates.items, names, candidates.matrix(), ndcgs)

    def of_all(users: Block) -> Examples:
        return Examples.pooled(list(map(of_slice, _sample(users).slices(slice_users))))

    return in_one_task(with_states(sample, states), of_all)


def _sample(users: Block) -> Block:
    """Returns the `MAX_USERS` with the lowest keys among those with a history and a truth."""
    (positions,) = np.nonzero(users.ragged("history").lengths * users.ragged("truth").lengths)
    numbers = users["user"][positions]
    first = np.lexsort((numbers, users["key"][positions]))[:MAX_USERS]
    return Block(users.batch.take(positions[first[np.argsort(numbers[first])]]))


def _sample_of_partition(blocks: Iterator[Block]) -> Iterator[Columns]:
    kept: list[Block] = []
    for block in blocks:
        kept = [_sample(Block.stacked([*kept, _sample(block)]))]
    return (sample.columns for sample in kept if sample)


@dataclass(frozen=True)
class Ranker:
    """The trained trees, and what was measured as they were trained."""

    forest: Forest
    # For each example, the log-odds from the trees that never saw its user.
    out_of_fold_scores: Array
    # For each feature, how much its splits lowered the loss.
    gains: Array


def train_ranker(examples: Examples) -> Ranker:
    """Divides the users into parts, boosts trees without each part in turn, and averages them.

    The part that is left out says when to stop, and gives a fair measure of the result.
    """
    import lightgbm

    items, labels = examples.items, examples.labels
    owners, positions = items.owners(), items.positions()
    keys = examples.keys.astype(np.int64)[owners]
    is_always_used = labels | (positions < KEEP_ALL_NEGATIVES)
    is_used = is_always_used | ((positions + keys) % ONE_NEGATIVE_IN == 0)
    # As in nDCG, a user who takes many items counts for no more than one who takes few.
    ideal = ideal_dcg(examples.truth, TOP)
    weights = np.where(is_always_used, 1, ONE_NEGATIVE_IN) * (ideal.mean() / ideal)[owners]
    parts = keys % PARTS
    constraints = [int(is_monotone(name)) for name in examples.names]
    parameters = LIGHTGBM_PARAMETERS | {"monotone_constraints": constraints}

    def dataset(rows: Array, like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        features = examples.features[:, rows].T
        return lightgbm.Dataset(features, labels[rows], like, weights[rows], params=parameters)

    def boost_without(part: int) -> lightgbm.Booster:
        training = dataset(is_used & (parts != part))
        left_out = dataset(is_used & (parts == part), training)
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        return lightgbm.train(parameters, training, MAX_TREES, [left_out], callbacks=[stopping])

    with ThreadPoolExecutor(PARTS) as pool:
        boosters = list(pool.map(boost_without, range(PARTS)))
    models = [booster.dump_model() for booster in boosters]
    out_of_fold = np.zeros(len(labels))
    for part, model in enumerate(models):
        is_left_out = parts == part
        out_of_fold[is_left_out] = Forest.mean_of([model]).score(examples.features[:, is_left_out])
    gains = np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
    return Ranker(Forest.mean_of(models), out_of_fold, gains)


class Forest(NamedTuple):
    """LightGBM's trees as plain arrays, which a kernel scores many rows with at once.

    The kernel is QuickScorer (Lucchese et al., 2015), vectorised over rows. A tree's leaves are the
    bits of a mask, from left to right. Each test that sends a row to the right clears the leaves on
    its left, and the first leaf that remains is the row's.

    Each array has a row for each tree. The first three have a column for each of its tests.
    """

    features: Array
    thresholds: Array
    # The leaves that a row can still reach if its feature is above the threshold.
    survivors: Array
    leaves: Array

    @staticmethod
    def mean_of(models: Sequence[dict[str, Any]]) -> Forest:
        """Returns the forest that scores the mean of these results of `Booster.dump_model`."""
        roots = [tree["tree_structure"] for model in models for tree in model["tree_info"]]
        tests = len(roots), MAX_LEAVES - 1
        forest = Forest(
            np.zeros(tests, np.int32),
            np.full(tests, np.inf, np.float32),
            np.zeros(tests, np.uint32),
            np.zeros((len(roots), MAX_LEAVES)),
        )
        for tree, root in enumerate(roots):
            forest._add_subtree(tree, root, 0)
        return forest._replace(leaves=forest.leaves / len(models))

    def score(self, features: Array) -> Array:
        """Returns the log-odds of each column of `features`, which has a row for each feature."""
        return _score_rows(*self, np.ascontiguousarray(features, np.float32))

    def _add_subtree(self, tree: int, node: dict[str, Any], first: int) -> int:
        """Writes a subtree whose leaves are numbered from `first`, and returns the next number."""
        if "leaf_value" in node:
            self.leaves[tree, first] = node["leaf_value"]
            return first + 1
        middle = self._add_subtree(tree, node["left_child"], first)
        # Rounded down, it divides 32-bit features just as LightGBM's 64-bit threshold does.
        threshold = np.float32(node["threshold"])
        if float(threshold) > node["threshold"]:
            threshold = np.nextafter(threshold, -np.inf)
        test = tree, middle - 1
        self.features[test], self.thresholds[test] = node["split_feature"], threshold
        self.survivors[test] = (1 << MAX_LEAVES) - 1 - ((1 << middle) - (1 << first))
        return self._add_subtree(tree, node["right_child"], middle)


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
            tested, cuts, kept = features[tree], thresholds[tree], survivors[tree]
            # Three tests at a time spare two thirds of the writes to `reachable`.
            for at in range(0, MAX_LEAVES - 1, 3):
                a, b, c = x[tested[at]][rows], x[tested[at + 1]][rows], x[tested[at + 2]][rows]
                a_limit, b_limit, c_limit = cuts[at], cuts[at + 1], cuts[at + 2]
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
