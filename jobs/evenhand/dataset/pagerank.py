"""PageRank on the graph of users' consecutive items: Eq. 1 of Machado et al. (2024), summing to 1.

It runs on GraphFrames' Pregel API, because GraphFrames' own `pageRank` ignores weights, cannot
resume, and copies the edges into GraphX and back. A small graph takes the same rounds inside one
task. The graph has no self-loops, and items without edges are kept.
"""

import operator
import pickle
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import pandas as pd
import pyarrow as pa
from graphframes import GraphFrame
from graphframes.lib import Pregel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from evenhand.dataset.settings import PageRank
from evenhand.limits import MAX_TASK_ROWS
from evenhand.spark.blocks import Block, Columns, map_partitions, sum_blocks
from evenhand.spark.installation import spark_in_use
from evenhand.spark.parquet import from_pandas
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import retry_on_lost_executor, single_task_threads

# How near to convergence the ranks get, when divided by the largest, as EQNet reads them.
TOLERANCE = 1e-4
ROUNDS_PER_CHECK = 8
# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_EVENTS_PER_THREAD = 50_000_000
# A task adds up its steps whenever it has this many, so that it never holds many more.
CHUNK_STEPS = 10_000_000
# At each check, the items' ranks and those of the round before.
Checks = Iterator[tuple[Array, Array]]


def pagerank(
    timelines: DataFrame, items: int, events: int, settings: PageRank
) -> tuple[Array, int]:
    """Returns each item's rank, and the number of edges.

    Args:
        timelines: Each user's `items`, in order, as `counted_timelines` gives them.
        items: The number of items.
        events: The number of events in the timelines, which decides where the rounds run.
        settings: The section `popularity.pagerank`.
    """
    parts, spark = _count_subgraphs(timelines, items), timelines.sparkSession
    without_edges = np.full(items, 1 / items), 0
    if events <= min(ONE_TASK_EVENTS_PER_THREAD * single_task_threads(spark), MAX_TASK_ROWS):
        # The shuffle lets all cores count the steps, before one task adds them up.
        ranked = map_partitions(
            parts.repartition(1), partial(_in_one_task, settings), "ranks binary"
        )
        return next((pickle.loads(row[0]) for row in ranked.collect()), without_edges)
    links = _edges(parts)
    links = (links if settings.weighted else links.withColumn("weight", F.lit(1))).persist()
    try:
        if not (edge_count := links.count()):
            return without_edges
        checks = _on_graphframes(links, items, settings.damping)
        return _converged(checks, settings.damping), edge_count
    finally:
        links.unpersist()


def _converged(checks: Checks, damping: float) -> Array:
    while True:
        ranks, earlier = next(checks)
        # Changes shrink by `damping` a round at worst, which bounds the sum of those to come.
        change = np.abs(ranks / ranks.max() - earlier / earlier.max()).max()
        if change * damping / (1 - damping) <= TOLERANCE:
            # Rank leaks at items with no way out. Rescaling is the same as spreading it evenly.
            return np.asarray(ranks / ranks.sum())


def _in_one_task(settings: PageRank, blocks: Iterator[Block]) -> Iterator[Columns]:
    sums: list[sparse.csr_array] = []
    for steps in _read_subgraphs(blocks):
        # Adding matrices of like size goes over each edge only a few times.
        while sums and sums[-1].nnz <= 2 * steps.nnz:
            steps = steps + sums.pop()
        sums.append(steps)
    if sums and (graph := reduce(operator.add, reversed(sums))).nnz:
        sums.clear()
        graph.data = graph.data.astype(float) if settings.weighted else np.ones(graph.nnz)
        ranks = _converged(_in_memory(graph, settings.damping), settings.damping)
        yield {"ranks": pa.array([pickle.dumps((ranks, graph.nnz))])}


def _in_memory(graph: sparse.csr_array, damping: float) -> Checks:
    ranks = np.ones(graph.shape[0])
    out = np.maximum(graph @ ranks, 1)
    while True:
        for _ in range(ROUNDS_PER_CHECK):
            earlier, ranks = ranks, 1 - damping + damping * (graph.T @ (ranks / out))
        yield ranks, earlier


