"""Trains a factor model whose steps are sequential, as one Spark task for each region.

A region is a value of the items' `region` column. The items without one form a region of their
own, which is the whole catalogue where there is no such column.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.draws import Keys
from evenhand.dataset.training import Training, input_columns, interaction_matrix
from evenhand.deferred import F, np, pa, pd, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted, Model, with_states
from evenhand.models.solvers.factorisation import factor_column
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import partitions, repartition_by_task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A region trains in one task, and the driver collects the items' factors of all regions.
MAX_REGION_PAIRS = 10_000_000
MAX_REGION_FACTOR_BYTES = 1 << 30

# From a region's visits (its users × its items), item numbers and keys to user and item factors.
RegionLearner = Callable[["sparse.csr_array", Array, Keys], tuple[Array, Array]]


@dataclass(frozen=True)
class RegionScorer:
    """Scores the items of the regions that a user has visited, and no others."""

    # The column that holds a user's factors for each of their regions, end to end.
    column: str
    region_of_item: Array
    # By region, the factors of its items in order.
    item_factors: dict[int, Array]

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        owners, regions, _ = _user_regions(users.ragged("history"), self.region_of_item)
        user_factors = users.ragged(self.column).values
        scores = np.full((len(users), len(self.region_of_item)), -np.inf, np.float32)
        for region in np.unique(regions):
            rows, items = owners[regions == region], self.region_of_item == region
            cells = rows if items.all() else np.ix_(rows, items)
            factors = user_factors.reshape(len(regions), -1)[regions == region]
            scores[cells] = factors @ self.item_factors[region].T
        return scores


def region_numbers(catalogue: Catalogue) -> Array:
    """Returns the number of each item's region."""
    if "region" not in catalogue.items:
        return np.zeros(catalogue.size, np.int32)
    numbers, _ = pd.factorize(catalogue.items["region"], use_na_sentinel=False)
    return np.asarray(numbers, np.int32)


def items_by_region(region_of_item: Array) -> Ragged:
    return Ragged.from_lengths(
        np.bincount(region_of_item), np.argsort(region_of_item, kind="stable")
    )


def fit_by_region(
    settings: Model, factors: int, training: Training, learn: RegionLearner
) -> Fitted:
    """Learns each region's factors. The users' stay on the executors, as a `per_user` state."""
    region_of_item = region_numbers(training.catalogue)
    members = items_by_region(region_of_item)
    pairs = np.bincount(region_of_item, training.catalogue.pop).astype(np.int64)
    _check_size(settings, factors, pairs, np.minimum(pairs, training.users) + members.lengths)
    tasks = min(len(pairs), partitions(training.histories.sparkSession))
    # The regions are dealt out from the largest down, so that the tasks are about even.
    task_of_region = np.argsort(np.argsort(-pairs)) % tasks
    weights = input_columns(settings.input, training.histories.columns)
    item_keys = training.catalogue.keys

    def split(blocks: Iterator[Block]) -> Iterator[Columns]:
        for block in blocks:
            columns = _split_by_region(block, region_of_item, ["history", *weights])
            yield {**columns, "task": task_of_region[np.asarray(columns["region"])]}

    def train(blocks: Iterator[Block]) -> Iterator[Columns]:
        for region, block in _whole_regions(blocks):
            items = members.row(region)
            visits = interaction_matrix(block, settings.input, len(region_of_item))[:, items]
            p, q = learn(visits, items, Keys(block["key"], item_keys[items]))
            # The items' factors travel in the row of the first user. None says that they diverged.
            table = pickle.dumps(q if np.isfinite(p).all() and np.isfinite(q).all() else None)
            yield {
                **block.columns,
                "factors": factor_column(p),
                "items": pa.array([table, *[None] * (len(p) - 1)]),
            }

    schema = "task int, region int, user int, key int, history array<int>"
    schema += "".join(f", {name} array<float>" for name in weights)
    users = select_keeping_fusion(training.histories, "user", "key", "history", *weights)
    rows = map_partitions(users, split, schema)
    in_order = repartition_by_task(rows, tasks).sortWithinPartitions("region", "user")
    schema = "region int, user int, factors array<float>, items binary"
    # Without the checkpoint, each reading would train the regions again.
    trained = map_partitions(in_order, train, schema).localCheckpoint()
    tables = trained.select("region", "items").dropna().collect()
    item_factors = {region: pickle.loads(table) for region, table in tables}
    if any(table is None for table in item_factors.values()):
        raise InputError(f"Model {settings.type} diverged: lower its learning rate or input.")
    scorer = RegionScorer(f"user_factors_{settings.key}", region_of_item, item_factors)
    return _fitted(scorer, trained, training)


def _fitted(scorer: RegionScorer, trained: DataFrame, training: Training) -> Fitted:
    """Factors are stored only if there is one region, since several regions' cannot be compared."""
    concatenated = F.sort_array(F.collect_list(F.struct("region", "factors")))["factors"]
    user_factors = trained.groupBy("user").agg(F.flatten(concatenated).alias(scorer.column))
    if len(scorer.item_factors) != 1:
        return Fitted(scorer, (user_factors,))
    (items,) = scorer.item_factors.values()
    zeros = F.array_repeat(F.lit(0).cast("float"), items.shape[1])
    users = with_states(training.histories.select("user"), [user_factors]).select(
        F.col("user").alias("number"), F.coalesce(scorer.column, zeros).alias("factors")
    )
    return Fitted(scorer, (user_factors,), user_factors=users, item_factors=items)


def _split_by_region(block: Block, region_of_item: Array, arrays: list[str]) -> Columns:
    """Returns a row for each user and region, with that region's part of each of the `arrays`."""
    owners, regions, pair_of_visit = _user_regions(block.ragged("history"), region_of_item)
    lengths, order = np.bincount(pair_of_visit), np.argsort(pair_of_visit, kind="stable")
    parts = {
        name: Ragged.from_lengths(lengths, block.ragged(name).values[order]) for name in arrays
    }
    return {"user": block["user"][owners], "key": block["key"][owners], "region": regions, **parts}


def _user_regions(history: Ragged, region_of_item: Array) -> tuple[Array, Array, Array]:
    """Returns the row and the region of each distinct user-region pair, and each visit's pair."""
    span = int(region_of_item.max()) + 1
    pairs = history.owners() * span + region_of_item[history.values]
    distinct, pair_of_visit = np.unique(pairs, return_inverse=True)
    return distinct // span, distinct % span, pair_of_visit


def _whole_regions(blocks: Iterator[Block]) -> Iterator[tuple[int, Block]]:
    """Regroups blocks that are sorted by region into one block for each region."""
    pieces = (
        Block(block.batch.slice(start, length))
        for block in blocks
        for start, length in np.transpose(
            np.unique(block["region"], return_index=True, return_counts=True)[1:]
        )
    )
    for number, of_region in groupby(pieces, lambda piece: int(piece["region"][0])):
        yield number, Block.stacked(of_region)


def _check_size(settings: Model, factors: int, pairs: Array, factor_rows: Array) -> None:
    if pairs.max() > MAX_REGION_PAIRS:
        raise InputError(
            f"Model {settings.type} trains in one task for each region, on at most "
            f"{MAX_REGION_PAIRS:,} user-item pairs, and one has {pairs.max():,}: "
            "map items.columns.region, or use als, which has no such limit."
        )
    if factor_rows.sum() * factors * 4 > MAX_REGION_FACTOR_BYTES:
        raise InputError(
            f"The factors of model {settings.type} would take over "
            f"{MAX_REGION_FACTOR_BYTES >> 20:,} MiB: use fewer than {factors}."
        )
