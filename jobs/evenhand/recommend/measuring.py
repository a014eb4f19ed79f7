"""Measures recipes against a fold's held-out events, and spends their accuracy budgets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.folds import Fold
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.evaluator import Evaluator, depth_column
from evenhand.metrics.list_stats import POPULAR, SKYLINE, TRENDING
from evenhand.metrics.pooling import Pooled
from evenhand.recommend.budget import Budget, chains_to_try, choose_strength, reads_expected_loss
from evenhand.recommend.candidates import candidates_of, candidates_table_name, generate_candidates
from evenhand.recommend.expected_gain import EXPECTED_GAIN
from evenhand.recommend.guarantees.enforce import BriefOutcome
from evenhand.recommend.lists import ListMaker, UserFilter, expected_column, missed_column
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import protected_items
from evenhand.spark.blocks import Block, Totals, never_broadcast, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column
from evenhand.spark.tasks import unwrap_task_errors


@dataclass(frozen=True)
class Measurement:
    """The metrics of several recipes on one fold, and the lists behind them."""

    evaluation: Evaluation
    # For each label whose chain gives a guarantee, how many test users' lists break it.
    missed: dict[str, int]
    # A row for each test user, with `user`, `history`, `truth` and the `columns`.
    lists: DataFrame
    # The column of `lists` that holds each label's lists, those of `popular` and `trending` too.
    columns: dict[str, str]
    # For each label whose recipe has `guarantees`, what became of them.
    guarantees: dict[str, BriefOutcome]
    # What the evaluation was made from, which `pooled` reads.
    totals: Totals

    def guarantee_warnings(self, section: str = "guarantees") -> list[str]:
        """Returns a sentence for each guarantee that is not met, under this section's key."""
        return [
            f"{section}.{key} cannot be met on the test fold, so the metrics of “{label}” are of "
            "lists that meet only a part of it."
            for label, outcome in self.guarantees.items()
            for key in outcome.broken
        ]


@unwrap_task_errors()
def measure(
    recipes: Mapping[str, Recipe],
    fold: Fold,
    compared_with: Mapping[str, str] | None = None,
    *,
    where: UserFilter | None = None,
    keep_lists: bool = False,
    with_expected: bool = False,
) -> Measurement:
    """Measures the lists of any number of recipes, beside `popular` and `trending`, in one pass.

    Args:
        recipes: The recipes, by label. All must have the same k.
        fold: A fold with held-out events. Candidates that it does not have yet are made now.
        compared_with: For each label, the label that its changes count from; by default "base".
        where: Narrows the test users down.
        keep_lists: Whether the fold keeps the lists, so that reading them does not make them again.
        with_expected: Whether each recipe's metrics include `EXPECTED_GAIN`.
    """
    generate_candidates(recipes.values(), fold)
    first, catalogue = next(iter(recipes.values())), fold.catalogue
    # Lists that were made elsewhere come without `trending`, and a recipe may bear that name.
    available = candidates_of(first, fold).columns
    baselines = [name for name in (POPULAR, TRENDING) if name in available and name not in recipes]

    # In Spark the labels go by number, since a label may hold any character.
    numbers = {label: str(number) for number, label in enumerate(recipes)}
    numbered = {numbers[label]: recipe for label, recipe in recipes.items()}
    # Where a fold has `cases`, they hold the truth, and its rows have none.
    filters = ([is_test_user] if fold.cases is None else []) + ([where] if where else [])
    lists, depth_columns, outcomes = _lists_by_user(
        numbered, fold, filters, baselines, with_expected
    )
    if fold.cases is not None:
        lists = fold.cases.join(never_broadcast(lists.drop("truth")), "user", "inner")
    if keep_lists:
        lists = fold.tables.keep("lists", lists)

    labels = [*baselines, *recipes, *([] if catalogue.coordinates is None else [SKYLINE])]
    chains = {label: recipe.rerank for label, recipe in recipes.items()}
    protected = protected_items(chains, labels, catalogue, first.k)
    # A shelf's cases are no users, and whoever narrows the users down wants no groups of them.
    has_groups = fold.cases is None and where is None
    of_users = fold.log.user_attributes if has_groups and fold.log else None
    attributes = of_users.attributes if of_users else []
    evaluator = Evaluator(
        labels, catalogue, first.k, compared_with, protected, attributes, has_groups
    )
    columns = {label: list_column(numbers.get(label, label)) for label in (*baselines, *recipes)}
    # For each column that the evaluator reads, its name in Spark.
    spark_names = {
        name: name for name in ("user", "history", "truth", *(x.column for x in attributes))
    }
    spark_names |= {list_column(label): column for label, column in columns.items()}
    spark_names |= {depth_column(label): depth_columns[n] for label, n in numbers.items()}
    flags = {label: missed_column(number) for label, number in numbers.items()}
    flags = {label: flag for label, flag in flags.items() if flag in lists.columns}
    expected = {label: expected_column(n) for label, n in numbers.items() if with_expected}

    def block_totals(block: Block) -> Totals:
        renamed = Block.of({name: block.batch[column] for name, column in spark_names.items()})
        missed = {("missed", label): int(block[flag].sum()) for label, flag in flags.items()}
        gains = {(EXPECTED_GAIN, label): block[name].sum() for label, name in expected.items()}
        return evaluator.totals(renamed) | missed | gains

    totals = sum_blocks(of_users.joined_to(lists) if of_users else lists, block_totals)
    missed = {label: totals.get(("missed", label), 0) for label in flags}
    outcomes = {label: outcomes[n] for label, n in numbers.items() if n in outcomes}
    evaluation = evaluator.result(totals)
    for label in expected.keys() & evaluation.metrics.keys():
        mean_gain = totals[EXPECTED_GAIN, label] / evaluation.users
        evaluation.metrics[label][EXPECTED_GAIN] = float(mean_gain)
    return Measurement(evaluation, missed, lists, columns, outcomes, totals)


