"""Trains `auto`'s ranker: makes examples from a window, and fits networks to those.

An example is a candidate of a user at the start of a window. Its label is whether the user had a
goal for it in that window. Training runs on the driver, and the executors get a `Ranker`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import threadpoolctl
from pyspark.sql import DataFrame

from evenhand.dataset.draws import draw_for_pairs
from evenhand.dataset.training import EarlierFold
from evenhand.dataset.weights import ideal_dcg
from evenhand.metrics.per_user import in_same_row, ndcg
from evenhand.models.auto.candidates import CandidateGenerator, group_of, scores_of_model
from evenhand.models.auto.features import TOP
from evenhand.models.auto.network import L2, Network, Scaling, train_network
from evenhand.models.base import with_states
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import single_task_threads

# The most users that are sampled from one window, and how many of them measure the methods.
MAX_USERS, MEASURED_USERS = 6_000, 2_000
# `als` scores every item for each of them, so on a wide catalogue only those may be left.
MAX_SCORES = 1_000_000_000
# Their candidates are made for as many users at a time as have so many scores, but at least 16.
# Other sizes, such as those of `search.users_per_slice`, could round otherwise.
EXAMPLE_SLICE_SCORES, EXAMPLE_SLICE_USERS = 1_000_000, 16

# The users are divided into so many parts, for cross-validation.
PARTS = 3
# Of the negative examples below this rank by votes, one in so many is used, and weighs as many.
KEEP_ALL_NEGATIVES, ONE_NEGATIVE_IN = 20, 8
# No split has this seed, or the sample would depend on what was held out.
SAMPLE_SEED = -2
# All the users of a window of time saw the same items sell, so their examples say less than their
# number suggests. With the usual penalty, the ranker would change with each night's windows.
L2_BY_TIME = 50.0
# The inputs and the hidden units of so many candidates stay in the processor's cache.
CANDIDATES_AT_ONCE = 2_048


@dataclass(frozen=True)
class Examples:
    """The candidates of a sample of the users who have both a history and held-out items."""

    # A hash of each user's id.
    keys: Array
    # Marks the users who have all their candidates. The others have only those with a weight.
    is_measured: Array
    truth: Ragged
    # In the order of their votes.
    items: Ragged
    # For each of the `items`: how many candidates it stands for in training, which may be none, and
    # a random number from a hash of its id and its user's.
    weights: Array
    draws: Array
    # The features' names.
    names: list[str]
    # A row for each of the `names`, and a column for each of the `items`.
    features: Array
    # By model, each measured user's nDCG under it alone.
    ndcg: dict[str, Array]

    @staticmethod
    def pooled(parts: Sequence[Examples]) -> Examples:
        """Returns the examples of all parts, with the features and the models that all have."""

        def stacked(rows: list[Ragged]) -> Ragged:
            lengths, values = [row.lengths for row in rows], [row.values for row in rows]
            return Ragged.from_lengths(np.concatenate(lengths), np.concatenate(values))

        names = [name for name in parts[0].names if all(name in part.names for part in parts)]
        models = [name for name in parts[0].ndcg if all(name in part.ndcg for part in parts)]
        return Examples(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.is_measured for part in parts]),
            stacked([part.truth for part in parts]),
            stacked([part.items for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.draws for part in parts]),
            names,
            np.hstack([part.features[list(map(part.names.index, names))] for part in parts]),
            {name: np.concatenate([part.ndcg[name] for part in parts]) for name in models},
        )

    @property
    def labels(self) -> Array:
        """Whether its user took each candidate."""
        return in_same_row(self.items, self.truth)

    @property
    def users_with_hits(self) -> int:
        return int(np.count_nonzero(self.items.where(self.labels).lengths))

    def ndcg_by_votes(self) -> Array:
        """Returns each measured user's nDCG, with the candidates in the order that they have."""
        return np.asarray(ndcg(self.items, self.truth, TOP)[self.is_measured])

    def ndcg_by(self, scores: Array) -> Array:
        """Returns each measured user's nDCG, with the candidates in the order of these scores."""
        order = np.lexsort((-scores, self.items.owners()))
        ordered = self.items.with_values(self.items.values[order])
        return np.asarray(ndcg(ordered, self.truth, TOP)[self.is_measured])


