"""Compares the names of columns, and knows the usual names for each role, such as the user's.

The checks of a pipeline file import this module, so it imports no heavy library.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from evenhand.errors import shortened


def _id_names(*nouns: str) -> tuple[str, ...]:
    return tuple(noun + end for end in ("id", "no", "number", "key", "code", "") for noun in nouns)


_ITEM_NOUNS = ("item", "product", "movie", "film", "venue", "poi", "place", "article")
MEDIA_NOUNS = ("track", "song", "book", "video", "game", "content", "business", "listing")
_QUANTITIES = (
    *(a + b for a in ("", "item", "lineitem", "product", "order") for b in ("quantity", "qty")),
    *(a + b for a in ("quantity", "qty", "units") for b in ("ordered", "purchased", "sold")),
    *("units", "menge", "anzahl", "aantal", "cantidad", "quantité", "quantità", "quantidade"),
)
# For each role, groups of normalised names. The first group that a file has a column of decides.
ROLE_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "user": (
        ("userid", "user"),
        _id_names("user", "customer", "cust", "visitor", "member", "client", "account", "reviewer"),
        ("uid", "username", "sessionid", "session"),
        _id_names("household", "shopper", "buyer", "subscriber", "listener", "viewer", "reader"),
        _id_names("player", "person", "profile", "student", "learner"),
        ("email", "emailaddress", "customeremail", "billingemail", "useremail"),
        ("userpseudoid", "distinctid", "anonymousid", "deviceid"),
    ),
    "item": (
        ("itemid", "item"),
        (*_id_names(*_ITEM_NOUNS, *MEDIA_NOUNS), "stockcode", "sku", "asin", "isbn"),
        ("iid", "lineitemsku", "itemproductid", "itemsku", "productsku", "variantsku"),
        ("itemids", "productids", "skus", "items", "products", "skuid", "upc", "ean", "gtin"),
        _id_names("artist", "album", "anime", "recipe", "course", "episode", "restaurant"),
    ),
    "time": (
        ("timestamp", "datetime", "eventtime", "eventtimestamp", "ts"),
        ("time", "date", "eventdate", "createdat", "occurredat", "invoicedate", "orderdate"),
        ("datecreated",),
        ("day", "dt", "when"),
    ),
    "value": (
        ("rating", "stars"),
        _QUANTITIES,
        ("value",),
        ("plays", "playcount", "count", "click", "clicked", "isclicked", "isclick"),
    ),
    # Totals such as `amount` are left out, since they grow with the quantity.
    "price": (
        ("unitprice", "priceperunit"),
        ("price",),
        tuple(noun + "price" for noun in ("item", "lineitem", "product", "variant", "selling")),
        ("regularprice", "listprice", "retailprice", "preis", "prix", "precio", "prezzo", "prijs"),
    ),
    "type": (
        ("eventtype", "event", "eventname", "action", "behavior", "behaviortype"),
        ("type",),
        ("actiontype", "interaction", "interactiontype", "behaviour", "feedback", "reaction"),
        ("name",),
    ),
    "status": (
        ("orderstatus", "financialstatus", "paymentstatus", "orderstate", "status", "state"),
    ),
    "title": (
        ("title",),
        ("name", "productname", "itemname", "venuename"),
        ("description",),
        tuple(
            noun + end
            for noun in (*_ITEM_NOUNS, *MEDIA_NOUNS, "prod", "lineitem")
            for end in ("title", "name", "description")
        ),
    ),
    "basket": (
        (*_id_names("basket", "order", "invoice", "receipt", "transaction"), "order#"),
        _id_names("cart", "checkout"),
    ),
    "category": (
        ("category", "genres", "genre", "categories", "kind"),
        ("productcategory", "itemcategory", "venuecategory", "categoryname"),
    ),
    "lat": (("lat", "latitude"),),
    "lon": (("lon", "lng", "long", "longitude"),),
    # These are not recognised by these names. They only help to tell a header from a title line.
    "other": (("region", "city", "available", "isavailable", "instock", "availability"),),
}
KNOWN_NAMES = {name for groups in ROLE_NAMES.values() for group in groups for name in group}
# In an items file, commas separate the values in a column with such a name. In other columns, the
# cells have to show that.
LIST_COLUMN_NAME = r"(?i)categor|genre|tag(s|$)|keyword|label|collection"
# RecBole, Neo4j and others write each column's type into the header.
_TYPE_IN_NAME = r":\s*(token|float|double|int|integer|long|str|string|date|datetime)(_seq|32|64)?$"
_TIME_ENDING = r"((?i:time|date|stamp|[_ ]at)|[a-z]At)(:\w+)?$"
# A number, a date, a long code or an e-mail address.
_LOOKS_LIKE_DATA = re.compile(r"^\W*\d|\d{3}|\w@\w")


@dataclass(frozen=True)
class ExpectedColumns:
    """The columns that have a role, as far as they are known before a file is opened."""

    names: Sequence[str] = ()
    # Those that hold ids, the item's first. An array in one of them makes a row for each element.
    ids: Sequence[str] = ()
    # What stands between the ids in one cell of the item's column, if it holds several.
    item_separator: str | None = None

    def has(self, name: str) -> bool:
        return normalised_name(name) in map(normalised_name, self.names)

    def is_id(self, name: str) -> bool:
        return normalised_name(name) in map(normalised_name, self.ids)


@lru_cache(maxsize=4096)
def normalised_name(name: str) -> str:
    """Makes `Customer ID`, `CustomerID` and `customer_id:token` all `customerid`."""
    folded = re.sub(_TYPE_IN_NAME, "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\s_.\-\ufeff]+", "", folded)


def columns_named_like(header: Sequence[str], role: str) -> list[str]:
    """Returns the columns whose names fit `role` best. If several do, the names do not decide."""
    groups = (
        [name for name in header if spelling(name) in group]
        for spelling in (_without_remark, _innermost_field, _field_with_parent)
        for group in ROLE_NAMES[role]
    )
    fitting = next(filter(None, groups), [])
    if role == "time" and all(normalised_name(name) in ("date", "day", "dt") for name in fitting):
        # Beside a bare date, a column such as `viewed_at` may be the more exact.
        timestamps = (name for name in header if re.search(_TIME_ENDING, name))
        return list(dict.fromkeys([*fitting, *timestamps]))
    # Beside `product_id`, `product` is a title.
    return [name for name in fitting if normalised_name(name).endswith("id")] or fitting


def _without_remark(name: str) -> str:
    """Normalises a name without its remark in brackets, as in `Email (Billing)` or `Product(s)`."""
    return normalised_name(re.sub(r"\(.*\)$", "", name))


def _innermost_field(name: str) -> str:
    """Returns the last part of a name such as `items.item_id`, unless it is as vague as `type`."""
    inner = normalised_name(name.rpartition(".")[2])
    return "" if inner in ("type", "value", "count", "name", "action") else inner


def _field_with_parent(name: str) -> str:
    """Joins a nested field to its parent's name, so `order.products.id` is a `productid`."""
    *outer, inner = name.split(".")
    return normalised_name(outer[-1]).removesuffix("s") + normalised_name(inner) if outer else ""


