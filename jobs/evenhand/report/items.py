"""Who gets seen: each category's or maker's share of the lists, and the items that none holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenhand.dataset.catalogue import (
    Catalogue,
    item_column,
    item_column_names,
    item_values,
    titles_or_ids,
)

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
