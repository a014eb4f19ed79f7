"""The ways to divide test users into groups: by activity, taste, travel and their attributes.

Which groups there are is known only at the end of the evaluator's pass, since their bounds are
quantiles and small groups are pooled. So a `Grouping` first puts each user into one of many narrow
*strata*, blocks sum their users' metrics by stratum, and the driver merges strata into groups.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.user_attributes import MIN_GROUP_USERS, Attribute
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

MAINSTREAM_STEPS = 200
# The last stratum of `Taste` is that of the users without training events.
COLD = MAINSTREAM_STEPS
# This share of the warm users is "niche", and as many are "mainstream". Users of one stratum stay
# together, so the shares are approximate.
OUTER_SHARE = 0.2
# The shortest history in each stratum of `Activity`. Up to about 15 items, each length has its own.
HISTORY_LENGTHS = np.unique(np.append(0, np.geomspace(1, 100_000, 170).round().astype(int)))
# An attribute has groups for so many of its values, and one for all the others.
MAX_NAMED_VALUES = 12
OTHER, EMPTY = "(other)", "(empty)"


class Members(NamedTuple):
    """A group, as a mask of strata."""

    name: str
    strata: Array
    # What a sentence calls its users, such as "light users".
    who: str
    # Who belongs to it, if the name does not say.
    meaning: str = ""


class Grouping(ABC):
    """One way to divide the test users. To add one, subclass this and list it in `groupings`."""

    name: str
    # The number of strata.
    size: int

    @abstractmethod
    def strata(self, users: Block) -> Array:
        """Returns the stratum of each user of a block, which has their `history` and `truth`."""

    @abstractmethod
    def groups(self, users: Array) -> Iterator[Members]:
        """Yields the groups, given the number of test users in each stratum. Any may be empty."""

    def peers(self) -> Array:
        """Marks the strata of the users whom a group is compared with, besides its own."""
        return np.ones(self.size, bool)

    def _only(self, stratum: int) -> Array:
        return np.asarray(np.arange(self.size) == stratum)


def groupings(
    catalogue: Catalogue, taste: "Taste", attributes: Sequence[Attribute]
) -> list[Grouping]:
    """Returns each way in which the test users of a fold can be divided."""
    found: list[Grouping] = [Activity(), taste]
    if "region" in catalogue.items:
        found.append(Travel(catalogue))
    if attributes and not attributes[0].is_from_log:
        found.append(InUsersFile(attributes[0]))
    taken = {grouping.name for grouping in found}
    for attribute in attributes:
        name = f"{attribute.name} (attribute)" if attribute.name in taken else attribute.name
        found.append(ByAttribute(name, attribute))
    return found


class Activity(Grouping):
    """Newcomers, and thirds of the others by their number of distinct training items."""

    name, size = "activity", len(HISTORY_LENGTHS)

    def strata(self, users: Block) -> Array:
        return np.searchsorted(HISTORY_LENGTHS, users.ragged("history").lengths, "right") - 1

    def groups(self, users: Array) -> Iterator[Members]:
        yield Members("new", ~self.peers(), "newcomers", "No earlier events")
        warm = users * self.peers()
        third = 3 * (np.cumsum(warm) - warm) // max(warm.sum(), 1)
        for number, name in enumerate(("light", "medium", "heavy")):
            strata = (third == number) & (warm > 0)
            if strata.any():
                yield Members(name, strata, f"{name} users", self._lengths(strata, warm))

    def peers(self) -> Array:
        # Newcomers get the fallback and lose nothing to re-ranking, which would skew a comparison.
        return ~self._only(0)

    @staticmethod
    def _lengths(strata: Array, users: Array) -> str:
        first, last = np.flatnonzero(strata)[[0, -1]]
        shortest = HISTORY_LENGTHS[first]
        if not users[last + 1 :].any():
            return f"Items so far: {shortest:,} or more"
        longest = HISTORY_LENGTHS[last + 1] - 1
        return f"Items so far: {shortest:,}" + (f" to {longest:,}" if longest > shortest else "")


class Taste(Grouping):
    """Users with a history, by how popular its items are."""

    name, size = "taste", MAINSTREAM_STEPS + 1

    def __init__(self, catalogue: Catalogue) -> None:
        self._percentiles = popularity_percentiles(catalogue.pop)

    def strata(self, users: Block) -> Array:
        return mainstreamness_strata(users.ragged("history"), self._percentiles)

    def groups(self, users: Array) -> Iterator[Members]:
        warm = self.peers()
        quantile = (np.cumsum(users) - users / 2) / max(users[warm].sum(), 1)
        niche, mainstream = warm & (quantile < OUTER_SHARE), warm & (quantile > 1 - OUTER_SHARE)
        for name, strata, meaning in (
            ("niche", niche, "The fifth with the least popular histories"),
            ("mixed", warm & ~niche & ~mainstream, "Those in between"),
            ("mainstream", mainstream, "The fifth with the most popular histories"),
        ):
            yield Members(name, strata, f"users of {name} taste", meaning)

    def peers(self) -> Array:
        return ~self._only(COLD)


def popularity_percentiles(pop: Array) -> Array:
    """Returns each item's popularity percentile.

    That is the share of user-item pairs whose item is less popular, with ties counting half.
    """
    levels, level_of_item, items = np.unique(pop, return_inverse=True, return_counts=True)
    pairs = levels * items
    return np.asarray(((np.cumsum(pairs) - pairs / 2) / pairs.sum())[level_of_item])


def mainstreamness_strata(history: Ragged, percentiles: Array) -> Array:
    """Returns each user's stratum: the mean percentile of their history, in steps, or `COLD`."""
    totals = np.bincount(history.owners(), percentiles[history.values], history.size)
    mainstreamness = totals / np.maximum(history.lengths, 1)
    return np.where(history.lengths > 0, (mainstreamness * MAINSTREAM_STEPS).astype(int), COLD)


