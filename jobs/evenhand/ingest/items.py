"""Reads an items file, and recognises its columns for `init`, `run` and the API alike."""

import datetime as dt
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from evenhand import limits
from evenhand.errors import InputError, shortened
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import (
    LIST_COLUMN_NAME,
    attribute_column,
    columns_named_like,
    describe_header,
    normalised_name,
)
from evenhand.ingest.readers.files import File, day_in_name, list_files
from evenhand.ingest.readers.tabular_file import TabularFile, open_items_file
from evenhand.ingest.readers.values import POINTED, as_ids, as_numbers, as_text, id_faults
from evenhand.ingest.recognition.conditions import look_like_floats
from evenhand.ingest.settings import NONE, ItemColumns, ItemsSettings

# A file that has the items of this share of the events is taken for the whole catalogue.
NEARLY_ALL = 0.9
# What pandas needs for a cell besides its text.
CELL_BYTES = 60
EMPTY_ID = "the item's id is empty"
ROLE_WORDS = {"item": "id in the items file", "available": "stock", "status": "item status"}
AXES = (("lat", 90, "latitude"), ("lon", 180, "longitude"))

# These patterns match a column's name, or a cell, as `_plain` spells it.
ID_NAMES = r".*(id|sku|code|handle|slug)|ean|upc|gtin|isbn|asin"
# The first that matches a column decides: a flag knows of backorders, which a count does not.
STOCK_NAMES = (
    r"(is)?(available|instock)(forsale)?|availability|(stock|inventory|availability)status",
    r"(variant|total|current|units|qty|quantity)?(in)?(stock|inventory|onhand|available)"
    r"(qty|quantity|level|count|onhand|available)?|(lager)?bestand|voorraad|existencias|estoque",
)
# These are stock only if their cells look so: `quantity` may as well be the size of a pack.
VAGUE_STOCK_NAMES = (
    r"qty|quantity|(in|has|warehouse|product)?stock(?!code|id|n[ou]|value|min|max|date|keep).*"
)
ON_SALE = (
    r"true|t|yes|y|(limited)?availab(le|ility)|(in|low)stock|(on)?backorder|preorder"
    r"|a[ck]?tt?i(v[eoa]?|e?f)|enabled|publish(ed)?|live|online|visible|catalog|open"
)
# These may also name a column, in which a yes then takes an item off sale.
WITHDRAWN = (
    r"outofstock|soldout|ina[ck]?tt?i(v[eoa]?|e?f)|disabled|discontinued|retired|draft|archived"
    r"|deleted|hidden|closed"
)
OFF_SALE = (
    r"false|f|no|n|(un|not)available|private|pending|future|trash|unpublished|unlisted|offline"
    rf"|search|{WITHDRAWN}"
)
# Any date in such a column takes an item off sale.
WITHDRAWN_AT = rf"({WITHDRAWN})(at|on)"
STATUS_NAMES = (
    r"(product|item|post|listing)?(status|state|visible)|visibility(incatalog)?|allowpurchases"
    rf"|(is)?(published(ononlinestore)?|active|enabled|visible|forsale|sellable|{WITHDRAWN})"
)
# A column with more distinct cells is no status: `published` may as well hold years.
MOST_STATUSES = 12
# A few items may all be sold out. Among more, that suggests a shop that does not keep its stock.
FEW_ITEMS = 10
NOT_KNOWN = r"(?i)(nan?|n/a|null|none|\\N)?"
TOTAL = r"(?i)(grand |sub)?totals?:?|sum(me)?|gesamt|合[计計]"
TIME_IN_NAME = r"(?<=\d)(T\d\d[:-]?\d\d|[ _]\d\d[:-]\d\d|(?<=\d{8})[_-]\d{6})[\d:-]*"


class AmbiguousColumn(InputError):
    """Only the user can say which column has a role. Each answer is a column's name or `none`."""

    def __init__(self, role: str, doubt: str, answers: Sequence[str]) -> None:
        lines = " or ".join(f"`{role}: {answer}`" for answer in answers)
        super().__init__(f"{doubt} Set items.columns.{role} by adding {lines} to items.columns.")
        self.role, self.doubt, self.answers = role, doubt, answers


