"""How many tasks and threads a job can use.

Runs a function on each of a list of tasks, with Spark or without.

Sends rows to the Spark task of our choice.

Brings our own errors back from the executors, and outlasts the loss of one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from evenhand.deferred import F
from evenhand.errors import EvenhandError, InputError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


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


@dataclass(frozen=True)
class Workers:
    """Spark's executors or, without a session, this process."""

    spark: SparkSession | None

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        if not (self.spark and tasks):
            return [function(task) for task in tasks]
        slices = min(len(tasks), 4 * cores(self.spark))
        return self.spark.sparkContext.parallelize(tasks, slices).map(function).collect()


def repartition_by_task(frame: DataFrame, tasks: int) -> DataFrame:
    """Partition t holds exactly the rows whose `task` is t.

    Spark places a row by a hash, which would put tasks 0 and 1 on the same core and leave the other
    idle. So each task travels under a number that is known to hash to its partition.
    """
    if tasks == 1:
        return frame.repartition(1)
    numbers = frame.sparkSession.range(50 * tasks, numPartitions=1)
    placed = numbers.select(F.pmod(F.hash("id"), F.lit(tasks)), "id").collect()
    labels = {row[0]: row[1] for row in placed}
    label = F.array(*(F.lit(labels[task]).cast("long") for task in range(tasks)))[F.col("task")]
    return frame.repartition(tasks, label)


_RAISED = re.compile(r"^evenhand\.\w+\.(?:InputError|OwnCodeError): (.+)", re.MULTILINE)
LOSSES_SURVIVED = 3

T = TypeVar("T")


@contextmanager
def unwrap_task_errors() -> Iterator[None]:
    """Spark buries a task's `InputError` in stack traces. This raises it again by itself."""
    try:
        yield
    except EvenhandError:
        raise
    except Exception as error:
        if found := _RAISED.search(str(error)):
            raise InputError(found[1]) from None
        raise


def retry_on_lost_executor(work: Callable[[], T]) -> T:
    """Does `work` again if an executor took a local checkpoint along, which Spark cannot redo."""
    for _ in range(LOSSES_SURVIVED):
        try:
            return work()
        except Exception as error:
            if not re.search(r"Checkpoint block \w+ not found", str(error)):
                raise
    return work()
