"""Training plus top-100 scoring: Evenhand against Spark MLlib and the `implicit` library.

Each contender starts from the same Parquet files of (user, item) pairs and ends with its lists in
Parquet. Before the clock starts it has done the same job on 200 users, so that starting Spark,
importing and compiling count for nobody. If REPLAY_PYTHON names a Python that has
`replay-rec[spark]`, RePlay gets one turn too.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from scipy import sparse

from benchmarks.harness import measure
from evenhand.dataset.histories import build_histories
from evenhand.dataset.numbered_log import build_timelines
from evenhand.dataset.splits import Selection
from evenhand.dataset.stats import build_catalogue, count_folds, fold_numbers
from evenhand.dataset.synthetic import interactions
from evenhand.dataset.training import Training
from evenhand.models.als import Als
from evenhand.models.solvers import factorisation
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.spark.blocks import map_blocks
from evenhand.spark.parquet import FileTableStore, read_folder_in_python, write_in_python
from evenhand.spark.session import start_spark
from evenhand.spark.settings import SparkSettings
from evenhand.storage import Location

USERS, ITEMS, EVENTS, TASTES = 100_000, 20_000, 12_700_000, 40
SETTINGS = Als(factors=64, iterations=10)
TOP, WARM_UP_USERS, FILES = 100, 200, 4
# MLlib multiplies its penalty by each row's number of interactions, about 100 for a user.
MLLIB_L2 = 0.1


def session(folder: Path) -> SparkSession:
    return start_spark("benchmark", SparkSettings(), folder / "spark.log")


def evenhand(pairs: Path, lists: Path, distributed: bool = False) -> float:
    """Trains and scores. Like each contender, it returns the instant at which training ended."""
    spark = session(pairs.parent)
    if distributed:
        factorisation.ONE_TASK_PAIRS_PER_THREAD = 0
    events = map_blocks(
        read_folder_in_python(spark, Location.of(pairs), "user int, item int"),
        lambda block: dict.fromkeys(["time", "detail"], np.zeros(len(block), np.int32)),
        "user int, item int, time int, detail int",
    )
    users = spark.range(USERS).selectExpr("int(id) as user", "int(id) as id")
    tables = FileTableStore(spark, Location.of(f"{lists}.tables"))
    grouped = tables.keep("timelines", build_timelines(events, users))
    counts, censuses = count_folds(grouped, {"all": Selection()}, ITEMS)
    census = censuses["all"]
    items = pd.DataFrame({"id": np.arange(ITEMS).astype(str), "allowed": True})
    catalogue = build_catalogue(census, items)
    frame = build_histories(grouped, Selection(), fold_numbers(census), catalogue.size, ["binary"])
    training = Training(tables.keep("histories", frame), catalogue, counts["users"])
    model = SETTINGS.fit(training)
    trained = time.perf_counter()
    found = retrieve(model, training, Retrieval(10, TOP))
    lists_only = map_blocks(found, lambda _: {}, "user int, items array<int>, scores array<float>")
    write_in_python(lists_only, Location.of(lists))
    return trained


def require_native_blas(spark: SparkSession) -> None:
    for library in (
        spark._jvm.dev.ludovic.netlib.blas.BLAS,
        spark._jvm.dev.ludovic.netlib.lapack.LAPACK,
    ):
        if "JNI" not in library.getInstance().getClass().getName():
            raise SystemExit("MLlib found no native BLAS: install OpenBLAS and libgfortran.")


def mllib_model(pairs: DataFrame, settings: Als) -> ALSModel:
    """MLlib's equal of these settings, trained with a block for each core."""
    cores = pairs.sparkSession.sparkContext.defaultParallelism
    return ALS(
        rank=settings.factors,
        maxIter=settings.iterations,
        implicitPrefs=True,
        alpha=settings.confidence - 1,
        regParam=MLLIB_L2,
        numUserBlocks=cores,
        numItemBlocks=cores,
        seed=0,
    ).fit(pairs)


def mllib(pairs: Path, lists: Path) -> float:
    spark = session(pairs.parent)
    require_native_blas(spark)
    spark.sparkContext.setCheckpointDir(str(pairs.parent / "checkpoints"))
    model = mllib_model(spark.read.parquet(str(pairs)).withColumn("rating", F.lit(1.0)), SETTINGS)
    trained = time.perf_counter()
    found = model.recommendForAllUsers(TOP).select(
        "user",
        F.col("recommendations.item").alias("items"),
        F.col("recommendations.rating").alias("scores"),
    )
    found.write.mode("overwrite").parquet(str(lists))
    return trained


