"""`audit` and `rerank`: Evenhand's metrics and re-rankers for the lists of any other model.

Such lists are called external. The split that comes with them becomes a fold, and they become that
fold's candidates. From there on, the same functions do the work as in a night.
"""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.api.inputs import Table, read_items, require_compatible_session, require_signals
from evenhand.api.results import MetricsResult, lists_with_ids, report_on
from evenhand.dataset.folds import Fold, build_folds
from evenhand.dataset.numbered_log import NumberedLog, item_numbers
from evenhand.dataset.popularity import outlier_users_warning
from evenhand.dataset.settings import Popularity, Prepare
from evenhand.dataset.splits import Cut, filtered_selection
from evenhand.dataset.stats import FoldStats
from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.ingest.readers.times import read_times
from evenhand.metrics.list_stats import POPULAR, SKYLINE
from evenhand.metrics.per_user import in_same_row
from evenhand.models.base import Fitted, Model
from evenhand.pipeline.items import build_item_table
from evenhand.recommend.budget import Budget
from evenhand.recommend.candidates import candidates_table_name
from evenhand.recommend.lists import make_lists
from evenhand.recommend.measuring import measure, resolve
from evenhand.recommend.recipe import Recipe, RerankSettings
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.recommend.rules.settings import Rules
from evenhand.settings import validated
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, Totals, map_blocks, never_broadcast, sum_blocks
from evenhand.spark.parquet import MemoryTableStore

# Libraries such as implicit and Faiss fill short lists up with the lowest float, or with item -1.
PADDING_SCORE, PADDING_ITEMS = -1e30, ("-1", "-1.0")
# What an audit counts in each set of lists, whose name goes in the braces.
FLAWS = {
    "unserved": "Test users without a list in {}, who score zero",
    "short": "Lists in {} that are shorter than k, whose empty places are misses",
    "tied": "Lists in {} whose scores or ranks mostly tie, so that item ids decide their order",
    "seen": "Entries of {} that their user has in training, which are misses",
    "unknown": "Entries of {} that training lacks, which count as long tail",
}


class AuditResult(MetricsResult):
    """The result of `audit`. It has the attributes of `MetricsResult`, such as `metrics`."""


@dataclass(frozen=True)
class RerankedLists:
    """The result of `rerank`.

    Attributes:
        lists: The columns `user`, `item`, `rank` (from 1) and `score`. The ids have the types that
            they had in the candidates.
        budget: The strength that `max_ndcg_loss` bought, if a step has one. Its `sentence()` says
            so in words.
        warnings: A sentence for each thing to know about the input or the lists.
    """

    lists: DataFrame
    budget: Budget | None
    warnings: list[str]


