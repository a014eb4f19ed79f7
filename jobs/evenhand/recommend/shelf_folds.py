"""A fold as a shelf sees it. Its rows may stand for items, or for a column's values."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from evenhand.dataset.baskets import sampled_baskets
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.histories import build_histories
from evenhand.dataset.item_columns import item_values, membership_matrix
from evenhand.dataset.settings import HistoryContent
from evenhand.models.shelf_training import ShelfTraining
from evenhand.recommend.shelves import Shelf
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Ragged
from evenhand.spark.tasks import partitions


def with_repeats(fold: Fold, repeats: bool, inputs: Collection[HistoryContent]) -> Fold:
    """The same events under another `rules.repeats`, which changes what counts as a hit."""
    selection, size = replace(fold.selection, repeats=repeats), fold.catalogue.size
    rows = build_histories(
        fold.log.timelines, selection, fold.numbers, size, inputs, fold.usual_value
    )
    return replace(fold, selection=selection, training=replace(fold.training, histories=rows))


def for_items(fold: Fold, held_out: DataFrame | None) -> Fold:
    """A row for each item. A `held_out` basket tests one of its items, with the rest as truth."""
    cases = None
    if held_out is not None:
        # One item by lot, so that each basket counts once, and tests are independent of each other.
        drawn = F.expr("items[int(lot * size(items)) % size(items)]")
        anchored = held_out.where("size(items) > 1").withColumn("user", drawn)
        cases = anchored.selectExpr("user", "array_remove(items, user) as truth")
    catalogue = fold.catalogue.with_untrained
    return _with_rows(fold, catalogue, catalogue.size, "array(int(id))", cases)


def for_values(fold: Fold, column: str, held_out: DataFrame | None) -> Fold:
    """A row for each value of the column. A `held_out` basket's items of a value are its truth."""
    (table, values), cases = column_values(fold.catalogue, column), None
    if held_out is not None:
        cases = map_blocks(held_out, partial(by_value, table), "user int, truth array<int>")
    catalogue = replace(fold.catalogue.with_untrained, shelf_column=column)
    return _with_rows(fold, catalogue, len(values), "cast(array() as array<int>)", cases)


def column_values(catalogue: Catalogue, column: str) -> tuple[sparse.csr_array, pd.Index]:
    """Marks each numbered item's values of the column, as items × values; and those values."""
    widened = catalogue.with_untrained
    return membership_matrix(item_values(widened.items, column), widened.size)


def by_value(table: sparse.csr_array, block: Block) -> Columns:
    """Splits baskets by their items' values. An item is in the part of each of its values."""
    items = block.ragged("items")
    entries = table[items.values].tocoo()
    keys = items.owners()[entries.row] << 32 | entries.col
    cases, lengths = np.unique(keys, return_counts=True)
    truth = items.values[entries.row[np.argsort(keys, kind="stable")]]
    return {"user": cases.astype(np.int32), "truth": Ragged.from_lengths(lengths, truth)}


def _with_rows(
    fold: Fold, catalogue: Catalogue, count: int, history: str, cases: DataFrame | None
) -> Fold:
    """The fold with `count` rows in place of its users. `history` is SQL for that of row `id`."""
    spark = fold.log.timelines.sparkSession
    rows = spark.range(count, numPartitions=partitions(spark)).selectExpr(
        *(f"int(id) as {name}" for name in ("user", "key")),
        *(f"{history} as {name}" for name in ("history", "visits")),
        *(f"cast(array() as array<int>) as {name}" for name in ("truth", "also_seen")),
        *(f"transform({history}, x -> float(1)) as {name}" for name in ("counts", "values")),
        f"transform({history}, x -> bigint({fold.selection.now or 0})) as times",
    )
    training = ShelfTraining(
        rows, catalogue, count, user_training=fold.training, baskets=partial(sampled_baskets, fold)
    )
    return replace(fold, training=training, cases=cases)


def row_keys(shelf: Shelf, catalogue: Catalogue) -> pd.Index:
    """The item's id or the column's value that each row of a shelf stands for."""
    if shelf.column:
        return column_values(catalogue, shelf.column)[1]
    return pd.Index(catalogue.with_untrained.items["id"])
