"""The users × items matrix of the factor models, in one task's memory or spread over Spark."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol, TypeVar

from evenhand import limits
from evenhand.config.models import Input
from evenhand.deferred import np, pa, pyspark, sparse
from evenhand.errors import InputError
from evenhand.models.base import Training, interaction_matrix
from evenhand.ragged import Array
from evenhand.spark.blocks import Block, Columns, concatenated, in_one_task, map_partitions
from evenhand.spark.sizing import lone_task_threads, partitions

if TYPE_CHECKING:
    from pyspark import RDD

# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_PAIRS_PER_THREAD = 10_000_000
ONE_TASK_FACTOR_BYTES = 256 << 20

T = TypeVar("T")
# Takes some rows of the matrix and the other side's table, and gives a result row for each.
Kernel = Callable[["sparse.csr_array", Array], Array]
NumberedRows = tuple[Array, "sparse.csr_array"]


class Side(Protocol):
    """The matrix by user or by item. `map` runs a kernel on its rows, and stacks the results."""

    def map(self, kernel: Kernel, other_side: Array) -> Array: ...


@dataclass(frozen=True)
class Matrix:
    users: Side
    items: Side


def factorise(training: Training, input_: Input, factors: int, solve: Callable[[Matrix], T]) -> T:
    """Runs `solve` inside one task if the matrix is small, and otherwise over blocks on Spark."""
    users, items = training.users, training.catalogue.size
    factor_bytes = 4 * factors * (users + items)
    if factor_bytes > limits.MAX_FACTOR_BYTES:
        raise InputError(
            f"model.factors: {factors} factors for {users:,} users and {items:,} items exceed the "
            f"limit of {limits.MAX_FACTOR_BYTES >> 30} GiB; use fewer, or set prepare.window_days."
        )
    threads = lone_task_threads(training.histories.sparkSession)
    if training.pairs <= ONE_TASK_PAIRS_PER_THREAD * threads and (
        factor_bytes <= ONE_TASK_FACTOR_BYTES
    ):
        return in_one_task(
            training.interactions(input_),
            lambda block: solve(in_memory(_user_rows(block, input_, items), users, threads)),
        )
    by_user = _user_blocks(training, input_)
    by_item = _item_blocks(by_user, users, items, partitions(training.histories.sparkSession))
    try:
        return solve(Matrix(_SparkSide(by_user, users), _SparkSide(by_item, items)))
    finally:
        by_user.unpersist()
        by_item.unpersist()


class _ThreadedSide:
    def __init__(self, rows: sparse.csr_array, threads: int) -> None:
        # Pieces of equal work, and more of them than threads, so that no thread waits long.
        cuts = np.searchsorted(rows.indptr, np.linspace(0, rows.nnz, 4 * threads + 1)[1:-1])
        bounds = [0, *cuts, rows.shape[0]]
        self.pieces = [rows[start:stop] for start, stop in pairwise(bounds)]
        self.threads = threads

    def map(self, kernel: Kernel, other_side: Array) -> Array:
        with ThreadPoolExecutor(self.threads) as pool:
            return np.concatenate(
                list(pool.map(lambda rows: kernel(rows, other_side), self.pieces))
            )


@dataclass(frozen=True)
class _SparkSide:
    blocks: RDD[NumberedRows]
    size: int

    def map(self, kernel: Kernel, other_side: Array) -> Array:
        shared = self.blocks.context.broadcast(other_side)
        parts = self.blocks.map(lambda block: (block[0], kernel(block[1], shared.value))).collect()
        shared.destroy()
        result = np.zeros((self.size, parts[0][1].shape[1]), parts[0][1].dtype)
        for numbers, rows in parts:
            result[numbers] = rows
        return result


def _user_rows(block: Block, input_: Input, items: int) -> NumberedRows:
    rows = interaction_matrix(block, input_, items)
    # Cached blocks travel to Python in every round, and a one needs only a byte.
    return block["user"], rows.astype(np.int8) if input_ == "binary" else rows


def _transposed(numbers: Array, rows: sparse.csr_array, users: int) -> sparse.csr_array:
    columns = rows.T.tocsr()
    parts = (columns.data, numbers[columns.indices], columns.indptr)
    return sparse.csr_array(parts, shape=(columns.shape[0], users))


def in_memory(block: NumberedRows, users: int, threads: int) -> Matrix:
    by_item = _transposed(*block, users)
    by_user = block[1] if len(block[0]) == users else by_item.T.tocsr()
    return Matrix(_ThreadedSide(by_user, threads), _ThreadedSide(by_item, threads))


def _user_blocks(training: Training, input_: Input) -> RDD[NumberedRows]:
    items = training.catalogue.size

    def pack(blocks: Iterator[Block]) -> Iterator[Columns]:
        if block := concatenated(blocks):
            yield {"block": pa.array([pickle.dumps(_user_rows(block, input_, items))])}

    packed = map_partitions(training.interactions(input_), pack, "block binary")
    return packed.rdd.map(lambda row: pickle.loads(row[0])).persist(
        pyspark.StorageLevel.MEMORY_AND_DISK
    )


def _item_blocks(
    by_user: RDD[NumberedRows], users: int, items: int, count: int
) -> RDD[NumberedRows]:
    """Transposes the users' blocks into `count` blocks of items.

    Block b holds every count-th item from b on, which spreads the popular ones evenly.
    """
    count = min(count, items)

    def split(block: NumberedRows) -> Iterator[tuple[int, sparse.csr_array]]:
        columns = _transposed(*block, users)
        return ((target, columns[target::count]) for target in range(count))

    def join(target: int, pieces: Iterable[tuple[int, sparse.csr_array]]) -> list[NumberedRows]:
        rows = _side_by_side([piece for _, piece in pieces])
        return [(np.arange(target, items, count), rows)]

    shuffled = by_user.flatMap(split).partitionBy(count, int)
    return shuffled.mapPartitionsWithIndex(join).persist(pyspark.StorageLevel.MEMORY_AND_DISK)


def _side_by_side(pieces: list[sparse.csr_array]) -> sparse.csr_array:
    """The union of matrices that hold different users. Adding them would drop ratings of 0."""
    stacked = sparse.hstack(pieces, format="csr")
    shape = pieces[0].shape
    users = (stacked.indices % shape[1]).astype(np.int32)
    rows = sparse.csr_array((stacked.data, users, stacked.indptr.astype(np.int32)), shape=shape)
    # Sums then run in one order, whatever the partitioning.
    rows.sort_indices()
    return rows
