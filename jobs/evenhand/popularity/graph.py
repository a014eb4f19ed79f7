"""The graph of consecutive items."""

import pickle
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.ragged import Array, Ragged

# A task adds up its steps whenever it has this many, so that it never holds many more.
CHUNK_STEPS = 10_000_000


def subgraphs(timelines: DataFrame, items: int) -> DataFrame:
    """The steps of each stretch of the timelines, counted and packed for `subgraphs_in`."""

    def count(blocks: Iterator[Block]) -> Iterator[Columns]:
        waiting: list[Array] = []
        for block in blocks:
            waiting.append(transitions(block.ragged("items"), items))
            if sum(map(len, waiting)) >= CHUNK_STEPS:
                yield _packed(waiting, items)
                waiting = []
        yield from [_packed(waiting, items)] if waiting else []

    return map_partitions(timelines, count, "subgraph binary")


def subgraphs_in(blocks: Iterator[Block]) -> Iterator[sparse.csr_array]:
    """Sources × targets: how often users went from one to the other."""
    return (pickle.loads(x.as_buffer()) for block in blocks for x in block.batch["subgraph"])


def edges(subgraphs: DataFrame) -> DataFrame:
    """`src`, `dst` and `weight`, the number of times that users went from one to the other."""

    def rows(blocks: Iterator[Block]) -> Iterator[Columns]:
        for steps in map(sparse.coo_array, subgraphs_in(blocks)):
            yield {"src": steps.row, "dst": steps.col, "weight": steps.data}

    counted = map_partitions(subgraphs, rows, "src int, dst int, weight int")
    # Each task has added up its own, so Spark need not do that again before the shuffle.
    return counted.repartition("src").groupBy("src", "dst").agg(F.sum("weight").alias("weight"))


def transitions(paths: Ragged, items: int) -> Array:
    """Each step of a user from one item to another, as source × `items` + target."""
    source, target = paths.values[:-1], paths.values[1:]
    is_step = source != target
    starts = paths.offsets[(paths.offsets > 0) & (paths.offsets < len(paths.values))]
    is_step[starts - 1] = False
    # Numbers of 32 bits sort twice as fast.
    kind = np.uint32 if items**2 < 2**32 else np.uint64
    return np.asarray(source[is_step].astype(kind) * kind(items) + target[is_step].astype(kind))


def _packed(steps: list[Array], items: int) -> Columns:
    distinct, counts = np.unique(np.concatenate(steps), return_counts=True)
    offsets = np.searchsorted(distinct, np.arange(items + 1).astype(distinct.dtype) * items)
    parts = (counts, distinct % items, offsets)
    matrix = sparse.csr_array(tuple(part.astype(np.int32) for part in parts), (items, items))
    return {"subgraph": pa.array([pickle.dumps(matrix)])}
