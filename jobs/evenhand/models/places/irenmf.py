"""IRenMF (Liu et al., 2014): weighted factorisation in which nearby places share their factors.

The users' factors are found by least squares, and the places' by FISTA (Beck and Teboulle, 2009),
which is the second half of this file.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset.draws import Keys, draw, draw_rows
from evenhand.dataset.training import Training
from evenhand.dataset.weights import affinity
from evenhand.deferred import njit, np, sparse, spatial, vq
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.places.coordinates import coordinates_of
from evenhand.models.solvers.regions import fit_by_region
from evenhand.spark.ragged import Array

# A neighbour's share of a blend falls by e to this power for each degree of distance.
DECAY_PER_DEGREE = 10
# Iterations stop when the objective changes by less than this share.
RELATIVE_CHANGE = 1e-5
# FISTA's steps in a round, and the factor by which it raises a curvature that proved too low.
PROXIMAL_STEPS, BACKTRACK = 70, 1.5
RIDGE_TOLERANCE = 1e-4


class IrenMf(Model):
    """IRenMF (Liu et al., 2014): weighted factorisation in which nearby places share their factors.

    It minimises ½ Σ c · (visited − P(GQ)ᵀ)² + ½ `l2` · (‖P‖² + ‖Q‖²) + `cluster_penalty` · Σ √n_g
    ‖Q[g, d]‖. There c is as in `als`, G blends each place with its neighbours, g is a cluster of
    n_g places, and d is a factor. It has the limits of `bpr`, and likewise trains one model for
    each region.
    """

    needs_coordinates = True
    explanation = "Learns users' tastes, and treats places that lie close together as alike."
    lists_for = ("user",)

    type: Literal["irenmf"] = "irenmf"
    factors: FactorCount = 50
    """The number of factors of each user and place."""
    confidence: float = Field(11, ge=1)
    """How much a visited pair counts, where a pair without events counts 1."""
    own_weight: float = Field(0.4, gt=0, le=1)
    """The share of a place's own factors in its blend. The rest comes from its neighbours, and
    more from the nearer ones."""
    neighbours: int = Field(10, ge=1, le=100)
    """How many of the nearest places are blended into each place."""
    clusters: int = Field(50, ge=1, le=1_000)
    """The number of k-means clusters of places in each region."""
    l2: PositiveFloat = 0.015
    """The penalty on the factors."""
    cluster_penalty: NonNegativeFloat = 1
    """The group-lasso penalty, which switches a factor off for a whole cluster."""
    iterations: PositiveInt = 150
    """The most rounds to take. Training stops earlier once the objective settles."""
    seed: NonNegativeInt = 0
    """The seed of the clusters and of the starting factors."""

    def fit(self, training: Training) -> Fitted:
        coordinates = coordinates_of(training.catalogue, self)
        return fit_by_region(
            self,
            self.factors,
            training,
            lambda visits, items, keys: learn(self, visits, coordinates[items], keys),
        )


def learn(
    settings: IrenMf, visits: sparse.csr_array, coordinates: Array, keys: Keys | None = None
) -> tuple[Array, Array]:
    """Learns the users' factors P and the places' blended factors GQ."""
    problem, previous = Problem(settings, visits, coordinates, keys), np.inf
    for objective in islice(problem.rounds(), settings.iterations):
        if previous - objective <= RELATIVE_CHANGE * objective:
            break
        previous = objective
    return problem.p, problem.blend @ problem.q


class Problem:
    """One region's factors P and Q, and the steps that improve them."""

    def __init__(
        self,
        settings: IrenMf,
        visits: sparse.csr_array,
        coordinates: Array,
        keys: Keys | None = None,
    ) -> None:
        keys = keys or Keys.by_position(visits.shape)
        self.l2 = settings.l2
        self.weights = visits.copy()
        self.weights.data = 1 + (settings.confidence - 1) * affinity(visits.data)
        self.by_item = self.weights.T.tocsr()
        self.blend = blend(coordinates, settings.neighbours, settings.own_weight)
        self.blend_transposed = self.blend.T.tocsr()
        cluster = clusters(coordinates, settings.clusters, keys.items, settings.seed)
        sizes = np.sqrt(np.bincount(cluster))
        self.penalty = GroupPenalty(cluster, settings.cluster_penalty * sizes, settings.l2)
        self.p, self.q = (
            draw_rows(side, settings.factors, settings.seed) / settings.factors**0.5
            for side in keys
        )

    def rounds(self) -> Iterator[float]:
        """Improves P and then Q, for ever, and yields the objective."""
        curvature = 1.0
        while True:
            self.p = self.best_users()
            constant = (self.weights.sum(dtype=float) + self.l2 * np.vdot(self.p, self.p)) / 2
            self.q, objective, curvature = minimise(
                self.gradient,
                float(constant),
                self.penalty,
                self.q,
                curvature / 2,
                PROXIMAL_STEPS,
                RELATIVE_CHANGE,
            )
            yield objective

    def best_users(self) -> Array:
        """Returns the P that is best for the present Q."""
        from evenhand.models.solvers.ridge import solve_rows

        places = (self.blend @ self.q).astype(np.float64)
        eigenvalues, axes = np.linalg.eigh(places.T @ places)
        whitening = axes / np.sqrt(np.maximum(eigenvalues, 0) + self.l2)
        basis, weights = (places @ whitening).astype(np.float32), self.weights.data
        solved = solve_rows(self.weights, weights - 1, weights, basis, RIDGE_TOLERANCE)
        return np.asarray(solved @ whitening.T, np.float32)

    def gradient(self, q: Array) -> Array:
        """Returns the gradient of the squared error by Q.

        All pairs count once through PᵀP, and visited ones again.
        """
        blend, transposed, visits = self.blend, self.blend_transposed, self.by_item
        places = _product(blend.indptr, blend.indices, blend.data, q)
        slope = places @ (self.p.T @ self.p)
        _add_visits(visits.indptr, visits.indices, visits.data, self.p, places, slope)
        return _product(transposed.indptr, transposed.indices, transposed.data, slope)


