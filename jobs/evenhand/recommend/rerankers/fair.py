"""FA*IR (Zehlike et al., 2017 and 2022): every prefix of a list holds enough of each group.

FA*IR's table of minimum counts, with the exact adjustment for testing every prefix.

Zehlike et al. (2017) for one protected group and (2022) for several; the first is a case of the
second. Arrays over counts have an axis for each group.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from evenhand import limits
from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import has_value
from evenhand.deferred import njit, np
from evenhand.recommend.rerankers.base import Needs, Reranker, Reserves
from evenhand.recommend.rerankers.groups import BANDS, bands
from evenhand.recommend.rerankers.pool import Rerank
from evenhand.settings import Share
from evenhand.spark.ragged import Array, Ragged

# The adjustment of the test weighs every vector of group counts at every position.
MAX_FAIR_STATES = 5_000_000


class Fair(Reranker):
    """`p` is the tail's proportion, or one for each group: a band, or a value of `column`."""

    strength_name = "p"
    ladder = (0.1, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9)
    moves_in_jumps = True
    explanation = "Reserves places in each list for a protected group, by default the long tail."

    type: Literal["fair"] = "fair"
    p: Share | Annotated[dict[str, Share], Field(min_length=1)] = 0.3
    alpha: Share = 0.1
    column: str | None = None
    keep: int | None = Field(None, ge=1, le=limits.MAX_K)

    @property
    def groups(self) -> dict[str, float]:
        return self.p if isinstance(self.p, dict) else {"tail": self.p}

    def length(self, k: int) -> int:
        return max(k, self.keep or k)

    def check(self, k: int) -> None:
        length, groups = self.length(k), len(self.groups)
        if length * (length + 1) ** groups > MAX_FAIR_STATES:
            raise ValueError(
                f"fair cannot adjust its test for {groups} groups in lists of {length}: "
                f"length × (length + 1)^groups is limited to {MAX_FAIR_STATES:,}"
            )

    def fit(self, catalogue: Catalogue, k: int) -> Rerank:
        members, table = self.members(catalogue), self.table(k)
        return lambda pool: pool.selected(_rank(pool.items, members, table))

    def needs(self) -> Needs:
        return Needs(columns=[self.column] if self.column else [])

    def reserves(self, catalogue: Catalogue, k: int) -> Reserves:
        members = dict(zip(self.groups, self.members(catalogue), strict=True))
        return Reserves(members, self.length(k))

    def guarantee(self, catalogue: Catalogue, k: int) -> Callable[[Ragged], Array]:
        members, table = self.members(catalogue), self.table(k)
        return lambda lists: _falls_short(lists, members, table)

    def warnings(self, catalogue: Catalogue, k: int, missed: int) -> list[str]:
        found = [
            f"FA*IR's group {name!r} has no item with events, so no list can hold one."
            for name, members in self.reserves(catalogue, k).groups.items()
            if not members.any()
        ]
        if not self.table(k).any():
            found.append(
                f"FA*IR with p={self.p} and alpha={self.alpha} constrains nothing in lists of "
                f"{self.length(k)}; raise p or alpha."
            )
        if missed:
            found.append(
                f"{missed:,} of the lists miss FA*IR's table: they have too few protected "
                "candidates, or a later step undid it."
            )
        return found

    def members(self, catalogue: Catalogue) -> Array:
        """Marks the items of each of `groups`, as groups × items. An item may be in several."""
        if self.column:
            return np.array([has_value(catalogue.items, self.column, [x]) for x in self.groups])
        if isinstance(self.p, dict):
            band = bands(catalogue)
            return np.array([band == list(BANDS).index(name) for name in self.groups])
        return np.array([catalogue.tail])

    def table(self, k: int) -> Array:
        """How many of each group a list must hold by each position."""
        return fair_table(self.length(k), tuple(self.groups.values()), self.alpha)

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """The ladder without its two weakest proportions, which constrain nothing in a top ten."""
        return [{"p": cls.ladder[2:]}]

    @property
    def title(self) -> str:
        return "FA*IR"

    @field_validator("p", mode="wrap")
    @classmethod
    def _holds_proportions(cls, given: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(given, dict):
            given = {str(name): share for name, share in given.items()}
        try:
            p = parse(given)
        except ValidationError:
            raise ValueError("write a proportion between 0 and 1, or one for each group") from None
        if isinstance(p, dict) and sum(p.values()) > 1 + 1e-9:
            raise ValueError("the groups' proportions add up to more than 1")
        return p

    @model_validator(mode="after")
    def _names_its_groups(self) -> Self:
        if self.column and not isinstance(self.p, dict):
            raise ValueError("with `column`, p names the protected values, as in p: {acme: 0.2}")
        if not self.column and isinstance(self.p, dict) and not self.p.keys() <= BANDS.keys():
            raise ValueError(f"without `column`, the groups of p are among {', '.join(BANDS)}")
        return self


@njit(cache=True)
def _rank(candidates: Ragged, members: Array, table: Array) -> Array:
    """Fills each position with the next candidate in line, unless a group is below its minimum.

    That group's best candidate then comes first, if it has one left.
    """
    (offsets, items), (length, group_count) = candidates, table.shape
    places = np.full((len(offsets) - 1, length), -1)
    taken = np.zeros(len(items), np.bool_)
    heads, counts = np.empty(group_count, np.int64), np.empty(group_count, np.int64)
    for user in range(len(places)):
        best, end = offsets[user], offsets[user + 1]
        heads[:], counts[:] = best, 0
        for rank in range(min(length, end - best)):
            while taken[best]:
                best += 1
            pick = end
            for group in range(group_count):
                if counts[group] < table[rank, group]:
                    head = heads[group]
                    while head < end and (taken[head] or not members[group, items[head]]):
                        head += 1
                    heads[group], pick = head, min(pick, head)
            if pick == end:
                pick = best
            places[user, rank], taken[pick] = pick, True
            for group in range(group_count):
                counts[group] += members[group, items[pick]]
    return places


@njit(cache=True)
def _falls_short(lists: Ragged, members: Array, table: Array) -> Array:
    short = np.zeros(len(lists.offsets) - 1, np.bool_)
    for user in range(len(short)):
        first, end = lists.offsets[user], lists.offsets[user + 1]
        for group in range(table.shape[1]):
            count = 0
            for place in range(first, end):
                count += members[group, lists.values[place]]
                short[user] |= count < table[place - first, group]
    return short


Proportions = tuple[float, ...]

# Probabilities that are equal as fractions do occur, and rounding must not tell them apart.
EQUAL_UP_TO = 1 + 1e-10


@lru_cache(maxsize=256)
def fair_table(k: int, p: Proportions, alpha: float) -> Array:
    """k × groups: how many items of each group every prefix needs.

    A ranking drawn at random with proportions `p` fails the test behind it with probability at
    most `alpha`, and would fail any stricter one more often than that.
    """
    cdf = prefix_cdf(k, p)
    levels = np.unique(np.append(cdf[cdf <= alpha * EQUAL_UP_TO], 0))
    too_strict = bisect_right(levels, alpha * EQUAL_UP_TO, key=lambda c: failure(cdf, p, c))
    return minimum_counts(cdf, levels[too_strict - 1])


def prefix_cdf(k: int, p: Proportions) -> Array:
    """At [n - 1, x]: the chance that n draws give each group g at most x[g] items."""
    cdf = np.empty((k, *_no_draws(k, p).shape))
    mass = _no_draws(k, p)
    for position in range(k):
        cdf[position] = mass = _draw(mass, p)
    for axis in range(1, cdf.ndim):
        np.cumsum(cdf, axis=axis, out=cdf)
    return cdf


def failure(cdf: Array, p: Proportions, level: float) -> float:
    """The chance that some prefix of a random ranking fails the test at `level`."""
    mass, failed = _no_draws(len(cdf), p), 0.0
    for prefix in cdf:
        mass = _draw(mass, p)
        fails = ~_passes(prefix, level)
        failed += mass[fails].sum()
        mass[fails] = 0
    return failed


def minimum_counts(cdf: Array, level: float) -> Array:
    """The table for a test at this level, built a position at a time.

    Where a prefix would fail, it asks for one more of the group that helps most, or the first such.
    """
    groups = cdf.ndim - 1
    counts = np.zeros(groups, np.int64)
    table = np.empty((len(cdf), groups), np.int64)
    for position, prefix in enumerate(cdf):
        if not _passes(prefix[tuple(counts)], level):
            chances = np.array(
                [prefix[tuple(child)] for child in counts + np.eye(groups, dtype=int)]
            )
            counts[np.argmax(chances * EQUAL_UP_TO >= chances.max())] += 1
        table[position] = counts
    return table


def _passes(chance: Array, level: float) -> Array:
    return chance > level * EQUAL_UP_TO


def _no_draws(k: int, p: Proportions) -> Array:
    mass = np.zeros((k + 1,) * len(p))
    mass.flat[0] = 1
    return mass


def _draw(mass: Array, p: Proportions) -> Array:
    # No mass wraps around, because no count reaches k before the last draw.
    moved = sum(share * np.roll(mass, 1, axis=group) for group, share in enumerate(p))
    return max(0, 1 - sum(p)) * mass + moved
