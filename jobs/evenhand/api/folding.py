"""Makes folds of a table of events, as a run does of its log."""

import datetime as dt
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from evenhand.api.inputs import Table, describe, read_items, to_spark
from evenhand.api.session import active_or_local_session, require_signals, require_usable
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import (
    FINAL,
    TEST,
    VALIDATION,
    build_folds,
    require_events,
    select_fold_events,
)
from evenhand.dataset.settings import Popularity, Rules
from evenhand.dataset.table_store import MemoryTableStore
from evenhand.dataset.windows import TrainingWindows
from evenhand.errors import InputError
from evenhand.folds.fold import Fold
from evenhand.folds.log import NumberedLog
from evenhand.ingest.items import ItemsFile
from evenhand.ingest.sources.dataframe import Events, read_events
from evenhand.pipeline.items import first_item_ids
from evenhand.pipeline.run import end_of_day
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.review import require_columns, rule_warnings
from evenhand.runs.caveats import protocol_caveats
from evenhand.spark.files import from_pandas

Section = Mapping[str, Any] | None


@dataclass(frozen=True)
class PreparedEvents:
    """The caller's events, their folds by name, and what was found on the way."""

    events: Events
    items: ItemsFile | None
    folds: dict[str, Fold]
    popularity: Popularity
    counts: dict[str, int]
    warnings: list[str]

    @property
    def date(self) -> dt.date:
        """The day of the newest event, by which dated rules are judged."""
        return self.events.date

    @property
    def recognised(self) -> list[str]:
        """What was recognised in the events and the items, as a run prints it."""
        return [*self.events.recognised, *(self.items.recognised if self.items else ())]


def prepare_in_memory(
    events: Table,
    recipes: Sequence[Recipe],
    items: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
    *,
    only: Collection[str] = (FINAL, TEST, VALIDATION),
    spark: SparkSession | None = None,
) -> PreparedEvents:
    """The folds of these events, with all that the recipes will read from them."""
    signals = {signal for recipe in recipes for signal in recipe.signals()}
    frame = (
        events
        if isinstance(events, DataFrame)
        else to_spark(spark or active_or_local_session(signals), events)
    )
    require_usable(frame.sparkSession)
    read = read_events(frame, source)
    require_signals(frame.sparkSession, signals, read.source.has_times)
    items_file = None if items is None else read_items(items, first_item_ids(read.rows))
    sections = {"split": split, "prepare": prepare, "popularity": popularity}
    # Each recipe is checked as a pipeline file with these sections would be.
    pipeline, *_ = [_as_pipeline(recipe, read, items_file, sections) for recipe in recipes]
    if pipeline.split.method == "none":
        raise InputError("The split must hold events out, so split.method cannot be none.")

    inputs = {reading for recipe in recipes for reading in recipe.inputs()}
    needs_values = "value" in inputs or pipeline.popularity.popcount.weight == "value"
    table, listed = items_file.items if items_file else None, None
    if table is not None and any(recipe.rules.places_untrained_items for recipe in recipes):
        listed = from_pandas(frame.sparkSession, table[["id"]], "item string")
    log = NumberedLog.of(
        read.rows,
        MemoryTableStore(),
        has_times=read.source.has_times,
        with_values=needs_values,
        roles=read.source.events,
        type_weights=read.source.type_weights,
        guests=read.guests,
        extra_ids=listed,
    )
    described = describe(log, table)
    for recipe in recipes:
        require_columns(recipe.rules, described)
    repeats, tunes = recipes[0].rules.repeats, any(recipe.has_budget() for recipe in recipes)
    end = end_of_day(read.date, dt.UTC)
    selections = select_fold_events(
        log, described, pipeline.prepare, pipeline.split, end, repeats, tunes
    )
    selections = {name: each for name, each in selections.items() if name in only}
    folds = build_folds(
        log, described, selections, pipeline.popularity, inputs, lambda _: MemoryTableStore()
    )
    require_events(folds, needs_values)
    if TEST in only and TEST not in folds.by_name:
        raise InputError("The split leaves one side empty, so nothing can be measured.")
    rules = [recipe.on(read.date).without_list_rules().rules for recipe in recipes]
    past = TrainingWindows(
        log,
        lambda: described,
        pipeline.prepare,
        pipeline.split,
        dt.UTC,
        pipeline.popularity,
        # The recipes share their fits, and `repeats` is the one rule in which all must agree.
        rules[0] if all(each == rules[0] for each in rules) else Rules(repeats=repeats),
        inputs,
        lambda _: MemoryTableStore(),
    )
    ready = {
        name: past.adopt(fold.with_signals(signals, pipeline.popularity))
        for name, fold in folds.by_name.items()
    }
    warnings = [*read.warnings, *protocol_caveats(pipeline)]
    # The rules are reviewed once, on the newest fold.
    for fold in list(ready.values())[:1]:
        for recipe in recipes:
            warnings += rule_warnings(recipe.rules, fold.catalogue, recipe.k, read.date)
    warnings += folds.warnings
    return PreparedEvents(read, items_file, ready, pipeline.popularity, folds.counts, warnings)


def _as_pipeline(
    recipe: Recipe, events: Events, items: ItemsFile | None, sections: Mapping[str, Section]
) -> Pipeline:
    origins = {"source": events.source, "items": items.settings if items else None}
    given = {key: dict(section) for key, section in sections.items() if section}
    return validated(
        Pipeline, {"name": "api", **dict(recipe.but()), **origins, **given}, "The call"
    )
