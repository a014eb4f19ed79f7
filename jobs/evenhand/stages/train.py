"""Fits the main model and the shelves' on each fold, and writes their candidates."""

from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.config.shelves import USER
from evenhand.folds.fold import Fold
from evenhand.models.auto.account import Account, warnings_of
from evenhand.models.base import Fitted
from evenhand.models.rating_error import rating_error
from evenhand.recipes.candidates import propose
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.opening import open_folds
from evenhand.runs.results import Trained
from evenhand.runs.run import Run
from evenhand.runs.shelves import open_shelves
from evenhand.storage import Location


def train(spark: SparkSession, run: Run) -> Trained:
    note = Trained(seconds={"score": 0.0})
    accounts: dict[str, Account] = {}

    def keep_from(files: FoldFiles, fold: Fold, fitted: Fitted) -> None:
        if files == run.final:
            _write_factors(fitted, files.factors)
        if fitted.account:
            accounts[files.name] = fitted.account
        if files == run.test and (errors := rating_error(fitted, fold.training)):
            note.metrics["base"] = errors

    # Newest first: `auto` fits its sources on the earlier folds too, which then have them at hand.
    folds = run.folds()[::-1]
    for files, fold in zip(folds, open_folds(spark, run, folds), strict=True):
        files.candidates.delete()
        waiting, on_fitted = run.shelves, partial(keep_from, files, fold)
        reasons = run.pipeline.reasons and files == run.final
        note.seconds["score"] += propose([run.recipe], fold, on_fitted, waiting.values(), reasons)
        for name, own in open_shelves(spark, run, files, fold).items():
            files.shelf(name).folder.delete()
            recipe = waiting.pop(name)
            if files != run.validation or recipe.tunes():
                explains = reasons and run.pipeline.shelves[name].for_ == USER
                seconds = propose([recipe], own, later=waiting.values(), reasons=explains)
                note.seconds["score"] += seconds
        fold.training.release()
    note.auto = accounts.get(run.final.name)
    note.warnings += warnings_of(accounts)
    return note


def _write_factors(fitted: Fitted, folder: Location) -> None:
    for side, factors in (("users", fitted.user_factors), ("items", fitted.item_factors)):
        if factors is not None:
            rows = pa.FixedSizeListArray.from_arrays(factors.ravel(), factors.shape[1])
            table = pa.table({"number": np.arange(len(factors), dtype=np.int32), "factors": rows})
            (folder / f"{side}.parquet").write_table(table)
