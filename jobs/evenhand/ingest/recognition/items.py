"""Chooses the items file's column for each role, and reads its stock and statuses.

Every function takes `text`, the file's cells under its own headers, and its `path` for messages.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from evenhand.errors import shortened
from evenhand.ingest.readers.column_names import (
    LIST_COLUMN_NAME,
    columns_named_like,
    describe_header,
    normalised_name,
)
from evenhand.ingest.readers.values import FLOAT_ID, as_numbers
from evenhand.ingest.recognition.columns import price_column
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, ItemColumns

NEARLY_ALL = 0.9
# A column with more distinct cells is no status: `published` may as well hold years.
MOST_STATUSES = 12
# A few items may all be sold out. Among more, that suggests a shop that does not keep its stock.
FEW_ITEMS = 10
MISSING_CELL = r"(?i)(nan?|n/a|null|none|\\N)?"

# These patterns match a column's name, or a cell, once `_alphanumeric` has been applied to it.
_ID_NAMES = r".*(id|sku|code|handle|slug)|ean|upc|gtin|isbn|asin"
SHOPIFY_HANDLE = r"(url)?handle"
# The first that matches a column decides: a flag knows of backorders, which a count does not.
_STOCK_NAMES = (
    r"(is)?(available|instock)(forsale)?|availability|(stock|inventory|availability)status",
    r"(variant|total|current|units|qty|quantity)?(in)?(stock|inventory|onhand|available)"
    r"(qty|quantity|level|count|onhand|available)?|(lager)?bestand|voorraad|existencias|estoque",
)
# These are stock only if their cells look so: `quantity` may as well be the size of a pack.
_VAGUE_STOCK_NAMES = (
    r"qty|quantity|(in|has|warehouse|product)?stock(?!code|id|n[ou]|value|min|max|date|keep).*"
)
_ON_SALE = (
    r"true|t|yes|y|(limited)?availab(le|ility)|(in|low)stock|(on)?backorder|preorder"
    r"|a[ck]?tt?i(v[eoa]?|e?f)|enabled|publish(ed)?|live|online|visible|catalog|open"
)
# These may also name a column, in which a yes then takes an item off sale.
_WITHDRAWN = (
    r"outofstock|soldout|ina[ck]?tt?i(v[eoa]?|e?f)|disabled|discontinued|retired|draft|archived"
    r"|deleted|hidden|closed"
)
_OFF_SALE = (
    r"false|f|no|n|(un|not)available|private|pending|future|trash|unpublished|unlisted|offline"
    rf"|search|{_WITHDRAWN}"
)
# Any date in such a column takes an item off sale.
_WITHDRAWN_AT = rf"({_WITHDRAWN})(at|on)"
_STATUS_NAMES = (
    r"(product|item|post|listing)?(status|state|visible)|visibility(incatalog)?|allowpurchases"
    rf"|(is)?(published(ononlinestore)?|active|enabled|visible|forsale|sellable|{_WITHDRAWN})"
)

# For each role, its columns. An empty list says that the user has set the role to `none`.
Roles = dict[str, list[str]]


def item_id_column(text: pd.DataFrame, log_ids: pd.Index, path: str) -> str:
    """Returns the column that holds the log's items. Names decide where the contents do not."""
    usual = columns_named_like(list(text), "item") or columns_matching(text, "variantsku")
    # Beside `product_id`, `id` only numbers the rows.
    has_named_id = any(_alphanumeric(name).endswith("id") for name in usual)
    bare_id = [] if has_named_id else columns_matching(text, "id")
    # The file may write the id 17 as 17.0, or with Shopify's apostrophe.
    spellings = log_ids.astype(str).str.replace(FLOAT_ID, r"\1", regex=True)
    spellings = spellings.append([spellings + ".0", "'" + spellings])

    def best_among(names: Iterable[str]) -> tuple[list[str], int]:
        """Returns those of the columns that hold about the most of the log's ids, and how many."""
        counts = {name: text[name][text[name].isin(spellings)].nunique() for name in names}
        most = max(counts.values(), default=0)
        return [name for name in counts if most and counts[name] >= NEARLY_ALL * most], most

    best, most = best_among([*usual, *columns_matching(text, _ID_NAMES)])
    best = [name for name in best if name in (*bare_id, *usual)] or best
    if 2 * most < len(log_ids):
        # Any other column may do better. Prices and counts can equal ids by chance, but repeat.
        unique = (name for name in text if text[name].nunique() >= NEARLY_ALL * text[name].count())
        others, most_in_others = best_among(unique)
        # It must hold over twice as many of the log's ids, and over half of all that it could.
        if 2 * most_in_others > max(4 * most, min(len(log_ids), len(text))):
            best += others
    best = best or bare_id or usual
    if not best:
        header = describe_header(list(text))
        raise _question("item", f"{path} has no column that looks like the item's id: {header}.")
    if not all(text[name].equals(text[best[0]]) for name in best):
        raise _question("item", f"The id in {path} could be {' or '.join(best)}.", best)
    return best[0]


