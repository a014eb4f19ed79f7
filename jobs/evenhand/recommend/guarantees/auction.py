"""Meets a shard's bounds at the least loss of score, by an auction (Bertsekas, 1988).

Each group has a price, which is added to the score of each of its listed items. A group below its
floor raises its price until enough users would rather list its items, and takes those users' slots.
That can leave another group short, which bids in its turn. A group above its ceiling lowers its
price in the same way. A bid goes a little further than it must, by a *step*, so that two groups
cannot take one slot from each other for ever.

Prices alone would leave ties. Here the lists are changed as the prices move, so when no group has
to bid, the bounds hold exactly. With floors on one column that is the optimum, up to the step.
Where guarantees overlap, one can leave another with more than it paid for, so prices are then
lowered again, and the auction is repeated. `certificate.py` says how near the optimum it came.
"""

import heapq
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from evenhand.deferred import njit
from evenhand.recommend.guarantees.bounds import (
    BY_RANK,
    FIRST_PLACE,
    NO_CEILING,
    PLACES,
    Bounds,
    Prices,
    count_exposure,
)
from evenhand.recommend.guarantees.certificate import best_value_at
from evenhand.recommend.guarantees.first_prices import estimate_prices
from evenhand.recommend.guarantees.replacements import (
    ListLimits,
    Options,
    Slots,
    keeps_table,
    may_replace,
)
from evenhand.spark.ragged import Array, Ragged

# The first step, as a share of the mean listed score.
FIRST_STEP = 2e-4
# A shard that misses its bounds by more places than this is *crowded*. Small steps would take
# minutes there, so it gets this first step and one auction. If it has only floors, that starts from
# estimated prices.
CROWDED_PLACES, CROWDED_FIRST_STEP = 25_000, 1e-2
# The step grows after so many rounds of bids in which the shortfall has not fallen to this share.
ROUNDS_PER_STEP, ENOUGH_PROGRESS, STEP_GROWTH = 5, 0.8, 3
# Once the step is this many times the range of all scores, those no longer hold a bid back. If so
# many further rounds then bring no progress, the bounds are taken to conflict.
LARGEST_STEP, LAST_ROUNDS = 10, 30
# The last few items to be covered push out one another, which takes many bids but is no reason for
# a larger step. So a round lets them make up to so many.
COVERAGE_BIDS_PER_ROUND = 5_000
# A bid first looks at the options within this share of its price, and then so many times as far.
FIRST_REACH, REACH_GROWTH = 0.01, 4
# The auction is repeated until its gap is below this share, but at most so many times.
GOOD_GAP, MAX_AUCTIONS = 5e-4, 5

# Spares a function that allocates nothing from counting the references to each array of its
# arguments. That halves a large auction's time, and Numba has no public switch for it.
NO_REFERENCE_COUNTS: dict[str, Any] = {"_nrt": False}


@dataclass(frozen=True)
class Solution:
    """A shard's lists, and the prices that show how good they are.

    Attributes:
        chosen: Each user's options, in display order.
        value: The sum of their values, without those that must stay.
        prices: The prices that gave the best bound.
        is_contested: Whether groups were still taking slots from each other when it gave up. If a
            bound is missed without that, nothing more could be done for it.
    """

    chosen: Ragged
    value: float
    prices: Prices
    is_contested: bool