def audit(
    lists: DataFrame | Mapping[str, DataFrame],
    train: DataFrame,
    test: DataFrame,
    *,
    k: int = 10,
    items: Table | None = None,
    head_share: float = 0.2,
    repeats: bool = False,
) -> AuditResult:
    """Measures the accuracy and the bias of any lists against held-out events.

    Ids are compared as text, in which a whole float such as 7.0 is `7`. An empty place, a seen item
    and an item that training lacks are each counted in a warning. An item that a list holds twice
    keeps its best place, and padding is left out.

    Args:
        lists: A Spark DataFrame with `user`, `item`, and `rank` (lowest first) or `score` (highest
            first); with both, rank decides. It is compared with the most popular items. Or several
            such DataFrames by name, each of which is compared with the first.
        train: The events that the model learnt from, with `user`, `item` and perhaps `time`. Every
            event counts, whatever its type.
        test: The events that were held out from it, in the same form.
        k: How many places of each list count.
        items: A Spark or pandas DataFrame with `item` and any of `title`, `category`, `lat` and
            `lon`.
        head_share: The share of the items, the most popular ones, that is not long tail.
        repeats: Whether an item that the user has in training can be a hit.

    Returns:
        The metrics and the report.

    Raises:
        InputError: A column is missing, a list's row has no user, item or order, or the lists and
            the events share no users or no items.

    Example:
        >>> from evenhand import api
        >>> train = spark.createDataFrame([(1, "tea"), (2, "tea"), (2, "mug")], ["user", "item"])
        >>> test = spark.createDataFrame([(1, "mug")], ["user", "item"])
        >>> lists = spark.createDataFrame([(1, "mug", 1)], ["user", "item", "rank"])
        >>> float(api.audit(lists, train, test, k=1).metrics.loc["lists", "ndcg_at_1"])
        1.0
    """
    sets = dict(lists) if isinstance(lists, Mapping) else {"lists": lists}
    names = list(sets)
    if not names or {POPULAR, SKYLINE} & set(names):
        raise InputError(f"Give at least one set of lists, and call none {POPULAR} or {SKYLINE}.")
    if not 1 <= k <= limits.MAX_K:
        raise InputError(f"k is {k}, but must be from 1 to {limits.MAX_K:,}.")
    popularity = validated(Popularity, {"head_share": head_share}, "audit")
    external = ExternalFold.of(train, test, [*sets.values()], items, popularity, repeats)

    fold, rules = external.fold, Rules(repeats=repeats, fallback="none")
    recipes = {
        name: Recipe(model=ExternalModel(number=number), rerank=(), k=k, depth=k, rules=rules)
        for number, name in enumerate(names)
    }
    candidates = {
        name: external.store_candidates(each, "all_users") for name, each in recipes.items()
    }
    baseline = names[0] if len(names) > 1 else POPULAR
    measurement = measure(recipes, fold, dict.fromkeys([POPULAR, *names], baseline))
    evaluation = measurement.evaluation
    if not evaluation.users:
        raise InputError("No user has a test item that is not in their training events.")

    flaws = {
        "Events without a user or an item, which are left out": external.events_without_ids,
        "Entries that only pad a list, which are left out": external.padding,
    }
    for name, rows in candidates.items():
        if not evaluation.metrics[name]["users_served"]:
            raise InputError(
                f"No test user has a list in {name}. Ids are compared as text, so 17 and 17.0 are "
                "two users."
            )
        count_flaws = partial(_count_flaws, k, fold.catalogue.size, repeats)
        totals = sum_blocks(rows.where("size(truth) > 0"), count_flaws)
        flaws |= {text.format(name): totals[flaw] for flaw, text in FLAWS.items()}
    report = report_on(
        "Audit",
        measurement,
        fold,
        names=names,
        baseline=baseline,
        popularity=popularity,
        counts={
            "rejected": external.events_without_ids,
            "training_events": int(external.stats.events.sum()),
            "training_users": fold.catalogue.training_users,
            "training_items": fold.catalogue.size,
        },
        warnings=[f"{text}: {count:,}." for text, count in flaws.items() if count],
    )
    return AuditResult(evaluation, report)


def _count_flaws(k: int, known_items: int, repeats: bool, block: Block) -> Totals:
    """Counts each of the `FLAWS` in a block's lists."""
    lists = block.ragged("items")
    return {
        "unserved": np.sum(lists.lengths == 0),
        "short": np.sum((lists.lengths > 0) & (lists.lengths < k)),
        "tied": block["tied"].sum(),
        "seen": 0 if repeats else in_same_row(lists, block.ragged("history")).sum(),
        "unknown": np.sum(lists.values >= known_items),
    }


