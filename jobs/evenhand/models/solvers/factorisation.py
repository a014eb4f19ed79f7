"""The users × items matrix of the factor models, in one task's memory or spread over Spark.

A user's factors follow from their row and the items' factors. So only the items' table is ever
kept or sent to the driver, and each round works the users' out anew.

A factor model's matrix in blocks of users, which stay on the executors.

In a round, each block solves its users, and sends each block of items the factors of those users
who have its items. Spark can redo any of that for a lost executor.

Scoring for every model whose score is a product of factors.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import pyarrow as pa
from pyspark import RDD, StorageLevel

from evenhand import limits
from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training, input_columns, interaction_matrix
from evenhand.deferred import np, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted
from evenhand.models.own_models import CheckedScorer
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import partitions, single_task_threads

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_PAIRS_PER_THREAD = 50_000_000
ONE_TASK_FACTOR_BYTES = 256 << 20
# Rows are solved in pieces of so many pairs, whose weights then stay in the processor's cache.
PIECE_PAIRS = 100_000
GRAM_ROWS = 8_192

T = TypeVar("T")
# Gives a row of results for each of some rows of the matrix, by user or by item.
Solver = Callable[["sparse.csr_array"], Array]
# Makes the items' solver from the factors of their users, and the Gram matrix of all users'.
ItemSolver = Callable[[Array, Array], Solver]


class Matrix(Protocol):
    def round(self, for_users: Solver, for_items: ItemSolver) -> tuple[Array, Array]:
        """Solves all users, then all items. Gives the items' results and the users' Gram matrix."""
        ...


@dataclass(frozen=True)
class MatrixReader:
    """Reads a block of histories as rows of the matrix.

    For a model of ratings, `ratings` names the column of `tables.RATINGS` that it takes, in a log
    with dislikes.
    """

    input: Input
    items: int
    ratings: Literal["ratings", "signed_ratings"] | None = None

    def __call__(self, users: Block) -> sparse.csr_array:
        if self._reads_ratings(users):
            users = Block.of({"history": users.batch["rated"], "values": users.batch[self.ratings]})
        return interaction_matrix(users, self.input, self.items)

    def of(self, training: Training) -> DataFrame:
        """The histories, with only the columns that this reads."""
        names = ["history", *input_columns(self.input, training.histories.columns)]
        if self._reads_ratings(training.histories.columns):
            names = ["rated", str(self.ratings)]
        return select_columns(training.histories, "user", *names)

    def compact(self, users: Block) -> sparse.csr_array:
        """The rows in the form for keeping in memory, where plain ones take a byte a pair."""
        rows = self(users)
        return rows if input_columns(self.input, users) else rows.astype(np.int8)

    def _reads_ratings(self, columns: Any) -> bool:
        return self.input == "value" and self.ratings is not None and "rated" in columns


def factorise(
    training: Training, rows: MatrixReader, factors: int, solve: Callable[[Matrix], T]
) -> T:
    """Runs `solve` inside one task if the matrix is small, and otherwise over blocks on Spark."""
    if 4 * factors * rows.items > limits.MAX_FACTOR_BYTES:
        raise InputError(
            f"model.factors: {factors} factors for {rows.items:,} items exceed the limit of "
            f"{limits.MAX_FACTOR_BYTES >> 30} GiB; use fewer, or set prepare.window_days."
        )
    threads = single_task_threads(training.histories.sparkSession)
    if training.pairs <= min(ONE_TASK_PAIRS_PER_THREAD * threads, limits.MAX_TASK_ROWS) and (
        4 * factors * (training.users + rows.items) <= ONE_TASK_FACTOR_BYTES
    ):
        return in_one_task(
            rows.of(training), lambda users: solve(MemoryMatrix(rows.compact(users), threads))
        )

    with distribute(training, rows, factors) as matrix:
        return solve(matrix)


class MemoryMatrix:
    """The whole matrix in one task's memory, solved piece by piece on several threads."""

    def __init__(self, by_user: sparse.csr_array, threads: int) -> None:
        self._by_user, self._by_item = pieces_of(by_user), pieces_of(by_user.T.tocsr())
        self._threads = threads

    def round(self, for_users: Solver, for_items: ItemSolver) -> tuple[Array, Array]:
        with ThreadPoolExecutor(self._threads) as pool:
            users = np.concatenate(list(pool.map(for_users, self._by_user)))
            gram = gram_of(users, pool.map)
            return np.concatenate(list(pool.map(for_items(users, gram), self._by_item))), gram


def pieces_of(rows: sparse.csr_array) -> list[sparse.csr_array]:
    """The rows in order, in pieces of about equal work that share the matrix's memory."""
    cuts = np.searchsorted(rows.indptr, np.arange(PIECE_PAIRS, rows.nnz, PIECE_PAIRS))
    pieces = []
    for start, stop in pairwise([0, *np.unique(cuts[cuts < rows.shape[0]]), rows.shape[0]]):
        piece = sparse.csr_array((stop - start, rows.shape[1]), dtype=rows.dtype)
        own = slice(rows.indptr[start], rows.indptr[stop])
        piece.data, piece.indices = rows.data[own], rows.indices[own]
        piece.indptr = rows.indptr[start : stop + 1] - own.start
        pieces.append(piece)
    return pieces


def solved(solver: Solver, rows: sparse.csr_array) -> Array:
    return np.concatenate(list(map(solver, pieces_of(rows))))


def gram_of(table: Array, each: Callable[..., Iterable[Array]] = map) -> Array:
    """tableᵀ · table, in double precision so that the order of its sums hardly shows."""

    def of_rows(start: int) -> Array:
        rows = table[start : start + GRAM_ROWS].astype(np.float64)
        return np.asarray(rows.T @ rows)

    return sum(each(of_rows, range(0, len(table), GRAM_ROWS)), np.zeros([table.shape[1]] * 2))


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


@dataclass(frozen=True)
class FactorScorer:
    """It holds no user's factors: `for_users` works them out from their rows."""

    rows: MatrixReader
    for_users: Solver
    item_factors: Array

    def user_factors(self, users: Block) -> Array:
        return solved(self.for_users, self.rows(users)).astype(np.float32, copy=False)

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.user_factors(users) @ self.item_factors.T
        scores[users.ragged("history").lengths == 0] = -np.inf
        return scores

    def fitted(self, value_range: tuple[float, float] | None = None) -> Fitted:
        return Fitted(self, item_factors=self.item_factors, value_range=value_range)


def factor_scorer(model: Fitted) -> FactorScorer | None:
    """The model's scorer if it is of this kind, also where a user's own model has handed it on."""
    scorer = model.scorer.scorer if isinstance(model.scorer, CheckedScorer) else model.scorer
    return scorer if isinstance(scorer, FactorScorer) else None