def solve(options: Options, limits: ListLimits, bounds: Bounds) -> Solution:
    """Returns the lists with the highest value that it finds within the limits and the bounds."""
    auction = _Auction(options, limits, bounds)
    # At prices of 0 the original lists are the best, which is a first bound.
    prices, upper_bound = auction.prices(), auction.value()
    has_only_floors = auction.has_only_separate_floors()
    if auction.is_crowded and has_only_floors:
        auction.start_at(estimate_prices(options, limits.max_replaced, bounds, auction.mean / 10))
    holds, is_contested = auction.run()
    best = auction.state()
    auctions = 1 if auction.is_crowded or has_only_floors else MAX_AUCTIONS
    for number in range(1, auctions + 1):
        if not holds:
            break
        if auction.value() > best.value:
            best = auction.state()
        tried = auction.prices()
        bound = best_value_at(options, limits, bounds.bonuses(tried)) - bounds.least_bonus(tried)
        if bound < upper_bound:
            prices, upper_bound = tried, bound
        if upper_bound - best.value <= GOOD_GAP * auction.size or number == auctions:
            break
        auction.lower_needless_prices()
        holds, _ = auction.run()

    _sort_lists(options, best.slots, limits, auction.market._replace(exposure=best.exposure))
    is_used = np.arange(len(limits.weights)) < options.lengths[:, None]
    chosen = Ragged.from_padded(best.slots.options, is_used)
    return Solution(chosen, best.value, prices, is_contested)


class _State(NamedTuple):
    slots: Slots
    exposure: Array
    value: float


class Market(NamedTuple):
    """The groups, their prices, and the indices that a bid needs.

    After the bounds' groups comes one for each item, which holds that item if it counts towards
    coverage. A *membership* is an index into `members.values`.
    """

    members: Ragged
    group_of_membership: Array
    memberships_of_item: Ragged
    by_rank: Array
    floors: Array
    ceilings: Array
    exposure: Array
    prices: Array
    # For each item, the sum of its groups' prices, in the columns `PLACES` and `BY_RANK`.
    bonuses: Array
    # For each item, the last of its groups that has bid.
    last_bidder: Array
    # Its one cell has the item that the last replacement took off a list.
    last_outgoing: Array

    user_of_option: Array
    options_of_item: Ragged
    # For each option, where it is in `options_of_item.values`. `is_listed` is in that order.
    positions: Array
    is_listed: Array
    # For each option of each group, the *level* that the group's price must reach for the option to
    # join its list; or for a listed one to leave it, with the sign turned. Bids by others only
    # raise a level, so it is worked out again only when it is the lowest. A membership's options
    # begin at its `level_starts`.
    levels: Array
    level_starts: Array


