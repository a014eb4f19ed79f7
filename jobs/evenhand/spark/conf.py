"""The settings and variables that Spark starts with, in a session or under `spark-submit`.

Later ones win: the site's `spark-defaults.conf`, `DEFAULT_CONF`, the pipeline's `spark.conf`, and
`REQUIRED_CONF`. So a site's values for the keys of `DEFAULT_CONF` are ignored: set those in
`spark.conf`. A site's own heap size, JVM options, jars and extensions are kept.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from evenhand.errors import EvenhandError
from evenhand.home import private_local_dirs, private_scratch
from evenhand.spark.installation import Library, site_defaults, spark_in_use
from evenhand.spark.jars import jars_for
from evenhand.spark.jvm_startup_cache import startup_cache_options
from evenhand.spark.settings import SparkSettings
from evenhand.spark.tasks import is_local

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


# Results depend on these.
REQUIRED_CONF = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.execution.arrow.useLargeVarTypes": "false",
}

DEFAULT_CONF = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.daemon.module": "evenhand.spark.daemon",
    # Spark 4 would otherwise walk the Python stack, and call the JVM, for each column it makes.
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryoserializer.buffer.max": "1g",
    "spark.driver.maxResultSize": "0",
    # Spark would also broadcast tables with a row for each user. Tables of items get a hint.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    # Past 32 paths, Spark would start a job with a task for each, only to learn their sizes.
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "100000",
    # These files expand many times in memory, and a Python worker holds a whole partition.
    "spark.sql.files.maxPartitionBytes": "32m",
    # Memory that NumPy frees is kept for its next array: fresh pages cost more than filling them.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Factors do not compress.
    "spark.broadcast.compress": "false",
}
DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
DELTA_CATALOG = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
# Where a container finds its own limit, under cgroup version 2 and version 1.
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# What a Python worker is given beside an executor's heap, where YARN or Kubernetes sets a limit.
WORKER_MIB = 1024
OVERHEAD_SETTINGS = {
    f"spark.executor.{name}"
    for name in ("memoryOverhead", "memoryOverheadFactor", "minMemoryOverhead", "pyspark.memory")
} | {"spark.kubernetes.memoryOverheadFactor", "spark.yarn.executor.memoryOverhead"}
JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "SPARK_SUBMIT_OPTS")
AWS_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
# What boto3 calls the roles that each machine or pod has of its own, and keeps renewing.
AWS_ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")


def spark_conf(
    settings: SparkSettings,
    master: str,
    libraries: Collection[Library] = (),
    short_job: bool = False,
) -> dict[str, str]:
    """Returns all the settings to start Spark with.

    Args:
        settings: The pipeline's section `spark`.
        master: The master that will be used, wherever it was named.
        libraries: What the job needs besides Spark. Missing jars are fetched.
        short_job: Whether the job will be over before the JVM's optimising compiler pays off.
    """
    # These win over the defaults: the pipeline's settings, and two that are extended below.
    overrides = {key: str(value) for key, value in settings.conf.items()}
    configured = site_defaults() | overrides
    threads = configured.get("spark.task.cpus", "1")
    conf = DEFAULT_CONF | {
        f"spark.executorEnv.{library}_NUM_THREADS": threads
        for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")
    }
    conf["spark.driver.memory"] = configured.get("spark.driver.memory", f"{_heap_mib()}m")
    # Otherwise spark-submit would start the driver with the executors' Python.
    conf["spark.pyspark.driver.python"] = sys.executable
    conf["spark.pyspark.python"] = _executor_python(configured, master)
    if is_local(master):
        overrides["spark.driver.defaultJavaOptions"] = _local_java_options(configured, short_job)
        conf |= {
            # Delta would read a table's log in 50 tasks, however few the cores.
            "spark.databricks.delta.snapshotPartitions": "2",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
        }
        if local_dirs := configured.get("spark.local.dir"):
            overrides["spark.local.dir"] = private_local_dirs(local_dirs)
    elif master.startswith(("yarn", "k8s")) and not OVERHEAD_SETTINGS & configured.keys():
        conf["spark.executor.memoryOverhead"] = f"{_overhead_mib(configured)}m"
    return conf | overrides | _library_conf(libraries, configured) | REQUIRED_CONF


def launch_environment(master: str, libraries: Collection[Library]) -> dict[str, str]:
    """Returns the variables that Spark's JVM must start with, beside those of this process."""
    variables = {}
    if is_local(master):
        variables["SPARK_LOCAL_IP"] = os.environ.get("SPARK_LOCAL_IP", "127.0.0.1")
        if local_dirs := os.environ.get("SPARK_LOCAL_DIRS"):
            variables["SPARK_LOCAL_DIRS"] = private_local_dirs(local_dirs)
    return variables | (profile_credentials() if "s3" in libraries else {})


