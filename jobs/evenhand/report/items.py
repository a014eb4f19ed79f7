"""The parts of a report that show single items: who gets seen, the search, and sample lists."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_column, item_column_names, item_values, titles_or_ids
from evenhand.metrics.user_groups import mainstreamness_strata, popularity_percentiles
from evenhand.publish.files import lists_column
from evenhand.recommend.shelves import MAIN
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array
from evenhand.spark.tables import list_column

# The page shows so many items of any list.
SHOWN_ITEMS = 10


# Who gets seen

# The columns of the items file whose shares are shown even if no setting names them.
USUAL_SHARE_COLUMNS = (
    r"category|department|(brand|maker|manufacturer|vendor|supplier|seller|publisher).{0,5}"
)
MAX_SHARE_COLUMNS, MAX_SHARE_VALUES, MAX_MISSED_ITEMS = 4, 20, 10


@dataclass(frozen=True)
class Share:
    """The shares that one category or maker has of the main lists' places, sales and items."""

    value: str
    lists: float
    sales: float
    items: float
    # How many of its items are on no main list.
    off_main_lists: int


@dataclass(frozen=True)
class MissedItem:
    id: str
    title: str
    sales: int


@dataclass(frozen=True)
class WhoGetsSeen:
    """Divides the catalogue by where its items are shown. The four counts add up to its size."""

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
    def of(
        catalogue: Catalogue, item_counts: pd.DataFrame, columns: Iterable[str]
    ) -> "WhoGetsSeen":
        """`item_counts` is a version's `exposure.parquet`, and settings name the `columns`."""
        items = catalogue.with_untrained.items
        in_catalogue = np.arange(len(items)) < catalogue.size
        main_lists, sales = item_counts[lists_column(MAIN)], item_counts["events"]
        on_offer, on_main_lists = item_counts["on_offer"], main_lists > 0
        on_shelves = item_counts.filter(like="lists_").sum(axis=1) > 0
        off_main_lists = on_offer & ~on_main_lists
        missed = sales[off_main_lists & (sales > 0)].nlargest(MAX_MISSED_ITEMS)
        titles = titles_or_ids(items.loc[missed.index])
        amounts = pd.DataFrame(
            {
                "lists": main_lists,
                "sales": sales,
                "items": in_catalogue,
                "off_main_lists": off_main_lists & in_catalogue,
            }
        )[on_offer].astype(np.int64)
        return WhoGetsSeen(
            on_main_lists=int((in_catalogue & on_main_lists).sum()),
            only_on_shelves=int((in_catalogue & off_main_lists & on_shelves).sum()),
            on_no_list=int((in_catalogue & off_main_lists & ~on_shelves).sum()),
            not_on_offer=int((in_catalogue & ~on_offer & ~on_main_lists).sum()),
            missed=[MissedItem(items["id"][item], titles[item], n) for item, n in missed.items()],
            shares={
                column: _shares(amounts, item_values(items, column))
                for column in _share_columns(items, columns)
            },
        )


def _share_columns(items: pd.DataFrame, named_columns: Iterable[str]) -> list[str]:
    usual = (name for name in item_column_names(items) if re.fullmatch(USUAL_SHARE_COLUMNS, name))
    columns: dict[str, pd.Series] = {}
    named = (name for name in named_columns if name.strip().casefold() in item_column_names(items))
    for name in (*named, *usual):
        cells = item_column(items, name)
        # One column can go by its role and by its header.
        if cells.nunique() > 1 and not any(map(cells.equals, columns.values())):
            columns[name] = cells
    return list(columns)[:MAX_SHARE_COLUMNS]


def _shares(amounts: pd.DataFrame, values: pd.Series) -> list[Share]:
    """Returns each value's shares of `amounts`. An item counts in full for each of its `values`."""
    rows = amounts.join(values.rename("value")).fillna({"value": "(none)"})
    sums = rows.groupby("value").sum().sort_values("sales", ascending=False, kind="stable")
    shown = list(sums[:MAX_SHARE_VALUES].iterrows())
    if len(other_values := sums.index[MAX_SHARE_VALUES:]):
        other_items = rows.index[rows["value"].isin(other_values)].unique()
        shown.append((f"{len(other_values):,} more", amounts.loc[other_items].sum()))
    totals = amounts.sum().clip(lower=1)
    return [
        Share(
            value,
            **(row / totals).drop("off_main_lists"),
            off_main_lists=int(row["off_main_lists"]),
        )
        for value, row in shown
    ]


# Look up an item

MAX_LOOKUP_BYTES = 1_500_000
# More rows than this never fit, so no more lists are read.
MAX_LOOKUP_ITEMS = 40_000
MAX_TITLE_CHARACTERS = 150

# Returns a shelf's lists for these item numbers.
ReadLists = Callable[[Array], Mapping[int, Sequence[int]]]


@dataclass(frozen=True)
class Lookup:
    """The data behind the page's search. Its size is bounded, whatever the catalogue's."""

    # JSON for `templates/lookup.js`, which is safe inside a script element.
    data: str
    items: int
    # How many items have their own shelves included. The other rows are there only because they
    # appear on one of those shelves.
    items_with_shelves: int
    is_complete: bool


