"""How many items of one kind a list may hold: by a column's value, or as near-twins by title."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from evenhand.catalogue import SHELF_ROW, Catalogue, column_of
from evenhand.config.training import Rules
from evenhand.deferred import njit
from evenhand.ragged import Array, Ragged
from evenhand.texts import title_words

NO_VALUE = -1
LEAST_SHARED_WORDS = 2


class Caps(NamedTuple):
    """The caps of some rules, in a form that Numba accepts."""

    # Items × capped columns, with a number for each value; and the cap of each column.
    values: Array
    most: Array
    # 0 stands for no cap on near-twins. Equal titles have equal numbers.
    max_twins: int
    titles: Array
    words: Ragged

    @staticmethod
    def of(rules: Rules, catalogue: Catalogue) -> "Caps":
        values = np.empty((catalogue.size, len(rules.max_per)), np.int32)
        for number, name in enumerate(rules.max_per):
            values[:, number] = _numbered(column_of(catalogue.items, name))
            if _is_the_shelfs_subject(values[:, number], catalogue.items):
                values[:, number] = NO_VALUE
        most = np.array(list(rules.max_per.values()), np.int64)
        if not (rules.max_twins and "title" in catalogue.items):
            return Caps(values, most, 0, np.empty(0, np.int32), Ragged.from_rows([]))
        titles = catalogue.items["title"].fillna("").str.strip()
        table = title_words(tuple(titles))
        words = Ragged(table.indptr.astype(np.int64), table.indices.astype(np.int32))
        return Caps(values, most, rules.max_twins, _numbered(titles), words)

    def room(self, items: Array) -> int:
        """A length that no list of these items can exceed, because of the caps on columns."""
        rooms = (
            np.minimum(np.bincount(own[own != NO_VALUE]), most).sum() + (own == NO_VALUE).sum()
            for own, most in zip(self.values[items].T, self.most, strict=True)
        )
        return int(min(rooms, default=len(items)))


def _is_the_shelfs_subject(values: Array, items: pd.DataFrame) -> bool:
    """Whether each list of a shelf has one of these values throughout, so a cap only cuts it."""
    if SHELF_ROW not in items:
        return False
    shelved = items[SHELF_ROW] >= 0
    return bool(pd.Series(values)[shelved].groupby(items[SHELF_ROW]).nunique().max() == 1)


def _numbered(texts: pd.Series) -> Array:
    """A number for each text, whatever its case, and `NO_VALUE` for an empty one."""
    return np.asarray(pd.factorize(texts.str.casefold().where(texts != ""))[0], np.int32)


@njit(cache=True)
def has_room(caps: Caps, held: Array, item: int) -> bool:
    """Whether a list that holds these items keeps every cap if `item` joins them."""
    for column in range(len(caps.most)):
        value, alike = caps.values[item, column], 0
        for other in held:
            alike += caps.values[other, column] == value
        if value != NO_VALUE and alike >= caps.most[column]:
            return False
    if not caps.max_twins:
        return True
    # Being near-twins is not transitive, so each twin's own count has to be looked at too.
    for other in held:
        if _are_twins(caps, item, other) and _twins_among(caps, held, other) >= caps.max_twins:
            return False
    return _twins_among(caps, held, item) < caps.max_twins


@njit(cache=True)
def _twins_among(caps: Caps, held: Array, item: int) -> int:
    """How many of `held` are the item's near-twins, or the item itself."""
    count = 0
    for other in held:
        count += _are_twins(caps, item, other)
    return count


@njit(cache=True, inline="always")
def _are_twins(caps: Caps, one: int, other: int) -> bool:
    """Whether the titles are equal, or share two words or more that make up half of each."""
    if caps.titles[one] == caps.titles[other]:
        return caps.titles[one] != NO_VALUE
    starts, words = caps.words
    shared = 0
    for at in range(starts[one], starts[one + 1]):
        for other_at in range(starts[other], starts[other + 1]):
            shared += words[at] == words[other_at]
    longest = max(starts[one + 1] - starts[one], starts[other + 1] - starts[other])
    return shared >= LEAST_SHARED_WORDS and 2 * shared >= longest
