"""How well each user's list foresees the held-out items. A user without a list scores zero."""

import numpy as np

from evenhand.dataset.weights import discounts, ideal_dcg
from evenhand.metrics.inputs import Lists, Users
from evenhand.metrics.list_stats import ACCURACY as ACCURACY
from evenhand.spark.ragged import Array, Ragged


def accuracy(lists: Lists, users: Users) -> dict[str, Array]:
    return hit_metrics(lists, users.truth)


def hit_metrics(lists: Lists, truth: Ragged) -> dict[str, Array]:
    """Each accuracy metric, for each user. All must have some truth."""
    found = in_same_row(lists.entries, truth)
    owners, positions = lists.owners[found], lists.positions[found]
    hits = np.bincount(owners, minlength=truth.size)
    hits_so_far = lists.entries.where(found).positions() + 1
    precisions = np.bincount(owners, hits_so_far / (positions + 1), truth.size)
    precision, gain = hits / lists.k, _ndcg(lists, truth, found)
    return {
        "ndcg": gain,
        "precision": precision,
        "recall": hits / truth.lengths,
        "hit_rate": np.minimum(hits, 1.0),
        "map": precisions / np.minimum(truth.lengths, lists.k),
        "ndcg_served": np.where(lists.served, gain, np.nan),
        "precision_served": np.where(lists.served, precision, np.nan),
        "user_coverage": lists.served.astype(float),
    }


def ndcg(lists: Ragged, truth: Ragged, k: int) -> Array:
    """Each row's nDCG at k. It is NaN where `truth` is empty, since that is no test user."""
    top = Lists.top(lists, k)
    return _ndcg(top, truth, in_same_row(top.entries, truth))


def _ndcg(lists: Lists, truth: Ragged, found: Array) -> Array:
    weights = discounts(lists.k)
    gain = np.bincount(lists.owners[found], weights[lists.positions[found]], truth.size)
    return gain / ideal_dcg(truth, lists.k)


def in_same_row(entries: Ragged, truth: Ragged) -> Array:
    """Whether each entry is in the same row of `truth`."""
    wanted = np.append(np.sort(truth.pair_keys()), np.iinfo(np.int64).max)
    offered = entries.pair_keys()
    return np.asarray(wanted[np.searchsorted(wanted, offered)] == offered)
