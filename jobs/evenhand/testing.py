"""Checks that your own model or re-ranker keeps the contract. Call them from your own tests.

Each check makes lists on Spark, as a run does, for the small synthetic shop of `shop`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

from evenhand.api.fitting import prepare_in_memory
from evenhand.api.inputs import active_or_local_session
from evenhand.dataset.folds import FINAL_FOLD, Fold
from evenhand.models.base import Model
from evenhand.models.popular import Popular
from evenhand.recommend.lists import make_lists
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.parquet import MemoryTableStore
from evenhand.spark.tables import FROM_MODEL

USERS, ITEMS, AISLES, K = 120, 60, 3, 5


def check_model(model: Model, spark: SparkSession | None = None) -> None:
    """Checks that a model scores some user, and gives the same lists however users are partitioned.

    Args:
        model: An instance of your class, with the settings to try.
        spark: The session. By default it is the active one, or else a new local one.

    Raises:
        AssertionError: The model breaks the contract.
        InputError: The model has a fault that would also stop a run, such as scores that are NaN.

    Example:
        >>> from evenhand.models.popular import Popular
        >>> check_model(Popular(), spark)
    """
    rules = Rules(repeats=model.needs_repeats)
    lists = _checked_lists(Recipe(model=model, rerank=(), k=K, rules=rules), spark)
    if not _entries_from_model(lists).any():
        raise AssertionError(f"{model.type} gives no score for any user.")


def check_reranker(reranker: Reranker, spark: SparkSession | None = None) -> None:
    """Checks that a re-ranker keeps lists full, and the same however users are partitioned.

    It is tried as it is set, and at the strongest strength of its ladder.

    Args:
        reranker: An instance of your class, with the settings to try.
        spark: The session. By default it is the active one, or else a new local one.

    Raises:
        AssertionError: The re-ranker breaks the contract.
        InputError: It has a fault that would also stop a run, such as listing an item twice.

    Example:
        >>> from evenhand.recommend.rerankers.eqnet import EqNet
        >>> check_reranker(EqNet(), spark)
    """
    strongest = [reranker.with_strength(reranker.ladder[-1])] if reranker.ladder else []
    for step in (reranker.with_strength() if reranker.has_budget() else reranker, *strongest):
        lists = _checked_lists(Recipe(model=Popular(), rerank=(step,), k=K), spark)
        if (_entries_from_model(lists) < K).any():
            raise AssertionError(f"{step.type} shortens lists that had enough candidates.")


def shop() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Makes a synthetic shop of 120 users and 60 items, which is the same every time.

    Each user mostly keeps to one of three aisles, which are the items' categories.

    Returns:
        The events and the items, as pandas tables. A time is in seconds since 1970, and a value is
        a rating from 1 to 5.

    Example:
        >>> events, items = shop()
        >>> events.columns.tolist()
        ['user', 'item', 'time', 'value']
        >>> items.columns.tolist()
        ['item', 'title', 'category', 'lat', 'lon']
    """
    random, numbers = np.random.default_rng(0), np.arange(ITEMS)
    aisle, rows = numbers % AISLES, []
    for user in range(USERS):
        liking = np.where(aisle == user % AISLES, 10, 1) / np.sqrt(1 + numbers)
        for item in random.choice(ITEMS, random.integers(4, 14), p=liking / liking.sum()):
            rows.append((user, item, 1_700_000_000 + random.integers(10**7), random.integers(1, 6)))
    items = {
        "item": numbers,
        "title": [f"Item {number}" for number in numbers],
        "category": aisle,
        "lat": 48 + aisle / 10,
        "lon": 11 + numbers / 1000,
    }
    return pd.DataFrame(rows, columns=["user", "item", "time", "value"]), pd.DataFrame(items)


def _entries_from_model(lists: pd.DataFrame) -> pd.Series:
    """Counts the entries of each list that came from the model, and not from the fallback."""
    return lists["sources"].map(lambda sources: sources.count(FROM_MODEL))


def _checked_lists(recipe: Recipe, spark: SparkSession | None) -> pd.DataFrame:
    """Returns the recipe's lists for the shop. Raises if they depend on the partitions."""
    spark = spark or active_or_local_session(recipe.signals())
    events, items = shop()
    # A column that the re-ranker reads is made up, since the shop cannot know it.
    for step in recipe.rerank:
        items = items.assign(**dict.fromkeys(set(step.needs().columns) - set(items), "some"))
    fold = prepare_in_memory(events, [recipe], items, spark=spark, only=[FINAL_FOLD]).folds[
        FINAL_FOLD
    ]
    together, apart = (_lists(recipe, fold, partitions) for partitions in (1, 3))
    if not together["items"].map(list).equals(apart["items"].map(list)):
        raise AssertionError(
            "The lists changed when the users were partitioned otherwise. Seed what is random, "
            "and let no user's result depend on the others in their block."
        )
    return together


def _lists(recipe: Recipe, fold: Fold, partitions: int) -> pd.DataFrame:
    histories = fold.training.histories.repartition(partitions, "user")
    training = replace(fold.training, histories=histories)
    final = make_lists(recipe, Fold(fold.log, fold.selection, training, MemoryTableStore()))
    return pd.DataFrame(row.asDict() for row in final.lists.orderBy("user").collect())
