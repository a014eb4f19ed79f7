"""The data behind the page's search for an item. Its size is bounded, whatever the catalogue's.

`templates/lookup.js` reads it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from evenhand.dataset.catalogue import Catalogue, titles_or_ids
from evenhand.publish.files import MAIN, lists_column
from evenhand.report.samples import SHOWN_ITEMS
from evenhand.spark.ragged import Array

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
