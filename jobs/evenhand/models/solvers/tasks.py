"""Sends rows to the Spark task of our choice."""

from __future__ import annotations

from typing import TYPE_CHECKING

from evenhand.deferred import F

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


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
