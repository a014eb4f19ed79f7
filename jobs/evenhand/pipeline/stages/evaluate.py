"""The `evaluate` stage: measures accuracy, on the test fold and in real use.

Each shelf's recipe is measured on the test fold's held-out events, after each step of its chain.
The lists of the date before are measured on the events that have come since, and compared with the
new ones.
"""

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import LAST_STEP, POPULAR, SKYLINE, TRENDING, ListStats, Metrics
from evenhand.pipeline.earlier_lists import list_changes, score_live
from evenhand.pipeline.folds import for_each_shelf, open_log, open_shelves, shelf_warnings
from evenhand.pipeline.results import EvaluationResult, RerankResult
from evenhand.pipeline.run import Run
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import step_by_step
from evenhand.recommend.shelves import MAIN, guarantees_section
from evenhand.spark import tables
from evenhand.spark.parquet import read_in_jvm

EVALUATION_FILE = "evaluation.json"
READ_ERRORS = (OSError, ValueError, PySparkException, Py4JJavaError)


def evaluate(spark: SparkSession, run: Run) -> EvaluationResult:
    result = _measure_test_fold(spark, run) if run.test_fold.exists() else EvaluationResult()
    if version := next(run.store.published(before=run.date), None):
        log, catalogue = open_log(spark, run), run.final_fold.read_catalogue()
        lists = read_in_jvm(spark, run.final_fold.lists, schema=tables.LISTS)
        # Damage to an earlier version must not hold back the lists that will replace it.
        try:
            if log.has_times:
                result.live_score = score_live(spark, version, log, run.pipeline.timezone)
        except READ_ERRORS:
            result.warnings.append(
                f"The lists of {version.date} could not be read, so they are neither scored "
                "against the events that came after them, nor compared with the new ones."
            )
            return result
        try:
            result.changes = list_changes(version, log, lists, catalogue)
        except READ_ERRORS:
            result.warnings.append(
                f"The new lists are not compared with those of {version.date}, because one of the "
                "two could not be read."
            )
    return result


def read_evaluation(run: Run) -> Evaluation | None:
    """Reads the main list's evaluation, if the run has a test fold."""
    file = run.artifacts / EVALUATION_FILE
    return Evaluation.model_validate_json(file.read_bytes()) if file.exists() else None


def _measure_test_fold(spark: SparkSession, run: Run) -> EvaluationResult:
    folds, chains = open_shelves(spark, run, run.test_fold), run.summary().get(RerankResult).chains
    steps = {
        name: step_by_step(recipe.but(rerank=chains[name])) for name, recipe in run.recipes.items()
    }
    measured = for_each_shelf(lambda name: measure(steps[name], folds[name]), steps)
    evaluations = {name: measurement.evaluation for name, measurement in measured.items()}

    figures, warnings = {}, []
    for name, evaluation in evaluations.items():
        metrics = _metrics_by_label(evaluation, list(steps[name]))
        figures[name] = ListStats(
            counts={"test_cases": evaluation.users},
            metrics=metrics,
            user_groups=evaluation.group_figures(list(steps[name])[-1]),
        )
        if not metrics:
            warning = "No held-out event can test these lists, so there are no metrics."
            warnings += shelf_warnings(name, [warning])
        warnings += measured[name].guarantee_warnings(guarantees_section(name))
    # A version keeps the whole evaluation of the main list, and the other shelves' metrics alone.
    figures[MAIN].counts = evaluations[MAIN].counts
    (run.artifacts / EVALUATION_FILE).write_bytes(evaluations[MAIN].model_dump_json().encode())
    return EvaluationResult.from_shelves(figures, warnings=warnings)


def _metrics_by_label(evaluation: Evaluation, steps: list[str]) -> dict[str, Metrics]:
    """Returns the metrics of the baselines and the steps. The last step's are also `final`."""
    if not evaluation.users:
        return {}
    metrics = {label: evaluation.flat_metrics(label) for label in (POPULAR, TRENDING, *steps)}
    metrics[LAST_STEP] = metrics[steps[-1]]
    if SKYLINE in evaluation.metrics:
        metrics[SKYLINE] = evaluation.flat_metrics(SKYLINE)
    return metrics
