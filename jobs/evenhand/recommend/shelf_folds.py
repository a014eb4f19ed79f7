"""Gives each shelf its view of a fold.

Where a shelf's lists are for items, or for the values of a column, each of those gets a row in the
place of a user, and the column `user` holds its number. So candidates, rules, chains and metrics
are the same code for every shelf.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from evenhand.dataset.baskets import build_baskets, sampled_baskets
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold, TrainingWindows
from evenhand.dataset.histories import build_histories
from evenhand.dataset.item_columns import item_column_names, item_values, membership_matrix
from evenhand.dataset.user_attributes import Attribute, find_attribute
from evenhand.models.base import with_states
from evenhand.models.shelf_training import ShelfTraining
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelves import ITEM, USER, Shelf
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.parquet import TableStore
from evenhand.spark.ragged import Ragged
from evenhand.spark.tasks import partitions

NO_HISTORY = "cast(array() as array<int>)"


def shelf_folds(
    fold: Fold,
    shelves: Mapping[str, Shelf],
    recipes: Mapping[str, Recipe],
    tables_of: Callable[[str], TableStore],
    windows_of: Callable[[str], TrainingWindows],
) -> dict[str, Fold]:
    """Returns the fold as each shelf sees it, by the shelf's name.

    Args:
        fold: A fold of the log's users.
        shelves: The shelves by name. The main list may be among them.
        recipes: Each shelf's recipe.
        tables_of: Gives the place where the named shelf keeps its candidates and lists.
        windows_of: Gives the training windows under the named shelf's rules. It is called only for
            a shelf whose `rules.repeats` is not the fold's.
    """
    held_out, attributes = None, fold.log.attributes
    if fold.selection.cuts and any(shelf.for_ != USER for shelf in shelves.values()):
        # The shelves share these baskets, and the first to need them has them computed.
        held_out = build_baskets(fold, held_out=True).localCheckpoint(eager=False)

    def view_of(name: str) -> Fold:
        shelf, recipe = shelves[name], recipes[name]
        if attribute := attribute_of(shelf, fold.catalogue.items, attributes):
            return for_groups(fold, attribute)
        if shelf.column:
            return for_values(fold, shelf.column, held_out)
        if shelf.for_ == ITEM:
            view = for_items(fold, held_out)
            # Baskets hold only goals, so the fallback of "bought together" does too.
            return view.with_goal_popularity() if recipe.model.reads_baskets else view
        if recipe.rules.repeats != fold.selection.repeats:
            return windows_of(name).register_fold(_with_repeats_of(recipe, fold))
        return fold

    return {name: replace(view_of(name), tables=tables_of(name)) for name in shelves}


def attribute_of(
    shelf: Shelf, items: pd.DataFrame, attributes: Sequence[Attribute]
) -> Attribute | None:
    """Returns the users' attribute that the shelf is for, if it is for one.

    Where the items have a column of the same name, it is theirs unless it is written `users.name`.
    """
    name = (shelf.column or "").strip().casefold()
    if not name or name in item_column_names(items):
        return None
    return find_attribute(attributes, name.removeprefix("users."))


def row_keys(shelf: Shelf, catalogue: Catalogue, attributes: Sequence[Attribute]) -> pd.Index:
    """Returns the item's id or the column's value that each row of a shelf stands for."""
    if attribute := attribute_of(shelf, catalogue.items, attributes):
        return pd.Index(attribute.group_names)
    if shelf.column:
        return column_values(catalogue, shelf.column)[1]
    return pd.Index(catalogue.with_untrained.items["id"])


def for_items(fold: Fold, held_out: DataFrame | None) -> Fold:
    """Returns the fold with a row for each item, whose history is that item.

    Each `held_out` basket tests one of its items, with the basket's other items as the truth.
    """
    cases = None
    if held_out is not None:
        # One item at random, so that each basket counts once and the tests are independent.
        drawn = F.expr("items[int(lot * size(items)) % size(items)]")
        tested = held_out.where("size(items) > 1").withColumn("user", drawn)
        cases = tested.selectExpr("user", "array_remove(items, user) as truth")
    catalogue = fold.catalogue.with_untrained
    return _with_rows(fold, catalogue, catalogue.size, "array(int(id))", cases)


def for_values(fold: Fold, column: str, held_out: DataFrame | None) -> Fold:
    """Returns the fold with a row for each value of the column, whose history is empty.

    Each `held_out` basket tests each value that it has, with its items of that value as the truth.
    """
    membership, values = column_values(fold.catalogue, column)
    cases = None
    if held_out is not None:
        split = partial(split_by_value, membership)
        cases = map_blocks(held_out, split, "user int, truth array<int>")
    catalogue = replace(fold.catalogue.with_untrained, shelf_column=column)
    return _with_rows(fold, catalogue, len(values), NO_HISTORY, cases)


def for_groups(fold: Fold, attribute: Attribute) -> Fold:
    """Returns the fold with a row for each group of users by the attribute, with no history.

    Each test user tests the list of their group. The site knows a visitor's country before their
    first event, so here a value counts even if only a held-out event has told it.
    """
    assert fold.log.user_attributes
    cases, groups = None, fold.log.user_attributes.groups([attribute])
    if fold.selection.cuts:
        tested = fold.training.histories.select("user", "truth").where("size(truth) > 0")
        cases = with_states(tested, [groups]).selectExpr("groups[0] as user", "truth")
        cases = cases.where("user >= 0")
    catalogue, rows = fold.catalogue.with_untrained, len(attribute.group_names)
    return _with_rows(fold, catalogue, rows, NO_HISTORY, cases, attribute)


def column_values(catalogue: Catalogue, column: str) -> tuple[sparse.csr_array, pd.Index]:
    """Returns an items × values matrix that marks each item's values, and those values."""
    catalogue = catalogue.with_untrained
    return membership_matrix(item_values(catalogue.items, column), catalogue.size)


