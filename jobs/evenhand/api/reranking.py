"""Evenhand's re-rankers for anyone's scored candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand import limits, tables
from evenhand.api.inputs import ANY_TIME_AS_NUMBER, items_table
from evenhand.api.numbering import Numbered, mostly_tied, numbered
from evenhand.catalogue import Catalogue, attribute_column
from evenhand.config.load import validated
from evenhand.config.rerank import DEFAULT_CHAIN, Calibrated, Fair, Reranking, Step, Steps, XQuad
from evenhand.config.training import PageRank, Popularity
from evenhand.data.outsized import user_warning, within_repeats
from evenhand.errors import InputError
from evenhand.popularity.graph import edges
from evenhand.ragged import Array
from evenhand.rerank.budget import Budget, spend
from evenhand.rerank.chain import chain_warnings
from evenhand.rerank.lists import Lister
from evenhand.spark.blocks import Block, Columns, map_blocks


@dataclass(frozen=True)
class Reranked:
    # `user`, `item`, `rank` from 1 and `score`. The ids have the types that they came with.
    lists: DataFrame
    budget: Budget | None
    warnings: list[str]


def rerank(
    candidates: DataFrame,
    train: DataFrame,
    steps: Sequence[Step | Mapping[str, Any]] = DEFAULT_CHAIN,
    *,
    k: int = 10,
    items: DataFrame | pd.DataFrame | None = None,
    validation: DataFrame | None = None,
    head_share: float = 0.2,
) -> Reranked:
    """Each user's top k of `candidates` (`user`, `item`, `score`), after the steps.

    Popularity comes from `train` (`user`, `item`, and `time` for PageRank). `items` has `item` and
    the columns that FA*IR groups by. `max_ndcg_loss` is measured on `validation`: events that
    neither `train` nor the model behind the scores has seen.
    """
    asked = validated(Reranking, {"steps": steps, "k": k, "head_share": head_share}, "rerank")
    chain: Steps = asked.steps
    needs_pagerank = any("pagerank" in step.signals() for step in chain)
    _check(candidates, train, validation, chain, needs_pagerank)
    scored = {"own": candidates.drop("rank")}
    data = numbered(
        train, validation, scored, _items(items, chain), Popularity(head_share=head_share)
    )
    numbers = train.sparkSession.createDataFrame(
        list(enumerate(data.described["id"])), tables.ITEMS
    )
    catalogue = _with_new_items(data)
    if needs_pagerank:
        ranks = _pagerank(train, numbers, data)
        catalogue.items["pagerank"] = np.pad(ranks, (0, catalogue.size - len(ranks)))
    pools = _as_candidates(data.users, asked.k).persist()
    try:
        users, strangers, tied, depth = _measure(pools)
        lister = Lister(catalogue, asked.k, depth, fallback=False, users=users)
        budget = spend(chain, lister, pools) if any(step.tunes() for step in chain) else None
        chain = budget.applied(chain) if budget else chain
        lists = lister.final(pools, chain).persist()
        missed = lists.agg(F.count_if("missed")).collect()[0][0]
    finally:
        pools.unpersist()
    warnings = _input_warnings(data, tied) + chain_warnings(chain, catalogue, asked.k, missed)
    if strangers and any(isinstance(step, XQuad | Calibrated) for step in chain):
        warnings.append(
            f"{strangers:,} of {users:,} users have no training events, so there is no history to "
            "match their lists to; ids are compared as text."
        )
    if budget:
        warnings += budget.warnings
    return Reranked(_with_ids(lists, numbers, candidates), budget, warnings)


def _check(
    candidates: DataFrame,
    train: DataFrame,
    validation: DataFrame | None,
    steps: Steps,
    needs_pagerank: bool,
) -> None:
    if "score" not in map(str.lower, candidates.columns):
        raise InputError(f"The candidates have no `score`: {', '.join(candidates.columns)}.")
    if needs_pagerank and "time" not in map(str.lower, train.columns):
        raise InputError("PageRank links consecutive items, so the training events need a `time`.")
    if needs_pagerank and not _has_graphframes(train.sparkSession):
        raise InputError(
            "PageRank needs the GraphFrames jars in this session's spark.jars; "
            "evenhand.spark.jars.graphframes_jars() fetches them and gives their paths."
        )
    if validation is None and any(step.tunes() for step in steps):
        raise InputError("max_ndcg_loss is measured on validation events, and none were given.")


def _input_warnings(data: Numbered, tied: int) -> list[str]:
    counts = {
        "Candidates that only pad a list, which are left out": data.padding,
        "Users whose best scores mostly tie, so that item ids decide their order": tied,
    }
    return [f"{text}: {count:,}." for text, count in counts.items() if count] + [
        user_warning(user, events, data.training_events)
        for user, events in data.outsized_users.items()
    ]


def _has_graphframes(spark: SparkSession) -> bool:
    jvm: Any = spark.sparkContext._jvm
    return bool(jvm.org.apache.spark.util.Utils.classIsLoadable("org.graphframes.GraphFrame"))


def _items(items: DataFrame | pd.DataFrame | None, steps: Steps) -> pd.DataFrame | None:
    """The ids, and the columns that FA*IR groups by, as text."""
    wanted = {attribute_column(x.column) for x in steps if isinstance(x, Fair) and x.column}
    if items is None or not wanted:
        return None
    names = [name for name in items.columns if attribute_column(name) in wanted]
    kept = items[[name for name in items.columns if name in ("item", *names)]]
    if isinstance(kept, DataFrame):
        kept = kept.select([kept[x].cast("string").alias(x) for x in kept.columns]).toPandas()
    described = items_table(kept)
    assert described is not None
    # Without the conversion, one gap in a column of integers would turn 7 into "7.0".
    values = kept.dropna(subset="item").reset_index(drop=True).convert_dtypes().astype("string")
    return described.assign(**{attribute_column(name): values[name] for name in names})


def _with_new_items(data: Numbered) -> Catalogue:
    """A team's model may offer items that have no events yet. They are long tail."""
    known = data.catalogue.items
    new = data.described[len(known) :].assign(users=0, events=0, tail=True)
    items = pd.concat([known, new], ignore_index=True) if len(new) else known
    return replace(data.catalogue, items=items.assign(popcount=items["events"]))


