"""Reads an items file into one row for each item, for `init`, a run and the API alike."""

import datetime as dt
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import LIST_COLUMN_NAME, attribute_column, normalised_name
from evenhand.ingest.readers.files import File, day_in_name, list_files
from evenhand.ingest.readers.tabular_file import TabularFile, open_items_file
from evenhand.ingest.readers.values import as_ids, as_prices, as_text, id_faults, look_like_floats
from evenhand.ingest.recognition.items import (
    MISSING_CELL,
    NEARLY_ALL,
    SHOPIFY_HANDLE,
    Roles,
    columns_matching,
    degrees,
    is_on_sale,
    item_id_column,
    other_item_columns,
)
from evenhand.ingest.settings import NONE, ItemColumns, ItemsSettings

EMPTY_ID = "the item's id is empty"
# What pandas needs for a cell besides its text.
_CELL_BYTES = 60
# What the run's summary calls the roles whose names would be unclear beside the log's.
_ROLE_WORDS = {"item": "id in the items file", "available": "stock", "status": "item status"}
_TOTAL = r"(?i)(grand |sub)?totals?:?|sum(me)?|gesamt|合[计計]"
_TIME_IN_NAME = r"(?<=\d)(T\d\d[:-]?\d\d|[ _]\d\d[:-]\d\d|(?<=\d{8})[_-]\d{6})[\d:-]*"

_Blocks = list[tuple[TabularFile, Rows]]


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
        """Whether the file has the items of nearly all events, and so is the whole catalogue."""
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

    Args:
        settings: The pipeline file's `items`.
        fetched: The rows, if they are a table's.
        log_items: The item ids of some of the log's events, which show the column of ids.
        log_has_titles: If so, only a column that is named like a title is taken for one.
        date: Picks one of a folder's dated snapshots. By default that is the newest.
        max_bytes: Reading ends once the cells take so much memory.

    Raises:
        Question: If a role's column is ambiguous.
        InputError: If there is no file, or it cannot be read.
    """
    path = settings.address
    files = [fetched] if fetched else files_of_date(date, list_files(path).files())
    if not files:
        raise InputError(f"There is no file at {path} (items.path).")
    blocks, text, is_whole = _read_text(files, settings, max_bytes)
    event_counts = pd.Series([] if log_items is None else log_items, dtype=object).value_counts()
    log_ids = event_counts.index

    named = _named_columns(settings.columns, blocks[0][0])
    id_column = named["item"][0] if "item" in named else item_id_column(text, log_ids, path)
    # Where the log keeps an id such as 17850.0, so does the items file.
    whole_ids = bool(settings.whole_ids) or (
        look_like_floats(text[id_column].dropna()) and not look_like_floats(log_ids)
    )
    rows = pd.concat(
        [_ids_and_reasons(*block, id_column, whole_ids) for block in blocks], ignore_index=True
    )
    # A spreadsheet's closing "Total" row is no item.
    last = text.iloc[-1]
    is_total = re.fullmatch(_TOTAL, last[id_column] or last.iloc[0] or "")
    if is_total and last[id_column] not in log_ids:
        text, rows = text[:-1], rows[:-1].copy()
    if (parents := _parent_rows(text)) is not None:
        text = _filled_from_parents(text, parents, id_column)
        # Shopify writes an apostrophe before an id of digits, to keep it text in a spreadsheet.
        rows["id"] = rows["id"].str.replace(r"^'(?=\d+$)", "", regex=True)
        # A row for a further image, or a product that has only variants with ids, is no mistake.
        rows.loc[rows["reason"].eq(EMPTY_ID), "reason"] = None

    roles = {"item": [id_column]}
    roles |= other_item_columns(text[rows["id"].notna()], named, id_column, log_has_titles, path)
    items = _item_rows(text, rows, roles, path, blocks[0][0].decimal).dropna(subset="id")
    if fetched:
        # A table's rows come in any order, and of two for one item the first counts.
        items = items.sort_values(list(items.columns))
    items = _one_row_each(items, roles.get("category", []))

    columns = {
        role: names[0] if len(names) == 1 else names or NONE for role, names in roles.items()
    }
    completed = {"columns": ItemColumns(**columns), "whole_ids": ("item",) if whole_ids else ()}
    covered_events = event_counts[log_ids.isin(items["id"])].sum() if is_whole else math.nan
    return ItemsFile(
        items=items,
        rejected=_rejected_rows(rows, blocks),
        rows=len(rows),
        settings=settings.model_copy(update=completed),
        recognised=[
            f"{_ROLE_WORDS.get(role, role)}: {' and '.join(names)}"
            for role, names in roles.items()
            if role not in named
        ],
        coverage=float(covered_events / max(event_counts.sum(), 1)),
    )


def files_of_date(date: dt.date | None, files: list[File]) -> list[File]:
    """Returns the undated files, and the newest up to `date`. If all are later, the oldest."""
    stamps = {
        file: (day, "".join(re.findall(_TIME_IN_NAME, file.path.rpartition("/")[2])))
        for file in files
        if (day := day_in_name(file.path))
    }
    up_to_date = [stamp for stamp in stamps.values() if stamp[0] <= (date or dt.date.max)]
    chosen = max(up_to_date) if up_to_date else min(stamps.values(), default=None)
    return [file for file in files if stamps.get(file, chosen) == chosen]


def _read_text(
    files: list[File], settings: ItemsSettings, max_bytes: float
) -> tuple[_Blocks, pd.DataFrame, bool]:
    """Returns the blocks, their text under the first file's names, and whether all were read."""
    blocks: _Blocks = []
    texts, row_count, size = [], 0, 0
    for table, rows in _read_blocks(files, settings):
        blocks.append((table, rows))
        row_count += len(rows)
        if row_count > limits.MAX_ITEMS:
            raise InputError(
                f"{settings.address} has more than the limit of {limits.MAX_ITEMS:,} items."
            )
        spellings = {normalised_name(name): name for name in blocks[0][0].header}
        cells = {
            spellings.get(normalised_name(name), name): as_text(rows.columns[name])
            for name in table.header
        }
        texts.append(pa.table(cells))
        size += texts[-1].nbytes + _CELL_BYTES * len(rows) * len(cells)
        if size > max_bytes:
            break
    if not blocks:
        raise InputError(f"{settings.address} has no rows (items.path).")
    return blocks, pa.concat_tables(texts, promote_options="default").to_pandas(), size <= max_bytes


