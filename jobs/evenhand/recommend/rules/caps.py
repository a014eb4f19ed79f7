"""How many items of one kind a list may hold: by a column's value, or as near-twins by title."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_values, membership_matrix
from evenhand.dataset.item_texts import title_words
from evenhand.deferred import njit
from evenhand.recommend.rules.settings import Rules
from evenhand.spark.ragged import Array, Ragged

NO_VALUE = -1
LEAST_SHARED_WORDS = 2


class Caps(NamedTuple):
    """The caps of some rules, in a form that Numba accepts."""

    # Each item's values in the capped columns, by number; and each value's cap and column.
    values: Ragged
    most: Array
    columns: Array
    # 0 stands for no cap on near-twins. Equal titles have equal numbers.
    max_twins: int
    titles: Array
    words: Ragged

    @staticmethod
    def of(rules: Rules, catalogue: Catalogue) -> "Caps":
        tables, most, columns = [sparse.csr_array((catalogue.size, 0), dtype=np.int32)], [], []
        for number, (name, cap) in enumerate(rules.max_per.items()):
            table = membership_matrix(
                item_values(catalogue.items, name).str.casefold(), catalogue.size
            )[0]
            if not _is_the_shelfs_subject(table, catalogue.shelf_rows):
                tables.append(table)
                most += [cap] * table.shape[1]
                columns += [number] * table.shape[1]
        values = _rows(sparse.hstack(tables, format="csr"))
        by_column = values, np.array(most, np.int64), np.array(columns, np.int64)
        if not (rules.max_twins and "title" in catalogue.items):
            return Caps(*by_column, 0, np.empty(0, np.int32), Ragged.from_rows([]))
        titles = catalogue.items["title"].fillna("").str.strip()
        words = _rows(title_words(tuple(titles)))
        return Caps(*by_column, rules.max_twins, _numbered(titles), words)

    def room(self, items: Array) -> int:
        """A length that no list of these items can exceed, because of the caps on columns."""
        offered = self.values.where(np.isin(self.values.owners(), items))
        places = np.minimum(np.bincount(offered.values, minlength=len(self.most)), self.most)
        rooms = [len(items)]
        for column in np.unique(self.columns):
            capped = offered.where(self.columns[offered.values] == column).lengths > 0
            rooms.append(places[self.columns == column].sum() + len(items) - capped.sum())
        return int(min(rooms))


def _is_the_shelfs_subject(values: sparse.csr_array, shelf_rows: sparse.csr_array | None) -> bool:
    """Whether each list of a shelf has one of these values throughout, so a cap only cuts it."""
    if shelf_rows is None or not values.nnz:
        return False
    commonest = (shelf_rows @ values).max(axis=1).toarray().ravel()
    return bool(((commonest == 0) | (commonest == shelf_rows.sum(axis=1))).all())


def _rows(table: sparse.csr_array) -> Ragged:
    return Ragged(table.indptr.astype(np.int64), table.indices.astype(np.int32))


def _numbered(texts: pd.Series) -> Array:
    """A number for each text, whatever its case, and `NO_VALUE` for an empty one."""
    return np.asarray(pd.factorize(texts.str.casefold().where(texts != ""))[0], np.int32)


@njit(cache=True)
def has_room(caps: Caps, held: Array, item: int) -> bool:
    """Whether a list that holds these items keeps every cap if `item` joins them."""
    starts, values = caps.values
    for at in range(starts[item], starts[item + 1]):
        alike = 0
        for other in held:
            for other_at in range(starts[other], starts[other + 1]):
                alike += values[other_at] == values[at]
        if alike >= caps.most[values[at]]:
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
