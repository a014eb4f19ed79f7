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
from evenhand.models.solvers.matrix import ItemSolver, Rows, Solver, gram_of, solved
from evenhand.ragged import Array
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.sizing import partitions

# A task holds about so much of the users' factors, and at most about so many pairs.
USER_BLOCK_BYTES, ITEM_BLOCK_BYTES, BLOCK_PAIRS = 64 << 20, 256 << 20, 10_000_000


class Share(NamedTuple):
    """What one block of users has of one block of items."""

    # The places, within their block, of the users who have any of those items.
    users: Array
    # Those items × those users.
    rows: sparse.csr_array


class UserBlock(NamedTuple):
    """Users with consecutive numbers. Item i is in the block of items i % len(shares)."""

    number: int
    rows: sparse.csr_array
    shares: list[Share]


class Parcel(NamedTuple):
    """What a block of users sends to a block of items."""

    sender: int
    rows: sparse.csr_array
    factors: Array
    gram: Array


@dataclass(frozen=True)
class SpreadMatrix:
    blocks: RDD[UserBlock]
    items: int
    item_blocks: int

    def round(self, for_users: Solver, for_items: ItemSolver) -> tuple[Array, Array]:
        shared = self.blocks.context.broadcast(for_users)
        sent = self.blocks.flatMap(lambda block: _send(block, shared.value))
        arrived = sent.partitionBy(self.item_blocks, int)
        found = arrived.mapPartitions(partial(_receive, for_items)).collect()
        shared.destroy()
        # A round's shuffle is several times the users' table, so it cannot wait for the end.
        arrived.cleanShuffleDependencies(blocking=True)
        table, gram = found[0]
        results = np.empty((self.items, table.shape[1]), table.dtype)
        for number, (table, _) in enumerate(found):
            results[number :: self.item_blocks] = table
        return results, gram


@contextmanager
def spread(training: Training, rows: Rows, factors: int) -> Iterator[SpreadMatrix]:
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
    try:
        yield SpreadMatrix(blocks.persist(StorageLevel.MEMORY_AND_DISK), rows.items, item_blocks)
    finally:
        blocks.unpersist()


def _gather(item_blocks: int, dealt: Iterable[tuple[int, bytes]]) -> Iterator[UserBlock]:
    """Puts a block's users in order, so that sums run in one order whatever the partitioning."""
    pieces = [(number, *pickle.loads(piece)) for number, piece in dealt]
    if not pieces:
        return
    numbers, users, matrices = zip(*pieces, strict=True)
    rows = sparse.vstack(matrices, format="csr")[np.argsort(np.concatenate(users))]
    by_item, shares = rows.T.tocsr(), []
    for own in (by_item[target::item_blocks] for target in range(item_blocks)):
        is_needed = np.bincount(own.indices, minlength=rows.shape[0]) > 0
        places = (np.cumsum(is_needed) - 1).astype(np.int32)[own.indices]
        needed = np.flatnonzero(is_needed).astype(np.int32)
        shape = own.shape[0], len(needed)
        shares.append(Share(needed, sparse.csr_array((own.data, places, own.indptr), shape)))
    yield UserBlock(numbers[0], rows, shares)


def _send(block: UserBlock, for_users: Solver) -> Iterator[tuple[int, Parcel]]:
    factors = solved(for_users, block.rows)
    gram = gram_of(factors)
    for target, share in enumerate(block.shares):
        yield target, Parcel(block.number, share.rows, factors[share.users], gram)


def _receive(
    for_items: ItemSolver, arrived: Iterable[tuple[int, Parcel]]
) -> Iterator[tuple[Array, Array]]:
    parcels = sorted((parcel for _, parcel in arrived), key=lambda parcel: parcel.sender)
    rows = sparse.hstack([parcel.rows for parcel in parcels], format="csr")
    gram = np.sum([parcel.gram for parcel in parcels], axis=0)
    users = np.concatenate([parcel.factors for parcel in parcels])
    parcels.clear()
    yield solved(for_items(users, gram), rows), gram