def blend(coordinates: Array, neighbours: int, own_weight: float) -> sparse.csr_array:
    """Returns the matrix G, which mixes each place's factors with those of its nearest neighbours.

    A place without coordinates, or with no other place, keeps its own factors.
    """
    size = len(coordinates)
    located = np.flatnonzero(~np.isnan(coordinates[:, 0]))
    count = min(neighbours, len(located) - 1)
    if count < 1:
        return sparse.eye_array(size, dtype=np.float32, format="csr")
    degrees, nearest = spatial.KDTree(coordinates[located]).query(coordinates[located], count + 1)
    # Among places on one spot, a place need not come first in its own list, or be in it at all.
    others = nearest != np.arange(len(located))[:, None]
    others[others.all(axis=1), -1] = False
    degrees, nearest = degrees[others].reshape(-1, count), nearest[others]
    shares = np.exp(-DECAY_PER_DEGREE * (degrees - degrees[:, :1]))
    shares *= (1 - own_weight) / shares.sum(axis=1, keepdims=True)
    cells = np.repeat(located, count), located[nearest]
    diagonal = np.where(np.isnan(coordinates[:, 0]), 1.0, own_weight)
    of_neighbours = sparse.csr_array((shares.ravel(), cells), shape=(size, size))
    return (of_neighbours + sparse.diags_array(diagonal)).astype(np.float32)


def clusters(coordinates: Array, count: int, keys: Array, seed: int) -> Array:
    """Returns each place's k-means cluster. Those without coordinates share the last one."""
    located = ~np.isnan(coordinates[:, 0])
    count = min(count, len(np.unique(coordinates[located], axis=0)))
    cluster = np.full(len(coordinates), count, np.int32)
    if count:
        points, nearest, centres = coordinates[located], np.full(located.sum(), np.inf), []
        # k-means++, in which the place with the lowest exponential draw over its weight is next.
        for number in range(count):
            lots = -np.log(draw(keys[located], seed + number))
            centres.append(points[np.argmax(nearest / lots) if number else np.argmin(lots)])
            nearest = np.minimum(nearest, ((points - centres[-1]) ** 2).sum(axis=1))
        # A cluster may end up empty, which does no harm here.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            cluster[located] = vq.kmeans2(points, np.array(centres), 20, minit="matrix")[1]
    return cluster


