"""The words of items' titles and descriptions, as sparse matrices."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from evenhand.catalogue import column_names
from evenhand.deferred import np, pd, sparse

# Three letters or more. Numbers and short words are mostly sizes, years and counts.
WORD = r"[^\W\d_]{3,}"
FILLERS = ["the", "and", "for", "with"]
# A word that a larger share of the items has tells none of them apart.
MOST_SHARE = 0.5


# A run asks again for each shelf and each stage, about the items of the same few folds.
@lru_cache(maxsize=8)
def word_table(texts: tuple[str, ...]) -> sparse.csr_array:
    """Texts × words, with a 1 for each telling word of a text. A row's words are ascending."""
    from sklearn.feature_extraction.text import CountVectorizer

    settings: dict[str, Any] = {"token_pattern": WORD, "stop_words": FILLERS, "max_df": MOST_SHARE}
    try:
        table = CountVectorizer(binary=True, dtype=np.float32, **settings).fit_transform(texts)
    except ValueError:
        # That is how it says that no word is left.
        return sparse.csr_array((len(texts), 1), dtype=np.float32)
    return sparse.csr_array(table.sorted_indices())


def item_vectors(items: pd.DataFrame) -> sparse.csr_array:
    """Items × words: the TF-IDF of all the text that is known of each item, at unit length."""
    from sklearn.feature_extraction.text import TfidfTransformer

    texts = pd.Series("", items.index)
    for column in column_names(items).values():
        texts += " " + items[column].fillna("").astype(str)
    words = word_table(tuple(texts))
    # A word of one item alone, such as its id, links it to nothing.
    shared = words.multiply(words.sum(axis=0) > 1).tocsr()
    shared.eliminate_zeros()
    return sparse.csr_array(TfidfTransformer().fit_transform(shared), dtype=np.float32)