class _Auction:
    """The present lists and prices of one shard."""

    def __init__(self, options: Options, limits: ListLimits, bounds: Bounds) -> None:
        self.options, self.limits, self.bounds = options, limits, bounds
        self.slots = Slots.of(options, len(limits.weights))
        self.is_used = np.arange(len(limits.weights)) < options.lengths[:, None]
        self.is_free = self.is_used & np.isfinite(self.slots.values)
        self.market = _market(options, bounds, Ragged.from_padded(self.slots.options, self.is_used))
        self.first_item_group = len(bounds.floors)
        # The highest price that coverage has paid for an item.
        self.coverage_price = 0.0

        # The size of the lists' value, by which steps and gaps are measured.
        self.size = float((np.abs(self.slots.values) * limits.discounts)[self.is_free].sum()) or 1.0
        self.mean = self.size / max(int(self.is_free.sum()), 1)
        self.is_crowded = self._missing() > CROWDED_PLACES
        self.first_step = self.mean * (CROWDED_FIRST_STEP if self.is_crowded else FIRST_STEP)
        finite = np.abs(options.values[np.isfinite(options.values)])
        self.largest_step = LARGEST_STEP * max(2 * float(finite.max(initial=0)), self.first_step)

    def start_at(self, prices: Array) -> None:
        """Sets the prices of the bounds' groups, before any has bid."""
        self.market.prices[: self.first_item_group] = prices
        self.market.bonuses[:] = self.bounds.bonuses(self.prices())

    def run(self) -> tuple[bool, bool]:
        """Lets groups bid. Returns whether the bounds hold, and whether a miss was contested."""
        state = self.options, self.slots, self.limits, self.market
        item_levels = np.full(len(self.market.floors), -np.inf)
        most_bids = min(self.bounds.min_covered, COVERAGE_BIDS_PER_ROUND)
        step, rounds, idle_rounds, rounds_since_progress = self.first_step, 0, 0, 0
        least_missing = missing_before = self._missing()
        while missing := self._missing():
            rounds_since_progress = 0 if missing < least_missing else rounds_since_progress + 1
            least_missing, rounds = min(missing, least_missing), rounds + 1
            if rounds % ROUNDS_PER_STEP == 0:
                if missing > ENOUGH_PROGRESS * missing_before and step < self.largest_step:
                    step, rounds_since_progress = step * STEP_GROWTH, 0
                missing_before = missing
            # A bid that fails forgets its levels, so a second idle round has looked at everything.
            if idle_rounds == 2 or rounds_since_progress > LAST_ROUNDS:
                return False, idle_rounds < 2

            has_moved = _bid_for_bounds(*state, self.first_item_group, step)
            if (uncovered := self._uncovered()) > 0:
                terms = uncovered, most_bids, self.coverage_price, step
                bids_won, self.coverage_price = _bid_for_coverage(
                    *state, self.first_item_group, item_levels, *terms
                )
                has_moved |= bids_won > 0
            idle_rounds = 0 if has_moved else idle_rounds + 1
        return True, False

    def has_only_separate_floors(self) -> bool:
        """Whether no bid can give a group more than it paid for, so that one auction is enough."""
        bounds, overlaps = self.bounds, self.market.memberships_of_item.lengths > 1
        return not (overlaps.any() or bounds.by_rank.any() or (bounds.ceilings < NO_CEILING).any())

    def lower_needless_prices(self) -> None:
        """Has groups give back what they have beyond their bounds, and users choose again."""
        market = self.market
        needed = market.floors.copy()
        covered = self.first_item_group + np.flatnonzero(market.exposure[self.first_item_group :])
        cheapest_first = covered[np.argsort(market.prices[covered], kind="stable")]
        needed[cheapest_first[: self.bounds.min_covered]] = 1
        market.levels[:] = -np.inf
        _give_back(self.options, self.slots, self.limits, market, needed)
        _take_better_options(self.options, self.slots, self.limits, market, self.first_step)
        market.levels[:], self.coverage_price = -np.inf, 0.0

    def value(self) -> float:
        return float((self.slots.values * self.limits.discounts)[self.is_free].sum())

    def state(self) -> _State:
        return _State(deepcopy(self.slots), self.market.exposure.copy(), self.value())

    def prices(self) -> Prices:
        of_groups, of_items = np.split(self.market.prices, [self.first_item_group])
        if not self.bounds.min_covered:
            return Prices(of_groups.copy(), np.zeros(len(self.bounds.coverable)))
        # An item that is on no list would have cost at least the price of coverage. What a listed
        # one has paid beyond that is only the step.
        is_covered = self.market.exposure[self.first_item_group :] > 0
        dearest = self.coverage_price or of_items[is_covered].max(initial=0)
        of_items = np.where(is_covered, of_items.clip(max=dearest), dearest) * self.bounds.coverable
        # A price must have the sign of a bound that exists, or it proves nothing.
        return Prices(of_groups.copy(), np.maximum(of_items, 0))

    def _uncovered(self) -> int:
        covered = int(np.count_nonzero(self.market.exposure[self.first_item_group :]))
        return max(self.bounds.min_covered - covered, 0)

    def _missing(self) -> float:
        """Returns by how many places the bounds are missed, all together."""
        bounds, exposure = self.bounds, self.market.exposure[: self.first_item_group]
        outside = np.maximum(bounds.floors - exposure, exposure - bounds.ceilings).clip(min=0)
        return float((outside / bounds.place).sum() + self._uncovered())


