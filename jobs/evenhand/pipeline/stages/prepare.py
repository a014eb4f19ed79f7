"""The `prepare` stage: numbers the ids, groups the events by user, and splits them into folds.

`make_folds` does the work, for a run and for the API alike. `prepare` writes its result to the
run's work folder.
"""

import datetime as dt
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import (
    FINAL_FOLD,
    TEST_FOLD,
    VALIDATION_FOLD,
    Fold,
    Folds,
    build_folds,
    require_events,
    select_fold_events,
)
from evenhand.dataset.item_columns import item_column, item_column_names, require_column
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.popularity import outlier_items, outlier_users_warning
from evenhand.dataset.stats import FoldStats
from evenhand.dataset.user_attributes import (
    MIN_GROUP_USERS,
    USER_ATTRIBUTES,
    Attribute,
    AttributeRows,
    build_user_attributes,
)
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import end_of_day
from evenhand.ingest.sources.base import FrozenInput, Source
from evenhand.models.base import built_in_types
from evenhand.models.popular import Popular
from evenhand.models.trending import Trending
from evenhand.pipeline.folds import ATTRIBUTES_FILE, EVENT_TYPES_FILE
from evenhand.pipeline.items import build_item_table, without_blocked
from evenhand.pipeline.results import StageResult
from evenhand.pipeline.run import FoldFiles, Run
from evenhand.pipeline.run_input import (
    read_items_copy,
    read_listed_item_ids,
    read_user_rows,
    source_of,
)
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.apply import require_columns, rule_warnings
from evenhand.recommend.rules.base import ItemChoice
from evenhand.recommend.rules.settings import Rules
from evenhand.recommend.shelf_folds import attribute_of
from evenhand.recommend.shelves import MAIN, USER, guarantees_section, rules_section, with_main
from evenhand.spark import tables
from evenhand.spark.parquet import FileTableStore, TableStore

ALL_FOLDS = (FINAL_FOLD, TEST_FOLD, VALIDATION_FOLD)
# The settings under `prepare` that remove events from the metrics, as papers do.
RESEARCH_FILTERS = ("k_core", "min_user_events", "require_location")
# Samples and gifts have no price, so a small share of such sales is no cause for a warning.
MAX_UNPRICED = 0.05


def prepare(spark: SparkSession, run: Run) -> StageResult:
    for name in (*ALL_FOLDS, "guests", USER_ATTRIBUTES, ATTRIBUTES_FILE, EVENT_TYPES_FILE):
        (run.work / name).delete()
    prepared = make_folds(
        spark,
        run.pipeline,
        source_of(run),
        read_items_copy(run),
        user_rows=read_user_rows(spark, run),
        erased=ErasedUsers.read(run.root),
        listed_ids=read_listed_item_ids(spark, run)
        if run.pipeline.needs_items_without_events
        else None,
        log_tables=FileTableStore(spark, run.work),
        fold_tables=lambda name: FileTableStore(spark, run.work / name),
    )
    run.items_path.write_table(pa.Table.from_pandas(prepared.log.items))
    if prepared.log.event_types:
        (run.work / EVENT_TYPES_FILE).write_json(prepared.log.event_types)
    if of_users := prepared.log.user_attributes:
        (run.work / ATTRIBUTES_FILE).write_json([each.model_dump() for each in of_users.attributes])
    for name, fold in prepared.folds.items():
        FoldFiles(run.work / name).write(fold)
    return StageResult(counts=prepared.counts, warnings=prepared.warnings)


@dataclass(frozen=True)
class PreparedLog:
    """A log's folds, and what was counted and noticed while making them."""

    log: NumberedLog
    # A row for each numbered item, as `build_item_table` gives it.
    items: pd.DataFrame
    # By name, the newest first. A fold that the split leaves empty on one side is missing.
    folds: dict[str, Fold]
    counts: dict[str, int]
    warnings: list[str]