@dataclass(frozen=True)
class ItemsFile:
    """An items file as it was read."""

    # `id`, the mapped columns by their role, and every column as text under `attribute_column`.
    # `available` combines the stock and the status.
    items: pd.DataFrame
    # The `file`, `reason` and `content` of each. An item with bad coordinates stays, without them.
    rejected: pd.DataFrame
    rows: int
    # The given settings, completed with what was recognised.
    settings: ItemsSettings
    # A phrase for each role that was recognised, such as "stock: In stock?".
    recognised: list[str]
    # The share of `log_items` that the file has. It is NaN if only the file's start was read.
    coverage: float

    @property
    def has_stock(self) -> bool:
        return self.settings.columns.available not in (None, NONE)

    @property
    def is_complete(self) -> bool:
        return self.coverage >= NEARLY_ALL


def read_items_file(
    settings: ItemsSettings,
    fetched: File | None = None,
    *,
    log_items: pd.Series | None = None,
    log_has_titles: bool = False,
    date: dt.date | None = None,
    max_bytes: float = math.inf,
) -> ItemsFile:
    """Reads the items, and recognises each role that `settings` leave unset.

    `fetched` holds the rows, if they are a table's. `log_items` are the item ids of some of the
    log's events. `date` picks one of a folder's snapshots, which by default is the newest.
    Reading ends once the cells take `max_bytes` of memory.
    """
    files = [fetched] if fetched else _snapshot(list_files(settings.address).files(), date)
    if not files:
        raise InputError(f"There is no file at {settings.address} (items.path).")
    blocks, text, is_whole = _read_text(files, settings, max_bytes)
    first, path = blocks[0][0], settings.address
    events = pd.Series([] if log_items is None else log_items, dtype=object).value_counts()
    given = _given_columns(settings.columns, first)
    id_column = given.get("item", [None])[0] or _id_column(text, events.index, path)
    # Where the log keeps an id such as 17850.0, so does the items file.
    whole_ids = bool(settings.whole_ids) or (
        look_like_floats(text[id_column]) and not look_like_floats(events.index.to_series())
    )
    rows = pd.concat(
        [_ids_and_faults(*block, id_column, whole_ids) for block in blocks], ignore_index=True
    )
    last = text.iloc[-1]
    if re.fullmatch(TOTAL, last[id_column] or last.iloc[0] or "") and last[id_column] not in events:
        text, rows = text[:-1], rows[:-1].copy()
    if (parents := _parent_rows(text)) is not None:
        text = _inherited(text, parents, id_column)
        # Shopify writes an apostrophe before an id of digits, to keep it text in a spreadsheet.
        rows["id"] = rows["id"].str.replace(r"^'(?=\d+$)", "", regex=True)
        # A row for a further image, or a product that has only variants with ids, is no mistake.
        rows.loc[rows["reason"].eq(EMPTY_ID), "reason"] = None

    roles = {"item": [id_column]}
    roles |= _other_columns(text[rows["id"].notna()], given, id_column, log_has_titles, path)
    items = _items(text, rows, roles, path).dropna(subset="id")
    if fetched:
        # A table's rows come in any order, and of two for one item the first counts.
        items = items.sort_values(list(items.columns))
    items = _one_row_each(items, roles.get("category", []))

    named = {role: own[0] if len(own) == 1 else own or NONE for role, own in roles.items()}
    completed = {"columns": ItemColumns(**named), "whole_ids": ("item",) if whole_ids else ()}
    taken = {ROLE_WORDS.get(role, role): own for role, own in roles.items() if role not in given}
    covered = events[events.index.isin(items["id"])].sum() if is_whole else math.nan
    return ItemsFile(
        items=items,
        rejected=_rejected(rows, blocks),
        rows=len(rows),
        settings=settings.model_copy(update=completed),
        recognised=[f"{role}: {' and '.join(names)}" for role, names in taken.items()],
        coverage=float(covered / max(events.sum(), 1)),
    )


