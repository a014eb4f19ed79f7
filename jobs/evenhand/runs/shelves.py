"""Opens a run's shelves on one of its folds, and says whose list each of their rows is."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
from pyspark.sql import SparkSession

from evenhand.catalogue import Catalogue
from evenhand.config.shelves import ITEM, Shelf
from evenhand.folds.fold import Fold
from evenhand.folds.shelves import column_values, for_items, for_values, with_repeats
from evenhand.folds.tables import FileTables
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.opening import past_of
from evenhand.runs.run import Run


def open_shelves(spark: SparkSession, run: Run, files: FoldFiles, fold: Fold) -> dict[str, Fold]:
    """The opened fold as each shelf sees it, by name. Each keeps tables of its own."""
    folds = {}
    for name, recipe in run.shelves.items():
        shelf, own = run.pipeline.shelves[name], fold
        if shelf.column:
            own = for_values(fold, shelf.column)
        elif shelf.for_ == ITEM:
            own = for_items(fold)
        elif recipe.rules.repeats != fold.selection.repeats:
            past = past_of(spark, run, fold.log, recipe.rules, files.shelf(name).folder)
            own = past.adopt(with_repeats(fold, recipe.rules.repeats, recipe.inputs()))
        folds[name] = replace(own, tables=FileTables(spark, files.shelf(name).folder))
    return folds


def row_keys(shelf: Shelf, catalogue: Catalogue) -> pd.Index:
    """The item's id or the column's value that each row of a shelf stands for."""
    if shelf.column:
        return column_values(catalogue, shelf.column)[1]
    return pd.Index(catalogue.widened.items["id"])


def about_shelf(name: str, warnings: Iterable[str]) -> list[str]:
    return [f"Shelf {name}: {text}" for text in warnings]
