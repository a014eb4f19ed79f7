"""The `train` stage: fits every shelf's models on each fold, and writes their candidates."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.folds import Fold
from evenhand.dataset.training import Training
from evenhand.models.auto.model import Diagnostics, warnings_for_folds
from evenhand.models.base import Fitted
from evenhand.models.solvers.factorisation import rating_error, user_factor_table
from evenhand.pipeline.folds import for_each_shelf, open_folds, open_shelves, shelf_warnings
from evenhand.pipeline.results import TrainResult
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelves import MAIN, USER
from evenhand.spark.parquet import write_in_python
from evenhand.spark.tasks import unwrap_task_errors
from evenhand.storage import Location


class Trained(NamedTuple):
    """What fitting and scoring has to report."""

    warnings: list[str]
    scoring_seconds: float
    # Those of the main list's model, if it has any.
    diagnostics: Diagnostics | None


def train(spark: SparkSession, run: Run) -> TrainResult:
    result, files = TrainResult(), {each.name: each for each in run.fold_files()[::-1]}
    folds = dict(zip(files, open_folds(spark, run, [*files.values()]), strict=True))
    trained = train_folds(
        folds, lambda name: _train_fold(spark, run, files[name], folds[name], result)
    )
    result.warnings, result.auto = trained.warnings, trained.diagnostics
    result.seconds = {"score": trained.scoring_seconds}
    return result


def train_folds(folds: Mapping[str, Fold], train_fold: Callable[[str], Trained]) -> Trained:
    """Trains each fold in turn and frees its models, for a run and for the API alike.

    Args:
        folds: By name, the newest first, since `auto` fits its candidate models on the earlier
            folds too, which then reuse them.
        train_fold: Does the work for the fold of that name.

    Returns:
        The newest fold's warnings and diagnostics, and the seconds of all folds.
    """
    by_fold = {}
    for name, fold in folds.items():
        by_fold[name] = train_fold(name)
        fold.training.release_models()
    diagnostics = {name: each.diagnostics for name, each in by_fold.items() if each.diagnostics}
    newest, seconds = next(iter(by_fold.values())), sum(x.scoring_seconds for x in by_fold.values())
    return Trained(newest.warnings + warnings_for_folds(diagnostics), seconds, newest.diagnostics)


def _train_fold(
    spark: SparkSession, run: Run, files: FoldFiles, fold: Fold, result: TrainResult
) -> Trained:
    """Does one fold's work. Any rating errors are added to `result`."""
    recipes = run.recipes
    if files == run.validation_fold:
        # A budget covers only the re-rankers, so guarantees need no proposals here.
        recipes = {name: x.without_guarantees() for name, x in recipes.items() if x.has_budget()}
    with_reasons = []
    if files == run.final_fold and run.pipeline.reasons:
        with_reasons = [name for name, shelf in run.shelves.items() if shelf.for_ == USER]
    for name in recipes:
        files.shelf(name).candidates.delete()
    trained = fit_and_score(recipes, open_shelves(spark, run, files, fold), with_reasons)

    # A version stores the rating errors and the factors of the main list's model.
    if MAIN in recipes:
        main = fold.training.fit(recipes[MAIN].model)  # It is fitted already.
        with unwrap_task_errors():
            if files == run.test_fold and (errors := rating_error(main, fold.training)):
                result.metrics["base"] = errors
            if files == run.final_fold:
                _write_factors(main, fold.training, files.factors)
    return trained


@unwrap_task_errors()
def fit_and_score(
    recipes: Mapping[str, Recipe], folds: Mapping[str, Fold], with_reasons: Collection[str] = ()
) -> Trained:
    """Fits each shelf's models on its fold, and stores its candidates in that fold's tables.

    The models stay in memory until the caller releases them from the fold's training.

    Args:
        recipes: The recipe of each shelf, by name.
        folds: One fold, as each of those shelves sees it.
        with_reasons: The shelves whose candidates say which item of the history they are due to.
    """
    # Shelves share the fits of equal models, so those are made one at a time. A model of baskets
    # belongs to one shelf, and is fitted beside the other shelves' scoring.
    for name, recipe in recipes.items():
        for model in recipe.top_level_models():
            if not model.reads_baskets:
                folds[name].training.fit(model)

    def score(name: str) -> list[str]:
        recipe, fold, reasons = recipes[name], folds[name], name in with_reasons
        return generate_candidates([recipe], fold, recipes.values(), reasons)

    started = time.perf_counter()
    by_shelf = for_each_shelf(score, recipes)
    seconds = time.perf_counter() - started
    # A model that several shelves share warns once, under the first of them.
    warnings: dict[str, str] = {}
    for name, texts in by_shelf.items():
        for text, named in zip(texts, shelf_warnings(name, texts), strict=True):
            warnings.setdefault(text, named)
    main = folds[MAIN].training.fit(recipes[MAIN].model) if MAIN in recipes else None
    return Trained(list(warnings.values()), seconds, main.diagnostics if main else None)


def _write_factors(fitted: Fitted, training: Training, folder: Location) -> None:
    tables = {"users": user_factor_table(fitted, training), "items": fitted.item_factors}
    for name, factors in tables.items():
        target = folder / f"{name}.parquet"
        if isinstance(factors, DataFrame):
            write_in_python(factors, target, compact=True)
        elif factors is not None:
            numbers = np.arange(len(factors), dtype=np.int32)
            rows = pa.FixedSizeListArray.from_arrays(factors.ravel(), factors.shape[1])
            target.write_table(pa.table({"number": numbers, "factors": rows}))