def _snapshot(files: list[File], date: dt.date | None) -> list[File]:
    """The files of the newest date up to `date`, or else of the oldest; and all undated ones."""
    stamps = {
        file: (day, "".join(re.findall(TIME_IN_NAME, file.path.rpartition("/")[2])))
        for file in files
        if (day := day_in_name(file.path))
    }
    known = [stamp for stamp in stamps.values() if stamp[0] <= (date or dt.date.max)]
    chosen = max(known) if known else min(stamps.values(), default=None)
    return [file for file in files if stamps.get(file, chosen) == chosen]


def _read_text(
    files: list[File], settings: ItemsSettings, max_bytes: float
) -> tuple[list[tuple[TabularFile, Rows]], pd.DataFrame, bool]:
    """The blocks of rows, their cells as text under the first file's names, and if that is all."""
    blocks: list[tuple[TabularFile, Rows]] = []
    texts, size = [], 0
    tables = (open_items_file(file, settings) for file in files)
    for table, rows in ((x, rows) for x in tables for rows in x.read(x.header)):
        blocks.append((table, rows))
        if (size := size + len(rows)) > limits.MAX_ITEMS:
            raise InputError(
                f"{settings.address} has more than the limit of {limits.MAX_ITEMS:,} items."
            )
        spellings = {normalised_name(name): name for name in blocks[0][0].header}
        cells = {
            spellings.get(normalised_name(x), x): as_text(rows.columns[x]) for x in table.header
        }
        texts.append(pa.table(cells))
        if (max_bytes := max_bytes - texts[-1].nbytes - CELL_BYTES * len(rows) * len(cells)) < 0:
            break
    if not blocks:
        raise InputError(f"{settings.address} has no rows (items.path).")
    return blocks, pa.concat_tables(texts, promote_options="default").to_pandas(), max_bytes >= 0


def _ids_and_faults(
    table: TabularFile, rows: Rows, id_column: str, whole_ids: bool
) -> pd.DataFrame:
    """Each row's `id` and `file`, and the `reason` for which it is rejected, if any."""
    cells = rows.columns[table.column(id_column, "items.columns.item")]
    ids, reason = as_ids(cells, whole_ids), rows.problem.to_pandas()
    for where, fault in id_faults(cells, ids, "the item's id"):
        reason[where.fill_null(False).to_pandas() & reason.isna()] = fault
    # The columns of a malformed row are null, but for those that its folder adds.
    usable = ids.to_pandas().where(reason.isna())
    reason[usable.isna() & reason.isna()] = EMPTY_ID
    return pd.DataFrame({"id": usable, "file": table.file.path, "reason": reason})


def _rejected(rows: pd.DataFrame, blocks: list[tuple[TabularFile, Rows]]) -> pd.DataFrame:
    ends = np.cumsum([len(block) for _, block in blocks])
    masks = np.split(np.isin(np.arange(ends[-1]), rows.index[rows["reason"].notna()]), ends[:-1])
    contents = [
        content
        for (_, block), mask in zip(blocks, masks, strict=True)
        if mask.any()
        for content in block.content(pa.array(mask)).to_pylist()
    ]
    return rows.loc[rows["reason"].notna(), ["file", "reason"]].assign(content=contents)


