"""Who gets seen: each category's or maker's share of the lists, and the items that none holds.

The data behind the page's search for an item. Its size is bounded, whatever the catalogue's.

`templates/lookup.js` reads it.

A few lists, with titles. Their users are told apart by their taste, and have no id.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_column, item_column_names, item_values, titles_or_ids
from evenhand.metrics.user_groups import popularity_percentiles, taste_strata
from evenhand.publish.files import lists_column
from evenhand.recommend.shelves import MAIN
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column

# The columns of the items file that are shown even if no setting names them.
OF_INTEREST = (
    r"category|department|(brand|maker|manufacturer|vendor|supplier|seller|publisher).{0,5}"
)
MOST_COLUMNS, MOST_VALUES, MOST_MISSED = 4, 20, 10


@dataclass(frozen=True)
class Share:
    """One value's shares of the main lists' places, of the sales and of the items."""

    value: str
    lists: float
    sales: float
    items: float
    # How many of its items are on no main list.
    unlisted: int


@dataclass(frozen=True)
class MissedItem:
    id: str
    title: str
    sales: int


@dataclass(frozen=True)
class Exposure:
    """Divides the catalogue by how its items are shown. The four counts add up to its size."""

    on_main_lists: int
    only_on_shelves: int
    on_no_list: int
    # Blocked, unavailable, or kept out by another rule.
    not_on_offer: int
    # The best sellers among the items on offer that are on no main list.
    missed: list[MissedItem]
    # By column: the values with the most sales, and then all the others together.
    shares: dict[str, list[Share]]

    @staticmethod
    def of(catalogue: Catalogue, counts: pd.DataFrame, named: Iterable[str]) -> "Exposure":
        """`counts` is a version's `exposure`. `named` are columns that the settings name."""
        items = catalogue.with_untrained.items
        in_catalogue = np.arange(len(items)) < catalogue.size
        on_offer, on_main_lists = counts["on_offer"], counts["lists"] > 0
        on_shelves = counts.filter(like="lists_").sum(axis=1) > 0
        unlisted = on_offer & ~on_main_lists
        best_sellers = counts["events"][unlisted & (counts["events"] > 0)].nlargest(MOST_MISSED)
        titles = titles_or_ids(items.loc[best_sellers.index])
        amounts = pd.DataFrame(
            {
                "lists": counts["lists"],
                "sales": counts["events"],
                "items": in_catalogue,
                "unlisted": unlisted & in_catalogue,
            }
        )[on_offer].astype(np.int64)
        return Exposure(
            on_main_lists=int((in_catalogue & on_main_lists).sum()),
            only_on_shelves=int((in_catalogue & unlisted & on_shelves).sum()),
            on_no_list=int((in_catalogue & unlisted & ~on_shelves).sum()),
            not_on_offer=int((in_catalogue & ~on_offer & ~on_main_lists).sum()),
            missed=[MissedItem(items["id"][x], titles[x], n) for x, n in best_sellers.items()],
            shares={x: _shares(amounts, item_values(items, x)) for x in _columns(items, named)},
        )


def _columns(items: pd.DataFrame, named: Iterable[str]) -> list[str]:
    found: dict[str, pd.Series] = {}
    for name in (*named, *(x for x in item_column_names(items) if re.fullmatch(OF_INTEREST, x))):
        cells = item_column(items, name)
        # A column can go by its role and by its header.
        if cells.nunique() > 1 and not any(map(cells.equals, found.values())):
            found[name] = cells
    return list(found)[:MOST_COLUMNS]


def _shares(amounts: pd.DataFrame, values: pd.Series) -> list[Share]:
    """Each value's shares of the `amounts`. An item counts in full for each of its `values`."""
    rows = amounts.join(values.rename("value")).fillna({"value": "(none)"})
    sums = rows.groupby("value").sum().sort_values("sales", ascending=False, kind="stable")
    shown = list(sums[:MOST_VALUES].iterrows())
    if len(rest := sums.index[MOST_VALUES:]):
        of_rest = rows.index[rows["value"].isin(rest)].unique()
        shown.append((f"{len(rest):,} more", amounts.loc[of_rest].sum()))
    totals = amounts.sum().clip(lower=1)
    return [
        Share(value, **(row / totals).drop("unlisted"), unlisted=int(row["unlisted"]))
        for value, row in shown
    ]


MAX_BYTES = 1_500_000
# More rows than this never fit, so no more lists are read.
MAX_ITEMS = 40_000
MAX_TITLE_CHARACTERS = 150

# Returns a shelf's lists for these item numbers.
ReadLists = Callable[[Array], Mapping[int, Sequence[int]]]


@dataclass(frozen=True)
class Lookup:
    # JSON that is safe inside a script element.
    data: str
    items: int
    # How many of the items come with their own shelves. The others are here because a shelf of
    # these lists them.
    items_with_shelves: int
    is_complete: bool


def build_lookup(
    catalogue: Catalogue,
    counts: pd.DataFrame,
    lists: Mapping[str, int],
    item_shelves: Mapping[str, ReadLists],
) -> Lookup:
    """Takes the best sellers and the most listed items in turn, for as long as they fit.

    `counts` is a version's `exposure`. `lists` is the number of lists of `MAIN` and of each shelf.
    """
    items = catalogue.with_untrained.items
    ids, titles, tail = (
        items["id"].to_numpy(),
        titles_or_ids(items).to_numpy(),
        catalogue.with_untrained.tail,
    )
    sales, on_offer = counts["events"].to_numpy(), counts["on_offer"].to_numpy()
    holding = counts[[lists_column(name) for name in lists]].to_numpy()
    ranks = [
        counts[x].rank(method="first", ascending=False) for x in ("events", lists_column(MAIN))
    ]
    wanted = np.argsort(np.minimum(*ranks).to_numpy(), kind="stable")[:MAX_ITEMS]
    shelves = [read(wanted) for read in item_shelves.values()]

    def row(item: int) -> list[object]:
        title = "" if titles[item] == ids[item] else titles[item].strip()[:MAX_TITLE_CHARACTERS]
        facts = [int(sales[item]), int(tail[item]), int(on_offer[item])]
        return [ids[item], title, *facts, holding[item].tolist()]

    rows: list[list[object]] = []
    positions: dict[int, int] = {}
    size = items_with_shelves = 0
    for item in wanted.tolist():
        own_lists = [list(shelf.get(item, ())[:SHOWN_ITEMS]) for shelf in shelves]
        needed = dict.fromkeys([item, *(x for own in own_lists for x in own)])
        added = {x: row(x) for x in needed if x not in positions}
        new_positions = {x: len(rows) + n for n, x in enumerate(added)}
        linked = [[positions.get(x, new_positions.get(x)) for x in own] for own in own_lists]
        size += len(_json([*added.values(), linked]).encode())
        if size > MAX_BYTES:
            break
        rows += added.values()
        positions |= new_positions
        rows[positions[item]].append(linked)
        items_with_shelves += 1
    data = {"lists": list(lists.items()), "shelves": list(item_shelves), "rows": rows}
    return Lookup(_json(data), len(rows), items_with_shelves, items_with_shelves == len(items))


def _json(data: object) -> str:
    return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"))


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
