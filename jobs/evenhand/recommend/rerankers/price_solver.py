"""Solves for exposure prices: a price for each item, under which all users' lists are balanced.

Users and prices take turns, as in the Frank-Wolfe method. Prices start at zero, and in each round
t = 0, 1, …:

1. Each user picks the k candidates, shown in score order, that maximise
   Σ score / log2(rank + 1) − Σ price.
2. Let x be how often an item was picked, over the mean of all items. Its exposure e, a running mean
   of x, moves by (x − e) × 2 / (t + 2). Its price becomes `eta` × ln(1 + 10e) × the mean absolute
   top-k score.

A last pick at the final prices gives the lists. A round is a map over users and a sum over items,
so only arrays with an entry for each item reach the driver.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from evenhand.deferred import njit, np, pa, pyspark
from evenhand.recommend.rerankers.base import Candidates, Chains, Pool, Rerank
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import single_task_threads

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

ROUNDS = 30
# Up to these sizes all rounds run inside one task, since Spark's rounds would cost more than the
# arithmetic that they spread. The work is candidates × strengths.
ONE_TASK_CANDIDATES = 10_000_000
ONE_TASK_WORK_PER_THREAD = 100_000_000
# Users are counted by the power of two of their largest score, from 2^-150 to 2^150.
OCTAVES = 300
# The mean score leaves out the users whose largest score is over 8 to 16 times (3 octaves) that of
# the user at the 90th percentile. Otherwise one of them would set everyone's prices.
OUTLIER_OCTAVES, OUTLIER_QUANTILE = 3, 0.9


def solve_prices(etas: Sequence[float], before: Chains, candidates: Candidates) -> Array:
    """Returns the items' prices, with a row for each strength. All strengths share their rounds.

    Args:
        etas: The strengths.
        before: For each strength, the chain whose result the users pick from.
        candidates: All users' candidates.
    """
    paths = list(dict.fromkeys(before.paths))
    solver = PriceSolver(
        earlier_chains=Chains(paths, before.fitted_steps),
        chain_of_strength=[paths.index(path) for path in before.paths],
        etas=np.array(etas),
        items=candidates.catalogue.size,
        k=candidates.k,
    )
    rows, size = candidates.rows, candidates.size
    if isinstance(rows, Block):
        return solver.solve_in_block(rows)
    unread = ("truth", "popular", "trending")
    rows = select_keeping_fusion(rows, *(name for name in rows.columns if name not in unread))
    threads = single_task_threads(rows.sparkSession)
    fits_in_memory = size * len(paths) <= ONE_TASK_CANDIDATES
    if fits_in_memory and size * len(etas) <= ONE_TASK_WORK_PER_THREAD * threads:
        return in_one_task(rows, partial(solver.solve_in_block, threads=threads))
    return solver.solve_on_spark(rows)


def pick_at_prices(prices: Array, k: int) -> Rerank:
    """Returns the step that picks each user's k items at these prices."""

    def rerank(pool: Pool) -> Pool:
        pool = pool.by_score()
        picks = _pick(*Choices.of(pool), prices, k)
        # What was not picked stays on as reserves, in case FA*IR follows.
        places = pool.items.with_values(_picks_first(picks, pool.items.offsets))
        return pool.arranged(places, np.minimum(pool.depth, k))

    return rerank


@dataclass(frozen=True)
class PriceSolver:
    """Solves for several strengths at once, on one block that holds all users or on Spark."""

    # The distinct chains whose results the users pick from.
    earlier_chains: Chains
    # For each strength, the number of its chain among those.
    chain_of_strength: list[int]
    etas: Array
    items: int
    k: int

    def solve_in_block(self, block: Block, threads: int = 1) -> Array:
        choices = self._choices(block)
        with ThreadPoolExecutor(threads) as pool:
            demand = partial(self._demand, choices, map_=pool.map)
            return self._run_rounds(demand, self._score_histograms(choices))

    def solve_on_spark(self, candidates: DataFrame) -> Array:
        def pack(blocks: Iterator[Block]) -> Iterator[Columns]:
            for block in blocks:
                yield {"choices": pa.array([pickle.dumps(self._choices(block))])}

        # Cached as bytes, because converting array columns would cost more than the round itself.
        packed = map_partitions(candidates, pack, "choices binary").rdd
        cached = packed.map(lambda row: pickle.loads(row[0]))
        cached.persist(pyspark.StorageLevel.MEMORY_AND_DISK)
        # One subtotal a core, so what reaches the driver does not grow with the data.
        blocks = cached.coalesce(cached.context.defaultParallelism)

        def demand(prices: Array) -> Array:
            shared = cached.context.broadcast(prices)
            picks: Array = blocks.map(lambda choices: self._demand(choices, shared.value)).sum()
            shared.destroy()
            return picks

        try:
            return self._run_rounds(demand, blocks.map(self._score_histograms).sum())
        finally:
            cached.unpersist()

    def _run_rounds(self, demand: Callable[[Array], Array], score_histograms: Array) -> Array:
        """Lets demand and prices take turns. Both have a row for each strength."""
        # The means are rounded to 32 bits, so that the order of their sums does not show.
        mean_scores = np.array([_mean_score(each) for each in score_histograms], np.float32)
        rates = self.etas * mean_scores[self.chain_of_strength]
        prices, exposure = np.zeros((2, len(rates), self.items), np.float32)
        for turn in range(ROUNDS):
            picks = demand(prices)
            even_share = np.maximum(picks.sum(axis=1, keepdims=True), 1) / self.items
            exposure += (picks / even_share - exposure) * 2 / (turn + 2)
            prices = (rates[:, None] * np.log1p(10 * exposure)).astype(np.float32)
        return prices

    def _choices(self, block: Block) -> list[Choices]:
        """Returns what a block's users can pick from, after each of the `earlier_chains`."""
        return [Choices.of(pool.by_score()) for pool in self.earlier_chains.pools(block)]

    def _score_histograms(self, choices: list[Choices]) -> Array:
        return np.array([each.score_histogram(self.k) for each in choices])

    def _demand(self, choices: list[Choices], prices: Array, map_: Callable = map) -> Array:
        """Returns, for each strength's row of prices, how many users pick each item."""

        def at_strength(number: int) -> Array:
            return choices[self.chain_of_strength[number]].demand(prices[number], self.k)

        return np.array(list(map_(at_strength, range(len(prices)))), np.int32)


