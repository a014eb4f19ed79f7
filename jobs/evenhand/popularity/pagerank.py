"""PageRank, Eq. 1 of Machado et al. (2024), scaled to sum to 1.

It runs on GraphFrames' Pregel API. GraphFrames' own `pageRank` ignores weights, cannot resume, and
copies the edges into GraphX and back. A small graph takes the same rounds inside one task.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from graphframes import GraphFrame
from graphframes.lib import Pregel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from evenhand.config.training import PageRank
from evenhand.ragged import Array
from evenhand.spark.blocks import Block, in_one_task, sum_blocks
from evenhand.spark.errors import despite_lost_executors
from evenhand.spark.files import from_pandas
from evenhand.spark.versions import spark_in_use

# Of the ranks divided by the largest, which is what EQNet reads.
TOLERANCE = 1e-4
ROUNDS_PER_CHECK = 8
# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_EDGES = 5_000_000

# At each check, the items' ranks and those of the round before.
Checks = Iterator[tuple[Array, Array]]


def pagerank(edges: DataFrame, items: int, settings: PageRank) -> tuple[Array, int]:
    """The ranks and the number of edges. `edges` has a `weight` for each distinct `src`, `dst`."""
    links = (edges if settings.weighted else edges.withColumn("weight", F.lit(1))).persist()
    damping = settings.damping
    try:
        if not (edge_count := links.count()):
            return np.full(items, 1 / items), 0
        if edge_count <= ONE_TASK_EDGES:
            return in_one_task(links, partial(_ranks_of, items, damping), "src"), edge_count
        return _converged(_on_graphframes(links, items, damping), damping), edge_count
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


def _ranks_of(items: int, damping: float, links: Block) -> Array:
    return _converged(_in_memory(links, items, damping), damping)


def _in_memory(links: Block, items: int, damping: float) -> Checks:
    source, weight = links["src"], links["weight"]
    shares = weight / np.bincount(source, weight)[source]
    passing = sparse.csr_array((shares, (links["dst"], source)), (items, items))
    ranks = np.ones(items)
    while True:
        for _ in range(ROUNDS_PER_CHECK):
            earlier, ranks = ranks, 1 - damping + damping * (passing @ ranks)
        yield ranks, earlier


def _on_graphframes(links: DataFrame, items: int, damping: float) -> Checks:
    """The driver keeps the ranks between checks, so a lost executor costs only the rounds since."""
    out = sum_blocks(links, lambda x: {"out": np.bincount(x["src"], x["weight"], items)})["out"]
    ranks = np.ones(items)
    while True:
        start = pd.DataFrame({"id": np.arange(items, dtype=np.int32), "out": out, "start": ranks})
        vertices = from_pandas(links.sparkSession, start, "id int, out double, start double")
        ranks, earlier = despite_lost_executors(partial(_rounds, vertices, links, damping))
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
