"""Settles exposure prices on Spark. A round is a map over users and a sum over items."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame

from evenhand.catalogue import Catalogue
from evenhand.config.rerank import Prices, Steps
from evenhand.ragged import Array
from evenhand.rerank.chain import Chains, Key, active, key
from evenhand.rerank.prices import Offers, settle, usual_score
from evenhand.spark.blocks import Block, Columns, in_one_task, map_partitions
from evenhand.spark.session import lone_task_threads

# Up to here, Spark's rounds would cost more than the arithmetic that they spread.
ONE_TASK_CANDIDATES = 10_000_000
ONE_TASK_PICKS_PER_THREAD = 100_000_000


@dataclass(frozen=True)
class Markets:
    """Market m trades what chain `source[m]` of `before` passes on, at strength `etas[m]`."""

    before: Chains
    source: list[int]
    etas: Array
    items: int
    k: int

    @staticmethod
    def of(chains: Sequence[Steps], catalogue: Catalogue, k: int) -> "Markets":
        """Each chain ends in its `prices` step."""
        before = {key(steps[:-1]): steps[:-1] for steps in chains}
        source = [list(before).index(key(steps[:-1])) for steps in chains]
        etas = np.array([steps[-1].strength for steps in chains])
        return Markets(Chains(before.values(), catalogue, k), source, etas, catalogue.size, k)

    def offers(self, block: Block) -> list[Offers]:
        return [Offers.of(pool.by_score()) for pool in self.before.pools(block)]

    def top_scores(self, offers: list[Offers]) -> Array:
        return np.array([each.top_scores(self.k) for each in offers])

    def rates(self, top_scores: Array) -> Array:
        """η counts in mean top-k scores. Rounding that mean hides the order it was summed in."""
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


def fit_chains(
    candidates: DataFrame, chains: Iterable[Steps], catalogue: Catalogue, k: int, size: int
) -> Chains:
    """Makes chains ready to run on `candidates`, of which all users together have about `size`."""
    chains = list(chains)
    up_to_prices = {
        key(steps[:end]): steps[:end]
        for steps in map(active, chains)
        for end, step in enumerate(steps, 1)
        if isinstance(step, Prices)
    }
    prices: dict[Key, Array] = {}
    if up_to_prices:
        markets = Markets.of(list(up_to_prices.values()), catalogue, k)
        rows = _settle(candidates.drop("truth", "popular"), markets, size)
        prices = dict(zip(up_to_prices, rows, strict=True))
    return Chains(chains, catalogue, k, prices)


def _settle(candidates: DataFrame, markets: Markets, size: int) -> Array:
    threads = lone_task_threads(candidates.sparkSession)
    fits = size * len(markets.before.paths) <= ONE_TASK_CANDIDATES
    if fits and size * len(markets.etas) <= ONE_TASK_PICKS_PER_THREAD * threads:
        return in_one_task(candidates, partial(markets.settle_block, threads=threads))
    return _settle_in_rounds(candidates, markets)


def _settle_in_rounds(candidates: DataFrame, markets: Markets) -> Array:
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