def _market(options: Options, bounds: Bounds, listed: Ragged) -> Market:
    """Returns the market at prices of 0, given the options that are on each list."""
    items = len(bounds.coverable)
    single_items = sparse.diags_array(bounds.coverable, dtype=np.int64, format="csr")
    single_items.eliminate_zeros()
    matrix = sparse.vstack([bounds.members, single_items[: items if bounds.min_covered else 0]])
    matrix = matrix.tocsr()
    members = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
    added = (0, members.size - len(bounds.floors))
    by_rank = np.pad(bounds.by_rank, added)

    options_of_item, positions = _by_item(options.items.values, items)
    is_listed = np.zeros(len(positions), bool)
    is_listed[positions[listed.values]] = True
    by_item = count_exposure(listed.with_values(options.items.values[listed.values]), items)
    level_starts = np.append(0, np.cumsum(options_of_item.lengths[members.values]))
    return Market(
        members=members,
        group_of_membership=members.owners(),
        memberships_of_item=_by_item(members.values, items)[0],
        by_rank=by_rank,
        floors=np.pad(bounds.floors, added),
        ceilings=np.pad(bounds.ceilings, added, constant_values=NO_CEILING),
        exposure=np.where(by_rank, matrix @ by_item[BY_RANK], matrix @ by_item[PLACES]),
        prices=np.zeros(members.size),
        bonuses=np.zeros((items, 2)),
        last_bidder=np.full(items, -1, np.int32),
        last_outgoing=np.zeros(1, np.int64),
        user_of_option=np.repeat(np.arange(listed.size, dtype=np.int32), options.items.lengths),
        options_of_item=options_of_item,
        positions=positions,
        is_listed=is_listed,
        levels=np.full(level_starts[-1], -np.inf, np.float32),
        level_starts=level_starts,
    )


@njit(cache=True)
def _by_item(items: Array, count: int) -> tuple[Ragged, Array]:
    """Returns where each item occurs in `items`, and the place of each index in that result."""
    offsets = np.zeros(count + 1, np.int64)
    for item in items:
        offsets[item + 1] += 1
    for item in range(count):
        offsets[item + 1] += offsets[item]
    ends = offsets[:-1].copy()
    indices, positions = np.empty(len(items), np.int32), np.empty(len(items), np.int32)
    for index, item in enumerate(items):
        indices[ends[item]], positions[index] = index, ends[item]
        ends[item] += 1
    return Ragged(offsets, indices), positions


# Rounds of bids


@njit(cache=True)
def _bid_for_bounds(
    options: Options, slots: Slots, limits: ListLimits, market: Market, groups: int, step: float
) -> bool:
    """Has each of the first `groups` that is outside its bounds bid. Returns whether any won."""
    has_moved = False
    for group in range(groups):
        exposure = market.exposure[group]
        sign = 1 if exposure < market.floors[group] else -1
        wanted = max(market.floors[group] - exposure, exposure - market.ceilings[group])
        if wanted <= 0:
            continue
        won, last, following = _bid(options, slots, limits, market, group, sign, wanted, np.inf)
        if won:
            has_moved = True
            level = (last + following) / 2 if last < following < np.inf else last
            _set_price(market, group, sign * (level + step))
        if won < wanted:
            _forget_levels(market, group)
    return has_moved


@njit(cache=True)
def _bid_for_coverage(
    options: Options,
    slots: Slots,
    limits: ListLimits,
    market: Market,
    first_group: int,
    item_levels: Array,
    wanted: int,
    most_bids: int,
    price: float,
    step: float,
) -> tuple[int, float]:
    """Has the `wanted` cheapest of the unlisted items bid for one place each.

    None pays more than the dearest of them asked at the start, which is the new `price` of
    coverage. A winner may push out another item's only entry, so this is repeated, until enough
    items are listed or `most_bids` were made. Returns how many bids won, and that price.
    """
    groups = range(first_group, len(market.floors))
    heap = [(item_levels[group], group) for group in groups if market.exposure[group] == 0]
    heapq.heapify(heap)
    bids, bids_won = 0, 0
    while heap and wanted and bids < most_bids:
        bidders: list[int] = []
        while heap and len(bidders) < wanted:
            group = heapq.heappop(heap)[1]
            level = _bid(options, slots, limits, market, group, 1, 0, np.inf)[2]
            item_levels[group] = level
            if level == np.inf:
                _forget_levels(market, group)
            elif heap and level > heap[0][0]:
                heapq.heappush(heap, (level, group))
            else:
                bidders.append(group)
                price = max(price, level)

        bids += len(bidders)
        for group in bidders:
            won, last, following = _bid(options, slots, limits, market, group, 1, 1, price + step)
            unlisted = group
            if won:
                bids_won += 1
                _set_price(market, group, max(last, min((last + following) / 2, price)) + step)
                unlisted = first_group + market.last_outgoing[0]
            is_coverable = market.members.offsets[unlisted] < market.members.offsets[unlisted + 1]
            if is_coverable and market.exposure[unlisted] == 0:
                heapq.heappush(heap, (-np.inf, unlisted))
            else:
                wanted -= 1
    return bids_won, price


