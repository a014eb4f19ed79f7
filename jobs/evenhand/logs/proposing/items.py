"""Finds a log's items file, and the items that are no products."""

import re
from pathlib import Path

import pandas as pd

from evenhand.config.source import Items, Source
from evenhand.logs.reading.files import plain_name
from evenhand.storage import Location

ITEMS_FILE = (
    r"(items|products?|articles|books|venues|places|movies|movie_titles|catalog(ue)?)\.\w+|u\.item"
    r"|(products_export|wc-product-export).*\.csv"
)
# A short title that ends like this. A "carriage clock" is a product, and "carriage" is none.
NON_PRODUCT = (
    r"(?i)([\w&]+[ _/-]+){0,2}(postage|shipping|delivery|carriage|freight|(sur)?charges?"
    r"|handling|fees?|commission|discount|coupons?|deposits?|adjustment|bad debt|tax|vat)"
    r"|manual|samples?|tip|coupon\b.*|gift ?wrap(ping)?|shipping (protection|insurance)"
)
MOST_NON_PRODUCTS = 100


def non_products(items: pd.Series, titles: pd.Series) -> dict[str, str]:
    """The commonest items whose title or id is like "postage", each with that title."""
    ids = items.value_counts().loc[lambda counts: counts > 0].index.astype(str).to_series()
    named = titles.reindex(ids.index).astype(object).fillna(ids).str.strip()
    return dict(named[named.str.fullmatch(NON_PRODUCT)].head(MOST_NON_PRODUCTS))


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
