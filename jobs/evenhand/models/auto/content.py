"""What `auto` learns from the items' columns: the candidate model `content`, and its features.

Each column becomes a set of values for each item: its cell's values, its title's words, or the
range that a price or another measure lies in. A column is used only if items with the same value
have similar users. An item with a single event is then reached through the values that it shares.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import (
    holds_titles,
    item_column,
    item_column_names,
    item_values,
    membership_matrix,
)
from evenhand.dataset.item_texts import MAX_CHARACTERS, title_words
from evenhand.deferred import np, pd, sparse
from evenhand.ingest.readers.column_names import LIST_COLUMN_NAME, columns_named_like
from evenhand.models.auto.features import Features, group_name, products_at
from evenhand.models.shelf_training import HALF_TRUST_USERS
from evenhand.models.solvers.recency import Fading
from evenhand.models.solvers.sparse_scorers import SparseScorer
from evenhand.models.topk import scores_at, top_k_sparse
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged

CONTENT = "content"
# At most so many columns are used: those whose values say the most about who takes an item.
MAX_COLUMNS = 6
# A column must say more than chance would, by this many standard errors.
CLEAR_EVIDENCE = 2
# A column in which this share of the cells are distinct holds ids, links or descriptions.
FREE_TEXT = 0.9
# Most of a column's numbers fall into about so many ranges, if those are of equal width.
EVEN_RANGES = 8
# Each value offers so many of its best-selling items.
PER_VALUE = 50
# The part of an item's share of sales that is its trend. The rest is its all-time popularity.
TREND_WEIGHT = 0.7
# A value's share of everyone's sales counts as this much more, or rare values would have any lift.
RARE_SHARE = 1e-3
# How the history fades: for the candidates, for the user's taste in values, and for likeness.
OFFERS, TASTE = Fading(items=100), Fading(days=120)
LIKENESS = {"like_recent": Fading(items=5), "like_last": Fading(items=0.5)}


@dataclass(frozen=True)
class Column:
    """One column, as three matrices of items × values."""

    # An item's values, with equal weights that add up to 1.
    values: sparse.csr_array
    # The same, over each value's share of all sales.
    rarity: sparse.csr_array
    # The item's share of each of its values' sales.
    sales: sparse.csr_array

    @staticmethod
    def of(membership: sparse.csr_array, item_sales: Array) -> Column:
        values = _unit_rows(membership, order=1)
        totals = item_sales @ values
        rarity, sales = values / (totals + RARE_SHARE), values * item_sales[:, None] / totals
        return Column(values, _as_csr(rarity), _as_csr(sales))


@dataclass(frozen=True)
class ContentScorer(SparseScorer):
    """Scores the best sellers of the brands, categories and so on that the user's history has."""

    columns: dict[str, Column]
    # Items × the values of all columns: as in `Column.values`, and as TF-IDF of unit length.
    values: sparse.csr_array
    vectors: sparse.csr_array
    # Those values × items, with `Column.sales` of each value's best sellers.
    best_sellers: sparse.csr_array

    @staticmethod
    def of(catalogue: Catalogue, unit_factors: Array) -> ContentScorer | None:
        """Returns the scorer of the `useful_columns`, or None if there are none."""
        if not (memberships := useful_columns(catalogue, unit_factors)):
            return None
        sales = (
            TREND_WEIGHT * catalogue.trend
            + (1 - TREND_WEIGHT) * catalogue.pop / catalogue.pop.sum()
        )
        columns = {name: Column.of(membership, sales) for name, membership in memberships.items()}
        every_value = sparse.hstack(list(memberships.values()), "csr")
        vectors = _unit_rows(
            every_value * np.log(catalogue.size / every_value.sum(axis=0)), order=2
        )
        by_value = _as_csr(sparse.hstack([column.sales for column in columns.values()]).T)
        best = top_k_sparse(by_value, PER_VALUE)
        parts = scores_at(by_value, best), best.values, best.offsets
        values = sparse.hstack([column.values for column in columns.values()], "csr")
        return ContentScorer(
            columns, values, vectors, _as_csr(sparse.csr_array(parts, by_value.shape))
        )

    def sparse_scores(self, users: Block) -> sparse.csr_array:
        return OFFERS.weights(users, self.values.shape[0]) @ self.values @ self.best_sellers

    def features(self, users: Block, items: Ragged) -> Features:
        """Returns how well each candidate's values suit its user, in each column and in all."""
        size, features = self.values.shape[0], {}
        history = _unit_rows(TASTE.weights(users, size), order=1)
        for name, column in self.columns.items():
            # The share of the user's history that has each value.
            shares, group = history @ column.values, group_name("items", name)
            features[f"{group}/lift"] = products_at(shares, column.rarity, items)
            features[f"{group}/expected_share"] = products_at(shares, column.sales, items)
        for name, fading in LIKENESS.items():
            profiles = _unit_rows(fading.weights(users, size) @ self.vectors, order=2)
            features[f"{CONTENT}/{name}"] = products_at(profiles, self.vectors, items)
        return features


