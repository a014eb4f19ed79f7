"""Evenhand's re-rankers for anyone's scored candidates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.api.external_fold import ExternalFold, ExternalModel
from evenhand.api.inputs import read_items
from evenhand.api.results import with_ids
from evenhand.api.session import require_signals
from evenhand.config.load import validated
from evenhand.config.models import Model
from evenhand.dataset.outliers import outlier_users_warning
from evenhand.dataset.settings import Popularity, Rules
from evenhand.errors import InputError
from evenhand.recommend.budget import Budget
from evenhand.recommend.recipe import Recipe, RerankSettings
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.resolving import make_lists, resolve


@dataclass(frozen=True)
class Reranked:
    """What `rerank` gives: the lists, what a budget chose, and any warnings."""

    # `user`, `item`, `rank` from 1 and `score`. The ids have the types that they came with.
    lists: DataFrame
    budget: Budget | None
    warnings: list[str]


def rerank(
    candidates: DataFrame,
    train: DataFrame,
    steps: Sequence[Reranker | Mapping[str, Any]] = Model.default_chain,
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
    asked = validated(RerankSettings, {"steps": steps, "k": k, "head_share": head_share}, "rerank")
    recipe = Recipe(model=ExternalModel(), rerank=asked.steps, k=k, rules=Rules(fallback="none"))
    if "score" not in map(str.lower, candidates.columns):
        raise InputError(f"The candidates have no `score`: {', '.join(candidates.columns)}.")
    require_signals(train.sparkSession, recipe.signals(), "time" in map(str.lower, train.columns))
    if validation is None and recipe.has_budget():
        raise InputError("max_ndcg_loss is measured on validation events, and none were given.")

    columns = [name for step in recipe.rerank for name in step.needs().columns]
    head = Popularity(head_share=head_share)
    described = None
    if columns and items is not None:
        described = read_items(items, heeds_stock=False).items
    given = ExternalFold.from_frames(train, validation, [candidates.drop("rank")], described, head)
    recipe = recipe.but(depth=_longest(given.lists[0]))
    offered = given.offer(recipe, "right")
    fold = given.fold.with_signals(recipe.signals(), head).with_untrained()
    resolved = resolve(recipe, fold)
    served = make_lists(resolved.recipe, fold)
    warnings = [*_about_inputs(given, offered, recipe), *served.warnings, *resolved.warnings]
    return Reranked(with_ids(served.lists, fold, candidates), resolved.budget, warnings)


def _longest(lists: DataFrame) -> int:
    """How many candidates a user has at most. Raises if they or their scores are too large."""
    largest = F.greatest(F.array_max("scores"), -F.array_min("scores"))
    depth, score = lists.agg(F.max(F.size("items")), F.max(largest)).collect()[0]
    if depth > limits.MAX_DEPTH:
        raise InputError(f"A user has {depth:,} candidates; the limit is {limits.MAX_DEPTH:,}.")
    if not np.isfinite(score):
        raise InputError("A candidate's score is infinite, or too large for a 32-bit float.")
    return int(depth)


def _about_inputs(given: ExternalFold, offered: DataFrame, recipe: Recipe) -> Iterator[str]:
    users, strangers, tied = offered.agg(
        F.count("*"), F.count_if(F.size("history") == 0), F.count_if("tied")
    ).collect()[0]
    if given.padding:
        yield f"Candidates that only pad a list, which are left out: {given.padding:,}."
    if tied:
        yield f"Users whose best scores mostly tie, so that item ids decide their order: {tied:,}."
    if users_events := [events for _, events in given.census.outlier_users]:
        yield outlier_users_warning(users_events, int(given.census.events.sum()))
    if strangers and any(step.needs().histories for step in recipe.rerank):
        yield (
            f"{strangers:,} of {users:,} users have no training events, so there is no history to "
            "match their lists to; ids are compared as text."
        )
