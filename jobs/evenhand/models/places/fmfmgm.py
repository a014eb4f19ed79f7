"""FMFMGM (Cheng et al. 2012): Poisson factors for taste, times Gaussians for location."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.dataset import geo
from evenhand.dataset.draws import Keys, draw_rows
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.dataset.weights import affinity
from evenhand.deferred import njit, np, sparse, spatial, special
from evenhand.models.base import FactorCount, Fitted, Model, Scorer
from evenhand.models.places.coordinates import chord, coordinates_of, km_between
from evenhand.models.solvers.regions import fit_by_region
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array

SMALLEST_FACTOR = 1e-6


class FmfMgm(Model):
    """FMFMGM (Cheng et al., 2012): Poisson factors, times Gaussians around the user's centres.

    A centre is a cluster of the places that the user visits. The model mostly lists the very
    nearest places, so its accuracy is low; `input: counts` helps. It has the limits of `bpr`, and
    likewise trains one model for each region.
    """

    needs_coordinates = True
    explanation = "Offers places that suit the user's taste and lie where the user tends to be."
    lists_for = ("user",)

    type: Literal["fmfmgm"] = "fmfmgm"
    factors: FactorCount = 50
    """The number of factors of each user and place."""
    radius_km: PositiveFloat = 15
    """A centre takes in the user's places within so many kilometres of its most visited one."""
    centre_share: float = Field(0.02, ge=0.001, le=1)
    """The least share of the user's visits that a centre must hold."""
    centre_exponent: NonNegativeFloat = 0.2
    """A centre's weight is its visits to this power. At 0, all of a user's centres weigh the
    same."""
    prior_shape: float = Field(20, ge=1)
    """The shape of the Gamma prior on the factors."""
    prior_scale: PositiveFloat = 0.2
    """The scale of the Gamma prior on the factors."""
    learning_rate: PositiveFloat = 0.0001
    """The size of the first step of gradient ascent. Later steps shrink."""
    iterations: PositiveInt = 30
    """The most steps to take. Training stops earlier if the squared error rises."""
    seed: NonNegativeInt = 0
    """The seed of the random starting factors."""

    def fit(self, training: Training) -> Fitted:
        coordinates = coordinates_of(training.catalogue, self)
        fitted = fit_by_region(
            self, self.factors, training, lambda visits, _, keys: learn(self, visits, keys)
        )
        return replace(fitted, scorer=FmfMgmScorer(self, fitted.scorer, coordinates))


@dataclass(frozen=True)
class Centre:
    """An area that a user keeps to, as a Gaussian over latitude and longitude."""

    visits: float
    mean: Array
    covariance: Array

    def log_density(self, coordinates: Array) -> Array:
        """Returns the log of its density at each place, up to a constant that all centres share."""
        offsets = _offsets(coordinates, self.mean)
        spread = np.einsum("id,id->i", offsets @ np.linalg.inv(self.covariance), offsets)
        return np.asarray(-0.5 * (spread + np.log(np.linalg.det(self.covariance))))


@dataclass(frozen=True)
class FmfMgmScorer:
    settings: FmfMgm
    factors: Scorer
    coordinates: Array

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        scores = self.factors.score(users, exclude)
        visits = interaction_matrix(users, self.settings.input, len(self.coordinates))
        for row, start, end in zip(scores, visits.indptr[:-1], visits.indptr[1:], strict=True):
            places = self.coordinates[visits.indices[start:end]]
            centres = list(find_centres(places, visits.data[start:end], self.settings))
            # A user without a centre is ranked by taste alone: zeros would list the smallest ids.
            if centres:
                scored = np.flatnonzero(np.isfinite(row))
                row[scored] *= location_scores(
                    centres, self.coordinates[scored], self.settings.centre_exponent
                )
        return scores