def pooled(measurements: Sequence[Measurement]) -> Pooled:
    """Pools measurements of the same recipes on folds with different cut-offs, the newest first."""
    return Pooled([x.evaluation for x in measurements], [x.totals for x in measurements])


def measure_reranking(
    recipes: Mapping[str, Recipe],
    fold: Fold,
    compared_with: Mapping[str, str] | None = None,
    with_expected: bool = False,
) -> Measurement:
    """Measures what an accuracy budget limits: the cost of the re-rankers alone.

    It leaves out the merchandising rules and the guarantees, since no strength changes what they
    ask for. It also leaves out the users who get only the fallback: they lose nothing, and would
    hide the cost. The arguments are as for `measure`.
    """
    # These candidates, with the reserves that boosts need, may serve the whole recipes later.
    generate_candidates(recipes.values(), fold)
    plain = {label: recipe.without_merchandising() for label, recipe in recipes.items()}
    return measure(plain, fold, compared_with, where=_has_candidates, with_expected=with_expected)


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with its budget spent. A step that the budget could not afford stays off."""

    recipe: Recipe
    budget: Budget | None = None

    @property
    def warnings(self) -> list[str]:
        return self.budget.warnings if self.budget else []


def resolve(recipe: Recipe, validation: Fold | None) -> ResolvedRecipe:
    """Chooses the strength that the recipe's accuracy budget buys, if it has a budget.

    Args:
        recipe: Any recipe.
        validation: The fold on which the strengths are measured. Without one, the budgeted step
            takes its gentle default.
    """
    if not recipe.has_budget():
        return ResolvedRecipe(recipe.but())
    measured = None
    if validation:
        chains = chains_to_try(recipe.rerank)
        recipes = {label: recipe.but(rerank=chain) for label, chain in chains.items()}
        measured = measure_reranking(
            recipes, validation, with_expected=reads_expected_loss(recipe.rerank)
        ).evaluation
    budget = choose_strength(recipe.rerank, measured, has_rules=recipe.rules.has_merchandising)
    return ResolvedRecipe(recipe.but(rerank=budget.applied(recipe.rerank)), budget)


def is_test_user(users: Block) -> Array:
    """Marks the users who have held-out items."""
    return users.ragged("truth").lengths > 0


def _has_candidates(users: Block) -> Array:
    return np.asarray(users["depth"] > 0)


def _lists_by_user(
    recipes: Mapping[str, Recipe],
    fold: Fold,
    filters: Sequence[UserFilter],
    baselines: Sequence[str],
    with_expected: bool,
) -> tuple[DataFrame, dict[str, str], dict[str, BriefOutcome]]:
    """Makes every recipe's lists, and reads each table of candidates once for that.

    Returns:
        A row for each user who passes all the `filters`; for each label, the column that counts the
        user's candidates; and `Measurement.guarantees`.
    """

    def passes(users: Block) -> Array:
        return np.asarray(np.all([is_wanted(users) for is_wanted in filters], axis=0))

    by_table: dict[str, dict[str, Recipe]] = {}
    for label, recipe in recipes.items():
        by_table.setdefault(candidates_table_name(recipe), {})[label] = recipe
    frames: list[DataFrame] = []
    depth_columns: dict[str, str] = {}
    outcomes: dict[str, BriefOutcome] = {}
    for number, sharing in enumerate(by_table.values()):
        # The first table brings the columns that all have in common.
        is_first, depth = number == 0, f"depth_{number}" if number else "depth"
        maker = ListMaker.of(next(iter(sharing.values())), fold)
        where = passes if filters else None
        lists, found = maker.labelled(sharing, where, baselines if is_first else (), with_expected)
        outcomes |= found
        if not is_first:
            lists = lists.drop("history", "truth").withColumnRenamed("depth", depth)
        frames.append(lists)
        depth_columns |= dict.fromkeys(sharing, depth)
    joined = reduce(lambda left, right: left.join(never_broadcast(right), "user", "inner"), frames)
    return joined, depth_columns, outcomes
