"""The guarantees' step: from a recipe's finished lists, its *drafts*, to lists that keep them.

It takes the same few Spark jobs for any number of users. One adds each user's options to the
drafts, and one solves each shard in a task. Only arrays with an entry for each item or group reach
the driver.
"""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame

from evenhand.dataset.catalogue import Catalogue
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.guarantees import outcome, shards
from evenhand.recommend.guarantees.auction import solve
from evenhand.recommend.guarantees.bounds import (
    PLACES,
    Bounds,
    Groups,
    Prices,
    count_exposure,
    rank_weights,
)
from evenhand.recommend.guarantees.certificate import best_value_at
from evenhand.recommend.guarantees.options import Breadth, OptionFinder
from evenhand.recommend.guarantees.outcome import Changes
from evenhand.recommend.guarantees.proposals import proposals_per_user
from evenhand.recommend.guarantees.replacements import ListLimits, Options
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.recipe import Recipe
from evenhand.spark.blocks import Block, Columns, Totals, map_partitions, sum_blocks
from evenhand.spark.parquet import TableStore, select_keeping_fusion
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import repartition_by_task

Rows = TypeVar("Rows", DataFrame, Block)

# All users together get about so many of their further candidates as options, and each at least
# two for a place of their list.
TOTAL_CANDIDATES, FEWEST_PER_PLACE = 20_000_000, 2
# So that the cost is shared, a list has at most this share of its entries replaced, unless the
# guarantees cannot be met in that way.
MAX_REPLACED_SHARE = 0.5
# The second try gives users this many turns for a place of their list, and the third this many.
SOME_TURNS, MANY_TURNS = 4, 20
# The most that can be met of a guarantee is found to within this share of it.
PRECISION = 0.01


class Enforced(NamedTuple):
    """What a recipe's guarantees did to its lists."""

    summary: GuaranteeSummary
    # A row for each value under each guarantee: see `outcome.table_of_groups`.
    table: pd.DataFrame


class BriefOutcome(NamedTuple):
    """What is known of lists that are made only to be measured."""

    # The keys of the guarantees that could not be met.
    broken: list[str]
    # As in `GuaranteeSummary`.
    score_loss: float


@dataclass(frozen=True)
class ShardResult:
    changes: Changes
    value: float
    prices: Prices
    is_contested: bool


@dataclass(frozen=True)
class Drafts(Generic[Rows]):
    """All users' drafts with their options, and what each shard has of each item."""

    rows: Rows
    # Shards × the two rows of `count_exposure` × items.
    exposure: Array
    # Shards × items.
    options: Array


@dataclass(frozen=True)
class Try(Generic[Rows]):
    """One solution for all shards."""

    drafts: Drafts[Rows]
    limits: ListLimits
    bounds: Bounds
    shard_bounds: list[Bounds]
    lists: Rows
    results: list[ShardResult]

    @cached_property
    def changes(self) -> Changes:
        return reduce(add, (result.changes for result in self.results))

    @property
    def holds(self) -> bool:
        return self.bounds.hold(self.changes.exposure)

    @property
    def is_contested(self) -> bool:
        return not self.holds and any(result.is_contested for result in self.results)