def implicit(pairs: Path, lists: Path) -> float:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    visits = read_matrix(pairs)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            SETTINGS.factors,
            SETTINGS.l2,
            SETTINGS.confidence,
            iterations=SETTINGS.iterations,
            random_state=0,
        )
        model.fit(visits, show_progress=False)
    trained = time.perf_counter()
    users = np.arange(visits.shape[0])
    found = model.recommend(users, visits, TOP)
    items, scores = (pa.FixedSizeListArray.from_arrays(part.ravel(), TOP) for part in found)
    pq.write_table(pa.table({"user": users, "items": items, "scores": scores}), lists)
    return trained


CONTENDERS: dict[str, Callable[[Path, Path], float]] = {
    "evenhand": evenhand,
    "evenhand-distributed": partial(evenhand, distributed=True),
    "implicit": implicit,
    "mllib": mllib,
}


def read_matrix(pairs: Path) -> sparse.csr_matrix:
    table = pq.read_table(pairs)
    positions = (table["user"].to_numpy(), table["item"].to_numpy())
    return sparse.csr_matrix((np.ones(len(table), np.float32), positions))


def write_data(folder: Path) -> np.ndarray:
    """Writes the training pairs, and returns the one item held out for each user."""
    users, items = interactions(USERS, ITEMS, EVENTS, TASTES)
    pairs = pd.DataFrame({"user": users, "item": items}).drop_duplicates()
    pairs = pairs.sample(frac=1, random_state=0)
    repeated = pairs["user"].duplicated() | ~pairs["user"].duplicated(keep=False)
    for name, kept in {"pairs": repeated, "warm-up": pairs["user"] < WARM_UP_USERS}.items():
        (folder / f"{name}.parquet").mkdir()
        for part in range(FILES):
            file = folder / f"{name}.parquet" / f"{part}.parquet"
            pairs[kept][part::FILES].to_parquet(file, index=False)
    print(f"{repeated.sum():,} interactions, {USERS:,} users, {pairs['item'].nunique():,} items")
    return pairs[~repeated].set_index("user")["item"].reindex(range(USERS)).to_numpy()


def ndcg(lists: Path, seen: sparse.csr_matrix, held_out: np.ndarray) -> float:
    """The lists' nDCG at 10, after removing the seen items that MLlib leaves in."""
    table = pq.read_table(lists).sort_by("user")
    items = table["items"].combine_chunks().flatten().to_numpy().reshape(USERS, TOP)
    unseen = seen[np.arange(USERS)[:, None], items].toarray() == 0
    ranks = unseen.cumsum(axis=1)[items == held_out[:, None]]
    return float((1 / np.log2(1 + ranks[ranks <= 10])).sum() / USERS)


def contend(name: str, folder: Path) -> None:
    CONTENDERS[name](folder / "warm-up.parquet", folder / name)
    started = time.perf_counter()
    trained = CONTENDERS[name](folder / "pairs.parquet", folder / name)
    print(json.dumps({"train": trained - started, "score": time.perf_counter() - trained}))


def compare(names: list[str], repeats: int, folder: Path) -> None:
    held_out, seen = write_data(folder), read_matrix(folder / "pairs.parquet")
    runs = {name: [] for name in names}
    # MLlib's one turn is long enough to even out the machine's noise.
    for name in names + [name for name in names if name != "mllib"] * (repeats - 1):
        arguments = ("-m", "benchmarks.als", name, "--inside", str(folder))
        runs[name].append(measure(*arguments, OPENBLAS_NUM_THREADS="1"))
        print(name, runs[name][-1].result, file=sys.stderr)
    if python := os.environ.get("REPLAY_PYTHON"):
        settings = json.dumps([SETTINGS.factors, SETTINGS.confidence, TOP])
        arguments = ("-m", "benchmarks.replay_als", str(folder), settings)
        runs["replay"] = [measure(*arguments, python=python, OPENBLAS_NUM_THREADS="1")]
    rows = {
        name: {
            "train s": statistics.median(run.result["train"] for run in own),
            "score s": statistics.median(run.result["score"] for run in own),
            "total s": statistics.median(sum(run.result.values()) for run in own),
            "peak GB": max(run.peak_gb for run in own),
            "nDCG": ndcg(folder / name, seen, held_out),
        }
        for name, own in runs.items()
    }
    table = pd.DataFrame(rows).T
    table["times the first"] = table["total s"] / table["total s"].iloc[0]
    print(table.round(2).assign(nDCG=table["nDCG"].round(4)).to_string())
    if table["nDCG"].min() < 0.9 * table["nDCG"].max():
        raise SystemExit("The contenders' accuracy differs too much to compare their times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        contend(options.contenders[0], options.inside)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options.contenders, options.repeats, Path(scratch))
