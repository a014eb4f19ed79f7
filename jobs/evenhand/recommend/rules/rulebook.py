"""What a user may be offered. The same rules bind the model's candidates and the fallback."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from evenhand.dataset import geo
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.exclusions import Exclusions
from evenhand.recommend.rules.filters import blocked_items
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# The columns of a fold's histories that `Rulebook.exclusions` reads besides `history`.
SEEN_COLUMNS = ("also_seen", "disliked", "seen_untrained", "goals")


def on_offer(rules: Rules, items: pd.DataFrame) -> Array:
    """Marks the items that some list may hold: available, not blocked, and not idle unless pinned.

    Idleness is only a sign that an item is gone, so a pin that names the item overrules it.
    """
    offered = items["allowed"].to_numpy(bool) & ~blocked_items(rules.block, items)
    if rules.max_idle_days:
        is_pinned = items["id"].isin([pin.item for pin in rules.pin])
        offered &= np.asarray(is_pinned | ~(items["idle_days"] > rules.max_idle_days))
    return np.asarray(offered)


class Rulebook:
    """The rules, worked out for one catalogue and ready to apply to any block of users."""

    def __init__(self, rules: Rules, catalogue: Catalogue) -> None:
        items = catalogue.items
        self.rules = rules
        self.size = catalogue.size
        # An idle item is on a list only in its pin's place.
        self.allowed = allowed = on_offer(rules.model_copy(update={"pin": ()}), items)
        self.blocked = blocked_items(rules.block, items)
        self.forbidden = np.flatnonzero(~allowed)
        by_popularity, by_trend = catalogue.by_popularity, catalogue.ranking("trending")
        self.by_popularity = by_popularity[allowed[by_popularity]]
        self.by_trend = by_trend[allowed[by_trend]]
        self.regions = pd.factorize(items["region"])[0] if "region" in items else None
        self.shelf_rows = catalogue.shelf_rows
        self.coordinates = catalogue.coordinates if rules.max_distance_km else None

    @property
    def has_areas(self) -> bool:
        """Whether users differ in what they may have, beyond what they have seen."""
        return any(own is not None for own in (self.shelf_rows, self.regions, self.coordinates))

    def exclusions(self, users: Block) -> Exclusions:
        visited = users.ragged("history").joined(users.ragged("also_seen"))
        # An item that the user has only looked at may still be recommended.
        has_goals = "goals" in users
        barred = users.ragged("goals").joined(users.ragged("also_seen")) if has_goals else visited
        if self.rules.repeats:
            nothing = visited.where(np.zeros(len(visited.values), bool))
            barred = users.ragged("disliked") if "disliked" in users else nothing
        if "seen_untrained" in users:
            untrained = users.ragged("seen_untrained")
            barred = barred.joined(untrained.where(untrained.values < self.size))
        outside = []
        if self.shelf_rows is not None:
            outside.append(~self.shelf_rows[users["user"]].astype(bool).toarray())
        if self.regions is not None:
            outside.append(_outside_regions(visited, self.regions))
        if self.coordinates is not None and self.rules.max_distance_km:
            outside.append(_too_far(visited, self.coordinates, self.rules.max_distance_km))
        return Exclusions(
            self.forbidden,
            barred,
            np.logical_or.reduce(outside) if outside else np.empty((0, self.size), bool),
        )


def _outside_regions(visited: Ragged, regions: Array) -> Array:
    """Marks, for each user, the items outside the regions that the user has visited.

    An unknown region is -1, and so the last column of `visits`. A user with no known region may get
    any item.
    """
    visits = np.zeros((visited.size, regions.max(initial=-1) + 2), bool)
    visits[visited.owners(), regions[visited.values]] = True
    visits[:, -1] = False
    visits[~visits.any(axis=1)] = True
    return ~visits.take(regions, axis=1)


def _too_far(visited: Ragged, coordinates: Array, km: float) -> Array:
    """Marks, for each user, the places further than `km` from the midpoint of their visits.

    A place without coordinates counts as too far. A user without a midpoint has no limit.
    """
    centres = geo.midpoints(visited, coordinates)
    cosines = geo.unit_vectors(centres) @ geo.unit_vectors(coordinates).T
    near = cosines >= np.cos(min(km / geo.EARTH_RADIUS_KM, np.pi))
    return ~(near | np.isnan(centres[:, :1]))


def exclusions_of(rules: Rules, catalogue: Catalogue) -> Callable[[Block], Exclusions]:
    """Returns the function that says what the rules forbid to a block of a fold's users."""
    return Rulebook(rules, catalogue).exclusions