def _read_blocks(files: list[File], settings: ItemsSettings) -> Iterator[tuple[TabularFile, Rows]]:
    for file in files:
        table = open_items_file(file, settings)
        yield from ((table, rows) for rows in table.read(table.header))


def _named_columns(columns: ItemColumns, table: TabularFile) -> Roles:
    """Returns the file's spelling of each column that the settings name."""
    named = {}
    for role, setting in columns.model_dump(exclude_none=True).items():
        names = [] if setting == NONE else [setting] if isinstance(setting, str) else setting
        if missing := [name for name in names if not table.find(name)]:
            raise table.missing_column(missing[0], f"items.columns.{role}")
        if names or role != "item":
            named[role] = [table.column(name, role) for name in names]
    return named


def _ids_and_reasons(
    table: TabularFile, rows: Rows, id_column: str, whole_ids: bool
) -> pd.DataFrame:
    """Returns each row's `id` and `file`, and the `reason` for which it is rejected, if any."""
    cells = rows.columns[table.column(id_column, "items.columns.item")]
    ids, reasons = as_ids(cells, whole_ids), rows.problem.to_pandas()
    for mask, reason in id_faults(cells, ids, "the item's id"):
        reasons[mask.fill_null(False).to_pandas() & reasons.isna()] = reason
    # The columns of a malformed row are null, but for those that its folder adds.
    usable_ids = ids.to_pandas().where(reasons.isna())
    reasons[usable_ids.isna() & reasons.isna()] = EMPTY_ID
    return pd.DataFrame({"id": usable_ids, "file": table.file.path, "reason": reasons})


def _rejected_rows(rows: pd.DataFrame, blocks: _Blocks) -> pd.DataFrame:
    rejected = rows.loc[rows["reason"].notna(), ["file", "reason"]]
    ends = np.cumsum([len(block) for _, block in blocks])
    masks = np.split(np.isin(np.arange(ends[-1]), rejected.index), ends[:-1])
    contents = [
        content
        for (_, block), mask in zip(blocks, masks, strict=True)
        if mask.any()
        for content in block.content(pa.array(mask)).to_pylist()
    ]
    return rejected.assign(content=contents)


