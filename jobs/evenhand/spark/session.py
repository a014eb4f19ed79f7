"""Starts the Spark session of a command, or joins the one that `spark-submit` made."""

import gc
import logging
import math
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
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.conf import REQUIRED_CONF, launch_environment, share_s3_access, spark_conf
from evenhand.spark.installation import Library, check_installation
from evenhand.spark.settings import SparkSettings
from evenhand.spark.tasks import cores, cores_asked_for, is_local

# A Python worker holds a partition of so many events in memory.
ROWS_PER_TASK = 5_000_000
# Executors that were granted together register within moments of each other.
EXECUTOR_WAIT_SECONDS = 2.0
PROGRESS_SECONDS = 15.0
# While another thread imports, each call to the JVM waits this long for the GIL, and not 5 ms.
SWITCH_SECONDS = 0.0002


def start_spark(
    name: str,
    settings: SparkSettings,
    log: Path,
    libraries: Collection[Library] = (),
    short_job: bool = False,
) -> SparkSession:
    """Starts or joins a session, and applies the settings that results depend on.

    Args:
        name: The application's name.
        settings: The pipeline's section `spark`.
        log: The file for all that a new JVM and its Python workers print.
        libraries: What the job needs besides Spark.
        short_job: Whether the job will be over before the JVM's optimising compiler pays off.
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
        share_s3_access(spark)
    if is_new and not is_local(str(spark.sparkContext.master)):
        _await_executors(spark)
    size_shuffles(spark, settings, rows=0)
    return spark


def start_while_importing(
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


def size_shuffles(spark: SparkSession, settings: SparkSettings, rows: int) -> None:
    """Sets the shuffle partitions to a multiple of the cores that is enough for so many rows."""
    core_count = cores(spark)
    enough = core_count * max(1, math.ceil(rows / (core_count * ROWS_PER_TASK)))
    spark.conf.set("spark.sql.shuffle.partitions", str(settings.partitions or enough))


@contextmanager
def report_progress(spark: SparkSession, say: Callable[[str], None]) -> Iterator[None]:
    """Calls `say` with a line on Spark's progress every 15 seconds, until the block ends."""
    started, ended = time.monotonic(), threading.Event()

    def watch() -> None:
        # If the JVM has died, the work itself reports that.
        with suppress(Py4JError, OSError):
            while not ended.wait(PROGRESS_SECONDS):
                minutes, seconds = divmod(int(time.monotonic() - started), 60)
                say(f"{minutes}:{seconds:02}{_describe_tasks(spark)}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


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
        # PySpark reads that setting only under spark-submit. Its other way, PYSPARK_PYTHON, would
        # overwrite the variable of a notebook that later starts a session on a cluster.
        SparkContext(conf=conf, gateway=gateway).pythonExec = values["spark.pyspark.python"]
    except ValueError:
        # The caller has a context, though no session in this thread, so that one is joined.
        gateway.shutdown()
        gateway.proc.stdin.close()


def _await_executors(spark: SparkSession) -> None:
    """Checks the executors' Python, and waits for them unless the settings give their cores.

    Until one has registered, Spark claims to have two cores, whatever the cluster has.
    """
    context = spark.sparkContext
    _check_executor_python(spark)
    seen = 0
    while not cores_asked_for(spark) and context.defaultParallelism > seen:
        seen = context.defaultParallelism
        time.sleep(EXECUTOR_WAIT_SECONDS)


def _check_executor_python(spark: SparkSession) -> None:
    context, driver_version = spark.sparkContext, version("evenhand")
    try:
        (executor_version,) = context.parallelize(["evenhand"], 1).map(version).collect()
    except (Py4JJavaError, PySparkException) as error:
        problem = root_cause(error).rstrip(".")
    else:
        problem = (
            "" if executor_version == driver_version else f"It has Evenhand {executor_version}"
        )
    if problem:
        raise EvenhandError(
            f"The executors cannot use the Python {context.pythonExec}. {problem}. Install "
            f"Evenhand {driver_version} on them, under the driver's version of Python, and name "
            "that Python in PYSPARK_PYTHON."
        )


def _start_workers(spark: SparkSession) -> None:
    """Runs an empty Python task. It takes one core, and the first stages go ahead on the others."""
    with suppress(Exception):
        sum_blocks(spark.range(1, numPartitions=1), lambda block: {})


def _describe_tasks(spark: SparkSession) -> str:
    tracker = spark.sparkContext.statusTracker()
    jobs = [job for job in map(tracker.getJobInfo, tracker.getActiveJobsIds()) if job]
    stages = [stage for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()) if stage]
    if not (jobs and stages):
        return ""
    done = sum(stage.numCompletedTasks for stage in stages)
    total = sum(stage.numTasks for stage in stages)
    return f", Spark job {max(job.jobId for job in jobs)}: {done} of {total} tasks done"
