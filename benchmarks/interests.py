"""The table on interests in accuracy.md: what views, carts and favourites add to purchases.

Each model is trained on Tmall with and without them, and tested on the same users' purchases.
"""

import datetime as dt
import os
import tempfile
from itertools import islice

import pandas as pd
from pyspark.sql import SparkSession

from benchmarks.harness import real_data
from evenhand.config.pipeline import Pipeline
from evenhand.metrics.per_user import ndcg
from evenhand.models.base import Model
from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.night import ingest, prepare, run_stage
from evenhand.pipeline.run import Run
from evenhand.pipeline.session import start_spark_for
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.spark.ragged import Ragged

K, WINDOWS, WINDOW_DAYS = 10, 3, 14
LAST_DAY = dt.date(2013, 8, 15)
MODELS = ("trending", "als", "auto")


def run_with(role: str) -> Run:
    """A run in which every type of event but the purchase has this role."""
    source = {
        "path": str(real_data() / "tmall" / "events.parquet"),
        "events": {"goal": ["purchase"], role: ["view", "cart", "favourite"]},
    }
    pipeline = Pipeline(
        name=role,
        source=source,
        split={"days": WINDOW_DAYS},
        model={"type": "auto"},
        rules={"repeats": True},
    )
    return Run(pipeline, "benchmark", LAST_DAY)


def scores(spark: SparkSession, run: Run) -> pd.DataFrame:
    """Each model's nDCG, by held-out window and user, for the test users who have a history."""
    for stage in (ingest, prepare):
        run_stage(spark, run, stage)
    ids = run.users_path.read_table().to_pandas().set_index("user")["id"]
    windows = islice(open_fold(spark, run, run.final_fold).training.windows(), WINDOWS)
    found = {}
    for number, window in enumerate(windows):
        by_model = {}
        for name in MODELS:
            fitted = window.training.fit(Model.parse({"type": name}))
            rows = retrieve(fitted, window.training, Retrieval(K, K, run.pipeline.rules)).toPandas()
            rows = rows[(rows["truth"].map(len) > 0) & (rows["history"].map(len) > 0)]
            values = ndcg(Ragged.from_rows(rows["items"]), Ragged.from_rows(rows["truth"]), K)
            by_model[name] = pd.Series(values, ids[rows["user"]])
        found[number] = pd.DataFrame(by_model)
    return pd.concat(found)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["EVENHAND_HOME"] = home
        spark = start_spark_for(run_with("shown"))
        alone, with_interests = (scores(spark, run_with(role)) for role in ("shown", "interest"))
        spark.stop()
    # Without interests, only those who had bought before have a history.
    tables = {"purchases alone": alone, "with interests": with_interests.loc[alone.index]}
    means = {name: table.groupby(level=0).mean().mean() for name, table in tables.items()}
    print(pd.DataFrame(means).T.round(3))


if __name__ == "__main__":
    main()
