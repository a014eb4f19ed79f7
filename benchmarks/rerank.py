"""EQNet, FA*IR and every metric on a table of candidates, against reading and rewriting it."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.popularity import long_tail
from evenhand.dataset.training import Training
from evenhand.metrics.evaluation import Evaluation
from evenhand.recommend.candidates import candidates_table_name
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.parquet import (
    MemoryTableStore,
    read_folder_in_python,
    read_in_jvm,
    write_in_jvm,
)
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings
from evenhand.storage import Location

ITEMS, DEPTH, HISTORY, K = 20_000, 200, 40, 10
FILE_USERS = 50_000
RECIPE = Recipe(rerank=(EqNet(lambda_=5), Fair(p=0.5)), k=K, depth=DEPTH)
TARGET = 3


def synthetic_catalogue(users: int) -> Catalogue:
    """A catalogue with categories and coordinates, so that no metric is left out."""
    rng = np.random.default_rng(0)
    pop = np.ceil(0.3 * users * np.arange(1, ITEMS + 1) ** -0.7).astype(int)
    items = pd.DataFrame({"users": pop, "events": pop, "popcount": pop, "allowed": True})
    items["tail"] = long_tail(pop, 0.2, "items")
    items["category"] = rng.choice(list("abcdefghi"), ITEMS)
    items["lat"], items["lon"] = rng.normal((35.7, 139.7), 0.1, (ITEMS, 2)).T
    return Catalogue(items, users, ITEMS, items.groupby("category")["events"].sum().to_dict())


def synthetic_candidates(first: int, users: int) -> pa.Table:
    """Each user has distinct items, thinning out down the catalogue. Popular ones score higher."""
    rng, width = np.random.default_rng(first), DEPTH + HISTORY
    edges = np.arange(width + 1) + np.geomspace(1, ITEMS - width, width + 1).astype(int) - 1
    items = rng.integers(edges[:-1], edges[1:], (users, width), np.int32)
    seen = np.arange(width) % (width // HISTORY) == 0
    history, items = items[:, seen], items[:, ~seen]
    scores = rng.random(items.shape, np.float32) * (items + 1).astype(np.float32) ** -0.2
    order = np.argsort(-scores, axis=1)
    ranked = np.take_along_axis(items, order, axis=1)

    def rows(matrix: Array) -> Ragged:
        return Ragged.from_lengths(np.full(users, matrix.shape[1]), matrix.ravel())

    columns = {
        "user": np.arange(first, first + users, dtype=np.int32),
        "history": rows(history),
        "truth": rows(ranked[:, [1, 7, 20, 60, 150]]),
        "items": rows(ranked),
        "scores": rows(np.take_along_axis(scores, order, axis=1)),
        "depth": np.full(users, DEPTH, np.int32),
        "popular": rows(items[:, :K]),
    }
    return pa.table(Block.of(columns).batch)


def write_candidates(target: Location, users: int) -> None:
    for first in range(0, users, FILE_USERS):
        table = synthetic_candidates(first, min(FILE_USERS, users - first))
        (target / f"{first}.parquet").write_table(table)


def rewrite(spark: SparkSession, source: Location, target: Location) -> None:
    write_in_jvm(read_in_jvm(spark, source, schema=tables.CANDIDATES), target)


def rerank_and_measure(spark: SparkSession, source: Location, catalogue: Catalogue) -> Evaluation:
    """Re-ranks and measures as a run does, on a fold that has nothing but these candidates."""
    candidates = read_folder_in_python(spark, source, tables.CANDIDATES)
    training = Training(candidates, catalogue, catalogue.training_users)
    fold = Fold(None, None, training, MemoryTableStore({candidates_table_name(RECIPE): candidates}))
    return measure(step_by_step(RECIPE), fold).evaluation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    users = parser.parse_args().users
    with tempfile.TemporaryDirectory() as scratch:
        folder, catalogue = Location.of(scratch), synthetic_catalogue(users)
        spark = start_spark("rerank benchmark", SparkSettings(), Path(scratch, "spark.log"))
        # A first, small round starts the workers and loads the kernels.
        for size in (1_000, users):
            source = folder / f"candidates-{size}"
            write_candidates(source, size)
            started = time.perf_counter()
            rewrite(spark, source, folder / "copy")
            rewritten = time.perf_counter()
            evaluation = rerank_and_measure(spark, source, catalogue)
            plain, ours = rewritten - started, time.perf_counter() - rewritten
        spark.stop()
    print(f"{evaluation.users:,} users with {DEPTH} candidates each")
    for label, found in evaluation.metrics.items():
        print(
            f"  {label:8} nDCG {found['ndcg']:.4f}, APLT {found['aplt']:.3f}, {len(found)} metrics"
        )
    print(f"Spark reads and rewrites the table: {plain:.1f} s")
    print(f"EQNet, FA*IR and all metrics: {ours:.1f} s")
    print(f"Ratio: {ours / plain:.2f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
