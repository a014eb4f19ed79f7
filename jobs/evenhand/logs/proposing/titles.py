"""Finds what a log's items are called, in the log or an items file, and which are no products."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from evenhand.catalogue import attribute_column
from evenhand.config.load import validated
from evenhand.config.source import ItemColumns, Items, Source
from evenhand.errors import InputError
from evenhand.logs.items import item_columns, read_items
from evenhand.logs.reading.columns import candidates, loose
from evenhand.logs.reading.files import File, list_files, plain_name
from evenhand.logs.reading.ids import POINTED
from evenhand.logs.reading.published import open_items
from evenhand.logs.reading.table import Table
from evenhand.storage import Location

ITEMS_FILE = (
    r"(items|products?|articles|books|venues|places|movies|movie_titles|catalog(ue)?)\.\w+|u\.item"
)
# A short title that ends like this. A "carriage clock" is a product, and "carriage" is none.
NON_PRODUCT = (
    r"(?i)([\w&]+[ _/-]+){0,2}(postage|shipping|delivery|carriage|freight|handling|(sur)?charges?"
    r"|fees?|commission|discount|coupons?|deposits?|adjustment|bad debt|tax|vat)"
    r"|manual|samples?|coupon\b.*|gift ?wrap(ping)?"
)
MOST_NON_PRODUCTS = 20


def title_columns(header: Sequence[str]) -> list[str]:
    """The log's columns whose names could stand for a title, the likeliest first."""
    found: list[str] = []
    while more := candidates([name for name in header if name not in found], "title"):
        found += more
    # Beside `product_id`, `product` is a title.
    nouns = ("item", "product", "movie", "film", "song", "track", "book", "venue", "game")
    return found + [name for name in header if loose(name) in nouns]


def titles_of(items: pd.Series, cells: pd.Series) -> pd.Series | None:
    """Each item's usual title, or None if `cells` do not name items, as customers' names do not."""
    pairs = pd.DataFrame({"item": items, "title": cells}).dropna()
    counts = pairs.groupby(["item", "title"], observed=True).size().sort_values(ascending=False)
    usual = counts.rename("rows").reset_index().drop_duplicates("item")
    # An item's first row always has its usual title, so only the others are evidence.
    is_steady = usual["rows"].sum() - len(usual) >= 0.8 * (len(pairs) - len(usual))
    if is_steady and usual["title"].nunique() * 2 > items.nunique():
        return pd.Series(usual["title"].astype(str).to_numpy(), usual["item"].astype(str))
    return None


def non_products(items: pd.Series, titles: pd.Series | None) -> dict[str, str]:
    """The commonest items whose title or id is like "postage", each with that title."""
    counts = items.value_counts()
    named = {} if titles is None else titles.dropna().to_dict()
    titled = ((item, named.get(item, item).strip()) for item in counts.index[counts > 0])
    found = [(item, title) for item, title in titled if re.fullmatch(NON_PRODUCT, title)]
    return dict(found[:MOST_NON_PRODUCTS])


def are_pointed(ids: pd.Series) -> bool:
    """Whether some ids are like 17850.0, and none has a fraction that would give ".0" a meaning."""
    distinct = pd.Series(ids.dropna().unique(), dtype=object)
    has_fraction = distinct.str.fullmatch(r"-?\d+\.\d*[1-9]\d*").any()
    return bool(distinct.str.fullmatch(POINTED).any() and not has_fraction)


def made_whole(ids: pd.Series) -> pd.Series:
    return ids.map(lambda id_: re.sub(POINTED, r"\1", id_), na_action="ignore").astype("category")


def items_file_near(source: Source) -> Items | None:
    """A file with a telling name in the log's folder, or beside a log that is one file."""
    path, log = source.address, Location.of(source.address)
    if source.is_table or not log.is_local:
        return None
    folder = Path(log.address) if Path(log.address).is_dir() else Path(log.address).parent
    near = [
        file
        for file in folder.glob("*")
        # RecBole keeps the items of `shop.inter` in `shop.item`.
        if re.fullmatch(ITEMS_FILE, plain_name(file.name)) or file.name == f"{Path(path).stem}.item"
    ]
    is_clear = len(near) == 1 and str(near[0]) != log.address
    return Items(path=str(near[0]), encoding=source.encoding) if is_clear else None


def describe_items(
    origin: Items, fetched: File | None, named: Mapping[str, str], seen: pd.Series | None
) -> tuple[Items, pd.Series | None]:
    """The settings for an items file, and its titles by id. `seen` are the log's items.

    `fetched` holds the rows, if they are a table's.
    """
    path = origin.address
    files = [fetched] if fetched else list_files(path).files()
    if not files:
        raise InputError(f"There is no file at {path}.")
    given = {"item": named["item"]} if "item" in named else {}
    settings = origin.model_copy(update={"columns": ItemColumns(**given)})
    table = open_items(files[0], settings)
    roles = _recognised(table) | item_columns(table, settings) | dict(named)
    settings = settings.model_copy(update={"columns": validated(ItemColumns, roles, "--column")})
    items = read_items(settings, fetched)
    if "title" not in roles and (name := _most_telling(items, table, roles)):
        roles["title"], items["title"] = name, items[attribute_column(name)]
    whole_ids = ("item",) if are_pointed(items["id"]) else ()
    ids = made_whole(items["id"]) if whole_ids else items["id"]
    if seen is not None and not ids.isin(seen.cat.categories).any():
        raise InputError(f"Column {roles['item']} of {path} has none of the log's items.")
    settings = settings.model_copy(update={"columns": ItemColumns(**roles), "whole_ids": whole_ids})
    return settings, items["title"].set_axis(ids.astype(str)) if "title" in roles else None


def _recognised(table: Table) -> dict[str, str]:
    found = {role: table.candidates(role) for role in ("title", "category", "available")}
    place = {role: table.candidates(role) for role in ("lat", "lon")}
    found |= place if all(len(names) == 1 for names in place.values()) else {}
    return {role: names[0] for role, names in found.items() if len(names) == 1}


def _most_telling(items: pd.DataFrame, table: Table, roles: dict[str, str]) -> str | None:
    """The column of words that best tells items apart, if it does so better than the category."""
    best, most = None, items["category"].nunique() if "category" in roles else len(items) // 2
    for name in (name for name in table.header if name not in roles.values()):
        texts = pd.Series(items[attribute_column(name)].dropna().unique(), dtype=object)
        are_words = texts.str.match(r"(?!\w+://)[^\W\d_]+(?![\w-]*\d)").sum() > 0.8 * len(texts)
        if are_words and len(texts) > most:
            best, most = name, len(texts)
    return best
