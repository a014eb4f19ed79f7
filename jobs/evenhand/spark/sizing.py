"""How many tasks and threads a job can use."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def is_local(master: str) -> bool:
    return master == "local" or master.startswith("local[")


def partitions(spark: SparkSession) -> int:
    """As the session is set, or else one for each core: Spark's own 200 suit few jobs."""
    chosen = spark.conf.get("spark.sql.shuffle.partitions", None)
    return int(chosen) if chosen else spark.sparkContext.defaultParallelism


def lone_task_threads(spark: SparkSession) -> int:
    """The cores that a task may use when it is the only one of its job."""
    context = spark.sparkContext
    if is_local(str(context.master)):
        return context.defaultParallelism
    return int(context.getConf().get("spark.task.cpus", "1"))
