"""Finds each user's top items under a scorer, without holding the scores of all users at once.

`search_for` picks the way. The usual one scores every item for a slice of users. A scorer that
knows a faster way to the same items has a method `search`, as the factor models and `auto` do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple, Protocol, runtime_checkable

from evenhand.dataset.training import Exclusions
from evenhand.deferred import njit, np
from evenhand.models.base import Scorer
from evenhand.models.topk import top_with_reserves
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

# A slice's scores should stay in the processor's cache between the product and the selection,
# yet have enough rows for the product to run at full speed.
SLICE_SCORES, MIN_SLICE_USERS = 2_000_000, 32

# The shortest shortlist has at least so many items, and so many for each that is wanted. Each
# further shortlist is `GROWTH` times as long as the one before.
SHORTEST, SHORTEST_PER_PICK, GROWTH = 2_048, 16, 1.5
# Picks from a small shortlist overestimate the length that is needed, so a user moves on by at most
# this many shortlists at a time.
MAX_SHORTLISTS_SKIPPED = 4
# A catalogue must be this many times the shortest shortlist to repay scoring some users twice.
MIN_CATALOGUE_RATIO = 8
# A product in single precision may exceed its bound by its rounding.
ROUNDING_MARGIN = 1 + 1e-4
# Users are spread over several shortlists, so it takes many at once to fill each one's products.
SHORTLIST_SLICE_CANDIDATES, SHORTLIST_PRODUCT_SCORES = 1_000_000, 1_000_000
# A larger shortlist is not cached, or a worker would hold the items' factors several times.
MAX_CACHED_BYTES = 32 << 20


@dataclass(frozen=True)
class SearchRequest:
    """What to find for each user: the best `depth` items, and then reserves.

    *Reserves* are further items past `depth`. They give a re-ranker, such as FA*IR, enough items of
    each *group* that it cares about, such as the long tail.
    """

    depth: int
    # Marks the items that the rules allow to anyone.
    allowed: Array
    # A groups × items mask. Past `depth`, a user gets reserves until each group has `per_group`.
    groups: Array
    per_group: int
    # Whether the caller makes users × items matrices anyway: for a rule's `per_user_mask`, or for
    # a model that a re-ranker needs.
    needs_all_scores: bool = False


class TopItems(NamedTuple):
    """Each user's items, best first."""

    items: Ragged
    # Aligned with `items.values`.
    scores: Array
    # For each user, how many of the items are not reserves.
    depths: Array


class Search(Protocol):
    """A way to find the top items. Give `top_items` at most `slice_users` users at a time."""

    slice_users: int

    def top_items(self, users: Block, exclusions: Exclusions) -> TopItems: ...


@runtime_checkable
class Searchable(Protocol):
    """A scorer that can find its top items without scoring all."""

    def search(self, request: SearchRequest) -> Search | None:
        """Returns its own search, or None if that does not suit this request."""
        ...


def search_for(scorer: Scorer, request: SearchRequest) -> Search:
    """Returns the fastest way to this scorer's top items."""
    search = scorer.search(request) if isinstance(scorer, Searchable) else None
    return search or ExhaustiveSearch(scorer, request)


