"""Starts the Spark session of a command, or joins the one that `spark-submit` made.

Waits for a cluster's executors, and checks that they can run Evenhand.

Tells how far Spark has got, while a long piece of work goes on.

Starts Spark and imports the stages' libraries at the same time. Each takes seconds.
"""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from evenhand.errors import EvenhandError, root_cause
from evenhand.home import create_home, local_home
from evenhand.spark import s3
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.conf import REQUIRED_CONF, launch_environment, spark_conf
from evenhand.spark.installation import check_installation
from evenhand.spark.settings import SparkSettings
from evenhand.spark.tasks import cores, cores_asked_for, is_local
from evenhand.spark.versions import Library

ROWS_PER_TASK = 5_000_000


def start_spark(
    name: str,
    settings: SparkSettings,
    log: Path,
    libraries: Collection[Library] = (),
    short_job: bool = False,
) -> SparkSession:
    """Starts or joins a session, and applies the settings that results depend on.

    All that the JVM and its Python workers print goes to `log`.
    """
    for logger in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        # Spark 4 prints the stack trace of each error in a query, even of one that is caught.
        logging.getLogger(logger).disabled = True
    is_new = SparkSession.getActiveSession() is None
    if is_new and "PYSPARK_GATEWAY_PORT" not in os.environ:
        _launch(name, settings, log, libraries, short_job)
    spark = SparkSession.builder.getOrCreate()
    for key, value in REQUIRED_CONF.items():
        spark.conf.set(key, value)
    if "s3" in libraries:
        s3.share_access(spark)
    if is_new and not is_local(str(spark.sparkContext.master)):
        await_executors(spark)
    size_shuffles(spark, settings, rows=0)
    return spark


def size_shuffles(spark: SparkSession, settings: SparkSettings, rows: int) -> None:
    """Whole waves of tasks, each with few enough rows for a Python worker to hold."""
    wave = cores(spark)
    waves = max(1, -(-rows // (wave * ROWS_PER_TASK)))
    spark.conf.set("spark.sql.shuffle.partitions", str(settings.partitions or wave * waves))


def _launch(
    name: str, settings: SparkSettings, log: Path, libraries: Collection[Library], short_job: bool
) -> None:
    check_installation()
    master = settings.master or os.environ.get("EVENHAND_SPARK_MASTER") or "local[*]"
    values = spark_conf(settings, master, libraries, short_job)
    os.environ.update(launch_environment(master, libraries))
    conf = SparkConf().setAll(list(values.items())).setMaster(master).setAppName(name)
    if log.is_relative_to(local_home()):
        create_home()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        try:
            # An internal name: PySpark has no public way to send its JVM's output elsewhere.
            gateway = launch_gateway(conf, popen_kwargs={"stdout": output, "stderr": output})
        except PySparkRuntimeError:
            raise EvenhandError(f"Spark did not start; its reason is in {log}.") from None
    try:
        # PySpark reads the setting only under spark-submit.
        SparkContext(conf=conf, gateway=gateway).pythonExec = values["spark.pyspark.python"]
    except ValueError:
        # The caller has a context, though no session in this thread, so that one is joined.
        gateway.shutdown()
        gateway.proc.stdin.close()


# Executors that were granted together register within moments of each other.
QUIET_SECONDS = 2.0


def await_executors(spark: SparkSession) -> None:
    """Checks the executors' Python, and waits for them unless the settings give their cores.

    Until one has registered, Spark claims to have two cores, whatever the cluster has.
    """
    context = spark.sparkContext
    _check_python(spark)
    seen = 0
    while not cores_asked_for(spark) and context.defaultParallelism > seen:
        seen = context.defaultParallelism
        time.sleep(QUIET_SECONDS)


def _check_python(spark: SparkSession) -> None:
    context, own = spark.sparkContext, version("evenhand")
    try:
        (theirs,) = context.parallelize(["evenhand"], 1).map(version).collect()
    except (Py4JJavaError, PySparkException) as error:
        problem = root_cause(error).rstrip(".")
    else:
        problem = "" if theirs == own else f"It has Evenhand {theirs}"
    if problem:
        raise EvenhandError(
            f"The executors cannot use the Python {context.pythonExec}. {problem}. Install "
            f"Evenhand {own} on them, under the driver's version of Python, and name that Python "
            "in PYSPARK_PYTHON."
        )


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


# Each call to the JVM waits this long for the importing thread, in place of Python's 5 ms.
SWITCH_SECONDS = 0.0002


def warmed_up(
    start: Callable[[], SparkSession], preload: Callable[[], None], start_workers: bool
) -> SparkSession:
    """Starts Spark and imports libraries at the same time, since each takes seconds.

    Args:
        start: Starts the session.
        preload: Imports what the job will need. It runs in another thread, and its errors are
            ignored, because they occur again, and are explained, where the import is needed.
        start_workers: Whether to start Spark's Python workers in the background too.
    """

    def preload_quietly() -> None:
        with suppress(Exception):
            preload()

    importing = threading.Thread(target=preload_quietly, daemon=True)
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    # Imports make millions of objects that all stay. Looking for garbage among them takes seconds,
    # now and again at the exit.
    gc.disable()
    importing.start()
    try:
        spark = start()
        if start_workers:
            threading.Thread(target=_start_workers, args=(spark,), daemon=True).start()
        return spark
    finally:
        importing.join()
        sys.setswitchinterval(usual_interval)
        gc.freeze()
        gc.enable()


def _start_workers(spark: SparkSession) -> None:
    """Runs an empty Python task. It has one core, and the first stages go ahead on the others."""
    with suppress(Exception):
        sum_blocks(spark.range(1, numPartitions=1), lambda block: {})
