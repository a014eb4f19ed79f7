"""Small matrices and blocks for the tests of models, and a numeric gradient."""

import numpy as np
from scipy import sparse

from evenhand.models.base import with_states
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged


def counts_of(histories, items):
    """A users × items matrix of visit counts."""
    return np.array([np.bincount(np.array(row, int), minlength=items) for row in histories], float)


def visits_of(counts):
    return sparse.csr_array(np.asarray(counts, np.float32))


def block_of(counts):
    visits = visits_of(counts)
    history = Ragged(visits.indptr, visits.indices)
    users = np.arange(len(counts), dtype=np.int32)
    return Block.of({"user": users, "history": history, "counts": history.with_values(visits.data)})


def scores_of(model, training):
    """Every user's raw scores, with nothing excluded."""
    users = with_states(training.histories, model.per_user)
    block = Block.stacked(map(Block, users.orderBy("user")._collect_as_arrow()))
    return model.scorer.score(block, lambda scores: None)


def numeric_gradient(function, point, step=1e-5):
    """By central differences. `function` reads `point`, which is changed in place and restored."""
    gradient = np.zeros(point.shape)
    for at in np.ndindex(point.shape):
        original = point[at]
        point[at] = original + step
        above = function()
        point[at] = original - step
        gradient[at] = (above - function()) / (2 * step)
        point[at] = original
    return gradient


def top_unseen(scores, seen, k):
    return np.argsort(-np.where(seen, -np.inf, scores), axis=1, kind="stable")[:, :k]
