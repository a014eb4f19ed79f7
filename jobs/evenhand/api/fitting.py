"""Fits and compares recipes on a table of events, with no home, pipeline file or MLflow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame

from evenhand.api.folding import PreparedEvents, Section, prepare_in_memory
from evenhand.api.inputs import Table, texts
from evenhand.api.results import Measured, count_exposure, samples, with_ids
from evenhand.config.load import validated
from evenhand.dataset.folds import FINAL, TEST, VALIDATION
from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.metrics.evaluation import BASE, POPULAR, SKYLINE, TRENDING
from evenhand.models.auto.account import Diagnostics, warnings_for_folds
from evenhand.models.base import Fitted
from evenhand.recipes.candidates import generate_candidates, generate_candidates_and_warn
from evenhand.recipes.steps import step_by_step
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.resolving import Resolved, make_lists, resolve
from evenhand.report.content import DataQuality, Report
from evenhand.report.wording import long_tail_meaning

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
