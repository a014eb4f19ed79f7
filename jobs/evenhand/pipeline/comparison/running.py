"""Runs a comparison: picks on validation folds, and reports on test folds.

It picks the best model, and a point on each ladder. There is one fold of each kind, except in a
backtest. There, all the validation folds come before all the test folds, so no pick has seen an
event that it is tested on.

The grid is measured without the file's guarantees, which would take a solve for each point. Their
cost is measured apart, on the file's own recipe, and so is what each value of `money` buys.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pyspark.sql import SparkSession

from evenhand.config.compare import CompareSettings
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import Fold
from evenhand.errors import InputError
from evenhand.ingest.events import instant_of
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import BASE, REVENUE
from evenhand.metrics.pooling import Pooled
from evenhand.models.auto.model import Auto
from evenhand.pipeline.comparison.findings import Comparison
from evenhand.pipeline.comparison.points import (
    Point,
    pick_strengths,
    point_for,
    points_of,
)
from evenhand.pipeline.comparison.recording import record
from evenhand.pipeline.erasure_guard import guard_against_erasure, refuse_if_stale_after_erasure
from evenhand.pipeline.folds import open_backtest_folds, open_folds
from evenhand.pipeline.night import run_stage
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.ingest import ingest
from evenhand.pipeline.stages.popularity import popularity
from evenhand.pipeline.stages.prepare import prepare
from evenhand.pipeline.stages.validate import validate
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.measuring import measure, measure_reranking, pooled, resolve
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import chain_warnings
from evenhand.report.comparisons import Backtest, BacktestRow, MoneyPoint
from evenhand.report.guarantees import GuaranteeCost
from evenhand.spark.tasks import retry_on_lost_executor

# The multiples of the file's guarantees whose cost is measured.
GUARANTEE_FACTORS = (0.5, 1, 1.5, 2)
# The values of `model.money` that are measured beside the file's own, if there are prices.
MONEY_VALUES = (0.0, 0.25, 0.5, 0.75, 1.0)
NOTHING_HELD_OUT = (
    "The split leaves no user with a new item to find in the test or the validation events, so "
    "there is nothing to compare; check `split`."
)


def for_comparison(pipeline: Pipeline, cutoffs: int | None = None) -> Pipeline:
    """Returns the pipeline with a `compare` section. If it had none, every method is tried."""
    grid = pipeline.compare or CompareSettings()
    grid = grid.model_copy(update={"cutoffs": cutoffs or grid.cutoffs})
    if pipeline.split.method == "none":
        raise InputError("A comparison needs held-out events, but split.method is none.")
    if grid.cutoffs > 1 and (pipeline.split.method != "time" or pipeline.split.at):
        raise InputError(
            "A backtest steps back through past dates, so it needs a split by time with no fixed "
            "date, such as split: {days: 14}."
        )
    return pipeline.model_copy(update={"compare": grid})


def compare(
    spark: SparkSession, run: Run, on_start: Callable[[str], None] = lambda step: None
) -> Comparison:
    """Runs a comparison from ingest to its report.

    Args:
        spark: The session, as `session.start_spark_for` starts it.
        run: A run whose pipeline comes from `for_comparison`.
        on_start: Called with each of `stage_names.COMPARISON_STEPS` as it starts.
    """
    pipeline = run.pipeline
    # Only the main list is compared, so no stage should prepare for the other shelves.
    run = replace(run, pipeline=pipeline.model_copy(update={"shelves": {}}))
    for stage in (ingest, validate, prepare, popularity):
        on_start(stage.__name__)
        run_stage(spark, run, stage)
        if stage is prepare:
            # Nothing is published, so the final fold goes before `popularity` works on it.
            run.final_fold.folder.delete()
    if not (run.validation_fold.exists() and run.test_fold.exists()):
        raise InputError(NOTHING_HELD_OUT)

    with guard_against_erasure(run):
        comparison = retry_on_lost_executor(partial(_measure_grid, spark, run, pipeline, on_start))
        on_start("record")
        refuse_if_stale_after_erasure(run)
        comparison = record(run, comparison)
    run.work.delete()
    return comparison


def _measure_grid(
    spark: SparkSession, run: Run, pipeline: Pipeline, on_start: Callable[[str], None]
) -> Comparison:
    grid, file_recipe = pipeline.compare, run.recipe.without_guarantees()
    assert grid is not None
    points_by_model = [
        points_of(number, model, grid.methods(), file_recipe.rules.has_merchandising)
        for number, model in enumerate(grid.models_with(file_recipe.model))
    ]

    def recipes(points: Iterable[Point]) -> dict[str, Recipe]:
        return {point.label: point.recipe(file_recipe) for point in points}

    def baselines(points: Iterable[Point]) -> dict[str, str]:
        return {point.label: point.base for point in points}

    on_start("choose")
    test_folds, validation_folds = _open_folds(spark, run, grid.cutoffs)
    test_fold = test_folds[0]
    by_money = _with_each_money(file_recipe, test_fold)
    every_recipe = [*recipes(p for points in points_by_model for p in points).values(), file_recipe]
    # The newest fold comes first: `auto` fits its candidate models on the earlier ones too.
    guaranteed = _with_scaled_guarantees(run.recipe).values()
    warnings = generate_candidates([*every_recipe, *by_money.values(), *guaranteed], test_fold)
    for fold in test_folds[1:]:
        generate_candidates([*every_recipe, *_with_each_money(file_recipe, fold).values()], fold)
    for fold in validation_folds:
        generate_candidates(every_recipe, fold)

    def of_reranking(points: Sequence[Point], folds: Sequence[Fold]) -> Evaluation:
        by_fold = [measure_reranking(recipes(points), fold, baselines(points)) for fold in folds]
        return pooled(by_fold).evaluation()

    # The file's own recipe is always among the points, with the strength that its budget buys.
    resolved = resolve(file_recipe, validation_folds[0])
    file_points = next(
        points for points in points_by_model if points[0].model.key == file_recipe.model.key
    )
    if (current := point_for(resolved.recipe.rerank, file_points)) not in file_points:
        file_points.append(current)

    bases = [points[0] for points in points_by_model]
    of_bases = pooled([measure(recipes(bases), fold, {}) for fold in validation_folds]).evaluation()
    if not of_bases.users:
        raise InputError(NOTHING_HELD_OUT)
    model_ndcg = {base.label: of_bases.metrics[base.label]["ndcg"] for base in bases}
    best_points = max(points_by_model, key=lambda points: model_ndcg[points[0].label])
    validation = of_reranking(best_points, validation_folds)
    picks = pick_strengths(best_points, validation, grid.max_ndcg_loss)

    on_start("test")
    all_points = [point for points in points_by_model for point in points]
    tests = [
        measure(recipes(all_points), fold, baselines(all_points), keep_lists=fold is test_fold)
        for fold in test_folds
    ]
    reranking = test = pooled(tests).evaluation()
    if not test.users:
        raise InputError(NOTHING_HELD_OUT)
    if file_recipe.rules.has_merchandising:
        shown = [best_points[0], *(pick.point for pick in picks)]
        shown += [current] if current in best_points else []
        reranking = of_reranking(shown, test_folds)

    for point in best_points:
        warnings += chain_warnings(point.steps, test_fold.catalogue, pipeline.k)
    comparison = Comparison(
        pipeline=pipeline,
        points=all_points,
        best=best_points[0],
        current=current,
        picks=picks,
        max_ndcg_loss=grid.max_ndcg_loss,
        validation_ndcg=model_ndcg,
        validation=validation,
        test=test,
        reranking_on_test=reranking.reranked_changes,
        lists_below_guarantee={
            x: sum(each.missed.get(x, 0) for each in tests) for x in tests[0].missed
        },
        columns=tests[0].columns,
        warnings=list(dict.fromkeys(run.summary().warnings + resolved.warnings + warnings)),
        guarantee_costs=_guarantee_costs(run.recipe.but(rerank=resolved.recipe.rerank), test_fold),
        money_curve=_money_curve(by_money, file_recipe, test_folds),
    )
    if len(tests) == 1:
        return comparison
    backtest = _backtest(comparison, pooled(tests), test_folds, len(validation_folds))
    return replace(comparison, backtest=backtest)


def _open_folds(spark: SparkSession, run: Run, cutoffs: int) -> tuple[list[Fold], list[Fold]]:
    """Returns the test folds and the validation folds, each with the newest first."""
    if cutoffs == 1:
        folds = open_folds(spark, run, [run.test_fold, run.validation_fold])
    else:
        folds = open_backtest_folds(spark, run, 2 * cutoffs)
    if len(folds) <= cutoffs:
        raise InputError(
            f"The log is too short for {cutoffs} cut-offs. It has {len(folds)} periods to hold "
            f"out, and one is needed for picking. Use --cutoffs {len(folds) - 1} or fewer, or "
            "lower split.days."
        )
    return folds[:cutoffs], folds[cutoffs:]


def _backtest(
    comparison: Comparison, tests: Pooled, folds: Sequence[Fold], validation_periods: int
) -> Backtest:
    """Sets the file's recipe, the picks and each model side by side, at each cut-off."""
    own = comparison.current
    shown = {point.label: point for point in (own, *comparison.picked, *comparison.bases)}
    rows = [
        BacktestRow(
            label,
            comparison.short_name(point),
            [each.metrics.get(label, {}).get("ndcg") for each in reversed(tests.evaluations)],
            tests.mean(label),
            None if point == own else tests.relative_change(label, own.label),
        )
        for label, point in shown.items()
    ]
    starts = (instant_of(fold.selection.cuts[-1].first[0]) for fold in reversed(folds))
    dates = [start.astimezone(comparison.pipeline.zone).date() for start in starts]
    return Backtest(dates, rows, validation_periods)


