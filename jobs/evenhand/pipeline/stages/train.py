"""Fits the main model and the shelves' on each fold, and writes their candidates."""

import time
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.folds import Fold
from evenhand.dataset.training import Training
from evenhand.models.auto.model import Diagnostics, warnings_for_folds
from evenhand.models.base import Fitted
from evenhand.models.rating_error import rating_error
from evenhand.models.solvers.factorisation import factor_scorer
from evenhand.pipeline.folds import for_each_shelf, open_folds, open_shelves
from evenhand.pipeline.results import TrainResult
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.shelves import TOGETHER, USER
from evenhand.spark.blocks import map_blocks
from evenhand.spark.parquet import write_parts
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import unwrap_task_errors
from evenhand.storage import Location


def train(spark: SparkSession, run: Run) -> TrainResult:
    note = TrainResult(seconds={"score": 0.0})
    accounts: dict[str, Diagnostics] = {}

    def keep_from(files: FoldFiles, fold: Fold, fitted: Fitted) -> None:
        if files == run.final:
            _write_factors(fitted, fold.training, files.factors)
        if fitted.diagnostics:
            accounts[files.name] = fitted.diagnostics
        if files == run.test and (errors := rating_error(fitted, fold.training)):
            note.metrics["base"] = errors

    # Newest first: `auto` fits its sources on the earlier folds too, which then have them at hand.
    folds = run.folds()[::-1]
    for files, fold in zip(folds, open_folds(spark, run, folds), strict=True):
        files.candidates.delete()
        shelves, on_fitted = run.shelves.values(), partial(keep_from, files, fold)
        reasons = run.pipeline.reasons and files == run.final
        note.seconds["score"] += generate_candidates(
            [run.recipe], fold, on_fitted, shelves, reasons
        )
        note.seconds["score"] += _propose_shelves(spark, run, files, fold, reasons)
        fold.training.release_models()
    note.auto = accounts.get(run.final.name)
    note.warnings += warnings_for_folds(accounts)
    return note


def _propose_shelves(
    spark: SparkSession, run: Run, files: FoldFiles, fold: Fold, reasons: bool
) -> float:
    """Keeps the candidates of the shelves that need this fold, and returns the seconds scoring."""
    folds = open_shelves(spark, run, files, fold)
    recipes = {
        name: x for name, x in run.shelves.items() if files != run.validation or x.has_budget()
    }
    for name, recipe in recipes.items():
        files.shelf(name).folder.delete()
        # Shelves can share these fits, so they are made one at a time.
        for model in (model for model in recipe.top_level_models() if model.type != TOGETHER):
            with unwrap_task_errors():
                folds[name].training.fit(model)

    def proposed(name: str) -> float:
        explains = reasons and run.pipeline.shelves[name].for_ == USER
        return generate_candidates(
            [recipes[name]], folds[name], later=recipes.values(), reasons=explains
        )

    started = time.perf_counter()
    for_each_shelf(proposed, recipes)
    return time.perf_counter() - started


def _write_factors(fitted: Fitted, training: Training, folder: Location) -> None:
    users = fitted.user_factors
    if users is None and (scorer := factor_scorer(fitted)):
        users = map_blocks(
            scorer.rows.of(training),
            lambda block: {"number": block["user"], "factors": _rows(scorer.user_factors(block))},
            "number int, factors array<float>",
        )
    for name, factors in (("users.parquet", users), ("items.parquet", fitted.item_factors)):
        if isinstance(factors, DataFrame):
            write_parts(factors, folder / name, compact=True)
        elif factors is not None:
            numbers = np.arange(len(factors), dtype=np.int32)
            (folder / name).write_table(pa.table({"number": numbers, "factors": _rows(factors)}))


def _rows(factors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(factors.ravel(), factors.shape[1])