def _items(
    text: pd.DataFrame, rows: pd.DataFrame, roles: dict[str, list[str]], path: str
) -> pd.DataFrame:
    """`ItemsFile.items`, with a row for each of the file's. It notes bad coordinates in `rows`."""
    items = rows[["id"]].copy()
    for role in ("title", "category", "region"):
        if roles.get(role):
            items[role] = text[roles[role][0]]
    if roles.get("lat"):
        for role, bound, word in AXES:
            cells = text[roles[role][0]]
            items[role] = _degrees(cells)
            is_no_number = items[role].isna() & ~cells.fillna("").str.fullmatch(NOT_KNOWN)
            for where, fault in (
                (is_no_number, f"the {word} is not a number"),
                (items[role].abs() > bound, f"the {word} is not between -{bound} and {bound}"),
            ):
                rows.loc[where & rows["reason"].isna(), "reason"] = fault
        _check_order(items, path)
        is_located = (items["lat"].abs() <= 90) & (items["lon"].abs() <= 180)
        items.loc[~is_located, ["lat", "lon"]] = float("nan")
    with_id = text[items["id"].notna()]
    on_sale = [
        _on_sale(with_id, name, role, path)
        for role in ("available", "status")
        for name in roles.get(role, ())
    ]
    if on_sale:
        # A file with a row for each variant of an item has it available if any variant is.
        items["available"] = items["id"].isin(items["id"].dropna()[np.all(on_sale, axis=0)])
    return items.assign(**{attribute_column(name): cells for name, cells in text.items()})


def _one_row_each(items: pd.DataFrame, category: list[str]) -> pd.DataFrame:
    """Keeps each item's first row, with the categories and tags of all its rows."""
    firsts = items.drop_duplicates("id").reset_index(drop=True)
    for name in items:
        if name in map(attribute_column, category) or re.search(LIST_COLUMN_NAME, name):
            cells = items[["id", name]].dropna().drop_duplicates()
            several = cells[cells["id"].duplicated(keep=False)].groupby("id")[name].agg("|".join)
            firsts[name] = firsts[name].mask(
                firsts["id"].isin(several.index), firsts["id"].map(several)
            )
    return firsts


def _parent_rows(text: pd.DataFrame) -> pd.Series | None:
    """In Shopify's and WooCommerce's exports, the row of each variant's product. Else None."""
    if handle := _named(text, "(url)?handle"):
        return text.count(axis="columns").groupby(text[handle[0]]).transform("idxmax")
    if parent := _named(text, "parent"):
        # WooCommerce names a parent by its SKU, or as id:17.
        keys = [text[name] for name in _named(text, "sku")]
        keys += ["id:" + text[name] for name in _named(text, "id")]
        known = pd.concat([text[parent[0]][:0], *keys]).dropna().drop_duplicates()
        return text[parent[0]].map(pd.Series(known.index, known))
    return None


def _inherited(text: pd.DataFrame, parents: pd.Series, id_column: str) -> pd.DataFrame:
    """Fills a variant's empty cells from its product's row, but for its own ids and stock."""
    own = _named(text, r"variant.*|.*(sku|barcode|stock|inventory).*")
    of_parents = text.drop(columns=[id_column, *own]).reindex(parents).set_axis(text.index)
    return text.assign(**{x: text[x].where(text[x].notna(), of_parents[x]) for x in of_parents})


def _given_columns(columns: ItemColumns, table: TabularFile) -> dict[str, list[str]]:
    """The file's spelling of each column that the settings name. `none` gives an empty list."""
    given = {}
    for role, value in columns.model_dump(exclude_none=True).items():
        names = [] if value == NONE else [value] if isinstance(value, str) else value
        if missing := [name for name in names if not table.find(name)]:
            raise table.lacks(missing[0], f"items.columns.{role}")
        given[role] = [table.column(name, role) for name in names]
    return {role: names for role, names in given.items() if names or role != "item"}


