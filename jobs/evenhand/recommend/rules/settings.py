"""The section `rules` of a pipeline file. Each field names the class that applies it."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from evenhand import limits
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Fallback
from evenhand.deferred import np
from evenhand.models.base import Model
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rules.base import AppliedBy, Rule
from evenhand.recommend.rules.boost import Boost, Boosts
from evenhand.recommend.rules.caps import MaxPer, MaxTwins
from evenhand.recommend.rules.draft import Caps
from evenhand.recommend.rules.filters import (
    KEYLESS_RULES,
    Blocklist,
    IdOrChoice,
    MaxDistance,
    MaxIdleDays,
    Repeats,
)
from evenhand.recommend.rules.new_items import NewItems
from evenhand.recommend.rules.pin import Pin, Pins
from evenhand.settings import Settings
from evenhand.spark.ragged import Array

Cap = Annotated[int, Field(ge=1, le=limits.MAX_K, strict=True)]


class Rules(Settings):
    """What a list may hold. Rules bind every list, the visitors' too, whatever the model is.

    Where they conflict, they win in this order: the rules that forbid items, caps, pins, new items,
    FA*IR's table, `guarantees`, the other re-rankers, and boosts. The items file acts as a rule
    too: what it marks as unavailable is not recommended, and with its column `region`, users get
    only items of the regions that they have visited.
    """

    block: Annotated[tuple[IdOrChoice, ...], AppliedBy(Blocklist)] = ()
    """Items that are never recommended: ids, or choices such as
    `{where: {brand: acme}, until: 2024-11-30}`. A `where` also blocks the items that the items file
    lacks, since it cannot be checked against them."""
    repeats: Annotated[bool, AppliedBy(Repeats)] = False
    """Whether items that the user has seen may be recommended. They then also count as hits. An
    item that the user dislikes stays out."""
    fallback: Fallback = "popular"
    """Fills empty and short lists, and the visitors' list, with the `popular` or the `trending`
    items, and names itself in the column `source`. `none` leaves lists short, and gives visitors
    the popular items."""
    max_distance_km: Annotated[PositiveFloat | None, AppliedBy(MaxDistance)] = None
    """Recommends only places within so many kilometres of the midpoint of the user's visits. Places
    without coordinates are then left out. It does not bind a user whose whereabouts are unknown."""
    max_idle_days: Annotated[int | None, AppliedBy(MaxIdleDays)] = Field(
        None, ge=1, le=100_000, strict=True
    )
    """Leaves out the items whose last goal event, such as a purchase, is more than so many days
    old. Guests' purchases count, and views and returns do not. An item that has never sold counts
    from its first event, and one with no events is not idle. A pin with `item` shows an idle item
    all the same. Measured lists count the days up to the start of their test period. The log needs
    times."""
    max_per: Annotated[dict[str, Cap], AppliedBy(MaxPer)] = Field({})
    """For each column of the items file, how many items of a list may share a value, as in
    `{category: 3}`. An item counts towards each of its values, and an empty cell is not capped. The
    place of an item that a cap removes goes to the next candidate that fits, and after the last
    candidate to the fallback."""
    max_twins: Annotated[Cap | None, AppliedBy(MaxTwins)] = None
    """How many near-twins an item may have in a list, counting itself. Two items are near-twins if
    their titles are equal, or share at least two words that make up half of each title, as "Jumbo
    bag red retrospot" and "Jumbo bag apples" do. It binds users' lists, and another shelf only if
    that sets it."""
    # Rules place their items in the order of these fields, so pins come before new items.
    pin: Annotated[tuple[Pin, ...], AppliedBy(Pins)] = ()
    """Each puts an item at a rank, as in `{item: "22423", rank: 1}`, with the `source` `pin`. The
    item needs no events if the items file lists it. No two pins may want one rank or one item on
    the same date."""
    boost: Annotated[tuple[Boost, ...], AppliedBy(Boosts)] = ()
    """Each multiplies some items' scores before the re-rankers, as in
    `{where: {brand: own}, by: 1.2}`."""
    new_items: Annotated[int, AppliedBy(NewItems)] = Field(0, ge=0, strict=True)
    """This many of each list's last places go to new items, with the `source` `new`. An item is new
    while it has fewer than 5 users and no event older than 30 days. Each user gets those whose text
    is most like that of their history, and exposure prices spread the places over all new items. If
    none fits a list, the place stays with the model. The visitors' list has no such place."""

    def active(self) -> list[Rule[Any]]:
        """Returns the rules that are on. They ignore their dates, so call `on(date)` first."""
        keyed = (
            marker.rule(key, getattr(self, key))
            for key, field in type(self).model_fields.items()
            for marker in field.metadata
            if isinstance(marker, AppliedBy)
            if marker.rule.is_always_on or getattr(self, key) != field.default
        )
        return [*KEYLESS_RULES, *keyed]

    def on(self, date: dt.date) -> Rules:
        """Returns the rules that are in force on that date."""
        in_force = {rule.key: rule.setting_on(date) for rule in self.active() if rule.key}
        return self.model_copy(update=in_force)

    def without(self, is_dropped: Callable[[Rule[Any]], bool]) -> Rules:
        """Returns these rules, with the keys of some of them back at their defaults."""
        dropped = {rule.key for rule in self.active() if is_dropped(rule)}
        return type(self)(**{key: setting for key, setting in self if key not in dropped})

    @property
    def has_merchandising(self) -> bool:
        """Whether any merchandising rule is on: a cap, a pin, a boost or new items."""
        return any(rule.is_merchandising for rule in self.active())

    @property
    def places_untrained_items(self) -> bool:
        """Whether a list may get items of the items file that have no events."""
        return any(rule.places_untrained_items for rule in self.active())

    def effects(self) -> list[str]:
        """Returns what each merchandising rule does, such as "pin items to fixed places"."""
        return [rule.effect for rule in self.active() if rule.effect]

    def needing_times(self) -> list[str]:
        """Returns the keys, such as "rules.max_idle_days", that need a log with times."""
        return [f"rules.{rule.key}" for rule in self.active() if rule.needs_times]

    def needing_coordinates(self) -> list[str]:
        """Returns the keys that need items with coordinates."""
        return [f"rules.{rule.key}" for rule in self.active() if rule.needs_coordinates]

    def columns(self) -> list[tuple[str, str]]:
        """Returns the columns of the items file that the rules read, as (key, column)."""
        return [pair for rule in self.active() for pair in rule.columns()]

    def steps_before_chain(self) -> tuple[Reranker, ...]:
        """Returns the re-rankers that the rules put before a recipe's own."""
        return tuple(step for rule in self.active() for step in rule.steps_before_chain())

    def caps(self, catalogue: Catalogue) -> Caps:
        """Returns all the rules' limits on what one list may hold."""
        caps = Caps.none(catalogue.size)
        for rule in self.active():
            caps = rule.add_caps(caps, catalogue)
        return caps

    def boosts(self, catalogue: Catalogue) -> Array:
        """Returns what the rules multiply each item's score by."""
        boosts = np.ones(catalogue.size)
        for rule in self.active():
            boosts *= rule.fallback_multipliers(catalogue)
        return boosts

    def check(self, model: Model, k: int) -> None:
        """Raises ValueError if a rule cannot work with this model, or in lists of k items."""
        for rule in self.active():
            rule.check(model, k)
