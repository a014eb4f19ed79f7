"""Opens a run's shelves on one of its folds, and says whose list each of their rows is."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import pandas as pd
from pyspark.sql import SparkSession

from evenhand.dataset.baskets import build_baskets
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.table_store import FileTableStore
from evenhand.folds.fold import Fold
from evenhand.pipeline.run import Run
from evenhand.publish.files import MAIN
from evenhand.recommend.shelf_folds import column_values, for_items, for_values, with_repeats
from evenhand.recommend.shelves import ITEM, TOGETHER, Shelf
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.opening import open_fold, training_windows

T = TypeVar("T")
MOST_AT_ONCE = 4


def for_each_shelf(work: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
    """Does the work for each of the names, several at a time.

    A shelf's Spark jobs are small, and one after another they would leave most cores idle.
    """
    if len(names) == 1:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def open_all(spark: SparkSession, run: Run, files: FoldFiles) -> dict[str, Fold]:
    """The fold itself, under `MAIN`, and as each shelf sees it."""
    fold = open_fold(spark, run, files)
    return {MAIN: fold, **open_shelves(spark, run, files, fold)}


def open_shelves(spark: SparkSession, run: Run, files: FoldFiles, fold: Fold) -> dict[str, Fold]:
    """The opened fold as each shelf sees it, by name. Each keeps tables of its own."""
    folds, held_out = {}, None
    if run.pipeline.reads_baskets and fold.selection.cuts:
        # The shelves share these, and the first to need them has them computed.
        held_out = build_baskets(fold, held_out=True).localCheckpoint(eager=False)
    for name, recipe in run.shelves.items():
        shelf, own = run.pipeline.shelves[name], fold
        if shelf.column:
            own = for_values(fold, shelf.column, held_out)
        elif shelf.for_ == ITEM:
            own = for_items(fold, held_out)
            if recipe.model.type == TOGETHER:
                own = own.with_goal_popularity()
        elif recipe.rules.repeats != fold.selection.repeats:
            past = training_windows(spark, run, fold.log, recipe.rules, files.shelf(name).folder)
            own = past.adopt(with_repeats(fold, recipe.rules.repeats, recipe.inputs()))
        folds[name] = replace(own, tables=FileTableStore(spark, files.shelf(name).folder))
    return folds


def row_keys(shelf: Shelf, catalogue: Catalogue) -> pd.Index:
    """The item's id or the column's value that each row of a shelf stands for."""
    if shelf.column:
        return column_values(catalogue, shelf.column)[1]
    return pd.Index(catalogue.with_untrained.items["id"])


def shelf_warnings(name: str, warnings: Iterable[str]) -> list[str]:
    return [f"Shelf {name}: {text}" for text in warnings]
