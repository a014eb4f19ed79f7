"""A factor model's matrix in blocks of users, which stay on the executors.

In a round, each block solves its users, and sends each block of items the factors of those users
who have its items. Spark can redo any of that for a lost executor.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark import RDD, StorageLevel
from scipy import sparse

from evenhand.models.base import Training
from evenhand.models.solvers.matrix import ItemSolver, MatrixReader, Solver, gram_of, solved
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import partitions

# A task holds about so much of the users' factors, and at most about so many pairs.
USER_BLOCK_BYTES, ITEM_BLOCK_BYTES, BLOCK_PAIRS = 64 << 20, 256 << 20, 10_000_000


class UserBlock(NamedTuple):
    """Users with consecutive numbers. Item i is in the block of items i % len(needed)."""

    number: int
    rows: sparse.csr_array
    # For each block of items, the places of the users who have any of its items.
    needed: list[Array]


class Share(NamedTuple):
    """What a block of users sends once to a block of items: those items × the needed users."""

    sender: int
    rows: sparse.csr_array


class Parcel(NamedTuple):
    """What it sends in each round: the needed users' factors, and the Gram matrix of all."""

    sender: int
    factors: Array
    gram: Array


@dataclass(frozen=True)
class DistributedMatrix:
    blocks: RDD[UserBlock]
    # Partition b has those for block b of the items.
    shares: RDD[tuple[int, Share]]
    items: int

    def round(self, for_users: Solver, for_items: ItemSolver) -> tuple[Array, Array]:
        shared = self.blocks.context.broadcast(for_users)
        sent = self.blocks.flatMap(lambda block: _send(block, shared.value))
        arrived = sent.partitionBy(self.shares.getNumPartitions(), int)
        # A union of tables that are partitioned alike joins their partitions, without a shuffle.
        found = self.shares.union(arrived).mapPartitions(partial(_receive, for_items)).collect()
        shared.destroy()
        # A round's shuffle is several times the users' table, so it cannot wait for the end.
        arrived.cleanShuffleDependencies(blocking=True)
        table, gram = found[0]
        results = np.empty((self.items, table.shape[1]), table.dtype)
        for number, (table, _) in enumerate(found):
            results[number :: len(found)] = table
        return results, gram


@contextmanager
def distribute(training: Training, rows: MatrixReader, factors: int) -> Iterator[DistributedMatrix]:
    tasks, user_bytes = partitions(training.histories.sparkSession), 4 * factors * training.users
    by_pairs = ceil(training.pairs / BLOCK_PAIRS)
    user_blocks = max(tasks, by_pairs, ceil(user_bytes / USER_BLOCK_BYTES))
    # At worst, each pair brings its own user's factors.
    by_bytes = 4 * factors * training.pairs if user_bytes > ITEM_BLOCK_BYTES else 0
    item_blocks = min(rows.items, max(tasks, by_pairs, ceil(by_bytes / ITEM_BLOCK_BYTES)))
    width = ceil(training.users / user_blocks)

    def deal(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            users, matrix = block["user"], rows.compact(block)
            numbers = np.unique(users // width)
            own = (np.flatnonzero(users // width == number) for number in numbers)
            yield {
                "number": numbers,
                "rows": pa.array([pickle.dumps((users[x], matrix[x])) for x in own]),
            }

    dealt = map_partitions(rows.of(training), deal, "number int, rows binary").rdd.map(tuple)
    blocks = dealt.partitionBy(user_blocks, int).mapPartitions(partial(_gather, item_blocks))
    blocks.persist(StorageLevel.MEMORY_AND_DISK)
    shares = blocks.flatMap(_share_out).partitionBy(item_blocks, int)
    try:
        yield DistributedMatrix(blocks, shares.persist(StorageLevel.MEMORY_AND_DISK), rows.items)
    finally:
        blocks.unpersist()
        shares.unpersist()


def _gather(item_blocks: int, dealt: Iterable[tuple[int, bytes]]) -> Iterator[UserBlock]:
    """Puts a block's users in order, so that sums run in one order whatever the partitioning."""
    pieces = [(number, *pickle.loads(piece)) for number, piece in dealt]
    if not pieces:
        return
    numbers, users, matrices = zip(*pieces, strict=True)
    rows = sparse.vstack(matrices, format="csr")[np.argsort(np.concatenate(users))]
    parts = np.ones(rows.nnz, bool), rows.indices % item_blocks, rows.indptr
    by_target = sparse.csr_array(parts, (rows.shape[0], item_blocks)).tocsc()
    by_target.sum_duplicates()
    yield UserBlock(numbers[0], rows, np.split(by_target.indices.copy(), by_target.indptr[1:-1]))


def _share_out(block: UserBlock) -> Iterator[tuple[int, Share]]:
    by_item, places = block.rows.T.tocsr(), np.empty(block.rows.shape[0], np.int32)
    for target, needed in enumerate(block.needed):
        own, places[needed] = by_item[target :: len(block.needed)], np.arange(len(needed))
        parts, shape = (own.data, places[own.indices], own.indptr), (own.shape[0], len(needed))
        yield target, Share(block.number, sparse.csr_array(parts, shape))


def _send(block: UserBlock, for_users: Solver) -> Iterator[tuple[int, Parcel]]:
    factors = solved(for_users, block.rows)
    gram = gram_of(factors)
    for target, needed in enumerate(block.needed):
        yield target, Parcel(block.number, factors[needed], gram)


def _receive(
    for_items: ItemSolver, arrived: Iterable[tuple[int, Share | Parcel]]
) -> Iterator[tuple[Array, Array]]:
    post = sorted((each for _, each in arrived), key=lambda each: each.sender)
    rows = sparse.hstack([x.rows for x in post if isinstance(x, Share)], format="csr")
    gram = np.sum([x.gram for x in post if isinstance(x, Parcel)], axis=0)
    users = np.concatenate([x.factors for x in post if isinstance(x, Parcel)])
    post.clear()
    yield solved(for_items(users, gram), rows), gram
