"""What the ranker learns from: the candidates of some users at a cut, and which they then took."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.training import Window
from evenhand.metrics.accuracy import in_same_row, ndcg
from evenhand.models.auto.candidates import PER_SOURCE, TOP, CandidateGenerator, scores_of_source
from evenhand.models.base import with_states
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.ragged import Array, Ragged

RETURNING = "size(history) > 0 and size(truth) > 0"
MAX_USERS = 2_500
SLICE_SCORES, MIN_SLICE_USERS = 1_000_000, 16


@dataclass(frozen=True)
class Examples:
    """A sample of the users who have both a history and held-out items."""

    # A hash of each one's id.
    keys: Array
    truth: Ragged
    items: Ragged
    names: list[str]
    # A row for each of the `names`, and a column for each of the `items`.
    features: Array
    # By source, each user's nDCG under it alone.
    ndcg: dict[str, Array]

    @staticmethod
    def pooled(parts: Sequence[Examples]) -> Examples:
        def stacked(rows: list[Ragged]) -> Ragged:
            lengths, values = [x.lengths for x in rows], [x.values for x in rows]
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
        """Each user's nDCG, with the candidates in the order of these scores."""
        order = np.lexsort((-scores, self.items.owners()))
        return ndcg(self.items.with_values(self.items.values[order]), self.truth, TOP)


def examples_of(
    window: Window, proposer: CandidateGenerator, states: Sequence[DataFrame]
) -> Examples:
    """The examples of one window, from sources fitted before it. Some user must return in it.

    One task makes them all, in slices that no partitioning changes: trees would blow up the last
    bit of a score into another ranker.
    """
    histories = window.training.histories
    schema = ", ".join(f"{name} {kind}" for name, kind in histories.dtypes)
    sample = map_partitions(histories, _sample_of_partition, schema)
    slice_users = max(MIN_SLICE_USERS, SLICE_SCORES // window.training.catalogue.size)
    exclusions = window.exclusions

    def of_slice(users: Block) -> Examples:
        barred, truth = exclusions(users), users.ragged("truth")
        by_als = scores_of_source(proposer.als, users, barred, PER_SOURCE).best
        found = proposer(users.without_truth(), barred, by_als)
        alone = {name: ndcg(best, truth, TOP) for name, best in found.best.items()}
        names = list(found.features)
        return Examples(users["key"], truth, found.items, names, found.matrix(), alone)

    def of_all(users: Block) -> Examples:
        return Examples.pooled(list(map(of_slice, _sample(users).slices(slice_users))))

    return in_one_task(with_states(sample, states), of_all)


def _sample(users: Block) -> Block:
    """Of those who return, the first `MAX_USERS` by key, in order of their numbers."""
    (places,) = np.nonzero(users.ragged("history").lengths * users.ragged("truth").lengths)
    numbers = users["user"][places]
    first = np.lexsort((numbers, users["key"][places]))[:MAX_USERS]
    return Block(users.batch.take(places[first[np.argsort(numbers[first])]]))


def _sample_of_partition(blocks: Iterator[Block]) -> Iterator[Columns]:
    kept: list[Block] = []
    for block in blocks:
        kept = [_sample(Block.stacked([*kept, _sample(block)]))]
    return (sample.columns for sample in kept if sample)
