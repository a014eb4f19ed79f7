"""Numbers the ids, groups the events by user, and writes each fold's histories and catalogue.

What a run has to say about how far its figures can be trusted.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import (
    FINAL,
    TEST,
    VALIDATION,
    build_folds,
    require_events,
    select_fold_events,
)
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.outliers import outlier_items, outlier_users_warning
from evenhand.dataset.stats import FoldStats
from evenhand.dataset.table_store import FileTableStore
from evenhand.models.base import built_in_types
from evenhand.pipeline.items import describe_items
from evenhand.pipeline.pinned import (
    pinned_event_count,
    pinned_settings,
    read_events,
    read_guests,
    read_pinned_item_ids,
)
from evenhand.pipeline.results import StageResult
from evenhand.pipeline.run import FoldFiles, Run, end_of_day
from evenhand.recommend.rules.review import rule_warnings
from evenhand.recommend.shelves import USER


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
        log,
        described,
        pipeline.prepare,
        pipeline.split,
        end_of_day(run.date, pipeline.zone),
        pipeline.rules.repeats,
        chooses,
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


PAPERS_FILTERS = ("k_core", "min_user_events", "require_location")


def protocol_caveats(pipeline: Pipeline) -> Iterator[str]:
    """Where what is measured is not what will be published."""
    if not pipeline.source.has_times:
        yield (
            "The log has no times. Any events that are held out are drawn by lot, so the metrics "
            "show no power to foresee and will be higher than in use. Repeated rows count once, "
            "and PageRank has no order of events to go by."
        )
    split = pipeline.split
    if split.days and (split.at or split.method in ("last_per_user", "random")):
        setting = "split.at" if split.at else f"split.method: {split.method}"
        yield f"What is held out follows {setting}, and not split.days."
    filters = [f"prepare.{name}" for name in PAPERS_FILTERS if getattr(pipeline.prepare, name)]
    if filters and pipeline.split.method != "none":
        yield (
            f"The metrics leave out the events removed by {' and '.join(filters)}, as papers do. "
            "The published lists count them as seen, and leave removed users to rules.fallback."
        )


def reason_caveats(pipeline: Pipeline) -> Iterator[str]:
    """Names the personal models whose scores cannot be traced to items of the history."""
    shelves = (shelf for shelf in pipeline.shelves.values() if shelf.for_ == USER)
    models = [pipeline.model, *(shelf.recipe(pipeline).model for shelf in shelves)]
    for model in models if pipeline.reasons else ():
        if not any(part.gives_reasons or not part.is_personal for part in model.parts()):
            yield (
                f"The model {model.type} gives no reasons, so `because` is empty for its items. "
                f"These do: {', '.join(built_in_types(lambda kind: kind.gives_reasons))}."
            )


def outsized_caveats(census: FoldStats, described: pd.DataFrame) -> Iterator[str]:
    """Warns of the users and items of the final fold that hold too much of it."""
    users_events = [events for _, events in census.outlier_users]
    total = int(census.counted.sum()) + sum(users_events)
    if users_events:
        yield (
            f"{outlier_users_warning(users_events, total)} Nor do they move the split. "
            "If this is no real user, leave the id out with source.filter."
        )
    for item in outlier_items(census.counted):
        if described["allowed"][item]:
            events = census.counted[item]
            yield (
                f"The item “{described['id'][item]}” holds {events / total:.0%} of the events "
                f"({events:,}), as a fee or a placeholder for missing ids would. If it is no real "
                "item, leave it out with source.filter, or add it to rules.block."
            )
