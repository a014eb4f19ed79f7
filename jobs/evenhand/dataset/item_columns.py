"""The columns of the items file, as rules, shelves and the report read them.

A cell may hold several values, and an item is then in each of them:

- `Action|Comedy`, or an array, is always two values.
- `Wine, Gifts` or `Wine; Gifts` is two in the category, in a column with a name such as `tags`, and
  in any column where such parts also stand alone. So `Smith, John` among authors is one.
- `Hats, Caps` is one if its parts never occur apart. `Acme, Inc.` and `Clothing > Hoodies` are one.
- A title is never split.

Every function takes a table with a row for each item, such as `Catalogue.items`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from evenhand.deferred import np, pd, sparse
from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import LIST_COLUMN_NAME, attribute_column

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The columns of the items file that can also be called by their role.
TEXT_ROLES = ("category", "title", "region")
# A comma or a semicolon, unless it is escaped or only a company's legal form follows it.
COMMA = (
    r"(?i)(\s*(?<!\\)[,;，；、،]"
    r"(?!\s*(?:inc|ltd|llc|llp|plc|co|corp|gmbh|s\.a|jr|sr)\b\.?\s*(?:$|[,;|]))\s*)"
)


def item_column_names(items: pd.DataFrame) -> dict[str, str]:
    """Maps each name by which settings can call a column of the items file to its column here."""
    prefix = attribute_column("")
    headers = {column.removeprefix(prefix): column for column in items if column.startswith(prefix)}
    return {role: role for role in TEXT_ROLES if role in items} | headers


def require_column(items: pd.DataFrame, name: str, setting: str) -> None:
    """Raises an InputError that names `setting`, unless the items file has the column `name`."""
    known = item_column_names(items)
    if name.strip().casefold() not in known:
        others = f"It has {', '.join(list(known)[:30])}." if known else "Name that file in `items`."
        raise InputError(
            f"{setting} names {name!r}, which is no column of the items file. {others}"
        )


def item_column(items: pd.DataFrame, name: str) -> pd.Series:
    """Returns a column, by its header or its role, as text that is empty where an item has none."""
    require_column(items, name, "A rule")
    return (
        items[item_column_names(items)[name.strip().casefold()]].fillna("").astype(str).str.strip()
    )


def item_values(items: pd.DataFrame, name: str) -> pd.Series:
    """Returns the values in a column, with an entry for each value of each item.

    The index has the items' positions, ascending. An item with an empty cell has no entry.
    """
    cells = item_column(items, name).reset_index(drop=True)
    if holds_titles(items, name):
        return cells[cells != ""]
    return _split_cells(cells, bool(re.search(LIST_COLUMN_NAME, name)))


def item_categories(items: pd.DataFrame) -> pd.Series:
    """Returns the same for the column with the role `category`, or nothing if there is none."""
    cells = items["category"] if "category" in items else pd.Series(dtype=object)
    return _split_cells(cells.reset_index(drop=True).dropna().astype(str), is_list=True)


def membership_matrix(values: pd.Series, items: int) -> tuple[sparse.csr_array, pd.Index]:
    """Turns `item_values` into a matrix of items × values with ones, and the values in order."""
    numbers, names = pd.factorize(values, sort=True)
    cells = np.ones(len(values), np.int32), (values.index.to_numpy(np.int64), numbers)
    return sparse.csr_array(cells, shape=(items, len(names))).sign(), names


def has_value(items: pd.DataFrame, name: str, wanted: Collection[str]) -> NDArray[np.bool_]:
    """Marks the items whose cell is one of `wanted` or holds one, whatever its case.

    Any stretch between two separators counts, and so does each level of `Clothing > Hoodies`. So
    whether a block binds an item never depends on the other rows of the file.
    """
    cells = item_column(items, name).str.casefold()
    names = [value.strip().casefold() for value in wanted]
    matches = cells.isin(names)
    if not holds_titles(items, name):
        separator = COMMA if re.search(LIST_COLUMN_NAME, name) else COMMA + r"(?<!\d,)"

        def delimited(cell: str) -> str:
            listed = "|".join(_pieces(cell))
            return "|" + re.sub(rf"{separator}|\s*>\s*", "|", listed).replace("\\,", ",") + "|"

        sought = [delimited(value) for value in names if value]
        sought += [f"|{value}|" for value in names if value]
        # Looking for each value's first part is far quicker than taking every cell apart.
        hint = re.compile("|".join(re.escape(value.split("|")[1]) for value in sought))
        several = _with_separators(filter(hint.search, cells.unique()))
        matches |= cells.isin(
            [cell for cell in several if any(value in delimited(cell) for value in sought)]
        )
    return np.asarray(matches)


def titles_or_ids(items: pd.DataFrame) -> pd.Series:
    """Returns each item's title, or its id if it has none."""
    return items["title"].fillna(items["id"]) if "title" in items else items["id"]