def make_folds(
    spark: SparkSession,
    pipeline: Pipeline,
    source: Source,
    items_file: pd.DataFrame | None,
    *,
    listed_ids: DataFrame | None,
    log_tables: TableStore,
    fold_tables: Callable[[str], TableStore],
    user_rows: AttributeRows | None,
    erased: ErasedUsers,
    other_recipes: Sequence[Recipe] = (),
    fold_names: Collection[str] = ALL_FOLDS,
) -> PreparedLog:
    """Makes the folds of a log, with all that the pipeline's recipes will read from them.

    Args:
        spark: The session.
        pipeline: The settings.
        source: The log, which has been ingested.
        items_file: The `items` of the pipeline's `ItemsFile`, if it has one.
        listed_ids: That file's column `id`, if items without events may be on a list or have one.
        log_tables: Where the users' numbers, timelines and attributes are stored.
        fold_tables: Given a fold's name, returns where its tables are stored.
        user_rows: The rows of the users file, if there is one.
        erased: The users whom `forget` has erased.
        other_recipes: Recipes that will use the folds too, besides the pipeline's.
        fold_names: The folds that are wanted. A validation fold is made only if it is needed.
    """
    frozen, recipes = source.frozen, [*pipeline.recipes(), *other_recipes]
    inputs = {content for recipe in recipes for content in recipe.inputs()}
    needs_values = "value" in inputs or pipeline.popularity.popcount.weight == "value"
    listed_users = None
    if user_rows and any(m.reads_user_attributes for m in pipeline.models()):
        listed_users = user_rows.rows.select("id")
    log = NumberedLog.of(
        source.events(
            spark, tables.PRICED_EVENTS if frozen.source.columns.price else tables.EVENTS
        ),
        log_tables,
        has_times=frozen.source.has_times,
        with_titles=bool(frozen.source.columns.title),
        with_values=needs_values,
        with_baskets=pipeline.has_item_or_column_shelf and bool(frozen.source.columns.basket),
        with_types="types" in inputs,
        roles=frozen.source.events,
        type_weights=pipeline.source.type_weights,
        guests=source.guests(spark),
        extra_ids=None if listed_ids is None else listed_ids.toDF("item"),
        listed_users=listed_users,
    )
    warnings: list[str] = []
    attribute_rows = [user_rows] if user_rows else []
    if names := frozen.source.columns.names_of("user_attributes"):
        events = source.events(spark, tables.EVENT_ATTRIBUTES)
        attribute_rows.append(AttributeRows.of_log(names, events))
    if attribute_rows:
        active = None if listed_users is None else log.timelines.where("size(items) > 0")
        attributes, warnings = build_user_attributes(
            log.users, attribute_rows, log_tables, erased, active
        )
        log = replace(log, user_attributes=attributes)

    items = build_item_table(log.items, items_file, pipeline.items)
    stated_rules = _stated_rules(pipeline, other_recipes)
    for section, rules, _ in stated_rules:
        require_columns(rules, items, section)
    _require_shelf_columns(pipeline, items, log.attributes)
    _require_guarantee_columns(pipeline, other_recipes, items)
    items = without_blocked(items, _blocked_by_all([pipeline, *other_recipes], frozen.date))

    selections = select_fold_events(
        log,
        items,
        pipeline.prepare,
        pipeline.split,
        end_of_day(frozen.date, pipeline.timezone),
        pipeline.rules.repeats,
        with_validation=bool(pipeline.compare) or any(recipe.has_budget() for recipe in recipes),
    )
    selections = {name: each for name, each in selections.items() if name in fold_names}
    folds = build_folds(log, items, selections, pipeline.popularity, inputs, fold_tables)
    require_events(folds, needs_values)

    if folds.by_name:
        name, newest = next(iter(folds.by_name.items()))
        for section, rules, k in stated_rules:
            warnings += rule_warnings(rules, newest.catalogue, k, frozen.date, section)
        warnings += _outlier_warnings(folds.stats[name], items)
        warnings += _price_warnings(newest.catalogue)
    warnings += [*_reason_warnings(pipeline), *measurement_warnings(pipeline), *folds.warnings]
    return PreparedLog(log, items, folds.by_name, _counts(folds, frozen), warnings)


def _stated_rules(
    pipeline: Pipeline, other_recipes: Sequence[Recipe]
) -> list[tuple[str, Rules, int]]:
    """Returns each section of rules that the user wrote: its key, its rules, and its lists' k."""
    sections = [
        (rules_section(name), shelf.stated_rules(pipeline), shelf.recipe(pipeline).k)
        for name, shelf in with_main(pipeline.shelves).items()
    ]
    return sections + [(rules_section(MAIN), recipe.rules, recipe.k) for recipe in other_recipes]


def _require_shelf_columns(
    pipeline: Pipeline, items: pd.DataFrame, attributes: Sequence[Attribute]
) -> None:
    """Raises unless each shelf's column is one of the items or of the users, and has values."""
    for name, shelf in pipeline.shelves.items():
        if not (column := shelf.column):
            continue
        setting = f"shelves.{name}.for"
        is_of_items = column.strip().casefold() in item_column_names(items)
        attribute, model = attribute_of(shelf, items, attributes), shelf.recipe(pipeline).model
        if attributes and not (attribute or is_of_items):
            raise InputError(
                f"{setting} names {column!r}, which is neither a column of the items file nor one "
                f"of the users' attributes: {', '.join(each.name for each in attributes)}."
            )
        if not attribute:
            _require_values(items, column, setting)
        elif attribute.bounds:
            raise InputError(
                f"{setting}: {column} holds many numbers, whose ranges would move from night to "
                "night. Give the users a column of fixed bands, such as 30-39, and name that."
            )
        elif not attribute.group_names:
            raise InputError(
                f"{setting}: no {column} has {MIN_GROUP_USERS} users, as a list needs."
            )
        elif not isinstance(model, Popular | Trending):
            raise InputError(
                f"shelves.{name}.model: a shelf for a users' attribute takes trending or popular."
            )


