"""How many tasks and threads a job can use."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Sites write a huge number for "no limit".
MOST_CORES = 2_000


def is_local(master: str) -> bool:
    return master == "local" or master.startswith("local[")


def cores(spark: SparkSession) -> int:
    """The cores that the session has, or has asked for and may yet be given."""
    return max(spark.sparkContext.defaultParallelism, cores_asked_for(spark))


def cores_asked_for(spark: SparkSession) -> int:
    """The cores that the settings ask for, or 0 if the session takes whatever there is."""
    context = spark.sparkContext
    if is_local(str(context.master)):
        return 0
    setting = context.getConf().get
    executors = setting("spark.executor.instances", "0")
    if setting("spark.dynamicAllocation.enabled", "false").lower() == "true":
        executors = setting("spark.dynamicAllocation.maxExecutors", executors)
    by_executor = int(executors) * int(setting("spark.executor.cores", "1"))
    asked = int(setting("spark.cores.max", "0")) or by_executor
    return min(asked, MOST_CORES) // int(setting("spark.task.cpus", "1"))


def partitions(spark: SparkSession) -> int:
    """A shuffle's partitions: as set, or else one a core, since Spark's own 200 suit few jobs."""
    chosen = spark.conf.get("spark.sql.shuffle.partitions", None)
    return int(chosen) if chosen else cores(spark)


def single_task_threads(spark: SparkSession) -> int:
    """The cores that a task may use when it is the only one of its job."""
    context = spark.sparkContext
    if is_local(str(context.master)):
        return context.defaultParallelism
    return int(context.getConf().get("spark.task.cpus", "1"))