@njit(cache=True)
def _give_back(
    options: Options, slots: Slots, limits: ListLimits, market: Market, floors: Array
) -> None:
    """Moves each price towards 0, for as long as its group is inside the bound that it pays for."""
    for group, price in enumerate(market.prices):
        sign = -1 if price > 0 else 1
        bound = floors[group] if price > 0 else market.ceilings[group]
        spare = sign * (bound - market.exposure[group])
        # By rank, a place can weigh more than is spare, and giving it back would start a new bid.
        if market.by_rank[group]:
            spare -= FIRST_PLACE - 1
        if price != 0 and spare > 0:
            won, last, following = _bid(options, slots, limits, market, group, sign, spare, 0.0)
            _set_price(
                market, group, sign * min((last + following) / 2, 0) if won >= spare else 0.0
            )


@njit(cache=True)
def _take_better_options(
    options: Options, slots: Slots, limits: ListLimits, market: Market, step: float
) -> None:
    """Lets each user make the replacements that gain more than a step at the present prices."""
    for user, length in enumerate(options.lengths):
        for option in range(options.items.offsets[user], options.items.offsets[user + 1]):
            item, value = options.items.values[option], options.values[option]
            best_gain, best_slot = step, -1
            for slot in range(length - 1, -1, -1):
                gain = _gain(slots, limits, market, user, slot, item, value)
                if not gain > best_gain or market.is_listed[market.positions[option]]:
                    continue
                if may_replace(options, slots, limits, user, slot, option):
                    best_gain, best_slot = gain, slot
            if best_slot >= 0:
                _replace(options, slots, limits, market, user, best_slot, option)


# One bid


@njit(cache=True)
def _bid(
    options: Options,
    slots: Slots,
    limits: ListLimits,
    market: Market,
    group: int,
    sign: int,
    wanted: int,
    limit: float,
) -> tuple[int, float, float]:
    """Makes the cheapest replacements that move a group's exposure by up to `wanted`.

    `sign` is 1 to raise the exposure and -1 to lower it. Levels are prices times that sign, and no
    replacement is made above the level `limit`. The caller then sets the price.

    Returns:
        The exposure won or shed, the level of the last replacement, and that of the next cheapest.
    """
    won, present = 0, sign * market.prices[group]
    last, reach = present, FIRST_REACH * abs(present)
    # Most options are far too dear to matter, so only those within `reach` are put in order.
    while True:
        heap, lowest_beyond = _options_up_to(market, group, sign, present + reach)
        while heap:
            _, position, cell = heapq.heappop(heap)
            option = int(market.options_of_item.values[position])
            user = int(market.user_of_option[option])
            if sign > 0:
                loss, slot = _cheapest_slot(options, slots, limits, market, group, user, option)
            else:
                loss, slot, option = _best_successor(
                    options, slots, limits, market, group, user, option
                )
            level = market.levels[cell] = present + loss
            if loss > reach:
                lowest_beyond = min(lowest_beyond, level)
            elif heap and level > heap[0][0]:
                heapq.heappush(heap, (level, position, cell))
            elif won >= wanted or level > limit:
                return won, last, level
            else:
                _replace(options, slots, limits, market, user, slot, option)
                won += limits.weights[slot] if market.by_rank[group] else 1
                last = max(last, level)
        if lowest_beyond == np.inf:
            return won, last, np.inf
        reach = max(REACH_GROWTH * reach, 2 * (lowest_beyond - present), 1e-30)


