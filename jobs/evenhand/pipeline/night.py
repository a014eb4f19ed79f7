"""One night, from ingest to live."""

import datetime as dt
import time
from collections.abc import Callable, Collection
from functools import partial

from pyspark.sql import SparkSession

from evenhand.pipeline.attempts import open_attempt, record_failure, remove_expired
from evenhand.pipeline.erasure_guard import guard_against_erasure
from evenhand.pipeline.results import RunSummary, StageResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.stage_names import STAGES
from evenhand.pipeline.stages.evaluate import evaluate
from evenhand.pipeline.stages.gate import check_before_training, gate
from evenhand.pipeline.stages.ingest import ingest
from evenhand.pipeline.stages.popularity import popularity
from evenhand.pipeline.stages.prepare import prepare
from evenhand.pipeline.stages.publish import publish
from evenhand.pipeline.stages.report import report
from evenhand.pipeline.stages.rerank import rerank
from evenhand.pipeline.stages.train import train
from evenhand.pipeline.stages.validate import validate
from evenhand.spark.session import report_progress, size_shuffles
from evenhand.spark.tasks import retry_on_lost_executor

Stage = Callable[[SparkSession, Run], StageResult]


def run_night(
    spark: SparkSession,
    run: Run,
    stages: Collection[str] = STAGES,
    on_start: Callable[[str], None] = lambda name: None,
    on_progress: Callable[[str], None] = lambda text: None,
) -> RunSummary:
    """Takes a run from its log to its published lists.

    Args:
        spark: The session, as `session.start_spark_for` starts it.
        run: The pipeline, the date and the options of this night.
        stages: The names of the stages to run. `evenhand run` runs all. An Airflow task runs its
            share of `stage_names.TASKS`, and finds the earlier tasks' work in the work folder.
        on_start: Called with each stage's name as it starts.
        on_progress: Called now and then during a long stage, with how far Spark has got.

    Returns:
        The results of all stages that have run so far, in this process or an earlier one.

    Raises:
        GateError: If the gate refuses the lists. The earlier lists stay live.
    """
    remaining = [name for name in STAGES if name in stages]

    def run_if_asked(stage: Stage) -> None:
        if stage.__name__ in remaining:
            with report_progress(spark, on_progress):
                run_stage(spark, run, stage)
            remaining.remove(stage.__name__)
            # What happens between two stages counts as the start of the second.
            if remaining:
                on_start(remaining[0])

    try:
        on_start(remaining[0])
        if "ingest" in stages:
            remove_expired(run)  # Before anything is written, so that a full disk gets room.
        run_if_asked(ingest)  # Read the new events, and fix the run's date.

        if remaining:  # Airflow's ingest task ends here, and its next task opens the attempt.
            check_before_training(run, dt.datetime.now(dt.UTC))  # Stop if no lists could go live.
            open_attempt(run)  # Record the run in the version store and in MLflow.

        run_if_asked(validate)  # Check the events with Great Expectations.
        run_if_asked(prepare)  # Split them into the final, test and validation folds.
        run_if_asked(train)  # Fit the models on each fold, and score each user's candidates.
        run_if_asked(popularity)  # Compute the popularity signals that re-rankers read.
        run_if_asked(rerank)  # Spend the budget on the validation fold, and make the final lists.
        run_if_asked(evaluate)  # Measure the same recipes on the test fold.
        run_if_asked(gate)  # Check the final lists, and decide whether they may go live.
        run_if_asked(report)  # Write the HTML report.
        run_if_asked(publish)  # Write the version, and update MLflow and the delivery target.
    except BaseException as error:
        record_failure(run, error)
        raise

    summary = run.summary()
    if "publish" in stages:
        run.work.delete()
    return summary


def run_stage(spark: SparkSession, run: Run, stage: Stage) -> None:
    """Runs one stage, times it, and saves its result in the work folder."""
    name, started = stage.__name__, time.perf_counter()
    with guard_against_erasure(run, begins=name == "ingest"):
        size_shuffles(spark, run.pipeline.spark, run.summary().counts.get("events", 0))
        result = retry_on_lost_executor(partial(stage, spark, run))
        # A stage may time a part of its work under another name, as `train` does with `score`.
        result.seconds[name] = time.perf_counter() - started - sum(result.seconds.values())
        run.save_result(STAGES.index(name), name, result)
