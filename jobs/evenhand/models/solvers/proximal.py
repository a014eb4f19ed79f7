"""FISTA (Beck and Teboulle 2009) for a quadratic loss under a group-lasso and a ridge penalty."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from evenhand.deferred import njit, np
from evenhand.spark.ragged import Array

BACKTRACK = 1.5


class GroupPenalty(NamedTuple):
    """Σ weights[g]·‖x[rows of g, column]‖ over groups and columns, plus ½ l2 ‖x‖²."""

    group_of_row: Array
    weights: Array
    l2: float


def minimise(
    gradient: Callable[[Array], Array],
    loss_at_zero: float,
    penalty: GroupPenalty,
    x: Array,
    curvature: float,
    steps: int,
    tolerance: float,
) -> tuple[Array, float, float]:
    """Minimises the loss plus the penalty, starting from x.

    It returns the best point seen, its objective, and the curvature that backtracking reached. The
    gradient of a quadratic is affine. So one evaluation a step also gives the loss, the curvature
    along the step, and the gradient at the next look-ahead point.
    """
    slope_at_zero, slope = gradient(np.zeros_like(x)), gradient(x)

    def objective(x: Array, slope: Array) -> float:
        return loss_at_zero + _quadratic(x, slope, slope_at_zero) + cost(x, penalty)

    best, lowest = x, objective(x, slope)
    ahead, slope_ahead, value, t = x, slope, lowest, 1.0
    for _ in range(steps):
        while True:
            new = shrunk_step(ahead, slope_ahead, curvature, penalty)
            new_slope = gradient(new)
            if not _bend(new, ahead, new_slope, slope_ahead) > curvature:
                break
            curvature *= BACKTRACK
        previous, value = value, objective(new, new_slope)
        if value < lowest:
            best, lowest = new, value
        if abs(previous - value) <= tolerance * value:
            break
        next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        momentum = np.float32((t - 1) / next_t)
        ahead, slope_ahead = _beyond(x, new, momentum), _beyond(slope, new_slope, momentum)
        x, slope, t = new, new_slope, next_t
    return best, lowest, curvature


def shrunk_step(x: Array, slope: Array, curvature: float, penalty: GroupPenalty) -> Array:
    """A gradient step, then the penalty's proximal map."""
    z = x - slope * np.float32(1 / curvature)
    norms = np.maximum(_group_norms(z, penalty), 1e-30)
    kept = np.maximum(0, 1 - penalty.weights[:, None] / (curvature * norms))
    scale = (kept / (1 + penalty.l2 / curvature)).astype(np.float32)
    return np.asarray(z * scale.take(penalty.group_of_row, axis=0))


def cost(x: Array, penalty: GroupPenalty) -> float:
    norms = _group_norms(x, penalty)
    return float(penalty.weights @ norms.sum(axis=1) + penalty.l2 / 2 * (norms**2).sum())


@njit(cache=True, fastmath=True)
def _group_norms(x: Array, penalty: GroupPenalty) -> Array:
    squares = np.zeros((len(penalty.weights), x.shape[1]))
    for row, group in enumerate(penalty.group_of_row):
        for d in range(x.shape[1]):
            squares[group, d] += x[row, d] * x[row, d]
    return np.sqrt(squares)


@njit(cache=True, fastmath=True)
def _quadratic(x: Array, slope: Array, slope_at_zero: Array) -> float:
    """The loss at x less the loss at zero, by the trapezoid rule, which is exact here."""
    x, slope, slope_at_zero = x.ravel(), slope.ravel(), slope_at_zero.ravel()
    total = 0.0
    for at in range(len(x)):
        total += x[at] * (slope[at] + slope_at_zero[at])
    return total / 2


@njit(cache=True, fastmath=True)
def _bend(x: Array, y: Array, slope_x: Array, slope_y: Array) -> float:
    """The loss's curvature between two points."""
    x, y, slope_x, slope_y = x.ravel(), y.ravel(), slope_x.ravel(), slope_y.ravel()
    rise = run = 0.0
    for at in range(len(x)):
        step = x[at] - y[at]
        rise += step * (slope_x[at] - slope_y[at])
        run += step * step
    return rise / run if run else 0.0


def _beyond(old: Array, new: Array, momentum: np.float32) -> Array:
    return np.asarray(new + momentum * (new - old))