def other_item_columns(
    text: pd.DataFrame, named: Roles, id_column: str, log_has_titles: bool, path: str
) -> Roles:
    """Returns the roles that the user has `named`, and all others that are recognised."""
    unnamed = text.drop(columns=[name for role in named if role != "item" for name in named[role]])
    free = unnamed.dropna(axis="columns", how="all")
    roles = {"title": columns_named_like(list(free), "title")[:1]}
    # Shopify's `Type` is the shop's own category. WooCommerce's is `simple` or `variable`.
    is_shopify = columns_matching(text, SHOPIFY_HANDLE)
    product_types = columns_matching(free, "(product)?type" if is_shopify else "producttype")
    categories = dict.fromkeys([*columns_named_like(list(free), "category"), *product_types])
    filled = free[list(categories)].count()
    roles["category"] = list(filled.index[2 * filled >= filled.max()][:1])
    roles["price"] = list(price_column(columns_named_like(list(free), "price"), free))
    axes = {role: columns_named_like(list(free), role) for role in ("lat", "lon")}
    if all(len(names) == 1 and degrees(free[names[0]]).notna().any() for names in axes.values()):
        roles |= axes

    free = free.drop(columns=id_column, errors="ignore")
    if "available" not in named:
        roles["available"] = _stock_column(free, path)
    roles["status"] = [
        name
        for name in columns_matching(free, _STATUS_NAMES)
        if free[name].nunique() <= MOST_STATUSES and _yes_or_no(free[name]).notna().any()
    ] + columns_matching(unnamed, _WITHDRAWN_AT)
    for role in sorted({"available", "status"} - named.keys()):
        for name in roles[role]:
            if len(text) > FEW_ITEMS and not is_on_sale(text, name, role, path).any():
                problem = f"By column {name}, no item of {path} is on sale."
                raise _question(role, problem, [NONE, name])

    roles = {role: names for role, names in roles.items() if names} | named
    if "title" not in roles and not log_has_titles:
        # A title tells items apart better than their category does.
        fewest = text[roles["category"][0]].nunique() if roles.get("category") else len(text) // 2
        used = [name for names in roles.values() for name in names]
        if title := _title_by_contents(free.drop(columns=used, errors="ignore"), fewest):
            roles["title"] = [title]
    return {role: roles[role] for role in ItemColumns.model_fields if role in roles}


def _stock_column(text: pd.DataFrame, path: str) -> list[str]:
    vague = [
        name
        for name in columns_matching(text, _VAGUE_STOCK_NAMES)
        if _yes_or_no(text[name], allows_counts=True).notna().mean() > 0.5
    ]
    names = next(filter(None, (columns_matching(text, pattern) for pattern in _STOCK_NAMES)), vague)
    if len({tuple(is_on_sale(text, name, "available", path)) for name in names}) > 1:
        problem = f"In {path}, {' and '.join(names)} disagree about what is in stock."
        raise _question("available", problem, [*names, NONE])
    return names[:1]