def _with_each_money(recipe: Recipe, fold: Fold) -> dict[float, Recipe]:
    """Returns the recipe's base lists by each value of `money`, if it can have that setting."""
    if not isinstance(model := recipe.model, Auto) or fold.catalogue.prices is None:
        return {}
    base, values = recipe.without_merchandising().but(rerank=()), {*MONEY_VALUES, model.money}
    return {money: base.but(model=model.with_money(money)) for money in sorted(values)}


def _money_curve(
    by_money: Mapping[float, Recipe], file_recipe: Recipe, folds: Sequence[Fold]
) -> list[MoneyPoint]:
    if not by_money:
        return []
    recipes = {str(money): recipe for money, recipe in by_money.items()}
    priced = [fold for fold in folds if fold.catalogue.prices is not None]
    tests = pooled([measure(recipes, fold, dict.fromkeys(recipes, str(0.0))) for fold in priced])
    test = tests.evaluation()
    return [
        MoneyPoint(
            float(label),
            recipe.model == file_recipe.model,
            test.metrics[label]["ndcg"],
            revenue,
            test.relative_change(label),
            test.relative_change(label, REVENUE),
            test.flat_metrics(label),
        )
        for label, recipe in recipes.items()
        if (revenue := tests.mean(label, REVENUE))
    ]


