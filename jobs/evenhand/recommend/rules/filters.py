"""The rules that forbid items. They bind the model's candidates and the fallback alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from evenhand.dataset import geo
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import has_value
from evenhand.deferred import np, pd, sparse
from evenhand.models.base import Model
from evenhand.recommend.rules.base import (
    ChoiceRule,
    ItemChoice,
    Rule,
    WarningContext,
    conditions,
    id_as_written,
    matches,
)
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# The columns of a fold's histories that these rules read besides `history`.
SEEN_COLUMNS = ("also_seen", "disliked", "seen_untrained", "goals")


def _id_or_choice(written: Any) -> Any:
    if isinstance(written, Mapping | ItemChoice):
        return ItemChoice.model_validate(written)
    if not isinstance(id_ := id_as_written(written), str):
        raise ValueError("write an id, or a rule such as {item: A7, until: 2024-11-24}")
    return id_


IdOrChoice = Annotated[str | ItemChoice, BeforeValidator(_id_or_choice)]


class Blocklist(ChoiceRule[str | ItemChoice]):
    """`rules.block`: items that are never recommended."""

    def forbidden_items(self, items: pd.DataFrame) -> Array:
        return blocked_items(self.setting, items)

    def warnings(self, context: WarningContext) -> Iterator[str]:
        items, key = context.items, f"{context.section}.{self.key}"
        ids = {entry for entry in self.setting if isinstance(entry, str)}
        if unknown := sorted(ids - set(items["id"])):
            yield f"{key} names items that the log lacks: {', '.join(unknown[:5])}."
        yield from self.unmatched_warnings(context)
        in_force = self.setting_on(context.date)
        is_unchecked = blocked_items(in_force, items) & ~matches(in_force, items)
        if len(unchecked := items["id"][is_unchecked & (items["users"] > 0)]):
            yield (
                f"{key} cannot be checked against the items that the items file lacks, so "
                f"they are on no list: {len(unchecked):,}, such as {unchecked.iloc[0]!r}."
            )


def blocked_items(blocklist: Sequence[str | ItemChoice], items: pd.DataFrame) -> Array:
    """Marks the items that `rules.block` names.

    An item that the items file lacks cannot be checked against a `where`, so it is blocked too.
    """
    blocked = matches(blocklist, items)
    if "listed" in items and not items["listed"].all():
        unlisted = ~items["listed"].to_numpy(bool)
        for where in conditions(blocklist):
            # The log may give such an item a title, which is enough to clear it.
            may_match = [has_value(items, name, [*values, ""]) for name, values in where.items()]
            blocked |= unlisted & np.all(may_match, axis=0)
    return blocked


class Repeats(Rule[bool]):
    """`rules.repeats`: keeps out what a user has seen or, if that is allowed, what they dislike."""

    is_always_on = True

    def check(self, model: Model, k: int) -> None:
        if model.needs_repeats and not self.setting:
            *_, innermost = (part for part in (model, *model.parts()) if part.needs_repeats)
            raise ValueError(
                f"the model {innermost.type} offers only items that the user has had: set "
                "rules.repeats: true"
            )

    def forbidden_to_each(self, users: Block, catalogue_size: int) -> Ragged:
        if not self.setting:
            # An item that the user has only shown interest in may still be recommended.
            seen = users.ragged("goals" if "goals" in users else "history")
            forbidden = seen.joined(users.ragged("also_seen"))
        elif "disliked" in users:
            forbidden = users.ragged("disliked")
        else:
            forbidden = Ragged.from_lengths(np.zeros(len(users), int), np.empty(0, np.int32))
        if "seen_untrained" in users:
            untrained = users.ragged("seen_untrained")
            forbidden = forbidden.joined(untrained.where(untrained.values < catalogue_size))
        return forbidden


class MaxIdleDays(Rule[int]):
    """`rules.max_idle_days`: leaves out the items that have not sold for longer than that.

    Unlike a blocked item, an idle one can still be given as a reason.
    """

    needs_times = True
    # Idleness is only a sign that an item is gone, and a pin that names the item knows better.
    gives_way_to_pins = True

    def forbidden_items(self, items: pd.DataFrame) -> Array:
        return np.asarray(items["idle_days"] > self.setting)


class MaxDistance(Rule[float]):
    """`rules.max_distance_km`: only places within that distance of the user's visits' midpoint.

    A place without coordinates counts as too far. A user without a midpoint has no limit.
    """

    needs_coordinates = True

    def per_user_mask(self, catalogue: Catalogue) -> Callable[[Block], Array] | None:
        coordinates = catalogue.coordinates
        return None if coordinates is None else partial(self._too_far, coordinates)

    def _too_far(self, coordinates: Array, users: Block) -> Array:
        midpoints = geo.midpoints(_visited(users), coordinates)
        cosines = geo.unit_vectors(midpoints) @ geo.unit_vectors(coordinates).T
        is_near = cosines >= np.cos(min(self.setting / geo.EARTH_RADIUS_KM, np.pi))
        return ~(is_near | np.isnan(midpoints[:, :1]))


class Availability(Rule[bool]):
    """Leaves out what the items file marks as sold out or as a draft. It has no key."""

    def forbidden_items(self, items: pd.DataFrame) -> Array:
        return np.asarray(~items["allowed"].to_numpy(bool))


class VisitedRegions(Rule[bool]):
    """Where items have a `region`, users get those of the regions that they have visited.

    A user with no known region may get any item. The rule has no key.
    """

    def per_user_mask(self, catalogue: Catalogue) -> Callable[[Block], Array] | None:
        if "region" not in catalogue.items:
            return None
        return partial(self._outside_regions, pd.factorize(catalogue.items["region"])[0])

    @staticmethod
    def _outside_regions(regions: Array, users: Block) -> Array:
        visited = _visited(users)
        # An unknown region has the number -1, and so gets the last column.
        has_visited = np.zeros((visited.size, regions.max(initial=-1) + 2), bool)
        has_visited[visited.owners(), regions[visited.values]] = True
        has_visited[:, -1] = False
        has_visited[~has_visited.any(axis=1)] = True
        return ~has_visited.take(regions, axis=1)


class ShelfValue(Rule[bool]):
    """On a shelf for a column, each value's list holds only items of that value. It has no key."""

    def per_user_mask(self, catalogue: Catalogue) -> Callable[[Block], Array] | None:
        shelf_rows = catalogue.shelf_rows
        return None if shelf_rows is None else partial(self._of_other_values, shelf_rows)

    @staticmethod
    def _of_other_values(shelf_rows: sparse.csr_array, rows: Block) -> Array:
        return np.asarray(~shelf_rows[rows["user"]].astype(bool).toarray())


# The rules that the items file and the shelf set, and no key does.
KEYLESS_RULES = (Availability("", True), VisitedRegions("", True), ShelfValue("", True))


def _visited(users: Block) -> Ragged:
    return users.ragged("history").joined(users.ragged("also_seen"))
