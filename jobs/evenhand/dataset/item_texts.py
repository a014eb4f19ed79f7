"""The words in items' titles and other columns, as sparse matrices, to find similar items."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from evenhand.dataset.item_columns import item_column_names
from evenhand.deferred import njit, np, pd, sparse
from evenhand.spark.ragged import Array

# Numbers are no words: they are mostly sizes, years, prices and ids.
LETTER = r"[^\W\d_]"
# The scripts that put no spaces between words: Chinese characters; and Japanese kana, Thai, Lao,
# Tibetan, Burmese and Khmer.
HAN = r"\u3005\u3400-\u9fff\U00020000-\U0003ffff"
UNSPACED = HAN + r"\u3041-\u30ff\u0e00-\u109f\u1780-\u17ff"
# What Hebrew and Arabic write or leave out at will: vowel points and the stretching stroke.
# Joiners only choose a letter's shape.
OPTIONAL_MARKS = r"[\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u0670\u0640\u200c\u200d]"
ARABIC_ARTICLE = r"\b\u0627\u0644(?=\w\w)"
# Arabic also writes an alef with or without its hamza.
ALEFS = str.maketrans("\u0622\u0623\u0625", "\u0627" * 3)
STOP_WORDS = ["the", "and", "for", "with"]
# A word that a larger share of the items has tells none of them apart.
MAX_ITEM_SHARE = 0.5
# The length at which an item's text is cut. Whole descriptions would take gigabytes.
MAX_CHARACTERS = 300
# A run asks again for each shelf and each stage, about the items of the same few folds.
CACHED_TABLES = 4


@dataclass(frozen=True)
class ItemTexts:
    """The TF-IDF of the words, and pairs of words, in all that is known of each item."""

    # Items × terms, with rows of unit length, and the same by term.
    vectors: sparse.csr_array
    by_term: sparse.csr_array

    @staticmethod
    def of(items: pd.DataFrame) -> ItemTexts:
        texts = pd.Series("", items.index)
        for column in item_column_names(items).values():
            texts += " " + items[column].fillna("").astype(str)
        return _tf_idf(tuple(texts.str[:MAX_CHARACTERS]))

    def only(self, items: Array) -> ItemTexts:
        """Returns the same texts, whose `add_similarity` has a column only for these items."""
        return ItemTexts(self.vectors, self.vectors[items].T.tocsr())

    def add_similarity(self, histories: sparse.csr_array, scores: Array, weight: float = 1) -> None:
        """Adds `weight` × the cosine of each history's text and each item's to users × items."""
        profiles, by_term = histories @ self.vectors, self.by_term
        lengths = np.sqrt(profiles.multiply(profiles).sum(axis=1))
        shares = profiles.data * weight / np.repeat(lengths, np.diff(profiles.indptr))
        rows = profiles.indptr, profiles.indices, shares.astype(np.float32)
        _add_product(rows, (by_term.indptr, by_term.indices, by_term.data), scores)


@lru_cache(maxsize=CACHED_TABLES)
def title_words(titles: tuple[str, ...]) -> sparse.csr_array:
    """Returns titles × words, with a 1 for each word that is neither short nor a stop word."""
    from sklearn.feature_extraction.text import CountVectorizer

    def keywords(title: str) -> list[str]:
        # Below this lie the alphabets of Europe. In other scripts, two signs are a whole noun.
        return [
            word
            for word in words(title)
            if (len(word) > 2 or word > "\u0590") and word not in STOP_WORDS
        ]

    return _vectorize(titles, CountVectorizer(analyzer=keywords))


def words(text: str) -> list[str]:
    """Returns the words of two letters or more, in lower case. They are not stemmed.

    In a script without spaces, each two neighbouring signs stand in for a word, as in Lucene's
    CJK analyzer. That needs no dictionary.
    """
    if text.isascii():
        return re.findall("[a-z]{2,}", text.lower())
    sign, word = _patterns()
    tokens: list[str] = []
    plain = re.sub(OPTIONAL_MARKS, "", unicodedata.normalize("NFKC", text).casefold())
    for unspaced, spaced in word.findall(re.sub(ARABIC_ARTICLE, "", plain).translate(ALEFS)):
        signs = sign.findall(unspaced)
        tokens += map("".join, pairwise(signs)) if len(signs) > 1 else signs or [spaced]
    return tokens


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns patterns for one sign of an unspaced script, and for a run of those or a word."""
    # The vowels of Hindi or Thai are combining marks, which `re` does not count as letters.
    characters = map(chr, range(0x300, 0xABFF))
    marks = "".join(mark for mark in characters if unicodedata.category(mark)[0] == "M")
    sign = f"(?=[{UNSPACED}]){LETTER}[{marks}]*"
    letter = f"(?![{UNSPACED}]){LETTER}"
    return re.compile(sign), re.compile(f"((?:{sign})+)|({letter}(?:{letter}|[{marks}])+)")


@lru_cache(maxsize=CACHED_TABLES)
def _tf_idf(texts: tuple[str, ...]) -> ItemTexts:
    from sklearn.feature_extraction.text import TfidfVectorizer

    def terms(text: str) -> list[str]:
        tokens = words(text)
        # A Chinese character has a meaning by itself, such as "shoe" in every kind of shoe.
        characters = [] if text.isascii() else re.findall(f"[{HAN}]", text)
        return [*tokens, *map(" ".join, pairwise(tokens)), *characters]

    vectors = _vectorize(texts, TfidfVectorizer(analyzer=terms))
    return ItemTexts(vectors, vectors.T.tocsr())


def _vectorize(texts: tuple[str, ...], vectorizer: Any) -> sparse.csr_array:
    vectorizer.set_params(binary=True, max_df=MAX_ITEM_SHARE, dtype=np.float32)
    try:
        return sparse.csr_array(vectorizer.fit_transform(texts))
    except ValueError:
        # That is how scikit-learn says that no word is left.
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