def examples_of(
    window: EarlierFold, generator: CandidateGenerator, states: Sequence[DataFrame]
) -> Examples:
    """Returns the examples of one window, from models that were fitted on the events before it.

    Some user must have both a history and held-out items. One task makes all examples, in slices
    that no partitioning changes, so that none changes even the last bit of a score.
    """
    histories = window.training.histories
    schema = ", ".join(f"{name} {kind}" for name, kind in histories.dtypes)
    size = int(np.clip(MAX_SCORES // window.training.catalogue.size, MEASURED_USERS, MAX_USERS))
    sample = map_partitions(histories, partial(_sample_of_partition, size), schema)
    slice_users = max(EXAMPLE_SLICE_USERS, EXAMPLE_SLICE_SCORES // window.training.catalogue.size)
    threads = single_task_threads(histories.sparkSession)
    # Spark sends the functions below to an executor, so they must not hold the window.
    exclusions_of, item_keys = window.exclusions, window.training.catalogue.keys

    def of_slice(users: Block, last_measured: int) -> Examples:
        exclusions, truth = exclusions_of(users), users.ragged("truth")
        als_best = scores_of_model(generator.als, users, exclusions).best
        candidates = generator(users.without_truth(), exclusions, als_best)
        keys, items, names = users["key"], candidates.items, list(candidates.features)
        is_measured, owners = keys <= last_measured, items.owners()
        ndcgs = {
            name: ndcg(best, truth, TOP)[is_measured]
            for name, best in candidates.best_by_model.items()
        }
        draws = draw_for_pairs(keys[owners], item_keys[items.values], SAMPLE_SEED)
        # One random number gives two: its first digit samples the negatives, and the rest remain.
        draws, lots = np.modf(draws * ONE_NEGATIVE_IN)
        is_always_used = in_same_row(items, truth) | (items.positions() < KEEP_ALL_NEGATIVES)
        weights = np.where(is_always_used, 1, ONE_NEGATIVE_IN * (lots == 0))
        kept = is_measured[owners] | (weights > 0)
        by_candidate = items.where(kept), weights[kept], draws[kept]
        features = candidates.matrix(names)[:, kept]
        return Examples(keys, is_measured, truth, *by_candidate, names, features, ndcgs)

    def of_all(users: Block) -> Examples:
        users = _sample(size, users)
        last_measured = np.sort(users["key"])[:MEASURED_USERS][-1]
        with threadpoolctl.threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
            slices = users.slices(slice_users)
            return Examples.pooled([*pool.map(of_slice, slices, repeat(last_measured))])

    return in_one_task(with_states(sample, states), of_all)


def _sample(size: int, users: Block) -> Block:
    """Returns the `size` users with the lowest keys among those with a history and a truth."""
    (positions,) = np.nonzero(users.ragged("history").lengths * users.ragged("truth").lengths)
    numbers = users["user"][positions]
    first = np.lexsort((numbers, users["key"][positions]))[:size]
    return Block(users.batch.take(positions[first[np.argsort(numbers[first])]]))


def _sample_of_partition(size: int, blocks: Iterator[Block]) -> Iterator[Columns]:
    kept: list[Block] = []
    for block in blocks:
        kept = [_sample(size, Block.stacked([*kept, _sample(size, block)]))]
    return (sample.columns for sample in kept if sample)


@dataclass(frozen=True)
class Ranker:
    """Predicts from a candidate's features whether its user will take it."""

    # The features that it reads.
    names: list[str]
    scaling: Scaling
    network: Network

    def log_odds(self, features: Array) -> Array:
        """Returns the log-odds of each column of `features`, which has a row for each feature."""
        scores = np.empty(features.shape[1])
        for start in range(0, len(scores), CANDIDATES_AT_ONCE):
            columns = slice(start, start + CANDIDATES_AT_ONCE)
            scores[columns] = self.network.log_odds(self.scaling.inputs(features[:, columns]))
        return scores


class TrainedRanker(NamedTuple):
    """A ranker, and what was measured as it was trained."""

    ranker: Ranker
    # For each example, the log-odds from the network that never saw its user.
    out_of_fold_scores: Array
    # For each group of features, its share of what all groups' absence would add to the loss.
    importance: dict[str, float]


def train_ranker(examples: Examples, is_split_by_time: bool) -> TrainedRanker:
    """Divides the users into parts, trains a network without each part in turn, and averages them.

    The part that is left out gives a fair measure of the result.
    """
    items, labels = examples.items, examples.labels
    owners = items.owners()
    is_used = examples.weights > 0
    # As in nDCG, a user who takes many items counts for no more than one who takes few.
    ideal = ideal_dcg(examples.truth, TOP)
    weights = examples.weights * (ideal.mean() / ideal)[owners]
    parts = (examples.keys.astype(np.int64) % PARTS)[owners]
    l2 = L2_BY_TIME if is_split_by_time else L2
    scaling = Scaling.of(examples.features[:, is_used])
    inputs = scaling.inputs(examples.features)

    def train_without(part: int) -> Network:
        rows = is_used & (parts != part)
        return train_network(
            inputs[rows], labels[rows], weights[rows], examples.draws[rows], part, l2
        )

    # BLAS rounds differently with each number of threads.
    with threadpoolctl.threadpool_limits(1), ThreadPoolExecutor(PARTS) as pool:
        networks = list(pool.map(train_without, range(PARTS)))
    out_of_fold = np.zeros(len(labels))
    for part, network in enumerate(networks):
        out_of_fold[parts == part] = network.log_odds(inputs[parts == part])
    network = Network.mean_of(networks)
    loss_of = partial(network.loss, labels=labels[is_used], weights=weights[is_used])
    importance = _importance(examples.names, inputs[is_used], loss_of)
    return TrainedRanker(Ranker(examples.names, scaling, network), out_of_fold, importance)


def _importance(
    names: list[str], inputs: Array, loss_of: Callable[[Array], float]
) -> dict[str, float]:
    """Returns how much the loss rises with each group of inputs at its mean, as shares."""
    groups, loss, rises = [*map(group_of, names)], loss_of(inputs), {}
    for group in dict.fromkeys(groups):
        # The last input is the constant for the biases.
        is_kept = np.array([*(other != group for other in groups), True])
        if (rise := loss_of(inputs * is_kept) - loss) > 0:
            rises[group] = rise
    return {group: rise / sum(rises.values()) for group, rise in rises.items()}
