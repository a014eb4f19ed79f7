"""From a table of candidates to tables of lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.settings import Fallback
from evenhand.metrics.list_stats import POPULAR
from evenhand.recommend.candidates import candidates
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import (
    Candidates,
    Chain,
    Chains,
    active,
    chain_warnings,
    guarantee_checks,
)
from evenhand.recommend.rerankers.pool import Pool
from evenhand.recommend.rules.arranging import Arranger
from evenhand.recommend.rules.boost import boosting
from evenhand.recommend.rules.draft import FinishedLists, cut, top_items
from evenhand.recommend.rules.settings import Rules
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import unwrap_task_errors

# Few enough for a chain's arrays to stay in the processor's cache.
SLICE_CANDIDATES = 250_000
# Arranging lists within geographic rules marks a slice's users × items, a byte each.
SLICE_CELLS = 100_000_000
MISSED = "missed_"
# Marks some users of a block of candidates.
Users = Callable[[Block], Array]


@dataclass(frozen=True)
class Finisher:
    """Turns what one recipe's chain leaves into its lists."""

    k: int
    fallback: Fallback
    shares: Array
    # The chains whose pools it reads, which end with the whole one.
    chains: list[Chain]
    promised: list[Callable[[Ragged], Array]]
    arranger: Arranger | None

    def listed(self, pools: Sequence[Pool]) -> FinishedLists:
        if self.arranger:
            return self.arranger(pools)
        return cut(pools[-1], self.k, self.fallback, self.shares)

    def items(self, pools: Sequence[Pool]) -> Ragged:
        return self.listed(pools).items if self.arranger else self.before_rules(pools)

    def before_rules(self, pools: Sequence[Pool]) -> Ragged:
        return top_items(pools[-1], self.k, self.fallback)

    def because(self, listed: FinishedLists, block: Block) -> Ragged:
        """Each entry's reason: the model's if it chose the entry, or else that of a new item."""
        because = np.full(len(listed.sources), tables.NO_REASON, np.int32)
        from_model, is_new = (listed.sources == x for x in (tables.FROM_MODEL, tables.NEW))
        because[from_model] = block.ragged("because").values[listed.origins[from_model]]
        if self.arranger and self.arranger.newcomers:
            new = listed.items.where(is_new)
            because[is_new] = self.arranger.newcomers.most_alike(block, new)
        return listed.items.with_values(because)

    def missed(self, lists: Ragged, pools: Sequence[Pool]) -> Array:
        """Marks the lists that break a guarantee. One that is all fallback was promised nothing."""
        missed = np.zeros(lists.size, bool)
        for falls_short in self.promised:
            missed |= falls_short(lists)
        return missed & (pools[-1].depth > 0)


