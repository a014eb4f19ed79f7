"""From anyone's DataFrames, with ids of any type, to the numbered tables that kernels read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from evenhand import limits, tables
from evenhand.api.inputs import (
    FIRST_LIST,
    PADDING,
    PADDING_ITEMS,
    TEST,
    TRAIN,
    event_rows,
    list_rows,
)
from evenhand.catalogue import Catalogue
from evenhand.config.training import Popularity
from evenhand.data.census import Census, build_catalogue, fold_numbers
from evenhand.data.outsized import MOST_REPEATS, activity, user_limit
from evenhand.errors import InputError
from evenhand.popularity.tail import long_tail


@dataclass(frozen=True)
class Numbered:
    """`users` has a row for each user of any input: `user` (the id), `history`, `truth`, and for
    each set of lists a `list_column`, `scores_<label>` and `order_<label>` (what sorted them), best
    first and each item once.
    """

    users: DataFrame
    catalogue: Catalogue
    # By item number: `id` and the items table's columns. It goes on past the catalogue's rows.
    described: pd.DataFrame
    # They are left out, as anonymous visits are from a pipeline.
    events_without_ids: int
    training_events: int
    # Rows of the lists that stand for no item. They are left out too.
    padding: int
    # The id of each, and the number of their training events.
    outsized_users: dict[str, int]


def numbered(
    train: DataFrame,
    test: DataFrame | None,
    lists: Mapping[str, DataFrame],
    items: pd.DataFrame | None,
    head: Popularity,
    repeats: bool = False,
) -> Numbered:
    """Events have `user`, `item` and perhaps `time`. Lists have `user`, `item`, and `rank` or
    `score`. `items` has `id` and any further columns of a catalogue.
    """
    parts = [event_rows(train, TRAIN, "training")]
    if test is not None:
        parts.append(event_rows(test, TEST, "test"))
    parts += [list_rows(frame, role) for role, frame in enumerate(lists.values(), FIRST_LIST)]
    rows = reduce(DataFrame.unionByName, parts)

    training_users, outsized = _count_users(parts[0])
    counts, without_ids, padding = _count_by_item(rows, outsized)
    if not training_users:
        raise InputError("There are no training events.")
    users, events, counted, test_events = (
        counts[["users", "events", "counted", "test"]].to_numpy().T
    )
    census = Census(users, events, counted, test_events, training_users)
    described = _describe(counts[["id"]], items)
    catalogue = build_catalogue(census, described)
    catalogue.items["tail"] = long_tail(catalogue.pop, head.head_share, head.head_by)
    if lists and not counts["listed"][census.users > 0].any():
        raise _no_shared_items(counts, catalogue)

    described = described.iloc[np.argsort(fold_numbers(census))].reset_index(drop=True)
    numbers = train.sparkSession.createDataFrame(list(enumerate(described["id"])), tables.ITEMS)
    joined = rows.withColumnRenamed("item", "id").join(F.broadcast(numbers), "id", "inner")
    by_user = _by_user(joined, list(lists), repeats)
    return Numbered(
        by_user, catalogue, described, without_ids, int(events.sum()), padding, outsized
    )


def mostly_tied(label: str, k: int) -> Column:
    """Whether ids decide much of a user's top k, since its scores or ranks are mostly equal."""
    # One entry more, since a tie with it decides who is on the list.
    top = F.slice(f"order_{label}", 1, k + 1)
    return (F.size(top) > 0) & (2 * F.size(F.array_distinct(top)) <= F.size(top))


def _count_users(train: DataFrame) -> tuple[int, dict[str, int]]:
    """The number of training users, and the events of those who are outsized."""
    users = train.dropna(subset="item").groupBy("user").agg(F.count("*").alias("events"))
    events, counts = activity(users)
    limit = user_limit(events, counts)
    outsized = users.where(F.col("events") > limit).collect() if limit else []
    return int(counts.sum()), {row.user: row.events for row in sorted(outsized)}


