"""The contract that every model and re-ranker keeps, as checks to run on your own class.

Each check makes lists on Spark, as a run does, for a small synthetic shop. It raises
AssertionError if the contract is broken, and InputError for what would also stop a run.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

from evenhand.api.fitting import prepare_in_memory
from evenhand.api.inputs import active_or_local_session
from evenhand.dataset.folds import FINAL, Fold
from evenhand.dataset.table_store import MemoryTableStore
from evenhand.models.base import Model
from evenhand.models.popular import Popular
from evenhand.recommend.lists import make_lists
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.tables import FROM_MODEL

USERS, ITEMS, TASTES, K = 120, 60, 3, 5


def check_model(model: Model, spark: SparkSession | None = None) -> None:
    """Checks that a model scores some user, and gives the same lists however users are divided."""
    rules = Rules(repeats=model.needs_repeats)
    lists = _checked_lists(Recipe(model=model, rerank=(), k=K, rules=rules), spark)
    if not _from_model(lists).any():
        raise AssertionError(f"{model.type} has no opinion for any user.")


def check_reranker(reranker: Reranker, spark: SparkSession | None = None) -> None:
    """Checks that a re-ranker keeps lists full, and gives the same however users are divided.

    It is tried as it is set, and at the strongest strength of its ladder.
    """
    strongest = [reranker.at(reranker.ladder[-1])] if reranker.ladder else []
    for step in (reranker.at() if reranker.has_budget() else reranker, *strongest):
        lists = _checked_lists(Recipe(model=Popular(), rerank=(step,), k=K), spark)
        if (_from_model(lists) < K).any():
            raise AssertionError(f"{step.type} shortens lists that had enough candidates.")


def shop() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The events and the items that the checks use. Users mostly keep to one of three aisles."""
    random, aisle = np.random.default_rng(0), np.arange(ITEMS) % TASTES
    rows = []
    for user in range(USERS):
        liking = np.where(aisle == user % TASTES, 10, 1) / np.sqrt(1 + np.arange(ITEMS))
        for item in random.choice(ITEMS, random.integers(4, 14), p=liking / liking.sum()):
            rows.append((user, item, 1_700_000_000 + random.integers(10**7), random.integers(1, 6)))
    items = {"item": range(ITEMS), "title": [f"Item {n}" for n in range(ITEMS)], "category": aisle}
    places = {"lat": 48 + aisle / 10, "lon": 11 + np.arange(ITEMS) / 1000}
    return pd.DataFrame(rows, columns=["user", "item", "time", "value"]), pd.DataFrame(
        items | places
    )


def _from_model(lists: pd.DataFrame) -> pd.Series:
    """How many entries of each list the model proposed."""
    return lists["sources"].map(lambda sources: sources.count(FROM_MODEL))


def _checked_lists(recipe: Recipe, spark: SparkSession | None) -> pd.DataFrame:
    """The recipe's lists for the shop. Raises if they depend on how users are partitioned."""
    spark = spark or active_or_local_session(recipe.signals())
    events, items = shop()
    # A column that the re-ranker reads is made up, since the shop cannot know it.
    for step in recipe.rerank:
        items = items.assign(**dict.fromkeys(set(step.needs().columns) - set(items), "some"))
    fold = prepare_in_memory(events, [recipe], items, spark=spark, only=[FINAL]).folds[FINAL]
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
    served = make_lists(recipe, Fold(fold.log, fold.selection, training, MemoryTableStore()))
    return pd.DataFrame(row.asDict() for row in served.lists.orderBy("user").collect())
