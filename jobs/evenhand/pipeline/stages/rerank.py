"""The `rerank` stage: spends each shelf's accuracy budget, and makes the lists to publish."""

import pyarrow as pa
from pyspark.sql import SparkSession

from evenhand.metrics.list_stats import POPULAR, ListStats
from evenhand.pipeline.folds import for_each_shelf, open_shelves, shelf_warnings
from evenhand.pipeline.results import RerankResult
from evenhand.pipeline.run import Run
from evenhand.recommend.lists import StoredLists, make_lists
from evenhand.recommend.measuring import ResolvedRecipe, resolve
from evenhand.recommend.recipe import step_by_step
from evenhand.recommend.shelves import MAIN


def rerank(spark: SparkSession, run: Run) -> RerankResult:
    recipes = run.recipes
    validation = (
        open_shelves(spark, run, run.validation_fold) if run.validation_fold.exists() else {}
    )
    final = open_shelves(spark, run, run.final_fold)
    resolved: dict[str, ResolvedRecipe] = {}

    def rerank_shelf(name: str) -> StoredLists:
        resolved[name] = resolve(recipes[name], validation.get(name))
        return make_lists(resolved[name].recipe, final[name])

    lists, warnings, guarantees = for_each_shelf(rerank_shelf, recipes), [], {}
    for name in recipes:
        warnings += shelf_warnings(name, resolved[name].warnings + lists[name].warnings)
        if enforced := lists[name].enforced:
            guarantees[name] = enforced.summary
            run.final_fold.shelf(name).guarantees.write_table(pa.Table.from_pandas(enforced.table))
    # The stored result has the main list's chain and budget apart from the other shelves' chains.
    main = resolved[MAIN]
    result = RerankResult.from_shelves(
        {name: ListStats(counts=lists[name].counts) for name in recipes},
        warnings=warnings,
        labels=[POPULAR, *step_by_step(main.recipe)],
        chain=main.recipe.rerank,
    )
    # Left unassigned where they do not apply, so that `run --json` has no such keys.
    if main.budget:
        result.budget = main.budget
    if result.shelves:
        result.shelf_chains = {name: resolved[name].recipe.rerank for name in result.shelves}
    if MAIN in guarantees:
        result.guarantees = guarantees.pop(MAIN)
    if guarantees:
        result.shelf_guarantees = guarantees
    return result
