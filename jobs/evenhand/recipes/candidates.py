"""Fits the recipes' models on a fold, and keeps each user's candidates there."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence

from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.folds.fold import Fold
from evenhand.models.auto.account import RANKER, Diagnostics
from evenhand.models.base import Fitted
from evenhand.recommend.candidates import Retrieval, retrieve
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import reserves
from evenhand.recommend.rules.boost import boosting
from evenhand.spark.errors import unwrap_task_errors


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
