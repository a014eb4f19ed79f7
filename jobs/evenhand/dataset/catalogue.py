"""What a fold knows about its items. It is item-sized, so it lives on the driver."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from evenhand.deferred import np, pd, sparse
from evenhand.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from evenhand.dataset.settings import Fallback


# The columns of the items file that can also be called by their role.
TEXT_ROLES = ("category", "title", "region")
# What is counted of an item's training events, and so is 0 for one without any.
COUNTED = ("users", "events", "trend", "popcount", "pagerank", "weighted_users", "goal_users")

# Commas separate values in a column with such a name. In others, the cells have to show it.
LIST_COLUMN_NAME = r"(?i)categor|genre|tag(s|$)|keyword|label|collection"
# A comma or a semicolon, unless it is escaped or only a company's legal form follows it.
COMMA = (
    r"(?i)(\s*(?<!\\)[,;，；、،]"
    r"(?!\s*(?:inc|ltd|llc|llp|plc|co|corp|gmbh|s\.a|jr|sr)\b\.?\s*(?:$|[,;|]))\s*)"
)


def attribute_column(name: str) -> str:
    """Where `Catalogue.items` keeps a column of the items file, as text, under its own header."""
    return f"attribute:{name.strip().casefold()}"


def item_column_names(items: pd.DataFrame) -> dict[str, str]:
    """The names by which settings can call columns of the items file, and where each is kept."""
    prefix = attribute_column("")
    headers = {own.removeprefix(prefix): own for own in items if own.startswith(prefix)}
    return {role: role for role in TEXT_ROLES if role in items} | headers


def require_column(items: pd.DataFrame, name: str, setting: str) -> None:
    known = item_column_names(items)
    if name.strip().casefold() not in known:
        others = f"It has {', '.join(list(known)[:30])}." if known else "Name that file in `items`."
        raise InputError(
            f"{setting} names {name!r}, which is no column of the items file. {others}"
        )


def item_column(items: pd.DataFrame, name: str) -> pd.Series:
    """A column of the items file, by its header or its role. It is empty where an item has none."""
    require_column(items, name, "A rule")
    return (
        items[item_column_names(items)[name.strip().casefold()]].fillna("").astype(str).str.strip()
    )


def item_values(items: pd.DataFrame, name: str) -> pd.Series:
    """The values in a column of the items file, with an entry for each value of each item.

    The index has the items' positions, ascending. An item with an empty cell has no entry.
    """
    cells = item_column(items, name).reset_index(drop=True)
    if _holds_titles(items, name):
        return cells[cells != ""]
    return _split_cells(cells, bool(re.search(LIST_COLUMN_NAME, name)))


def item_categories(items: pd.DataFrame) -> pd.Series:
    """The same for the column that has the role `category`. It is empty if there is none."""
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
    found = cells.isin(names)
    if not _holds_titles(items, name):
        separator = COMMA if re.search(LIST_COLUMN_NAME, name) else COMMA + r"(?<!\d,)"

        def delimited(cell: str) -> str:
            listed = "|".join(_pieces(cell))
            return "|" + re.sub(rf"{separator}|\s*>\s*", "|", listed).replace("\\,", ",") + "|"

        sought = [delimited(value) for value in names if value]
        sought += [f"|{value}|" for value in names if value]
        # Looking for each value's first part is far quicker than taking every cell apart.
        hint = re.compile("|".join(re.escape(value.split("|")[1]) for value in sought))
        several = _with_separators(filter(hint.search, cells.unique()))
        found |= cells.isin([x for x in several if any(y in delimited(x) for y in sought)])
    return np.asarray(found)


def _holds_titles(items: pd.DataFrame, name: str) -> bool:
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
    """An entry for each value of each cell. With `is_list`, commas are known to separate values."""
    distinct = cells.unique()
    pieces = {cell: _pieces(cell) for cell in _with_separators(distinct)}
    if not pieces:
        return cells[cells != ""]
    alone = {*distinct, *(piece for own in pieces.values() for piece in own)}
    # Each piece as its parts, with the commas between them.
    parts = {piece: re.split(COMMA, piece) for own in pieces.values() for piece in own}
    with_commas = [own[::2] for own in parts.values() if len(own) > 1]
    # In a column of names such as `Smith, John` or `Salem, OR`, the parts hardly ever stand alone.
    is_list = is_list or 5 * sum(not alone.isdisjoint(x) for x in with_commas) > len(with_commas)
    uses = Counter([*alone, *(part for own in with_commas for part in own)])
    pairs = Counter(pair for own in with_commas for pair in pairwise(own))

    def values(piece: str) -> list[str]:
        first, *rest = parts[piece]
        found, left = [first], first
        for comma, right in zip(rest[::2], rest[1::2], strict=True):
            # Parts that never occur apart are one name. So is `Toys, Games & Puzzles`, even
            # where `Toys` also stands alone.
            is_one_name = pairs[left, right] == uses[right] and (
                uses[left] == uses[right] or re.search(r" (&|and) ", right)
            )
            if is_one_name or not is_list:
                found[-1] += comma + right
            else:
                found.append(right)
            left = right
        return [value.replace("\\,", ",") for value in found if value]

    split = {
        cell: list(dict.fromkeys(value for piece in own for value in values(piece)))
        for cell, own in pieces.items()
    }
    entries = cells.map(split).where(cells.isin(split), cells).explode().dropna()
    return entries[entries != ""]


def titles_or_ids(items: pd.DataFrame) -> pd.Series:
    return items["title"].fillna(items["id"]) if "title" in items else items["id"]


@dataclass(frozen=True)
class Catalogue:
    """Row i of `items` describes item number i. Only items with training events have a row.

    Always: `id`, `timeline_number`, `users` (distinct training users), `events` (those that count
    towards popularity), `tail`, `new` and `allowed` (neither blocked nor unavailable). From the
    items file: `category`, `lat`, `lon`, `region`, the attribute columns, and `title`, which the
    log may also give; each is null where unknown. After the popularity stage: `popcount` and
    `pagerank`. Where visits fade: `trend`. In a log with times: `idle_days`.
    """

    items: pd.DataFrame
    training_users: int
    # Rows of `items`, plus the untrained items.
    numbered_items: int
    # Over training and test events together, as PopC is defined.
    category_events: dict[str, int] = field(default_factory=dict)
    # In how many days a visit's part in `trend` halves. None stands for never.
    half_life_days: float | None = None
    # The items that are numbered after `items`, since only held-out events, dislikes or the items
    # file know them. Models never see these.
    untrained: pd.DataFrame | None = None
    # On a shelf with a list for each value of a column, that column.
    shelf_column: str | None = None

    @cached_property
    def with_untrained(self) -> Catalogue:
        """The catalogue of all numbered items, in which the untrained ones are long tail."""
        if self.untrained is None or self.untrained.empty:
            return self
        nothing = dict.fromkeys(self.items.columns.intersection(COUNTED), 0)
        parts = [self.items, self.untrained.assign(**nothing, tail=True)]
        return replace(self, items=pd.concat(parts, ignore_index=True), untrained=None)

    @cached_property
    def shelf_rows(self) -> sparse.csr_array | None:
        """With a `shelf_column`, marks for each row of the shelf the items that it may list."""
        if not self.shelf_column:
            return None
        return membership_matrix(item_values(self.items, self.shelf_column), self.size)[0].T.tocsr()

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def pop(self) -> NDArray[np.int64]:
        return self.items["users"].to_numpy(np.int64)

    @property
    def weighted_pop(self) -> NDArray[np.float64]:
        """Each item's users, of whom one who only showed interest counts for less."""
        return self.items.get("weighted_users", self.items["users"]).to_numpy(np.float64)

    @property
    def tail(self) -> NDArray[np.bool_]:
        return self.items["tail"].to_numpy(bool)

    @property
    def is_new(self) -> NDArray[np.bool_]:
        return self.items["new"].to_numpy(bool)

    @property
    def trend(self) -> NDArray[np.float32]:
        """Each item's share of the users' latest visits, of which recent ones count for more."""
        if "trend" not in self.items:
            return (self.weighted_pop / self.weighted_pop.sum()).astype(np.float32)
        return self.items["trend"].to_numpy(np.float32)

    def column(self, name: str) -> NDArray[np.object_]:
        """A column of the items file, as text that is empty where an item has none."""
        if attribute_column(name) not in self.items:
            raise InputError(f"A re-ranker reads {name!r}, which is no column of the items file.")
        return self.items[attribute_column(name)].fillna("").str.strip().to_numpy(object)

    @property
    def by_popularity(self) -> NDArray[np.int32]:
        """The allowed items, most popular first."""
        return self.ranking("popular")

    def shares(self, fallback: Fallback) -> NDArray[np.floating]:
        """The items' scores in a fallback: their `trend`, or else their share of the users."""
        return self.trend if fallback == "trending" else self.weighted_pop / self.training_users

    def ranking(self, fallback: Fallback) -> NDArray[np.int32]:
        """The allowed items that a fallback may list, from the highest of those scores down."""
        order = np.argsort(-self.shares(fallback), kind="stable").astype(np.int32)
        return order[(self.items["allowed"].to_numpy(bool) & self.in_fallback)[order]]

    @property
    def in_fallback(self) -> NDArray[np.bool_]:
        """Marks the items of a fallback: those with users, and on a category's list all its own."""
        return (self.pop > 0) | bool(self.shelf_column)

    @property
    def coordinates(self) -> NDArray[np.float64] | None:
        """Latitude and longitude in degrees, NaN where unknown; None without those columns."""
        if "lat" not in self.items:
            return None
        return np.ascontiguousarray(self.items[["lat", "lon"]].to_numpy(np.float64))