def _parent_rows(text: pd.DataFrame) -> pd.Series | None:
    """Returns the row of each variant's product, in an export of Shopify or WooCommerce."""
    if handle := columns_matching(text, SHOPIFY_HANDLE):
        # Of the rows with one handle, the product's is the fullest.
        return text.count(axis="columns").groupby(text[handle[0]]).transform("idxmax")
    if parent := columns_matching(text, "parent"):
        # WooCommerce names a parent by its SKU, or as id:17.
        keys = [text[name] for name in columns_matching(text, "sku")]
        keys += ["id:" + text[name] for name in columns_matching(text, "id")]
        key_of_row = pd.concat([text[parent[0]][:0], *keys]).dropna().drop_duplicates()
        return text[parent[0]].map(pd.Series(key_of_row.index, key_of_row))
    return None


def _filled_from_parents(text: pd.DataFrame, parents: pd.Series, id_column: str) -> pd.DataFrame:
    """Fills a variant's empty cells from its product's row, except its own ids and stock."""
    not_inherited = columns_matching(text, r"variant.*|.*(sku|barcode|stock|inventory).*")
    inherited = text.drop(columns=[id_column, *not_inherited]).reindex(parents).set_axis(text.index)
    return text.assign(
        **{name: text[name].where(text[name].notna(), inherited[name]) for name in inherited}
    )


def _item_rows(
    text: pd.DataFrame, rows: pd.DataFrame, roles: Roles, path: str, decimal: str | None
) -> pd.DataFrame:
    """Returns `ItemsFile.items` with a row for each of the file's. Adds reasons to `rows`."""
    items = rows[["id"]].copy()
    for role in ("title", "category", "region"):
        if roles.get(role):
            items[role] = text[roles[role][0]]
    if roles.get("price"):
        cells = pa.array(text[roles["price"][0]], pa.string(), from_pandas=True)
        items["price"] = as_prices(cells, decimal).to_numpy(zero_copy_only=False)
    if roles.get("lat"):
        items[["lat", "lon"]] = _coordinates(text, rows, roles, path)
    with_id = text[items["id"].notna()]
    on_sale = [
        is_on_sale(with_id, name, role, path)
        for role in ("available", "status")
        for name in roles.get(role, ())
    ]
    if on_sale:
        # A file with a row for each variant of an item has it available if any variant is.
        items["available"] = items["id"].isin(items["id"].dropna()[np.all(on_sale, axis=0)])
    return items.assign(**{attribute_column(name): cells for name, cells in text.items()})


def _coordinates(text: pd.DataFrame, rows: pd.DataFrame, roles: Roles, path: str) -> pd.DataFrame:
    """Returns `lat` and `lon`, both NaN where one is unusable. Such `rows` get their reason."""
    coordinates = pd.DataFrame({role: degrees(text[roles[role][0]]) for role in ("lat", "lon")})
    for role, bound, word in (("lat", 90, "latitude"), ("lon", 180, "longitude")):
        is_filled = ~text[roles[role][0]].fillna("").str.fullmatch(MISSING_CELL)
        for mask, reason in (
            (coordinates[role].isna() & is_filled, f"the {word} is not a number"),
            (coordinates[role].abs() > bound, f"the {word} is not between -{bound} and {bound}"),
        ):
            rows.loc[mask & rows["reason"].isna(), "reason"] = reason

    lat, lon = coordinates["lat"].abs(), coordinates["lon"].abs()
    fit_only_swapped = ((lat > 90) & (lat <= 180) & (lon <= 90)).sum()
    fit_only_as_given = ((lon > 90) & (lon <= 180) & (lat <= 90)).sum()
    # One stray row among many good ones is a typing error, and is rejected by itself.
    are_many = fit_only_swapped > max(fit_only_as_given, lat.count() / 10, 1)
    if are_many or 0 < fit_only_swapped == lat.count():
        raise InputError(
            f"Latitude and longitude look swapped in {path}, where {fit_only_swapped:,} latitudes "
            "lie beyond 90: exchange items.columns.lat and items.columns.lon."
        )
    return coordinates.where((lat <= 90) & (lon <= 180))


def _one_row_each(items: pd.DataFrame, category: list[str]) -> pd.DataFrame:
    """Keeps each item's first row, with the categories and tags of all its rows."""
    firsts = items.drop_duplicates("id").reset_index(drop=True)
    for name in items:
        if name in map(attribute_column, category) or re.search(LIST_COLUMN_NAME, name):
            cells = items[["id", name]].dropna().drop_duplicates()
            joined = cells[cells["id"].duplicated(keep=False)].groupby("id")[name].agg("|".join)
            firsts[name] = firsts[name].mask(
                firsts["id"].isin(joined.index), firsts["id"].map(joined)
            )
    return firsts