@dataclass(frozen=True)
class Enforcer(Generic[Rows]):
    """Makes one recipe's lists keep its guarantees, on Spark or in one block.

    Attributes:
        recipe: The recipe, with its budget spent.
        catalogue: The fold's items.
        users: The number of users.
        draft: Given a finder of options, returns every user's draft: `user`, `items`, `scores`,
            `sources` and any further columns, which are passed on, and the finder's columns.
        schema: The columns of a draft without the finder's, as DDL.
        tables: Keeps the drafts and the lists on Spark.
    """

    recipe: Recipe
    catalogue: Catalogue
    users: int
    draft: Callable[[OptionFinder], Rows]
    schema: str
    tables: TableStore

    def lists(self) -> tuple[Rows, BriefOutcome]:
        """Returns the lists, with the guarantees that they break and their cost."""
        best = self._best_try()
        # Where groups were still bidding against each other, the lists are no answer to anything.
        if best.is_contested:
            best = self._strongest_reachable(best)[1] or best
        broken = list(self._groups.broken(best.changes.exposure))
        return best.lists, BriefOutcome(broken, best.changes.score_loss)

    def lists_with_summary(self) -> tuple[Rows, Enforced]:
        """Returns the lists, with their cost, their gap, and the most that can be met of a miss."""
        best, reachable = self._best_try(), None
        gap = None if self._groups.broken(best.changes.exposure) else self._gap(best)
        if not best.holds:
            reachable, weaker = self._strongest_reachable(best)
            best = weaker if weaker and best.is_contested else best
        before, changes = best.drafts.exposure.sum(axis=0), best.changes
        summary = GuaranteeSummary(
            outcomes=outcome.outcomes(self._groups, before, changes.exposure, reachable),
            score_loss=changes.score_loss,
            gap=gap,
            worst_tenth_loss=changes.worst_tenth_loss,
            max_replaced=best.limits.max_replaced,
            places=before[PLACES].sum(),
            places_replaced=changes.places_replaced,
            lists=changes.lists,
            lists_changed=changes.lists_changed,
        )
        return best.lists, Enforced(summary, outcome.table_of_groups(self._groups, before, changes))

    def _best_try(self) -> Try[Rows]:
        """Tries with few options first, then with more, and last with any entry replaceable."""
        k, depth = self.recipe.k, self.recipe.candidate_depth
        few, half = FEWEST_PER_PLACE * k, math.ceil(MAX_REPLACED_SHARE * k)
        last: Try[Rows] | None = None
        limits = ListLimits.of(self.recipe, self.catalogue, half)
        # On a large log the proposals rest on a sample, and leave some groups with too few options.
        first_turns = k if self._first_candidates < depth else 0
        for breadth in (
            Breadth(self._first_candidates, few, first_turns),
            Breadth(self._first_candidates, few, SOME_TURNS * k),
            Breadth(depth, few, MANY_TURNS * k),
        ):
            drafts = self._drafts(breadth, last.changes.exposure if last else None)
            # Bidding takes long to find out what this count shows at once.
            before = drafts.exposure.sum(axis=0)
            bounds = self._groups.without_empty_floors().bounds_for(before)
            if bounds.fewest_replacements(before) > half * self.users:
                limits = limits._replace(max_replaced=k)
            last = self._solve(drafts, limits, self.recipe.guarantees, last)
            if last.holds:
                return last
        if last and limits.max_replaced == k:
            return last
        return self._solve(drafts, limits._replace(max_replaced=k), self.recipe.guarantees, last)

    def _strongest_reachable(self, failed: Try[Rows]) -> tuple[Guarantees | None, Try[Rows] | None]:
        """Weakens the broken guarantees by bisection, and returns the strongest that hold."""
        exposure, guarantees = failed.changes.exposure, self.recipe.guarantees
        groups = self._groups.without_empty_floors()
        broken, reached = groups.broken(exposure), outcome.share_met(groups, exposure)
        # Unless groups compete, what the failed try reached is the answer. So that is tested first.
        guesses = [reached.min() + PRECISION, reached.min()]
        low, high = 0.0, 1.0
        strongest: tuple[Guarantees | None, Try[Rows] | None] = None, None
        while high - low > PRECISION * 1.01:
            factor = next((x for x in guesses if low < x < high), (low + high) / 2)
            weaker = guarantees.scaled(factor, broken)
            if (tried := self._solve(failed.drafts, failed.limits, weaker)).holds:
                low, strongest = factor, (weaker, tried)
            else:
                high = factor
        return strongest

    def _gap(self, solved: Try[Rows]) -> float:
        """Returns the most, as a share, by which lists of these options could beat the solved."""
        # Any prices give a bound. The shards' are estimates of the same ones, and so are averaged.
        of_groups = np.mean([result.prices.groups for result in solved.results], axis=0)
        prices = Prices(of_groups, np.sum([result.prices.items for result in solved.results], 0))
        bonuses, limits = solved.bounds.bonuses(prices), solved.limits
        totals = _sum(
            solved.drafts.rows,
            ("sources", "options", "option_scores"),
            lambda block: {"best": best_value_at(Options.of(block), limits, bonuses)},
        )
        upper_bound = totals["best"] - solved.bounds.least_bonus(prices)
        value = sum(result.value for result in solved.results)
        return float(max(upper_bound - value, 0) / (abs(value) or 1))

    @cached_property
    def _groups(self) -> Groups:
        return Groups.of(self.recipe.guarantees, self.catalogue, self.recipe.rules)

    @property
    def _first_candidates(self) -> int:
        affordable = max(TOTAL_CANDIDATES // self.users, FEWEST_PER_PLACE * self.recipe.k)
        return min(affordable, self.recipe.candidate_depth)

    def _drafts(self, breadth: Breadth, missed: Array | None) -> Drafts[Rows]:
        recipe, users, items = self.recipe, self.users, self.catalogue.with_untrained.size
        if_all_full = self._groups.bounds(users * recipe.k, users * rank_weights(recipe.k).sum())
        finder = OptionFinder.of(recipe.rules, self.catalogue, if_all_full, breadth, missed)
        rows = self._keep(self.draft(finder), "drafts", breadth)
        per_user = (
            recipe.k + proposals_per_user(users, recipe.k) + breadth.candidates + breadth.turns
        )
        count = shards.shard_count(users, per_user)

        def by_shard(block: Block) -> Totals:
            shard_of_user = shards.shard_of(block["user"], count)
            totals: Totals = {}
            for shard in np.unique(shard_of_user).tolist():
                part = block.where(shard_of_user == shard)
                totals["exposure", shard] = count_exposure(part.ragged("items"), items)
                totals["options", shard] = np.bincount(part.ragged("options").values, None, items)
            return totals

        totals = _sum(rows, ("user", "items", "options"), by_shard)
        exposure = np.zeros((count, 2, items), np.int64)
        options = np.zeros((count, items), np.int64)
        for (name, shard), amounts in totals.items():
            (exposure if name == "exposure" else options)[shard] = amounts
        return Drafts(rows, exposure, options)

    def _solve(
        self,
        drafts: Drafts[Rows],
        limits: ListLimits,
        guarantees: Guarantees,
        failed: Try[Rows] | None = None,
    ) -> Try[Rows]:
        count = len(drafts.exposure)
        groups = replace(self._groups.without_empty_floors(), guarantees=guarantees)
        bounds = groups.bounds_for(drafts.exposure.sum(axis=0))
        if failed and len(failed.results) == count:
            reached = np.array([result.changes.exposure for result in failed.results])
            by_shard = shards.divide(bounds, reached, drafts.options, failed.shard_bounds)
        else:
            by_shard = shards.divide(bounds, drafts.exposure, drafts.options)
        solver = partial(_solve_shard, limits, by_shard)
        solved = _map_shards(drafts.rows, count, solver, f"{self.schema}, result binary")
        variant = guarantees, limits.max_replaced, drafts.options.sum()
        solved = self._keep(solved, "lists", variant)

        def results(block: Block) -> Totals:
            return dict(map(pickle.loads, block.batch["result"].drop_null().to_pylist()))

        by_number = _sum(solved, ("result",), results)
        in_order = [by_number[number] for number in sorted(by_number)]
        return Try(drafts, limits, bounds, by_shard, solved, in_order)

    def _keep(self, rows: Rows, kind: str, variant: object) -> Rows:
        """Computes rows on Spark now. Those of an earlier try stay, as they may yet be wanted."""
        if isinstance(rows, Block):
            return rows
        digest = hashlib.sha256(repr((self.recipe.model_dump_json(), variant)).encode()).hexdigest()
        return self.tables.keep(f"guarantees/{kind}_{digest[:12]}", rows)


def _solve_shard(limits: ListLimits, by_shard: list[Bounds], shard: int, drafts: Block) -> Columns:
    """Returns a shard's lists. The first row has the shard's `result` too, pickled."""
    options, bounds = Options.of(drafts), by_shard[shard]
    solution = solve(options, limits, bounds)
    columns, changes = outcome.apply_solution(drafts, options, solution, len(bounds.coverable))
    result = ShardResult(changes, solution.value, solution.prices, solution.is_contested)
    results = pa.array([pickle.dumps((shard, result)), *[None] * (len(drafts) - 1)], pa.binary())
    return {**drafts.columns, **columns, "result": results}


def _sum(rows: Rows, columns: tuple[str, ...], kernel: Callable[[Block], Totals]) -> Totals:
    if isinstance(rows, Block):
        return kernel(rows)
    return sum_blocks(select_keeping_fusion(rows, *columns), kernel)


def _map_shards(
    rows: Rows, count: int, kernel: Callable[[int, Block], Columns], schema: str
) -> Rows:
    """Runs the kernel on each shard's rows, in the order of the users' numbers."""

    def cut(block: Block) -> Iterator[tuple[int, Block]]:
        shard_of_user = shards.shard_of(block["user"], count)
        return ((n, block.where(shard_of_user == n)) for n in np.unique(shard_of_user).tolist())

    def run(shard: int, parts: list[Block]) -> Columns:
        return kernel(shard, Block(Block.stacked(parts).batch.sort_by("user")))

    if isinstance(rows, Block):
        return Block.stacked(Block.of(run(shard, [part])) for shard, part in cut(rows))

    # The rows travel as bytes, because the JVM is slow to shuffle array columns.
    def pack(blocks: Iterator[Block]) -> Iterator[Columns]:
        for shard, part in (each for block in blocks for each in cut(block)):
            yield {"task": np.array([shard]), "rows": pa.array([pickle.dumps(part.batch)])}

    def unpack(blocks: Iterator[Block]) -> Iterator[Columns]:
        shard, parts = 0, []
        for block in blocks:
            shard = int(block["task"][0])
            parts += [Block(pickle.loads(cell.as_buffer())) for cell in block.batch["rows"]]
        if parts:
            yield run(shard, parts)

    packed = map_partitions(rows, pack, "task int, rows binary")
    return map_partitions(repartition_by_task(packed, count), unpack, schema)
