"""`fit` and `compare`: recipes on a table of events."""

import datetime as dt
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame, SparkSession

from evenhand.api.inputs import (
    Table,
    active_or_local_session,
    column_as_text,
    read_items,
    read_users,
    require_compatible_session,
    require_signals,
    to_spark,
)
from evenhand.api.results import MetricsResult, lists_with_ids, report_on
from evenhand.config.pipeline import Pipeline
from evenhand.dataset.folds import FINAL_FOLD, TEST_FOLD, VALIDATION_FOLD, Fold
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.sources.base import IngestRequest
from evenhand.ingest.sources.dataframe import DataFrameSource
from evenhand.metrics.exposure import ExposureCounter
from evenhand.metrics.list_stats import BASE, POPULAR, SKYLINE, TRENDING
from evenhand.pipeline.folds import training_windows
from evenhand.pipeline.stages.prepare import ALL_FOLDS, make_folds
from evenhand.pipeline.stages.train import fit_and_score, train_folds
from evenhand.recommend.candidates import generate_candidates
from evenhand.recommend.guarantees.enforce import Enforced
from evenhand.recommend.lists import make_lists
from evenhand.recommend.measuring import measure, resolve
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelves import MAIN
from evenhand.settings import validated
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.parquet import MemoryTableStore, from_pandas
from evenhand.spark.tasks import Workers

RecipeLike = Recipe | Mapping[str, Any]
# A section of a pipeline file, as a dict.
Section = Mapping[str, Any] | None


@dataclass(frozen=True, repr=False)
class FitResult(MetricsResult):
    """The result of `fit`. It has the attributes of `MetricsResult` too, such as `metrics`.

    Attributes:
        recipe: The recipe with the strength that its budget bought. It prints as the lines to
            paste into a pipeline file.
        lists: Every user's list, made from all events, with the columns `user`, `item`, `rank`
            and `score`. It is the kind of table that the events came in, with the same id types.
        recognised: What was recognised in the events and the items, such as "goal: purchase".
        guarantees: If the recipe has any, what they cost (`summary`), and a `table` with each
            value's bounds and exposure. One that cannot be met is among the `warnings`.
    """

    recipe: Recipe
    lists: Table
    recognised: list[str]
    guarantees: Enforced | None = None


@dataclass(frozen=True, repr=False)
class CompareResult(MetricsResult):
    """The result of `compare`. It has the attributes of `MetricsResult` too, such as `metrics`.

    Attributes:
        recipes: Each recipe by name, with the strength that its budget bought.
        recognised: What was recognised in the events and the items, such as "goal: purchase".
    """

    recipes: dict[str, Recipe]
    recognised: list[str]


