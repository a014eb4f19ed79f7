"""Spends any accuracy budgets, and makes the lists that will be published, the shelves' too."""

from pyspark.sql import SparkSession

from evenhand.metrics.list_stats import POPULAR, ListStats
from evenhand.pipeline.folds import for_each_shelf, open_all, shelf_warnings
from evenhand.pipeline.results import RerankResult
from evenhand.pipeline.run import Run
from evenhand.recommend.lists import FinalLists, make_lists
from evenhand.recommend.recipe import step_by_step
from evenhand.recommend.resolving import Resolved, resolve
from evenhand.recommend.shelves import MAIN


def rerank(spark: SparkSession, run: Run) -> RerankResult:
    validation = open_all(spark, run, run.validation) if run.validation.exists() else {}
    final, recipes = open_all(spark, run, run.final), run.recipes

    def listed(name: str) -> tuple[Resolved, FinalLists]:
        resolved = resolve(recipes[name], validation.get(name))
        return resolved, make_lists(resolved.recipe, final[name])

    found = for_each_shelf(listed, recipes)
    resolved, served = found.pop(MAIN)
    result = RerankResult(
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
        result.shelves[name] = ListStats(counts=served.counts)
        result.warnings += shelf_warnings(name, resolved.warnings + served.warnings)
    return result
