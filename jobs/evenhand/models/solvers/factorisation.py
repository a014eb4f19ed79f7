"""Training and scoring for the matrix factorisation models `als`, `svd` and `puresvd`.

A user's factors follow from their row of the users × items matrix and the items' factors. So only
the items' factors are kept or sent to the driver, and the users' are solved anew wherever they are
needed. A model's training is written against `Matrix`, which is in one task's memory for a small
log and distributed over Spark for a large one. Both give the same factors.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from evenhand import limits
from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training, input_columns, interaction_matrix
from evenhand.deferred import np, pa, pyspark, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted
from evenhand.models.checked_scorer import CheckedScorer
from evenhand.models.search import Search, SearchRequest, ShortlistSearch
from evenhand.spark.blocks import (
    Block,
    Columns,
    Totals,
    in_one_task,
    map_blocks,
    map_partitions,
    sum_blocks,
)
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions, single_task_threads

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

# Up to these sizes a model trains in one task, as Spark's rounds would cost more than they save.
ONE_TASK_PAIRS_PER_THREAD = 50_000_000
ONE_TASK_FACTOR_BYTES = 256 << 20
# Rows are solved in pieces of so many pairs, whose weights then stay in the processor's cache.
PIECE_PAIRS = 100_000
GRAM_ROWS = 8_192
# A task of the distributed matrix holds about so much of the users' factors, and so many pairs.
USER_BLOCK_BYTES, ITEM_BLOCK_BYTES, BLOCK_PAIRS = 64 << 20, 256 << 20, 10_000_000

T = TypeVar("T")
# Returns a row of results, such as factors, for each of some users' or items' rows of the matrix.
Solver = Callable[["sparse.csr_array"], Array]
# Makes the items' solver from the factors of their users, and the Gram matrix of all users'.
ItemSolverFactory = Callable[[Array, Array], Solver]


class Matrix(Protocol):
    """The users × items matrix, as a model's training sees it."""

    def round(self, user_solver: Solver, item_solver: ItemSolverFactory) -> tuple[Array, Array]:
        """Solves all users, then all items. Returns the items' rows and the users' Gram matrix."""
        ...


@dataclass(frozen=True)
class MatrixReader:
    """Reads a block of histories as rows of the matrix.

    In a log with dislikes, a model of ratings reads the column of `tables.RATINGS` that
    `ratings_column` names, so that it learns from the low ratings too.
    """

    input: Input
    item_count: int
    ratings_column: Literal["ratings", "signed_ratings"] | None = None

    def __call__(self, users: Block) -> sparse.csr_array:
        if self._reads_ratings(users):
            ratings = users.batch[self.ratings_column]
            users = Block.of({"history": users.batch["rated"], "values": ratings})
        return interaction_matrix(users, self.input, self.item_count)

    def histories(self, training: Training) -> DataFrame:
        """Returns the histories, with only the columns that this reads."""
        if self._reads_ratings(training.histories.columns):
            return select_keeping_fusion(
                training.histories, "user", "rated", str(self.ratings_column)
            )
        return training.interactions(self.input)

    def compact(self, users: Block) -> sparse.csr_array:
        """Returns the rows in the form for keeping in memory: a byte a pair if all are 1."""
        rows = self(users)
        return rows if input_columns(self.input, users) else rows.astype(np.int8)

    def _reads_ratings(self, columns: Block | Collection[str]) -> bool:
        return self.input == "value" and self.ratings_column is not None and "rated" in columns


def factorise(
    training: Training, reader: MatrixReader, factors: int, learn: Callable[[Matrix], T]
) -> T:
    """Runs `learn` inside one task if the matrix is small, and otherwise on the driver."""
    if 4 * factors * reader.item_count > limits.MAX_FACTOR_BYTES:
        raise InputError(
            f"model.factors: {factors} factors for {reader.item_count:,} items exceed the limit of "
            f"{limits.MAX_FACTOR_BYTES >> 30} GiB; use fewer, or set prepare.window_days."
        )
    threads = single_task_threads(training.histories.sparkSession)
    if training.pairs <= min(ONE_TASK_PAIRS_PER_THREAD * threads, limits.MAX_TASK_ROWS) and (
        4 * factors * (training.users + reader.item_count) <= ONE_TASK_FACTOR_BYTES
    ):
        return in_one_task(
            reader.histories(training),
            lambda users: learn(MemoryMatrix(reader.compact(users), threads)),
        )
    with distribute(training, reader, factors) as matrix:
        return learn(matrix)


