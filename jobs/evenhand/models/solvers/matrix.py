"""The users × items matrix of the factor models, in one task's memory or spread over Spark.

A user's factors follow from their row and the items' factors. So only the items' table is ever
kept or sent to the driver, and each round works the users' out anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from evenhand import limits
from evenhand.config.models import Input
from evenhand.deferred import np, sparse
from evenhand.errors import InputError
from evenhand.models.base import Training, input_columns, interaction_matrix
from evenhand.spark.blocks import Block, in_one_task
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import single_task_threads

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
    from evenhand.models.solvers.factorisation import distribute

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