class Choices(NamedTuple):
    """The part of a pool, in score order, that a round reads."""

    items: Ragged
    scores: Array
    depth: Array

    @staticmethod
    def of(pool: Pool) -> Choices:
        return Choices(pool.items, pool.scores, pool.depth)

    def demand(self, prices: Array, k: int) -> Array:
        """Returns how many of these users pick each item."""
        picks = _pick(*self, prices, k)
        return np.bincount(self.items.values[picks[picks >= 0]], minlength=len(prices))

    def score_histogram(self, k: int) -> Array:
        """Sums up the users' top k scores for `_mean_score`, in a form that blocks can add up.

        Each user falls in the column for the octave of their largest absolute score. The three rows
        hold the number of users, the sum of their absolute scores, and the number of those scores.
        """
        counts = np.minimum(self.depth, k)
        is_top = self.items.positions() < np.repeat(counts, self.items.lengths)
        sizes = self.items.with_values(np.abs(self.scores)).where(is_top).padded(0, k)
        largest = sizes.max(axis=1)
        octaves = np.clip(np.frexp(largest)[1] + OCTAVES // 2, 0, OCTAVES - 1) * (largest > 0)
        terms = (largest > 0, sizes.sum(axis=1), counts)
        return np.array([np.bincount(octaves, term, OCTAVES) for term in terms])


def _mean_score(histogram: Array) -> float:
    """Returns the mean absolute top-k score, without the users whose scores dwarf the others'."""
    users, total, count = histogram
    at_quantile = int(OUTLIER_QUANTILE * max(users.sum() - 1, 0))
    end = np.searchsorted(np.cumsum(users), at_quantile, side="right") + OUTLIER_OCTAVES + 1
    return float(total[:end].sum() / max(count[:end].sum(), 1))


@njit(cache=True, nogil=True)
def _pick(items: Ragged, scores: Array, depth: Array, prices: Array, k: int) -> Array:
    """Returns the places of each user's k candidates that maximise Σ discounted score − Σ price.

    It is a dynamic programme that takes or skips each candidate in score order. `best[n]` is the
    value of the best n candidates so far, and `takes` records the choices, to be read backwards.
    """
    places = np.full((len(depth), k), -1)
    discounts = 1 / np.log2(np.arange(k) + 2)
    best, longest = np.zeros(k + 1), depth.max()
    considered, takes = np.empty(longest, np.int64), np.empty((longest, k), np.bool_)
    for user in range(len(depth)):
        best[1:] = -np.inf
        count, affordable = 0, np.inf
        for place in range(items.offsets[user], items.offsets[user] + depth[user]):
            price = prices[items.values[place]]
            if price >= affordable:
                continue
            score = scores[place]
            for rank in range(k - 1, -1, -1):
                value = best[rank] + score * discounts[rank] - price
                takes[count, rank] = value > best[rank + 1]
                best[rank + 1] = max(best[rank + 1], value)
            considered[count] = place
            count += 1
            if count >= k:
                # Later candidates score no higher, so only a price under `affordable` can win.
                affordable = -np.inf
                for rank in range(k):
                    gain = best[rank] + score * discounts[rank] - best[rank + 1]
                    affordable = max(affordable, gain)
                if affordable <= 0:
                    break
        rank = min(k, count) - 1
        for candidate in range(count - 1, -1, -1):
            if rank >= 0 and takes[candidate, rank]:
                places[user, rank] = considered[candidate]
                rank -= 1
    return places


@njit(cache=True)
def _picks_first(picks: Array, offsets: Array) -> Array:
    """Returns all of each user's places: the picked ones, and then the rest in their order."""
    places = np.empty(offsets[-1], np.int64)
    for user in range(len(picks)):
        rank, behind = 0, offsets[user] + (picks[user] >= 0).sum()
        for place in range(offsets[user], offsets[user + 1]):
            if rank < picks.shape[1] and picks[user, rank] == place:
                places[offsets[user] + rank] = place
                rank += 1
            else:
                places[behind] = place
                behind += 1
    return places