@dataclass(frozen=True)
class FactorScorer:
    """Scores an item by the dot product of its factors and the user's, which it solves first."""

    reader: MatrixReader
    user_solver: Solver
    item_factors: Array

    def user_factors(self, users: Block) -> Array:
        return solve_in_pieces(self.user_solver, self.reader(users)).astype(np.float32, copy=False)

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.user_factors(users) @ self.item_factors.T
        scores[users.ragged("history").lengths == 0] = -np.inf
        return scores

    def search(self, request: SearchRequest) -> Search | None:
        if not ShortlistSearch.suits(request):
            return None
        return ShortlistSearch(self.user_factors, self.item_factors, request)

    def fitted(self, value_range: tuple[float, float] | None = None) -> Fitted:
        return Fitted(self, item_factors=self.item_factors, value_range=value_range)


def user_factor_table(fitted: Fitted, training: Training) -> Array | DataFrame | None:
    """Returns the users' factors to store with a version, in a form of `Fitted.user_factors`."""
    scorer = _factor_scorer(fitted)
    if fitted.user_factors is not None or scorer is None:
        return fitted.user_factors

    def solve(users: Block) -> Columns:
        return {"number": users["user"], "factors": factor_column(scorer.user_factors(users))}

    return map_blocks(scorer.reader.histories(training), solve, "number int, factors array<float>")


def rating_error(fitted: Fitted, training: Training) -> dict[str, float]:
    """Returns RMSE, MAE and NMAE on the held-out ratings, or nothing if the model predicts none.

    They cover known users and items, with predictions clipped to the range of the training ratings.
    NMAE is MAE over that range.
    """
    scorer, columns = _factor_scorer(fitted), training.histories.columns
    if not (fitted.value_range and scorer and "truth_values" in columns):
        return {}
    (lowest, highest), item_factors = fitted.value_range, scorer.item_factors
    # Dislikes are ratings too.
    names = ("rated", "truth_rated", "truth_ratings")
    rated, held_out, ratings = names if "rated" in columns else ("history", "truth", "truth_values")

    def errors(users: Block) -> Totals:
        truth, user_factors = users.ragged(held_out), scorer.user_factors(users)
        owners = truth.owners()
        known = (truth.values < len(item_factors)) & (users.ragged(rated).lengths[owners] > 0)
        predicted = np.vecdot(user_factors[owners[known]], item_factors[truth.values[known]])
        actual = users.ragged(ratings).values[known].astype(np.float64)
        error = np.abs(predicted.clip(lowest, highest) - actual)
        return {"count": len(error), "absolute": error.sum(), "squared": error @ error}

    totals = sum_blocks(training.histories, errors)
    if not totals["count"]:
        return {}
    mae = float(totals["absolute"] / totals["count"])
    nmae = {"nmae": mae / (highest - lowest)} if highest > lowest else {}
    return {"rmse": float(totals["squared"] / totals["count"]) ** 0.5, "mae": mae, **nmae}


def factor_column(factors: Array) -> Ragged:
    """Returns a matrix of factors as an array column."""
    return Ragged.from_lengths(np.full(len(factors), factors.shape[1]), factors.ravel())


def _factor_scorer(fitted: Fitted) -> FactorScorer | None:
    """Returns the model's `FactorScorer`, also where a custom model has handed one on."""
    scorer = fitted.scorer.scorer if isinstance(fitted.scorer, CheckedScorer) else fitted.scorer
    return scorer if isinstance(scorer, FactorScorer) else None


