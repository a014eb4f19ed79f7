"""Bayesian personalised ranking (Rendle et al. 2009): a visited item should outscore any other."""

from __future__ import annotations

from typing import ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from evenhand.dataset.draws import Keys, draw, draw_centred_rows, draw_for_pairs
from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse
from evenhand.models.als import Als
from evenhand.models.base import FactorCount, Fitted, Model
from evenhand.models.solvers.regions import fit_by_region
from evenhand.spark.ragged import Array, Ragged

MAX_DRAWS = 400
NO_ITEM = -1

# User factors, item factors and item biases.
Parameters = tuple[Array, Array, Array]


class PairwiseModel(Model):
    """The settings of the models that learn from pairs of a visited item and another."""

    reads_type_weights: ClassVar[bool] = False

    input: Literal["binary"] = "binary"
    """Only `binary` is accepted."""
    factors: FactorCount = 50
    """The number of factors of each user and item."""
    learning_rate: float = Field(0.05, gt=0, le=1)
    """The size of a step of gradient descent."""
    l2: float = Field(0.01, ge=0, le=1)
    """The penalty on the factors. Those of the item that the user has not had get a tenth of it."""
    bias_l2: float = Field(0, ge=0, le=1)
    """The penalty on the items' biases."""
    iterations: PositiveInt = 50
    """The number of passes over all user-item pairs."""
    seed: NonNegativeInt = 0
    """The seed of the starting factors, the order of the pairs and the items drawn."""


class Bpr(PairwiseModel):
    """Bayesian personalised ranking (Rendle et al., 2009): factors that rank a user's items first.

    It trains one model for each of the items' regions, each in one task and on up to 10 million
    user-item pairs. All factors together may take 1 GiB. With several regions a version stores no
    factors, and `als` stands in for it on a shelf for items.
    """

    explanation = "Learns tastes that users share, by comparing chosen items with other ones."
    lists_for = ("user", "item")
    finds_similar_items = True

    type: Literal["bpr"] = "bpr"

    def fit(self, training: Training) -> Fitted:
        return fit_by_region(
            self, self.factors, training, lambda visits, _, keys: learn(self, visits, keys)
        )

    def fit_for_shelf(self, training: Training) -> Fitted:
        fitted = training.fit(self)
        # With several regions each has factors of its own, which cannot be compared with another's.
        return fitted if fitted.item_factors is not None else training.fit(Als())


class Sampling(NamedTuple):
    """The random choices of gradient descent. A new user or item changes few of the others'."""

    # The visited pairs, in the order in which each epoch takes them.
    users: Array
    items: Array
    # For each pair, the seed of its draws of other items.
    seeds: Array
    # A hash table of all items, to draw from. In a plain array, a new item would move the others.
    slots: Array

    @staticmethod
    def of(history: Ragged, keys: Keys, seed: int) -> Sampling:
        users, items = history.owners().astype(np.int32), history.values
        lots = draw_for_pairs(keys.users[users], keys.items[items], seed)
        order = np.argsort(lots)
        seeds = draw(lots[order] * 2.0**63, seed) * 2.0**63
        size, by_key = 2 ** (2 * len(keys.items)).bit_length(), np.argsort(keys.items)
        slots = _hash_table(by_key, (draw(keys.items[by_key], seed) * size).astype(int), size)
        return Sampling(users[order], items[order], seeds.astype(np.uint64), slots)


def learn(settings: Bpr, visits: sparse.csr_array, keys: Keys | None = None) -> tuple[Array, Array]:
    """Returns the users' and the items' factors for one region's visits."""
    history, keys = sorted_rows(visits), keys or Keys.by_position(visits.shape)
    parameters, sampling = (
        initial_parameters(settings, keys),
        Sampling.of(history, keys, settings.seed),
    )
    rates = np.array([settings.learning_rate, settings.l2, settings.bias_l2], np.float32)
    for _ in range(settings.iterations):
        _epoch(parameters, history, sampling, rates)
    return with_biases(parameters)


def sorted_rows(visits: sparse.csr_array) -> Ragged:
    """Returns each row's columns, ascending."""
    return Ragged(visits.indptr.astype(np.int64), visits.sorted_indices().indices.astype(np.int32))


