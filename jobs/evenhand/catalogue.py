"""What a fold knows about its items. It is item-sized, so it lives on the driver."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from evenhand.deferred import np, pd
from evenhand.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from evenhand.config.training import Fallback


# The columns of the items file that can also be called by their role.
TEXT_ROLES = ("category", "title", "region")
# What is counted of an item's training events, and so is 0 for one without any.
COUNTED = ("users", "events", "trend", "popcount", "pagerank")

# On a shelf for a column's values, the items have this column: the row whose list they may be on.
SHELF_ROW = "shelf_row"


def attribute_column(name: str) -> str:
    """Where `Catalogue.items` keeps a column of the items file, as text, under its own header."""
    return f"attribute:{name.strip().casefold()}"


def column_names(items: pd.DataFrame) -> dict[str, str]:
    """The names by which settings can call columns of the items file, and where each is kept."""
    prefix = attribute_column("")
    headers = {own.removeprefix(prefix): own for own in items if own.startswith(prefix)}
    return {role: role for role in TEXT_ROLES if role in items} | headers


def require_column(items: pd.DataFrame, name: str, setting: str) -> None:
    known = column_names(items)
    if name.strip().casefold() not in known:
        others = f"It has {', '.join(list(known)[:30])}." if known else "Name that file in `items`."
        raise InputError(
            f"{setting} names {name!r}, which is no column of the items file. {others}"
        )


def column_of(items: pd.DataFrame, name: str) -> pd.Series:
    """A column of the items file, by its header or its role. It is empty where an item has none."""
    require_column(items, name, "A rule")
    return items[column_names(items)[name.strip().casefold()]].fillna("").astype(str).str.strip()


def titles_or_ids(items: pd.DataFrame) -> pd.Series:
    return items["title"].fillna(items["id"]) if "title" in items else items["id"]


@dataclass(frozen=True)
class Catalogue:
    """Row i of `items` describes item number i. Only items with training events have a row.

    Always: `id`, `timeline_number`, `users` (distinct training users), `events` (those that count
    towards popularity), `tail`, `new` and `allowed` (neither blocked nor unavailable). From the
    items file: `category`, `lat`, `lon`, `region`, the attribute columns, and `title`, which the
    log may also give; each is null where unknown. After the popularity stage: `popcount` and
    `pagerank`. Where visits fade: `trend`.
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

    @cached_property
    def widened(self) -> Catalogue:
        """The catalogue of all numbered items, in which the untrained ones are long tail."""
        if self.untrained is None or self.untrained.empty:
            return self
        nothing = dict.fromkeys(self.items.columns.intersection(COUNTED), 0)
        parts = [self.items, self.untrained.assign(**nothing, tail=True)]
        return replace(self, items=pd.concat(parts, ignore_index=True), untrained=None)

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def pop(self) -> NDArray[np.int64]:
        return self.items["users"].to_numpy(np.int64)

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
            return (self.pop / self.pop.sum()).astype(np.float32)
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
        return self.trend if fallback == "trending" else self.pop / self.training_users

    def ranking(self, fallback: Fallback) -> NDArray[np.int32]:
        """The allowed items that have users, from the highest of those scores down."""
        order = np.argsort(-self.shares(fallback), kind="stable").astype(np.int32)
        return order[(self.items["allowed"].to_numpy(bool) & (self.pop > 0))[order]]

    @property
    def coordinates(self) -> NDArray[np.float64] | None:
        """Latitude and longitude in degrees, NaN where unknown; None without those columns."""
        if "lat" not in self.items:
            return None
        return np.ascontiguousarray(self.items[["lat", "lon"]].to_numpy(np.float64))