def is_quantity(name: str | None) -> bool:
    return _without_remark(name or "").endswith(_QUANTITIES)


def names_in_sql(condition: str | None) -> set[str]:
    """Returns every word of an SQL condition that could be a column's name, normalised."""
    words = re.findall(r"`([^`]+)`|([\w.]+)", condition or "")
    return {normalised_name(quoted or bare) for quoted, bare in words}


def attribute_column(name: str) -> str:
    """Returns the name under which a column of the items file is kept as text, beside the roles."""
    return f"attribute:{name.strip().casefold()}"


def looks_like_data(header: Sequence[str]) -> bool:
    """Whether a file's first row seems to be an event, and not the names of its columns."""
    known = sum(normalised_name(name) in KNOWN_NAMES for name in header)
    return known < 2 and any(map(_LOOKS_LIKE_DATA.search, header))


def describe_header(header: Sequence[str]) -> str:
    """Lists a file's columns for a message.

    In a file without a header the "names" are a customer's row, which no message may quote.
    """
    if looks_like_data(header):
        return (
            f"its first row has {len(header):,} cells, and looks like data (if it is no header, "
            "name the columns in `header`)"
        )
    names = [name for name in header if name]
    shown = [shortened(name, 40) for name in names if not _LOOKS_LIKE_DATA.search(name)][:30]
    return f"its columns are {', '.join(shown)}" + (", …" if len(shown) < len(names) else "")
