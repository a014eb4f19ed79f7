"""Makes the caller's own split into a fold, and their lists into its candidates."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from evenhand.api.inputs import describe, event_rows, ids_as_text, require_ids, require_usable
from evenhand.dataset import splits
from evenhand.dataset.folds import TEST, Fold, build_folds
from evenhand.dataset.numbered_log import NumberedLog, item_numbers
from evenhand.dataset.selection import Cut
from evenhand.dataset.settings import Popularity, Prepare
from evenhand.dataset.stats import FoldStats
from evenhand.dataset.table_store import MemoryTableStore
from evenhand.dataset.training import Training
from evenhand.errors import InputError
from evenhand.models.base import Fitted, Model
from evenhand.recommend.candidates import candidates_table_name
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.rulebook import Rulebook
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks, never_broadcast

# Libraries such as implicit and Faiss fill short lists up with the lowest float, or with item -1.
PADDING_SCORE, PADDING_ITEMS = -1e30, ("-1", "-1.0")


class ExternalModel(Model):
    """Stands for the model behind the caller's set of lists with this number."""

    type: Literal["given"] = "given"
    number: int = 0

    def fit(self, training: Training) -> Fitted:
        raise InputError("The model behind lists that were given cannot be fitted again.")


@dataclass(frozen=True)
class ExternalFold:
    """A fold of the caller's own split, with their sets of lists in the fold's numbers."""

    fold: Fold
    census: FoldStats
    # For each set of lists: `user`, and best first `items`, `scores` and `order` (the sort key).
    lists: list[DataFrame]
    # These are left out: anonymous events, as in a pipeline, and list rows that stand for no item.
    events_without_ids: int
    padding: int

    @staticmethod
    def from_frames(
        train: DataFrame,
        test: DataFrame | None,
        lists: Sequence[DataFrame],
        items: pd.DataFrame | None,
        head: Popularity,
        repeats: bool = False,
    ) -> "ExternalFold":
        """Checks and numbers the caller's tables.

        Events have `user`, `item` and perhaps `time`. Lists have `rank` or `score` too.
        """
        require_usable(train.sparkSession)
        events, without_ids, real_ids = _events(train, test)
        entries, padding = _entries(lists, real_ids)
        log = NumberedLog.of(events, MemoryTableStore(), extra_ids=entries.select("user", "item"))
        described = describe(log, items)
        everything = np.ones(len(described), bool)
        selection = splits.filtered_selection(log.timelines, Prepare(), dt.datetime.max, everything)
        selection = replace(selection, repeats=repeats, item_keys=log.item_keys)
        if test is not None:
            selection = selection.then(Cut("given"))
        folds = build_folds(
            log, described, {TEST: selection}, head, (), lambda _: MemoryTableStore()
        )
        census = folds.stats[TEST]
        if not folds.by_name:
            raise InputError(
                f"There are no {'held-out' if census.training_users else 'training'} events."
            )

        fold = folds.by_name[TEST]
        described = fold.catalogue.with_untrained.items
        fold = replace(fold, training=replace(fold.training, users=log.users.count()))
        by_user = _by_user(entries, log.users, item_numbers(entries, described["id"]))
        first = by_user.agg(F.min(F.array_min("items"))).collect()[0][0]
        if first >= fold.catalogue.size:
            raise InputError(
                f"No item of the lists, such as {described['id'][first]!r}, is among those of the "
                f"training events, such as {described['id'][0]!r}; ids are compared as text."
            )
        sets = [by_user.where(F.col("set") == number).drop("set") for number in range(len(lists))]
        return ExternalFold(fold, census, sets, without_ids, padding)

    def offer(self, recipe: Recipe, users: Literal["left", "right"]) -> DataFrame:
        """Keeps a set of lists as the recipe's candidates, with `tied` for those that mostly tie.

        The `users` are those who have events, on the left, or those who have a list.
        """
        assert isinstance(recipe.model, ExternalModel)
        rulebook, k, depth = Rulebook(recipe.rules, self.fold.catalogue), recipe.k, recipe.depth

        def complete(block: Block) -> Columns:
            columns = {x: block.ragged(x) for x in ("history", "truth", "items", "scores")}
            popular = rulebook.exclusions(block).first_allowed(rulebook.by_popularity, k)
            return {**columns, "depth": columns["items"].lengths, "popular": popular}

        own = self.lists[recipe.model.number].select(
            "user",
            *(F.slice(name, 1, depth).alias(name) for name in ("items", "scores")),
            _mostly_tied(k).alias("tied"),
        )
        rows = self.fold.training.histories.join(never_broadcast(own), "user", users)
        rows = rows.fillna({"tied": False})
        candidates = map_blocks(rows, complete, f"{tables.CANDIDATES}, tied boolean")
        return self.fold.tables.keep(candidates_table_name(recipe), candidates)


