"""Makes a recipe's choices on a validation fold, and then its lists on any other."""

from dataclasses import dataclass

from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from evenhand.folds.fold import Fold
from evenhand.recipes.candidates import candidates
from evenhand.recommend.budget import Budget, chains_to_try, choose_strength
from evenhand.recommend.lists import ListMaker
from evenhand.recommend.measuring import measure_reranking
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import chain_warnings, guarantee_checks
from evenhand.spark.errors import unwrap_task_errors


@dataclass(frozen=True)
class Resolved:
    """A recipe with every choice made. A step that its budget could not afford stays off."""

    recipe: Recipe
    budget: Budget | None = None

    @property
    def warnings(self) -> list[str]:
        return self.budget.warnings if self.budget else []


@dataclass(frozen=True)
class FinalLists:
    """Every user's list, and what there is to say about those that fall short."""

    # `tables.LISTS`, for every user of the fold.
    lists: DataFrame
    # How many fall short of the chain's guarantees, and how many more do so after the rules. It has
    # only the counts that apply.
    counts: dict[str, int]
    warnings: list[str]


def resolve(recipe: Recipe, validation: Fold | None) -> Resolved:
    """Chooses the strength that the recipe's accuracy budget buys, if it has a budget.

    Without a validation fold, the budgeted step takes its gentle default.
    """
    if not recipe.has_budget():
        return Resolved(recipe.but())
    measured = None
    if validation:
        tried = {
            label: recipe.but(rerank=chain) for label, chain in chains_to_try(recipe.rerank).items()
        }
        measured = measure_reranking(tried, validation)
    budget = choose_strength(recipe.rerank, measured, has_rules=recipe.rules.arranges_lists)
    return Resolved(recipe.but(rerank=budget.applied(recipe.rerank)), budget)


@unwrap_task_errors()
def make_lists(recipe: Recipe, fold: Fold) -> FinalLists:
    """Makes every user's list from a resolved recipe. The fold keeps them as its `lists`."""
    lists = ListMaker(candidates(recipe, fold), fold.catalogue, fold.training.users).final(recipe)
    flags, totals = ("missed", "overridden"), Observation()
    counted = lists.observe(totals, *(F.count_if(flag).alias(flag) for flag in flags))
    kept = fold.tables.keep("lists", counted.drop(*flags))
    missed, overridden = (totals.get[flag] for flag in flags)
    counts, warnings = {}, chain_warnings(recipe.rerank, fold.catalogue, recipe.k, missed)
    if guarantee_checks(recipe.rerank, fold.catalogue, recipe.k):
        counts["lists_missing_fair_table"] = missed
        if recipe.rules.arranges_lists:
            counts["lists_where_rules_overrode_fair"] = overridden
    if overridden:
        warnings.append(f"In {overridden:,} of the lists, a rule overrode FA*IR's guarantee.")
    return FinalLists(kept, counts, warnings)