def profile_credentials() -> dict[str, str]:
    """Returns the AWS keys of a profile or single sign-on as variables. Hadoop reads neither."""
    if "AWS_ACCESS_KEY_ID" in os.environ:
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        credentials = boto3.Session().get_credentials()
        if credentials is None or credentials.method in AWS_ROLES:
            return {}
        keys = credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise EvenhandError(f"AWS gave no keys for S3: {str(error).rstrip('.')}.") from None
    named = zip(AWS_VARIABLES[2:], (keys.access_key, keys.secret_key, keys.token), strict=True)
    return {name: value for name, value in named if value}


def share_s3_access(spark: SparkSession) -> None:
    """Gives Hadoop and the executors the driver's endpoint and keys.

    The variables travel with each task, so they are on no command line and in no setting.
    Spark itself hands the keys to Hadoop. Without keys, each machine uses its own role.
    """
    variables = {name: os.environ[name] for name in AWS_VARIABLES if os.environ.get(name)}
    spark.sparkContext.environment.update(variables)
    # On AWS itself no region is set, since Hadoop then asks for that of each bucket.
    if endpoint := variables.get("AWS_ENDPOINT_URL"):
        spark.conf.set("fs.s3a.endpoint", endpoint)
        spark.conf.set("fs.s3a.endpoint.region", variables.get("AWS_REGION", "us-east-1"))
        spark.conf.set("fs.s3a.path.style.access", "true")
    kind = "Temporary" if "AWS_SESSION_TOKEN" in variables else "Simple"
    with_keys = f"org.apache.hadoop.fs.s3a.{kind}AWSCredentialsProvider"
    key = "fs.s3a.aws.credentials.provider"
    if "AWS_ACCESS_KEY_ID" in variables:
        spark.conf.set(key, with_keys)
    elif not spark.sparkContext.getConf().contains(f"spark.hadoop.{key}"):
        spark.conf.set(key, spark_in_use().aws_credentials_provider)


def _local_java_options(configured: dict[str, str], short_job: bool) -> str:
    """Returns our options for the JVM, followed by the user's or the site's, so that those win."""
    configured_options = configured.get("spark.driver.defaultJavaOptions", "")
    elsewhere = [
        configured.get("spark.driver.extraJavaOptions"),
        *map(os.environ.get, JAVA_VARIABLES),
    ]
    # The JVM does not start if it is given two garbage collectors.
    all_options = " ".join(filter(None, [configured_options, *elsewhere]))
    has_collector = re.search(r"-XX:\+Use\w+GC\b", all_options)
    options = [] if has_collector else ["-XX:+UseParallelGC"]
    options += [f'"-Djava.io.tmpdir={private_scratch()}"', *startup_cache_options()]
    options += ["-XX:TieredStopAtLevel=1"] if short_job else []
    return " ".join([*options, configured_options]).strip()


def _overhead_mib(configured: dict[str, str]) -> int:
    """Returns Spark's default overhead, which is for the JVM alone, plus the Python workers'."""
    heap = re.match(r"(\d*)\s*([kmgt]?)", configured.get("spark.executor.memory", "1g").lower())
    assert heap
    heap_mib = int(heap[1] or 0) * 1024 ** ("kmgt".index(heap[2] or "m") - 1)
    executor_cores = int(configured.get("spark.executor.cores", 1))
    workers = executor_cores // int(configured.get("spark.task.cpus", 1))
    return max(384, int(heap_mib / 10)) + workers * WORKER_MIB


def _executor_python(configured: dict[str, str], master: str) -> str:
    """Returns the executors' Python. Local mode ignores PYSPARK_PYTHON, a cluster's path."""
    named = configured.get("spark.pyspark.python") or os.environ.get("PYSPARK_PYTHON")
    return named if named and not is_local(master) else sys.executable


def _library_conf(libraries: Collection[Library], configured: dict[str, str]) -> dict[str, str]:
    """Returns the libraries' settings, added to those that are `configured` already."""

    def extended(key: str, *more: str) -> dict[str, str]:
        entries = filter(None, [*configured.get(key, "").split(","), *more])
        return {key: ",".join(dict.fromkeys(entries))} if more else {}

    present = configured.get("spark.jars", "") + configured.get("spark.jars.packages", "")
    conf = extended("spark.jars", *(jar.as_uri() for jar in jars_for(libraries, present)))
    if "delta" in libraries:
        conf |= extended("spark.sql.extensions", DELTA_EXTENSION)
        key = "spark.sql.catalog.spark_catalog"
        conf[key] = configured.get(key, DELTA_CATALOG)
    if {"delta", "iceberg"} & set(libraries) and "spark.sql.warehouse.dir" not in configured:
        # Nothing is written there, but Spark would make the folder where the command is run.
        conf["spark.sql.warehouse.dir"] = (private_scratch() / "warehouse").as_uri()
    return conf


def _heap_mib() -> int:
    """Returns a quarter of the memory: the rest is for Python, which does the arithmetic."""
    limits = [int(psutil.virtual_memory().total)]
    for file in MEMORY_LIMITS:
        # The file says "max" if there is no limit.
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return max(1024, min(limits) // 4 >> 20)
