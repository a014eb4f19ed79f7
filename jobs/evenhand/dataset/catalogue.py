"""What a fold knows about its items. It is item-sized, so it lives on the driver."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from evenhand.dataset.item_columns import item_values, membership_matrix
from evenhand.deferred import np, pd, sparse
from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import attribute_column

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from evenhand.dataset.settings import Fallback

# What is counted of an item's training events, and so is 0 for one without any.
COUNTED = ("users", "events", "trend", "popcount", "pagerank", "weighted_users", "goal_users")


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
