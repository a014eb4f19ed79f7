"""Makes lists that keep the caps and hold the pins and new items, from what a chain has left."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numba import njit

from evenhand.catalogue import Catalogue
from evenhand.config.merchandising import Pin
from evenhand.config.training import Rules
from evenhand.ragged import Array, Ragged
from evenhand.recipes.listed import NO_CANDIDATE, Listed, source_of
from evenhand.recipes.merchandising.boosts import boost_factors
from evenhand.recipes.merchandising.caps import Caps, has_room
from evenhand.recipes.merchandising.new_items import Newcomers
from evenhand.recipes.rules import Rulebook, matches
from evenhand.rerank.chain import Candidates
from evenhand.rerank.pool import Pool
from evenhand.spark.blocks import Block
from evenhand.tables import FROM_MODEL, NEW, PINNED

# What an entry has in place of a rank, if no pin chose it.
ANYWHERE, AT_THE_END = 0, -1


class Pins(NamedTuple):
    """Pins in the order in which they choose their items, in a form that Numba accepts."""

    ranks: Array
    # Pins × items: which items each may place. `queues` has the same, in the fallback's order.
    wanted: Array
    queues: Ragged

    @staticmethod
    def of(pins: Sequence[Pin], catalogue: Catalogue, ranking: Array) -> "Pins":
        # A pin of one item has no second choice, so no other pin may take its room.
        pins = sorted(pins, key=lambda pin: (pin.item is None, pin.rank))
        wanted = np.array([matches(pin, catalogue.items) for pin in pins], bool)
        wanted = wanted.reshape(len(pins), catalogue.size)
        queues = Ragged.from_rows(ranking[own[ranking]] for own in wanted)
        return Pins(np.array([pin.rank for pin in pins], np.int64), wanted, queues)


class Arranger:
    """The caps and pins of some rules, worked out for one catalogue and ready for any block."""

    def __init__(
        self, rules: Rules, catalogue: Catalogue, k: int, candidates: Candidates | None = None
    ) -> None:
        """New items get their places only if there are all users' `candidates` to share among."""
        catalogue = catalogue.widened
        self.k, self.rulebook = k, Rulebook(rules, catalogue)
        self.shares = catalogue.shares(rules.fallback) * boost_factors(rules.boost, catalogue)
        ranking = np.argsort(-self.shares, kind="stable").astype(np.int32)
        ranking = ranking[self.rulebook.allowed[ranking]]
        self.caps, self.pins = Caps.of(rules, catalogue), Pins.of(rules.pin, catalogue, ranking)
        self.fillers = ranking[(catalogue.pop[ranking] > 0) & (rules.fallback != "none")]
        self.filler_source = source_of(rules.fallback)
        self.newcomers = None
        if rules.new_items and candidates:
            self.newcomers = Newcomers.of(self.rulebook, catalogue, candidates)

    def __call__(self, pools: Sequence[Pool]) -> Listed:
        """The lists, from the pool before a chain and the pools after each of its steps.

        The last step's order counts. Where a cap leaves a gap that its pool cannot fill, the pool
        before it does, and in the end the fallback.
        """
        offers = reduce(Pool.followed_by, reversed(pools))
        proposed, barred = offers.items.lengths, self.rulebook.exclusions(offers.block)
        if self.newcomers:
            offers = offers.followed_by(self.newcomers.offers(offers.block))
        choices = offers.items, proposed, self.pins, self.fillers
        limits = self.caps, barred.seen, barred.out_of_area
        held, places, ranks = _choose(choices, limits, self.k, self.rulebook.rules.new_items)
        order = _display_order(held, ranks)
        held, places, ranks = (np.take_along_axis(x, order, 1) for x in (held, places, ranks))
        sources = np.where(places == NO_CANDIDATE, self.filler_source, FROM_MODEL)
        sources[ranks > 0], sources[ranks == AT_THE_END] = PINNED, NEW
        present = held >= 0
        items = Ragged.from_padded(held, present)
        return Listed.of(items, sources[present], offers, places[present], self.shares)