class Travel(Grouping):
    """Locals and travellers, where places have a region.

    A user's home is the region with the most of their training places, or of several such the
    first by name. A traveller is a user most of whose held-out places lie elsewhere. Places without
    a region are passed over, and a user who has no others on either side is in neither group.
    """

    name, size = "travel", 3
    UNKNOWN, LOCAL, TRAVELLER = range(3)

    def __init__(self, catalogue: Catalogue) -> None:
        regions = pd.factorize(catalogue.with_untrained.items["region"], sort=True)[0]
        self._regions = np.full(catalogue.numbered_items, -1)
        self._regions[: len(regions)] = regions

    def strata(self, users: Block) -> Array:
        home, held_out = self._homes(users.ragged("history")), self._of(users.ragged("truth"))
        owners = held_out.owners()
        away = np.bincount(owners, held_out.values != home[owners], held_out.size)
        known = np.where(2 * away > held_out.lengths, self.TRAVELLER, self.LOCAL)
        return np.where((home >= 0) & (held_out.lengths > 0), known, self.UNKNOWN)

    def groups(self, users: Array) -> Iterator[Members]:
        local, away = self._only(self.LOCAL), self._only(self.TRAVELLER)
        yield Members("locals", local, "locals", "Went on visiting their home region")
        meaning = "Went mostly to other regions. Lists hold only regions visited before"
        yield Members("travellers", away, "travellers", meaning)

    def peers(self) -> Array:
        return ~self._only(self.UNKNOWN)

    def _of(self, places: Ragged) -> Ragged:
        regions = places.with_values(self._regions[places.values])
        return regions.where(regions.values >= 0)

    def _homes(self, history: Ragged) -> Array:
        """Returns each user's home region, or -1."""
        pairs, places = np.unique(self._of(history).pair_keys(), return_counts=True)
        # The sort is stable, so of a user's regions with equally many places the first stays first.
        pairs = pairs[np.lexsort((-places, pairs >> 32))]
        owners, firsts = np.unique(pairs >> 32, return_index=True)
        homes = np.full(history.size, -1)
        homes[owners] = pairs[firsts] & 0xFFFFFFFF
        return homes


class InUsersFile(Grouping):
    """The users who have a row in the users file, and those who have none."""

    name, size = "users file", 2

    def __init__(self, any_attribute: Attribute) -> None:
        self._column = any_attribute.column

    def strata(self, users: Block) -> Array:
        return np.asarray(users.batch[self._column].is_null()).astype(int)

    def groups(self, users: Array) -> Iterator[Members]:
        yield Members("listed", self._only(0), "users in the users file")
        meaning = "In none of the groups by its attributes"
        yield Members("not listed", self._only(1), "users who are not in the users file", meaning)


class ByAttribute(Grouping):
    """Users by an attribute: its ranges, its commonest values, all other values, and none."""

    # The strata begin with these. One for each of the attribute's `group_names` follows.
    NO_ROW, NO_VALUE, RARE_VALUE, FIRST_GROUP = range(4)

    def __init__(self, name: str, attribute: Attribute) -> None:
        self.name, self._attribute = name, attribute
        self.size = self.FIRST_GROUP + len(attribute.group_names)

    def strata(self, users: Block) -> Array:
        cells = users.batch[self._attribute.column]
        groups = self._attribute.groups_of(cells)
        strata = np.where(groups >= 0, self.FIRST_GROUP + groups, self.RARE_VALUE)
        strata[np.asarray(pc.equal(cells, "").fill_null(False))] = self.NO_VALUE
        strata[np.asarray(cells.is_null())] = self.NO_ROW
        return strata

    def groups(self, users: Array) -> Iterator[Members]:
        attribute = self._attribute.name
        ranges = dict(enumerate(self._attribute.range_names, self.FIRST_GROUP))
        numbered = enumerate(self._attribute.values, self.FIRST_GROUP + len(ranges))
        values = {at: value for at, value in numbered if value not in (OTHER, EMPTY)}
        largest = sorted(values, key=lambda stratum: -users[stratum])[:MAX_NAMED_VALUES]
        largest.sort(key=lambda stratum: _in_natural_order(values[stratum]))
        names = ranges | {at: values[at] for at in largest}
        others = np.arange(self.size) >= self.RARE_VALUE
        for stratum, name in names.items():
            if users[stratum] >= MIN_GROUP_USERS:
                others[stratum] = False
                yield Members(name, self._only(stratum), f"users whose {attribute} is {name}")
        yield Members(OTHER, others, f"users with a rarer {attribute}", "All rarer values together")
        yield Members(EMPTY, self._only(self.NO_VALUE), f"users whose {attribute} is empty")

    def peers(self) -> Array:
        # Users without a row differ in their own way, which would show under every attribute.
        return ~self._only(self.NO_ROW)


def _in_natural_order(value: str) -> list[str]:
    """Returns a key that sorts `5-9` before `10-14`."""
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", value.lower())
    ]