@njit(cache=True)
def _options_up_to(
    market: Market, group: int, sign: int, highest: float
) -> tuple[list[tuple[float, int, int]], float]:
    """Returns a heap of a bidder's options up to a level, and the lowest level of its others.

    An entry of the heap is a level, the option's position, and its cell in `market.levels`.
    """
    heap, lowest_beyond = [(0.0, 0, 0) for _ in range(0)], np.inf
    levels, is_listed, offsets = market.levels, market.is_listed, market.options_of_item.offsets
    for membership in range(market.members.offsets[group], market.members.offsets[group + 1]):
        item = market.members.values[membership]
        market.last_bidder[item] = group
        shift = market.level_starts[membership] - offsets[item]
        for position in range(offsets[item], offsets[item + 1]):
            if is_listed[position] == (sign < 0):
                level = float(levels[position + shift])
                if level <= highest:
                    heap.append((level, position, position + shift))
                else:
                    lowest_beyond = min(lowest_beyond, level)
    heapq.heapify(heap)
    return heap, lowest_beyond


@njit(cache=True, **NO_REFERENCE_COUNTS)
def _cheapest_slot(
    options: Options,
    slots: Slots,
    limits: ListLimits,
    market: Market,
    group: int,
    user: int,
    option: int,
) -> tuple[float, int]:
    """Returns the least loss, for a unit of exposure, at which an option can join, and its slot."""
    item, value = options.items.values[option], options.values[option]
    least, cheapest = np.inf, -1
    for slot in range(options.lengths[user] - 1, -1, -1):
        loss = -_gain(slots, limits, market, user, slot, item, value)
        if market.by_rank[group]:
            loss /= limits.discounts[slot]
        if not loss < least or market.last_bidder[slots.items[user, slot]] == group:
            continue
        if may_replace(options, slots, limits, user, slot, option):
            least, cheapest = loss, slot
    return least, cheapest


@njit(cache=True, **NO_REFERENCE_COUNTS)
def _best_successor(
    options: Options,
    slots: Slots,
    limits: ListLimits,
    market: Market,
    group: int,
    user: int,
    listed: int,
) -> tuple[float, int, int]:
    """Returns the least such loss at which a listed option can leave, its slot and successor."""
    slot = 0
    while slots.options[user, slot] != listed:
        slot += 1
    least, successor = np.inf, -1
    for option in range(options.items.offsets[user], options.items.offsets[user + 1]):
        item = options.items.values[option]
        loss = -_gain(slots, limits, market, user, slot, item, options.values[option])
        if loss < least and market.last_bidder[item] != group:
            is_listed = market.is_listed[market.positions[option]]
            if not is_listed and may_replace(options, slots, limits, user, slot, option):
                least, successor = loss, option
    return least / limits.discounts[slot] if market.by_rank[group] else least, slot, successor


@njit(cache=True, inline="always")
def _gain(
    slots: Slots, limits: ListLimits, market: Market, user: int, slot: int, item: int, value: float
) -> float:
    """Returns what the user gains, at the present prices, if an item of this value takes the slot.

    That is -inf or NaN if the slot's entry must stay, and no comparison prefers either.
    """
    outgoing = slots.items[user, slot]
    by_rank = market.bonuses[item, BY_RANK] - market.bonuses[outgoing, BY_RANK]
    by_places = market.bonuses[item, PLACES] - market.bonuses[outgoing, PLACES]
    return limits.discounts[slot] * (float(value) - slots.values[user, slot] + by_rank) + by_places


