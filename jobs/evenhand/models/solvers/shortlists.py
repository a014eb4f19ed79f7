"""Finds a factor model's best items exactly, without scoring most of a wide catalogue.

No item scores above ‖user‖·‖item‖. So a user is scored on a shortlist of the items with the
largest norms, and is done if no item outside it could beat what was picked. Otherwise the picks
show how long a list is needed.
"""

from dataclasses import dataclass
from itertools import count, takewhile

from evenhand.deferred import njit, np
from evenhand.models.solvers.topk import top_with_reserves
from evenhand.spark.ragged import Array, Ragged

# The shortest list has so many items for each that is wanted. Each is longer than the one before.
SHORTEST_PER_PICK, SHORTEST, GROWTH = 16, 2_048, 1.5
# Picks from a short list overstate the length that is needed, so a user skips no more lists.
LONGEST_LEAP = 4
# A catalogue must be this many times the shortest list to repay a second look at some users.
WORTHWHILE = 8
# A product in single precision may exceed the bound by its rounding.
MARGIN = 1 + 1e-4
SLICE_SCORES, MIN_SLICE_USERS = 1_000_000, 32
# A larger list is made anew each time, or a worker would hold the items' factors several times.
KEPT_BYTES = 32 << 20


@dataclass(frozen=True)
class Shortlist:
    # Ascending, so that a tie still goes to the smaller number.
    items: Array
    factors: Array
    groups: Array
    # Each item's place in `items`, or -1.
    places: Array


class Shortlists:
    """The lists for one table of factors. `groups` are masks, as `top_with_reserves` takes them."""

    def __init__(
        self, factors: Array, allowed: Array, depth: int, groups: Array, per_group: int
    ) -> None:
        self._factors, self._groups = factors, groups
        self._depth, self._per_group = depth, per_group
        norms = np.linalg.norm(factors, axis=1)
        by_norm = np.argsort(-norms, kind="stable")
        # The length from which on each item is listed. A group's first items get in early.
        self._enters = np.full(len(norms), np.inf)
        kinds = [allowed, *(allowed & group for group in groups)]
        for kind, share in zip(kinds, [1] + [len(groups)] * len(groups), strict=True):
            own = by_norm[kind[by_norm]]
            self._enters[own] = np.minimum(self._enters[own], share * np.arange(1, len(own) + 1))
        lengths = (_shortest(depth) * GROWTH**step for step in count())
        self._lengths = [*takewhile(lambda n: n < allowed.sum() / GROWTH, lengths), len(norms)]
        # For each list, the largest norm outside it: of all items, and of each group's.
        self._bounds = np.array(
            [
                [norms[kind & (self._enters > length)].max(initial=-1) for kind in kinds]
                for length in self._lengths
            ]
        )
        self._made: dict[int, Shortlist] = {}
        # Users start on the list that was enough for half of those before them.
        self._first = 0

    @staticmethod
    def are_worthwhile(items: int, depth: int) -> bool:
        return items >= WORTHWHILE * _shortest(depth)

    def best(self, users: Array, seen: Ragged, wanted: Array) -> tuple[Ragged, Array, Array]:
        """Each `wanted` user's items, scores and depth, as `top_with_reserves` would pick them."""
        width = self._depth + len(self._groups) * self._per_group
        items, scores = (
            np.full((len(users), width), -1, np.int32),
            np.zeros((len(users), width), np.float32),
        )
        depths, norms = np.zeros(len(users), np.int32), MARGIN * np.linalg.norm(users, axis=1)
        level, enough = np.where(wanted, self._first, -1), np.zeros(len(users), int)
        for number in range(len(self._lengths)):
            if not len(waiting := np.flatnonzero(level == number)):
                continue
            shortlist = self._shortlist(number)
            step = max(MIN_SLICE_USERS, SLICE_SCORES // max(len(shortlist.items), 1))
            floors = np.empty((len(waiting), self._bounds.shape[1]), np.float32)
            for start in range(0, len(waiting), step):
                some = waiting[start : start + step]
                product = users[some] @ shortlist.factors.T
                _hide(product, some, seen, shortlist.places)
                asked = self._depth, shortlist.groups, self._per_group
                picked, depths[some] = top_with_reserves(product, *asked)
                _keep(product, picked, shortlist.items, some, items, scores)
                floors[start : start + step] = _floors(product, picked, *asked)
            beyond = norms[waiting, None, None] * self._bounds
            is_enough = ((beyond < floors[:, None]) | (self._bounds < 0)).all(axis=2)
            enough[waiting] = is_enough.argmax(axis=1)
            level[waiting] = np.minimum(enough[waiting], number + LONGEST_LEAP)
        if wanted.any():
            self._first = int(np.median(enough[wanted]))
        return Ragged.from_padded(items, items >= 0), scores[items >= 0], depths

    def _shortlist(self, number: int) -> Shortlist:
        if number in self._made:
            return self._made[number]
        items = np.flatnonzero(self._enters <= self._lengths[number]).astype(np.int32)
        places = np.full(len(self._enters), -1, np.int32)
        places[items] = np.arange(len(items))
        groups = np.ascontiguousarray(self._groups[:, items])
        shortlist = Shortlist(items, self._factors[items], groups, places)
        if shortlist.factors.nbytes <= KEPT_BYTES:
            self._made[number] = shortlist
        return shortlist


def _shortest(depth: int) -> int:
    return max(SHORTEST, SHORTEST_PER_PICK * depth)


@njit(cache=True, nogil=True)
def _hide(product: Array, users: Array, seen: Ragged, places: Array) -> None:
    for row, user in enumerate(users):
        for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
            if places[item] >= 0:
                product[row, places[item]] = -np.inf


@njit(cache=True, nogil=True)
def _keep(
    product: Array, picked: Ragged, numbers: Array, users: Array, items: Array, scores: Array
) -> None:
    for row, user in enumerate(users):
        items[user] = -1
        for at, place in enumerate(picked.values[picked.offsets[row] : picked.offsets[row + 1]]):
            items[user, at], scores[user, at] = numbers[place], product[row, place]


@njit(cache=True, nogil=True)
def _floors(product: Array, picked: Ragged, depth: int, groups: Array, per_group: int) -> Array:
    """The score that any item, and one of each group, must beat to change a user's picks."""
    floors = np.full((len(product), 1 + len(groups)), -np.inf, np.float32)
    for row in range(len(product)):
        own = picked.values[picked.offsets[row] : picked.offsets[row + 1]]
        if len(own) < depth:
            continue
        floors[row, 0] = product[row, own[depth - 1]]
        for number, group in enumerate(groups):
            members, last = 0, np.inf
            for place in own:
                if group[place]:
                    members, last = members + 1, product[row, place]
            floors[row, 1 + number] = last if members >= per_group else -np.inf
    return floors