def _on_graphframes(links: DataFrame, items: int, damping: float) -> Checks:
    """The driver keeps the ranks between checks, so a lost executor costs only the rounds since."""
    out = sum_blocks(
        links, lambda block: {"out": np.bincount(block["src"], block["weight"], items)}
    )["out"]
    ranks = np.ones(items)
    while True:
        start = pd.DataFrame({"id": np.arange(items, dtype=np.int32), "out": out, "start": ranks})
        vertices = from_pandas(links.sparkSession, start, "id int, out double, start double")
        ranks, earlier = retry_on_lost_executor(partial(_rounds, vertices, links, damping))
        yield ranks, earlier


def _rounds(vertices: DataFrame, links: DataFrame, damping: float) -> tuple[Array, Array]:
    received = F.coalesce(Pregel.msg(), F.lit(0.0))
    pregel = GraphFrame(vertices, links).pregel
    if spark_in_use().names_edge_columns:
        pregel = pregel.required_edge_columns("weight")
    ranked = (
        pregel.setMaxIter(ROUNDS_PER_CHECK)
        .setUseLocalCheckpoints(True)
        .withVertexColumn("rank", F.col("start"), 1 - damping + damping * received)
        .withVertexColumn("earlier", F.col("start"), F.col("rank"))
        .sendMsgToDst(Pregel.src("rank") / Pregel.src("out") * Pregel.edge("weight"))
        .aggMsgs(F.sum(Pregel.msg()))
        .run()
    )
    try:
        _, ranks, earlier = np.array(sorted(ranked.select("id", "rank", "earlier").collect())).T
        return ranks, earlier
    finally:
        ranked.unpersist()


def _count_subgraphs(timelines: DataFrame, items: int) -> DataFrame:
    """Counts the transitions in each chunk of the timelines, as one pickled matrix a row."""

    def count(blocks: Iterator[Block]) -> Iterator[Columns]:
        waiting: list[Array] = []
        for block in blocks:
            waiting.append(transitions(block.ragged("items"), items))
            if sum(map(len, waiting)) >= CHUNK_STEPS:
                yield _pack_subgraph(waiting, items)
                waiting = []
        if waiting:
            yield _pack_subgraph(waiting, items)

    return map_partitions(timelines, count, "subgraph binary")


def transitions(paths: Ragged, items: int) -> Array:
    """Returns each step of a user from one item to another, as source × `items` + target."""
    source, target = paths.values[:-1], paths.values[1:]
    is_step = source != target
    starts = paths.offsets[(paths.offsets > 0) & (paths.offsets < len(paths.values))]
    is_step[starts - 1] = False
    # Numbers of 32 bits sort twice as fast.
    kind = np.uint32 if items**2 < 2**32 else np.uint64
    return np.asarray(source[is_step].astype(kind) * kind(items) + target[is_step].astype(kind))


def _pack_subgraph(steps: list[Array], items: int) -> Columns:
    distinct, counts = np.unique(np.concatenate(steps), return_counts=True)
    offsets = np.searchsorted(distinct, np.arange(items + 1).astype(distinct.dtype) * items)
    parts = (counts, distinct % items, offsets)
    matrix = sparse.csr_array(tuple(part.astype(np.int32) for part in parts), (items, items))
    return {"subgraph": pa.array([pickle.dumps(matrix)])}


def _read_subgraphs(blocks: Iterator[Block]) -> Iterator[sparse.csr_array]:
    """Unpickles the matrices of sources × targets: how often users went from one to the other."""
    return (pickle.loads(cell.as_buffer()) for block in blocks for cell in block.batch["subgraph"])


def _edges(subgraphs: DataFrame) -> DataFrame:
    """Returns `src`, `dst` and `weight`, which is how often users went from one to the other."""

    def rows(blocks: Iterator[Block]) -> Iterator[Columns]:
        for steps in map(sparse.coo_array, _read_subgraphs(blocks)):
            yield {"src": steps.row, "dst": steps.col, "weight": steps.data}

    counted = map_partitions(subgraphs, rows, "src int, dst int, weight int")
    # Each task has added up its own, so Spark need not do that again before the shuffle.
    return counted.repartition("src").groupBy("src", "dst").agg(F.sum("weight").alias("weight"))
