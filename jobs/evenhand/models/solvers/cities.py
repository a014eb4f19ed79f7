"""Trains a sequential factor model as one task for each city, the cities side by side.

A city is a value of the items' `region` column. Items without one form a city of their own, which
is the whole catalogue where there is no such column.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from evenhand.catalogue import Catalogue
from evenhand.config.models import Model
from evenhand.deferred import np, pa, pd, sparse
from evenhand.errors import InputError
from evenhand.models.base import INPUT_COLUMNS, Fitted, Scorer, Training, interaction_matrix
from evenhand.models.solvers.tasks import routed
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.sizing import partitions

MAX_CITY_PAIRS = 10_000_000
MAX_CITY_FACTOR_BYTES = 1 << 30

# From a city's visits (its users × its items) and its item numbers to user and item factors.
Learner = Callable[["sparse.csr_array", Array], tuple[Array, Array]]


@dataclass(frozen=True)
class City:
    users: Array
    items: Array
    user_factors: Array
    item_factors: Array


@dataclass(frozen=True)
class CityScorer:
    """Scores the places of the cities that a user has visited, and has no opinion on others."""

    city_of_item: Array
    cities: dict[int, City]

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        history = users.ragged("history")
        owners, visited = history.owners(), self.city_of_item[history.values]
        scores = np.full((len(users), len(self.city_of_item)), -np.inf, np.float32)
        for number in np.unique(visited):
            city, rows = self.cities[number], np.unique(owners[visited == number])
            tastes = city.user_factors[np.searchsorted(city.users, users["user"][rows])]
            cells = rows if len(self.cities) == 1 else np.ix_(rows, city.items)
            scores[cells] = tastes @ city.item_factors.T
        return scores

    def fitted(self, users: int, scorer: Scorer | None = None) -> Fitted:
        """The fitted model. Factors are stored only for one city: several share no space."""
        if len(self.cities) != 1:
            return Fitted(scorer or self)
        (city,) = self.cities.values()
        user_factors = np.zeros((users, city.user_factors.shape[1]), np.float32)
        user_factors[city.users] = city.user_factors
        return Fitted(scorer or self, user_factors=user_factors, item_factors=city.item_factors)


def cities_of(catalogue: Catalogue) -> Array:
    """The number of each item's city."""
    if "region" not in catalogue.items:
        return np.zeros(catalogue.size, np.int32)
    numbers, _ = pd.factorize(catalogue.items["region"], use_na_sentinel=False)
    return np.asarray(numbers, np.int32)


def items_by_city(city_of_item: Array) -> Ragged:
    return Ragged.from_lengths(np.bincount(city_of_item), np.argsort(city_of_item, kind="stable"))


def fit_cities(settings: Model, factors: int, training: Training, learn: Learner) -> CityScorer:
    city_of_item = cities_of(training.catalogue)
    members = items_by_city(city_of_item)
    pairs = np.bincount(city_of_item, training.catalogue.pop).astype(np.int64)
    _check_size(settings, factors, pairs, np.minimum(pairs, training.users) + members.lengths)
    tasks = min(len(pairs), partitions(training.histories.sparkSession))
    task_of_city = np.argsort(np.argsort(-pairs)) % tasks
    weights = INPUT_COLUMNS[settings.input]

    def split(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            columns = split_by_city(block, city_of_item, ["history", *weights])
            yield {**columns, "task": task_of_city[np.asarray(columns["city"])]}

    def train(blocks: Iterator[Block]) -> Iterator[Columns]:
        for number, block in _whole_cities(blocks):
            items = members.row(number)
            visits = interaction_matrix(block, settings.input, len(city_of_item))[:, items]
            city = City(block["user"], items, *learn(visits, items))
            yield {"city": np.array([number]), "model": pa.array([pickle.dumps(city)])}

    schema = "task int, city int, user int, history array<int>"
    schema += "".join(f", {name} array<float>" for name in weights)
    stays = routed(map_partitions(training.interactions(settings.input), split, schema), tasks)
    in_order = stays.sortWithinPartitions("city", "user")
    trained = map_partitions(in_order, train, "city int, model binary").collect()
    cities = {number: pickle.loads(model) for number, model in trained}
    for city in cities.values():
        if not (np.isfinite(city.user_factors).all() and np.isfinite(city.item_factors).all()):
            raise InputError(f"Model {settings.type} diverged: lower its learning rate or input.")
    return CityScorer(city_of_item, cities)


def split_by_city(block: Block, city_of_item: Array, arrays: list[str]) -> Columns:
    """A row for each user and city, with that city's part of each of the aligned `arrays`."""
    history = block.ragged("history")
    span = int(city_of_item.max()) + 1
    stays = history.owners() * span + city_of_item[history.values]
    order = np.argsort(stays, kind="stable")
    distinct, lengths = np.unique(stays, return_counts=True)
    parts = {
        name: Ragged.from_lengths(lengths, block.ragged(name).values[order]) for name in arrays
    }
    return {"user": block["user"][distinct // span], "city": distinct % span, **parts}


def _whole_cities(blocks: Iterator[Block]) -> Iterator[tuple[int, Block]]:
    pieces = (
        Block(block.batch.slice(start, length))
        for block in blocks
        for start, length in np.transpose(
            np.unique(block["city"], return_index=True, return_counts=True)[1:]
        )
    )
    for number, of_city in groupby(pieces, lambda piece: int(piece["city"][0])):
        yield number, Block.stacked(of_city)


def _check_size(settings: Model, factors: int, pairs: Array, factor_rows: Array) -> None:
    if pairs.max() > MAX_CITY_PAIRS:
        raise InputError(
            f"Model {settings.type} trains in one task for each region, on at most "
            f"{MAX_CITY_PAIRS:,} user-item pairs, and one has {pairs.max():,}: "
            "map items.columns.region, or use als, which has no such limit."
        )
    if factor_rows.sum() * factors * 4 > MAX_CITY_FACTOR_BYTES:
        raise InputError(
            f"The factors of model {settings.type} would take over "
            f"{MAX_CITY_FACTOR_BYTES >> 20:,} MiB: use fewer than {factors}."
        )
