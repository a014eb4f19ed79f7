"""What is written about items, as sparse matrices of words."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from evenhand.catalogue import column_names
from evenhand.deferred import njit, np, pd, sparse
from evenhand.ragged import Array

# Numbers are no words: they are mostly sizes, years, prices and ids.
LETTER = r"[^\W\d_]"
FILLERS = ["the", "and", "for", "with"]
# A word that a larger share of the items has tells none of them apart.
MOST_SHARE = 0.5
# Of an item's text. Whole descriptions would take gigabytes, and the title comes early.
MOST_LETTERS = 300
# A run asks again for each shelf and each stage, about the items of the same few folds.
REMEMBERED = 4


@dataclass(frozen=True)
class Texts:
    """The TF-IDF of the words, and pairs of words, in all that is known of each item."""

    # Items × terms, with rows of unit length, and the same by term.
    vectors: sparse.csr_array
    by_term: sparse.csr_array

    @staticmethod
    def of(items: pd.DataFrame) -> Texts:
        texts = pd.Series("", items.index)
        for column in column_names(items).values():
            texts += " " + items[column].fillna("").astype(str)
        return _tf_idf(tuple(texts.str[:MOST_LETTERS]))

    def only(self, items: Array) -> Texts:
        """The same, but `add_likeness` has a column only for each of these items."""
        return Texts(self.vectors, self.vectors[items].T.tocsr())

    def add_likeness(self, histories: sparse.csr_array, scores: Array, weight: float = 1) -> None:
        """Adds to users × items `weight` times the cosine of each history's text and item's."""
        own, others = histories @ self.vectors, self.by_term
        lengths = np.sqrt(own.multiply(own).sum(axis=1))
        shares = own.data * weight / np.repeat(lengths, np.diff(own.indptr))
        rows = own.indptr, own.indices, shares.astype(np.float32)
        _add_product(rows, (others.indptr, others.indices, others.data), scores)


@lru_cache(maxsize=REMEMBERED)
def title_words(titles: tuple[str, ...]) -> sparse.csr_array:
    """Titles × words, with a 1 for each telling word of three letters or more."""
    from sklearn.feature_extraction.text import CountVectorizer

    return _table(titles, CountVectorizer(token_pattern=LETTER + "{3,}", stop_words=FILLERS))


@lru_cache(maxsize=REMEMBERED)
def _tf_idf(texts: tuple[str, ...]) -> Texts:
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectors = _table(texts, TfidfVectorizer(token_pattern=LETTER + "{2,}", ngram_range=(1, 2)))
    return Texts(vectors, vectors.T.tocsr())


def _table(texts: tuple[str, ...], reader: Any) -> sparse.csr_array:
    reader.set_params(binary=True, max_df=MOST_SHARE, dtype=np.float32)
    try:
        return sparse.csr_array(reader.fit_transform(texts))
    except ValueError:
        # That is how it says that no word is left.
        return sparse.csr_array((len(texts), 1), dtype=np.float32)


@njit(cache=True, nogil=True)
def _add_product(
    left: tuple[Array, Array, Array], right: tuple[Array, Array, Array], total: Array
) -> None:
    """Adds the product of two CSR matrices to a dense one. SciPy would build a third first."""
    (starts, terms, weights), (term_starts, items, values) = left, right
    for row in range(len(total)):
        for at in range(starts[row], starts[row + 1]):
            for entry in range(term_starts[terms[at]], term_starts[terms[at] + 1]):
                total[row, np.uint32(items[entry])] += weights[at] * values[entry]