def rerank(
    candidates: DataFrame,
    train: DataFrame,
    steps: Sequence[Reranker | Mapping[str, Any]] = Model.default_chain,
    *,
    k: int = 10,
    items: Table | None = None,
    validation: DataFrame | None = None,
    head_share: float = 0.2,
) -> RerankedLists:
    """Re-ranks any model's scored candidates, and returns each user's top k.

    Nothing is filled in: the lists hold only the candidates, less any padding. An item without
    events counts as long tail.

    Args:
        candidates: A Spark DataFrame with `user`, `item` and `score`.
        train: The events that say how popular each item is, with `user` and `item`. PageRank needs
            `time` too, and the GraphFrames jars in the session.
        steps: The chain of re-rankers, as under `rerank` in a pipeline file. A step that trains a
            model, such as `by_model`, is not available.
        k: The length of a list.
        items: A Spark or pandas DataFrame with `item` and the columns that the steps group by.
        validation: Events that neither `train` nor the model has seen, on which `max_ndcg_loss`
            is measured.
        head_share: The share of the items, the most popular ones, that is not long tail.

    Returns:
        The lists, and what a budget chose.

    Raises:
        InputError: A setting is wrong, a column is missing, or a user has too many candidates.

    Example:
        The mug scores a little lower than the tea, but it is far less popular.

        >>> from evenhand import api
        >>> events = [(1, "tea"), (2, "tea"), (3, "tea"), (3, "mug")]
        >>> train = spark.createDataFrame(events, ["user", "item"])
        >>> scores = [(4, "tea", 1.0), (4, "mug", 0.9)]
        >>> candidates = spark.createDataFrame(scores, ["user", "item", "score"])
        >>> result = api.rerank(candidates, train, [{"type": "eqnet", "lambda": 1}], k=1)
        >>> result.lists.select("user", "item", "rank").collect()
        [Row(user=4, item='mug', rank=1)]
    """
    settings = validated(
        RerankSettings, {"steps": steps, "k": k, "head_share": head_share}, "rerank"
    )
    recipe = Recipe(model=ExternalModel(), rerank=settings.steps, k=k, rules=Rules(fallback="none"))
    if "score" not in map(str.lower, candidates.columns):
        raise InputError(f"The candidates have no `score`: {', '.join(candidates.columns)}.")
    require_signals(train.sparkSession, recipe.signals(), "time" in map(str.lower, train.columns))
    if validation is None and recipe.has_budget():
        raise InputError("max_ndcg_loss is measured on validation events, and none were given.")
    if not any(step.needs().columns for step in recipe.rerank):
        items = None
    popularity = Popularity(head_share=head_share)
    external = ExternalFold.of(train, validation, [candidates.drop("rank")], items, popularity)

    recipe = recipe.but(depth=_checked_depth(external.lists[0]))
    stored = external.store_candidates(recipe, "listed_users")
    fold = external.fold.with_signals(recipe.signals(), popularity).with_untrained()
    resolved = resolve(recipe, fold)
    final = make_lists(resolved.recipe, fold)

    lists = lists_with_ids(final.lists, fold)
    for role, field in zip(("user", "item"), candidates.select("user", "item").schema, strict=True):
        lists = lists.withColumn(role, lists[role].cast(field.dataType))
    warnings = [*_input_warnings(external, stored, recipe), *final.warnings, *resolved.warnings]
    return RerankedLists(lists, resolved.budget, warnings)


def _checked_depth(lists: DataFrame) -> int:
    """Returns the most candidates that a user has. Raises if they or their scores are too large."""
    largest = F.greatest(F.array_max("scores"), -F.array_min("scores"))
    depth, score = lists.agg(F.max(F.size("items")), F.max(largest)).collect()[0]
    if depth > limits.MAX_DEPTH:
        raise InputError(f"A user has {depth:,} candidates; the limit is {limits.MAX_DEPTH:,}.")
    if not np.isfinite(score):
        raise InputError("A candidate's score is infinite, or too large for a 32-bit float.")
    return int(depth)


