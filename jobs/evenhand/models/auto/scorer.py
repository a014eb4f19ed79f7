"""Scores users on the executors: the sources propose, and one method orders them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from evenhand.deferred import njit
from evenhand.models.auto.forest import Forest
from evenhand.models.auto.proposals import VOTES, Proposals, Proposer, mean_of_top
from evenhand.ragged import Array, Ragged
from evenhand.spark.blocks import Block

# What the votes add where one source decides. They order what it has no opinion of.
TIE_BREAK = 1e-6


@dataclass(frozen=True)
class AutoScorer:
    proposer: Proposer
    # The ranker's, or the name of a source that decides alone. With neither, the votes decide.
    forest: Forest | None = None
    source: str | None = None

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        found = self.proposer(users.without_truth(), exclude)
        own = found.items.with_values(self._of_candidates(found))
        scores = below(own.padded(np.inf).min(axis=1, initial=1), found.complete)
        scores[own.owners(), found.items.values] = own.values
        return scores

    def _of_candidates(self, found: Proposals) -> Array:
        if self.source:
            own = np.maximum(found.features[f"{self.source}/relative"], 0)
            return own + TIE_BREAK * found.features[VOTES]
        if self.forest is None:
            return found.features[VOTES]
        return tempered(found.items.with_values(expit(self.forest.score(found.matrix()))))


def tempered(chances: Ragged) -> Array:
    """Each user's chances, over the square root of the mean of their best.

    Exposure prices are the same for everyone. On bare chances, they would take the whole list of a
    user whose chances are all small, and leave alone that of a regular.
    """
    owners = chances.owners()
    best_first = chances.with_values(chances.values[np.lexsort((-chances.values, owners))])
    return np.asarray(chances.values / np.sqrt(mean_of_top(best_first))[owners])


# Without leave to reorder, the search for the largest score would not be vectorised.
@njit(cache=True, nogil=True, fastmath={"reassoc", "nnan", "nsz"})
def below(ceilings: Array, scores: Array) -> Array:
    """Squeezes each row of scores, in the same order, between 0 and half its ceiling.

    FA*IR's reserves and a `depth` beyond the candidates are drawn from these.
    """
    number = scores.dtype.type
    for user, ceiling in enumerate(ceilings):
        row, largest = scores[user], number(1e-15)
        for item in range(len(row)):
            size = abs(row[item])
            largest = max(largest, size if size < np.inf else number(0))
        scale, middle = number(ceiling / 5 / largest), number(0.3 * ceiling)
        for item in range(len(row)):
            row[item] = row[item] * scale + middle
    return scores
