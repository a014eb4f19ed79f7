"""Settles exposure prices on Spark. A round is a map over users and a sum over items."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame

from evenhand.recommend.rerankers.chain import Candidates, Chains
from evenhand.recommend.rerankers.prices import Offers, settle, usual_score
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.parquet import select_columns
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import single_task_threads

# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_CANDIDATES = 10_000_000
ONE_TASK_PICKS_PER_THREAD = 100_000_000


@dataclass(frozen=True)
class PriceSolver:
    """A market is one `prices` step: all users choose from their candidates until prices settle.

    Market m has the strength `etas[m]`. It takes in the candidates as chain number `source[m]` of
    `before` leaves them, and several markets may share such a chain.
    """

    before: Chains
    source: list[int]
    etas: Array
    items: int
    k: int

    def offers(self, block: Block) -> list[Offers]:
        return [Offers.of(pool.by_score()) for pool in self.before.pools(block)]

    def top_scores(self, offers: list[Offers]) -> Array:
        return np.array([each.top_scores(self.k) for each in offers])

    def rates(self, top_scores: Array) -> Array:
        """Each market's η in units of score: η times the mean top-k score of its input.

        That mean is rounded to 32 bits, so that the order in which it was summed does not show.
        """
        usual = np.array([usual_score(each) for each in top_scores], np.float32)
        return self.etas * usual[self.source]

    def demand(self, offers: list[Offers], prices: Array, map_: Callable = map) -> Array:
        def of_market(market: int) -> Array:
            return offers[self.source[market]].demand(prices[market], self.k)

        return np.array(list(map_(of_market, range(len(prices)))), np.int32)

    def settle_block(self, block: Block, threads: int = 1) -> Array:
        offers = self.offers(block)
        with ThreadPoolExecutor(threads) as pool:
            demand = partial(self.demand, offers, map_=pool.map)
            return settle(demand, self.rates(self.top_scores(offers)), self.items)


def solve_prices(etas: Sequence[float], before: Chains, candidates: Candidates) -> Array:
    """Settles the items' prices for each strength, and returns a row of them for each.

    The input of strength n is what chain n of `before` makes of the candidates.
    """
    paths = list(dict.fromkeys(before.paths))
    source = [paths.index(path) for path in before.paths]
    items, size = candidates.catalogue.size, candidates.size
    markets = PriceSolver(
        Chains(paths, before.reranks), source, np.array(etas), items, candidates.k
    )
    if isinstance(candidates.rows, Block):
        return markets.settle_block(candidates.rows)
    unread = ("truth", "popular", "trending")
    rows = select_columns(candidates.rows, *(x for x in candidates.rows.columns if x not in unread))
    threads = single_task_threads(rows.sparkSession)
    fits = size * len(paths) <= ONE_TASK_CANDIDATES
    if fits and size * len(etas) <= ONE_TASK_PICKS_PER_THREAD * threads:
        return in_one_task(rows, partial(markets.settle_block, threads=threads))
    return _settle_in_rounds(rows, markets)


def _settle_in_rounds(candidates: DataFrame, markets: PriceSolver) -> Array:
    def pack(blocks: Iterator[Block]) -> Iterator[Columns]:
        return ({"offers": pa.array([pickle.dumps(markets.offers(block))])} for block in blocks)

    # Cached as bytes, because converting array columns would cost more than the round itself.
    packed = map_partitions(candidates, pack, "offers binary").rdd
    cached = packed.map(lambda row: pickle.loads(row[0])).persist(StorageLevel.MEMORY_AND_DISK)
    context = cached.context
    # One subtotal a core, so what reaches the driver does not grow with the data.
    blocks = cached.coalesce(context.defaultParallelism)

    def demand(prices: Array) -> Array:
        shared = context.broadcast(prices)
        picks: Array = blocks.map(lambda offers: markets.demand(offers, shared.value)).sum()
        shared.destroy()
        return picks

    try:
        return settle(demand, markets.rates(blocks.map(markets.top_scores).sum()), markets.items)
    finally:
        cached.unpersist()
