"""Tells how far Spark has got, while a long piece of work goes on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

EVERY_SECONDS = 15.0


@contextmanager
def report_progress(spark: SparkSession, say: Callable[[str], None]) -> Iterator[None]:
    """Calls `say` every so often until the block ends. A short block gets no call."""
    started, ended = time.monotonic(), threading.Event()

    def watch() -> None:
        # If the JVM has died, the work itself reports that.
        with suppress(Py4JError, OSError):
            while not ended.wait(EVERY_SECONDS):
                minutes, seconds = divmod(int(time.monotonic() - started), 60)
                say(f"{minutes}:{seconds:02}{_tasks(spark)}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _tasks(spark: SparkSession) -> str:
    tracker = spark.sparkContext.statusTracker()
    jobs = [job for job in map(tracker.getJobInfo, tracker.getActiveJobsIds()) if job]
    steps = [x for x in map(tracker.getStageInfo, tracker.getActiveStageIds()) if x]
    if not (jobs and steps):
        return ""
    done, total = sum(x.numCompletedTasks for x in steps), sum(x.numTasks for x in steps)
    return f", Spark job {max(job.jobId for job in jobs)}: {done} of {total} tasks done"
