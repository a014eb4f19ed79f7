"""The Spark settings that Evenhand runs with, for a session or for `spark-submit`."""

import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from evenhand.spark import s3
from evenhand.spark.class_archive import archive_options
from evenhand.spark.installation import site_defaults
from evenhand.spark.jars import jars_for
from evenhand.spark.scratch import private_local_dirs, private_scratch
from evenhand.spark.settings import SparkSettings
from evenhand.spark.tasks import is_local
from evenhand.spark.versions import Library

# Results depend on these, so they win over the cluster's defaults and the user's.
REQUIRED_CONF = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.execution.arrow.useLargeVarTypes": "false",
}

TUNED = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.daemon.module": "evenhand.spark.daemon",
    # Spark 4 would otherwise walk the Python stack, and call the JVM, for each column it makes.
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryoserializer.buffer.max": "1g",
    "spark.driver.maxResultSize": "0",
    # Spark would also broadcast tables with a row for each user. Those of items are marked.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    # Item numbers pack into two bytes, and a Python worker holds a partition whole.
    "spark.sql.files.maxPartitionBytes": "32m",
    # Memory that NumPy frees is kept for its next array: fresh pages cost more than filling them.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Factors are noise to a compressor.
    "spark.broadcast.compress": "false",
}
DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
DELTA_CATALOGUE = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
# Where a container finds its own limit, under cgroup version 2 and version 1.
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# What a Python worker is given beside an executor's heap, where YARN or Kubernetes sets a limit.
WORKER_MIB = 1024
OVERHEAD_SETTINGS = {
    f"spark.executor.{name}"
    for name in ("memoryOverhead", "memoryOverheadFactor", "minMemoryOverhead", "pyspark.memory")
} | {"spark.kubernetes.memoryOverheadFactor", "spark.yarn.executor.memoryOverhead"}
JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "SPARK_SUBMIT_OPTS")


def spark_conf(
    settings: SparkSettings,
    master: str,
    libraries: Collection[Library] = (),
    short_job: bool = False,
) -> dict[str, str]:
    """All the settings to start Spark with: Evenhand's, the user's and the libraries'.

    A `brief` job is over before the JVM's optimising compiler has repaid its own time.
    """
    own = {key: str(value) for key, value in settings.conf.items()}
    chosen = site_defaults() | own
    threads = chosen.get("spark.task.cpus", "1")
    conf = TUNED | {
        f"spark.executorEnv.{library}_NUM_THREADS": threads
        for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")
    }
    conf["spark.driver.memory"] = chosen.get("spark.driver.memory", f"{_heap_mib()}m")
    # Else spark-submit would start the driver with the executors' Python, which may not be here.
    conf["spark.pyspark.driver.python"] = sys.executable
    conf["spark.pyspark.python"] = _executor_python(chosen, master)
    if is_local(master):
        own["spark.driver.defaultJavaOptions"] = _local_java_options(chosen, short_job)
        conf |= {
            # Delta would read a table's log in 50 tasks, however few the cores.
            "spark.databricks.delta.snapshotPartitions": "2",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
        }
        if local_dirs := chosen.get("spark.local.dir"):
            own["spark.local.dir"] = private_local_dirs(local_dirs)
    elif master.startswith(("yarn", "k8s")) and not OVERHEAD_SETTINGS & chosen.keys():
        conf["spark.executor.memoryOverhead"] = f"{_overhead_mib(chosen)}m"
    return conf | own | _for_libraries(libraries, chosen) | REQUIRED_CONF


def launch_environment(master: str, libraries: Collection[Library]) -> dict[str, str]:
    """The variables that Spark's JVM must start with, beside those of this process."""
    variables = {}
    if is_local(master):
        variables["SPARK_LOCAL_IP"] = os.environ.get("SPARK_LOCAL_IP", "127.0.0.1")
        if local_dirs := os.environ.get("SPARK_LOCAL_DIRS"):
            variables["SPARK_LOCAL_DIRS"] = private_local_dirs(local_dirs)
    return variables | (s3.profile_credentials() if "s3" in libraries else {})


def _local_java_options(chosen: dict[str, str], short_job: bool) -> str:
    """Our options for the JVM, followed by those of the user or the site, which so win."""
    theirs = chosen.get("spark.driver.defaultJavaOptions", "")
    elsewhere = [chosen.get("spark.driver.extraJavaOptions"), *map(os.environ.get, JAVA_VARIABLES)]
    # The JVM does not start if it is given two garbage collectors.
    has_collector = re.search(r"-XX:\+Use\w+GC\b", " ".join(filter(None, [theirs, *elsewhere])))
    options = [] if has_collector else ["-XX:+UseParallelGC"]
    options += [f'"-Djava.io.tmpdir={private_scratch()}"', *archive_options()]
    options += ["-XX:TieredStopAtLevel=1"] if short_job else []
    return " ".join([*options, theirs]).strip()


def _overhead_mib(chosen: dict[str, str]) -> int:
    """Spark's own allowance, which is for the JVM alone, plus that of the Python workers."""
    heap = re.match(r"(\d*)\s*([kmgt]?)", chosen.get("spark.executor.memory", "1g").lower())
    assert heap
    heap_mib = int(heap[1] or 0) * 1024 ** ("kmgt".index(heap[2] or "m") - 1)
    workers = int(chosen.get("spark.executor.cores", 1)) // int(chosen.get("spark.task.cpus", 1))
    return max(384, int(heap_mib / 10)) + workers * WORKER_MIB


def _executor_python(chosen: dict[str, str], master: str) -> str:
    """PYSPARK_PYTHON is a path on a cluster's machines, and says nothing about this one."""
    named = chosen.get("spark.pyspark.python") or os.environ.get("PYSPARK_PYTHON")
    return named if named and not is_local(master) else sys.executable


def _for_libraries(libraries: Collection[Library], chosen: dict[str, str]) -> dict[str, str]:
    """Adds to the lists that the user or the site has `chosen`."""

    def extended(key: str, *more: str) -> dict[str, str]:
        entries = filter(None, [*chosen.get(key, "").split(","), *more])
        return {key: ",".join(dict.fromkeys(entries))} if more else {}

    present = chosen.get("spark.jars", "") + chosen.get("spark.jars.packages", "")
    conf = extended("spark.jars", *(jar.as_uri() for jar in jars_for(libraries, present)))
    if "delta" in libraries:
        conf |= extended("spark.sql.extensions", DELTA_EXTENSION)
        key = "spark.sql.catalog.spark_catalog"
        conf[key] = chosen.get(key, DELTA_CATALOGUE)
    if {"delta", "iceberg"} & set(libraries) and "spark.sql.warehouse.dir" not in chosen:
        # Nothing is written there, but Spark would make the folder where the command is run.
        conf["spark.sql.warehouse.dir"] = (private_scratch() / "warehouse").as_uri()
    return conf


def _heap_mib() -> int:
    """A quarter of the memory: the rest is for Python, which does the arithmetic."""
    limits = [int(psutil.virtual_memory().total)]
    for file in MEMORY_LIMITS:
        # The file says "max" if there is no limit.
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return max(1024, min(limits) // 4 >> 20)