class MemoryMatrix:
    """The whole matrix in one task's memory, solved piece by piece on several threads."""

    def __init__(self, by_user: sparse.csr_array, threads: int) -> None:
        self._by_user, self._by_item = pieces_of(by_user), pieces_of(by_user.T.tocsr())
        self._threads = threads

    def round(self, user_solver: Solver, item_solver: ItemSolverFactory) -> tuple[Array, Array]:
        with ThreadPoolExecutor(self._threads) as pool:
            users = np.concatenate(list(pool.map(user_solver, self._by_user)))
            gram = gram_of(users, pool.map)
            return np.concatenate(list(pool.map(item_solver(users, gram), self._by_item))), gram


def pieces_of(rows: sparse.csr_array) -> list[sparse.csr_array]:
    """Returns the rows in order, in pieces of about equal work that share the matrix's memory."""
    cuts = np.searchsorted(rows.indptr, np.arange(PIECE_PAIRS, rows.nnz, PIECE_PAIRS))
    pieces = []
    for start, stop in pairwise([0, *np.unique(cuts[cuts < rows.shape[0]]), rows.shape[0]]):
        piece = sparse.csr_array((stop - start, rows.shape[1]), dtype=rows.dtype)
        entries = slice(rows.indptr[start], rows.indptr[stop])
        piece.data, piece.indices = rows.data[entries], rows.indices[entries]
        piece.indptr = rows.indptr[start : stop + 1] - entries.start
        pieces.append(piece)
    return pieces


def solve_in_pieces(solver: Solver, rows: sparse.csr_array) -> Array:
    return np.concatenate(list(map(solver, pieces_of(rows))))


def gram_of(table: Array, map_: Callable[..., Iterable[Array]] = map) -> Array:
    """Returns tableᵀ · table, in double precision so that the order of its sums hardly shows."""

    def of_rows(start: int) -> Array:
        rows = table[start : start + GRAM_ROWS].astype(np.float64)
        return np.asarray(rows.T @ rows)

    return sum(map_(of_rows, range(0, len(table), GRAM_ROWS)), np.zeros([table.shape[1]] * 2))


class UserBlock(NamedTuple):
    """The rows of users with consecutive numbers."""

    number: int
    rows: sparse.csr_array
    # For each item block, the rows of the users who have any of its items. Item i is in the item
    # block i % len(users_by_item_block).
    users_by_item_block: list[Array]


class RowsMessage(NamedTuple):
    """What a user block sends once to an item block: those items × the users who have any."""

    sender: int
    rows: sparse.csr_array


class FactorsMessage(NamedTuple):
    """What it sends in each round: those users' factors, and the Gram matrix of all its users'."""

    sender: int
    factors: Array
    gram: Array


@dataclass(frozen=True)
class DistributedMatrix:
    """The matrix in blocks of users and blocks of items, which stay on the executors.

    In a round, each user block solves its users, and sends each item block the factors of those
    users who have its items. Spark can redo any of that for a lost executor.
    """

    user_blocks: RDD[UserBlock]
    # Partition b has the messages for item block b.
    item_blocks: RDD[tuple[int, RowsMessage]]
    item_count: int

    def round(self, user_solver: Solver, item_solver: ItemSolverFactory) -> tuple[Array, Array]:
        broadcast = self.user_blocks.context.broadcast(user_solver)
        sent = self.user_blocks.flatMap(lambda block: _solve_users(block, broadcast.value))
        arrived = sent.partitionBy(self.item_blocks.getNumPartitions(), int)
        # A union of RDDs that are partitioned alike joins their partitions, without a shuffle.
        messages = self.item_blocks.union(arrived)
        solved = messages.mapPartitions(partial(_solve_items, item_solver)).collect()
        broadcast.destroy()
        # A round's shuffle is several times the users' factors, so it cannot wait for the end.
        arrived.cleanShuffleDependencies(blocking=True)
        rows, gram = solved[0]
        results = np.empty((self.item_count, rows.shape[1]), rows.dtype)
        for number, (rows, _) in enumerate(solved):
            results[number :: len(solved)] = rows
        return results, gram


