"""Finds the nearest neighbours of users or of items, with no table of all similarities.

Each Spark task owns some rows of a sparse matrix, and streams past all the rows. So memory is
bounded, but the work can grow with the square of the number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from evenhand.dataset.training import interaction_matrix
from evenhand.deferred import F, njit, np, sparse
from evenhand.models.base import Model
from evenhand.spark.blocks import Block, Columns, concatenated, map_partitions
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions, repartition_by_task

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame


# Marks an empty place among a row's neighbours. It sorts after every key.
NOBODY = 2**31 - 1
MAX_NEIGHBOUR_HISTORY = 10_000
# Bounds a task's heaps, at 12 bytes a neighbour.
NEIGHBOURS_PER_TASK = 10_000_000

# The keys and rows of those that were somebody's neighbour at some point.
NeighbourRows = list[tuple[Array, "sparse.csr_array"]]


class Neighbourhood(Model):
    """The settings of the models that look for neighbours."""

    neighbours: int = Field(100, ge=1, le=1_000)
    """How many of the most similar users or items each one has."""
    similarity: Literal["jaccard", "cosine"] = "jaccard"
    """`jaccard` is the size of the overlap of two rows over that of their union, and ignores
    `input`. `cosine` is the cosine of their numbers."""


def is_person() -> Column:
    """Whether a history is short enough to be a person's, and so may be used for similarities.

    A crawler resembles everybody, and its pairs of items grow with the square of its history.
    """
    return F.size("history") <= MAX_NEIGHBOUR_HISTORY


def find_neighbours(
    rows: DataFrame,
    shape: tuple[int, int],
    settings: Neighbourhood,
    to_columns: Callable[[NearestRows, NeighbourRows], Iterable[Columns]],
    schema: str,
    keep_rows: bool = False,
) -> DataFrame:
    """Finds every row's neighbours, and returns what `to_columns` makes of them in each task.

    `rows` is a sparse matrix laid out like the histories, with `key` for the row's number, and
    `eligible` for whether it may be a neighbour. `shape` is that matrix's, and `schema` that of the
    result. With `keep_rows`, `to_columns` also gets the neighbours' own rows.
    """
    height, width = shape
    tasks = max(partitions(rows.sparkSession), height * settings.neighbours // NEIGHBOURS_PER_TASK)

    def run(blocks: Iterator[Block]) -> Iterable[Columns]:
        # A task's own rows are sorted first, so it can collect them before it streams the rest.
        leading = []
        for block in blocks:
            leading.append(block)
            if not block["own"][-1]:
                break
        own = concatenated(_flagged(block, "own") for block in leading)
        if not own:
            return []
        nearest = NearestRows(own["key"], interaction_matrix(own, settings.input, width), settings)
        neighbour_rows = []
        for block in chain(leading, blocks):
            others = _flagged(block, "eligible")
            matrix = interaction_matrix(others, settings.input, width)
            is_neighbour = nearest.compare_with(others["key"], matrix)
            if keep_rows:
                neighbour_rows.append((others["key"][is_neighbour], matrix[is_neighbour]))
        return to_columns(nearest, neighbour_rows)

    copies = (
        rows.withColumn("task", F.explode(F.sequence(F.lit(0), F.lit(tasks - 1))))
        .withColumn("own", F.col("key") % tasks == F.col("task"))
        .where(F.col("own") | F.col("eligible"))
    )
    by_task = repartition_by_task(copies, tasks).sortWithinPartitions(F.desc("own"))
    return map_partitions(by_task, run, schema)


def _flagged(block: Block, flag: str) -> Block:
    return Block(block.batch.filter(block.batch[flag]))


class NearestRows:
    """Holds k neighbours for each of its own rows, and never a table of all similarities.

    A row is not its own neighbour, similarities are positive, and a tie goes to the smaller key, so
    the order in which the blocks arrive does not matter.
    """

    def __init__(self, keys: Array, rows: sparse.csr_array, settings: Neighbourhood) -> None:
        self.keys = keys
        self._jaccard = settings.similarity == "jaccard"
        self._norms = self._squared_norms(rows)
        self._by_column = self._vectors(rows.T.tocsr())
        # A heap for each row, with its worst neighbour on top.
        self._neighbours = np.full((len(keys), settings.neighbours), NOBODY, np.int32)
        self._similarities = np.zeros(self._neighbours.shape)

    def compare_with(self, keys: Array, rows: sparse.csr_array) -> Array:
        """Compares its own rows with these, and marks those that became somebody's neighbour."""
        own = (self.keys.astype(np.int32), self._norms, *self._by_column)
        others = (keys.astype(np.int32), self._squared_norms(rows), *self._vectors(rows))
        return _compare(own, others, self._jaccard, self._neighbours, self._similarities)

    def neighbours(self) -> tuple[Ragged, Array]:
        """Returns each row's neighbours in order of key, and their similarities."""
        order = np.argsort(self._neighbours, axis=1)
        neighbours = np.take_along_axis(self._neighbours, order, axis=1)
        present = neighbours != NOBODY
        similarities = np.take_along_axis(self._similarities, order, axis=1)
        return Ragged.from_padded(neighbours, present), similarities[present]

    def _vectors(self, rows: sparse.csr_array) -> tuple[Array, Array, Array]:
        weights = np.ones(rows.nnz, np.float32) if self._jaccard else rows.data.astype(np.float32)
        return rows.indptr.astype(np.int64), rows.indices.astype(np.int32), weights

    def _squared_norms(self, rows: sparse.csr_array) -> Array:
        if self._jaccard:
            return np.diff(rows.indptr).astype(np.float64)
        return np.asarray(rows.astype(np.float64).power(2).sum(axis=1))


