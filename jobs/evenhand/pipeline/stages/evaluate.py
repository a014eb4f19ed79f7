"""Measures the test fold's lists, step by step, and scores the lists that were live until now."""

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from evenhand.dataset.folds import Fold
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import FINAL, POPULAR, SKYLINE, TRENDING, ListStats, Metrics
from evenhand.pipeline.folds import for_each_shelf, open_all, open_log, shelf_warnings
from evenhand.pipeline.results import EvaluationResult, RerankResult, StageResult
from evenhand.pipeline.run import Run
from evenhand.publish.live_score import score_live
from evenhand.publish.versions import VersionStore
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.shelves import MAIN

EVALUATION_FILE = "evaluation.json"


def evaluate(spark: SparkSession, run: Run) -> EvaluationResult:
    result = EvaluationResult(**dict(_measure_test_fold(spark, run)))
    version = next(VersionStore(run.root).published(before=run.date), None)
    if version and run.pipeline.source.has_times:
        log = open_log(spark, run)
        try:
            result.live_score = score_live(spark, version, log, run.pipeline.zone)
        # Damage to an earlier version must not hold back the lists that will replace it.
        except (OSError, ValueError, PySparkException, Py4JJavaError):
            result.warnings.append(
                f"The lists of {version.date} could not be read, so they are not scored against "
                "the events that came after them."
            )
    return result


def _measure_test_fold(spark: SparkSession, run: Run) -> StageResult:
    if not run.test.exists():
        return StageResult()
    folds, recipes = open_all(spark, run, run.test), run.recipes
    chained = run.summary().get(RerankResult)
    chains = {MAIN: chained.chain, **chained.shelf_chains}
    found = for_each_shelf(
        lambda x: _step_by_step(recipes[x].but(rerank=chains[x]), folds[x]), folds
    )
    evaluation, metrics = found.pop(MAIN)
    (run.artifacts / EVALUATION_FILE).write_bytes(evaluation.model_dump_json().encode())
    note = StageResult(counts=evaluation.counts, metrics=metrics)
    if not metrics:
        note.warnings.append(
            "The split leaves no user with a new item to find, so there are no metrics."
        )
    for name, (evaluation, metrics) in found.items():
        note.shelves[name] = ListStats(counts={"test_cases": evaluation.users}, metrics=metrics)
        if not metrics:
            note.warnings += shelf_warnings(name, ["No held-out event can test it."])
    return note


def _step_by_step(recipe: Recipe, fold: Fold) -> tuple[Evaluation, dict[str, Metrics]]:
    """The evaluation of a recipe's steps, and its metrics by label, if it has any tests."""
    recipes = step_by_step(recipe)
    evaluation = measure(recipes, fold).evaluation
    if not evaluation.users:
        return evaluation, {}
    metrics = {label: evaluation.logged(label) for label in (POPULAR, TRENDING, *recipes)}
    metrics[FINAL] = metrics[list(recipes)[-1]]
    if SKYLINE in evaluation.metrics:
        metrics[SKYLINE] = evaluation.logged(SKYLINE)
    return evaluation, metrics


def read_evaluation(run: Run) -> Evaluation | None:
    file = run.artifacts / EVALUATION_FILE
    return Evaluation.model_validate_json(file.read_bytes()) if file.exists() else None