@njit(cache=True, fastmath=True)
def _product(offsets: Array, columns: Array, weights: Array, table: Array) -> Array:
    """Multiplies a square sparse matrix, as its CSR arrays, by a dense table."""
    result = np.zeros_like(table)
    for row in range(len(result)):
        for entry in range(offsets[row], offsets[row + 1]):
            column, weight = columns[entry], weights[entry]
            for d in range(table.shape[1]):
                result[row, d] += weight * table[column, d]
    return result


@njit(cache=True, fastmath=True)
def _add_visits(
    offsets: Array, users: Array, weights: Array, p: Array, places: Array, slope: Array
) -> None:
    """Adds to `slope` what the visited pairs count beyond a pair without events."""
    for item in range(len(places)):
        for entry in range(offsets[item], offsets[item + 1]):
            user, score = users[entry], np.float32(0)
            for d in range(p.shape[1]):
                score += p[user, d] * places[item, d]
            error = weights[entry] * (score - np.float32(1)) - score
            for d in range(p.shape[1]):
                slope[item, d] += error * p[user, d]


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
        return loss_at_zero + _quadratic(x, slope, slope_at_zero) + penalty_of(x, penalty)

    best, lowest = x, objective(x, slope)
    ahead, slope_ahead, value, t = x, slope, lowest, 1.0
    for _ in range(steps):
        while True:
            new = proximal_step(ahead, slope_ahead, curvature, penalty)
            new_slope = gradient(new)
            if not _curvature_between(new, ahead, new_slope, slope_ahead) > curvature:
                break
            curvature *= BACKTRACK
        previous, value = value, objective(new, new_slope)
        if value < lowest:
            best, lowest = new, value
        if abs(previous - value) <= tolerance * value:
            break
        next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        momentum = np.float32((t - 1) / next_t)
        ahead = _extrapolate(x, new, momentum)
        slope_ahead = _extrapolate(slope, new_slope, momentum)
        x, slope, t = new, new_slope, next_t
    return best, lowest, curvature


def proximal_step(x: Array, slope: Array, curvature: float, penalty: GroupPenalty) -> Array:
    """Takes a gradient step, and then applies the penalty's proximal map."""
    z = x - slope * np.float32(1 / curvature)
    norms = np.maximum(_group_norms(z, penalty), 1e-30)
    kept = np.maximum(0, 1 - penalty.weights[:, None] / (curvature * norms))
    scale = (kept / (1 + penalty.l2 / curvature)).astype(np.float32)
    return np.asarray(z * scale.take(penalty.group_of_row, axis=0))


def penalty_of(x: Array, penalty: GroupPenalty) -> float:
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
    """Returns the loss at x less the loss at zero, by the trapezoid rule, which is exact here."""
    x, slope, slope_at_zero = x.ravel(), slope.ravel(), slope_at_zero.ravel()
    total = 0.0
    for at in range(len(x)):
        total += x[at] * (slope[at] + slope_at_zero[at])
    return total / 2


@njit(cache=True, fastmath=True)
def _curvature_between(x: Array, y: Array, slope_x: Array, slope_y: Array) -> float:
    """Returns the loss's curvature between two points."""
    x, y, slope_x, slope_y = x.ravel(), y.ravel(), slope_x.ravel(), slope_y.ravel()
    rise = run = 0.0
    for at in range(len(x)):
        step = x[at] - y[at]
        rise += step * (slope_x[at] - slope_y[at])
        run += step * step
    return rise / run if run else 0.0


def _extrapolate(old: Array, new: Array, momentum: np.float32) -> Array:
    return np.asarray(new + momentum * (new - old))
