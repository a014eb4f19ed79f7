"""Trains a sequential factor model as one task for each city, the cities side by side.

A city is a value of the items' `region` column. Items without one form a city of their own, which
is the whole catalogue where there is no such column.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.training import Training, input_columns, interaction_matrix
from evenhand.deferred import F, np, pa, pd, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted, Model, with_states
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions, repartition_by_task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_CITY_PAIRS = 10_000_000
MAX_CITY_FACTOR_BYTES = 1 << 30

# From a city's visits (its users × its items) and its item numbers to user and item factors.
Learner = Callable[["sparse.csr_array", Array], tuple[Array, Array]]


@dataclass(frozen=True)
class RegionScorer:
    """Scores the places of the cities that a user has visited, and has no opinion on others."""

    # The column that holds a user's factors for each of their cities in turn.
    column: str
    city_of_item: Array
    # By city, the factors of its items in order.
    item_factors: dict[int, Array]

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        owners, cities, _ = _stays(users.ragged("history"), self.city_of_item)
        tastes = users.ragged(self.column).values
        scores = np.full((len(users), len(self.city_of_item)), -np.inf, np.float32)
        for city in np.unique(cities):
            rows, items = owners[cities == city], self.city_of_item == city
            cells = rows if items.all() else np.ix_(rows, items)
            own = tastes.reshape(len(cities), -1)[cities == city]
            scores[cells] = own @ self.item_factors[city].T
        return scores


def region_numbers(catalogue: Catalogue) -> Array:
    """The number of each item's city."""
    if "region" not in catalogue.items:
        return np.zeros(catalogue.size, np.int32)
    numbers, _ = pd.factorize(catalogue.items["region"], use_na_sentinel=False)
    return np.asarray(numbers, np.int32)


def items_by_region(city_of_item: Array) -> Ragged:
    return Ragged.from_lengths(np.bincount(city_of_item), np.argsort(city_of_item, kind="stable"))


def fit_by_region(settings: Model, factors: int, training: Training, learn: Learner) -> Fitted:
    """Learns each city's factors. The users' stay on the executors, as a `per_user` state."""
    city_of_item = region_numbers(training.catalogue)
    members = items_by_region(city_of_item)
    pairs = np.bincount(city_of_item, training.catalogue.pop).astype(np.int64)
    _check_size(settings, factors, pairs, np.minimum(pairs, training.users) + members.lengths)
    tasks = min(len(pairs), partitions(training.histories.sparkSession))
    task_of_city = np.argsort(np.argsort(-pairs)) % tasks
    weights = input_columns(settings.input, training.histories.columns)

    def split(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            columns = _split_by_city(block, city_of_item, ["history", *weights])
            yield {**columns, "task": task_of_city[np.asarray(columns["city"])]}

    def train(blocks: Iterator[Block]) -> Iterator[Columns]:
        for city, block in _whole_cities(blocks):
            items = members.row(city)
            visits = interaction_matrix(block, settings.input, len(city_of_item))[:, items]
            p, q = learn(visits, items)
            # The items' factors travel in the row of the first user. None says that they diverged.
            table = pickle.dumps(q if np.isfinite(p).all() and np.isfinite(q).all() else None)
            yield {
                **block.columns,
                "factors": Ragged.from_lengths(np.full(len(p), p.shape[1]), p.ravel()),
                "items": pa.array([table, *[None] * (len(p) - 1)]),
            }

    schema = "task int, city int, user int, history array<int>"
    schema += "".join(f", {name} array<float>" for name in weights)
    stays = repartition_by_task(
        map_partitions(training.interactions(settings.input), split, schema), tasks
    )
    in_order = stays.sortWithinPartitions("city", "user")
    schema = "city int, user int, factors array<float>, items binary"
    # Without the checkpoint, each reading would train the cities again.
    trained = map_partitions(in_order, train, schema).localCheckpoint()
    found = trained.select("city", "items").dropna().collect()
    item_factors = {city: pickle.loads(table) for city, table in found}
    if any(table is None for table in item_factors.values()):
        raise InputError(f"Model {settings.type} diverged: lower its learning rate or input.")
    return _fitted(
        RegionScorer(f"tastes_{settings.key}", city_of_item, item_factors), trained, training
    )


def _fitted(scorer: RegionScorer, trained: DataFrame, training: Training) -> Fitted:
    """The fitted model. Factors are stored only for one city: several share no space."""
    in_turn = F.sort_array(F.collect_list(F.struct("city", "factors")))["factors"]
    tastes = trained.groupBy("user").agg(F.flatten(in_turn).alias(scorer.column))
    if len(scorer.item_factors) != 1:
        return Fitted(scorer, (tastes,))
    (items,) = scorer.item_factors.values()
    zeros = F.array_repeat(F.lit(0).cast("float"), items.shape[1])
    users = with_states(training.histories.select("user"), [tastes]).select(
        F.col("user").alias("number"), F.coalesce(scorer.column, zeros).alias("factors")
    )
    return Fitted(scorer, (tastes,), user_factors=users, item_factors=items)


def _split_by_city(block: Block, city_of_item: Array, arrays: list[str]) -> Columns:
    """A row for each user and city, with that city's part of each of the aligned `arrays`."""
    owners, cities, stay_of_visit = _stays(block.ragged("history"), city_of_item)
    lengths, order = np.bincount(stay_of_visit), np.argsort(stay_of_visit, kind="stable")
    parts = {
        name: Ragged.from_lengths(lengths, block.ragged(name).values[order]) for name in arrays
    }
    return {"user": block["user"][owners], "city": cities, **parts}


def _stays(history: Ragged, city_of_item: Array) -> tuple[Array, Array, Array]:
    """The rows and the cities of all distinct such pairs, in order, and each visit's pair."""
    span = int(city_of_item.max()) + 1
    pairs = history.owners() * span + city_of_item[history.values]
    distinct, pair_of_visit = np.unique(pairs, return_inverse=True)
    return distinct // span, distinct % span, pair_of_visit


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