def fit(
    events: Table,
    recipe: RecipeLike | None = None,
    *,
    items: Table | None = None,
    users: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
) -> FitResult:
    """Measures a recipe on held-out events, and makes every user's list from all events.

    It does what a night does, and publishes nothing: it spends any budget on a validation fold,
    measures each step of the chain on the test fold, and makes the lists on the final fold.

    Args:
        events: A Spark or pandas DataFrame, whose columns, times and event types are recognised as
            a log's are. A column called `user`, `item`, `time`, `value` or `price` has that role.
            Rows without an id are left out with a warning, and so are up to 5% of other unusable
            rows. A pandas table goes to the active Spark session, or else starts a local one.
        recipe: A `Recipe`, or a dict with the keys `model`, `rerank`, `k`, `depth`, `rules` and
            `guarantees` of a pipeline file. The defaults are those of a pipeline file.
        items: A DataFrame of either kind, read as an items file is. A column called `item`,
            `title`, `category`, `price`, `region`, `lat`, `lon` or `available` has that role.
        users: A DataFrame of either kind, read as a users file is. The metrics are then given for
            groups of users by each attribute, in `evaluation.user_groups` and in the report. `auto`
            learns from the attributes, and gives a list to the table's users without events too.
        split: That section of a pipeline file, as a dict. The default is by time, or
            `last_per_user` without times. It cannot be `none`. A time without an offset is in UTC.
        prepare: That section of a pipeline file, as a dict.
        popularity: That section of a pipeline file, as a dict.
        source: What recognition cannot decide, such as `{"events": {"interest": ["glance"]}}`. It
            takes these keys of a pipeline's `source`: `columns`, `events`, `time_format`,
            `item_separator`, `decimal`, `filter`, `dislikes`, `whole_ids` and `type_weights`.

    Returns:
        The lists, their metrics and the report.

    Raises:
        InputError: A setting is wrong, or the tables cannot be used.

    Example:
        >>> from evenhand import api, testing
        >>> events, items = testing.shop()
        >>> result = api.fit(events, {"model": {"type": "popular"}, "rerank": [], "k": 3})
        >>> result.lists.columns.tolist()
        ['user', 'item', 'rank', 'score']
        >>> len(result.lists) == 3 * events["user"].nunique()
        True
        >>> result.metrics.index.tolist()
        ['popular', 'trending', 'base']
    """
    stated = validated(Recipe, recipe or {}, "The recipe")
    prepared = prepare_in_memory(
        events, [stated], items, split, prepare, popularity, source, users=users
    )
    in_force, final = stated.on(prepared.date), prepared.folds[FINAL_FOLD]

    folds = prepared.folds
    trained = train_folds(folds, lambda name: fit_and_score({MAIN: in_force}, {MAIN: folds[name]}))
    resolved = resolve(in_force, prepared.folds.get(VALIDATION_FOLD))
    steps = step_by_step(resolved.recipe)
    measured = _measure(steps, BASE, prepared, trained.warnings + resolved.warnings)
    final_lists = make_lists(resolved.recipe, final)
    counter = ExposureCounter.of(final.catalogue)
    exposure = counter.figures(sum_blocks(final_lists.lists, counter.totals))

    enforced = final_lists.enforced
    report = measured.report.for_recipe(resolved.recipe, resolved.budget, exposure, enforced)
    unmet = enforced.summary.unmet() if enforced else []
    return FitResult(
        measured.evaluation,
        replace(
            report,
            warnings=report.warnings + final_lists.warnings + unmet,
            auto=trained.diagnostics,
        ),
        resolved.recipe.but(rules=stated.rules),
        _as_callers_table(final_lists.lists, prepared, events, items),
        prepared.recognised,
        enforced,
    )


def compare(
    events: Table,
    recipes: Mapping[str, RecipeLike],
    *,
    items: Table | None = None,
    users: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
) -> CompareResult:
    """Measures several recipes on one split. Equal models are fitted once.

    The metrics are of the test fold, so the best of many recipes looks better than it is. The
    command `evenhand compare` picks on validation data.

    Args:
        events: As for `fit`.
        recipes: The recipes by name, each as for `fit`. Each is compared with the first, and a
            single one with `popular`. All must agree in `k` and `rules.repeats`.
        items: As for `fit`.
        users: As for `fit`.
        split: As for `fit`.
        prepare: As for `fit`.
        popularity: As for `fit`.
        source: As for `fit`.

    Returns:
        Each recipe's metrics, and the report.

    Raises:
        InputError: A setting is wrong, or the tables cannot be used.

    Example:
        >>> from evenhand import api, testing
        >>> events, items = testing.shop()
        >>> plain = api.Recipe(model={"type": "popular"}, rerank=[])
        >>> fairer = plain.but(rerank=[{"type": "fair", "p": 0.8}])
        >>> result = api.compare(events, {"plain": plain, "fairer": fairer})
        >>> tail_share = result.metrics["aplt_at_10"]
        >>> bool(tail_share["fairer"] > tail_share["plain"])
        True
    """
    stated = {name: validated(Recipe, each, f"The recipe {name}") for name, each in recipes.items()}
    if not stated or {POPULAR, SKYLINE} & stated.keys():
        raise InputError(f"Give at least one recipe, and call none {POPULAR} or {SKYLINE}.")
    if len({(recipe.k, recipe.rules.repeats) for recipe in stated.values()}) > 1:
        raise InputError("Recipes can be compared only if they agree in k and rules.repeats.")
    sections = split, prepare, popularity, source
    prepared = prepare_in_memory(
        events, [*stated.values()], items, *sections, users=users, only=[TEST_FOLD, VALIDATION_FOLD]
    )
    in_force = {name: recipe.on(prepared.date) for name, recipe in stated.items()}

    warnings = generate_candidates(in_force.values(), prepared.folds[TEST_FOLD])
    if validation := prepared.folds.get(VALIDATION_FOLD):
        generate_candidates(filter(Recipe.has_budget, in_force.values()), validation)

    chosen = {}
    for name, recipe in in_force.items():
        resolved = resolve(recipe, validation)
        chosen[name] = resolved.recipe
        warnings += resolved.warnings
    baseline = next(iter(chosen)) if len(chosen) > 1 else POPULAR
    measured = _measure(chosen, baseline, prepared, warnings)
    chosen = {name: recipe.but(rules=stated[name].rules) for name, recipe in chosen.items()}
    return CompareResult(measured.evaluation, measured.report, chosen, prepared.recognised)