def _title_by_contents(text: pd.DataFrame, fewest: int) -> str | None:
    """Returns the column of words that has the most distinct cells, if more than `fewest`."""
    best = None
    for name in (name for name in text if not re.search(LIST_COLUMN_NAME, name)):
        cells = text[name].dropna().drop_duplicates()
        # Words start with a letter, and are neither a URL nor a code such as AB-12.
        are_words = cells.str.match(r"(?!\w+://)[^\W\d_]+(?![\w-]*\d)")
        if len(cells) > fewest and are_words.mean() > 0.8:
            best, fewest = name, len(cells)
    return best


def is_on_sale(text: pd.DataFrame, name: str, role: str, path: str) -> np.ndarray:
    """Marks the rows that column `name` allows, in the role `available` or `status`.

    An empty cell allows the item. A cell that is not understood raises a `Question`.
    """
    if re.fullmatch(_WITHDRAWN_AT, _alphanumeric(name)):
        return np.asarray(~text[name].str.contains("[1-9]", na=False))
    is_yes = _yes_or_no(text[name], allows_counts=role == "available")
    if len(unknown := is_yes.index[is_yes.isna()]):
        problem = (
            f"Column {name} of {path} (items.columns.{role}) has {shortened(unknown[0], 40)!r}, "
            "which says neither that an item is on sale nor that it is not. A rule such as "
            f"`block: [{{where: {{{name}: [VALUE]}}}}]` can keep items off the lists instead."
        )
        raise _question(role, problem, [NONE])
    # Under a name such as `discontinued`, yes takes an item off sale.
    is_negated = role == "status" and re.fullmatch(rf"(is)?({_WITHDRAWN})", _alphanumeric(name))
    on_sale = ~text[name].isin(is_yes.index[is_yes.eq(bool(is_negated))])
    if role == "available":
        # Shopify goes on selling a variant whose stock it does not track, or may oversell.
        for tracker in columns_matching(text, "(variant)?inventorytracker"):
            on_sale |= text[tracker].isna()
        policies = columns_matching(text, "(variant)?inventorypolicy|continuesellingwhenoutofstock")
        for policy in policies:
            on_sale |= text[policy].str.lower().isin(["continue", "true"])
    return np.asarray(on_sale)


def _yes_or_no(cells: pd.Series, allows_counts: bool = False) -> pd.Series:
    """Returns True, False or None for each distinct cell that is filled, indexed by the cell."""
    distinct = [cell for cell in cells.dropna().unique() if not re.fullmatch(MISSING_CELL, cell)]
    # Exports put an apostrophe before -1, so that a spreadsheet does not take it for a formula.
    counts = as_numbers(pa.array([cell.lstrip("'") for cell in distinct], pa.string()), ".")

    def is_yes(cell: str, count: float | None) -> bool | None:
        if count is not None:
            return count > 0 if allows_counts or count in (-1, 0, 1) else None
        word = _alphanumeric(re.sub(r"^https?://schema.org/", "", cell))
        if re.fullmatch(_OFF_SALE, word):
            return False
        return True if re.fullmatch(_ON_SALE, word) else None

    return pd.Series(list(map(is_yes, distinct, counts.to_pylist())), distinct, object)


def degrees(cells: pd.Series) -> pd.Series:
    """Reads coordinates. They are under 1,000, so a comma or a point is the decimal mark."""
    with_points = pa.array(cells.str.replace(",", "."), pa.string(), from_pandas=True)
    return as_numbers(with_points, ".").to_pandas().set_axis(cells.index)


def columns_matching(text: pd.DataFrame, pattern: str) -> list[str]:
    return [name for name in text if re.fullmatch(pattern, _alphanumeric(name))]


def _alphanumeric(text: str) -> str:
    """Keeps only letters and digits, in lower case, so that `In stock?` is `instock`."""
    return re.sub(r"[\W_]", "", normalised_name(text))


def _question(role: str, text: str, answers: Sequence[str] = ("NAME",)) -> Question:
    return Question(f"columns.{role}", text, answers, "items")