def for_visitors(rules: Rules, catalogue: Catalogue, k: int) -> Listed:
    """The one list of people who are not in the log: the fallback's, within the rules."""
    if rules.fallback == "none":
        rules = rules.model_copy(update={"fallback": "popular"})
    if not rules.arranges:
        # This spares a run without such rules the compiling of `_choose`.
        ranking = catalogue.ranking(rules.fallback)
        top = ranking[Rulebook(rules, catalogue).allowed[ranking]][:k]
        sources, shares = (
            np.full(len(top), source_of(rules.fallback)),
            catalogue.shares(rules.fallback),
        )
        return Listed(
            Ragged.from_rows([top]), sources, shares[top], np.full(len(top), NO_CANDIDATE)
        )
    nothing = dict.fromkeys(("history", "also_seen", "items", "scores"), Ragged.from_rows([[]]))
    visitor = Block.of({**nothing, "depth": np.zeros(1, np.int32)})
    return Arranger(rules, catalogue, k)([Pool.of(visitor)])


@njit(cache=True)
def _choose(
    choices: tuple[Ragged, Array, Pins, Array], limits: tuple[Caps, Ragged, Array], k: int, new: int
) -> tuple[Array, Array, Array]:
    """Chooses each user's items: for the pins first, then `new` ones, the model's, and fillers.

    A row of the offers has as many of the model's items as it `proposed`, and then new items. The
    result is three users × k matrices: the items, with -1 where a list is short; their places
    among the offers; and the ranks that they are pinned to.
    """
    (offers, proposed, pins, fillers), (caps, seen, outside) = choices, limits
    users, anything = len(offers.offsets) - 1, np.ones(outside.shape[1], np.bool_)
    items, places = np.full((users, k), -1, np.int32), np.full((users, k), NO_CANDIDATE)
    ranks, closed = np.full((users, k), ANYWHERE), ~anything
    for user in range(users):
        held, first = items[user], offers.offsets[user]
        first_new = first + proposed[user]
        own, fresh = (
            offers.values[first:first_new],
            offers.values[first_new : offers.offsets[user + 1]],
        )
        barred = seen.values[seen.offsets[user] : seen.offsets[user + 1]]
        if len(outside):
            closed[:] = outside[user]
        closed[barred] = True
        count = 0
        for pin in range(len(pins.ranks)):
            wanted, before = pins.wanted[pin], count
            queue = pins.queues.values[pins.queues.offsets[pin] : pins.queues.offsets[pin + 1]]
            count = _take(own, first, wanted, closed, caps, held, places[user], count, before + 1)
            count = _take(queue, -1, wanted, closed, caps, held, places[user], count, before + 1)
            ranks[user, before:count] = pins.ranks[pin]
        before = count
        count = _take(
            fresh, first_new, anything, closed, caps, held, places[user], count, count + new
        )
        ranks[user, before:count] = AT_THE_END
        count = _take(own, first, anything, closed, caps, held, places[user], count, k)
        count = _take(fillers, -1, anything, closed, caps, held, places[user], count, k)
        closed[barred] = False
        closed[held[:count]] = False
    return items, places, ranks


@njit(cache=True)
def _take(
    queue: Array,
    first_place: int,
    wanted: Array,
    closed: Array,
    caps: Caps,
    held: Array,
    places: Array,
    count: int,
    goal: int,
) -> int:
    """Adds items of the queue to the `count` that are held, up to `goal`, and counts them again.

    `first_place` is where the queue begins among the offers, or -1 if it is no part of them.
    """
    for at in range(len(queue)):
        if count >= min(goal, len(held)):
            break
        item = queue[at]
        if wanted[item] and not closed[item] and has_room(caps, held[:count], item):
            held[count], closed[item] = item, True
            if first_place >= 0:
                places[count] = first_place + at
            count += 1
    return count


@njit(cache=True)
def _display_order(held: Array, ranks: Array) -> Array:
    """For each list, the columns of its entries from the top down.

    Pins stand at their ranks, or at the end of a list that is shorter than that.
    """
    order = np.empty(held.shape, np.int64)
    for user in range(len(held)):
        pins, count = np.count_nonzero(ranks[user] > 0), np.count_nonzero(held[user] >= 0)
        new = np.count_nonzero(ranks[user] == AT_THE_END)
        by_rank, placed = np.argsort(ranks[user, :pins]), 0
        # New items were chosen right after the pins, and are shown after all the others.
        others = np.roll(np.arange(pins, count), -new)
        order[user] = np.arange(held.shape[1])
        for position in range(count):
            is_rest_placed = position - placed == len(others)
            if placed < pins and (is_rest_placed or ranks[user, by_rank[placed]] == position + 1):
                order[user, position] = by_rank[placed]
                placed += 1
            else:
                order[user, position] = others[position - placed]
    return order
