"""Fits the recipes' models on a fold, and keeps each user's candidates there.

Turns any model into candidates, a slice of users at a time. No users × items table exists.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.exclusions import Exclusions
from evenhand.dataset.folds import Fold
from evenhand.dataset.training import Training
from evenhand.models.auto.candidates import PER_SOURCE
from evenhand.models.auto.model import RANKER, Diagnostics
from evenhand.models.auto.scorer import AutoScorer
from evenhand.models.base import Fitted, Scorer, with_states
from evenhand.models.reasons import explain
from evenhand.models.search import Shortlists
from evenhand.models.solvers.factorisation import FactorScorer
from evenhand.models.solvers.topk import cut_with_reserves, top_with_reserves
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import reserves
from evenhand.recommend.rules.boost import boosting
from evenhand.recommend.rules.rulebook import SEEN_COLUMNS, Rulebook
from evenhand.recommend.rules.settings import Rules
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import unwrap_task_errors


def candidates_table_name(recipe: Recipe) -> str:
    """The name under which a fold keeps the recipe's candidates.

    Recipes that differ only in their chains, or in rules that arrange their lists, get the same
    name, and so share one table.
    """
    asked = recipe.without_list_rules().model_dump_json(include={"rules", "k", "depth"})
    return f"candidates/{recipe.model.key}_{hashlib.sha256(asked.encode()).hexdigest()[:8]}"


def retrieval_for(
    alike: Sequence[Recipe], catalogue: Catalogue, reasons: bool = False
) -> Retrieval:
    """What to fetch for recipes that share a table, with the reserves that any of them needs."""
    steps = {step.key: step for each in alike for step in (*boosting(each.rules), *each.rerank)}
    recipe, extra = alike[0], reserves(steps.values(), catalogue, alike[0].k)
    groups = list(extra.groups.values())
    return Retrieval(recipe.k, recipe.candidate_depth, recipe.rules, groups, extra.each, reasons)


@unwrap_task_errors()
def generate_candidates(
    recipes: Iterable[Recipe],
    fold: Fold,
    on_fitted: Callable[[Fitted], None] = lambda _: None,
    later: Iterable[Recipe] = (),
    reasons: bool = False,
) -> float:
    """Fits the recipes' models, and keeps their candidates in the fold.

    It returns the seconds spent scoring. A table that the fold has already is left as it is. Each
    holds only what the chains of these recipes need, so pass together all the recipes that will
    share one. Fitted models are freed, except those of the recipes that will come `later`.
    With `reasons`, the candidates and the lists that are made of them have `tables.BECAUSE`.
    """
    waiting: dict[str, list[Recipe]] = {}
    for recipe in recipes:
        waiting.setdefault(candidates_table_name(recipe), []).append(recipe)
    waiting = {name: alike for name, alike in waiting.items() if fold.tables.find(name) is None}
    training, seconds, later = fold.training, 0.0, list(later)
    for name in list(waiting):
        alike = waiting.pop(name)
        recipe = alike[0]
        steps = [step for each in alike for step in each.rerank]
        others = {model.key: training.fit(model) for step in steps for model in step.needs().models}
        fitted = training.fit(recipe.model)
        on_fitted(fitted)

        started = time.perf_counter()
        asked = retrieval_for(alike, fold.catalogue, reasons)
        fold.tables.keep(name, retrieve(fitted, training, asked, others))
        seconds += time.perf_counter() - started
        still_needed = (each.models() for alike in (*waiting.values(), later) for each in alike)
        training.release_models(but={model.key for models in still_needed for model in models})
    return seconds


def generate_candidates_and_warn(recipes: Iterable[Recipe], fold: Fold) -> list[str]:
    """Does as `propose`, and says where `auto` did something simpler than to learn a ranker."""
    accounts: list[Diagnostics | None] = []
    generate_candidates(recipes, fold, lambda fitted: accounts.append(fitted.diagnostics))
    return [account.sentence for account in accounts if account and account.method != RANKER]


def candidates(recipe: Recipe, fold: Fold) -> DataFrame:
    """The recipe's `tables.CANDIDATES`, which are made now if the fold does not have them."""
    if (table := fold.tables.find(candidates_table_name(recipe))) is not None:
        return table
    generate_candidates([recipe], fold)
    return candidates(recipe, fold)


# A slice's scores should stay in the processor's cache between the product and the selection,
# yet have enough rows for the product to run at full speed.
SLICE_SCORES = 2_000_000
MIN_SLICE_USERS = 32
# Shortlists slice their own products, and need many users at once to fill each.
SHORTLISTED_CANDIDATES = 1_000_000
# `auto` has a fixed cost for each slice, and holds thousands of scores for each user.
AUTO_SLICE_USERS, AUTO_SLICE_SCORES = 500, 8_000_000
# Users with short histories come in large blocks, and each gets many candidates.
BLOCK_USERS = 10_000


