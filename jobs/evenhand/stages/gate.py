"""Checks the lists, and compares the run with the version before it."""

import pandas as pd
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from evenhand import tables
from evenhand.results import Note
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.files import read_frame
from evenhand.stages.run import Run
from evenhand.store.checks import ListCheck
from evenhand.store.gate import decide
from evenhand.store.versions import Store


def gate(spark: SparkSession, run: Run) -> Note:
    pipeline = run.pipeline
    check = ListCheck.of(run.final.read_catalogue(), log_item_ids(run), pipeline.rules, pipeline.k)
    seen = read_timelines(spark, run).select("user", F.col("items").alias("seen"))
    lists = (
        read_frame(spark, run.final.lists, schema=tables.LISTS)
        .select("user", "items", "scores", "from_model")
        .withColumn("rows", F.count("*").over(Window.partitionBy("user")))
    )
    found = sum_blocks(lists.join(seen, "user", "left"), check)
    note = Note(counts={name: found.get(name, 0) for name in ("recommendations", "users_served")})
    summary = run.summary().merged(note)
    verdict = decide(Store(run.root), pipeline, run.date, summary, found, run.force)
    note.details["gate"] = {"passed": verdict.passed, **verdict.model_dump()}
    note.details["trial"] = not run.publish
    note.warnings = verdict.skipped + [f"Waived by --force: {text}" for text in verdict.waived]
    if not run.publish:
        note.warnings += [f"The gate would refuse these lists: {text}" for text in verdict.reasons]
    return note


def read_timelines(spark: SparkSession, run: Run) -> DataFrame:
    return read_frame(spark, run.timelines, schema=tables.TIMELINES)


def log_item_ids(run: Run) -> pd.Series:
    return run.items.read_table(columns=["id"])["id"].to_pandas()