def useful_columns(catalogue: Catalogue, unit_factors: Array) -> dict[str, sparse.csr_array]:
    """Returns items × values of the columns that say the most about who takes an item, by name."""
    memberships = dict(_memberships(catalogue))
    if not memberships:
        return {}
    trust = catalogue.pop / (catalogue.pop + HALF_TRUST_USERS)
    factors = (unit_factors - trust @ unit_factors / trust.sum()) * trust[:, None]
    measured = {name: coherence(membership, factors) for name, membership in memberships.items()}
    clear = [name for name, (effect, error) in measured.items() if effect > CLEAR_EVIDENCE * error]
    best = sorted(clear, key=lambda name: -measured[name][0])[:MAX_COLUMNS]
    return {name: membership for name, membership in memberships.items() if name in best}


def coherence(membership: sparse.csr_array, factors: Array) -> tuple[float, float]:
    """Returns how alike the centred factors of items with the same value are, and its error.

    It adds up the products of all such pairs, each over the number of items with that value. The
    standard error is that under values which were assigned at random.
    """
    sizes, totals = membership.sum(axis=0), membership.T @ factors
    products = (totals**2).sum(axis=1) - (factors**2).sum(axis=1) @ membership
    variance_of_pair = ((factors.T @ factors / len(factors)) ** 2).sum()
    error = np.sqrt(2 * ((sizes - 1) / sizes).sum() * variance_of_pair)
    # A column with many values for each item would otherwise win by their number.
    values_per_item = membership.nnz / np.count_nonzero(membership.sum(axis=1))
    return float((products / sizes).sum() / values_per_item), float(error / values_per_item)


def _memberships(catalogue: Catalogue) -> Iterator[tuple[str, sparse.csr_array]]:
    """Yields each column's name and its items × values, with the values that items share."""
    items = catalogue.items
    seen: list[pd.Series] = []
    found = {} if catalogue.prices is None else {"price": _ranges(catalogue.prices)}
    # A role's column is there under its header too, and that is the name that users know.
    for name in reversed(item_column_names(items)):
        cells = item_column(items, name)
        is_the_price = "price" in found and columns_named_like([name], "price")
        if not is_the_price and not any(map(cells.equals, seen)):
            seen.append(cells)
            found[name] = _values(items, name, cells)
    for name, membership in sorted(found.items()):
        sizes = membership.sum(axis=0)
        if (is_shared := (sizes > 1) & (sizes < len(items))).any():
            yield name, _as_csr(membership[:, is_shared])


def _values(items: pd.DataFrame, name: str, cells: pd.Series) -> sparse.csr_array:
    filled = cells[cells != ""]
    distinct = pd.Series(filled.unique(), dtype=object)
    # Whole numbers are taken for labels, since they are as often codes or years as measures.
    if distinct.str.fullmatch(r"-?\d+[.,]\d*[1-9]\d*").sum() * 2 > len(distinct):
        return _ranges(pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float))
    if holds_titles(items, name):
        return title_words(tuple(cells.str[:MAX_CHARACTERS]))
    is_list = re.search(LIST_COLUMN_NAME, name) or distinct.str.contains(r"^[\[{]|\|").mean() > 0.5
    if len(distinct) > FREE_TEXT * len(filled) and not is_list:
        return sparse.csr_array((len(items), 0))
    return membership_matrix(item_values(items, name), len(items))[0]


def _ranges(numbers: Array) -> sparse.csr_array:
    """Gives each number a range. Unlike quantiles, these hardly ever move as items come and go.

    Amounts such as prices get two ranges for each doubling. Others, such as latitudes, get ranges
    of equal width, which is a power of two.
    """
    known = pd.Series(numbers)[np.isfinite(numbers)]
    low, high = known.quantile([0.1, 0.9])
    if known.min() >= 0 and (high > 4 * low or high == low):
        ranges = np.floor(2 * np.log2(known[known > 0]))
    else:
        ranges = known // 2 ** np.round(np.log2((high - low or 1) / EVEN_RANGES))
    return membership_matrix(ranges, len(numbers))[0]


def _unit_rows(matrix: sparse.sparray, order: int) -> sparse.csr_array:
    """Scales each row to a length of 1 in the norm of that order. No entry may be negative."""
    rows = sparse.csr_array(matrix)
    owners = Ragged(rows.indptr, rows.indices).owners()
    lengths = np.bincount(owners, rows.data.astype(float) ** order) ** (1 / order)
    scaled = (rows.data / np.maximum(lengths[owners], 1e-30)).astype(np.float32)
    return sparse.csr_array((scaled, rows.indices, rows.indptr), rows.shape)


def _as_csr(matrix: sparse.sparray) -> sparse.csr_array:
    """Returns the matrix in the 32-bit types for which the kernels are compiled."""
    rows = sparse.csr_array(matrix, dtype=np.float32)
    parts = rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return sparse.csr_array(parts, rows.shape)