def initial_parameters(settings: PairwiseModel, keys: Keys) -> Parameters:
    p, q = (draw_centred_rows(side, settings.factors, settings.seed) / 10 for side in keys)
    return p, q, np.zeros(len(q), np.float32)


def with_biases(parameters: Parameters) -> tuple[Array, Array]:
    """Folds the item biases into the factors, so that the product of the tables is the score."""
    p, q, bias = parameters
    return np.column_stack([p, np.ones(len(p), np.float32)]), np.column_stack([q, bias])


@njit(cache=True)
def _hash_table(items: Array, places: Array, size: int) -> Array:
    """Puts each item in its place, or in the next free one."""
    slots = np.full(size, NO_ITEM, np.int32)
    for number, item in enumerate(items):
        place = places[number]
        while slots[place] != NO_ITEM:
            place = (place + 1) % size
        slots[place] = item
    return slots


@njit(cache=True)
def _epoch(parameters: Parameters, history: Ragged, sampling: Sampling, rates: Array) -> None:
    rate, l2, bias_l2 = rates
    for pair, user in enumerate(sampling.users):
        other = draw_unvisited(sampling.slots, row(history, user), next_seed(sampling.seeds, pair))
        if other != NO_ITEM:
            visited = sampling.items[pair]
            step(parameters, user, visited, other, rate, l2, l2 / np.float32(10), bias_l2)


@njit(cache=True, fastmath=True)
def step(
    parameters: Parameters,
    u: int,
    i: int,
    j: int,
    rate: float,
    l2: float,
    other_l2: float,
    bias_l2: float,
) -> None:
    """One step of gradient descent on −ln σ(y_ui − y_uj) and the penalties, in place."""
    p, q, bias = parameters
    slope = logistic(-margin(parameters, u, i, j))
    for d in range(p.shape[1]):
        p_u, q_i, q_j = p[u, d], q[i, d], q[j, d]
        p[u, d] += rate * (slope * (q_i - q_j) - l2 * p_u)
        q[i, d] += rate * (slope * p_u - l2 * q_i)
        q[j, d] += rate * (-slope * p_u - other_l2 * q_j)
    bias[i] += rate * (slope - bias_l2 * bias[i])
    bias[j] += rate * (-slope - bias_l2 * bias[j])


@njit(cache=True, fastmath=True)
def margin(parameters: Parameters, u: int, i: int, j: int) -> float:
    """By how much user u's score for item i exceeds that for item j: y_ui − y_uj."""
    p, q, bias = parameters
    total: float = bias[i] - bias[j]
    for d in range(p.shape[1]):
        total += p[u, d] * (q[i, d] - q[j, d])
    return total


@njit(cache=True)
def logistic(x: float | np.float32) -> np.float32:
    return np.float32(1 / (1 + np.exp(-x)))


@njit(cache=True)
def next_seed(seeds: Array, pair: int) -> np.uint64:
    """Moves a pair's seed on, by a linear congruential step, and returns it."""
    seeds[pair] = seeds[pair] * np.uint64(0xD1342543DE82EF95) + np.uint64(1)
    return np.uint64(seeds[pair])


@njit(cache=True)
def draw_unvisited(choices: Array, visited: Array, seed: np.uint64) -> int:
    """Returns one of `choices` that is not visited, or `NO_ITEM` if `MAX_DRAWS` find none."""
    for _ in range(MAX_DRAWS if len(choices) else 0):
        item: int = choices[(seed >> np.uint64(32)) * np.uint64(len(choices)) >> np.uint64(32)]
        if item != NO_ITEM and not contains(visited, item):
            return item
        # Another multiplier than that of `next_seed`, or a second try would be the next epoch's.
        seed = seed * np.uint64(6364136223846793005) + np.uint64(1)
    return NO_ITEM


@njit(cache=True)
def contains(ascending: Array, item: int) -> bool:
    """Whether the ascending items hold this one, by a binary search without branches."""
    first, length = 0, len(ascending)
    while length > 1:
        half = length // 2
        first += half * (ascending[first + half] <= item)
        length -= half
    return length == 1 and ascending[first] == item


@njit(cache=True)
def row(rows: Ragged, index: int) -> Array:
    """`Ragged.row`, for kernels, which cannot call methods."""
    return rows.values[rows.offsets[index] : rows.offsets[index + 1]]