@dataclass(frozen=True)
class ListMaker:
    """Makes the lists of recipes that share a table of candidates, on Spark or in one block."""

    candidates: DataFrame | Block
    catalogue: Catalogue
    # How many have candidates, if that is not about the number of training users.
    users: int | None = None

    def labelled(
        self,
        recipes: Mapping[str, Recipe],
        where: Users | None = None,
        impersonal: Sequence[str] = (POPULAR,),
    ) -> DataFrame:
        """Makes the lists of several recipes in one pass, for measuring.

        A row has `user`, `history`, `truth`, the candidates' `depth`, and a `list_column` for each
        label and for each of the `impersonal` lists. A chain with a guarantee also gets the flag
        `missed_<label>`. Only users who meet `where` get a row, but the chains are fitted on all.
        """
        ready, finishers = self._fit(list(recipes.values()))
        by_label = dict(zip(recipes, finishers, strict=True))

        def kernel(block: Block) -> Columns:
            found: dict[str, Array | Ragged] = {
                tables.list_column(label): block.ragged(label) for label in impersonal
            }
            waiting = ready.pools(block)
            for label, finisher in by_label.items():
                pools = list(islice(waiting, len(finisher.chains)))
                lists = found[tables.list_column(label)] = finisher.items(pools)
                found[MISSED + label] = finisher.missed(lists, pools)
            return found

        columns = ["history array<int>, truth array<int>, depth int"]
        columns += [f"`{tables.list_column(x)}` array<int>" for x in (*impersonal, *recipes)]
        columns += [f"`{MISSED}{x}` boolean" for x, own in by_label.items() if own.promised]
        return self._map([*recipes.values()], kernel, ", ".join(columns), where)

    def final(self, recipe: Recipe) -> DataFrame:
        """Makes one recipe's lists for publishing, as `tables.LISTS` with two further columns.

        `missed` marks the lists that break one of the chain's guarantees as the chain leaves them,
        and `overridden` those that break one only after the rules.
        """
        schema = tables.LISTS.removeprefix("user int, ") + ", missed boolean, overridden boolean"
        if "because" in self.candidates.columns:
            schema += f", {tables.BECAUSE}"
        return self._map([recipe], self.final_kernel(recipe), schema)

    def final_kernel(self, recipe: Recipe) -> Callable[[Block], Columns]:
        """The function that gives the columns of `final` for any block of the candidates."""
        ready, (plain, finisher) = self._fit([recipe.without_list_rules().but(rerank=()), recipe])

        def kernel(block: Block) -> Columns:
            base, *pools = ready.pools(block)
            items, sources, scores, _ = listed = finisher.listed(pools)
            missed = broken = finisher.missed(items, pools)
            if finisher.arranger and finisher.promised:
                missed = finisher.missed(finisher.before_rules(pools), pools)
            return {
                **({"because": finisher.because(listed, block)} if "because" in block else {}),
                "items": items,
                "scores": items.with_values(scores),
                "sources": items.with_values(sources),
                "base": plain.items([base]),
                "missed": missed,
                "overridden": broken & ~missed,
            }

        return kernel

    def _fit(self, recipes: Sequence[Recipe]) -> tuple[Chains, list[Finisher]]:
        k, depth = recipes[0].k, recipes[0].candidate_depth
        size = (self.users or self.catalogue.training_users) * depth
        candidates = Candidates(self.candidates, self.catalogue, k, size)
        arrangers: dict[str, Arranger] = {}

        def arranger_of(rules: Rules) -> Arranger:
            if (key := rules.model_dump_json()) not in arrangers:
                arrangers[key] = Arranger(rules, self.catalogue, k, candidates)
            return arrangers[key]

        def finisher_of(recipe: Recipe) -> Finisher:
            rules, chain = recipe.rules, active(recipe.rerank)
            plain = k, rules.fallback, self.catalogue.shares(rules.fallback)
            if not rules.arranges_lists:
                return Finisher(*plain, [chain], guarantee_checks(chain, self.catalogue, k), None)
            chains = [(*boosting(rules), *chain[:end]) for end in range(len(chain) + 1)]
            promised = guarantee_checks(chain, self.catalogue.with_untrained, k)
            return Finisher(*plain, chains, promised, arranger_of(rules))

        finishers = list(map(finisher_of, recipes))
        return Chains.fit((x for own in finishers for x in own.chains), candidates), finishers

    def _map(
        self,
        recipes: Sequence[Recipe],
        kernel: Callable[[Block], Columns],
        schema: str,
        where: Users | None = None,
    ) -> DataFrame:
        assert isinstance(self.candidates, DataFrame)
        rows = max(1, SLICE_CANDIDATES // recipes[0].candidate_depth)
        if any(recipe.rules.arranges_lists for recipe in recipes):
            rows = min(rows, max(1, SLICE_CELLS // self.catalogue.numbered_items))

        def run(blocks: Iterator[Block]) -> Iterator[Columns]:
            for block in (block.where(where(block)) if where else block for block in blocks):
                yield from ({**part.columns, **kernel(part)} for part in block.slices(rows))

        return map_partitions(self.candidates, run, f"user int, {schema}")


@dataclass(frozen=True)
class FinalLists:
    """Every user's list, and what there is to say about those that fall short."""

    # `tables.LISTS`, for every user of the fold.
    lists: DataFrame
    # How many fall short of the chain's guarantees, and how many more do so after the rules. It has
    # only the counts that apply.
    counts: dict[str, int]
    warnings: list[str]


@unwrap_task_errors()
def make_lists(recipe: Recipe, fold: Fold) -> FinalLists:
    """Makes every user's list from a resolved recipe. The fold keeps them as its `lists`."""
    lists = ListMaker(candidates(recipe, fold), fold.catalogue, fold.training.users).final(recipe)
    flags, totals = ("missed", "overridden"), Observation()
    counted = lists.observe(totals, *(F.count_if(flag).alias(flag) for flag in flags))
    kept = fold.tables.keep("lists", counted.drop(*flags))
    missed, overridden = (totals.get[flag] for flag in flags)
    counts, warnings = {}, chain_warnings(recipe.rerank, fold.catalogue, recipe.k, missed)
    if guarantee_checks(recipe.rerank, fold.catalogue, recipe.k):
        counts["lists_missing_fair_table"] = missed
        if recipe.rules.arranges_lists:
            counts["lists_where_rules_overrode_fair"] = overridden
    if overridden:
        warnings.append(f"In {overridden:,} of the lists, a rule overrode FA*IR's guarantee.")
    return FinalLists(kept, counts, warnings)