@dataclass(frozen=True)
class PreparedEvents:
    """The folds of a caller's events, and what was found on the way."""

    # The call's settings, completed with what was recognised. Its recipe is the first one.
    pipeline: Pipeline
    # The day of the newest event, on which dated rules must be in force.
    date: dt.date
    folds: dict[str, Fold]
    recognised: list[str]
    counts: dict[str, int]
    warnings: list[str]


def prepare_in_memory(
    events: Table,
    recipes: Sequence[Recipe],
    items: Table | None = None,
    split: Section = None,
    prepare: Section = None,
    popularity: Section = None,
    source: Section = None,
    *,
    users: Table | None = None,
    only: Collection[str] = ALL_FOLDS,
    spark: SparkSession | None = None,
) -> PreparedEvents:
    """Does the work of the stages `ingest`, `prepare` and `popularity`, with no work folder.

    The arguments are those of `fit`, but that all the `recipes` will share the folds. `only` names
    the folds that are wanted, and `spark` is the session for a pandas table.
    """
    signals = {signal for recipe in recipes for signal in recipe.signals()}
    if not isinstance(events, DataFrame):
        events = to_spark(spark or active_or_local_session(signals), events)
    spark = events.sparkSession
    require_compatible_session(spark)

    log = DataFrameSource(events, source)
    ingested = log.ingest(IngestRequest(Workers(spark), dt.datetime.now(dt.UTC)))
    require_signals(spark, signals, log.frozen.source.has_times)
    items_file = None if items is None else read_items(items, log.sample_ids(spark, "item"))
    user_rows, users_file = (None, None) if users is None else read_users(users, log, spark)

    # Each recipe is checked as a pipeline file with these sections would be.
    sections = {"split": split, "prepare": prepare, "popularity": popularity}
    settings: dict[str, Any] = {key: dict(section) for key, section in sections.items() if section}
    settings |= {"name": "api", "source": log.frozen.source}
    settings["items"] = items_file.settings if items_file else None
    pipeline, *_ = [
        validated(Pipeline, dict(each.but()) | settings, "The call") for each in recipes
    ]
    if pipeline.split.method == "none":
        raise InputError("The split must hold events out, so split.method cannot be none.")

    listed_ids = None
    if items_file and any(recipe.places_untrained_items for recipe in recipes):
        listed_ids = from_pandas(spark, items_file.items[["id"]], "id string")
    prepared = make_folds(
        spark,
        pipeline,
        log,
        items_file.items if items_file else None,
        listed_ids=listed_ids,
        log_tables=MemoryTableStore(),
        fold_tables=lambda _: MemoryTableStore(),
        user_rows=user_rows,
        erased=ErasedUsers({}),
        other_recipes=recipes[1:],
        fold_names=only,
    )
    if TEST_FOLD in only and TEST_FOLD not in prepared.folds:
        raise InputError("The split leaves one side empty, so nothing can be measured.")

    windows = training_windows(
        pipeline,
        prepared.log,
        lambda: prepared.items,
        _shared_rules(recipes, ingested.date),
        {content for recipe in recipes for content in recipe.inputs()},
        lambda _: MemoryTableStore(),
    )
    folds = {
        name: windows.register_fold(fold.with_signals(signals, pipeline.popularity))
        for name, fold in prepared.folds.items()
    }
    recognised = [*ingested.schema.recognised, *(items_file.recognised if items_file else ())]
    warnings = ingested.warnings + prepared.warnings
    if users_file:
        recognised += users_file.schema.recognised
        warnings += users_file.warnings(pipeline.validation.max_rejected)
    return PreparedEvents(pipeline, ingested.date, folds, recognised, prepared.counts, warnings)


