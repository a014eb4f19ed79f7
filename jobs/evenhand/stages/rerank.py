"""Spends any accuracy budgets, and makes the lists that will be published, the shelves' too."""

from pyspark.sql import SparkSession

from evenhand.metrics.evaluation import POPULAR
from evenhand.recipes.measuring import step_by_step
from evenhand.recipes.resolving import resolve, serve
from evenhand.results import Figures
from evenhand.runs.opening import open_fold
from evenhand.runs.results import Chained
from evenhand.runs.run import Run
from evenhand.runs.shelves import about_shelf, open_shelves


def rerank(spark: SparkSession, run: Run) -> Chained:
    validation = open_fold(spark, run, run.validation) if run.validation.exists() else None
    final = open_fold(spark, run, run.final)
    resolved = resolve(run.recipe, validation)
    served = serve(resolved.recipe, final)
    result = Chained(
        labels=[POPULAR, *step_by_step(resolved.recipe)],
        chain=resolved.recipe.rerank,
        counts=served.counts,
        warnings=resolved.warnings + served.warnings,
    )
    if resolved.budget:
        result.budget = resolved.budget

    validations = open_shelves(spark, run, run.validation, validation) if validation else {}
    for name, fold in open_shelves(spark, run, run.final, final).items():
        resolved = resolve(run.shelves[name], validations.get(name))
        served = serve(resolved.recipe, fold)
        result.shelf_chains = result.shelf_chains | {name: resolved.recipe.rerank}
        result.shelves[name] = Figures(counts=served.counts)
        result.warnings += about_shelf(name, resolved.warnings + served.warnings)
    return result
