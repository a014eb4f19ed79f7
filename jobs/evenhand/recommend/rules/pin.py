"""`rules.pin`: items that have a fixed rank in every list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from pydantic import Field

from evenhand import limits
from evenhand.models.base import Model
from evenhand.recommend.rerankers.base import Pool
from evenhand.recommend.rules.base import (
    ChoiceRule,
    ItemChoice,
    Placer,
    PlacerContext,
    WarningContext,
    is_in_force,
    matches,
)
from evenhand.recommend.rules.draft import Draft
from evenhand.spark.ragged import Array
from evenhand.spark.tables import PINNED


class Pin(ItemChoice):
    """Gives one rank to an item. With `where`, each list gets its best match."""

    rank: int = Field(1, ge=1, le=limits.MAX_K, strict=True)
    """The place in the list, from 1 to `k`. In a list that is shorter, the pin moves up."""


class Pins(ChoiceRule[Pin]):
    """Places the pins of one item first, and then those with `where`, each in order of rank."""

    effect = "pin items to fixed places"
    places_untrained_items = True

    def check(self, model: Model, k: int) -> None:
        for (first, one), (second, other) in combinations(enumerate(self.setting), 2):
            if max(one.first_day, other.first_day) > min(one.last_day, other.last_day):
                continue
            both = f"rules.pin.{first} and pin.{second} contradict each other: both"
            if one.rank == other.rank:
                raise ValueError(f"{both} take rank {one.rank}")
            if one.item is not None and one.item == other.item:
                raise ValueError(f"{both} place {one.item}")
        for number, pin in enumerate(self.setting):
            if pin.rank > k:
                raise ValueError(f"rules.pin.{number} takes rank {pin.rank}, but k is {k}")

    def placer(self, context: PlacerContext) -> Placer:
        # A pin of one item has no second choice, so no other pin may take its room under a cap.
        pins = sorted(self.setting, key=lambda pin: (pin.item is None, pin.rank))
        # Only a pin that names an item may show it although it is idle.
        eligible = {
            pin.rank: matches(pin, context.catalogue.items) & (context.allowed | bool(pin.item))
            for pin in pins
        }
        return _PinPlacer(eligible, context.ranking, context.fallback_scores)

    def warnings(self, context: WarningContext) -> Iterator[str]:
        yield from self.unmatched_warnings(context)
        yield from self.forbidden_warnings(context)
        if not context.cap_keys:
            return
        placed, placed_without_caps = (
            context.items.iloc[lists.items.values[lists.sources == PINNED]]
            for lists in map(context.visitors_list, (True, False))
        )
        for key, pin in self.choices().items():
            is_lost = matches(pin, placed_without_caps).any() and not matches(pin, placed).any()
            if is_lost and is_in_force(pin, context.date):
                yield (
                    f"{context.section}.{key} ({pin.subject}) has no effect: with the other pins "
                    f"it contradicts {context.cap_keys}, and caps win."
                )


@dataclass(frozen=True)
class _PinPlacer(Placer):
    # For each rank, in the order of placing, a mask of the items that may take it.
    eligible: dict[int, Array]
    ranking: Array
    fallback_scores: Array

    def place(self, draft: Draft, pools: Sequence[Pool]) -> None:
        """Gives each rank to the user's best eligible candidate, or else to the fallback's best."""
        for rank, eligible in self.eligible.items():
            one_more = draft.lengths + 1
            for pool in reversed(pools):
                draft.add_from_pool(pool, eligible, one_more, PINNED, rank)
            ranking = self.ranking[eligible[self.ranking]]
            draft.add_from_ranking(ranking, self.fallback_scores, one_more, PINNED, rank)
