"""Runs stages in order. The command line runs them all; an Airflow task runs its share."""

import datetime as dt
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module

from pyspark.sql import SparkSession

from evenhand.pipeline import attempts
from evenhand.pipeline.attempts import remove_expired
from evenhand.pipeline.erasures import guard_against_erasure
from evenhand.pipeline.results import RunSummary, StageResult
from evenhand.pipeline.run import Run
from evenhand.pipeline.stages.gate import check_before_training
from evenhand.pipeline.tasks import STAGES
from evenhand.spark.session import report_progress, size_shuffles
from evenhand.spark.tasks import retry_on_lost_executor

Stage = Callable[[SparkSession, Run], StageResult]


def run_night(
    spark: SparkSession,
    run: Run,
    names: Iterable[str] = STAGES,
    on_start: Callable[[str], None] = lambda name: None,
    on_progress: Callable[[str], None] = lambda text: None,
) -> RunSummary:
    """Runs the named stages, and records a failure in MLflow. Long ones call `on_progress`.

    Stage `x` is the function `x` in `evenhand.pipeline.stages.x`. Running one again replaces its work.
    """
    begun = False
    try:
        for name in names:
            on_start(name)
            if name == "ingest":
                # Before anything is written, so that a full disk heals.
                remove_expired(run)
            elif not begun:
                check_before_training(run, dt.datetime.now(dt.UTC))
                attempts.open_attempt(run)
                begun = True
            with report_progress(spark, on_progress):
                run_stage(spark, run, name)
    except BaseException as error:
        attempts.record_failure(run, error)
        raise
    summary = run.summary()
    if name == STAGES[-1]:
        import_module("evenhand.pipeline.stages.publish").tidy(run)
    return summary


def run_stage(spark: SparkSession, run: Run, name: str) -> None:
    started = time.perf_counter()
    with guard_against_erasure(run, begins=name == "ingest"):
        size_shuffles(spark, run.pipeline.spark, run.summary().counts.get("events", 0))
        # Imported late: Great Expectations takes seconds, and most Airflow tasks do without it.
        stage: Stage = getattr(import_module(f"evenhand.pipeline.stages.{name}"), name)
        note = retry_on_lost_executor(partial(stage, spark, run))
        note.seconds[name] = time.perf_counter() - started - sum(note.seconds.values())
        run.save_result(STAGES.index(name), name, note)
