"""A few lists, with titles. Their users are told apart by their taste, and have no id."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.dataset.catalogue import Catalogue, titles_or_ids
from evenhand.metrics.user_groups import popularity_percentiles, taste_strata
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column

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
    # The user's list on each shelf for users, by name.
    shelves: dict[str, list[Entry]]


@dataclass(frozen=True)
class Example:
    """A shelf's list for one item, or for one value of a column."""

    subject: str
    entries: list[Entry]


def entries_of(catalogue: Catalogue, listed: Array, earlier: Array | None = None) -> list[Entry]:
    """Describes the top of a list. With the `earlier` list, it marks the items that are new."""
    rows = catalogue.with_untrained.items.iloc[listed[:SHOWN_ITEMS]]
    is_new = np.isin(rows.index, listed if earlier is None else earlier, invert=True)
    return list(map(Entry, rows["id"], titles_or_ids(rows), rows["users"], rows["tail"], is_new))


def pick_samples(pool: Block, catalogue: Catalogue, shelves: Sequence[str] = ()) -> list[Sample]:
    """One user of each taste, however their lists changed.

    `pool` has `history`, `before`, `after`, and a `list_column` for each of the `shelves`.
    """
    pop = catalogue.with_untrained.pop
    history, before, after = (pool.ragged(name) for name in ("history", "before", "after"))
    rows = np.argsort(taste_strata(history, popularity_percentiles(catalogue.pop)), kind="stable")
    rows = rows[((history.lengths > 0) & (after.lengths > 0))[rows]]
    picked = {rows[int(at * len(rows))]: taste for taste, at in TASTES.items() if len(rows)}

    def sample(row: int, taste: str) -> Sample:
        seen = history.row(row)
        seen = seen[np.argsort(-pop[seen], kind="stable")]
        spread = np.linspace(0, len(seen) - 1, min(len(seen), SHOWN_ITEMS)).astype(int)
        return Sample(
            taste,
            len(seen),
            history=entries_of(catalogue, seen[spread]),
            before=entries_of(catalogue, before.row(row)),
            after=entries_of(catalogue, after.row(row), before.row(row)),
            shelves={
                x: entries_of(catalogue, pool.ragged(list_column(x)).row(row)) for x in shelves
            },
        )

    return [sample(row, taste) for row, taste in picked.items()]
