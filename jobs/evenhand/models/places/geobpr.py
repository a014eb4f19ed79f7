"""GeoBPR (Yuan et al. 2016): visited places outscore nearby ones, which outscore all others."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveFloat

from evenhand.dataset import geo
from evenhand.dataset.draws import Keys
from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse, spatial
from evenhand.errors import InputError
from evenhand.models import bpr
from evenhand.models.base import Fitted
from evenhand.models.bpr import (
    NO_ITEM,
    PairwiseModel,
    Parameters,
    contains,
    draw_unvisited,
    logistic,
    margin,
    next_seed,
    row,
)
from evenhand.models.places.coordinates import chord, coordinates_of
from evenhand.models.solvers.regions import fit_by_region, items_by_region, region_numbers
from evenhand.spark.ragged import Array, Ragged

MAX_NEARBY_PAIRS = 100_000_000


class GeoBpr(PairwiseModel):
    """GeoBPR (Yuan et al., 2016): BPR that ranks visited places above nearby ones above the rest.

    It has the limits of `bpr`, and a region may have up to 100 million pairs of nearby places.
    """

    needs_coordinates = True
    explanation = "Learns users' tastes, and favours places near those that they visited."
    lists_for = ("user",)

    type: Literal["geobpr"] = "geobpr"
    l2: float = Field(0.0025, ge=0, le=1)
    """The penalty on the factors."""
    radius_km: PositiveFloat = 1
    """Places within so many kilometres of a visited one are nearby."""

    def fit(self, training: Training) -> Fitted:
        coordinates = coordinates_of(training.catalogue, self)
        regions = items_by_region(region_numbers(training.catalogue))
        for region in range(regions.size):
            _check_density(coordinates[regions.row(region)], self.radius_km)
        return fit_by_region(
            self,
            self.factors,
            training,
            lambda visits, items, keys: learn(self, visits, coordinates[items], keys),
        )


def learn(
    settings: GeoBpr, visits: sparse.csr_array, coordinates: Array, keys: Keys | None = None
) -> tuple[Array, Array]:
    """Returns the users' and the places' factors for one region's visits."""
    history, keys = bpr.sorted_rows(visits), keys or Keys.by_position(visits.shape)
    parameters = bpr.initial_parameters(settings, keys)
    sampling = bpr.Sampling.of(history, keys, settings.seed)
    nearby = nearby_places(coordinates, settings.radius_km)
    rates = np.array([settings.learning_rate, settings.l2, settings.bias_l2], np.float32)
    for _ in range(settings.iterations):
        _epoch(parameters, history, nearby, sampling, rates)
    return bpr.with_biases(parameters)


def nearby_places(coordinates: Array, radius_km: float) -> Ragged:
    """Returns, for each place, the others within the radius. One without coordinates has none."""
    located, tree = _tree(coordinates)
    one, other = located[tree.query_pairs(chord(radius_km), output_type="ndarray").T]
    half = sparse.csr_array((np.ones(len(one), bool), (one, other)), shape=(len(coordinates),) * 2)
    return bpr.sorted_rows(half + half.T)


def _tree(coordinates: Array) -> tuple[Array, spatial.KDTree]:
    located = np.flatnonzero(~np.isnan(coordinates[:, 0])).astype(np.int32)
    return located, spatial.KDTree(geo.unit_vectors(coordinates[located]))


def _check_density(coordinates: Array, radius_km: float) -> None:
    if len(coordinates) ** 2 <= MAX_NEARBY_PAIRS:
        return
    located, tree = _tree(coordinates)
    pairs = tree.count_neighbors(tree, chord(radius_km)) - len(located)
    if pairs > MAX_NEARBY_PAIRS:
        raise InputError(
            f"geobpr holds at most {MAX_NEARBY_PAIRS:,} pairs of nearby places for a "
            f"region, and {pairs:,} lie within {radius_km:g} km: lower radius_km."
        )


@njit(cache=True)
def _epoch(
    parameters: Parameters, history: Ragged, nearby: Ragged, sampling: bpr.Sampling, rates: Array
) -> None:
    rate, l2, bias_l2 = rates
    for pair, u in enumerate(sampling.users):
        # As in the paper: user u, a visited place i, a place g near it, and any other place j.
        i, visited = sampling.items[pair], row(history, u)
        g = draw_unvisited(row(nearby, i), visited, next_seed(sampling.seeds, pair))
        j = draw_unvisited(sampling.slots, visited, next_seed(sampling.seeds, pair))
        if j == NO_ITEM:
            continue
        if g == NO_ITEM:
            bpr.step(parameters, u, i, j, rate, l2, l2, bias_l2)
        else:
            omega = np.float32(1 / (1 + _count_shared(visited, row(nearby, g))))
            step(parameters, u, i, g, j, omega, rate, l2, bias_l2)


@njit(cache=True, fastmath=True)
def step(
    parameters: Parameters,
    u: int,
    i: int,
    g: int,
    j: int,
    omega: np.float32,
    rate: float,
    l2: float,
    bias_l2: float,
) -> None:
    """One descent step on −ln σ(ω(y_ui − y_ug)) − ln σ(y_ug − y_uj) and the penalties."""
    p, q, bias = parameters
    a = omega * logistic(-omega * margin(parameters, u, i, g))
    c = logistic(-margin(parameters, u, g, j))
    for d in range(p.shape[1]):
        p_u, q_i, q_g, q_j = p[u, d], q[i, d], q[g, d], q[j, d]
        p[u, d] += rate * (a * (q_i - q_g) + c * (q_g - q_j) - l2 * p_u)
        q[i, d] += rate * (a * p_u - l2 * q_i)
        q[g, d] += rate * ((c - a) * p_u - l2 * q_g)
        q[j, d] += rate * (-c * p_u - l2 * q_j)
    bias_i, bias_g, bias_j = bias[i], bias[g], bias[j]
    bias[i] += rate * (a - bias_l2 * bias_i)
    bias[g] += rate * (c - a - bias_l2 * bias_g)
    bias[j] += rate * (-c - bias_l2 * bias_j)


@njit(cache=True)
def _count_shared(some: Array, others: Array) -> int:
    """Counts the items that two ascending lists share.

    It walks the shorter list, so a bot's long history costs a step no more than a person's.
    """
    shorter, longer = (some, others) if len(some) < len(others) else (others, some)
    count = 0
    for item in shorter:
        count += contains(longer, item)
    return count
