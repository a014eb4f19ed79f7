"""The least-squares step that ALS and SVD repeat for every user and item."""

from __future__ import annotations

from evenhand.deferred import njit, np, sparse
from evenhand.ragged import Array


def solve_rows(
    rows: sparse.csr_array, weights: Array, targets: Array, basis: Array, tolerance: float
) -> Array:
    """For each row, the x with (I + Σ weight·y·yᵀ) x = Σ target·y, over the row's columns y.

    Callers change the basis so that their penalty becomes the identity. That leaves no dense
    matrix in the loop, and conjugate gradients then need only a few steps from a cold start.
    """
    weights, targets = (np.asarray(amounts, np.float32) for amounts in (weights, targets))
    return _conjugate_gradients(rows.indptr, rows.indices, weights, targets, basis, tolerance)


@njit(cache=True, nogil=True, fastmath=True)
def _conjugate_gradients(
    offsets: Array, columns: Array, weights: Array, targets: Array, basis: Array, tolerance: float
) -> Array:
    width = basis.shape[1]
    solutions = np.zeros((len(offsets) - 1, width), np.float32)
    residual = np.empty(width, np.float32)
    direction, image = np.empty_like(residual), np.empty_like(residual)
    for row in range(len(solutions)):
        start, stop = offsets[row], offsets[row + 1]
        for d in range(width):
            residual[d] = 0
        for entry in range(start, stop):
            column, target = columns[entry], targets[entry]
            for d in range(width):
                residual[d] += target * basis[column, d]
        for d in range(width):
            direction[d] = residual[d]
        error = _dot(residual, residual)
        goal = np.maximum(error * tolerance**2, 1e-30)
        for _ in range(2 * width):
            if error <= goal:
                break
            _apply(columns[start:stop], weights[start:stop], basis, direction, image)
            step = error / _dot(direction, image)
            for d in range(width):
                solutions[row, d] += step * direction[d]
                residual[d] -= step * image[d]
            previous, error = error, _dot(residual, residual)
            for d in range(width):
                direction[d] = residual[d] + error / previous * direction[d]
    return solutions


@njit(cache=True, nogil=True, fastmath=True)
def _apply(columns: Array, weights: Array, basis: Array, vector: Array, image: Array) -> None:
    """image = (I + Σ weight·y·yᵀ) vector, four columns at a time to keep the vector units busy."""
    width, last = len(vector), len(columns) - 1
    zero = np.float32(0)
    for d in range(width):
        image[d] = vector[d]
    for at in range(0, len(columns), 4):
        a, b = columns[at], columns[min(at + 1, last)]
        c, e = columns[min(at + 2, last)], columns[min(at + 3, last)]
        dot_a = dot_b = dot_c = dot_e = zero
        for d in range(width):
            dot_a += basis[a, d] * vector[d]
            dot_b += basis[b, d] * vector[d]
            dot_c += basis[c, d] * vector[d]
            dot_e += basis[e, d] * vector[d]
        dot_a *= weights[at]
        dot_b *= weights[at + 1] if at + 1 <= last else zero
        dot_c *= weights[at + 2] if at + 2 <= last else zero
        dot_e *= weights[at + 3] if at + 3 <= last else zero
        for d in range(width):
            image[d] += (
                dot_a * basis[a, d]
                + dot_b * basis[b, d]
                + dot_c * basis[c, d]
                + dot_e * basis[e, d]
            )


@njit(cache=True, nogil=True, fastmath=True)
def _dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for d in range(len(left)):
        total += left[d] * right[d]
    return total