@njit(cache=True)
def _compare(
    own: tuple[Array, ...],
    others: tuple[Array, ...],
    jaccard: bool,
    neighbours: Array,
    similarities: Array,
) -> Array:
    own_keys, own_norms, column_starts, column_rows, column_weights = own
    keys, norms, starts, columns, weights = others
    is_neighbour = np.zeros(len(keys), np.bool_)
    dots = np.zeros(len(own_keys))
    last_compared = np.full(len(own_keys), -1, np.int32)
    overlapping = np.empty(len(own_keys), np.int32)
    for other, key in enumerate(keys):
        count = 0
        for entry in range(starts[other], starts[other + 1]):
            column, weight = columns[entry], np.float64(weights[entry])
            for shared in range(column_starts[column], column_starts[column + 1]):
                row = column_rows[shared]
                if last_compared[row] != other:
                    last_compared[row], dots[row], overlapping[count] = other, 0, row
                    count += 1
                dots[row] += weight * column_weights[shared]
        for row in overlapping[:count]:
            dot = dots[row]
            if dot <= 0 or own_keys[row] == key:
                continue
            # One division of whole numbers, so that equal ratios tie exactly.
            if jaccard:
                similarity = dot / (own_norms[row] + norms[other] - dot)
            else:
                similarity = np.sqrt(dot * dot / (own_norms[row] * norms[other]))
            if _is_worse(similarities[row, 0], neighbours[row, 0], similarity, key):
                _replace_worst(neighbours[row], similarities[row], key, similarity)
                is_neighbour[other] = True
    return is_neighbour


@njit(cache=True)
def _is_worse(similarity: float, key: int, other_similarity: float, other_key: int) -> bool:
    return similarity < other_similarity or (similarity == other_similarity and key > other_key)


@njit(cache=True)
def _replace_worst(keys: Array, similarities: Array, key: int, similarity: float) -> None:
    place = 0
    while 2 * place + 1 < len(keys):
        child = 2 * place + 1
        if child + 1 < len(keys) and _is_worse(
            similarities[child + 1], keys[child + 1], similarities[child], keys[child]
        ):
            child += 1
        if not _is_worse(similarities[child], keys[child], similarity, key):
            break
        keys[place], similarities[place] = keys[child], similarities[child]
        place = child
    keys[place], similarities[place] = key, similarity
