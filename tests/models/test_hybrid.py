"""`hybrid` and `popgeonn`, which add up other scores, and the need for coordinates."""

import numpy as np
import pytest

from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.dataset import geo
from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.models.hybrid import HybridScorer
from evenhand.models.places import popgeonn
from evenhand.models.places.popgeonn import PopGeoNn
from tests.models.support import block_of
from tests.support.datasets import catalogue_of

ABSENT = -np.inf


class Fixed:
    def __init__(self, *rows):
        self.rows = rows

    def score(self, users, exclude):
        return np.array(self.rows, float)


def hide_first(scores):
    scores[:, 0] = ABSENT


def hybrid_of(one, other, top=100, exclude=lambda scores: None):
    scorer = HybridScorer([(0.2, Fixed(one)), (0.8, Fixed(other))], top, len(one))
    return scorer.score(block_of([[0]]), exclude)[0].tolist()


def test_the_hybrid_adds_min_max_scaled_lists():
    assert hybrid_of([10, 6, 2, ABSENT], [ABSENT, 0.1, 0.9, 0.5]) == [0.2, 0.1, 0.8, 0.4]


def test_a_constant_list_counts_as_ones_and_an_empty_list_as_nothing():
    assert hybrid_of([-3, -3, ABSENT], [ABSENT] * 3) == [0.2, 0.2, ABSENT]


def test_the_hybrid_scales_each_models_top_candidates_not_what_the_rules_forbid():
    scores = hybrid_of([99, 4, 3, 2, 1], [99, 1, 4, 3, 2], top=2, exclude=hide_first)
    assert scores == [ABSENT, 0.2, 0.8, 0, ABSENT]


def test_popgeonn_adds_three_shares_of_the_best_candidate():
    places = np.array([(0, 0), (0, 0), (0, 0.1), (np.nan, np.nan)])
    votes = Fixed([9, ABSENT, 2, 1], [ABSENT] * 4)
    scorer = popgeonn.PopGeoNnScorer(np.array([50, 1, 2, 4]), places, votes)
    regular, cold = scorer.score(block_of([[1, 0, 0, 0], [0, 0, 0, 0]]), hide_first)[:, 1:]
    closeness = 0.01 / geo.distance_km(places[0], places[2])
    assert regular == pytest.approx([1 / 4 + 0 + 1, 2 / 4 + 1 + closeness, 1 + 1 / 2 + 0])
    assert cold.tolist() == [1 / 4, 2 / 4, 1]


@pytest.mark.parametrize("name", ["geobpr", "fmfmgm", "irenmf", "popgeonn"])
@pytest.mark.parametrize("place", ["model", "hybrid", "by_model"])
def test_a_geographic_model_without_coordinates_is_a_config_error(name, place):
    model = {"type": name}
    section = {
        "model": {"model": model},
        "hybrid": {"model": {"type": "hybrid", "models": [{"model": model}] * 2}},
        "by_model": {"rerank": [{"type": "by_model", "model": model}]},
    }[place]
    with pytest.raises(InputError, match=f"model {name} needs coordinates"):
        validated(Pipeline, {"name": "x", "source": {"path": "log.csv"}} | section, "x.yaml")


def test_coordinate_columns_that_are_all_empty_are_refused():
    catalogue = catalogue_of([[0, 1]], lat=np.nan, lon=np.nan)
    with pytest.raises(InputError, match="no item of the training events has any"):
        PopGeoNn().fit(Training(None, catalogue, 1))
