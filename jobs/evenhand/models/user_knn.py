"""User-based neighbours: an item's score is the similarity-weighted vote of the k nearest users."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from evenhand.dataset.training import Training
from evenhand.deferred import F, np, sparse
from evenhand.models.base import Fitted
from evenhand.models.solvers.neighbours import Lenders, Nearest, Neighbourhood, is_person, search
from evenhand.spark.blocks import Block, Columns
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

VOTERS_PER_BLOCK = 50_000


class UserKnn(Neighbourhood):
    explanation = "Offers what the users with the most similar histories chose."
    lists_for = ("user",)

    type: Literal["user_knn"] = "user_knn"

    def fit(self, training: Training) -> Fitted:
        scorer, votes = fit_votes(self, training)
        return Fitted(scorer, per_user=(votes,))


@dataclass(frozen=True)
class VoteScorer:
    key: str
    items: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        voted, votes = users.ragged(f"voted_{self.key}"), users.ragged(f"votes_{self.key}")
        scores = np.full((len(users), self.items), -np.inf)
        scores[voted.owners(), voted.values] = votes.values
        return scores


def fit_votes(settings: Neighbourhood, training: Training) -> tuple[VoteScorer, DataFrame]:
    key, items = settings.key, training.catalogue.size

    def report(nearest: Nearest, lenders: Lenders) -> Iterator[Columns]:
        for users, voted, votes in count_votes(nearest, lenders):
            yield {"user": users, f"voted_{key}": voted, f"votes_{key}": votes}

    rows = (
        training.interactions(settings.input)
        .where(F.size("history") > 0)
        .withColumnRenamed("user", "key")
        .withColumn("eligible", is_person())
    )
    schema = f"user int, voted_{key} array<int>, votes_{key} array<double>"
    votes = search(rows, (training.users, items), settings, report, schema, keep_lenders=True)
    return VoteScorer(key, items), votes.localCheckpoint()


def count_votes(nearest: Nearest, lenders: Lenders) -> Iterator[tuple[Array, Ragged, Ragged]]:
    """Adds up the neighbours' votes, for some users at a time.

    It yields those users, the items whose votes add up to more than 0, and those sums.
    """
    keys = np.concatenate([keys for keys, _ in lenders])
    order = np.argsort(keys)
    histories = sparse.vstack([rows for _, rows in lenders], "csr", np.float64)[order]
    neighbours, similarities = nearest.found()
    weights = sparse.csr_array(
        (similarities, np.searchsorted(keys[order], neighbours.values), neighbours.offsets),
        shape=(neighbours.size, len(keys)),
    )
    step = VOTERS_PER_BLOCK // int(neighbours.lengths.max(initial=1))
    for start in range(0, neighbours.size, step):
        sums = weights[start : start + step] @ histories
        votes = Ragged(sums.indptr, sums.data.round(9))
        positive = votes.values > 0
        voted = votes.with_values(sums.indices)
        yield nearest.keys[start : start + step], voted.where(positive), votes.where(positive)
