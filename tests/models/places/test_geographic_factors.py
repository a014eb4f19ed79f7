"""`fmfmgm` and `irenmf` against their formulas, and what geography adds to each model."""

from itertools import islice, pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from evenhand.dataset import geo
from evenhand.dataset.synthetic import synthetic_checkins
from evenhand.models import bpr
from evenhand.models.bpr import Bpr
from evenhand.models.places import fmfmgm, geobpr, irenmf
from evenhand.models.places.fmfmgm import FmfMgm
from evenhand.models.places.geobpr import GeoBpr
from evenhand.models.places.irenmf import IrenMf
from evenhand.models.solvers.regions import RegionScorer
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.models.support import block_of, numeric_gradient, top_unseen, visits_of


@pytest.fixture
def small():
    random = np.random.default_rng(0)
    counts = random.integers(1, 5, (12, 15)) * (random.random((12, 15)) < 0.3)
    places = random.normal((35.6, 139.7), 0.05, (15, 2))
    places[4] = np.nan
    return counts, places


def fmfmgm_scores(settings, counts, places, p, q):
    factors = RegionScorer("tastes", np.zeros(len(q), int), {0: q})
    is_known = np.any(counts, axis=1)
    tastes = Ragged.from_lengths(p.shape[1] * is_known, p[is_known].ravel())
    users = Block.of({**block_of(counts).columns, "tastes": tastes})
    return fmfmgm.FmfMgmScorer(settings, factors, places).score(users, lambda _: None)


def test_fmfmgm_climbs_the_gradient_of_its_log_posterior(small):
    counts, settings = small[0], FmfMgm(factors=3)
    p, q = (np.random.default_rng(1).uniform(0.5, 1, (rows, 3)) for rows in counts.shape)

    def log_posterior():
        prior = stats.gamma.logpdf(np.vstack([p, q]), settings.prior_shape, scale=0.2)
        return stats.poisson.logpmf(counts, p @ q.T)[counts > 0].sum() + prior.sum()

    for own, other, visits in (p, q, counts), (q, p, counts.T):
        found = fmfmgm.gradient(visits_of(visits), own, other, settings)
        np.testing.assert_allclose(found, numeric_gradient(log_posterior, own), rtol=1e-5)


def test_fmfmgm_stops_once_its_squared_error_rises(small):
    counts, errors = small[0], []
    for iterations in range(1, 60):
        p, q = fmfmgm.learn(FmfMgm(iterations=iterations), visits_of(counts))
        errors.append(np.square(counts - p @ q.T)[counts > 0].sum())
    last = int(np.argmin(errors)) + 1
    assert 1 < last < 50
    assert all(later < earlier for earlier, later in pairwise(errors[:last]))
    assert set(errors[last:]) == {errors[last]}


def test_fmfmgm_multiplies_taste_by_the_multi_centre_formula():
    random = np.random.default_rng(0)
    home, work = (
        random.normal((35.6, 139.7), 0.03, (5, 2)),
        random.normal((35.6, 140), 0.03, (4, 2)),
    )
    on_a_line, rare = [(37, 139), (37.01, 139.01), (37.02, 139.02)], random.normal(9, 0.01, (3, 2))
    between = np.linspace((35.6, 139.7), (35.6, 140), 20)
    places = np.vstack([home, work, on_a_line, rare, between, [(np.nan, np.nan)]])
    visits = np.array([9, 2, 3, 1, 5, 4, 3, 2, 1, 3, 3, 3, 1, 1, 1] + [0] * 20 + [1])
    settings = FmfMgm(input="counts", centre_share=0.1, centre_exponent=0.4)
    p, q = np.ones((1, 1), np.float32), random.uniform(1, 2, (36, 1)).astype(np.float32)

    weights, densities = [], []
    for members in slice(0, 5), slice(5, 9):
        points = np.repeat(places[members], visits[members], axis=0)
        mean = points.mean(axis=0)
        densities.append(stats.multivariate_normal(mean, np.cov(points.T)).pdf(between))
        share = len(points) ** 0.4 / (20**0.4 + 10**0.4)
        weights.append(share / (1 + geo.distance_km(mean, between)))
    expected = q[15:35, 0] * np.sum(np.multiply(weights, densities), 0) / np.sum(densities, 0)

    (scores,) = fmfmgm_scores(settings, [visits], places, p, q)
    np.testing.assert_allclose(scores[15:35], expected, rtol=1e-5)
    assert (scores[:35] > 0).all(), "densities far from every centre must not underflow"
    assert scores[35] == 0


def test_fmfmgm_ranks_a_user_without_a_centre_by_taste(small):
    q = np.arange(1, 16, dtype=np.float32)[:, None]
    scores = fmfmgm_scores(FmfMgm(), [[1, 1] + [0] * 13], small[1], np.ones((1, 1), np.float32), q)
    np.testing.assert_array_equal(scores, q.T)


def test_a_centre_may_straddle_the_date_line():
    places = np.array([(-17, 179.99), (-17.01, -179.99), (-17.02, 179.98), (-16.99, -179.98)])
    (centre,) = fmfmgm.find_centres(places, np.ones(4), FmfMgm())
    assert geo.distance_km(centre.mean, np.array([-17.005, 180])) < 0.001