def users_per_slice(item_count: int, scores: int = SLICE_SCORES) -> int:
    """Returns how many users to score at a time, for a matrix of about so many scores."""
    return max(MIN_SLICE_USERS, scores // max(item_count, 1))


class ExhaustiveSearch:
    """Scores every item, masks what the rules forbid, and selects the top."""

    def __init__(self, scorer: Scorer, request: SearchRequest) -> None:
        self._scorer, self._request = scorer, request
        self.slice_users = users_per_slice(len(request.allowed))

    def top_items(self, users: Block, exclusions: Exclusions) -> TopItems:
        request = self._request
        scores = self._scorer.score(users, exclusions.apply)
        exclusions.apply(scores)
        items, depths = top_with_reserves(scores, request.depth, request.groups, request.per_group)
        return TopItems(items, scores[items.owners(), items.values], depths)


class Shortlist(NamedTuple):
    """Some items with large norms, and their parts of the factors and of the groups."""

    # Ascending, so that a tie still goes to the smaller number.
    items: Array
    factors: Array
    groups: Array
    # By item number: its position in `items`, or -1.
    positions: Array


class ShortlistSearch:
    """Finds a factor model's top items exactly, without scoring most of a wide catalogue.

    No item scores above ‖user‖·‖item‖. So a user is scored on a shortlist of the items with the
    largest norms, and is done if no item outside it could beat what was picked. Otherwise the picks
    show how long a shortlist is needed. This starts at 25,600 items for the default depth.
    """

    @staticmethod
    def suits(request: SearchRequest) -> bool:
        is_wide = request.allowed.sum() >= MIN_CATALOGUE_RATIO * _shortest_length(request.depth)
        return bool(is_wide) and not request.needs_all_scores

    def __init__(
        self, user_factors: Callable[[Block], Array], item_factors: Array, request: SearchRequest
    ) -> None:
        self._user_factors, self._item_factors, self._request = user_factors, item_factors, request
        self.slice_users = SHORTLIST_SLICE_CANDIDATES // request.depth
        allowed, groups = request.allowed, request.groups
        norms = np.linalg.norm(item_factors, axis=1)
        by_norm = np.argsort(-norms, kind="stable")
        # For each item, the length from which shortlists hold it. Each group's largest items are
        # moved up, so that every shortlist can supply reserves.
        self._held_from = np.full(len(norms), np.inf)
        masks = [allowed, *(allowed & group for group in groups)]
        for mask, spacing in zip(masks, [1] + [len(groups)] * len(groups), strict=True):
            items = by_norm[mask[by_norm]]
            entries = spacing * np.arange(1, len(items) + 1)
            self._held_from[items] = np.minimum(self._held_from[items], entries)
        lengths = (_shortest_length(request.depth) * GROWTH**step for step in count())
        self._lengths = [*takewhile(lambda n: n < allowed.sum() / GROWTH, lengths), len(norms)]
        # For each shortlist, the largest norm outside it: of all items, and of each group's.
        self._outside_norms = np.array(
            [
                [norms[mask & (self._held_from > length)].max(initial=-1) for mask in masks]
                for length in self._lengths
            ]
        )
        self._cache: dict[int, Shortlist] = {}
        # Users start on the shortlist that was enough for half of those before them.
        self._first_shortlist = 0

    def top_items(self, users: Block, exclusions: Exclusions) -> TopItems:
        request, factors = self._request, self._user_factors(users)
        has_history = users.ragged("history").lengths > 0
        shape = len(users), request.depth + len(request.groups) * request.per_group
        items, scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        depths = np.zeros(len(users), np.int32)
        norms = ROUNDING_MARGIN * np.linalg.norm(factors, axis=1)
        # By user: the shortlist to be scored on next, and the first that is known to be enough.
        next_shortlist = np.where(has_history, self._first_shortlist, -1)
        enough = np.zeros(len(users), int)
        for number in range(len(self._lengths)):
            if not len(waiting := np.flatnonzero(next_shortlist == number)):
                continue
            shortlist = self._shortlist(number)
            step = users_per_slice(len(shortlist.items), SHORTLIST_PRODUCT_SCORES)
            wanted = request.depth, shortlist.groups, request.per_group
            to_beat = np.empty((len(waiting), self._outside_norms.shape[1]), np.float32)
            for start in range(0, len(waiting), step):
                rows = waiting[start : start + step]
                product = factors[rows] @ shortlist.factors.T
                _hide_seen(product, rows, exclusions.per_user, shortlist.positions)
                picked, depths[rows] = top_with_reserves(product, *wanted)
                _write_picks(product, picked, shortlist.items, rows, items, scores)
                to_beat[start : start + step] = _scores_to_beat(product, picked, *wanted)
            bounds = norms[waiting, None, None] * self._outside_norms
            is_enough = ((bounds < to_beat[:, None]) | (self._outside_norms < 0)).all(axis=2)
            enough[waiting] = is_enough.argmax(axis=1)
            next_shortlist[waiting] = np.minimum(enough[waiting], number + MAX_SHORTLISTS_SKIPPED)
        if has_history.any():
            self._first_shortlist = int(np.median(enough[has_history]))
        return TopItems(Ragged.from_padded(items, items >= 0), scores[items >= 0], depths)

    def _shortlist(self, number: int) -> Shortlist:
        if number in self._cache:
            return self._cache[number]
        items = np.flatnonzero(self._held_from <= self._lengths[number]).astype(np.int32)
        positions = np.full(len(self._held_from), -1, np.int32)
        positions[items] = np.arange(len(items))
        groups = np.ascontiguousarray(self._request.groups[:, items])
        shortlist = Shortlist(items, self._item_factors[items], groups, positions)
        if shortlist.factors.nbytes <= MAX_CACHED_BYTES:
            self._cache[number] = shortlist
        return shortlist


def _shortest_length(depth: int) -> int:
    return max(SHORTEST, SHORTEST_PER_PICK * depth)


@njit(cache=True, nogil=True)
def _hide_seen(product: Array, users: Array, seen: Ragged, positions: Array) -> None:
    for row, user in enumerate(users):
        for item in seen.values[seen.offsets[user] : seen.offsets[user + 1]]:
            if positions[item] >= 0:
                product[row, positions[item]] = -np.inf


@njit(cache=True, nogil=True)
def _write_picks(
    product: Array, picked: Ragged, shortlisted: Array, users: Array, items: Array, scores: Array
) -> None:
    """Replaces these users' rows of `items` and `scores` with their picks from a shortlist."""
    for row, user in enumerate(users):
        items[user] = -1
        for rank, column in enumerate(picked.values[picked.offsets[row] : picked.offsets[row + 1]]):
            items[user, rank], scores[user, rank] = shortlisted[column], product[row, column]


@njit(cache=True, nogil=True)
def _scores_to_beat(
    product: Array, picked: Ragged, depth: int, groups: Array, per_group: int
) -> Array:
    """Returns the score that any item, and one of each group, must beat to change the picks."""
    to_beat = np.full((len(product), 1 + len(groups)), -np.inf, np.float32)
    for row in range(len(product)):
        columns = picked.values[picked.offsets[row] : picked.offsets[row + 1]]
        if len(columns) < depth:
            continue
        to_beat[row, 0] = product[row, columns[depth - 1]]
        for number, group in enumerate(groups):
            members, lowest = 0, np.inf
            for column in columns:
                if group[column]:
                    members, lowest = members + 1, product[row, column]
            to_beat[row, 1 + number] = lowest if members >= per_group else -np.inf
    return to_beat
