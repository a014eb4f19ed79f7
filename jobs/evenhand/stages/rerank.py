"""Spends any accuracy budgets, and makes the lists that will be published, the shelves' too."""

from pyspark.sql import SparkSession

from evenhand.metrics.evaluation import POPULAR
from evenhand.recipes.resolving import Resolved, Served, resolve, serve
from evenhand.recipes.steps import step_by_step
from evenhand.results import Figures
from evenhand.runs.results import Chained
from evenhand.runs.run import Run
from evenhand.runs.shelves import about_shelf, open_all, side_by_side
from evenhand.store.files import MAIN


def rerank(spark: SparkSession, run: Run) -> Chained:
    validation = open_all(spark, run, run.validation) if run.validation.exists() else {}
    final, recipes = open_all(spark, run, run.final), run.recipes

    def listed(name: str) -> tuple[Resolved, Served]:
        resolved = resolve(recipes[name], validation.get(name))
        return resolved, serve(resolved.recipe, final[name])

    found = side_by_side(listed, recipes)
    resolved, served = found.pop(MAIN)
    result = Chained(
        labels=[POPULAR, *step_by_step(resolved.recipe)],
        chain=resolved.recipe.rerank,
        counts=served.counts,
        warnings=resolved.warnings + served.warnings,
    )
    # `run --json` prints every field that has been set, even to None.
    if resolved.budget:
        result.budget = resolved.budget
    for name, (resolved, served) in found.items():
        result.shelf_chains = result.shelf_chains | {name: resolved.recipe.rerank}
        result.shelves[name] = Figures(counts=served.counts)
        result.warnings += about_shelf(name, resolved.warnings + served.warnings)
    return result
