"""Splits a recipe into its steps. It needs no Spark, so that stages' results can import it."""

from evenhand.metrics.evaluation import BASE
from evenhand.recommend.recipe import Recipe


def step_by_step(recipe: Recipe) -> dict[str, Recipe]:
    """The recipe cut off after each step of its chain, labelled `base`, `1_eqnet` and so on.

    Rules that arrange the lists are a last step of their own, such as `3_rules`.
    """
    labels = [BASE, *(f"{n}_{step.short_name}" for n, step in enumerate(recipe.rerank, 1))]
    steps = {
        x: recipe.without_list_rules().but(rerank=recipe.rerank[:n]) for n, x in enumerate(labels)
    }
    return steps | ({f"{len(labels)}_rules": recipe.but()} if recipe.rules.arranges_lists else {})