@contextmanager
def distribute(
    training: Training, reader: MatrixReader, factors: int
) -> Iterator[DistributedMatrix]:
    """Builds the distributed matrix, and keeps it on the executors within the `with` block."""
    tasks, user_bytes = partitions(training.histories.sparkSession), 4 * factors * training.users
    least_blocks = max(tasks, ceil(training.pairs / BLOCK_PAIRS))
    user_block_count = max(least_blocks, ceil(user_bytes / USER_BLOCK_BYTES))
    # At worst, each pair brings its own user's factors.
    sent_bytes = 4 * factors * training.pairs if user_bytes > ITEM_BLOCK_BYTES else 0
    item_block_count = min(
        reader.item_count, max(least_blocks, ceil(sent_bytes / ITEM_BLOCK_BYTES))
    )
    users_per_block = ceil(training.users / user_block_count)

    def split_by_user_block(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            users, matrix = block["user"], reader.compact(block)
            numbers = np.unique(users // users_per_block)
            members = (np.flatnonzero(users // users_per_block == number) for number in numbers)
            yield {
                "number": numbers,
                "rows": pa.array([pickle.dumps((users[rows], matrix[rows])) for rows in members]),
            }

    schema = "number int, rows binary"
    pieces = map_partitions(reader.histories(training), split_by_user_block, schema).rdd.map(tuple)
    user_blocks = pieces.partitionBy(user_block_count, int).mapPartitions(
        partial(_build_user_block, item_block_count)
    )
    user_blocks.persist(pyspark.StorageLevel.MEMORY_AND_DISK)
    item_blocks = user_blocks.flatMap(_split_by_item_block).partitionBy(item_block_count, int)
    item_blocks.persist(pyspark.StorageLevel.MEMORY_AND_DISK)
    try:
        yield DistributedMatrix(user_blocks, item_blocks, reader.item_count)
    finally:
        user_blocks.unpersist()
        item_blocks.unpersist()


def _build_user_block(
    item_block_count: int, pickled_pieces: Iterable[tuple[int, bytes]]
) -> Iterator[UserBlock]:
    """Puts a block's users in order, so that sums run in one order whatever the partitioning."""
    pieces = [(number, *pickle.loads(piece)) for number, piece in pickled_pieces]
    if not pieces:
        return
    numbers, users, matrices = zip(*pieces, strict=True)
    rows = sparse.vstack(matrices, format="csr")[np.argsort(np.concatenate(users))]
    parts = np.ones(rows.nnz, bool), rows.indices % item_block_count, rows.indptr
    by_block = sparse.csr_array(parts, (rows.shape[0], item_block_count)).tocsc()
    by_block.sum_duplicates()
    yield UserBlock(numbers[0], rows, np.split(by_block.indices.copy(), by_block.indptr[1:-1]))


def _split_by_item_block(block: UserBlock) -> Iterator[tuple[int, RowsMessage]]:
    by_item, new_numbers = block.rows.T.tocsr(), np.empty(block.rows.shape[0], np.int32)
    for item_block, users in enumerate(block.users_by_item_block):
        rows = by_item[item_block :: len(block.users_by_item_block)]
        new_numbers[users] = np.arange(len(users))
        parts = rows.data, new_numbers[rows.indices], rows.indptr
        renumbered = sparse.csr_array(parts, (rows.shape[0], len(users)))
        yield item_block, RowsMessage(block.number, renumbered)


def _solve_users(block: UserBlock, user_solver: Solver) -> Iterator[tuple[int, FactorsMessage]]:
    factors = solve_in_pieces(user_solver, block.rows)
    gram = gram_of(factors)
    for item_block, users in enumerate(block.users_by_item_block):
        yield item_block, FactorsMessage(block.number, factors[users], gram)


def _solve_items(
    item_solver: ItemSolverFactory, arrived: Iterable[tuple[int, RowsMessage | FactorsMessage]]
) -> Iterator[tuple[Array, Array]]:
    messages = sorted((message for _, message in arrived), key=lambda message: message.sender)
    rows = sparse.hstack([m.rows for m in messages if isinstance(m, RowsMessage)], format="csr")
    gram = np.sum([m.gram for m in messages if isinstance(m, FactorsMessage)], axis=0)
    users = np.concatenate([m.factors for m in messages if isinstance(m, FactorsMessage)])
    # Frees the messages' copies before the items are solved.
    messages.clear()
    yield solve_in_pieces(item_solver(users, gram), rows), gram
