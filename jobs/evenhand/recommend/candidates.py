"""Fits recipes' models on a fold, and keeps each user's candidates there.

Users are scored a slice at a time, and the rules that forbid items are applied in the same pass.
So no users × items table exists, and no model has to know the rules.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.training import Training
from evenhand.models.base import Fitted, Scorer, with_states
from evenhand.models.reasons import explain
from evenhand.models.search import SearchRequest, search_for
from evenhand.recommend.guarantees import proposals
from evenhand.recommend.guarantees.proposals import Proposer
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import reserves
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.recommend.rules.filters import SEEN_COLUMNS
from evenhand.recommend.rules.settings import Rules
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import unwrap_task_errors

# Users with short histories come in large blocks, and each gets many candidates.
BLOCK_USERS = 10_000


@unwrap_task_errors()
def generate_candidates(
    recipes: Iterable[Recipe],
    fold: Fold,
    keep_models_for: Iterable[Recipe] = (),
    reasons: bool = False,
) -> list[str]:
    """Fits the recipes' models, and keeps their candidates in the fold.

    A table that the fold has already is left as it is. Each holds only what the chains of these
    recipes need, so pass together all the recipes that will share one.

    Args:
        recipes: The recipes whose candidates are wanted.
        fold: The fold to train on.
        keep_models_for: Recipes that will follow. Fitted models that none of them has are freed.
        reasons: Whether the candidates, and so the lists, get the column `tables.BECAUSE`.

    Returns:
        The fitted models' warnings.
    """
    by_table: dict[str, list[Recipe]] = {}
    for recipe in recipes:
        by_table.setdefault(candidates_table_name(recipe), []).append(recipe)
    missing = {name: each for name, each in by_table.items() if fold.tables.find(name) is None}
    training, later = fold.training, list(keep_models_for)
    warnings: list[str] = []
    for name in list(missing):
        sharing = missing.pop(name)
        steps = [step for recipe in sharing for step in recipe.rerank]
        others = {model.key: training.fit(model) for step in steps for model in step.needs().models}
        fitted = training.fit(sharing[0].model)
        warnings += fitted.warnings

        retrieval = retrieval_for(sharing, fold.catalogue, reasons)
        fold.tables.keep(name, retrieve(fitted, training, retrieval, others))

        to_come = [recipe for each in (*missing.values(), later) for recipe in each]
        training.release_models(but={model.key for recipe in to_come for model in recipe.models()})
    return warnings


def candidates_of(recipe: Recipe, fold: Fold) -> DataFrame:
    """Returns the recipe's `tables.CANDIDATES`, which are made now if the fold lacks them."""
    name = candidates_table_name(recipe)
    if (table := fold.tables.find(name)) is None:
        generate_candidates([recipe], fold)
        table = fold.tables.find(name)
    assert table is not None
    return table


def candidates_table_name(recipe: Recipe) -> str:
    """Returns the name under which a fold keeps the recipe's candidates.

    Recipes that differ only in their chains, or in merchandising rules, get the same
    name, and so share one table.
    """
    settings = recipe.without_merchandising().model_dump_json(include={"rules", "k", "depth"})
    return f"candidates/{recipe.model.key}_{hashlib.sha256(settings.encode()).hexdigest()[:8]}"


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
    # The recipes that have guarantees, whose floors need proposals.
    guaranteed: Sequence[Recipe] = ()


def retrieval_for(
    recipes: Sequence[Recipe], catalogue: Catalogue, reasons: bool = False
) -> Retrieval:
    """Returns what to fetch for recipes that share a table, with the reserves that any needs."""
    first = recipes[0]
    chains = ((*recipe.rules.steps_before_chain(), *recipe.rerank) for recipe in recipes)
    steps = {step.key: step for chain in chains for step in chain}
    needed = reserves(steps.values(), catalogue, first.k)
    groups = list(needed.groups.values())
    guaranteed = [recipe for recipe in recipes if recipe.guarantees]
    return Retrieval(
        first.k, first.candidate_depth, first.rules, groups, needed.each, reasons, guaranteed
    )


def retrieve(
    model: Fitted,
    training: Training,
    retrieval: Retrieval,
    others: Mapping[str, Fitted] | None = None,
) -> DataFrame:
    """Returns every user's candidates under a fitted model, as `tables.CANDIDATES`.

    Args:
        model: The model whose best items are the candidates.
        training: What it was fitted on.
        retrieval: What to fetch.
        others: Further models by key. Each scores the candidates too, in a column `scores_<key>`.
    """
    others = others or {}
    states = (state for fitted in (model, *others.values()) for state in fitted.per_user)
    users = with_states(training.histories, states)
    # The merchandising rules work out each user's exclusions again, from these columns.
    seen = [name for name in SEEN_COLUMNS if name in users.columns]
    catalogue = training.catalogue
    proposer = Proposer.of(retrieval.guaranteed, model.scorer, catalogue, users, training.users)
    fields = [
        tables.CANDIDATES,
        *(f"{name} array<int>" for name in ("trending", *seen)),
        *([tables.BECAUSE] if retrieval.reasons else []),
        *(f"scores_{key} array<float>" for key in others),
        *([proposals.SCHEMA] if proposer else []),
    ]
    scorers = {key: other.scorer for key, other in others.items()}
    retriever = Retriever(model.scorer, catalogue, retrieval, scorers, proposer)
    return map_blocks(users, retriever, ", ".join(fields), BLOCK_USERS)


class Retriever:
    """The kernel of `retrieve`: gives a block of users their candidates and their fallbacks."""

    def __init__(
        self,
        scorer: Scorer,
        catalogue: Catalogue,
        retrieval: Retrieval,
        others: Mapping[str, Scorer],
        proposer: Proposer | None = None,
    ) -> None:
        self.scorer, self.retrieval, self.others = scorer, retrieval, others
        self.proposer = proposer
        self.item_filter = ItemFilter(retrieval.rules, catalogue)
        request = SearchRequest(
            depth=retrieval.depth,
            allowed=self.item_filter.allowed,
            groups=np.array(retrieval.groups, bool).reshape(-1, catalogue.size),
            per_group=retrieval.per_group,
            needs_all_scores=bool(others) or self.item_filter.has_masks,
        )
        self.search = search_for(scorer, request)

    def __call__(self, users: Block) -> Columns:
        slices = users.slices(self.search.slice_users)
        return Block.stacked([Block.of(self._columns(part)) for part in slices]).columns

    def _columns(self, users: Block) -> Columns:
        item_filter, k = self.item_filter, self.retrieval.k
        exclusions = item_filter.exclusions(users)
        items, scores, depths = self.search.top_items(users, exclusions)
        columns: dict[str, Array | Ragged] = {
            "items": items,
            "scores": items.with_values(scores),
            "depth": depths,
            "popular": exclusions.first_allowed(item_filter.by_popularity, k),
            "trending": exclusions.first_allowed(item_filter.by_trend, k),
        }
        if self.retrieval.reasons:
            reasons = explain(self.scorer, users, items, item_filter.blocked)
            columns["because"] = items.with_values(reasons.because)
        for key, other in self.others.items():
            scores = other.score(users, exclusions.apply)[items.owners(), items.values]
            columns[f"scores_{key}"] = items.with_values(scores)
        if self.proposer:
            columns |= self.proposer(users, exclusions, items.with_values(scores))
        return columns
