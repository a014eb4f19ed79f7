"""The `popularity` stage: computes each fold's PopCount and PageRank, for re-rankers to read."""

import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.pipeline.folds import open_fold
from evenhand.pipeline.results import PopularityResult
from evenhand.pipeline.run import Run


def popularity(spark: SparkSession, run: Run) -> PopularityResult:
    result = PopularityResult()
    for files in run.fold_files():
        fold = open_fold(spark, run, files)
        signals = fold.signals(run.pipeline.all_signals(), run.pipeline.popularity)
        files.signals.write_table(pa.Table.from_pandas(signals.table, preserve_index=False))
        if files == run.test_fold and signals.edges is not None:
            ranks = signals.table["pagerank"].set_axis(fold.catalogue.items["id"])
            result.counts["training_edges"] = signals.edges
            result.top_pagerank = ranks.nlargest(10).to_dict()
    return result