@dataclass(frozen=True)
class Retrieval:
    """What to fetch for each user: `depth` candidates and k of each fallback, within the rules."""

    k: int
    depth: int
    rules: Rules = field(default_factory=Rules)
    # Item masks. Past `depth`, each user gets reserves until `per_group` of each are present.
    groups: Sequence[Array] = ()
    per_group: int = 0
    reasons: bool = False


class Retriever:
    """Scores a block of users, applies the rules, and picks each user's candidates."""

    def __init__(
        self, scorer: Scorer, catalogue: Catalogue, asked: Retrieval, others: Mapping[str, Scorer]
    ) -> None:
        self.scorer, self.asked, self.others = scorer, asked, others
        self.rulebook = Rulebook(asked.rules, catalogue)
        self.groups = np.array(asked.groups, bool).reshape(-1, catalogue.size)
        self.slice_users = max(MIN_SLICE_USERS, SLICE_SCORES // catalogue.size)
        self.shortlists, self.of_als = None, None
        if isinstance(scorer, AutoScorer) and not (self.groups.sum(axis=0) > 1).any():
            deep = replace(asked, depth=max(asked.depth, PER_SOURCE))
            self.of_als = Retriever(scorer.generator.als, catalogue, deep, others)
            if scorer.generator.is_narrow:
                fitting = max(MIN_SLICE_USERS, AUTO_SLICE_SCORES // catalogue.size)
                most = AUTO_SLICE_USERS
                self.slice_users = most if self.of_als.shortlists else min(most, fitting)
        elif (
            isinstance(scorer, FactorScorer)
            and Shortlists.are_worthwhile(int(self.rulebook.allowed.sum()), asked.depth)
            and not (others or self.rulebook.has_areas)
        ):
            wanted = asked.depth, self.groups, asked.per_group
            self.shortlists = Shortlists(scorer.item_factors, self.rulebook.allowed, *wanted)
            self.slice_users = SHORTLISTED_CANDIDATES // asked.depth

    def __call__(self, users: Block) -> Columns:
        slices = [Block.of(dict(self._columns(part))) for part in users.slices(self.slice_users)]
        return Block.stacked(slices).columns

    def _columns(self, users: Block) -> Iterator[tuple[str, Array | Ragged]]:
        exclusions = self.rulebook.exclusions(users)
        items, scores, depths = self._best(users, exclusions)
        yield "items", items
        yield "scores", items.with_values(scores)
        yield "depth", depths
        yield "popular", exclusions.first_allowed(self.rulebook.by_popularity, self.asked.k)
        yield "trending", exclusions.first_allowed(self.rulebook.by_trend, self.asked.k)
        if self.asked.reasons:
            reasons = explain(self.scorer, users, items, self.rulebook.blocked)
            yield "because", items.with_values(reasons.because)
        for key, other in self.others.items():
            scores = other.score(users, exclusions.apply)[items.owners(), items.values]
            yield f"scores_{key}", items.with_values(scores)

    def _best(self, users: Block, exclusions: Exclusions) -> tuple[Ragged, Array, Array]:
        """Each user's candidates, their scores, and how many of them are no reserves."""
        if self.shortlists and isinstance(self.scorer, FactorScorer):
            is_known = users.ragged("history").lengths > 0
            return self.shortlists.best(self.scorer.user_factors(users), exclusions.seen, is_known)
        if self.of_als and isinstance(self.scorer, AutoScorer):
            by_als = self.of_als._best(users, exclusions)[:2]
            items, scores = self.scorer.ranked(users, exclusions, *by_als)
            kept = cut_with_reserves(items, self.asked.depth, self.groups, self.asked.per_group)
            return items.where(kept), scores[kept], np.minimum(items.lengths, self.asked.depth)
        scores = self.scorer.score(users, exclusions.apply)
        exclusions.apply(scores)
        items, depths = top_with_reserves(
            scores, self.asked.depth, self.groups, self.asked.per_group
        )
        return items, scores[items.owners(), items.values], depths


def retrieve(
    model: Fitted, training: Training, asked: Retrieval, others: Mapping[str, Fitted] | None = None
) -> DataFrame:
    """Every user's candidates under a fitted model, as `tables.CANDIDATES`.

    Each of the `others` scores those candidates too, in a column `scores_<key>`.
    """
    others = others or {}
    states = (state for each in (model, *others.values()) for state in each.per_user)
    users = with_states(training.histories, states)
    scorers = {key: other.scorer for key, other in others.items()}
    seen = [name for name in SEEN_COLUMNS if name in users.columns]
    further = [f"{name} array<int>" for name in ("trending", *seen)]
    further += [tables.BECAUSE] if asked.reasons else []
    further += [f"scores_{key} array<float>" for key in others]
    schema = ", ".join([tables.CANDIDATES, *further])
    retriever = Retriever(model.scorer, training.catalogue, asked, scorers)
    return map_blocks(users, retriever, schema, BLOCK_USERS)