def _price_warnings(catalogue: Catalogue) -> Iterator[str]:
    """Warns if a column of prices leaves many of the sales without one."""
    items = catalogue.items
    if "price" in items and (sales := items["goal_events"]).any():
        share = sales[items["price"].isna()].sum() / sales.sum()
        if share > MAX_UNPRICED:
            yield (
                f"{share:.0%} of the sales are of items without a price, which add nothing to the "
                "revenue. If prices are written like 1,299, set `decimal` under source or items."
            )


def _require_guarantee_columns(
    pipeline: Pipeline, other_recipes: Sequence[Recipe], items: pd.DataFrame
) -> None:
    """Raises if a guarantee is for a column that the items lack, or that is empty."""
    stated = [(MAIN, recipe.guarantees) for recipe in (pipeline, *other_recipes)]
    stated += [(name, shelf.guarantees) for name, shelf in pipeline.shelves.items()]
    for name, guarantees in stated:
        for key, column in guarantees.columns():
            _require_values(items, column, f"{guarantees_section(name)}.{key}")


def _require_values(items: pd.DataFrame, column: str, setting: str) -> None:
    require_column(items, column, setting)
    if item_column(items, column).eq("").all():
        raise InputError(f"{setting}: no item has a value in {column!r}.")


def _blocked_by_all(recipes: Sequence[Recipe], date: dt.date) -> list[str | ItemChoice]:
    """Returns the entries of `rules.block` that all these recipes have in force on that date."""
    first, *others = (recipe.on(date).rules.block for recipe in recipes)
    return [entry for entry in first if all(entry in blocklist for blocklist in others)]


def _counts(folds: Folds, frozen: FrozenInput) -> dict[str, int]:
    counts, roles = dict(folds.counts), frozen.source.events
    if without_events := counts.pop("users_without_events", 0):
        counts |= {
            "users": counts["users"] - without_events,
            "users_without_events": without_events,
        }
    if roles and (roles.interest or roles.shown):
        # The timelines hold every event but the duplicates and those that were only shown.
        shown = frozen.events - counts["events"] - counts["duplicates"]
        interests = counts.get("interests", 0)
        goals = counts["events"] - interests - counts.get("dislikes", 0)
        counts |= {"goals": goals, "interests": interests, "shown": shown}
        counts["events"] += shown
    if TEST_FOLD in folds.by_name:
        stats = folds.stats[TEST_FOLD]
        counts["training_events"] = int(stats.events.sum())
        counts["training_users"] = stats.training_users
        counts["training_items"] = int(np.count_nonzero(stats.users))
    if FINAL_FOLD in folds.by_name:
        counts["catalogue_items"] = folds.by_name[FINAL_FOLD].catalogue.size
        counts["prepared_events"] = int(folds.stats[FINAL_FOLD].events.sum())
    return counts


def _outlier_warnings(stats: FoldStats, items: pd.DataFrame) -> Iterator[str]:
    """Warns of users and items with so many events that they are likely bots or placeholders."""
    users_events = [events for _, events in stats.outlier_users]
    total = int(stats.popularity_events.sum()) + sum(users_events)
    if users_events:
        yield (
            f"{outlier_users_warning(users_events, total)} Nor do they move the split. "
            "If this is no real user, remove it with `evenhand forget`."
        )
    for item in outlier_items(stats.popularity_events):
        if items["allowed"][item]:
            events = stats.popularity_events[item]
            yield (
                f"The item “{items['id'][item]}” holds {events / total:.0%} of the events "
                f"({events:,}), as a fee or a placeholder for missing ids would. If it is no real "
                "item, leave it out with source.filter, or add it to rules.block."
            )


def _reason_warnings(pipeline: Pipeline) -> Iterator[str]:
    """If `reasons` is on, warns of each personal model that cannot give any."""
    if not pipeline.reasons:
        return
    for shelf in with_main(pipeline.shelves).values():
        model = shelf.recipe(pipeline).model
        is_explained = any(part.gives_reasons or not part.is_personal for part in model.parts())
        if shelf.for_ == USER and not is_explained:
            yield (
                f"The model {model.type} gives no reasons, so `because` is empty for its items. "
                f"These do: {', '.join(built_in_types(lambda kind: kind.gives_reasons))}."
            )


def measurement_warnings(pipeline: Pipeline) -> Iterator[str]:
    """Warns where the metrics do not describe the lists that will be published."""
    if not pipeline.source.has_times:
        yield (
            "The log has no times. Any events that are held out are drawn at random, so the "
            "metrics do not show how well the lists predict, and will be higher than in use. "
            "Repeated rows count once, and PageRank has no order of events to go by."
        )
    split = pipeline.split
    if split.days and (split.at or split.method in ("last_per_user", "random")):
        setting = "split.at" if split.at else f"split.method: {split.method}"
        yield f"What is held out follows {setting}, and not split.days."
    filters = [f"prepare.{name}" for name in RESEARCH_FILTERS if getattr(pipeline.prepare, name)]
    if filters and split.method != "none":
        yield (
            f"The metrics leave out the events removed by {' and '.join(filters)}, as papers do. "
            "The published lists count them as seen, and leave removed users to rules.fallback."
        )
