"""A few users' lists, with titles. The users are told apart by their taste, and have no id."""

from dataclasses import dataclass

import numpy as np

from evenhand.catalogue import Catalogue, titles_or_ids
from evenhand.metrics.groups import popularity_percentiles, strata
from evenhand.ragged import Array
from evenhand.spark.blocks import Block

# Samples are picked from this many users, so that next to nothing reaches the driver.
POOL_USERS = 200
SHOWN_ITEMS = 10
TASTES = {"niche": 0.1, "mixed": 0.5, "mainstream": 0.9}


@dataclass(frozen=True)
class Entry:
    id: str
    title: str
    users: int
    tail: bool
    new: bool


@dataclass(frozen=True)
class Sample:
    taste: str
    history_length: int
    history: list[Entry]
    before: list[Entry]
    after: list[Entry]


def pick_samples(pool: Block, catalogue: Catalogue) -> list[Sample]:
    """One user of each taste, however their lists changed.

    `pool` has `history`, `before` and `after`.
    """
    items, pop, tail = catalogue.widened.items, catalogue.widened.pop, catalogue.widened.tail
    ids, titles = items["id"], titles_or_ids(items)
    history, before, after = (pool.ragged(name) for name in ("history", "before", "after"))

    def entries(row: Array, old: Array) -> list[Entry]:
        return [Entry(ids[x], titles[x], pop[x], tail[x], x not in old) for x in row[:SHOWN_ITEMS]]

    rows = np.argsort(strata(history, popularity_percentiles(catalogue.pop)), kind="stable")
    rows = rows[((history.lengths > 0) & (after.lengths > 0))[rows]]
    picked = {rows[int(at * len(rows))]: taste for taste, at in TASTES.items() if len(rows)}
    samples = []
    for row, taste in picked.items():
        seen, old = history.row(row), before.row(row)
        seen = seen[np.argsort(-pop[seen], kind="stable")]
        spread = np.linspace(0, len(seen) - 1, min(len(seen), SHOWN_ITEMS)).astype(int)
        lists = entries(seen[spread], seen), entries(old, old), entries(after.row(row), old)
        samples.append(Sample(taste, len(seen), *lists))
    return samples
