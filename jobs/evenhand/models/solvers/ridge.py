"""The least-squares step that `als`, `svd` and `irenmf` repeat for every user and item.

This file needs Numba as it is imported, so the models import it inside their functions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from scipy import sparse

from evenhand.deferred import njit
from evenhand.spark.ragged import Array


def solve_rows(
    rows: sparse.csr_array, weights: Array, targets: Array, basis: Array, tolerance: float
) -> Array:
    """Returns, for each row, the x with (I + Σ weight·y·yᵀ) x = Σ target·y.

    The sums run over the row's entries, where y is the row of `basis` for the entry's column.
    Callers change the basis so that their penalty becomes the identity. That leaves no dense
    matrix in the loop, and conjugate gradients then need only a few steps from a cold start.
    """
    weights, targets, basis = (
        np.ascontiguousarray(x, np.float32) for x in (weights, targets, basis)
    )
    return _conjugate_gradients(rows.indptr, rows.indices, weights, targets, basis, tolerance)


@njit(cache=True, nogil=True, fastmath=True)
def multiply_rows(table: Array, matrix: Array) -> Array:
    """Returns table · matrix. BLAS would round a row in a way that depends on its neighbours."""
    product = np.zeros((len(table), matrix.shape[1]), np.float32)
    for row in range(len(table)):
        _add_rows(matrix, table[row], product[row])
    return product


@njit(cache=True, nogil=True, fastmath=True)
def _conjugate_gradients(
    offsets: Array, columns: Array, weights: Array, targets: Array, basis: Array, tolerance: float
) -> Array:
    width = basis.shape[1]
    solutions = np.zeros((len(offsets) - 1, width), np.float32)
    residual = np.empty(width, np.float32)
    direction, image = np.empty_like(residual), np.empty_like(residual)
    gathered = np.empty((np.diff(offsets).max() if len(solutions) else 0, width), np.float32)
    for row in range(len(solutions)):
        start, stop = offsets[row], offsets[row + 1]
        row_basis = gathered[: stop - start]
        # The row's part of a large basis is scattered over memory, and each step reads all of it.
        _gather_rows(basis, columns[start:], row_basis)
        for d in range(width):
            residual[d] = 0
        _add_rows(row_basis, targets[start:stop], residual)
        for d in range(width):
            direction[d] = residual[d]
        error = _dot(residual, residual)
        target_error = np.maximum(error * tolerance**2, 1e-30)
        for _ in range(2 * width):
            if error <= target_error:
                break
            _apply(row_basis, weights[start:stop], direction, image)
            step = error / _dot(direction, image)
            for d in range(width):
                solutions[row, d] += step * direction[d]
                residual[d] -= step * image[d]
            previous, error = error, _dot(residual, residual)
            for d in range(width):
                direction[d] = residual[d] + error / previous * direction[d]
    return solutions


@njit(cache=True, nogil=True, fastmath=True)
def _apply(basis: Array, weights: Array, vector: Array, image: Array) -> None:
    """image = (I + Σ weight·y·yᵀ) vector, four rows at a time to keep the vector units busy."""
    width, whole = len(vector), len(basis) // 4 * 4
    for d in range(width):
        image[d] = vector[d]
    for at in range(0, whole, 4):
        a = b = c = e = np.float32(0)
        for d in range(width):
            a += basis[at, d] * vector[d]
            b += basis[at + 1, d] * vector[d]
            c += basis[at + 2, d] * vector[d]
            e += basis[at + 3, d] * vector[d]
        a, b, c, e = a * weights[at], b * weights[at + 1], c * weights[at + 2], e * weights[at + 3]
        for d in range(width):
            image[d] += (
                a * basis[at, d]
                + b * basis[at + 1, d]
                + c * basis[at + 2, d]
                + e * basis[at + 3, d]
            )
    for at in range(whole, len(basis)):
        a = weights[at] * _dot(basis[at], vector)
        for d in range(width):
            image[d] += a * basis[at, d]


@njit(cache=True, nogil=True, fastmath=True)
def _add_rows(basis: Array, weights: Array, total: Array) -> None:
    """total += Σ weight·y, four rows at a time."""
    whole = len(basis) // 4 * 4
    for at in range(0, whole, 4):
        a, b, c, e = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
        for d in range(len(total)):
            total[d] += (
                a * basis[at, d]
                + b * basis[at + 1, d]
                + c * basis[at + 2, d]
                + e * basis[at + 3, d]
            )
    for at in range(whole, len(basis)):
        for d in range(len(total)):
            total[d] += weights[at] * basis[at, d]


@njit(cache=True, nogil=True, fastmath=True)
def _dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for d in range(len(left)):
        total += left[d] * right[d]
    return total


ROWS_AHEAD, CACHE_LINE_BYTES = 16, 64
# Numba's hints overlook that callers do not pass an intrinsic's first argument.
intrinsic: Any = extending.intrinsic


@njit(cache=True, nogil=True)
def _gather_rows(table: Array, rows: Array, into: Array) -> None:
    """Fills `into` with the table's first so many `rows`, while it prefetches the next ones.

    That copies scattered rows at the bandwidth of memory, without waiting for its latency. Both
    arrays must be in C's order, with rows of the same size.
    """
    size = table.shape[1] * table.itemsize
    origin, target = np.int64(table.ctypes.data), np.int64(into.ctypes.data)
    for at in range(len(into)):
        ahead = origin + size * rows[min(at + ROWS_AHEAD, len(rows) - 1)]
        for line in range(0, size, CACHE_LINE_BYTES):
            _prefetch(ahead + line)
        _copy(target + size * at, origin + size * rows[at], size)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Has the processor start to read an address, without waiting for it."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        # LLVM's codes for a read, into the nearest cache, of data.
        options = [cgutils.int32_t(code) for code in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in (pointer, *options)])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(prefetch, [pointer, *options])

    return types.void(types.int64), emit


@intrinsic
def _copy(_: Any, target: Any, origin: Any, size: Any) -> Any:
    """C's memcpy, which is quicker for a short row than the loops that Numba makes."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        into, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, into, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit
