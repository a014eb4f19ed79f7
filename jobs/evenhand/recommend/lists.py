"""From a table of candidates to finished lists. Each block of users takes these steps:

1. The re-rankers run: first those of the rules, such as boosts, and then the recipe's chain.
2. The merchandising rules place pins and new items, and fill it within the caps. Without such
   rules, the list is simply the chain's first k items.
3. The fallback fills a list that is still short.
4. The finished list is tested against what the re-rankers promise of each list.

Whatever has to see all users, as exposure prices do, is fitted beforehand, in `ListMaker._fit`.
Published and measured lists are made by the same `PoolsToLists`. A recipe's `guarantees` are about
all lists together, and so follow as a step of their own: see `guarantees/`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.settings import Fallback
from evenhand.deferred import njit
from evenhand.metrics.list_stats import POPULAR
from evenhand.recommend.candidates import candidates_of
from evenhand.recommend.expected_gain import expected_gains
from evenhand.recommend.guarantees import options
from evenhand.recommend.guarantees.enforce import BriefOutcome, Enforced, Enforcer
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Candidates, Chains, GuaranteeCheck, Pool
from evenhand.recommend.rerankers.chain import (
    Chain,
    active_steps,
    chain_warnings,
    fit_chains,
    guarantee_checks,
)
from evenhand.recommend.rules.apply import Merchandiser
from evenhand.recommend.rules.draft import BlockLists, finite_float32
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_blocks, map_partitions, never_broadcast
from evenhand.spark.parquet import MemoryTableStore, TableStore
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import unwrap_task_errors

# A slice of users has few enough candidates for a chain's arrays to stay in the processor's cache.
SLICE_CANDIDATES = 250_000
# A rule's `per_user_mask` marks a slice's users × items, a byte each.
SLICE_CELLS = 100_000_000

# Marks some users of a block of candidates.
UserFilter = Callable[[Block], Array]


@dataclass(frozen=True)
class StoredLists:
    """Every user's list, and what there is to say about those that break a guarantee."""

    # `tables.LISTS`, for every user of the fold.
    lists: DataFrame
    # How many lists break the chain's guarantees, and how many more do so after the rules. A count
    # that does not apply to the recipe is left out.
    counts: dict[str, int]
    warnings: list[str]
    # What the recipe's `guarantees` did, if it has any.
    enforced: Enforced | None = None


@unwrap_task_errors()
def make_lists(recipe: Recipe, fold: Fold) -> StoredLists:
    """Makes every user's list from a resolved recipe. The fold keeps them as its table "lists"."""
    lists, enforced = ListMaker.of(recipe, fold).final(recipe)
    flags, totals = ("missed", "overridden"), Observation()
    counted = lists.observe(totals, *(F.count_if(flag).alias(flag) for flag in flags))
    kept = fold.tables.keep("lists", counted.drop(*flags))

    missed, overridden = (totals.get[flag] for flag in flags)
    counts, warnings = {}, chain_warnings(recipe.rerank, fold.catalogue, recipe.k, missed)
    # The stored keys name FA*IR and its table of minimum counts, but count any step's guarantee.
    if guarantee_checks(recipe.rerank, fold.catalogue, recipe.k):
        counts["lists_missing_fair_table"] = missed
        if recipe.rules.has_merchandising or recipe.guarantees:
            counts["lists_where_rules_overrode_fair"] = overridden
    if overridden:
        warnings.append(f"In {overridden:,} of the lists, a rule overrode a re-ranker's guarantee.")
    if enforced and enforced.summary.max_replaced == recipe.k > 1 and not enforced.summary.unmet():
        warnings.append(
            "The guarantees could not be met by replacing at most half of each list, so some lists "
            "have lost more. Weaker guarantees would share the cost more evenly."
        )
    return StoredLists(kept, counts, warnings, enforced)


def missed_column(label: str) -> str:
    """Returns the column of `ListMaker.labelled` that flags the lists that break a guarantee."""
    return f"missed_{label}"


def expected_column(label: str) -> str:
    """Returns the column of `ListMaker.labelled` that has each list's `expected_gains`."""
    return f"expected_{label}"


