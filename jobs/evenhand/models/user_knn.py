"""User-based neighbours: an item's score is the similarity-weighted vote of the k nearest users."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from evenhand.dataset.training import Training
from evenhand.deferred import F, np, sparse
from evenhand.models.base import Fitted
from evenhand.models.solvers.neighbours import (
    NearestRows,
    Neighbourhood,
    NeighbourRows,
    find_neighbours,
    is_person,
)
from evenhand.spark.blocks import Block, Columns
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Votes are added up for as many users at a time as have so many neighbours in all.
VOTERS_PER_BLOCK = 50_000


class UserKnn(Neighbourhood):
    """User-based neighbours: the nearest users vote for their items, weighted by their similarity.

    A user with over 10,000 items gets a list, but is nobody's neighbour.
    """

    explanation = "Offers what the users with the most similar histories chose."
    lists_for = ("user",)

    type: Literal["user_knn"] = "user_knn"

    def fit(self, training: Training) -> Fitted:
        scorer, votes = fit_votes(self, training)
        return Fitted(scorer, per_user=(votes,))


@dataclass(frozen=True)
class VoteScorer:
    """Reads the votes from the users' state, whose columns are named after the model's `key`."""

    key: str
    item_count: int

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        voted, votes = users.ragged(f"voted_{self.key}"), users.ragged(f"votes_{self.key}")
        scores = np.full((len(users), self.item_count), -np.inf)
        scores[voted.owners(), voted.values] = votes.values
        return scores


def fit_votes(settings: Neighbourhood, training: Training) -> tuple[VoteScorer, DataFrame]:
    """Finds every user's votes. Returns the scorer, and the `per_user` state that it reads."""
    key, items = settings.key, training.catalogue.size

    def to_columns(nearest: NearestRows, neighbour_rows: NeighbourRows) -> Iterator[Columns]:
        for users, voted, votes in count_votes(nearest, neighbour_rows):
            yield {"user": users, f"voted_{key}": voted, f"votes_{key}": votes}

    rows = (
        training.interactions(settings.input)
        .where(F.size("history") > 0)
        .withColumnRenamed("user", "key")
        .withColumn("eligible", is_person())
    )
    schema = f"user int, voted_{key} array<int>, votes_{key} array<double>"
    votes = find_neighbours(
        rows, (training.users, items), settings, to_columns, schema, keep_rows=True
    )
    return VoteScorer(key, items), votes.localCheckpoint()


def count_votes(
    nearest: NearestRows, neighbour_rows: NeighbourRows
) -> Iterator[tuple[Array, Ragged, Ragged]]:
    """Adds up the neighbours' votes, for some users at a time.

    It yields those users, the items whose votes add up to more than 0, and those sums.
    """
    keys = np.concatenate([keys for keys, _ in neighbour_rows])
    order = np.argsort(keys)
    histories = sparse.vstack([rows for _, rows in neighbour_rows], "csr", np.float64)[order]
    neighbours, similarities = nearest.neighbours()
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
