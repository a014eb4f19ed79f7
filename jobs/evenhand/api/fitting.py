"""Fits and compares recipes on a table of events, with no home, pipeline file or MLflow.

Makes folds of a table of events, as a run does of its log.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.api.inputs import (
    Table,
    active_or_local_session,
    describe,
    read_items,
    require_signals,
    require_usable,
    texts,
    to_spark,
)
from evenhand.api.results import Measured, count_exposure, samples, with_ids
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import (
    FINAL,
    TEST,
    VALIDATION,
    Fold,
    build_folds,
    require_events,
    select_fold_events,
)
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.settings import Popularity
from evenhand.dataset.table_store import MemoryTableStore
from evenhand.dataset.windows import TrainingWindows
from evenhand.errors import InputError
from evenhand.ingest.items import ItemsFile
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.sources.dataframe import Events, read_events
from evenhand.metrics.list_stats import BASE, POPULAR, SKYLINE, TRENDING
from evenhand.models.auto.model import Diagnostics, warnings_for_folds
from evenhand.models.base import Fitted
from evenhand.pipeline.run import end_of_day
from evenhand.pipeline.stages.ingest import first_item_ids
from evenhand.pipeline.stages.prepare import protocol_caveats
from evenhand.recommend.candidates import generate_candidates, generate_candidates_and_warn
from evenhand.recommend.lists import make_lists
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.resolving import Resolved, resolve
from evenhand.recommend.rules.review import require_columns, rule_warnings
from evenhand.recommend.rules.rulebook import exclusions_of
from evenhand.recommend.rules.settings import Rules
from evenhand.report.content import DataQuality, Report
from evenhand.report.wording import long_tail_meaning
from evenhand.spark.parquet import from_pandas

RecipeLike = Recipe | Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Fit(Measured):
    """What `fit` gives: the metrics after each step, the resolved recipe and everyone's list."""

    # With every choice made, so that it can be pasted into a pipeline file.
    recipe: Recipe
    # `user`, `item`, `rank` and `score`, from all events, in the kind of table that they came in.
    lists: Table
    # What was recognised in the events and the items, such as "goal: purchase".
    recognised: list[str]


@dataclass(frozen=True, repr=False)
class Compared(Measured):
    """What `compare` gives: each recipe's metrics, and the resolved recipes."""

    # By name, with every choice made.
    recipes: dict[str, Recipe]
    # As in `Fit`.
    recognised: list[str]


def fit(
    events: Table,
    recipe: RecipeLike | None = None,
    *,
    items: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
) -> Fit:
    """Measures a recipe on held-out events, and makes everyone's list from all of them.

    The columns of `events` and `items` are recognised as a run recognises those of its log and
    its items file. The other arguments are the sections of a pipeline file with those names.
    """
    asked = validated(Recipe, recipe or {}, "The recipe")
    folded = prepare_in_memory(events, [asked], items, split, prepare, popularity, source)
    in_force = asked.on(folded.date)
    folded = _trained(in_force, folded)
    resolved = resolve(in_force, folded.folds.get(VALIDATION))
    steps = step_by_step(resolved.recipe)
    measured = _measured(
        steps, folded, dict.fromkeys([POPULAR, TRENDING, *steps], BASE), [resolved]
    )
    served = make_lists(resolved.recipe, folded.folds[FINAL])
    exposure = count_exposure(served.lists, folded.folds[FINAL])
    report = replace(
        measured.report.for_recipe(resolved.recipe, resolved.budget, exposure),
        warnings=measured.warnings + served.warnings,
    )
    lists = with_ids(served.lists, folded.folds[FINAL], _id_types(events, folded))
    chosen = resolved.recipe.but(rules=asked.rules)
    lists = _in_kind(lists, events, items, folded)
    return Fit(measured.evaluation, report, chosen, lists, folded.recognised)


