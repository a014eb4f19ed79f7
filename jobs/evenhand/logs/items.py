"""Reads the items file."""

import re
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits
from evenhand.catalogue import attribute_column
from evenhand.config.source import Items
from evenhand.errors import InputError
from evenhand.logs.reading.columns import describe, shortened
from evenhand.logs.reading.files import File, list_files
from evenhand.logs.reading.ids import as_ids, id_faults
from evenhand.logs.reading.published import open_items
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.values import as_numbers, as_text

YES = {"true", "t", "yes", "y", "available", "instock", "active"}
NO = {"false", "f", "no", "n", "unavailable", "outofstock", "soldout", "inactive", "discontinued"}
NOT_KNOWN = r"(?i)(nan?|n/a|null|none|\\N)?"
AXES = (("lat", 90, "latitude"), ("lon", 180, "longitude"))


@dataclass(frozen=True)
class ItemsFile:
    """The items, and the `file`, `reason` and `content` of each rejected row.

    An item with bad coordinates is among both: it stays, without them.
    """

    items: pd.DataFrame
    rejected: pd.DataFrame
    rows: int


def read_items(settings: Items, fetched: File | None = None) -> pd.DataFrame:
    """`id`, the mapped columns by their role, and every column as text under `attribute_column`."""
    return read_items_file(settings, fetched).items


def read_items_file(settings: Items, fetched: File | None = None) -> ItemsFile:
    """Reads and judges the items' rows. `fetched` holds them, if they are a table's."""
    files = [fetched] if fetched else list_files(settings.address).files()
    if not files:
        raise InputError(f"There is no file at {settings.address} (items.path).")
    blocks, size = [], 0
    for file in files:
        table = open_items(file, settings)
        roles = {} if table.is_blank else item_columns(table, settings)
        for rows in table.read([*table.header, *roles.values()]):
            size += len(rows)
            if size > limits.MAX_ITEMS:
                raise InputError(
                    f"{settings.address} has more than the limit of {limits.MAX_ITEMS:,} items."
                )
            blocks.append(_block(rows, table, roles, bool(settings.whole_ids)))
    if not blocks:
        raise InputError(f"{settings.address} has no rows (items.path).")
    items = pd.concat(blocks, ignore_index=True)
    if fetched:
        # A table's rows come in any order, and of two for one item the first counts.
        items = items.sort_values(list(items.columns), ignore_index=True)
    # A file with a row for each variant of an item has it available if any variant is.
    if "available" in items:
        items["available"] = items.groupby("id", dropna=False)["available"].transform("any")
    is_item = items["id"].notna() & ~items["id"].duplicated()
    if "lat" in items:
        _check_order(items, settings.address)
        is_located = (items["lat"].abs() <= 90) & (items["lon"].abs() <= 180)
        items.loc[~is_located, ["lat", "lon"]] = float("nan")
    about_rows = ["file", "reason", "content"]
    return ItemsFile(
        items[is_item].drop(columns=about_rows).reset_index(drop=True),
        items.loc[items["reason"].notna(), about_rows],
        size,
    )


def item_columns(table: Table, settings: Items) -> dict[str, str]:
    """Each role's column. With none set, the title and category are recognised beside the id."""
    given = settings.columns.model_dump(exclude_none=True)
    roles = {role: table.find(name) for role, name in given.items()}
    for role in ("item",) if given else ("item", "title", "category"):
        found = table.candidates(role)
        if role == "item" and table.find("id") and not any(n.lower().endswith("id") for n in found):
            found = [table.column("id", role)]
        if role not in given and len(found) == 1:
            roles[role] = found[0]
    if "item" not in roles:
        raise InputError(
            f"Set items.columns.item to the id column of {table.file.path}: "
            f"{describe(table.header)}."
        )
    for role, name in given.items():
        if not roles[role]:
            raise table.lacks(name, f"items.columns.{role}")
    return {role: name for role, name in roles.items() if name}


def _block(rows: Rows, table: Table, roles: dict[str, str], whole_ids: bool) -> pd.DataFrame:
    text = {name: as_text(rows.columns[name]).to_pandas() for name in table.header}
    block = {"id" if role == "item" else role: text[name] for role, name in roles.items()}
    reason = rows.problem.to_pandas()

    def reject(where: pd.Series, why: str) -> None:
        reason[where & reason.isna()] = why

    ids = as_ids(rows.columns[roles["item"]], whole_ids)
    for where, fault in id_faults(rows.columns[roles["item"]], ids, "the item's id"):
        reject(where.fill_null(False).to_pandas(), fault)
    # The columns of a malformed row are null, but for those that its folder adds.
    block["id"] = ids.to_pandas().where(reason.isna())
    reject(block["id"].isna(), "the item's id is empty")
    for role, bound, word in AXES if "lat" in roles else ():
        # No coordinate has thousands, so a comma or a point is always the decimal mark.
        pointed = pc.replace_substring(as_text(rows.columns[roles[role]]), ",", ".")
        is_unknown = block[role].fillna("").str.fullmatch(NOT_KNOWN)
        block[role] = as_numbers(pointed, ".").to_pandas()
        reject(block[role].isna() & ~is_unknown, f"the {word} is not a number")
        reject(block[role].abs() > bound, f"the {word} is not between -{bound} and {bound}")
    if "available" in roles:
        block["available"] = _availability(block["available"], roles["available"], table.file)
    content = rows.content_where(pa.array(reason.notna())).to_pandas()
    attributes = {attribute_column(name): column for name, column in text.items()}
    about_rows = {"file": table.file.path, "reason": reason, "content": content}
    return pd.DataFrame(block | attributes | about_rows)


def _availability(text: pd.Series, name: str, file: File) -> pd.Series:
    """Yes or no in a usual spelling, or a count of stock. An empty cell holds nothing back."""
    distinct = text.dropna().unique()
    counts = as_numbers(pa.array(distinct, pa.string()), ".").to_pylist()
    unavailable = []
    for value, count in zip(distinct, counts, strict=True):
        word = re.sub(r"[\s_-]", "", value.lower())
        if count is None and word not in YES | NO:
            raise InputError(
                f"Column {name} of {file.path} (items.columns.available) has "
                f"{shortened(value, 40)!r}, which is neither yes, no nor a count of stock."
            )
        if word in NO or (count is not None and count <= 0):
            unavailable.append(value)
    return ~text.isin(unavailable)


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
