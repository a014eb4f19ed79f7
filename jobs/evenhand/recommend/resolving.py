"""Makes a recipe's choices on a validation fold, and then its lists on any other."""

from dataclasses import dataclass

from evenhand.dataset.folds import Fold
from evenhand.recommend.budget import Budget, chains_to_try, choose_strength
from evenhand.recommend.measuring import measure_reranking
from evenhand.recommend.recipe import Recipe


@dataclass(frozen=True)
class Resolved:
    """A recipe with every choice made. A step that its budget could not afford stays off."""

    recipe: Recipe
    budget: Budget | None = None

    @property
    def warnings(self) -> list[str]:
        return self.budget.warnings if self.budget else []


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