def _shared_rules(recipes: Sequence[Recipe], date: dt.date) -> Rules:
    """Returns the rules under which the recipes' shared models learn from earlier windows.

    If the recipes differ in their rules, only `repeats` is kept, in which all must agree.
    """
    first, *others = (recipe.on(date).without_merchandising().rules for recipe in recipes)
    return first if all(rules == first for rules in others) else Rules(repeats=first.repeats)


def _measure(
    recipes: Mapping[str, Recipe], baseline: str, prepared: PreparedEvents, warnings: list[str]
) -> MetricsResult:
    """Measures recipes on the test fold. Their changes count from the lists called `baseline`."""
    fold = prepared.folds[TEST_FOLD]
    baselines = dict.fromkeys([POPULAR, TRENDING, *recipes], baseline)
    measurement = measure(recipes, fold, baselines, keep_lists=True)
    if not measurement.evaluation.users:
        raise InputError("The split leaves no user with a new item to find.")
    report = report_on(
        "Evenhand",
        measurement,
        fold,
        names=list(recipes),
        baseline=baseline,
        popularity=prepared.pipeline.popularity,
        counts=prepared.counts,
        warnings=prepared.warnings + warnings + measurement.guarantee_warnings(),
    )
    return MetricsResult(measurement.evaluation, report)


def _as_callers_table(
    lists: DataFrame, prepared: PreparedEvents, events: Table, items: Table | None
) -> Table:
    """Returns the final fold's lists in the kind of table that the events came in.

    The ids get the types that they came with. Those from a nested field stay text.
    """
    rows, pipeline = lists_with_ids(lists, prepared.folds[FINAL_FOLD]), prepared.pipeline
    headers = {normalised_name(str(name)): name for name in events.columns}
    id_columns = {
        role: headers[name]
        for role in ("user", "item")
        if (name := normalised_name(getattr(pipeline.source.columns, role))) in headers
    }
    if isinstance(events, DataFrame):
        for role, name in id_columns.items():
            id_type = events.schema[name].dataType
            # The ids in an array have the type of its elements.
            id_type = getattr(id_type, "elementType", id_type)
            if role == "user":
                # A user of the users' table whose id cannot have this type will never be asked for.
                rows = rows.where(f"try_cast(user as {id_type.simpleString()}) is not null")
            rows = rows.withColumn(role, rows[role].cast(id_type))
        return rows

    table: pd.DataFrame = rows.toPandas()
    for role, name in id_columns.items():
        columns = [events[name]]
        if role == "item" and pipeline.items and isinstance(items, pd.DataFrame):
            # A pinned or a new item may have no events.
            columns.insert(0, items.rename(columns=str)[pipeline.items.columns.item])
        originals: dict[str, Any] = {}
        for ids in (column.dropna().drop_duplicates() for column in columns):
            originals |= zip(column_as_text(ids), ids, strict=True)
        if role == "user" and pd.api.types.is_numeric_dtype(events[name]):
            # Those whom only the users' table knows get the same type, if their ids can have it.
            others = {*table[role]} - originals.keys()
            originals |= {text: int(text) for text in others if re.fullmatch("0|[1-9][0-9]*", text)}
            table = table[table[role].isin(originals.keys())].copy()
        table[role] = table[role].map(lambda text, known=originals: known.get(text, text))
    return table.sort_values(["user", "rank"], ignore_index=True)