@dataclass(frozen=True)
class ListMaker:
    """Makes the lists of recipes that share a table of candidates, on Spark or in one block."""

    candidates: DataFrame | Block
    catalogue: Catalogue
    # How many rows have candidates, if that is not about the number of training users.
    users: int | None = None
    # Keeps the tables of the guarantees' step.
    store: TableStore = field(default_factory=MemoryTableStore)

    @staticmethod
    def of(recipe: Recipe, fold: Fold) -> "ListMaker":
        return ListMaker(
            candidates_of(recipe, fold), fold.catalogue, fold.training.users, fold.tables
        )

    def final(self, recipe: Recipe) -> tuple[DataFrame, Enforced | None]:
        """Makes one recipe's lists for publishing, as `tables.LISTS` with two further columns.

        `missed` flags the lists that break one of the chain's guarantees as the chain leaves them,
        and `overridden` those that break one only after the rules. With the lists comes what the
        recipe's `guarantees` did, if it has any.
        """
        schema = f"{tables.LISTS}, missed boolean, overridden boolean"
        if "because" in self.candidates.columns:
            schema += f", {tables.BECAUSE}"
        kernel = self.final_kernel(recipe)
        if not recipe.guarantees:
            return self._map([recipe], kernel, schema), None
        lists, enforced = self.enforcer(recipe, kernel, schema).lists_with_summary()
        checks = guarantee_checks(recipe.rerank, self.catalogue.with_untrained, recipe.k)

        # Replacements keep FA*IR's table, but know nothing of what a custom step has promised.
        def flag_again(block: Block) -> Columns:
            items, sources = block.ragged("items"), block.ragged("sources")
            was_promised = sources.where(sources.values == tables.FROM_MODEL).lengths > 0
            is_broken = np.any([np.zeros(len(block), bool), *(x(items) for x in checks)], axis=0)
            return {"overridden": is_broken & was_promised & ~block["missed"]}

        return map_blocks(lists, flag_again, schema), enforced

    def enforcer(
        self, recipe: Recipe, kernel: Callable[[Block], Columns], schema: str = ""
    ) -> Enforcer[Any]:
        """Returns the step that makes the lists from `kernel` keep the recipe's guarantees.

        Args:
            recipe: A recipe with guarantees.
            kernel: Gives a block of the candidates their `items`, `scores` and `sources`.
            schema: On Spark, the columns of the lists.
        """

        def draft(finder: options.OptionFinder) -> DataFrame | Block:
            def with_options(block: Block) -> Columns:
                lists: Any = kernel(block)
                return {"user": block["user"], **lists, **finder(block, lists["items"])}

            if isinstance(self.candidates, Block):
                return Block.of(with_options(self.candidates))
            return self._map([recipe], with_options, f"{schema}, {options.SCHEMA}")

        users = self.users or self.catalogue.training_users
        return Enforcer[Any](recipe, self.catalogue, users, draft, schema, self.store)

    def final_kernel(self, recipe: Recipe) -> Callable[[Block], Columns]:
        """Returns the function that gives the columns of `final` for a block of the candidates."""
        base_recipe = recipe.without_merchandising().but(rerank=())
        chains, (to_base_lists, converter) = self._fit([base_recipe, recipe])

        def kernel(block: Block) -> Columns:
            base_pool, *pools = chains.pools(block)
            lists = converter.lists(pools)
            missed = broken = converter.breaks_guarantee(lists.items, pools)
            if converter.merchandiser and converter.guarantees:
                missed = converter.breaks_guarantee(converter.items_before_rules(pools), pools)
            return {
                **({"because": converter.reasons(lists, block)} if "because" in block else {}),
                **lists.columns(),
                "base": to_base_lists.items([base_pool]),
                "missed": missed,
                "overridden": broken & ~missed,
            }

        return kernel

    def labelled(
        self,
        recipes: Mapping[str, Recipe],
        where: UserFilter | None = None,
        baselines: Sequence[str] = (POPULAR,),
        with_expected: bool = False,
    ) -> tuple[DataFrame, dict[str, BriefOutcome]]:
        """Makes the lists of several recipes in one pass, for measuring.

        Args:
            recipes: The recipes, by label.
            where: Marks the users who get a row. The chains are fitted on all users all the same.
            baselines: Which of the lists "popular" and "trending" come along.
            with_expected: Whether each label also gets an `expected_column`.

        Returns:
            `user`, `history`, `truth`, the candidates' `depth`, a `list_column` for each label and
            each baseline, and a `missed_column` for each label whose chain has a guarantee. And for
            each label whose recipe has `guarantees`, what became of them.
        """
        chains, converters = self._fit(list(recipes.values()))
        by_label = dict(zip(recipes, converters, strict=True))

        def kernel(block: Block) -> Columns:
            columns: dict[str, Array | Ragged] = {
                tables.list_column(label): block.ragged(label) for label in baselines
            }
            all_pools = chains.pools(block)
            gains_of = expected_gains(block, converters[0].k) if with_expected else None
            for label, converter in by_label.items():
                pools = list(islice(all_pools, len(converter.chains)))
                items = columns[tables.list_column(label)] = converter.items(pools)
                columns[missed_column(label)] = converter.breaks_guarantee(items, pools)
                if gains_of:
                    columns[expected_column(label)] = gains_of(pools[-1])
            return columns

        guaranteed = [label for label, converter in by_label.items() if converter.guarantees]
        fields = [
            "user int, history array<int>, truth array<int>, depth int",
            *(f"`{tables.list_column(label)}` array<int>" for label in (*baselines, *recipes)),
            *(f"`{missed_column(label)}` boolean" for label in guaranteed),
            *(f"`{expected_column(label)}` double" for label in recipes if with_expected),
        ]
        lists, outcomes = self._map([*recipes.values()], kernel, ", ".join(fields), where), {}
        for label, recipe in recipes.items():
            if recipe.guarantees:
                column = tables.list_column(label)
                enforced, outcomes[label] = self._enforced(recipe, chains, by_label[label])
                enforced = enforced.select("user", F.col("items").alias(column))
                lists = lists.drop(column).join(never_broadcast(enforced), "user", "inner")
        return lists, outcomes

    def _enforced(
        self, recipe: Recipe, fitted: Chains, converter: "PoolsToLists"
    ) -> tuple[DataFrame, BriefOutcome]:
        """Returns all users' lists within the recipe's guarantees, and what became of those."""
        paths = [tuple(step.key for step in active_steps(chain)) for chain in converter.chains]
        chains = replace(fitted, paths=paths)

        def kernel(block: Block) -> Columns:
            return converter.lists(list(chains.pools(block))).columns()

        schema = "user int, items array<int>, scores array<float>, sources array<tinyint>"
        return self.enforcer(recipe, kernel, schema).lists()

    def _fit(self, recipes: Sequence[Recipe]) -> tuple[Chains, list["PoolsToLists"]]:
        """Fits the recipes' rules and chains. The chains are those of each converter in turn."""
        catalogue, k = self.catalogue, recipes[0].k
        size = (self.users or catalogue.training_users) * recipes[0].candidate_depth
        everyone = Candidates(self.candidates, catalogue, k, size)
        # Recipes with equal rules share one, since making it may take a pass over all users.
        merchandisers: dict[str, Merchandiser] = {}

        def converter_of(recipe: Recipe) -> PoolsToLists:
            rules, chain = recipe.rules, active_steps(recipe.rerank)
            fallback = rules.fallback, catalogue.fallback_scores(rules.fallback)
            if not rules.has_merchandising:
                guarantees = guarantee_checks(chain, catalogue, k)
                return PoolsToLists(k, *fallback, [chain], guarantees, None)
            if (key := rules.model_dump_json()) not in merchandisers:
                merchandisers[key] = Merchandiser(rules, catalogue, k, everyone)
            chains = [(*rules.steps_before_chain(), *chain[:end]) for end in range(len(chain) + 1)]
            guarantees = guarantee_checks(chain, catalogue.with_untrained, k)
            return PoolsToLists(k, *fallback, chains, guarantees, merchandisers[key])

        converters = [converter_of(recipe) for recipe in recipes]
        all_chains = [chain for converter in converters for chain in converter.chains]
        return fit_chains(all_chains, everyone), converters

    def _map(
        self,
        recipes: Sequence[Recipe],
        kernel: Callable[[Block], Columns],
        schema: str,
        where: UserFilter | None = None,
    ) -> DataFrame:
        """Runs the kernel on Spark, on slices of the users that `where` marks."""
        assert isinstance(self.candidates, DataFrame)
        slice_users = max(1, SLICE_CANDIDATES // recipes[0].candidate_depth)
        if any(recipe.rules.has_merchandising or recipe.guarantees for recipe in recipes):
            slice_users = min(slice_users, max(1, SLICE_CELLS // self.catalogue.numbered_items))

        def run(blocks: Iterator[Block]) -> Iterator[Columns]:
            for block in blocks:
                users = block.where(where(block)) if where else block
                yield from ({**part.columns, **kernel(part)} for part in users.slices(slice_users))

        return map_partitions(self.candidates, run, schema)


@dataclass(frozen=True)
class PoolsToLists:
    """Turns the pools that one recipe's re-rankers leave into its lists, for a block of users."""

    k: int
    fallback: Fallback
    # Each item's score as an entry of the fallback.
    fallback_scores: Array
    # The chains whose pools it takes. That is the whole chain, and for a merchandiser first each of
    # its beginnings.
    chains: list[Chain]
    guarantees: list[GuaranteeCheck]
    # None without merchandising rules.
    merchandiser: Merchandiser | None

    def lists(self, pools: Sequence[Pool]) -> BlockLists:
        """Returns the finished lists, with their sources and scores."""
        if self.merchandiser:
            return self.merchandiser(pools)
        items, top = self.items_before_rules(pools), pools[-1].top(self.k)
        lists = BlockLists.of_fallback(items, self.fallback, self.fallback_scores)
        from_model = items.positions() < top.depth[items.owners()]
        lists.sources[from_model] = tables.FROM_MODEL
        lists.scores[from_model] = finite_float32(top.scores)
        lists.origins[from_model] = top.origins
        return lists

    def items(self, pools: Sequence[Pool]) -> Ragged:
        """Returns only the items of the finished lists, which is all that a metric reads."""
        return self.lists(pools).items if self.merchandiser else self.items_before_rules(pools)

    def items_before_rules(self, pools: Sequence[Pool]) -> Ragged:
        """Returns each user's first k items after the chain, filled up from the fallback."""
        top = pools[-1].top(self.k)
        if self.fallback == "none" or (top.depth == self.k).all():
            return top.items
        lists = top.items.padded(-1, self.k)
        _fill_up(lists, top.depth, top.block.ragged(self.fallback).padded(-1, self.k))
        return Ragged.from_padded(lists, lists >= 0)

    def breaks_guarantee(self, items: Ragged, pools: Sequence[Pool]) -> Array:
        """Flags the lists that break a guarantee. One that is all fallback was promised nothing."""
        broken = np.zeros(items.size, bool)
        for check in self.guarantees:
            broken |= check(items)
        return broken & (pools[-1].depth > 0)

    def reasons(self, lists: BlockLists, block: Block) -> Ragged:
        """Returns each entry's reason, from the model or from the rule that placed the entry."""
        because = np.full(len(lists.sources), tables.NO_REASON, np.int32)
        from_model = lists.sources == tables.FROM_MODEL
        because[from_model] = block.ragged("because").values[lists.origins[from_model]]
        for placer in self.merchandiser.placers if self.merchandiser else ():
            placer.give_reasons(block, lists, because)
        return lists.items.with_values(because)


@njit(cache=True)
def _fill_up(lists: Array, lengths: Array, fallback: Array) -> None:
    """Appends to each short row the user's fallback items that it does not hold yet, in place."""
    for user, from_model in enumerate(lengths):
        length = from_model
        for item in fallback[user]:
            if length == lists.shape[1]:
                break
            if item not in lists[user, :from_model]:
                lists[user, length] = item
                length += 1
