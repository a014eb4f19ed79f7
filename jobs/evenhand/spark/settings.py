"""The Spark settings that Evenhand runs with, for a session or for `spark-submit`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from evenhand.config.pipeline import SparkSettings
from evenhand.spark.scratch import private_scratch
from evenhand.spark.sizing import is_local

# Results depend on these, so they win over the cluster's defaults and the user's.
REQUIRED = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}

TUNED = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.daemon.module": "evenhand.spark.daemon",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryoserializer.buffer.max": "1g",
    "spark.driver.maxResultSize": "0",
    "spark.sql.autoBroadcastJoinThreshold": "64m",
    # Item numbers pack into two bytes, and a Python worker holds a partition whole.
    "spark.sql.files.maxPartitionBytes": "32m",
    # Factors are noise to a compressor.
    "spark.broadcast.compress": "false",
}


def spark_conf(settings: SparkSettings, master: str, brief: bool) -> dict[str, str]:
    """A `brief` job is over before the JVM's optimising compiler has repaid its own time."""
    own = {key: str(value) for key, value in settings.conf.items()}
    threads = own.get("spark.task.cpus", "1")
    conf = TUNED | {
        f"spark.executorEnv.{library}_NUM_THREADS": threads
        for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")
    }
    if is_local(master):
        options = ["-XX:+UseParallelGC", f'"-Djava.io.tmpdir={private_scratch()}"']
        options += ["-XX:TieredStopAtLevel=1"] if brief else []
        conf |= {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.memory": f"{_local_heap_mib()}m",
            "spark.driver.defaultJavaOptions": " ".join(options),
            "spark.pyspark.python": os.environ.get("PYSPARK_PYTHON", sys.executable),
        }
    return conf | own | REQUIRED


def with_jars(conf: dict[str, str], jars: Sequence[Path]) -> dict[str, str]:
    listed = ",".join(filter(None, [*(jar.as_uri() for jar in jars), conf.get("spark.jars")]))
    return conf | {"spark.jars": listed} if listed else conf


def _local_heap_mib() -> int:
    """A quarter of the machine: the rest is for the Python workers, which do the arithmetic."""
    return max(1024, int(psutil.virtual_memory().total) // 4 >> 20)
