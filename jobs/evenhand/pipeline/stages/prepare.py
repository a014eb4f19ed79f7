"""Numbers the ids, groups the events by user, and writes each fold's histories and catalogue."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import (
    FINAL,
    TEST,
    VALIDATION,
    build_folds,
    require_events,
    select_fold_events,
)
from evenhand.dataset.table_store import FileTableStore
from evenhand.folds.log import NumberedLog
from evenhand.pipeline.items import describe_items
from evenhand.pipeline.run import Run
from evenhand.recommend.rules.review import rule_warnings
from evenhand.results import StageResult
from evenhand.runs.caveats import outsized_caveats, protocol_caveats, reason_caveats
from evenhand.runs.fold_files import FoldFiles
from evenhand.runs.pinned import (
    pinned_event_count,
    pinned_settings,
    read_events,
    read_guests,
    read_pinned_item_ids,
)


def prepare(spark: SparkSession, run: Run) -> StageResult:
    pipeline, source = run.pipeline, pinned_settings(run)
    needs_values = "value" in pipeline.inputs() or pipeline.popularity.popcount.weight == "value"
    for name in (FINAL, TEST, VALIDATION, "guests"):
        (run.work / name).delete()
    log = NumberedLog.of(
        read_events(spark, run),
        FileTableStore(spark, run.work),
        has_times=source.has_times,
        with_titles=bool(source.columns.title),
        with_values=needs_values,
        with_baskets=pipeline.reads_baskets and bool(source.columns.basket),
        roles=source.events,
        type_weights=pipeline.source.type_weights,
        guests=read_guests(spark, run),
        extra_ids=_listed_items(spark, run),
    )
    run.items.write_table(pa.Table.from_pandas(log.items))
    described = describe_items(run)

    chooses = bool(pipeline.compare) or any(recipe.has_budget() for recipe in pipeline.recipes())
    selections = select_fold_events(
        log, described, pipeline.prepare, pipeline.split, run.end, pipeline.rules.repeats, chooses
    )
    folds = build_folds(
        log,
        described,
        selections,
        pipeline.popularity,
        pipeline.inputs(),
        lambda name: FileTableStore(spark, run.work / name),
    )
    require_events(folds, needs_values)
    for name, fold in folds.by_name.items():
        FoldFiles(run.work / name).write(fold)

    counts = dict(folds.counts)
    if source.events and (source.events.interest or source.events.shown):
        counts |= _counts_by_role(counts, pinned_event_count(run))
    if TEST in folds.by_name:
        census = folds.stats[TEST]
        counts["training_events"] = int(census.events.sum())
        counts["training_users"] = census.training_users
        counts["training_items"] = int(np.count_nonzero(census.users))
    counts["catalogue_items"] = folds.by_name[FINAL].catalogue.size
    counts["prepared_events"] = int(folds.stats[FINAL].events.sum())
    warnings = _about_rules(run, folds.by_name[FINAL].catalogue)
    warnings += outsized_caveats(folds.stats[FINAL], described)
    warnings += reason_caveats(pipeline)
    return StageResult(
        counts=counts, warnings=[*warnings, *protocol_caveats(pipeline), *folds.warnings]
    )


def _counts_by_role(counts: dict[str, int], rows: int) -> dict[str, int]:
    """The events of each role, given the counts of the timelines that so many `rows` gave."""
    interests, shown = counts.get("interests", 0), rows - counts["events"] - counts["duplicates"]
    goals = counts["events"] - interests - counts.get("dislikes", 0)
    by_role = {"goals": goals, "interests": interests, "shown": shown}
    return by_role | {"events": counts["events"] + shown}


def _about_rules(run: Run, catalogue: Catalogue) -> list[str]:
    pipeline, date = run.pipeline, run.date
    warnings = rule_warnings(pipeline.rules, catalogue, pipeline.k, date)
    for name, shelf in pipeline.shelves.items():
        recipe, section = shelf.recipe(pipeline), f"shelves.{name}.rules"
        # Its own pins are subject to the caps that it takes over.
        caps = {"max_per": recipe.rules.max_per, "max_twins": recipe.rules.max_twins}
        own = shelf.rules.model_copy(update=caps) if shelf.rules.pin else shelf.rules
        warnings += rule_warnings(own, catalogue, recipe.k, date, section)
    return warnings


def _listed_items(spark: SparkSession, run: Run) -> DataFrame | None:
    """The ids of the items file, if lists may need those that the log lacks."""
    listed = read_pinned_item_ids(spark, run) if run.pipeline.needs_listed_items else None
    return None if listed is None else listed.toDF("item")