def build_lookup(
    catalogue: Catalogue,
    item_counts: pd.DataFrame,
    list_counts: Mapping[str, int],
    item_shelves: Mapping[str, ReadLists],
) -> Lookup:
    """Takes the best sellers and the most listed items in turn, for as long as they fit.

    Args:
        catalogue: The items.
        item_counts: A version's `exposure.parquet`.
        list_counts: The number of lists on each shelf, by name.
        item_shelves: A reader for each shelf that is for items, by name.
    """
    items, tail = catalogue.with_untrained.items, catalogue.with_untrained.tail
    ids, titles = items["id"].to_numpy(), titles_or_ids(items).to_numpy()
    sales, on_offer = item_counts["events"].to_numpy(), item_counts["on_offer"].to_numpy()
    lists_by_item = item_counts[[lists_column(name) for name in list_counts]].to_numpy()
    ranks = item_counts[["events", lists_column(MAIN)]].rank(method="first", ascending=False)
    wanted = np.argsort(ranks.min(axis=1).to_numpy(), kind="stable")[:MAX_LOOKUP_ITEMS]
    shelves = [read_lists(wanted) for read_lists in item_shelves.values()]

    def row(item: int) -> list[object]:
        title = "" if titles[item] == ids[item] else titles[item].strip()[:MAX_TITLE_CHARACTERS]
        facts = [int(sales[item]), int(tail[item]), int(on_offer[item])]
        return [ids[item], title, *facts, lists_by_item[item].tolist()]

    # An item's row ends with its lists, whose entries are positions in `rows`.
    rows: list[list[object]] = []
    positions: dict[int, int] = {}
    size = items_with_shelves = 0
    for item in wanted.tolist():
        lists = [list(shelf.get(item, ())[:SHOWN_ITEMS]) for shelf in shelves]
        new_rows = []
        for needed in chain([item], *lists):
            if needed not in positions:
                positions[needed] = len(positions)
                new_rows.append(row(needed))
        linked_lists = [[positions[entry] for entry in entries] for entries in lists]
        size += len(_json([*new_rows, linked_lists]).encode())
        if size > MAX_LOOKUP_BYTES:
            break
        rows += new_rows
        rows[positions[item]].append(linked_lists)
        items_with_shelves += 1
    data = {"lists": list(list_counts.items()), "shelves": list(item_shelves), "rows": rows}
    return Lookup(_json(data), len(rows), items_with_shelves, items_with_shelves == len(items))


def _json(data: object) -> str:
    return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"))


# Sample lists

# Sample users are picked from this many, so that next to nothing reaches the driver.
POOL_USERS = 200
# The quantile of each sample user, by how popular the items of their history are.
TASTES = {"niche": 0.1, "mixed": 0.5, "mainstream": 0.9}


@dataclass(frozen=True)
class Entry:
    """An item on a list that the page shows."""

    id: str
    title: str
    users: int
    tail: bool
    # Whether re-ranking brought it onto the list.
    new: bool


@dataclass(frozen=True)
class Sample:
    """One user's lists. The user is known by their taste, and has no id."""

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


def pick_samples(pool: Block, catalogue: Catalogue, shelves: Sequence[str] = ()) -> list[Sample]:
    """Picks one user of each taste, however their lists changed.

    Args:
        pool: Users with `history`, `before`, `after`, and a `list_column` for each of `shelves`.
        catalogue: The items that those columns number.
        shelves: The names of the shelves for users.
    """
    popularity = catalogue.with_untrained.pop
    history, before, after = (pool.ragged(name) for name in ("history", "before", "after"))
    rows = np.argsort(
        mainstreamness_strata(history, popularity_percentiles(catalogue.pop)), kind="stable"
    )
    rows = rows[((history.lengths > 0) & (after.lengths > 0))[rows]]
    if not len(rows):
        return []
    tastes = {rows[int(quantile * len(rows))]: taste for taste, quantile in TASTES.items()}

    def sample(row: int, taste: str) -> Sample:
        seen = history.row(row)
        seen = seen[np.argsort(-popularity[seen], kind="stable")]
        evenly_spread = np.linspace(0, len(seen) - 1, min(len(seen), SHOWN_ITEMS)).astype(int)
        return Sample(
            taste,
            len(seen),
            history=entries_of(catalogue, seen[evenly_spread]),
            before=entries_of(catalogue, before.row(row)),
            after=entries_of(catalogue, after.row(row), before.row(row)),
            shelves={
                name: entries_of(catalogue, pool.ragged(list_column(name)).row(row))
                for name in shelves
            },
        )

    return [sample(row, taste) for row, taste in tastes.items()]


def entries_of(catalogue: Catalogue, items: Array, earlier: Array | None = None) -> list[Entry]:
    """Describes the top of a list. With the `earlier` list, it marks the items that are new."""
    rows = catalogue.with_untrained.items.iloc[items[:SHOWN_ITEMS]]
    is_new = np.isin(rows.index, items if earlier is None else earlier, invert=True)
    return list(map(Entry, rows["id"], titles_or_ids(rows), rows["users"], rows["tail"], is_new))
