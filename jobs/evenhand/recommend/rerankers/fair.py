"""The re-ranker `fair`, and the table of minimum counts that it enforces."""

from __future__ import annotations

from bisect import bisect_right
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
from evenhand.recommend.rerankers.base import GuaranteeCheck, Needs, Rerank, Reranker, Reserves
from evenhand.recommend.rerankers.groups import BANDS, bands
from evenhand.settings import Share
from evenhand.spark.ragged import Array, Ragged

# The adjustment of the test weighs every vector of group counts at every position.
MAX_FAIR_STATES = 5_000_000
# Probabilities that are equal as fractions do occur, and rounding must not tell them apart.
EQUAL_UP_TO = 1 + 1e-10

Proportions = tuple[float, ...]


class Fair(Reranker):
    """FA*IR (Zehlike et al., 2017 and 2022): every prefix of a list holds enough protected items.

    No prefix may hold so few that drawing each item with probability `p` would rarely do as badly.
    A protected item moves up only as far as that asks, and never down; if it must, it comes from
    past `depth`. Put this step last, since a later one can undo it, and after `eqnet` or `prices`,
    since the others leave it nothing to bring in.
    """

    strength_name = "p"
    ladder = (0.1, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9)
    moves_in_jumps = True
    explanation = "Reserves places in each list for a protected group, by default the long tail."

    type: Literal["fair"] = "fair"
    p: Share | Annotated[dict[str, Share], Field(min_length=1)] = 0.3
    """The strength: the long tail's proportion. In a top ten, 0.1 asks for nothing, 0.3 for one
    item by rank 7, and 0.5 for one more by each of the ranks 5, 8 and 10. Or give a proportion for
    each of several groups, adding up to at most 1: values of `column`, or else the popularity bands
    `hits`, `middle` and `niche`, which hold 20%, 60% and 20% of the training events. The groups
    are tested jointly, which allows 5 groups at k = 10, 4 at 20 and 2 at 169."""
    alpha: Share = 0.1
    """The share of truly fair lists that the test may reject, over all their prefixes."""
    column: str | None = None
    """The column of the items file whose values name the groups, as in
    `{column: seller, p: {acme: 0.2}}`."""
    keep: int | None = Field(None, ge=1, le=limits.MAX_K)
    """How many items to rank and pass on to the next step, if more than `k`. The test then covers
    them all."""

    @property
    def groups(self) -> dict[str, float]:
        """The proportion of each protected group, by its name."""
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

    def guarantee(self, catalogue: Catalogue, k: int) -> GuaranteeCheck:
        members, table = self.members(catalogue), self.table(k)
        return lambda lists: _falls_short(lists, members, table)

    def warnings(self, catalogue: Catalogue, k: int, missed: int) -> list[str]:
        warnings = [
            f"FA*IR's group {name!r} has no item with events, so no list can hold one."
            for name, members in self.reserves(catalogue, k).groups.items()
            if not members.any()
        ]
        if not self.table(k).any():
            warnings.append(
                f"FA*IR with p={self.p} and alpha={self.alpha} constrains nothing in lists of "
                f"{self.length(k)}; raise p or alpha."
            )
        if missed:
            warnings.append(
                f"{missed:,} of the lists miss FA*IR's table: they have too few protected "
                "candidates, or a later step undid it."
            )
        return warnings

    def members(self, catalogue: Catalogue) -> Array:
        """Marks the items of each of `groups`, as groups × items. An item may be in several."""
        if self.column:
            return np.array(
                [has_value(catalogue.items, self.column, [name]) for name in self.groups]
            )
        if isinstance(self.p, dict):
            band = bands(catalogue)
            return np.array([band == list(BANDS).index(name) for name in self.groups])
        return np.array([catalogue.tail])

    def table(self, k: int) -> Array:
        """Returns how many of each group a list must hold by each position."""
        return fair_table(self.length(k), tuple(self.groups.values()), self.alpha)

    @classmethod
    def compared(cls) -> list[dict[str, Any]]:
        """Returns the ladder without its two weakest rungs, which ask nothing of a top ten."""
        return [{"p": cls.ladder[2:]}]

    @property
    def title(self) -> str:
        return "FA*IR"

    @field_validator("p", mode="wrap")
    @classmethod
    def _holds_proportions(cls, written: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(written, dict):
            written = {str(name): share for name, share in written.items()}
        try:
            p = parse(written)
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
    firsts, counts = np.empty(group_count, np.int64), np.empty(group_count, np.int64)
    for user in range(len(places)):
        best, end = offsets[user], offsets[user + 1]
        firsts[:], counts[:] = best, 0
        for rank in range(min(length, end - best)):
            while taken[best]:
                best += 1
            pick = end
            for group in range(group_count):
                if counts[group] < table[rank, group]:
                    first = firsts[group]
                    while first < end and (taken[first] or not members[group, items[first]]):
                        first += 1
                    firsts[group], pick = first, min(pick, first)
            if pick == end:
                pick = best
            places[user, rank], taken[pick] = pick, True
            for group in range(group_count):
                counts[group] += members[group, items[pick]]
    return places


@njit(cache=True)
def _falls_short(lists: Ragged, members: Array, table: Array) -> Array:
    """Flags the lists of which some prefix holds fewer of a group than the table asks."""
    short = np.zeros(len(lists.offsets) - 1, np.bool_)
    for user in range(len(short)):
        first, end = lists.offsets[user], lists.offsets[user + 1]
        for group in range(table.shape[1]):
            count = 0
            for place in range(first, end):
                count += members[group, lists.values[place]]
                short[user] |= count < table[place - first, group]
    return short


@lru_cache(maxsize=256)
def fair_table(k: int, p: Proportions, alpha: float) -> Array:
    """Returns how many items of each group every prefix needs, as k × groups.

    Testing k prefixes at the level `alpha` would reject too many fair lists, so the level is
    lowered, by exact calculation. A ranking drawn at random with proportions `p` then fails with
    probability at most `alpha`, and would fail any stricter test more often than that.
    """
    cdf = prefix_cdf(k, p)
    levels = np.unique(np.append(cdf[cdf <= alpha * EQUAL_UP_TO], 0))
    too_strict = bisect_right(
        levels, alpha * EQUAL_UP_TO, key=lambda level: failure_chance(cdf, p, level)
    )
    return minimum_counts(cdf, levels[too_strict - 1])


def prefix_cdf(k: int, p: Proportions) -> Array:
    """Returns, at [n - 1, *x], the chance that n draws give each group g at most x[g] items."""
    cdf = np.empty((k, *_no_draws(k, p).shape))
    mass = _no_draws(k, p)
    for position in range(k):
        cdf[position] = mass = _draw(mass, p)
    for axis in range(1, cdf.ndim):
        np.cumsum(cdf, axis=axis, out=cdf)
    return cdf


def failure_chance(cdf: Array, p: Proportions, level: float) -> float:
    """Returns the chance that some prefix of a random ranking fails the test at `level`."""
    mass, failed = _no_draws(len(cdf), p), 0.0
    for prefix in cdf:
        mass = _draw(mass, p)
        fails = ~_passes(prefix, level)
        failed += mass[fails].sum()
        mass[fails] = 0
    return failed


def minimum_counts(cdf: Array, level: float) -> Array:
    """Returns the table for a test at this level, built a position at a time.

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
    """Returns the distribution of the groups' counts, with an axis for each, before any draw."""
    mass = np.zeros((k + 1,) * len(p))
    mass.flat[0] = 1
    return mass


def _draw(mass: Array, p: Proportions) -> Array:
    """Returns that distribution after one more draw."""
    # No mass wraps around, because no count reaches k before the last draw.
    moved = sum(share * np.roll(mass, 1, axis=group) for group, share in enumerate(p))
    return max(0, 1 - sum(p)) * mass + moved