def _input_warnings(
    external: "ExternalFold", candidates: DataFrame, recipe: Recipe
) -> Iterator[str]:
    users, without_history, tied = candidates.agg(
        F.count("*"), F.count_if(F.size("history") == 0), F.count_if("tied")
    ).collect()[0]
    if external.padding:
        yield f"Candidates that only pad a list, which are left out: {external.padding:,}."
    if tied:
        yield f"Users whose best scores mostly tie, so that item ids decide their order: {tied:,}."
    if users_events := [events for _, events in external.stats.outlier_users]:
        yield outlier_users_warning(users_events, int(external.stats.events.sum()))
    if without_history and any(step.needs().histories for step in recipe.rerank):
        yield (
            f"{without_history:,} of {users:,} users have no training events, so there is no "
            "history to match their lists to; ids are compared as text."
        )


class ExternalModel(Model):
    """Stands in a recipe for the model behind the set of external lists with this number."""

    type: Literal["external"] = "external"
    number: int = 0

    def fit(self, training: Training) -> Fitted:
        raise InputError("The model behind external lists cannot be fitted again.")


@dataclass(frozen=True)
class ExternalFold:
    """A fold of an external split, with the sets of external lists in the fold's numbers."""

    fold: Fold
    stats: FoldStats
    # For each set of lists: `user`, and best first `items`, `scores` and `order` (the sort key).
    lists: list[DataFrame]
    # How many events lack an id, and how many rows only pad a list. Both are left out.
    events_without_ids: int
    padding: int

    @staticmethod
    def of(
        train: DataFrame,
        test: DataFrame | None,
        lists: Sequence[DataFrame],
        items: Table | None,
        popularity: Popularity,
        repeats: bool = False,
    ) -> "ExternalFold":
        """Checks and numbers the tables that `audit` or `rerank` was given."""
        require_compatible_session(train.sparkSession)
        # Stock and regions would be rules for `popular`, which external lists need not follow.
        listed_items = items_settings = None
        if items is not None:
            items_file = read_items(items, with_availability=False)
            listed_items = items_file.items.drop(columns="region", errors="ignore")
            items_settings = items_file.settings
        events, without_ids, real_items_like_padding = _union_train_and_test(train, test)
        entries, padding = _list_entries(lists, real_items_like_padding)
        log = NumberedLog.of(events, MemoryTableStore(), extra_ids=entries.select("user", "item"))
        item_table = build_item_table(log.items, listed_items, items_settings)

        every_item = np.ones(len(item_table), bool)
        selection = filtered_selection(log.timelines, Prepare(), dt.datetime.max, every_item)
        selection = replace(selection, repeats=repeats, item_keys=log.item_keys)
        if test is not None:
            selection = selection.then(Cut("external"))
        folds = build_folds(
            log, item_table, {"external": selection}, popularity, (), lambda _: MemoryTableStore()
        )
        stats = folds.stats["external"]
        if not folds.by_name:
            side = "held-out" if stats.training_users else "training"
            raise InputError(f"There are no {side} events.")
        fold = folds.by_name["external"]
        # Users who have a list and no events count too.
        fold = replace(fold, training=replace(fold.training, users=log.users.count()))

        # The items of the training events have the lowest numbers.
        ids = fold.catalogue.with_untrained.items["id"]
        by_user = _lists_by_user(entries, log.users, item_numbers(entries, ids))
        lowest = by_user.agg(F.min(F.array_min("items"))).collect()[0][0]
        if lowest >= fold.catalogue.size:
            raise InputError(
                f"No item of the lists, such as {ids[lowest]!r}, is among those of the training "
                f"events, such as {ids[0]!r}; ids are compared as text."
            )
        sets = [by_user.where(F.col("set") == number).drop("set") for number in range(len(lists))]
        return ExternalFold(fold, stats, sets, without_ids, padding)

    def store_candidates(
        self, recipe: Recipe, rows_for: Literal["all_users", "listed_users"]
    ) -> DataFrame:
        """Stores a set of lists in the fold as the recipe's candidates, and returns them.

        There is a row for each user of the fold, or only for those who have a list.
        The further column `tied` marks the lists whose top mostly ties.
        """
        assert isinstance(recipe.model, ExternalModel)
        item_filter, k = ItemFilter(recipe.rules, self.fold.catalogue), recipe.k

        def with_baseline(block: Block) -> Columns:
            columns = {name: block.ragged(name) for name in ("history", "truth", "items", "scores")}
            popular = item_filter.exclusions(block).first_allowed(item_filter.by_popularity, k)
            return {**columns, "depth": columns["items"].lengths, "popular": popular}

        # One entry more than k, since a tie with it decides who is on the list.
        top = F.slice("order", 1, k + 1)
        lists = self.lists[recipe.model.number].select(
            "user",
            *(F.slice(name, 1, recipe.depth).alias(name) for name in ("items", "scores")),
            (2 * F.size(F.array_distinct(top)) <= F.size(top)).alias("tied"),
        )
        join = "left" if rows_for == "all_users" else "right"
        rows = self.fold.training.histories.join(never_broadcast(lists), "user", join)
        rows = rows.fillna({"tied": False})
        candidates = map_blocks(rows, with_baseline, f"{tables.CANDIDATES}, tied boolean")
        return self.fold.tables.keep(candidates_table_name(recipe), candidates)