def split_by_value(membership: sparse.csr_array, baskets: Block) -> Columns:
    """Splits baskets by their items' values. An item is in the part of each of its values."""
    items = baskets.ragged("items")
    entries = membership[items.values].tocoo()
    # The basket is in the high half of a key, and the value in the low half.
    keys = items.owners()[entries.row] << 32 | entries.col
    cases, lengths = np.unique(keys, return_counts=True)
    truth = items.values[entries.row[np.argsort(keys, kind="stable")]]
    return {"user": cases.astype(np.int32), "truth": Ragged.from_lengths(lengths, truth)}


def _with_repeats_of(recipe: Recipe, fold: Fold) -> Fold:
    """Returns the same events under the recipe's `rules.repeats`, which decides what is a hit."""
    selection, size = replace(fold.selection, repeats=recipe.rules.repeats), fold.catalogue.size
    histories = build_histories(
        fold.log.timelines,
        selection,
        fold.number_by_log_number,
        size,
        recipe.inputs(),
        fold.mean_value,
    )
    return replace(fold, selection=selection, training=replace(fold.training, histories=histories))


def _with_rows(
    fold: Fold,
    catalogue: Catalogue,
    count: int,
    history: str,
    cases: DataFrame | None,
    attribute: Attribute | None = None,
) -> Fold:
    """Returns the fold with `count` rows in place of its users. `history` is SQL over `id`."""
    spark = fold.log.timelines.sparkSession
    rows = spark.range(count, numPartitions=partitions(spark)).selectExpr(
        *(f"int(id) as {name}" for name in ("user", "key")),
        *(f"{history} as {name}" for name in ("history", "visits")),
        *(f"cast(array() as array<int>) as {name}" for name in ("truth", "also_seen")),
        *(f"transform({history}, x -> float(1)) as {name}" for name in ("counts", "values")),
        f"transform({history}, x -> bigint({fold.selection.now or 0})) as times",
    )
    training = ShelfTraining(
        rows,
        catalogue,
        count,
        user_training=fold.training,
        baskets=partial(sampled_baskets, fold),
        attribute=attribute,
    )
    return replace(fold, training=training, cases=cases)
