"""A whole night beside the job that a team would write with PySpark and MLlib alone.

That job reads the log, holds out its newest fifth, trains ALS, measures nDCG, trains again on all
of it, drops seen items and writes the lists. It has native BLAS, a block for each core, and
Evenhand's own settings for Spark. The log's ids are integers, which spares it numbering them.
"""

import argparse
import json
import tempfile
from pathlib import Path

from pyspark.ml.evaluation import RankingEvaluator
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks.als import mllib_model, require_native_blas, session
from benchmarks.checkouts import ndcg_of, this_checkout
from benchmarks.harness import measure
from benchmarks.scale import write_log
from evenhand.models.als import Als

USERS, ITEMS, EVENTS = 96_000, 17_800, 20_000_000
K, DEPTH = 10, 200


def lists_from(events: DataFrame) -> DataFrame:
    """Each `user` with the items `seen`, and the best of the others as `items`."""
    pairs = events.select("user", "item").distinct().withColumn("rating", F.lit(1.0)).persist()
    model = mllib_model(pairs, Als())
    seen = pairs.groupBy("user").agg(F.collect_list("item").alias("seen"))
    unseen = F.slice(F.array_except("recommendations.item", "seen"), 1, K)
    best = model.recommendForAllUsers(DEPTH).join(seen, "user", "inner")
    return best.select("user", "seen", unseen.alias("items"))


def plain_job(log: Path, folder: Path) -> float:
    spark = session(folder)
    require_native_blas(spark)
    spark.sparkContext.setCheckpointDir(str(folder / "checkpoints"))
    events = spark.read.parquet(str(log))
    (cut,) = events.approxQuantile("time", [0.8], 0.001)
    later = (
        events.where(F.col("time") >= cut).groupBy("user").agg(F.collect_set("item").alias("new"))
    )
    tested = lists_from(events.where(F.col("time") < cut)).join(later, "user", "inner")
    tested = tested.select(
        F.col("items").cast("array<double>").alias("prediction"),
        F.array_except("new", "seen").cast("array<double>").alias("label"),
    )
    ndcg = RankingEvaluator(metricName="ndcgAtK", k=K).evaluate(tested.where(F.size("label") > 0))
    spark.catalog.clearCache()
    lists = lists_from(events).select("user", F.posexplode("items").alias("rank", "item"))
    lists.write.parquet(str(folder / "lists"))
    return ndcg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["als", "auto"])
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        print(json.dumps(plain_job(given.inside / "log", given.inside)))
        return
    evenhand = this_checkout()
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log"), USERS, ITEMS, EVENTS)
        arguments = ("-m", "benchmarks.plain_spark", "--inside", folder)
        plain = measure(*arguments, OPENBLAS_NUM_THREADS="1")
        print(
            f"PySpark: {plain.seconds:.0f} s, nDCG {plain.result:.4f}, {plain.peak_gb:.1f} GB",
            flush=True,
        )
        for model in given.models:
            run = evenhand.night(
                {"name": "night", "source": {"path": str(log)}, "model": {"type": model}}
            )
            before = run.result["metrics"]["base"]["ndcg_at_10"]
            times = plain.seconds / run.seconds
            print(f"Evenhand, {model}: {run.seconds:.0f} s, {times:.1f} times as fast")
            print(f"  nDCG {before:.4f}, re-ranked {ndcg_of(run):.4f}; {run.peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