def compare(
    events: Table,
    recipes: Mapping[str, RecipeLike],
    *,
    items: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
) -> Compared:
    """Measures recipes, by name, on one split. Each is compared with the first.

    The other arguments are those of `fit`. Equal models are fitted once.
    """
    asked = {name: validated(Recipe, x, f"The recipe {name}") for name, x in recipes.items()}
    if not asked or {POPULAR, SKYLINE} & asked.keys():
        raise InputError(f"Give at least one recipe, and call none {POPULAR} or {SKYLINE}.")
    if len({(recipe.k, recipe.rules.repeats) for recipe in asked.values()}) > 1:
        raise InputError("Recipes can be compared only if they agree in k and rules.repeats.")
    folded = prepare_in_memory(
        events,
        [*asked.values()],
        items,
        split,
        prepare,
        popularity,
        source,
        only=[TEST, VALIDATION],
    )
    in_force = {name: recipe.on(folded.date) for name, recipe in asked.items()}
    folded = replace(
        folded,
        warnings=folded.warnings
        + generate_candidates_and_warn(in_force.values(), folded.folds[TEST]),
    )
    if validation := folded.folds.get(VALIDATION):
        generate_candidates(
            (recipe for recipe in in_force.values() if recipe.has_budget()), validation
        )
    resolved = {name: resolve(recipe, validation) for name, recipe in in_force.items()}
    chosen = {name: each.recipe for name, each in resolved.items()}
    first = next(iter(chosen)) if len(chosen) > 1 else POPULAR
    baselines = dict.fromkeys([POPULAR, TRENDING, *chosen], first)
    measured = _measured(chosen, folded, baselines, list(resolved.values()))
    dated = {name: recipe.but(rules=asked[name].rules) for name, recipe in chosen.items()}
    return Compared(measured.evaluation, measured.report, dated, folded.recognised)


def _trained(recipe: Recipe, folded: PreparedEvents) -> PreparedEvents:
    """The same folds with the recipe's candidates, and with whatever `auto` has to say."""
    accounts: dict[str, Diagnostics] = {}

    def keep(name: str, fitted: Fitted) -> None:
        if fitted.diagnostics:
            accounts[name] = fitted.diagnostics

    # The newest comes first, as in a run, so that the earlier ones find their models fitted.
    for name, fold in folded.folds.items():
        generate_candidates([recipe], fold, partial(keep, name))
    return replace(folded, warnings=folded.warnings + warnings_for_folds(accounts))


def _measured(
    recipes: Mapping[str, Recipe],
    folded: PreparedEvents,
    baselines: Mapping[str, str],
    resolved: Sequence[Resolved],
) -> Measured:
    fold, last = folded.folds[TEST], list(recipes)[-1]
    found = measure(recipes, fold, baselines, keep_lists=True)
    if not found.evaluation.users:
        raise InputError("The split leaves no user with a new item to find.")
    of_budgets = [text for each in resolved for text in each.warnings]
    report = Report(
        "Evenhand",
        found.evaluation,
        after=last,
        before=baselines[last],
        names={name: name for name in recipes},
        warnings=list(dict.fromkeys(folded.warnings + of_budgets)),
        samples=samples(found, fold, baselines[last], last),
        quality=DataQuality(folded.counts | found.evaluation.counts),
        long_tail=long_tail_meaning(folded.popularity),
    )
    return Measured(found.evaluation, report)


def _id_columns(events: Table, folded: PreparedEvents) -> dict[str, Any]:
    """The caller's own columns of the user and the item, unless those are nested fields."""
    own = {normalised_name(str(name)): name for name in events.columns}
    names = {
        role: normalised_name(getattr(folded.events.source.columns, role))
        for role in ("user", "item")
    }
    return {role: own[name] for role, name in names.items() if name in own}


def _id_types(events: Table, folded: PreparedEvents) -> DataFrame:
    """A Spark table whose `user` and `item` have the types that the lists' ids should have."""
    ids = folded.events.rows.select("user", "item")
    if isinstance(events, DataFrame):
        for role, name in _id_columns(events, folded).items():
            kind = events.schema[name].dataType
            # The ids in an array are of the type of its elements.
            ids = ids.withColumn(role, ids[role].cast(getattr(kind, "elementType", kind)))
    return ids


def _in_kind(lists: DataFrame, events: Table, items: Table | None, folded: PreparedEvents) -> Table:
    """The lists in the kind of table that the events came in, with ids of the same type."""
    if isinstance(events, DataFrame):
        return lists
    table: pd.DataFrame = lists.toPandas()
    for role, name in _id_columns(events, folded).items():
        columns = [events[name]]
        if role == "item" and folded.items and isinstance(items, pd.DataFrame):
            # A pinned or a new item may have no events.
            columns.insert(0, items.rename(columns=str)[folded.items.settings.columns.item])
        distinct = (column.dropna().drop_duplicates() for column in columns)
        known = {x: id_ for own in distinct for x, id_ in zip(texts(own), own, strict=True)}
        table[role] = table[role].map(lambda text, known=known: known.get(text, text))
    return table.sort_values(["user", "rank"], ignore_index=True)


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
        partial(
            exclusions_of, rules[0] if len(set(map(repr, rules))) == 1 else Rules(repeats=repeats)
        ),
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
