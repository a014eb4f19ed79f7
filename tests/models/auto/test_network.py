"""The network that `auto` ranks with."""

import numpy as np
import pytest
from scipy import optimize, special

from evenhand.models.auto.network import Network, Scaling, train_network
from evenhand.models.auto.ranker import CANDIDATES_AT_ONCE, Ranker

SIZE = 20_000


@pytest.fixture(scope="module")
def examples():
    """Skewed features of very different units, the true chances, and labels drawn by those."""
    random = np.random.default_rng(0)
    a, b, c, noise = random.normal(size=(4, SIZE))
    features = np.array([a, 1e4 * b, 1e-6 * np.exp(c), noise, np.full(SIZE, 3)], np.float32)
    chances = special.expit(a * b + c - 2)
    return features, chances, random.random(SIZE) < chances, random.random(SIZE)


def trained(features, labels, draws):
    scaling = Scaling.of(features)
    weights = np.ones(len(labels))
    return Ranker([], scaling, train_network(scaling.inputs(features), labels, weights, draws, 0))


def test_the_gradient_is_that_of_the_loss():
    random = np.random.default_rng(0)
    batch = random.normal(size=(30, 3)).astype("f"), random.random(30) < 0.3, random.random(30)

    def network_of(numbers):
        linear, hidden, output = np.split(numbers.astype("f"), [3, 9])
        return Network(linear, hidden.reshape(3, 2), output)

    numbers = random.normal(size=11)
    expected = optimize.approx_fprime(numbers, lambda x: network_of(x).loss(*batch), 1e-3)
    gradient = np.concatenate([part.ravel() for part in network_of(numbers).gradient(*batch)])
    np.testing.assert_allclose(gradient, expected, atol=0.02)


def test_it_learns_a_product_of_features_and_how_rare_positives_are(examples):
    features, chances, labels, draws = examples
    log_odds = trained(features, labels, draws).log_odds(features)
    # A linear function of these features correlates by 0.71 at most.
    assert np.corrcoef(log_odds, special.logit(chances))[0, 1] > 0.9
    assert special.expit(log_odds).mean() == pytest.approx(labels.mean(), rel=0.03)


def test_another_rounding_or_a_few_examples_less_barely_change_it(examples):
    features, _, labels, draws = examples
    rounded = np.nextafter(features, np.float32(np.inf))
    first, other, fewer = (
        trained(x[:, start:], labels[start:], draws[start:]).log_odds(features)
        for x, start in ((features, 0), (rounded, 0), (features, SIZE // 100))
    )
    assert np.abs(other - first).max() < 1e-3
    assert np.std(fewer - first) < 0.03 * np.std(first)


def test_a_feature_that_never_varied_in_training_changes_no_score(examples):
    features, _, labels, draws = examples
    ranker, changed = trained(features, labels, draws), features.copy()
    changed[-1] = 1e9
    np.testing.assert_array_equal(ranker.log_odds(changed), ranker.log_odds(features))


def test_a_rare_feature_keeps_its_order_and_rounding_error_is_no_feature():
    rare = np.append(np.arange(1, 21), np.zeros(SIZE - 20))
    features = np.array([rare, np.random.default_rng(0).normal(0, 1e-15, SIZE)], np.float32)
    inputs = Scaling.of(features).inputs(features)
    assert (np.diff(inputs[:20, 0]) > 0).all()
    assert not inputs[:, 1].any()


def test_a_candidates_score_does_not_depend_on_those_beside_it(examples):
    features, _, labels, draws = examples
    ranker = trained(features, labels, draws)
    parts = np.split(features, [1, 8, 101, CANDIDATES_AT_ONCE + 500], axis=1)
    np.testing.assert_array_equal(
        np.concatenate([*map(ranker.log_odds, parts)]), ranker.log_odds(features)
    )


def test_the_mean_of_networks_has_the_mean_of_their_log_odds():
    random = np.random.default_rng(0)
    networks = [Network(*(random.random(x, "f") for x in (3, (3, 2), 2))) for _ in range(3)]
    inputs = random.random((10, 3), "f")
    expected = np.mean([network.log_odds(inputs) for network in networks], axis=0)
    np.testing.assert_allclose(Network.mean_of(networks).log_odds(inputs), expected, rtol=1e-5)
