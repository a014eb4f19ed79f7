"""Made-up candidates and a small shop, on which chains and whole recipes run without Spark."""

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.folds import Fold
from evenhand.dataset.popularity import long_tail
from evenhand.dataset.training import Training
from evenhand.recommend.candidates import Retriever, candidates_table_name, retrieval_for
from evenhand.recommend.lists import ListMaker
from evenhand.recommend.rerankers.base import Candidates
from evenhand.recommend.rerankers.chain import AnyChain, fit_chains
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.parquet import MemoryTableStore
from evenhand.spark.ragged import Ragged

chain_of = TypeAdapter(AnyChain).validate_python


def catalogue_with(pop, tail=None, training_users=None, **columns):
    pop = np.array(pop)
    tail = np.arange(len(pop)) >= len(pop) / 5 if tail is None else np.array(tail, bool)
    table = {"id": np.arange(len(pop)).astype(str), "users": pop, "events": pop, "tail": tail}
    table |= {"allowed": True, "popcount": pop} | columns
    return Catalogue(pd.DataFrame(table), training_users or int(pop.max()), len(pop))


def block_of(items, scores=None, depth=None, **lists):
    """Scores fall from 1 in the order given, unless they are passed."""
    scores = scores or [np.linspace(1, 0.5, len(row)) for row in items]
    lists = {name: [[]] * len(items) for name in ("history", "truth", "popular")} | lists
    return Block.of(
        {
            "user": np.arange(len(items), dtype=np.int32),
            "items": Ragged.from_rows(items),
            "scores": Ragged.from_rows(scores, np.float32),
            "depth": np.array(depth or [len(row) for row in items], np.int32),
        }
        | {
            name: Ragged.from_rows(rows, np.float32 if name.startswith("scores") else np.int32)
            for name, rows in lists.items()
        }
    )


def world(seed, users=30, items=60, depth=20, reserves=0):
    """Scores favour popular items and often tie. Some users have few candidates, or none."""
    random = np.random.default_rng(seed)
    pop = np.ceil(users / np.arange(1, items + 1) ** 0.8).astype(int)
    rows, scores, histories, truths = [], [], [], []
    for user in range(users):
        liking = (random.random(items) + pop / users - 0.3).round(2)
        ranked = np.argsort(-liking, kind="stable")
        histories.append(np.sort(random.choice(items, random.integers(6), replace=False)))
        ranked = ranked[~np.isin(ranked, histories[-1])]
        truths.append(random.choice(ranked[:6], 2, replace=False))
        rows.append(ranked[: depth + reserves if user % 5 else user % 4])
        scores.append(liking[rows[-1]])
    popular = [[item for item in range(items) if item not in seen][:10] for seen in histories]
    depths = [min(depth, len(row)) for row in rows]
    block = block_of(rows, scores, depths, history=histories, truth=truths, popular=popular)
    return block, catalogue_with(pop, training_users=users, pagerank=np.sqrt(pop))


def pool_after(steps, block, catalogue, k):
    (pool,) = fit_chains([chain_of(steps)], Candidates(block, catalogue, k)).pools(block)
    return pool


def reranked(steps, block, catalogue, k=10):
    return pool_after(steps, block, catalogue, k).top(k).items.tolist()


def users_of(block):
    """Each user's {item: score} in play, best first, and history."""
    items, scores, history = (
        block.ragged(name).tolist() for name in ("items", "scores", "history")
    )
    for user, depth in enumerate(block["depth"]):
        yield dict(zip(items[user][:depth], scores[user][:depth], strict=True)), history[user]


def frame_of(spark, block, partitions):
    rows = [
        [row[name] for name in tables.field_names(tables.CANDIDATES)]
        for row in block.batch.to_pylist()
    ]
    rdd = spark.sparkContext.parallelize(rows, partitions)
    return spark.createDataFrame(rdd, tables.CANDIDATES).localCheckpoint()


def fold_of(spark, block, catalogue, recipe):
    """A fold on which the recipe's model has proposed the candidates of `block`."""
    tables = MemoryTableStore({candidates_table_name(recipe): frame_of(spark, block, 1)})
    return Fold(None, None, Training(None, catalogue, len(block)), tables)


ITEMS, TRAINED, USERS = 48, 42, 14
BRANDS, AISLES = ["own", "Acme", "zenith", ""], ["bags", "mugs", "toys", "pens", "hats"]
WORDS = ["jumbo", "lunch", "bag", "mug", "red", "pink", "spotty", "heart", "tin", "box"]


class FixedScorer:
    def __init__(self, scores):
        self.scores = scores

    def score(self, users, exclude):
        return self.scores[users["user"]]


def shop(seed):
    """A catalogue whose last items have no events, its users, and a model's scores for them."""
    random = np.random.default_rng(seed)
    titles = [" ".join(random.choice(WORDS, random.integers(5), False)) for _ in range(ITEMS)]
    pop = np.append(np.ceil(40 / np.arange(1, TRAINED + 1) ** 0.7), [0] * (ITEMS - TRAINED))
    table = pd.DataFrame(
        {
            "id": [f"i{number}" for number in range(ITEMS)],
            "title": titles,
            "category": random.choice(AISLES, ITEMS),
            "attribute:brand": random.choice(BRANDS, ITEMS),
            "new": pop < 4,
            "allowed": random.random(ITEMS) > 0.1,
            **dict.fromkeys(["users", "events"], pop.astype(int)),
        }
    )
    items = table[:TRAINED].assign(tail=long_tail(pop[:TRAINED], 0.2, "items"))
    items["popcount"] = items["users"]
    catalogue = Catalogue(items, 40, ITEMS, untrained=table[TRAINED:])
    seen = [np.sort(random.choice(ITEMS, random.integers(8), False)) for _ in range(USERS)]
    users = {
        "user": np.arange(USERS, dtype=np.int32),
        "history": Ragged.from_rows(row[row < TRAINED] for row in seen),
        "seen_untrained": Ragged.from_rows(row[row >= TRAINED] for row in seen),
        "also_seen": Ragged.from_rows([[]] * USERS),
    }
    scores = (random.random((USERS, TRAINED)) + pop[:TRAINED] / 60 - 0.3).astype(np.float32)
    scores[users["history"].lengths == 0] = -np.inf
    return catalogue, Block.of(users), FixedScorer(scores)


def lists_of(recipe, catalogue, users, scorer, reasons=False):
    """A row for each user, with the columns of `ListMaker.final` and the sources by name."""
    found = Retriever(scorer, catalogue, retrieval_for([recipe], catalogue, reasons), {})(users)
    block = Block.of(users.columns | found)
    rows = Block.of(ListMaker(block, catalogue).final_kernel(recipe)(block)).batch.to_pylist()
    return [row | {"sources": [tables.SOURCES[x] for x in row["sources"]]} for row in rows]
