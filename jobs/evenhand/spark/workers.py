"""Runs a function on each of a list of tasks, with Spark or without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evenhand.spark.tasks import cores

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Workers:
    """Spark's executors or, without a session, this process."""

    spark: "SparkSession | None"

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        if not (self.spark and tasks):
            return [function(task) for task in tasks]
        slices = min(len(tasks), 4 * cores(self.spark))
        return self.spark.sparkContext.parallelize(tasks, slices).map(function).collect()