def _union_train_and_test(
    train: DataFrame, test: DataFrame | None
) -> tuple[DataFrame, int, list[str]]:
    """Returns the usable events, how many lack an id, and which `PADDING_ITEMS` have events."""
    rows = _as_events(train, held_out=False)
    if test is not None:
        rows = rows.unionByName(_as_events(test, held_out=True))
    rows = rows.localCheckpoint()
    usable, without_ids, real_items_like_padding = rows.agg(
        F.count_if(F.col("item").isNotNull() & ~F.col("held_out")),
        F.count_if(F.isnull("item")),
        F.collect_set(F.when(F.col("item").isin(*PADDING_ITEMS), F.col("item"))),
    ).collect()[0]
    if not usable:
        raise InputError("There are no training events.")
    return rows.dropna(subset="item"), without_ids, real_items_like_padding


def _as_events(events: DataFrame, held_out: bool) -> DataFrame:
    """Returns one side of the external split as `tables.EVENTS` and `held_out`. All are goals."""
    present = _require_ids(events, "test events" if held_out else "training events")
    # `type` serves only to tell events apart, so that they are not dropped as duplicates. Without
    # times, equal rows may well be repeat visits. And an event on both sides is two events.
    kind = F.col("type").cast("string") if "type" in present else F.lit("")
    if "time" not in present:
        kind = F.monotonically_increasing_id().cast("string")
    # Times only order these events, so one that is missing or unreadable may as well come first.
    times = [*([_times(events)] if "time" in present else []), F.timestamp_micros(F.lit(0))]
    value = "try_cast(value as double)" if "value" in present else "double(null)"
    return events.select(
        *_ids_as_text(events),
        F.coalesce(*times).alias("time"),
        F.expr(value).alias("value"),
        F.concat_ws(" ", F.lit(held_out), kind).alias("type"),
        F.lit(False).alias("dislike"),
        *(F.lit(None).cast("string").alias(unread) for unread in ("title", "basket")),
        F.lit(held_out).alias("held_out"),
    )


def _times(events: DataFrame) -> Column:
    """Reads the column `time` with ingest's reader of times."""
    if events.select("time").dtypes[0][1].startswith(("timestamp", "date")):
        return F.col("time").cast("timestamp")

    def microseconds(cells: pd.Series) -> pd.Series:
        instants = read_times(pa.array(cells, from_pandas=True), None, "UTC")
        return instants.cast(pa.int64()).to_pandas(integer_object_nulls=True)

    instant = F.pandas_udf(microseconds, "long")("time")  # type: ignore[call-overload]
    # A number that is too small to be a time, such as a position in a session, orders them as well.
    number = F.expr("try_cast(time as double)")
    position = F.when(F.abs(number) < 1e9, number * 1e6).cast("long")
    return F.timestamp_micros(F.coalesce(instant, position))


