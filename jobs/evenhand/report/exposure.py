"""Who gets seen: each category's or maker's share of the lists, and the items that none holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from evenhand.catalogue import column_names, column_of, titles_or_ids

# The columns of the items file that are shown even if no setting names them.
OF_INTEREST = (
    r"category|department|(brand|maker|manufacturer|vendor|supplier|seller|publisher).{0,5}"
)
MOST_COLUMNS, MOST_VALUES, MOST_UNSEEN = 4, 20, 10


@dataclass(frozen=True)
class Share:
    """One value's shares of the main lists' entries, of the events and of the items."""

    value: str
    lists: float
    events: float
    items: float
    never_shown: int


@dataclass(frozen=True)
class Exposure:
    """How the items on offer are shown. To be shown is to be on a main list or a shelf's."""

    items: int
    never_shown: int
    off_main_lists: int
    # The titles and events of the never shown items that have the most events.
    missed: list[tuple[str, int]]
    # By column: the values with the most events, and then all the others together.
    shares: dict[str, list[Share]]

    @staticmethod
    def of(items: pd.DataFrame, counts: pd.DataFrame, named: Iterable[str]) -> "Exposure":
        """`counts` is a version's `exposure`, with a row for each of the catalogue's `items`.

        `named` are columns that the pipeline's settings name.
        """
        items, counts = items[counts["on_offer"]], counts[counts["on_offer"]]
        is_unseen = counts.filter(like="lists").sum(axis=1) == 0
        titles = titles_or_ids(items)
        missed = counts["events"][is_unseen].nlargest(MOST_UNSEEN)
        amounts = counts[["lists", "events"]].assign(items=1, never_shown=is_unseen.astype(int))
        return Exposure(
            len(items),
            int(is_unseen.sum()),
            int((counts["lists"] == 0).sum()),
            list(zip(titles[missed.index], missed, strict=True)),
            {name: _shares(amounts, cells) for name, cells in _columns(items, named).items()},
        )


def _columns(items: pd.DataFrame, named: Iterable[str]) -> dict[str, pd.Series]:
    found: dict[str, pd.Series] = {}
    for name in (*named, *(x for x in column_names(items) if re.fullmatch(OF_INTEREST, x))):
        cells = column_of(items, name)
        # A column can go by its role and by its header.
        if cells.nunique() > 1 and not any(map(cells.equals, found.values())):
            found[name] = cells
    return dict(list(found.items())[:MOST_COLUMNS])


def _shares(amounts: pd.DataFrame, cells: pd.Series) -> list[Share]:
    sums = amounts.groupby(cells).sum().sort_values("events", ascending=False, kind="stable")
    rows = [(value or "(none)", row) for value, row in sums[:MOST_VALUES].iterrows()]
    if len(rest := sums[MOST_VALUES:]):
        rows.append((f"{len(rest):,} more", rest.sum()))
    totals = sums.sum().clip(lower=1)
    return [
        Share(value, **(row / totals).drop("never_shown"), never_shown=int(row["never_shown"]))
        for value, row in rows
    ]
