"""`Catalogue`: a fold's items. It has one row an item, and so is small enough for the driver."""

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

# The columns that count training events, and so are 0 for an untrained item.
COUNT_COLUMNS = ("users", "events", "trend", "popcount", "pagerank", "weighted_users", "goal_users")


@dataclass(frozen=True)
class Catalogue:
    """What a fold knows about the items that have training events. Arrays are by item number.

    An item has two numbers. The timelines use its number in the whole log. Everything else uses its
    number in the fold, where the items with training events come first and the `untrained` follow.

    Attributes:
        items: A pandas table whose row i describes item number i. Its columns are:

            - always: `id`, `users` (distinct training users), `events` (those that count towards
              popularity), `recent_sales` (the goals of the last 90 days), `tail`, `new`, `allowed`
              (neither blocked nor unavailable), `trained`, and `timeline_number` (the item's number
              in the whole log);
            - from the items file, null where unknown: `category`, `lat`, `lon` and `region`; and
              `title` and `price`, which the log may give too. `column` reads its other columns;
            - for a re-ranker that needs them: `popcount` and `pagerank`;
            - in a log with times: `idle_days`, and `trend` unless its half-life is never.
        training_users: The number of users who have a training event.
        numbered_items: The number of `items` and `untrained` items together.
        category_events: Each category's training and held-out events, as the metric PopC needs.
        half_life_days: The days in which a visit's part in `trend` halves. None means never.
        untrained: The items that only held-out events, dislikes or the items file know. They are
            numbered after `items`, and models never see them.
        shelf_column: On a shelf with a list for each value of a column, that column.

    Example:
        >>> items = pd.DataFrame({"id": ["mug", "pot"], "users": [3, 1], "tail": [False, True]})
        >>> catalogue = Catalogue(items, training_users=3, numbered_items=2)
        >>> catalogue.size, catalogue.pop.tolist(), catalogue.trend.tolist()
        (2, [3, 1], [0.75, 0.25])
        >>> catalogue.items["id"][catalogue.tail].tolist()
        ['pot']
    """

    items: pd.DataFrame
    training_users: int
    numbered_items: int
    category_events: dict[str, int] = field(default_factory=dict)
    half_life_days: float | None = None
    untrained: pd.DataFrame | None = None
    shelf_column: str | None = None

    @cached_property
    def with_untrained(self) -> Catalogue:
        """The catalogue of all numbered items, in which the untrained ones are long tail."""
        if self.untrained is None or self.untrained.empty:
            return self
        zeros = dict.fromkeys(self.items.columns.intersection(COUNT_COLUMNS), 0)
        parts = [self.items, self.untrained.assign(**zeros, tail=True)]
        return replace(self, items=pd.concat(parts, ignore_index=True), untrained=None)

    @cached_property
    def shelf_rows(self) -> sparse.csr_array | None:
        """With a `shelf_column`, marks for each row of the shelf the items that it may list."""
        if not self.shelf_column:
            return None
        return membership_matrix(item_values(self.items, self.shelf_column), self.size)[0].T.tocsr()

    @property
    def size(self) -> int:
        """The number of items."""
        return len(self.items)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """A hash of each item's id, from which `draws.py` makes the item's random numbers."""
        return np.asarray(pd.util.hash_array(self.items["id"].to_numpy(object), categorize=False))

    @property
    def pop(self) -> NDArray[np.int64]:
        """Each item's popularity: its number of distinct training users."""
        return self.items["users"].to_numpy(np.int64)

    @property
    def weighted_pop(self) -> NDArray[np.float64]:
        """Each item's users, of whom one who only showed interest counts for less."""
        return self.items.get("weighted_users", self.items["users"]).to_numpy(np.float64)

    @property
    def tail(self) -> NDArray[np.bool_]:
        """Marks the items of the long tail."""
        return self.items["tail"].to_numpy(bool)

    @property
    def is_trained(self) -> NDArray[np.bool_]:
        """Marks the items with training events, also on a shelf whose catalogue has the others."""
        return np.asarray(self.items.get("trained", self.pop > 0), bool)

    @property
    def is_new(self) -> NDArray[np.bool_]:
        """Marks the items that appeared lately and still have few users."""
        return self.items["new"].to_numpy(bool)

    @property
    def trend(self) -> NDArray[np.float32]:
        """Each item's share of the users' latest visits, of which recent ones count for more."""
        if "trend" not in self.items:
            return (self.weighted_pop / self.weighted_pop.sum()).astype(np.float32)
        return self.items["trend"].to_numpy(np.float32)

    def column(self, name: str) -> NDArray[np.object_]:
        """Returns a column of the items file, as text that is empty where an item has none.

        Args:
            name: The column's header, in any case. A re-ranker must also list it in its `needs`.

        Raises:
            InputError: If there is no such column.
        """
        if attribute_column(name) not in self.items:
            raise InputError(f"{name!r} is not a column of the items file.")
        return self.items[attribute_column(name)].fillna("").str.strip().to_numpy(object)

    @property
    def by_popularity(self) -> NDArray[np.int32]:
        """The allowed items, most popular first."""
        return self.ranking("popular")

    def fallback_scores(self, fallback: Fallback) -> NDArray[np.floating]:
        """Returns the items' scores in a fallback: their `trend`, or their share of the users."""
        return self.trend if fallback == "trending" else self.weighted_pop / self.training_users

    def ranking(self, fallback: Fallback) -> NDArray[np.int32]:
        """Returns the allowed items that a fallback may list, with the highest score first."""
        order = np.argsort(-self.fallback_scores(fallback), kind="stable").astype(np.int32)
        return order[(self.items["allowed"].to_numpy(bool) & self.in_fallback)[order]]

    @property
    def in_fallback(self) -> NDArray[np.bool_]:
        """Marks the items of a fallback: those with users, and on a category's list all its own."""
        return (self.pop > 0) | bool(self.shelf_column)

    @property
    def prices(self) -> NDArray[np.float64] | None:
        """Each item's price, NaN where unknown; None if no item has one."""
        if "price" not in self.items or self.items["price"].isna().all():
            return None
        return self.items["price"].to_numpy(np.float64)

    @property
    def coordinates(self) -> NDArray[np.float64] | None:
        """Latitude and longitude in degrees, NaN where unknown; None without those columns."""
        if "lat" not in self.items:
            return None
        return np.ascontiguousarray(self.items[["lat", "lon"]].to_numpy(np.float64))