def _list_entries(
    lists: Sequence[DataFrame], real_items_like_padding: list[str]
) -> tuple[DataFrame, int]:
    """Returns the rows of all sets of lists but the padding, and how many rows are padding."""
    rows = reduce(DataFrame.unionByName, map(_as_entries, lists, range(len(lists))))
    padding_ids = [id_ for id_ in PADDING_ITEMS if id_ not in real_items_like_padding]
    is_padding = (F.col("score") <= PADDING_SCORE) | F.col("item").isin(padding_ids)
    rows = rows.withColumn("is_padding", is_padding.eqNullSafe(True)).localCheckpoint()
    is_incomplete = F.isnull("item") | F.isnull("order") | F.isnan("order")
    total, padding, incomplete = rows.agg(
        F.count("*"), F.count_if("is_padding"), F.count_if(is_incomplete & ~F.col("is_padding"))
    ).collect()[0]
    if incomplete:
        raise InputError(f"The user, item, rank or score is missing from {incomplete:,} list rows.")
    if total == padding:
        raise InputError("The lists have no rows.")
    return rows.where(~F.col("is_padding")), padding


def _as_entries(lists: DataFrame, number: int) -> DataFrame:
    """Returns a set of lists as `user`, `item`, its number as `set`, `order` and `score`."""
    present = _require_ids(lists, "lists")
    if not present & {"rank", "score"}:
        raise InputError("The lists need a column `rank` or `score` to give their order.")
    score = (F.col("score") if "score" in present else F.lit(None)).cast("double")
    order = F.col("rank").cast("double") if "rank" in present else -score
    return lists.select(
        *_ids_as_text(lists), F.lit(number).alias("set"), order.alias("order"), score.alias("score")
    )


def _lists_by_user(entries: DataFrame, users: DataFrame, items: DataFrame) -> DataFrame:
    """Returns a row for each set and user. An item that a list repeats keeps its best place."""
    entry = F.struct("order", "item", F.coalesce("score", F.lit(0)).cast("float").alias("score"))
    grouped = (
        entries.withColumnsRenamed({"user": "user_id", "item": "id"})
        .join(F.broadcast(items), "id", "inner")
        .groupBy("set", F.col("user_id").alias("id"))
        .agg(F.sort_array(F.collect_list(entry)).alias("entries"))
    )
    firsts = F.expr("filter(entries, (x, i) -> array_position(entries.item, x.item) = i + 1)")
    # Only lists that do repeat an item pay for that search.
    is_distinct = F.size(F.array_distinct("entries.item")) == F.size("entries")
    distinct = F.when(is_distinct, F.col("entries")).otherwise(firsts)
    fields = {"items": "item", "scores": "score", "order": "order"}
    columns = (distinct[field].alias(name) for name, field in fields.items())
    numbered = grouped.join(never_broadcast(users), "id", "inner")
    return numbered.select("set", "user", *columns).localCheckpoint()


def _require_ids(table: DataFrame, name: str) -> set[str]:
    """Raises unless the table has `user` and `item`. Returns its columns' names in lower case."""
    present = {column.lower() for column in table.columns}
    for needed in ("user", "item"):
        if needed not in present:
            raise InputError(f"The {name} have no column `{needed}`: {', '.join(table.columns)}.")
    return present


def _ids_as_text(table: DataFrame) -> tuple[Column, Column]:
    """Returns `user` and `item` as text, in which 7.0 is `7`. `item` is null if either one is."""

    def as_text(name: str) -> Column:
        column = F.col(name)
        if table.select(column).dtypes[0][1] not in ("float", "double"):
            return column.cast("string")
        whole = F.expr(f"try_cast({name} as decimal(38, 0))")
        return F.when(column == whole, whole.cast("string")).otherwise(column.cast("string"))

    item = F.when(F.col("user").isNotNull(), as_text("item"))
    return as_text("user").alias("user"), item.alias("item")