def _pagerank(train: DataFrame, numbers: DataFrame, data: Numbered) -> Array:
    from evenhand.popularity.pagerank import pagerank

    def counted(block: Block) -> Columns:
        items = block.ragged("items")
        return {"items": items.where(within_repeats(items, np.ones(len(items.values), bool)))}

    is_outsized = F.col("user").cast("string").isin(*data.outsized_users)
    events = (
        train.dropna(subset="user")
        .where(~is_outsized)
        .select(
            "user",
            F.col("item").cast("string").alias("id"),
            F.expr(ANY_TIME_AS_NUMBER).alias("time"),
        )
    )
    in_order = F.sort_array(F.collect_list(F.struct("time", "item")))["item"].alias("items")
    timelines = events.join(F.broadcast(numbers), "id", "inner").groupBy("user").agg(in_order)
    graph = edges(map_blocks(timelines.select("items"), counted, "items array<int>"))
    return pagerank(graph, data.catalogue.size, PageRank())[0]


def _as_candidates(users: DataFrame, k: int) -> DataFrame:
    items = F.col(tables.list_column("own"))
    return users.where(F.size(items) > 0).select(
        "user",
        "history",
        "truth",
        items.alias("items"),
        F.col("scores_own").alias("scores"),
        F.size(items).alias("depth"),
        F.array().cast("array<int>").alias("popular"),
        mostly_tied("own", k).alias("tied"),
    )


def _measure(candidates: DataFrame) -> tuple[int, int, int, int]:
    """The users, those without a history, those whose scores tie, and the longest list's length."""
    largest = F.greatest(F.array_max("scores"), -F.array_min("scores"))
    users, strangers, tied, depth, score = candidates.agg(
        F.count("*"),
        F.count_if(F.size("history") == 0),
        F.count_if("tied"),
        F.max("depth"),
        F.max(largest),
    ).collect()[0]
    if depth > limits.MAX_DEPTH:
        raise InputError(f"A user has {depth:,} candidates; the limit is {limits.MAX_DEPTH:,}.")
    if not np.isfinite(score):
        raise InputError("A candidate's score is infinite, or too large for a 32-bit float.")
    return users, strangers, tied, depth


def _with_ids(lists: DataFrame, numbers: DataFrame, given: DataFrame) -> DataFrame:
    user_type, item_type = (field.dataType for field in given.select("user", "item").schema)
    entries = lists.select("user", "scores", F.posexplode("items").alias("position", "item"))
    return entries.join(F.broadcast(numbers), "item", "inner").select(
        F.col("user").cast(user_type),
        F.col("id").cast(item_type).alias("item"),
        (F.col("position") + 1).alias("rank"),
        F.col("scores")[F.col("position")].alias("score"),
    )
