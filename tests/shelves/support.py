"""A small shop with brands and titles, and a recipe's lists for it without Spark."""

import numpy as np
import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.popularity.tail import long_tail
from evenhand.recipes.candidates import retrieval_for
from evenhand.recommend.candidates import Retriever
from evenhand.recommend.lists import ListMaker
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged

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
