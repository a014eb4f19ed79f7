"""Compares models and chains on one split. It chooses on validation data and reports on test."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from pyspark.sql import SparkSession

from evenhand.config.compare import Compare
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.pipeline.comparison import Comparison, record_comparison
from evenhand.pipeline.comparison_grid import Point, picks, point_for, points_of
from evenhand.pipeline.erasures import guard_against_erasure, refuse_if_stale_after_erasure
from evenhand.pipeline.folds import open_folds
from evenhand.pipeline.night import run_stage
from evenhand.pipeline.run import Run
from evenhand.recommend.candidates import generate_candidates, generate_candidates_and_warn
from evenhand.recommend.measuring import measure, measure_reranking
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import chain_warnings
from evenhand.recommend.resolving import resolve
from evenhand.spark.tasks import retry_on_lost_executor

PHASES = ("ingest", "validate", "prepare", "popularity", "choose", "test", "record")


def for_comparison(pipeline: Pipeline) -> Pipeline:
    """The pipeline with a `compare` section. Where the file has none, every method is tried."""
    if pipeline.split.method == "none":
        raise InputError("A comparison needs held-out events, but split.method is none.")
    return pipeline.model_copy(update={"compare": pipeline.compare or Compare()})


def compare(
    spark: SparkSession, run: Run, on_start: Callable[[str], None] = lambda phase: None
) -> Comparison:
    """Runs a comparison from ingest to its report. The pipeline comes from `for_comparison`."""
    pipeline = run.pipeline
    # Shelves are not compared, so no stage should prepare for them.
    run = replace(run, pipeline=pipeline.model_copy(update={"shelves": {}}))
    _prepare(spark, run, on_start)
    with guard_against_erasure(run):
        found = retry_on_lost_executor(partial(_study, spark, run, pipeline, on_start))
        refuse_if_stale_after_erasure(run)
        kept = record_comparison(run, found)
    run.work.delete()
    return kept


def _study(
    spark: SparkSession, run: Run, pipeline: Pipeline, on_start: Callable[[str], None]
) -> Comparison:
    grid, asked = pipeline.compare, run.recipe
    assert grid is not None
    models, methods = grid.models_with(asked.model), grid.methods()
    sweeps = [
        points_of(n, model, methods, asked.rules.arranges_lists) for n, model in enumerate(models)
    ]

    def recipes(points: Iterable[Point]) -> dict[str, Recipe]:
        return {point.label: point.recipe(asked) for point in points}

    def baselines(points: Iterable[Point]) -> dict[str, str]:
        return {point.label: point.base for point in points}

    on_start("choose")
    fold, test_fold = open_folds(spark, run, [run.validation, run.test])
    every_recipe = [*recipes(chain(*sweeps)).values(), asked]
    # `auto` fits its sources on the validation fold too, which then has them at hand.
    warnings = generate_candidates_and_warn(every_recipe, test_fold)
    generate_candidates(every_recipe, fold)
    resolved = resolve(asked, fold)
    of_own_model = next(sweep for sweep in sweeps if sweep[0].model.key == asked.model.key)
    if (own := point_for(resolved.recipe.rerank, of_own_model)) not in of_own_model:
        of_own_model.append(own)

    bases = measure(recipes(sweep[0] for sweep in sweeps), fold, {}).evaluation
    if not bases.users:
        raise _nothing_held_out()
    model_ndcg = {sweep[0].label: bases.metrics[sweep[0].label]["ndcg"] for sweep in sweeps}
    best = max(sweeps, key=lambda sweep: model_ndcg[sweep[0].label])
    validation = measure_reranking(recipes(best), fold, baselines(best))
    picked = picks(best, validation, grid.max_ndcg_loss)

    on_start("test")
    points = list(chain(*sweeps))
    test = measure(recipes(points), test_fold, baselines(points), keep_lists=True)
    if not test.evaluation.users:
        raise _nothing_held_out()
    reranking = test.evaluation
    if asked.rules.arranges_lists:
        shown = [best[0], *(pick.point for pick in picked), *([own] if own in best else [])]
        reranking = measure_reranking(recipes(shown), test_fold, baselines(shown))

    on_start("record")
    catalogue, k = test_fold.catalogue, pipeline.k
    warnings += [text for point in best for text in chain_warnings(point.steps, catalogue, k)]
    return Comparison(
        pipeline=pipeline,
        points=points,
        best=best[0],
        own=own,
        picks=picked,
        max_ndcg_loss=grid.max_ndcg_loss,
        validation_ndcg=model_ndcg,
        validation=validation,
        test=test.evaluation,
        reranking_on_test=reranking.reranked_changes,
        missed=test.missed,
        columns=test.columns,
        warnings=list(dict.fromkeys(run.summary().warnings + resolved.warnings + warnings)),
    )


def _prepare(spark: SparkSession, run: Run, on_start: Callable[[str], None]) -> None:
    for stage in PHASES[: PHASES.index("choose")]:
        on_start(stage)
        run_stage(spark, run, stage)
        # Nothing is published, so no later stage should work on this fold.
        run.final.folder.delete()
    if not (run.validation.exists() and run.test.exists()):
        raise _nothing_held_out()


def _nothing_held_out() -> InputError:
    return InputError(
        "The split leaves no user with a new item to find in the test or the validation events, "
        "so there is nothing to compare; check `split`."
    )
