"""Starts the Spark session of a command, or joins the one that `spark-submit` made."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from evenhand.config.pipeline import SparkSettings
from evenhand.errors import EvenhandError
from evenhand.home import create_home, local_home
from evenhand.spark.jars import find_java
from evenhand.spark.settings import REQUIRED, spark_conf, with_jars
from evenhand.spark.sizing import is_local


def start_spark(
    name: str, settings: SparkSettings, log: Path, jars: Sequence[Path] = (), brief: bool = False
) -> SparkSession:
    """All that the JVM and its Python workers print goes to `log`."""
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not submitted and SparkSession.getActiveSession() is None:
        _launch(name, settings, log, jars, brief)
    spark = SparkSession.builder.getOrCreate()
    for key, value in REQUIRED.items():
        spark.conf.set(key, value)
    size_shuffles(spark, settings, rows=0)
    return spark


def size_shuffles(spark: SparkSession, settings: SparkSettings, rows: int) -> None:
    """Whole waves of tasks, each with few enough rows for a Python worker to hold."""
    cores = spark.sparkContext.defaultParallelism
    waves = max(1, -(-rows // (cores * 5_000_000)))
    spark.conf.set("spark.sql.shuffle.partitions", str(settings.partitions or cores * waves))


def _launch(
    name: str, settings: SparkSettings, log: Path, jars: Sequence[Path], brief: bool
) -> None:
    find_java()
    master = settings.master or os.environ.get("EVENHAND_SPARK_MASTER") or "local[*]"
    if is_local(master):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    values = with_jars(spark_conf(settings, master, brief), jars)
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
        SparkContext(conf=conf, gateway=gateway)
    except ValueError:
        # The caller has a context, though no session in this thread, so that one is joined.
        gateway.shutdown()
        gateway.proc.stdin.close()