def _id_column(text: pd.DataFrame, log_ids: pd.Index, path: str) -> str:
    """The column that holds the log's items. Names decide where the contents do not."""
    usual = columns_named_like(list(text), "item") or _named(text, "variantsku")
    # Beside `product_id`, `id` only numbers the rows.
    bare = [] if any(_plain(name).endswith("id") for name in usual) else _named(text, "id")
    spelled = log_ids.astype(str).str.replace(POINTED, r"\1", regex=True)
    spelled = spelled.append([spelled + ".0", "'" + spelled])

    def best(names: Iterable[str]) -> tuple[list[str], int]:
        """Those of these columns that hold about the most of the log's items, and how many."""
        held = {name: text[name][text[name].isin(spelled)].nunique() for name in names}
        most = max(held.values(), default=0)
        return [name for name in held if most and held[name] >= NEARLY_ALL * most], most

    found, most = best([*usual, *_named(text, ID_NAMES)])
    found = [name for name in found if name in (*bare, *usual)] or found
    if 2 * most < len(log_ids):
        # Prices and counts can equal some ids by chance, but they repeat.
        unique = (x for x in text if text[x].nunique() >= NEARLY_ALL * text[x].count())
        others, most_in_others = best(unique)
        if 2 * most_in_others > max(4 * most, min(len(log_ids), len(text))):
            found += others
    found = found or bare or usual
    if not found:
        doubt = (
            f"{path} has no column that looks like the item's id: {describe_header(list(text))}."
        )
        raise AmbiguousColumn("item", doubt, ["NAME"])
    if not all(text[name].equals(text[found[0]]) for name in found):
        raise AmbiguousColumn("item", f"The id in {path} could be {' or '.join(found)}.", found)
    return found[0]


def _other_columns(
    text: pd.DataFrame, given: dict[str, list[str]], id_column: str, log_has_titles: bool, path: str
) -> dict[str, list[str]]:
    """The columns of every role but the id: those that are given, and those that are recognised."""
    taken = [name for role, names in given.items() if role != "item" for name in names]
    free = text.drop(columns=taken).dropna(axis="columns", how="all")
    header = list(free)
    # Shopify's `Type` is the shop's own category. WooCommerce's is `simple` or `variable`.
    kinds = _named(free, "(product)?type" if _named(text, "(url)?handle") else "producttype")
    filled = free[list(dict.fromkeys([*columns_named_like(header, "category"), *kinds]))].count()
    found = {
        "title": columns_named_like(header, "title")[:1],
        "category": list(filled.index[2 * filled >= filled.max()][:1]),
    }
    place = {role: columns_named_like(header, role) for role in ("lat", "lon")}
    if all(len(own) == 1 and _degrees(free[own[0]]).notna().any() for own in place.values()):
        found |= place
    free = free.drop(columns=id_column, errors="ignore")
    if "available" not in given:
        found["available"] = _stock_column(free, path)
    found["status"] = [
        name
        for name in _named(free, STATUS_NAMES)
        if free[name].nunique() <= MOST_STATUSES and _verdicts(free[name]).notna().any()
    ] + _named(text.drop(columns=taken), WITHDRAWN_AT)
    for role in sorted({"available", "status"} - given.keys()):
        for name in found[role]:
            if len(text) > FEW_ITEMS and not _on_sale(text, name, role, path).any():
                doubt = f"By column {name}, no item of {path} is on sale."
                raise AmbiguousColumn(role, doubt, [NONE, name])
    roles = {role: names for role, names in found.items() if names} | given
    if "title" not in roles and not log_has_titles:
        fewest = text[roles["category"][0]].nunique() if roles.get("category") else len(text) // 2
        unused = free.drop(columns=[x for own in roles.values() for x in own], errors="ignore")
        roles |= _title_by_contents(unused, fewest)
    return {role: roles[role] for role in ItemColumns.model_fields if role in roles}


def _stock_column(text: pd.DataFrame, path: str) -> list[str]:
    vague = _named(text, VAGUE_STOCK_NAMES)
    vague = [name for name in vague if _verdicts(text[name], True).notna().mean() > 0.5]
    found = next(filter(None, (_named(text, names) for names in STOCK_NAMES)), vague)
    if len({tuple(_on_sale(text, name, "available", path)) for name in found}) > 1:
        doubt = f"In {path}, {' and '.join(found)} disagree about what is in stock."
        raise AmbiguousColumn("available", doubt, [*found, NONE])
    return found[:1]


def _title_by_contents(text: pd.DataFrame, fewest: int) -> dict[str, list[str]]:
    """Takes for the title the column of words with the most distinct cells, if over `fewest`."""
    found = {}
    for name in (name for name in text if not re.search(LIST_COLUMN_NAME, name)):
        cells = text[name].dropna().drop_duplicates()
        is_words = cells.str.match(r"(?!\w+://)[^\W\d_]+(?![\w-]*\d)")
        if len(cells) > fewest and is_words.mean() > 0.8:
            found, fewest = {"title": [name]}, len(cells)
    return found


