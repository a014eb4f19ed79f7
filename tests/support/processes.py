"""Runs in processes of their own. They fork from one that has done the slow imports."""

import multiprocessing
import os
import signal
from pathlib import Path

from evenhand.config.load import load_pipeline
from evenhand.pipeline.night import run_night
from evenhand.pipeline.run import Run
from evenhand.pipeline.session import start_spark_for
from evenhand.pipeline.stages import publish
from evenhand.storage import Location
from tests.support.publishing import gated_run, publish_run

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["evenhand.pipeline.stages.publish", "great_expectations"])


def together(*calls):
    """Starts each (function, *arguments) at once, and returns their exit codes."""
    processes = [CONTEXT.Process(target=_call, args=(dict(os.environ), *call)) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def _call(environment, function, *arguments):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def _die(*ignored):
    """Kills this process and its JVM, which are alone in their group."""
    os.killpg(os.getpid(), signal.SIGKILL)


def run_until(config, run_id, date, stages, fatal=None):
    """In the stage `fatal`, dies at the first write after a Spark job, or else at its result.

    With "sync", dies once the manifest is written and before any target is synced.
    """
    run = Run(load_pipeline(Path(config)), run_id, date)
    spark, write = start_spark_for(run), Location.write_bytes

    def write_or_die(location, content):
        has_worked = spark.sparkContext.statusTracker().getJobIdsForGroup(fatal)
        if has_worked or location.name.endswith(f"-{fatal}.json"):
            _die()
        write(location, content)

    if fatal == "sync":
        publish.sync_targets = _die
    elif fatal:
        Location.write_bytes = write_or_die
    run_night(spark, run, stages, lambda stage: spark.sparkContext.setJobGroup(stage, stage))
    spark.stop()


def publish_with_others(barrier, pipeline, date, item):
    run = gated_run(date, pipeline)
    barrier.wait(timeout=120)
    publish_run(run, item)
