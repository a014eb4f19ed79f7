"""Numbers the ids, groups the events by user, and writes each fold's histories and catalogue."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.catalogue import Catalogue
from evenhand.folds.building import FINAL, TEST, VALIDATION, build, require_events, select
from evenhand.folds.log import NumberedLog
from evenhand.folds.tables import FileTables
from evenhand.recipes.merchandising.review import review
from evenhand.results import Note
from evenhand.runs.caveats import outsized_caveats, protocol_caveats, reason_caveats
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.log_items import describe_items
from evenhand.runs.pinned import (
    pinned_events,
    pinned_source,
    read_catalogue_ids,
    read_events,
    read_guests,
)
from evenhand.runs.run import Run


def prepare(spark: SparkSession, run: Run) -> Note:
    pipeline, source = run.pipeline, pinned_source(run)
    needs_values = "value" in pipeline.inputs() or pipeline.popularity.popcount.weight == "value"
    for name in (FINAL, TEST, VALIDATION, "guests"):
        (run.work / name).delete()
    log = NumberedLog.of(
        read_events(spark, run),
        FileTables(spark, run.work),
        has_times=source.has_times,
        with_titles=bool(source.columns.title),
        with_values=needs_values,
        with_baskets=pipeline.reads_baskets and bool(source.columns.basket),
        roles=source.events,
        type_weights=pipeline.source.type_weights,
        guests=read_guests(spark, run),
        further_ids=_listed_items(spark, run),
    )
    run.items.write_table(pa.Table.from_pandas(log.items))
    described = describe_items(run)

    chooses = bool(pipeline.compare) or any(recipe.tunes() for recipe in pipeline.recipes())
    selections = select(
        log, described, pipeline.prepare, pipeline.split, run.end, pipeline.rules.repeats, chooses
    )
    folds = build(
        log,
        described,
        selections,
        pipeline.popularity,
        pipeline.inputs(),
        lambda name: FileTables(spark, run.work / name),
    )
    require_events(folds, needs_values)
    for name, fold in folds.made.items():
        FoldFiles(run.work / name).write(fold)

    counts = dict(folds.counts)
    if source.events and (source.events.interest or source.events.shown):
        counts |= _counts_by_role(counts, pinned_events(run))
    if TEST in folds.made:
        census = folds.censuses[TEST]
        counts["training_events"] = int(census.events.sum())
        counts["training_users"] = census.training_users
        counts["training_items"] = int(np.count_nonzero(census.users))
    counts["catalogue_items"] = folds.made[FINAL].catalogue.size
    counts["prepared_events"] = int(folds.censuses[FINAL].events.sum())
    warnings = _about_rules(run, folds.made[FINAL].catalogue)
    warnings += outsized_caveats(folds.censuses[FINAL], described)
    warnings += reason_caveats(pipeline)
    return Note(counts=counts, warnings=[*warnings, *protocol_caveats(pipeline), *folds.warnings])


def _counts_by_role(counts: dict[str, int], rows: int) -> dict[str, int]:
    """The events of each role, given the counts of the timelines that so many `rows` gave."""
    interests, shown = counts.get("interests", 0), rows - counts["events"] - counts["duplicates"]
    goals = counts["events"] - interests - counts.get("dislikes", 0)
    by_role = {"goals": goals, "interests": interests, "shown": shown}
    return by_role | {"events": counts["events"] + shown}


def _about_rules(run: Run, catalogue: Catalogue) -> list[str]:
    pipeline, date = run.pipeline, run.date
    warnings = review(pipeline.rules, catalogue, pipeline.k, date)
    for name, shelf in pipeline.shelves.items():
        recipe, section = shelf.recipe(pipeline), f"shelves.{name}.rules"
        # Its own pins are subject to the caps that it takes over.
        caps = {"max_per": recipe.rules.max_per, "max_twins": recipe.rules.max_twins}
        own = shelf.rules.model_copy(update=caps) if shelf.rules.pin else shelf.rules
        warnings += review(own, catalogue, recipe.k, date, section)
    return warnings


def _listed_items(spark: SparkSession, run: Run) -> DataFrame | None:
    """The ids of the items file, if lists may need those that the log lacks."""
    listed = read_catalogue_ids(spark, run) if run.pipeline.needs_listed_items else None
    return None if listed is None else listed.toDF("item")