def _on_sale(text: pd.DataFrame, name: str, role: str, path: str) -> np.ndarray:
    """Marks the rows that a column of stock or status does not hold back, as no empty cell does."""
    if re.fullmatch(WITHDRAWN_AT, _plain(name)):
        return np.asarray(~text[name].str.contains("[1-9]", na=False))
    verdicts = _verdicts(text[name], allows_counts=role == "available")
    if len(unknown := verdicts.index[verdicts.isna()]):
        doubt = (
            f"Column {name} of {path} (items.columns.{role}) has {shortened(unknown[0], 40)!r}, "
            "which says neither that an item is on sale nor that it is not. A rule such as "
            f"`block: [{{where: {{{name}: [VALUE]}}}}]` can keep items off the lists instead."
        )
        raise AmbiguousColumn(role, doubt, [NONE])
    # Under a name such as `discontinued`, yes takes an item off sale.
    means_off = role == "status" and bool(re.fullmatch(rf"(is)?({WITHDRAWN})", _plain(name)))
    on_sale = ~text[name].isin(verdicts.index[verdicts.eq(means_off)])
    if role == "available":
        # Shopify goes on selling a variant whose stock it does not track, or may oversell.
        for tracker in _named(text, "(variant)?inventorytracker"):
            on_sale |= text[tracker].isna()
        for policy in _named(text, "(variant)?inventorypolicy|continuesellingwhenoutofstock"):
            on_sale |= text[policy].str.lower().isin(["continue", "true"])
    return np.asarray(on_sale)


def _verdicts(cells: pd.Series, allows_counts: bool = False) -> pd.Series:
    """Whether each distinct cell says yes or no, indexed by cell. None where it says neither."""
    distinct = [x for x in cells.dropna().unique() if not re.fullmatch(NOT_KNOWN, x)]
    # Exports put an apostrophe before -1, so that a spreadsheet does not take it for a formula.
    counts = as_numbers(pa.array([x.lstrip("'") for x in distinct], pa.string()), ".").to_pylist()

    def verdict(cell: str, count: float | None) -> bool | None:
        if count is not None:
            return count > 0 if allows_counts or count in (-1, 0, 1) else None
        word = _plain(re.sub(r"^https?://schema.org/", "", cell))
        if re.fullmatch(OFF_SALE, word):
            return False
        return True if re.fullmatch(ON_SALE, word) else None

    return pd.Series(list(map(verdict, distinct, counts)), distinct, object)


def _plain(text: str) -> str:
    """Keeps only letters and digits, in lower case, so that `In stock?` is `instock`."""
    return re.sub(r"[\W_]", "", normalised_name(text))


def _named(text: pd.DataFrame, pattern: str) -> list[str]:
    return [name for name in text if re.fullmatch(pattern, _plain(name))]


def _degrees(cells: pd.Series) -> pd.Series:
    # No coordinate has thousands, so a comma or a point is always the decimal mark.
    pointed = pa.array(cells.str.replace(",", "."), pa.string(), from_pandas=True)
    return as_numbers(pointed, ".").to_pandas().set_axis(cells.index)


def _check_order(items: pd.DataFrame, path: str) -> None:
    lat, lon = items["lat"].abs(), items["lon"].abs()
    only_swapped = ((lat > 90) & (lat <= 180) & (lon <= 90)).sum()
    only_as_given = ((lon > 90) & (lon <= 180) & (lat <= 90)).sum()
    # One stray row among many good ones is a typing error, and is rejected by itself.
    if (
        only_swapped > max(only_as_given, lat.notna().sum() / 10, 1)
        or 0 < only_swapped == lat.count()
    ):
        raise InputError(
            f"Latitude and longitude look swapped in {path}, where {only_swapped:,} latitudes lie "
            "beyond 90: exchange items.columns.lat and items.columns.lon."
        )