def _with_scaled_guarantees(recipe: Recipe) -> dict[float, Recipe]:
    """Returns the recipe by each multiple of its guarantees that asks more than the one before."""
    recipes: dict[float, Recipe] = {}
    for factor in GUARANTEE_FACTORS if recipe.guarantees else ():
        guarantees = recipe.guarantees if factor == 1 else recipe.guarantees.scaled(factor)
        is_new = all(guarantees != each.guarantees for each in recipes.values())
        if is_new and not guarantees.has_floor_above_ceiling:
            recipes[factor] = recipe.but(guarantees=guarantees)
    return recipes


def _guarantee_costs(recipe: Recipe, test_fold: Fold) -> list[GuaranteeCost]:
    """Measures each multiple of a resolved recipe's guarantees against the recipe with none."""
    if not (by_factor := _with_scaled_guarantees(recipe)):
        return []
    labelled = {str(factor): scaled for factor, scaled in by_factor.items()}
    measured = measure({BASE: recipe.without_guarantees(), **labelled}, test_fold)
    return [
        GuaranteeCost(
            factor,
            scaled.guarantees,
            *measured.guarantees[str(factor)],
            measured.evaluation.relative_change(str(factor)),
            measured.evaluation.flat_metrics(str(factor)),
        )
        for factor, scaled in by_factor.items()
    ]