def _events(train: DataFrame, test: DataFrame | None) -> tuple[DataFrame, int, list[str]]:
    """The usable events, how many lack an id, and which of `PADDING_ITEMS` are real items."""
    rows = event_rows(train, "training events").withColumn("held_out", F.lit(False))
    if test is not None:
        held_out = event_rows(test, "test events", held_out=True)
        rows = rows.unionByName(held_out.withColumn("held_out", F.lit(True)))
    # Times only order the events here, so one that is unreadable may as well come first.
    rows = rows.withColumn("time", F.coalesce("time", F.timestamp_micros(F.lit(0))))
    rows = rows.localCheckpoint()
    usable, without_ids, real_ids = rows.agg(
        F.count_if(F.col("item").isNotNull() & ~F.col("held_out")),
        F.count_if(F.isnull("item")),
        F.collect_set(F.when(F.col("item").isin(*PADDING_ITEMS), F.col("item"))),
    ).collect()[0]
    if not usable:
        raise InputError("There are no training events.")
    return rows.dropna(subset="item"), without_ids, real_ids


def _entries(lists: Sequence[DataFrame], real_ids: list[str]) -> tuple[DataFrame, int]:
    """The rows of all sets of lists that stand for an item, and how many do not."""
    rows = reduce(DataFrame.unionByName, map(_list_rows, lists, range(len(lists))))
    fillers = [id_ for id_ in PADDING_ITEMS if id_ not in real_ids]
    pads = ((F.col("score") <= PADDING_SCORE) | F.col("item").isin(fillers)).eqNullSafe(True)
    rows = rows.withColumn("pads", pads).localCheckpoint()
    gaps = F.isnull("item") | F.isnull("order") | F.isnan("order")
    total, padding, broken = rows.agg(
        F.count("*"), F.count_if("pads"), F.count_if(gaps & ~F.col("pads"))
    ).collect()[0]
    if broken:
        raise InputError(f"The user, item, rank or score is missing from {broken:,} list rows.")
    if total == padding:
        raise InputError("The lists have no rows.")
    return rows.where(~F.col("pads")), padding


def _list_rows(lists: DataFrame, number: int) -> DataFrame:
    present = require_ids(lists.columns, "lists")
    if not present & {"rank", "score"}:
        raise InputError("The lists need a column `rank` or `score` to give their order.")
    score = (F.col("score") if "score" in present else F.lit(None)).cast("double")
    order = F.col("rank").cast("double") if "rank" in present else -score
    return lists.select(
        *ids_as_text(lists), F.lit(number).alias("set"), order.alias("order"), score.alias("score")
    )


def _by_user(entries: DataFrame, users: DataFrame, items: DataFrame) -> DataFrame:
    """A row for each set and user. An item that a list repeats keeps its best place."""
    named = entries.withColumnsRenamed({"user": "user_id", "item": "id"})
    entry = F.struct("order", "item", F.coalesce("score", F.lit(0)).cast("float").alias("score"))
    grouped = (
        named.join(F.broadcast(items), "id", "inner")
        .groupBy("set", F.col("user_id").alias("id"))
        .agg(F.sort_array(F.collect_list(entry)).alias("entries"))
    )
    firsts = F.expr("filter(entries, (x, i) -> array_position(entries.item, x.item) = i + 1)")
    # Only lists that do repeat an item pay for the search.
    is_distinct = F.size(F.array_distinct("entries.item")) == F.size("entries")
    once = F.when(is_distinct, F.col("entries")).otherwise(firsts)
    arrays = {"items": "item", "scores": "score", "order": "order"}
    columns = (once[field].alias(name) for name, field in arrays.items())
    numbered = grouped.join(never_broadcast(users), "id", "inner")
    return numbered.select("set", "user", *columns).localCheckpoint()


def _mostly_tied(k: int) -> Column:
    """Whether ids decide much of a user's top k, since its scores or ranks are mostly equal."""
    # One entry more, since a tie with it decides who is on the list.
    top = F.slice("order", 1, k + 1)
    return 2 * F.size(F.array_distinct(top)) <= F.size(top)
