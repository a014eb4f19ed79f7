"""Starts the Spark session of a command, or joins the one that `spark-submit` made."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from evenhand.config.pipeline import SparkSettings
from evenhand.errors import EvenhandError
from evenhand.home import create_home, local_home
from evenhand.spark import s3
from evenhand.spark.conf import REQUIRED_CONF, launch_environment, spark_conf
from evenhand.spark.executors import await_executors
from evenhand.spark.installation import check_installation
from evenhand.spark.tasks import cores, is_local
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
