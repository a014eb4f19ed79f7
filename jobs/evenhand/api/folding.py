"""Makes folds of a table of events, as a run does of its log."""

import datetime as dt
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.api.inputs import Table, describe, event_rows, items_table, to_spark
from evenhand.api.session import own_session, require_signals
from evenhand.config.base import Settings
from evenhand.config.load import validated
from evenhand.config.recipe import Recipe
from evenhand.config.training import Popularity, Prepare, Rules, Split
from evenhand.errors import InputError
from evenhand.folds.building import FINAL, TEST, VALIDATION, build, require_events, select
from evenhand.folds.fold import Fold
from evenhand.folds.log import NumberedLog
from evenhand.folds.tables import MemoryTables
from evenhand.recipes.merchandising.review import require_columns, review
from evenhand.recipes.windows import Past
from evenhand.spark.files import from_pandas

Section = Mapping[str, Any] | None


class _Sections(Settings):
    split: Split
    prepare: Prepare
    popularity: Popularity


@dataclass(frozen=True)
class Folded:
    """The caller's events on Spark, their folds by name, and what was found on the way."""

    events: DataFrame
    folds: dict[str, Fold]
    # That of the newest event, by which dated rules are judged.
    date: dt.date
    counts: dict[str, int]
    warnings: list[str]


def folds_for(
    events: Table,
    recipes: Sequence[Recipe],
    items: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    *,
    only: Collection[str] = (FINAL, TEST, VALIDATION),
    spark: SparkSession | None = None,
) -> Folded:
    """The folds of these events, with all that the recipes will read from them."""
    has_times = "time" in (str(name).lower() for name in events.columns)
    method = {"method": "time" if has_times else "last_per_user"}
    given = {"split": method | dict(split or {}), "prepare": prepare, "popularity": popularity}
    sections = validated(_Sections, {key: own or {} for key, own in given.items()}, "The call")
    if sections.split.method == "none" or (sections.split.method == "time" and not has_times):
        raise InputError("The split must hold events out, and one by time needs a column `time`.")
    signals = {signal for recipe in recipes for signal in recipe.signals()}
    frame = (
        events if isinstance(events, DataFrame) else to_spark(spark or own_session(signals), events)
    )
    require_signals(frame.sparkSession, signals, frame.columns)
    rows, end, warnings = _usable(frame)

    inputs = {read for recipe in recipes for read in recipe.inputs()}
    needs_values = "value" in inputs or sections.popularity.popcount.weight == "value"
    columns = [name for x in recipes for step in x.rerank for name in step.needs().columns]
    table = items_table(
        items, [*columns, *(name for x in recipes for _, name in x.rules.columns())]
    )
    listed = None
    if table is not None and any(recipe.rules.places_untrained_items for recipe in recipes):
        listed = from_pandas(frame.sparkSession, table[["id"]], "item string")
    log = NumberedLog.of(
        rows, MemoryTables(), has_times=has_times, with_values=needs_values, further_ids=listed
    )
    described = describe(log, table)
    for recipe in recipes:
        require_columns(recipe.rules, described)
    if sections.prepare.require_location and "lat" not in described:
        raise InputError("prepare.require_location needs items with `lat` and `lon`.")
    repeats, tunes = recipes[0].rules.repeats, any(recipe.tunes() for recipe in recipes)
    selections = select(log, described, sections.prepare, sections.split, end, repeats, tunes)
    selections = {name: each for name, each in selections.items() if name in only}
    folds = build(log, described, selections, sections.popularity, inputs, lambda _: MemoryTables())
    require_events(folds, needs_values)
    if TEST in only and TEST not in folds.made:
        raise InputError("The split leaves one side empty, so nothing can be measured.")
    date = end.date() - dt.timedelta(1)
    rules = [recipe.on(date).unruled().rules for recipe in recipes]
    past = Past(
        log,
        lambda: described,
        sections.prepare,
        sections.split,
        dt.UTC,
        sections.popularity,
        # The recipes share their fits, and `repeats` is the one rule in which all must agree.
        rules[0] if all(each == rules[0] for each in rules) else Rules(repeats=repeats),
        inputs,
        lambda _: MemoryTables(),
    )
    ready = {
        name: past.adopt(fold.with_signals(signals, sections.popularity))
        for name, fold in folds.made.items()
    }
    # The rules are reviewed once, on the newest fold.
    for fold in list(ready.values())[:1]:
        warnings += [text for x in recipes for text in review(x.rules, fold.catalogue, x.k, date)]
    return Folded(frame, ready, date, folds.counts, warnings + folds.warnings)


def _usable(events: DataFrame) -> tuple[DataFrame, dt.datetime, list[str]]:
    """The events with both ids, the instant after their last day, and any warning."""
    rows = event_rows(events, "events").withColumn("dislike", F.col("value") < 0).localCheckpoint()
    without_ids, untimed, newest = rows.agg(
        F.count_if(F.isnull("item")),
        F.count_if(F.isnull("time") & F.col("item").isNotNull()),
        F.max(F.when(F.col("item").isNotNull(), F.unix_seconds("time"))),
    ).collect()[0]
    if untimed:
        raise InputError(f"{untimed:,} events have a `time` that is missing or no ISO time.")
    if newest is None:
        raise InputError("There are no events with both a user and an item.")
    end = dt.datetime.fromtimestamp((newest // 86_400 + 1) * 86_400, dt.UTC)
    warning = f"Events without a user or an item, which are left out: {without_ids:,}."
    return rows.dropna(subset="item"), end, [warning] if without_ids else []
