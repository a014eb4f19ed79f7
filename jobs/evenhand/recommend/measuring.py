"""Measures the lists that recipes make against a fold's held-out events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from pyspark.sql import DataFrame

from evenhand.dataset.folds import Fold
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.evaluator import Evaluator, depth_column
from evenhand.metrics.list_stats import POPULAR, SKYLINE, TRENDING
from evenhand.recommend.candidates import candidates, candidates_table_name, generate_candidates
from evenhand.recommend.lists import MISSED, ListMaker, Users
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import protected_items
from evenhand.spark.blocks import Block, Totals, never_broadcast, sum_blocks
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column
from evenhand.spark.tasks import unwrap_task_errors


def is_test_user(users: Block) -> Array:
    """Marks the test users."""
    return users.ragged("truth").lengths > 0


def _with_candidates(users: Block) -> Array:
    return np.asarray(users["depth"] > 0)


@dataclass(frozen=True)
class Measurement:
    """The metrics of several recipes on one fold, and the lists behind them."""

    evaluation: Evaluation
    # For each label whose chain gives a guarantee, how many test users' lists fall short of it.
    missed: dict[str, int]
    # A row for each test user, with `user`, `history`, `truth` and the `columns`.
    lists: DataFrame
    # The column of `lists` that holds each label's lists, the impersonal ones too.
    columns: dict[str, str]


@unwrap_task_errors()
def measure(
    recipes: Mapping[str, Recipe],
    fold: Fold,
    baselines: Mapping[str, str] | None = None,
    *,
    where: Users | None = None,
    keep_lists: bool = False,
) -> Measurement:
    """Measures the lists of recipes, by label, beside `popular` and `trending`. All share one k.

    `baselines` names the label that each label's changes count from; by default that is `base`.
    `where` narrows the test users down. With `keep_lists` the fold keeps the lists, so reading
    them again does not make them again.
    """
    generate_candidates(recipes.values(), fold)
    # Lists that were made elsewhere come without `trending`, and a recipe may bear that name.
    offered = candidates(next(iter(recipes.values())), fold).columns
    impersonal = [x for x in (POPULAR, TRENDING) if x in offered and x not in recipes]
    # In Spark the labels go by number, since a label may hold any character.
    numbers = {label: str(number) for number, label in enumerate(recipes)}
    numbered = {numbers[label]: each for label, each in recipes.items()}
    # Where a fold has `cases`, they hold the truth, and its rows have none.
    wanted = [is_test_user] if fold.cases is None else []
    lists, depths = _lists_by_user(numbered, fold, [*wanted, *filter(None, [where])], impersonal)
    if fold.cases is not None:
        lists = fold.cases.join(never_broadcast(lists.drop("truth")), "user", "inner")
    if keep_lists:
        lists = fold.tables.keep("lists", lists)

    catalogue, k = fold.catalogue, next(iter(recipes.values())).k
    labels = [*impersonal, *recipes, *([] if catalogue.coordinates is None else [SKYLINE])]
    chains = {label: recipe.rerank for label, recipe in recipes.items()}
    protected = protected_items(chains, labels, catalogue, k)
    evaluator = Evaluator(labels, catalogue, k, baselines, protected)
    columns = {label: list_column(numbers.get(label, label)) for label in (*impersonal, *recipes)}
    flags = {label: MISSED + n for label, n in numbers.items() if MISSED + n in lists.columns}

    def totals(block: Block) -> Totals:
        named = {list_column(label): block.batch[column] for label, column in columns.items()}
        named |= {depth_column(label): block.batch[depths[n]] for label, n in numbers.items()}
        users = {name: block.batch[name] for name in ("history", "truth")}
        missed = {(MISSED, label): int(block[flag].sum()) for label, flag in flags.items()}
        return evaluator.totals(Block.of(users | named)) | missed

    found = sum_blocks(lists, totals)
    missed = {label: found.get((MISSED, label), 0) for label in flags}
    return Measurement(evaluator.result(found), missed, lists, columns)


def measure_reranking(
    recipes: Mapping[str, Recipe], fold: Fold, baselines: Mapping[str, str] | None = None
) -> Evaluation:
    """Measures what an accuracy budget limits: the cost of the re-rankers alone.

    It leaves out the rules that arrange lists, since no strength changes what they ask for. It also
    leaves out the users who get only the fallback: they lose nothing, and would hide the cost.
    """
    unruled = {label: recipe.without_list_rules() for label, recipe in recipes.items()}
    generate_candidates(recipes.values(), fold)
    return measure(unruled, fold, baselines, where=_with_candidates).evaluation


def _lists_by_user(
    recipes: Mapping[str, Recipe], fold: Fold, wanted: Sequence[Users], impersonal: Sequence[str]
) -> tuple[DataFrame, dict[str, str]]:
    """Returns a row for each user who passes all the `wanted` tests, with every recipe's list.

    It also returns, by label, the column that counts the user's candidates. Each table of
    candidates is read once.
    """

    def where(users: Block) -> Array:
        return np.asarray(np.all([is_wanted(users) for is_wanted in wanted], axis=0))

    by_table: dict[str, dict[str, Recipe]] = {}
    for label, recipe in recipes.items():
        by_table.setdefault(candidates_table_name(recipe), {})[label] = recipe
    frames: list[DataFrame] = []
    depths: dict[str, str] = {}
    for number, alike in enumerate(by_table.values()):
        rows = candidates(next(iter(alike.values())), fold)
        lister = ListMaker(rows, fold.catalogue, fold.training.users)
        lists = lister.labelled(alike, where if wanted else None, () if frames else impersonal)
        if frames:
            lists = lists.drop("history", "truth").withColumnRenamed("depth", f"depth_{number}")
        depths |= dict.fromkeys(alike, f"depth_{number}" if frames else "depth")
        frames.append(lists)
    joined = reduce(lambda left, right: left.join(never_broadcast(right), "user", "inner"), frames)
    return joined, depths