def holds_titles(items: pd.DataFrame, name: str) -> bool:
    """Whether the column is the one with the role `title`, under any name."""
    if "title" not in items or re.search(LIST_COLUMN_NAME, name):
        return False
    cells = item_column(items, name)
    return bool((cells.eq("") | cells.eq(items["title"].fillna("").astype(str).str.strip())).all())


def _with_separators(cells: Iterable[str]) -> list[str]:
    return list(filter(re.compile(r"[|,;，；、،>]|^[\[{]").search, cells))


def _pieces(cell: str) -> list[str]:
    """Splits a cell where that is beyond doubt: at each `|`, or as an array that became text."""
    if array := re.fullmatch(r"\[(\s*|\s*['\"].*|[\d,\s]+)\]|\{([^:]*)\}", cell):
        elements = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]+))""", array[1] or array[2] or "")
        pieces = list(map("".join, elements))
    else:
        pieces = cell.split("|")
    return [piece.strip() for piece in pieces if piece.strip()]


def _split_cells(cells: pd.Series, is_list: bool) -> pd.Series:
    """Returns an entry for each value of each cell. `is_list` says that commas separate values."""
    distinct = cells.unique()
    pieces = {cell: _pieces(cell) for cell in _with_separators(distinct)}
    if not pieces:
        return cells[cells != ""]
    all_pieces = [piece for of_cell in pieces.values() for piece in of_cell]
    alone = {*distinct, *all_pieces}
    # Each piece as its parts, with the commas between them.
    parts = {piece: re.split(COMMA, piece) for piece in all_pieces}
    with_commas = [split[::2] for split in parts.values() if len(split) > 1]
    # In a column of names such as `Smith, John` or `Salem, OR`, the parts hardly ever stand alone.
    with_a_lone_part = sum(not alone.isdisjoint(names) for names in with_commas)
    is_list = is_list or 5 * with_a_lone_part > len(with_commas)
    uses = Counter([*alone, *(part for names in with_commas for part in names)])
    pairs = Counter(pair for names in with_commas for pair in pairwise(names))

    def values(piece: str) -> list[str]:
        first, *rest = parts[piece]
        joined, left = [first], first
        for comma, right in zip(rest[::2], rest[1::2], strict=True):
            # Parts that never occur apart are one name. So is `Toys, Games & Puzzles`, even
            # where `Toys` also stands alone.
            is_one_name = pairs[left, right] == uses[right] and (
                uses[left] == uses[right] or re.search(r" (&|and) ", right)
            )
            if is_one_name or not is_list:
                joined[-1] += comma + right
            else:
                joined.append(right)
            left = right
        return [value.replace("\\,", ",") for value in joined if value]

    split = {
        cell: list(dict.fromkeys(value for piece in of_cell for value in values(piece)))
        for cell, of_cell in pieces.items()
    }
    entries = cells.map(split).where(cells.isin(split), cells).explode().dropna()
    return entries[entries != ""]