def test_irenmf_blends_a_place_with_its_nearest_by_distance():
    places = np.array([(0, 0), (0, 0.1), (0.2, 0), (5, 5), (np.nan, np.nan)])
    blend = irenmf.blend(places, neighbours=2, own_weight=0.4).toarray()
    near, far = np.exp([-1, -2]) / np.exp([-1, -2]).sum()
    np.testing.assert_allclose(blend[0], [0.4, 0.6 * near, 0.6 * far, 0, 0], rtol=1e-6)
    np.testing.assert_array_equal(blend[4], [0, 0, 0, 0, 1])
    np.testing.assert_allclose(blend.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("places", [np.zeros((15, 2)), np.full((15, 2), np.nan)])
def test_irenmf_copes_with_places_on_one_spot_or_nowhere(small, places):
    p, q = irenmf.learn(IrenMf(factors=3, iterations=3), visits_of(small[0]), places)
    assert (p @ q.T)[small[0] > 0].mean() > 0.5


class TestIrenMfObjective:
    settings = IrenMf(factors=3, neighbours=3, clusters=3, l2=0.1, cluster_penalty=2)

    @pytest.fixture(autouse=True)
    def _problem(self, small):
        self.counts, places = small
        self.problem = irenmf.Problem(self.settings, visits_of(self.counts), places)

    def loss(self, p, q):
        errors = (self.counts > 0) - p @ (self.problem.blend.toarray() @ q).T
        return ((1 + 10 * self.counts) * errors**2).sum() / 2

    def objective(self, p, q):
        blocks = [q[self.problem.penalty.group_of_row == group] for group in range(4)]
        lasso = sum(len(block) ** 0.5 * np.linalg.norm(block, axis=0).sum() for block in blocks)
        return self.loss(p, q) + 0.1 * ((p**2).sum() + (q**2).sum()) / 2 + 2 * lasso

    def test_the_gradient_is_that_of_the_dense_loss(self):
        p, q = self.problem.p.astype(float), self.problem.q.astype(float)
        expected = numeric_gradient(lambda: self.loss(p, q), q)
        np.testing.assert_allclose(self.problem.gradient(self.problem.q), expected, atol=1e-3)

    def test_the_users_step_reaches_its_minimum(self):
        p, q = self.problem.best_users().astype(float), self.problem.q.astype(float)
        assert np.abs(numeric_gradient(lambda: self.objective(p, q), p)).max() < 0.01

    def test_it_falls_in_every_round_and_ends_where_no_nudge_of_q_helps(self):
        values = []
        for reported in islice(self.problem.rounds(), 40):
            values.append(self.objective(self.problem.p, self.problem.q))
            assert reported == pytest.approx(values[-1], rel=1e-4)
        assert all(later < earlier for earlier, later in pairwise(values))
        p, q = self.problem.p, self.problem.q
        nudges = 0.02 * np.vstack([np.eye(q.size), -np.eye(q.size)]).reshape(-1, *q.shape)
        assert min(self.objective(p, q + nudge) for nudge in nudges) > values[-1]

    def test_the_penalty_switches_whole_blocks_off(self):
        list(islice(self.problem.rounds(), 40))
        zeros = pd.DataFrame(self.problem.q == 0).groupby(self.problem.penalty.group_of_row).mean()
        assert set(zeros.to_numpy().ravel()) == {0, 1}


@pytest.fixture(scope="module")
def town():
    """One town's visits, few enough that they alone do not give its geography away."""
    log, venues = synthetic_checkins(users=600, places=1_200, events=5_000)
    venues = venues[venues["town"] == "Eastport"].dropna()
    seen = pd.crosstab(log["user"], log["venue"]).filter(venues["venue"]) > 0
    return seen[seen.sum(axis=1) >= 3].to_numpy(), venues.loc[
        seen.columns, ["lat", "lon"]
    ].to_numpy()


def with_and_without_geography(name, seen, places):
    visits = visits_of(seen)
    if name == "fmfmgm":
        p, q = fmfmgm.learn(FmfMgm(), visits)
        return fmfmgm_scores(FmfMgm(), seen, places, p, q), p @ q.T
    if name == "geobpr":
        pair = geobpr.learn(GeoBpr(), visits, places), bpr.learn(Bpr(l2=GeoBpr().l2), visits)
    else:
        plain = IrenMf(iterations=20, own_weight=1, clusters=1)
        geographic = IrenMf(iterations=20)
        pair = (irenmf.learn(settings, visits, places) for settings in (geographic, plain))
    return [p @ q.T for p, q in pair]


@pytest.mark.parametrize("name", ["geobpr", "fmfmgm", "irenmf"])
def test_geography_shortens_the_way_from_the_users_midpoint(town, name):
    seen, places = town
    midpoints = geo.midpoints(bpr.sorted_rows(visits_of(seen)), places)
    geographic, plain = (
        geo.distance_km(midpoints[:, None], places[top_unseen(scores, seen, 5)]).sum(axis=1).mean()
        for scores in with_and_without_geography(name, seen, places)
    )
    print(f"DistU of {name}: {geographic:.1f} km, and {plain:.1f} km without geography")
    assert geographic < 0.95 * plain
