"""Compares models and chains on one split. It chooses on validation data and reports on test."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from evenhand.config.compare import Compare
from evenhand.config.pipeline import Pipeline
from evenhand.config.recipe import Recipe
from evenhand.erasure.overtaken import heeding_erasures, refuse_if_overtaken
from evenhand.errors import InputError
from evenhand.folds.fold import Fold
from evenhand.recipes.candidates import propose, propose_and_warn
from evenhand.recipes.measuring import Measurement, measure, with_truth_and_candidates
from evenhand.recipes.study import Point, picks, points_of
from evenhand.rerank.chain import chain_warnings
from evenhand.runs.opening import open_folds
from evenhand.runs.run import Run
from evenhand.spark.errors import despite_lost_executors
from evenhand.workflows.comparison import Comparison, keep
from evenhand.workflows.runner import run_stage

PHASES = ("ingest", "validate", "prepare", "popularity", "choose", "test", "record")


def for_comparison(pipeline: Pipeline) -> Pipeline:
    """The pipeline without its chain and shelves. Without `compare`, every method is tried."""
    if pipeline.split.method == "none":
        raise InputError("A comparison needs held-out events, but split.method is none.")
    changes = {"compare": pipeline.compare or Compare(), "rerank": (), "shelves": {}}
    return pipeline.model_copy(update=changes)


def compare(
    spark: SparkSession, run: Run, on_start: Callable[[str], None] = lambda phase: None
) -> Comparison:
    """Runs a comparison from ingest to its report. The pipeline comes from `for_comparison`."""
    _prepare(spark, run, on_start)
    with heeding_erasures(run):
        found = despite_lost_executors(partial(_study, spark, run, on_start))
        refuse_if_overtaken(run)
        kept = keep(run, found)
    run.work.delete()
    return kept


def _study(spark: SparkSession, run: Run, on_start: Callable[[str], None]) -> Comparison:
    grid = run.pipeline.compare
    assert grid is not None
    models, methods = grid.all_models() or [run.pipeline.model], grid.methods()
    sweeps = [points_of(number, model, methods) for number, model in enumerate(models)]

    on_start("choose")
    fold, test_fold = open_folds(spark, run, [run.validation, run.test])
    # `auto` fits its sources on the validation fold too, which then has them at hand.
    warnings = propose_and_warn(_recipes(run, *sweeps).values(), test_fold)
    propose(_recipes(run, *sweeps).values(), fold)
    bases = _measure(run, fold, [sweep[:1] for sweep in sweeps]).evaluation
    if not bases.users:
        raise _nothing_held_out()
    model_ndcg = {sweep[0].label: bases.metrics[sweep[0].label]["ndcg"] for sweep in sweeps}
    best = max(sweeps, key=lambda sweep: model_ndcg[sweep[0].label])
    validation = _measure(run, fold, [best], where=with_truth_and_candidates).evaluation

    on_start("test")
    test = _measure(run, test_fold, sweeps, keep_lists=True)
    if not test.evaluation.users:
        raise _nothing_held_out()

    on_start("record")
    catalogue, k = test_fold.catalogue, run.pipeline.k
    warnings += [text for point in best for text in chain_warnings(point.steps, catalogue, k)]
    return Comparison(
        points=[point for sweep in sweeps for point in sweep],
        best=best[0],
        picks=picks(best, validation, grid.max_ndcg_loss),
        max_ndcg_loss=grid.max_ndcg_loss,
        validation_ndcg=model_ndcg,
        validation=validation,
        test=test.evaluation,
        missed=test.missed,
        columns=test.columns,
        warnings=list(dict.fromkeys(run.summary().warnings + warnings)),
    )


def _prepare(spark: SparkSession, run: Run, on_start: Callable[[str], None]) -> None:
    for stage in PHASES[: PHASES.index("choose")]:
        on_start(stage)
        run_stage(spark, run, stage)
        # Nothing is published, so no later stage should work on this fold.
        run.final.folder.delete()
    if not (run.validation.exists() and run.test.exists()):
        raise _nothing_held_out()


def _recipes(run: Run, *sweeps: Sequence[Point]) -> dict[str, Recipe]:
    points = (point for sweep in sweeps for point in sweep)
    recipe = run.recipe
    return {x.label: recipe.but(model=x.model, rerank=x.steps) for x in points}


def _measure(
    run: Run, fold: Fold, sweeps: Sequence[Sequence[Point]], **options: Any
) -> Measurement:
    """Measures every point on `fold`, with its changes counted from its own model's lists."""
    baselines = {point.label: point.base for sweep in sweeps for point in sweep}
    return measure(_recipes(run, *sweeps), fold, baselines, **options)


def _nothing_held_out() -> InputError:
    return InputError(
        "The split leaves no user with a new item to find in the test or the validation events, "
        "so there is nothing to compare; check `split`."
    )