def _count_by_item(rows: DataFrame, outsized: Collection[str]) -> tuple[pd.DataFrame, int, int]:
    """The counts in id order, the number of events that lack an id, and that of padding rows."""
    role = F.col("role")
    gaps = F.isnull("item") | F.isnull("order") | F.isnan("order")
    kinds = {
        "events": role == TRAIN,
        "test": role == TEST,
        "listed": role >= FIRST_LIST,
        "padding": role == PADDING,
        "broken_entries": gaps & (role >= FIRST_LIST),
    }
    pairs = rows.groupBy("item", F.when(role == TRAIN, F.col("user")).alias("user")).agg(
        *(F.count_if(kind).alias(name) for name, kind in kinds.items())
    )
    say = F.when(F.col("user").isin(*outsized), 0).otherwise(F.least("events", F.lit(MOST_REPEATS)))
    counted = pairs.groupBy(F.col("item").alias("id")).agg(
        F.count("user").alias("users"),
        F.sum(say).alias("counted"),
        *(F.sum(name).alias(name) for name in kinds),
    )
    found = counted.coalesce(1).limit(limits.MAX_ITEMS + 1).collect()
    if len(found) > limits.MAX_ITEMS:
        raise InputError(f"There are more than {limits.MAX_ITEMS:,} items, which is the limit.")
    padding, real = sum(row.padding for row in found), []
    for row in found:
        if row.events + row.test or (row.listed and row.id not in PADDING_ITEMS):
            real.append(row)
        else:
            padding += row.listed
    if broken := sum(row.broken_entries for row in real):
        raise InputError(f"The user, item, rank or score is missing from {broken:,} list rows.")
    named = sorted((row for row in real if row.id is not None), key=lambda x: (len(x.id), x.id))
    without_ids = sum(row.events + row.test for row in real if row.id is None)
    return pd.DataFrame(named, columns=counted.columns), without_ids, padding


def _describe(ids: pd.DataFrame, items: pd.DataFrame | None) -> pd.DataFrame:
    if items is None:
        return ids.assign(allowed=True)
    if not ids["id"].isin(items["id"]).any():
        raise InputError(f"No item of the events, such as {ids['id'][0]!r}, is in the items table.")
    described = ids.merge(items, on="id", how="left", validate="one_to_one")
    return described.assign(allowed=True)


def _no_shared_items(counts: pd.DataFrame, catalogue: Catalogue) -> InputError:
    listed = counts["id"][counts["listed"] > 0]
    if listed.empty:
        return InputError("The lists have no rows.")
    return InputError(
        f"No item of the lists, such as {listed.iloc[0]!r}, is among those of the training "
        f"events, such as {catalogue.items['id'][0]!r}; ids are compared as text."
    )


def _by_user(rows: DataFrame, labels: list[str], repeats: bool) -> DataFrame:
    def having(role: int, value: Column) -> Column:
        return F.when(F.col("role") == role, value)

    entry = F.struct("order", "item", "score")
    ordered = range(TEST, FIRST_LIST + len(labels))
    grouped = rows.groupBy("user").agg(
        F.sort_array(F.collect_set(having(TRAIN, F.col("item")))).alias("history"),
        *(F.sort_array(F.collect_list(having(r, entry))).alias(f"role_{r}") for r in ordered),
    )
    tested = F.col(f"role_{TEST}.item")
    truth = F.array_distinct(tested) if repeats else F.array_except(tested, "history")
    columns = [truth.alias("truth")]
    for role, label in enumerate(labels, FIRST_LIST):
        once = _each_item_once(f"role_{role}")
        columns.append(once["item"].alias(tables.list_column(label)))
        columns.append(once["score"].alias(f"scores_{label}"))
        columns.append(once["order"].alias(f"order_{label}"))
    return grouped.select("user", "history", *columns)


def _each_item_once(entries: str) -> Column:
    """Keeps an item's best place. Only lists that do repeat an item pay for the search."""
    items = f"{entries}.item"
    first = F.expr(f"filter({entries}, (entry, i) -> array_position({items}, entry.item) = i + 1)")
    return F.when(F.size(F.array_distinct(items)) == F.size(entries), F.col(entries)).otherwise(
        first
    )
