"""Spends the accuracy budget, if there is one, and makes the lists that will be published."""

from pyspark.sql import SparkSession

from evenhand.metrics.evaluation import POPULAR
from evenhand.recipes.measuring import step_by_step
from evenhand.recipes.resolving import resolve, serve
from evenhand.runs.opening import open_fold
from evenhand.runs.results import Chained
from evenhand.runs.run import Run


def rerank(spark: SparkSession, run: Run) -> Chained:
    validation = open_fold(spark, run, run.validation) if run.validation.exists() else None
    resolved = resolve(run.recipe, validation)
    recipe = resolved.recipe
    served = serve(recipe, open_fold(spark, run, run.final))
    result = Chained(labels=[POPULAR, *step_by_step(recipe)], chain=recipe.rerank)
    if resolved.budget:
        result.budget = resolved.budget
        result.warnings += resolved.budget.warnings
    result.counts |= served.counts
    result.warnings += served.warnings
    return result
