"""Checks the lists, and compares the run with the version before it."""

from collections.abc import Mapping

import pandas as pd
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F

from evenhand import tables
from evenhand.publishing import intent
from evenhand.results import Note
from evenhand.runs.log_items import log_item_ids, read_timelines, used_item_ids
from evenhand.runs.pinned import read_catalogue_file
from evenhand.runs.results import Ingested, Judged, Summary
from evenhand.runs.run import Run
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.files import read_frame
from evenhand.store.checks import ListCheck
from evenhand.store.gate import decide
from evenhand.store.settings import in_brief
from evenhand.store.versions import Store


def gate(spark: SparkSession, run: Run) -> Judged:
    recipe = run.recipe
    check = ListCheck.of(run.final.read_catalogue(), log_item_ids(run), recipe.rules, recipe.k)
    seen = read_timelines(spark, run).select("user", F.col("items").alias("seen"))
    lists = (
        read_frame(spark, run.final.lists, schema=tables.LISTS)
        .select("user", "items", "scores", "sources")
        .withColumn("rows", F.count("*").over(Window.partitionBy("user")))
    )
    found = sum_blocks(lists.join(seen, "user", "left"), check)
    note = Note(counts={name: found.get(name, 0) for name in ("recommendations", "users_served")})
    if (items_file := read_catalogue_file(run)) is not None:
        note.counts["items_on_offer"] = items_on_offer(used_item_ids(run), items_file)
    judged = judge(run, Summary.of([*run.summary().results, note]), found)
    return judged.model_copy(update={"counts": note.counts})


def judge(run: Run, summary: Summary, faults: Mapping[str, int]) -> Judged:
    """The gate's verdict, and whether the run ends as a trial."""
    store = Store(run.root)
    newest = summary.get(Ingested).newest_event
    verdict = decide(store, run.pipeline, run.date, newest, summary, faults, run.force)
    if lost := intent.first_night_lost(run):
        verdict.reasons.append(
            f"A run with such settings left {lost} without lists too, as they make it an "
            f"experiment ({in_brief(intent.experiment(run))}). If these runs are meant to go "
            "live, give them --publish; if not, --no-publish."
        )
    # On a date without lists, a scheduler must hear of an experiment that the gate refuses.
    is_harmless = verdict.passed or store.standing(run.date) is not None
    is_trial = not run.publish or (is_harmless and bool(intent.experiment(run)))
    warnings = verdict.skipped + [f"Waived by --force: {text}" for text in verdict.waived]
    if is_trial:
        warnings += [f"The gate would refuse these lists: {text}" for text in verdict.reasons]
    return Judged(warnings=warnings, gate=verdict, trial=is_trial)


def items_on_offer(log_ids: pd.Series, items_file: pd.DataFrame) -> int:
    """How many of the log's items the file lists, and does not mark as unavailable."""
    if "available" in items_file:
        items_file = items_file[items_file["available"].eq(True).fillna(False).astype(bool)]
    return int(log_ids.isin(items_file["id"]).sum())
