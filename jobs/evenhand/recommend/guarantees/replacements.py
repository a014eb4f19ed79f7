"""Lists whose entries can be replaced one at a time, within the caps and FA*IR's table.

A *slot* is a place on a list, from 0. An *option* is an index into the flat array of all users'
options. Every replacement is tested before it is made, so the rules hold throughout.
"""

from typing import NamedTuple

import numpy as np

from evenhand.dataset.catalogue import Catalogue
from evenhand.deferred import njit
from evenhand.recommend.guarantees.bounds import FIRST_PLACE, rank_weights
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import active_steps
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rules.draft import Caps, has_room
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tables import NEW, PINNED


class ListLimits(NamedTuple):
    """What each list must keep to while its entries are replaced."""

    caps: Caps
    has_caps: bool
    # FA*IR's groups × items, and how many of each group a list must hold by each slot.
    protected: Array
    minimums: Array
    max_replaced: int
    # Whether some guarantee is weighted by rank. A slot's score then counts by its discount, and
    # an entry that stays on its list stays in its slot. Otherwise every discount is 1.
    by_rank: bool
    discounts: Array
    # Each slot's exposure by rank.
    weights: Array

    @staticmethod
    def of(recipe: Recipe, catalogue: Catalogue, max_replaced: int) -> "ListLimits":
        catalogue, k = catalogue.with_untrained, recipe.k
        caps, weights = recipe.rules.caps(catalogue), rank_weights(k)
        steps = [step for step in active_steps(recipe.rerank) if isinstance(step, Fair)]
        protected = [np.empty((0, catalogue.size), bool), *(x.members(catalogue) for x in steps)]
        minimums = [np.empty((k, 0), np.int64), *(step.table(k)[:k] for step in steps)]
        by_rank = any(each.by == "rank" for each in recipe.guarantees.exposure)
        return ListLimits(
            caps=caps,
            has_caps=bool(len(caps.limits) or caps.max_twins),
            protected=np.vstack(protected),
            minimums=np.ascontiguousarray(np.hstack(minimums)),
            max_replaced=max_replaced,
            by_rank=by_rank,
            discounts=weights / FIRST_PLACE if by_rank else np.ones(k),
            weights=weights,
        )


class Options(NamedTuple):
    """Some users' options, as the auction values them."""

    # The first of each user's are their list as the rules left it: its *original* entries.
    items: Ragged
    # Each option's score, or infinity for an entry that must stay: a pin or a new item. The chain
    # and the rules have chosen the original entries, so none counts as worse than another option.
    values: Array
    # The length of each list.
    lengths: Array

    @staticmethod
    def of(drafts: Block) -> "Options":
        """Reads a block of `tables.LISTS` with the columns of `options.SCHEMA`."""
        items, sources = drafts.ragged("options").copied(np.int32), drafts.ragged("sources")
        values = drafts.ragged("option_scores").values.astype(np.float32)
        originals = items.offsets[sources.owners()] + sources.positions()
        values[originals[np.isin(sources.values, (PINNED, NEW))]] = np.inf
        options = Options(items, values, sources.lengths)
        _make_originals_best(options)
        return options


@njit(cache=True)
def _make_originals_best(options: Options) -> None:
    """Raises the originals' values to the lowest of a list by score alone, and lowers the others'.

    Where the list is the model's own, nothing changes.
    """
    for user, length in enumerate(options.lengths):
        values = options.values[options.items.offsets[user] : options.items.offsets[user + 1]]
        if 0 < length < len(values) and values[length:].max() > values[:length].min():
            lowest = np.sort(values)[-length]
            for at in range(len(values)):
                values[at] = max(values[at], lowest) if at < length else min(values[at], lowest)


class Slots(NamedTuple):
    """What stands in each slot at present, as users × k. A short list's last slots are unused."""

    options: Array
    items: Array
    values: Array
    # For each user, how many of the entries are not original.
    replaced: Array

    @staticmethod
    def of(options: Options, k: int) -> "Slots":
        """Returns the slots with their original entries."""
        is_used = np.arange(k) < options.lengths[:, None]
        chosen = np.where(is_used, options.items.offsets[:-1, None] + np.arange(k), 0)
        items, values = np.zeros(chosen.shape, np.int32), np.zeros(chosen.shape, np.float32)
        listed = chosen[is_used]
        items[is_used], values[is_used] = options.items.values[listed], options.values[listed]
        return Slots(chosen, items, values, np.zeros(len(chosen), np.int64))


@njit(cache=True, inline="always")
def may_replace(
    options: Options, slots: Slots, limits: ListLimits, user: int, slot: int, option: int
) -> bool:
    """Whether an option that is not on the user's list may take this slot."""
    first, length = options.items.offsets[user], options.lengths[user]
    incoming, outgoing = options.items.values[option], slots.items[user, slot]
    if option - first < length:
        allowed = option - first == slot or not limits.by_rank
    else:
        is_original = slots.options[user, slot] - first < length
        allowed = slots.replaced[user] + is_original <= limits.max_replaced
    allowed = allowed and keeps_table(slots, limits, user, slot, length, incoming)
    if allowed and limits.has_caps:
        # For the moment, the last entry stands in for the one that would go.
        slots.items[user, slot] = slots.items[user, length - 1]
        allowed = has_room(limits.caps, slots.items[user, : length - 1], incoming)
        slots.items[user, slot] = outgoing
    return allowed


@njit(cache=True, inline="always")
def keeps_table(
    slots: Slots, limits: ListLimits, user: int, slot: int, until: int, incoming: int
) -> bool:
    """Whether the first `until` slots keep FA*IR's table if this item takes `slot`."""
    keeps = True
    for group in range(len(limits.protected)):
        if (
            limits.protected[group, slots.items[user, slot]]
            and not limits.protected[group, incoming]
        ):
            count = 0
            for at in range(until):
                count += limits.protected[group, slots.items[user, at]]
                keeps &= at < slot or count > limits.minimums[at, group]
    return keeps
