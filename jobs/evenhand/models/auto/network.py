"""The small neural network that `auto` ranks with: a logistic regression and one hidden layer.

It is a smooth function of its examples, so that a few more of them, or another rounding, change its
scores only a little. Boosted trees would not do: one changed split changes every later tree.
To stay steady, it also starts from fixed weights, takes a fixed number of steps, and is held near
zero by a penalty, which counts for more where there is little to learn from.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from evenhand.dataset.draws import draw_centred_rows
from evenhand.models.solvers.ridge import multiply_rows
from evenhand.spark.ragged import Array

# One set for all logs. It was picked on the validation windows of the benchmark's logs.
HIDDEN_UNITS = 16
L2 = 30.0
BATCHES, EPOCHS, LEARNING_RATE = 32, 15, 0.02
# Far above the usual, so that a gradient which is only rounding error moves no weight.
ADAM_EPSILON = 0.1
# A feature that is no larger than this is taken for rounding error.
MIN_UNIT = 1e-9


class Scaling(NamedTuple):
    """Turns skewed features of any unit into inputs with a mean of 0 and a variance of 1.

    A feature is taken as it is up to about its mean size, the `unit`, and by its logarithm beyond.
    Each array is a column, with a row for each feature.
    """

    # Features are clipped to the range that training saw, since the network knows no other.
    lowest: Array
    highest: Array
    unit: Array
    mean: Array
    # It is infinite for a feature that never varied, whose input is thus always 0.
    deviation: Array

    @staticmethod
    def of(features: Array) -> Scaling:
        """Returns the scaling of these examples, which have a row for each feature."""
        size = np.abs(features).mean(axis=1, keepdims=True, dtype=float)
        unit = np.maximum(size, MIN_UNIT).astype(np.float32)
        logs = _signed_log(features / unit)
        mean, deviation = (of(logs, axis=1, keepdims=True, dtype=float) for of in (np.mean, np.std))
        deviation[deviation < 1e-4] = np.inf
        lowest, highest = (of(features, axis=1, keepdims=True) for of in (np.min, np.max))
        return Scaling(lowest, highest, unit, mean.astype(np.float32), deviation.astype(np.float32))

    def inputs(self, features: Array) -> Array:
        """Returns a row for each column of `features`. Its last input is a 1, for the biases."""
        logs = _signed_log(features.clip(self.lowest, self.highest) / self.unit)
        inputs = np.ones((features.shape[1], len(features) + 1), np.float32)
        inputs[:, :-1] = ((logs - self.mean) / self.deviation).T
        return inputs


class Network(NamedTuple):
    """Its log-odds are `inputs · linear + tanh(inputs · hidden) · output`."""

    linear: Array
    hidden: Array
    output: Array

    @staticmethod
    def mean_of(networks: Sequence[Network]) -> Network:
        """Returns the network whose log-odds are the mean of those of these."""
        linear, hidden, output = zip(*networks, strict=True)
        return Network(np.mean(linear, axis=0), np.hstack(hidden), np.hstack(output) / len(output))

    def log_odds(self, inputs: Array) -> Array:
        """Returns the log-odds of each row. No row's rounding depends on the other rows."""
        units = np.tanh(multiply_rows(inputs, self.hidden))
        return np.asarray(
            np.einsum("ij,j", inputs, self.linear) + np.einsum("ij,j", units, self.output)
        )

    def loss(self, inputs: Array, labels: Array, weights: Array) -> float:
        """Returns the examples' weighted log loss."""
        log_odds = self.log_odds(inputs).astype(float)
        return float((weights * (np.logaddexp(0, log_odds) - labels * log_odds)).sum())

    def gradient(self, inputs: Array, labels: Array, weights: Array) -> Network:
        """Returns the gradient of that loss."""
        units = np.tanh(inputs @ self.hidden)
        errors = weights * (special.expit(inputs @ self.linear + units @ self.output) - labels)
        of_hidden = inputs.T @ (errors[:, None] * (1 - units * units)) * self.output
        return Network(errors @ inputs, of_hidden, errors @ units)


def train_network(
    inputs: Array, labels: Array, weights: Array, draws: Array, seed: int, l2: float = L2
) -> Network:
    """Minimises the weighted log loss and an L2 penalty, with Adam (Kingma and Ba, 2015).

    Args:
        inputs: From `Scaling.inputs`.
        labels: Whether each example is positive.
        weights: What each example counts for.
        draws: For each example a random number between 0 and 1, which picks its batch.
        seed: Picks the starting weights.
        l2: The strength of the penalty.
    """
    width, batch_numbers = inputs.shape[1], (draws * BATCHES).astype(int)
    batches = [
        (inputs[rows], labels[rows].astype(np.float32), weights[rows].astype(np.float32))
        for rows in (batch_numbers == number for number in range(BATCHES))
    ]
    start = draw_centred_rows(np.arange(width + 1), HIDDEN_UNITS, seed)
    network = Network(np.zeros(width, np.float32), start[1:] / width**0.5, start[0] / 10)
    base_log_odds = np.log((weights[labels].sum() + 1) / (weights[~labels].sum() + 1))
    network.linear[-1] = base_log_odds
    # The penalty draws the weights to these, so that it leaves the share of positives alone.
    prior = Network(network.linear.copy(), *map(np.zeros_like, network[1:]))
    means, squares = ([np.zeros_like(part) for part in network] for _ in range(2))
    steps = BATCHES * EPOCHS
    for step in range(1, steps + 1):
        gradient = network.gradient(*batches[step % BATCHES])
        # It falls to zero, so that the last batches have no more say than the others.
        rate = LEARNING_RATE * (1 - step / steps) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for part, centre, of_loss, mean, square in zip(
            network, prior, gradient, means, squares, strict=True
        ):
            slope = of_loss + l2 / BATCHES * (part - centre)
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope * slope - square)
            part -= rate * mean / (np.sqrt(square) + ADAM_EPSILON)
    return network


def _signed_log(values: Array) -> Array:
    return np.asarray(np.copysign(np.log1p(np.abs(values)), values))
