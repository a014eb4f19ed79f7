"""Spreads a neighbour search over Spark: each task owns some rows and streams past all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from evenhand.deferred import F, sparse
from evenhand.models.base import interaction_matrix
from evenhand.models.solvers.similarity import Nearest, Neighbourhood
from evenhand.models.solvers.tasks import repartition_by_task
from evenhand.spark.blocks import Block, Columns, concatenated, map_partitions
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import partitions

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

MAX_NEIGHBOUR_HISTORY = 10_000
# Bounds a task's heaps, at 12 bytes a neighbour.
NEIGHBOURS_PER_TASK = 10_000_000

# The keys and rows of those that became a neighbour at some point.
Lenders = list[tuple[Array, "sparse.csr_array"]]


def is_person() -> Column:
    """Whether a history is short enough to be a person's, and so may take part in the search.

    A crawler resembles everybody, and its pairs of items grow with the square of its history.
    """
    return F.size("history") <= MAX_NEIGHBOUR_HISTORY


def search(
    rows: DataFrame,
    shape: tuple[int, int],
    settings: Neighbourhood,
    report: Callable[[Nearest, Lenders], Iterable[Columns]],
    schema: str,
    keep_lenders: bool = False,
) -> DataFrame:
    """Finds every row's neighbours, and returns what `report` makes of them in each task.

    `rows` is a sparse matrix laid out like the histories, with `key` for the row's number, and
    `eligible` for whether it may be a neighbour.
    """
    height, width = shape
    tasks = max(partitions(rows.sparkSession), height * settings.neighbours // NEIGHBOURS_PER_TASK)

    def run(blocks: Iterator[Block]) -> Iterable[Columns]:
        leading = []
        for block in blocks:
            leading.append(block)
            if not block["own"][-1]:
                break
        own = concatenated(_only(block, "own") for block in leading)
        if not own:
            return []
        nearest = Nearest(own["key"], interaction_matrix(own, settings.input, width), settings)
        lenders = []
        for block in chain(leading, blocks):
            others = _only(block, "eligible")
            matrix = interaction_matrix(others, settings.input, width)
            chosen = nearest.meet(others["key"], matrix)
            if keep_lenders:
                lenders.append((others["key"][chosen], matrix[chosen]))
        return report(nearest, lenders)

    copies = (
        rows.withColumn("task", F.explode(F.sequence(F.lit(0), F.lit(tasks - 1))))
        .withColumn("own", F.col("key") % tasks == F.col("task"))
        .where(F.col("own") | F.col("eligible"))
    )
    return map_partitions(
        repartition_by_task(copies, tasks).sortWithinPartitions(F.desc("own")), run, schema
    )


def _only(block: Block, flag: str) -> Block:
    return Block(block.batch.filter(block.batch[flag]))
