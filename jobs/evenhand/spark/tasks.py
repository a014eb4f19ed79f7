"""Spark's tasks: how many a job can use, how to send work to them, and what to do if one fails."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from evenhand.deferred import F
from evenhand.errors import EvenhandError, InputError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

T = TypeVar("T")

# Sites write a huge number of cores or executors for "no limit".
MAX_CORES = 2_000
LOST_EXECUTOR_RETRIES = 3
# The last line of a task's traceback, with the class and the message of one of Evenhand's errors.
_ERROR_LINE = re.compile(r"^(evenhand(?:\.\w+)+\.[A-Z]\w*): (.+)", re.MULTILINE)


def is_local(master: str) -> bool:
    return master == "local" or master.startswith("local[")


def cores(spark: SparkSession) -> int:
    """Returns the cores that the session has, or has asked for and may yet be given."""
    return max(spark.sparkContext.defaultParallelism, cores_asked_for(spark))


def cores_asked_for(spark: SparkSession) -> int:
    """Returns the cores that the settings ask for, or 0 if the session takes whatever there is."""
    context = spark.sparkContext
    if is_local(str(context.master)):
        return 0
    setting = context.getConf().get
    executors = setting("spark.executor.instances", "0")
    if setting("spark.dynamicAllocation.enabled", "false").lower() == "true":
        executors = setting("spark.dynamicAllocation.maxExecutors", executors)
    executor_cores = int(executors) * int(setting("spark.executor.cores", "1"))
    asked = int(setting("spark.cores.max", "0")) or executor_cores
    return min(asked, MAX_CORES) // int(setting("spark.task.cpus", "1"))


def partitions(spark: SparkSession) -> int:
    """Returns a shuffle's partitions: as set, or else one a core. Spark's own 200 suit few jobs."""
    chosen = spark.conf.get("spark.sql.shuffle.partitions", None)
    return int(chosen) if chosen else cores(spark)


def single_task_threads(spark: SparkSession) -> int:
    """Returns the threads that a task may use when it is the only one of its job."""
    context = spark.sparkContext
    if is_local(str(context.master)):
        return context.defaultParallelism
    return int(context.getConf().get("spark.task.cpus", "1"))


@dataclass(frozen=True)
class Workers:
    """Runs plain functions on Spark's executors or, without a session, in this process."""

    spark: SparkSession | None

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        """Returns the result of `function` for each of `tasks`, in their order."""
        if not (self.spark and tasks):
            return [function(task) for task in tasks]
        slices = min(len(tasks), 4 * cores(self.spark))
        return self.spark.sparkContext.parallelize(tasks, slices).map(function).collect()


def repartition_by_task(frame: DataFrame, tasks: int) -> DataFrame:
    """Returns the rows in `tasks` partitions, of which number t has those whose `task` is t.

    Spark places a row by a hash, which would put tasks 0 and 1 on the same core and leave the other
    idle. So each task is replaced by a number that is known to hash to its partition.
    """
    if tasks == 1:
        return frame.repartition(1)
    numbers = frame.sparkSession.range(50 * tasks, numPartitions=1)
    placed = numbers.select(F.pmod(F.hash("id"), F.lit(tasks)), "id").collect()
    labels = {row[0]: row[1] for row in placed}
    label = F.array(*(F.lit(labels[task]).cast("long") for task in range(tasks)))[F.col("task")]
    return frame.repartition(tasks, label)


@contextmanager
def unwrap_task_errors() -> Iterator[None]:
    """Raises a task's `InputError` on the driver, without the stack traces that Spark adds."""
    try:
        yield
    except EvenhandError:
        raise
    except Exception as error:
        line = _ERROR_LINE.search(str(error))
        if line and issubclass(resolve_name(line[1]), InputError):
            raise InputError(line[2]) from None
        raise


def retry_on_lost_executor(work: Callable[[], T]) -> T:
    """Does `work` again if a lost executor held a local checkpoint, which Spark cannot redo."""
    for _ in range(LOST_EXECUTOR_RETRIES):
        try:
            return work()
        except Exception as error:
            if not re.search(r"Checkpoint block \w+ not found", str(error)):
                raise
    return work()
