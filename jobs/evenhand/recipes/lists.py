"""From a table of candidates to tables of lists."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit
from pyspark.sql import Column, DataFrame

from evenhand import tables
from evenhand.catalogue import Catalogue
from evenhand.config.recipe import Recipe
from evenhand.config.rerank import Chain
from evenhand.config.training import Fallback
from evenhand.folds.fold import Fold
from evenhand.metrics.evaluation import POPULAR
from evenhand.ragged import Array, Ragged
from evenhand.rerank.chain import Candidates, Chains, guarantees
from evenhand.rerank.pool import Pool
from evenhand.spark.blocks import Block, Columns, map_partitions

# Few enough for a chain's arrays to stay in the processor's cache.
SLICE_CANDIDATES = 250_000
LARGEST_SCORE = np.finfo(np.float32).max
MISSED = "missed_"


@dataclass(frozen=True)
class Lister:
    """Runs chains on a table of candidates, and cuts each user's result to a list of k items.

    `depth` is about how many candidates a user has. The items of `fallback` fill short lists.
    """

    catalogue: Catalogue
    k: int
    depth: int = 200
    fallback: Fallback = "popular"
    # How many have candidates, if that is not about the number of training users.
    users: int | None = None

    @staticmethod
    def of(recipe: Recipe, fold: Fold) -> "Lister":
        fallback = recipe.rules.fallback
        return Lister(
            fold.catalogue, recipe.k, recipe.candidate_depth, fallback, fold.training.users
        )

    def labelled(
        self,
        candidates: DataFrame,
        chains: Mapping[str, Chain],
        where: Column | str = "true",
        impersonal: Sequence[str] = (POPULAR,),
    ) -> DataFrame:
        """Makes the lists of several chains in one pass, for measuring.

        A row has `user`, `history`, `truth`, and a `list_column` for each label and for each of the
        `impersonal` lists. A chain with a guarantee also gets the flag `missed_<label>`. Only users
        who meet `where` get a row, but the chains are fitted on all of them.
        """
        ready = self._fit(candidates, chains.values())
        k, fallback = self.k, self.fallback
        promised = {label: guarantees(chain, self.catalogue, k) for label, chain in chains.items()}

        def kernel(block: Block) -> Columns:
            found: dict[str, Array | Ragged] = {
                tables.list_column(label): block.ragged(label) for label in impersonal
            }
            for label, pool in zip(promised, ready.pools(block), strict=True):
                top = pool.top(k)
                lists = found[tables.list_column(label)] = _list(top, k, fallback)
                found[MISSED + label] = _missed(lists, top, promised[label])
            return found

        columns = ["history array<int>, truth array<int>"]
        columns += [f"`{tables.list_column(label)}` array<int>" for label in (*impersonal, *chains)]
        columns += [f"`{MISSED}{label}` boolean" for label in chains if promised[label]]
        return self._map(candidates.where(where), kernel, ", ".join(columns))

    def final(self, candidates: DataFrame, chain: Chain) -> DataFrame:
        """Makes one chain's lists for publishing, with their scores, as `tables.LISTS`.

        A further column, `missed`, marks the lists that break one of the chain's guarantees.
        """
        ready = self._fit(candidates, [(), chain])
        k, fallback, promised = self.k, self.fallback, guarantees(chain, self.catalogue, self.k)
        shares = self.catalogue.shares(fallback)

        def kernel(block: Block) -> Columns:
            base, top = (pool.top(k) for pool in ready.pools(block))
            items = _list(top, k, fallback)
            scores = shares[items.values]
            from_model = items.positions() < top.depth[items.owners()]
            scores[from_model] = np.clip(top.scores, -LARGEST_SCORE, LARGEST_SCORE)
            return {
                "items": items,
                "scores": items.with_values(scores.astype(np.float32)),
                "from_model": top.depth,
                "base": _list(base, k, fallback),
                "missed": _missed(items, top, promised),
            }

        return self._map(
            candidates, kernel, tables.LISTS.removeprefix("user int, ") + ", missed boolean"
        )

    def _fit(self, candidates: DataFrame, chains: Iterable[Chain]) -> Chains:
        size = (self.users or self.catalogue.training_users) * self.depth
        return Chains.fit(chains, Candidates(candidates, self.catalogue, self.k, size))

    def _map(self, frame: DataFrame, kernel: Callable[[Block], Columns], schema: str) -> DataFrame:
        rows = max(1, SLICE_CANDIDATES // self.depth)

        def run(blocks: Iterator[Block]) -> Iterator[Columns]:
            return (
                {**part.columns, **kernel(part)} for block in blocks for part in block.slices(rows)
            )

        return map_partitions(frame, run, f"user int, {schema}")


def _list(top: Pool, k: int, fallback: Fallback) -> Ragged:
    """Each user's items, filled up to k from the fallback, if there is one."""
    if fallback == "none" or (top.depth == k).all():
        return top.items
    lists = top.items.padded(-1, k)
    _fill(lists, top.depth, top.block.ragged(fallback).padded(-1, k))
    return Ragged.from_padded(lists, lists >= 0)


def _missed(lists: Ragged, top: Pool, promised: list[Callable[[Ragged], Array]]) -> Array:
    """Marks the lists that break a guarantee. Nothing was promised for one that is all fallback."""
    missed = np.zeros(lists.size, bool)
    for falls_short in promised:
        missed |= falls_short(lists)
    return missed & (top.depth > 0)


@njit(cache=True)
def _fill(lists: Array, lengths: Array, fallback: Array) -> None:
    """Appends to each short row the user's fallback items that it does not hold yet, in place."""
    for user, own in enumerate(lengths):
        length = own
        for item in fallback[user]:
            if length == lists.shape[1]:
                break
            if item not in lists[user, :own]:
                lists[user, length] = item
                length += 1
