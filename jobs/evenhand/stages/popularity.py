"""Computes each fold's popularity signals from its training events."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.catalogue import Catalogue
from evenhand.config.training import PopCount
from evenhand.data.selection import Selection, counted_timelines
from evenhand.popularity.graph import edges
from evenhand.popularity.pagerank import pagerank
from evenhand.popularity.popcount import popcount
from evenhand.results import Note
from evenhand.spark.files import read_frame
from evenhand.stages.folds import FoldFiles
from evenhand.stages.log_items import item_keys
from evenhand.stages.run import Run


def popularity(spark: SparkSession, run: Run) -> Note:
    settings, note = run.pipeline.popularity, Note()
    for fold in run.folds():
        catalogue = fold.read_catalogue()
        signals = {"popcount": catalogue.items["events"].to_numpy(float)}
        if settings.popcount != PopCount():
            events = _counted_events(spark, run, fold, catalogue)
            signals["popcount"] = popcount(events, catalogue.size, settings.popcount)
        if "pagerank" in run.pipeline.signals():
            graph = edges(_counted_events(spark, run, fold, catalogue))
            signals["pagerank"], edge_count = pagerank(graph, catalogue.size, settings.pagerank)
            if fold == run.test:
                note.counts["training_edges"] = edge_count
                top = np.argsort(-signals["pagerank"], kind="stable")[:10]
                ids, ranks = catalogue.items["id"][top], signals["pagerank"][top].tolist()
                note.details["top_pagerank"] = dict(zip(ids, ranks, strict=True))
        fold.signals.write_table(pa.table(signals))
    return note


def _counted_events(
    spark: SparkSession, run: Run, fold: FoldFiles, catalogue: Catalogue
) -> DataFrame:
    numbers = np.full(catalogue.numbered_items, -1, np.int32)
    numbers[catalogue.items["timeline_number"]] = np.arange(catalogue.size)
    selection = Selection.from_json(fold.selection.read_json(), item_keys(run))
    # Without times, PageRank's graph would link each item to the one with the next id.
    ties_by_lot = not run.pipeline.source.has_times
    return counted_timelines(read_frame(spark, run.timelines), selection, numbers, ties_by_lot)
