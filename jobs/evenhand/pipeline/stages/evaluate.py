"""The `evaluate` stage: measures accuracy, on the test fold and in real use.

Each shelf's recipe is measured on the test fold's held-out events, after each step of its chain.
The lists that were live until now are measured on the events that have come since.
"""

import numpy as np
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import NumberedLog, item_numbers
from evenhand.dataset.splits import Cut, Selection, to_micros
from evenhand.ingest.events import end_of_day
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import (
    ACCURACY,
    LAST_STEP,
    POPULAR,
    SKYLINE,
    TRENDING,
    ListStats,
    Metrics,
)
from evenhand.metrics.per_user import Lists, hit_metrics
from evenhand.pipeline.folds import for_each_shelf, open_log, open_shelves, shelf_warnings
from evenhand.pipeline.results import EvaluationResult, RerankResult
from evenhand.pipeline.run import Run
from evenhand.publish.manifest import LiveScore
from evenhand.publish.versions import Version
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import step_by_step
from evenhand.recommend.shelves import MAIN, guarantees_section
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Totals, sum_blocks
from evenhand.spark.parquet import read_in_jvm
from evenhand.spark.ragged import Ragged

EVALUATION_FILE = "evaluation.json"
# Stands in a live list for an item that the log no longer has. It keeps its place, and is no hit.
MISSING_ITEM = 2**31 - 1


def evaluate(spark: SparkSession, run: Run) -> EvaluationResult:
    result = _measure_test_fold(spark, run) if run.test_fold.exists() else EvaluationResult()
    version = next(run.store.published(before=run.date), None)
    if version and run.pipeline.source.has_times:
        log = open_log(spark, run)
        try:
            result.live_score = score_live(spark, version, log, run.pipeline.timezone)
        # Damage to an earlier version must not hold back the lists that will replace it.
        except (OSError, ValueError, PySparkException, Py4JJavaError):
            result.warnings.append(
                f"The lists of {version.date} could not be read, so they are not scored against "
                "the events that came after them."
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


def score_live(
    spark: SparkSession, version: Version, log: NumberedLog, timezone: str
) -> LiveScore | None:
    """Returns the accuracy of a version's lists on the events since the end of its date.

    A user whom the version does not know is scored on its list for visitors. The result is None if
    nobody has since taken an item that their list could have held.
    """
    config = version.manifest.config
    k, repeats = config["k"], config["rules"]["repeats"]
    users = _truth_since(log, to_micros(end_of_day(version.date, timezone)), repeats)
    numbers = {id_: number for number, id_ in enumerate(log.items["id"])}
    visitor_ids = version.files.visitors.read_table()["item"].to_pylist()
    visitor_list = np.array([numbers.get(id_, MISSING_ITEM) for id_ in visitor_ids], np.int32)

    def sum_metrics(block: Block) -> Totals:
        is_visitor = block["is_visitor"]
        visitors_items = np.tile(visitor_list, np.count_nonzero(is_visitor))
        visitors_lists = Ragged.from_lengths(is_visitor * len(visitor_list), visitors_items)
        lists = Lists.top(block.ragged("items").joined(visitors_lists), k)
        per_user = hit_metrics(lists, block.ragged("truth"))
        return {"users": len(block), **{name: per_user[name].sum() for name in ACCURACY}}

    sums = sum_blocks(_with_live_lists(spark, users, version, log), sum_metrics)
    if not sums:
        return None
    metrics = {f"{name}_at_{k}": sums[name] / sums["users"] for name in ACCURACY}
    return LiveScore(date=version.date, version=version.name, users=sums["users"], metrics=metrics)


def _truth_since(log: NumberedLog, start: int, repeats: bool) -> DataFrame:
    """Returns the `id` and `truth` of each user with items to find from that microsecond on."""
    cut = Cut("time", first=(start, 0.0))
    selection = Selection(cuts=(cut,), repeats=repeats, item_keys=log.item_keys)
    active = log.timelines.where(F.element_at("times", -1) >= start)
    size = len(log.items)
    rows = build_histories(active, selection, np.arange(size, dtype=np.int32), size, ())
    return rows.where(F.size("truth") > 0).join(log.users, "user", "inner").select("id", "truth")


def _with_live_lists(
    spark: SparkSession, users: DataFrame, version: Version, log: NumberedLog
) -> DataFrame:
    """Returns each user's `truth` and listed `items`, and whether they count as `is_visitor`."""
    known_users = read_in_jvm(spark, version.files.users, schema="user string").selectExpr(
        "user as id", "false as is_visitor"
    )
    rows = read_in_jvm(spark, version.files.lists, schema=tables.PUBLISHED).selectExpr(
        "user as id", "item as item_id", "rank"
    )
    # They are read twice, and few users are active between two runs.
    users = users.localCheckpoint()
    numbers = item_numbers(users, log.items["id"]).withColumnRenamed("id", "item_id")
    entry = F.struct("rank", F.coalesce("item", F.lit(MISSING_ITEM)).alias("item"))
    lists = (
        rows.join(users, "id", "left_semi")
        .join(F.broadcast(numbers), "item_id", "left")
        .groupBy("id")
        .agg(F.sort_array(F.collect_list(entry))["item"].alias("items"))
    )
    joined = users.join(lists, "id", "left").join(known_users, "id", "left")
    return joined.select("truth", "items", "is_visitor").fillna({"is_visitor": True})