@njit(cache=True, **NO_REFERENCE_COUNTS)
def _replace(
    options: Options,
    slots: Slots,
    limits: ListLimits,
    market: Market,
    user: int,
    slot: int,
    incoming: int,
) -> None:
    first_new = options.items.offsets[user] + options.lengths[user]
    for option, change in ((slots.options[user, slot], -1), (incoming, 1)):
        item, position = options.items.values[option], market.positions[option]
        market.is_listed[position] = change > 0
        slots.replaced[user] += change * (option >= first_new)
        offsets, memberships = market.memberships_of_item
        for at in range(offsets[item], offsets[item + 1]):
            group = market.group_of_membership[memberships[at]]
            market.exposure[group] += change * (
                limits.weights[slot] if market.by_rank[group] else 1
            )
            among_its_items = position - market.options_of_item.offsets[item]
            market.levels[market.level_starts[memberships[at]] + among_its_items] = -np.inf
    market.last_outgoing[0] = slots.items[user, slot]
    slots.options[user, slot], slots.items[user, slot] = incoming, options.items.values[incoming]
    slots.values[user, slot] = options.values[incoming]


@njit(cache=True)
def _set_price(market: Market, group: int, price: float) -> None:
    column = BY_RANK if market.by_rank[group] else PLACES
    for membership in range(market.members.offsets[group], market.members.offsets[group + 1]):
        market.bonuses[market.members.values[membership], column] += price - market.prices[group]
    market.prices[group] = price


@njit(cache=True)
def _forget_levels(market: Market, group: int) -> None:
    """Has the group's next bid work out all its levels again, as a rule may since allow more."""
    offsets, starts = market.members.offsets, market.level_starts
    for cell in range(starts[offsets[group]], starts[offsets[group + 1]]):
        market.levels[cell] = -np.inf


# The order of the finished lists


@njit(cache=True)
def _sort_lists(options: Options, slots: Slots, limits: ListLimits, market: Market) -> None:
    """Moves the original entries up into their order, and the others below them, best first.

    Neighbours change places only where FA*IR's table and the bounds by rank allow it.
    """
    for user, length in enumerate(options.lengths):
        first_new, has_moved = options.items.offsets[user] + length, True
        while has_moved:
            has_moved, upper = False, -1
            for lower in range(length):
                if slots.values[user, lower] == np.inf:
                    continue
                if upper >= 0:
                    above, below = slots.options[user, upper], slots.options[user, lower]
                    is_in_order = above < below
                    if min(above, below) >= first_new:
                        is_in_order = slots.values[user, upper] >= slots.values[user, lower]
                    if not is_in_order:
                        has_moved |= _exchange(slots, limits, market, user, upper, lower)
                upper = lower


@njit(cache=True)
def _exchange(
    slots: Slots, limits: ListLimits, market: Market, user: int, upper: int, lower: int
) -> bool:
    """Exchanges the entries of two slots, unless that breaks a bound. Returns whether it did."""
    sinking, rising = slots.items[user, upper], slots.items[user, lower]
    if not keeps_table(slots, limits, user, upper, lower, rising):
        return False
    if limits.by_rank:
        change = limits.weights[upper] - limits.weights[lower]
        # Each item is tested as if the other were not in its group, which errs on the safe side.
        if not (_has_leeway(market, sinking, -change) and _has_leeway(market, rising, change)):
            return False
        for item, its_change in ((sinking, -change), (rising, change)):
            offsets, memberships = market.memberships_of_item
            for at in range(offsets[item], offsets[item + 1]):
                group = market.group_of_membership[memberships[at]]
                market.exposure[group] += its_change * market.by_rank[group]
    slots.items[user, upper], slots.items[user, lower] = rising, sinking
    chosen, values = slots.options[user], slots.values[user]
    chosen[upper], chosen[lower] = chosen[lower], chosen[upper]
    values[upper], values[lower] = values[lower], values[upper]
    return True


@njit(cache=True)
def _has_leeway(market: Market, item: int, change: int) -> bool:
    """Whether the item's groups by rank stay within their bounds if its exposure changes so."""
    offsets, memberships = market.memberships_of_item
    for at in range(offsets[item], offsets[item + 1]):
        group = market.group_of_membership[memberships[at]]
        exposure = market.exposure[group] + change
        is_outside = (
            exposure < market.floors[group] if change < 0 else exposure > market.ceilings[group]
        )
        if market.by_rank[group] and is_outside:
            return False
    return True
