"""The lifts of items in groups of users."""

import numpy as np
import pytest

from evenhand.models.group_tastes import log_lifts

SIZES = np.array([[900], [80], [20]])
CHANCES = 0.3 / np.arange(1, 501) ** 0.7


def test_groups_with_everyones_taste_hardly_ever_get_a_lift():
    random = np.random.default_rng(0)
    sizes = 2_000 // np.arange(1, 51)[:, None]
    assert np.mean([log_lifts(random.binomial(sizes, CHANCES)).any() for _ in range(200)]) < 0.02


def test_shrunken_lifts_are_nearer_the_truth_than_raw_ratios_and_than_none():
    random = np.random.default_rng(0)
    lifts = np.vstack([np.ones(500), random.gamma(1, 1, 500), np.ones(500)])
    counts = random.poisson(SIZES * CHANCES * lifts)
    raw = counts[1] / np.maximum(counts.sum(axis=0) * SIZES[1] / SIZES.sum(), 1e-9)
    shrunken, *others = (
        np.mean((x - lifts[1]) ** 2) for x in (np.exp(log_lifts(counts)[1]), raw, 1)
    )
    assert shrunken < 0.8 * min(others)


@pytest.mark.parametrize("counts", [[[0, 0], [0, 0]], [[5, 3], [0, 0]], [[5, 3]]])
def test_with_nobody_to_compare_with_there_is_no_lift(counts):
    assert not log_lifts(np.array(counts)).any()