def find_centres(places: Array, visits: Array, settings: FmfMgm) -> Iterator[Centre]:
    """Clusters a user's places into centres.

    From the most visited place down, each place that is in no cluster yet starts one, and takes in
    all such places within the radius.
    """
    visits = np.maximum(visits, 0, dtype=np.float64)
    min_visits = max(settings.centre_share * visits.sum(), 2)
    usable = ~np.isnan(places[:, 0]) & (visits > 0)
    places, visits = places[usable], visits[usable]
    if len(places) < 3:
        return
    tree, is_free = spatial.KDTree(geo.unit_vectors(places)), np.ones(len(places), bool)
    for seed in np.argsort(-visits, kind="stable"):
        if not is_free[seed]:
            continue
        around = np.array(tree.query_ball_point(tree.data[seed], chord(settings.radius_km)))
        members = around[is_free[around]]
        is_free[members] = False
        weights, offsets = visits[members], _offsets(places[members], places[seed])
        if (total := weights.sum()) < min_visits:
            continue
        mean = weights @ offsets / total
        covariance = (weights * (offsets - mean).T) @ (offsets - mean) / (total - 1)
        # Places on one line have no density, though rounding may hide that.
        if np.linalg.det(covariance) > 1e-9 * covariance.diagonal().prod():
            yield Centre(total, places[seed] + mean, covariance)


def location_scores(centres: list[Centre], coordinates: Array, exponent: float) -> Array:
    """Returns how likely the user is to go to each place, or 0 for one without coordinates."""
    importance = special.softmax(exponent * np.log([centre.visits for centre in centres]))
    memberships = special.softmax([centre.log_density(coordinates) for centre in centres], axis=0)
    km = km_between(np.array([centre.mean for centre in centres]), coordinates)
    return np.asarray(np.nan_to_num(importance @ (memberships / (1 + km))))


def learn(
    settings: FmfMgm, visits: sparse.csr_array, keys: Keys | None = None
) -> tuple[Array, Array]:
    """Returns the users' and the places' factors for one region's visits."""
    visits = visits.copy()
    visits.data = affinity(visits.data)
    # Drawn from the prior, by way of its quantiles.
    shares = np.linspace(0, 1, 1_001)[1:-1]
    quantiles = special.gammaincinv(settings.prior_shape, shares) * settings.prior_scale
    draws = (
        np.interp(draw_rows(side, settings.factors, settings.seed), shares, quantiles)
        for side in keys or Keys.by_position(visits.shape)
    )
    p, q = (0.5 * np.sqrt(draw) / settings.factors for draw in draws)
    by_item, error = visits.T.tocsr(), np.inf
    for iteration in range(settings.iterations):
        rate = settings.learning_rate * 10 / (10 + iteration)
        p = np.maximum(p + rate * gradient(visits, p, q, settings), SMALLEST_FACTOR)
        q = np.maximum(q + rate * gradient(by_item, q, p, settings), SMALLEST_FACTOR)
        predicted = _predictions(visits.indptr, visits.indices, p, q)
        previous, error = error, np.square(visits.data - predicted).sum()
        if error > previous:
            break
    return p.astype(np.float32), q.astype(np.float32)


def gradient(
    visits: sparse.csr_array, row_factors: Array, column_factors: Array, settings: FmfMgm
) -> Array:
    """Returns the gradient of the visited pairs' log posterior, by the `row_factors`."""
    residuals = visits.copy()
    predicted = _predictions(visits.indptr, visits.indices, row_factors, column_factors)
    residuals.data = visits.data / predicted - 1
    prior = (settings.prior_shape - 1) / row_factors - 1 / settings.prior_scale
    return np.asarray(residuals @ column_factors + prior)


@njit(cache=True, fastmath=True)
def _predictions(
    offsets: Array, columns: Array, row_factors: Array, column_factors: Array
) -> Array:
    products = np.zeros(len(columns))
    for row in range(len(row_factors)):
        for entry in range(offsets[row], offsets[row + 1]):
            for d in range(row_factors.shape[1]):
                products[entry] += row_factors[row, d] * column_factors[columns[entry], d]
    return products


def _offsets(points: Array, origin: Array) -> Array:
    """Returns each point's offset from `origin` in degrees, the short way round the date line."""
    offsets: Array = points - origin
    offsets[:, 1] -= 360 * np.rint(offsets[:, 1] / 360)
    return offsets
