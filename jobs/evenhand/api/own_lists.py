"""Evenhand's metrics and report for anyone's lists.

Evenhand's re-rankers for anyone's scored candidates.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand import limits
from evenhand.api.external_fold import ExternalFold, ExternalModel
from evenhand.api.inputs import read_items, require_signals
from evenhand.api.results import Measured, samples, with_ids
from evenhand.config.load import validated
from evenhand.dataset.outliers import outlier_users_warning
from evenhand.dataset.settings import Popularity
from evenhand.errors import InputError
from evenhand.metrics.accuracy import in_same_row
from evenhand.metrics.list_stats import POPULAR, SKYLINE
from evenhand.models.base import Model
from evenhand.recommend.budget import Budget
from evenhand.recommend.lists import make_lists
from evenhand.recommend.measuring import measure
from evenhand.recommend.recipe import Recipe, RerankSettings
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.resolving import resolve
from evenhand.recommend.rules.settings import Rules
from evenhand.report.content import DataQuality, Report
from evenhand.report.wording import long_tail_meaning
from evenhand.spark.blocks import Block, Totals, sum_blocks

FLAWS = {
    "unserved": "Test users without a list in {}, who score zero",
    "short": "Lists in {} that are shorter than k, whose empty places are misses",
    "tied": "Lists in {} whose scores or ranks mostly tie, so that item ids decide their order",
    "seen": "Entries of {} that their user has in training, which are misses",
    "unknown": "Entries of {} that training lacks, which count as long tail",
}


class Audit(Measured):
    """The metrics of lists that were made elsewhere."""


def audit(
    lists: DataFrame | Mapping[str, DataFrame],
    train: DataFrame,
    test: DataFrame,
    *,
    k: int = 10,
    items: DataFrame | pd.DataFrame | None = None,
    head_share: float = 0.2,
    repeats: bool = False,
) -> Audit:
    """Measures lists (`user`, `item`, and `rank` or `score`) against held-out events.

    Several sets of lists, by name, are compared with the first; a single one with `popular`.
    `train` and `test` have `user`, `item` and perhaps `time`. `items` has `item` and any of
    `title`, `category`, `lat` and `lon`. With `repeats`, an item that a user has can be a hit.
    """
    sets = dict(lists) if isinstance(lists, Mapping) else {"lists": lists}
    names = list(sets)
    if not names or {POPULAR, SKYLINE} & set(names):
        raise InputError(f"Give at least one set of lists, and call none {POPULAR} or {SKYLINE}.")
    if not 1 <= k <= limits.MAX_K:
        raise InputError(f"k is {k}, but must be from 1 to {limits.MAX_K:,}.")
    head = validated(Popularity, {"head_share": head_share}, "audit")
    described = None
    if items is not None:
        # Stock and regions would be rules for `popular`, which the audited lists need not follow.
        described = read_items(items, heeds_stock=False).items
        described = described.drop(columns="region", errors="ignore")
    given = ExternalFold.from_frames(train, test, [*sets.values()], described, head, repeats)
    fold, rules = given.fold, Rules(repeats=repeats, fallback="none")
    recipes = {
        name: Recipe(model=ExternalModel(number=number), rerank=(), k=k, depth=k, rules=rules)
        for number, name in enumerate(names)
    }
    offered = {name: given.offer(recipe, "left") for name, recipe in recipes.items()}
    baseline = names[0] if len(names) > 1 else POPULAR
    measured = measure(recipes, fold, dict.fromkeys([POPULAR, *names], baseline))
    evaluation = measured.evaluation
    if not evaluation.users:
        raise InputError("No user has a test item that is not in their training events.")
    counts = {
        "Events without a user or an item, which are left out": given.events_without_ids,
        "Entries that only pad a list, which are left out": given.padding,
    }
    for name, rows in offered.items():
        if not evaluation.metrics[name]["users_served"]:
            raise InputError(
                f"No test user has a list in {name}. Ids are compared as text, so 17 and 17.0 are "
                "two users."
            )
        flaws = sum_blocks(
            rows.where("size(truth) > 0"), partial(_flaws, k, fold.catalogue.size, repeats)
        )
        counts |= {text.format(name): flaws[flaw] for flaw, text in FLAWS.items()}
    report = Report(
        "Audit",
        evaluation,
        after=names[-1],
        before=baseline,
        names={name: name for name in names},
        warnings=[f"{text}: {count:,}." for text, count in counts.items() if count],
        samples=samples(measured, fold, baseline, names[-1]),
        quality=DataQuality(_counts(given) | evaluation.counts),
        long_tail=long_tail_meaning(head),
    )
    return Audit(evaluation, report)


def _flaws(k: int, known_items: int, repeats: bool, block: Block) -> Totals:
    """Counts each kind of flaw in `FLAWS` among a block's lists."""
    lists = block.ragged("items")
    return {
        "unserved": np.sum(lists.lengths == 0),
        "short": np.sum((lists.lengths > 0) & (lists.lengths < k)),
        "tied": block["tied"].sum(),
        "seen": 0 if repeats else in_same_row(lists, block.ragged("history")).sum(),
        "unknown": np.sum(lists.values >= known_items),
    }


def _counts(given: ExternalFold) -> dict[str, int]:
    catalogue = given.fold.catalogue
    return {
        "rejected": given.events_without_ids,
        "training_events": int(given.census.events.sum()),
        "training_users": catalogue.training_users,
        "training_items": catalogue.size,
    }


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
