"""Item-based neighbours: each item of a history adds its similarity to its own k nearest items."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from evenhand.dataset.settings import Input
from evenhand.dataset.training import Training, input_columns, interaction_matrix
from evenhand.deferred import F, np, pa, sparse
from evenhand.errors import InputError
from evenhand.models.base import Fitted
from evenhand.models.reasons import Reasons, explain_by_table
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

# The table of neighbours is broadcast.
MAX_NEIGHBOUR_PAIRS = 100_000_000


class ItemKnn(Neighbourhood):
    """Item-based neighbours: each item of a history adds its similarity to its own nearest items.

    Items × `neighbours` may be up to 100 million. A user with over 10,000 items gets a list, but
    does not count towards the similarities.
    """

    explanation = "Offers the items whose users overlap most with those of the user's items."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["item_knn"] = "item_knn"

    def fit(self, training: Training) -> Fitted:
        items = training.catalogue.size
        if items * self.neighbours > MAX_NEIGHBOUR_PAIRS:
            raise InputError(
                f"item_knn holds at most {MAX_NEIGHBOUR_PAIRS:,} neighbours in all: with "
                f"{items:,} items, set neighbours to {MAX_NEIGHBOUR_PAIRS // items} or fewer."
            )

        def to_columns(nearest: NearestRows, _: NeighbourRows) -> Iterator[Columns]:
            yield {"table": pa.array([pickle.dumps((nearest.keys, *nearest.neighbours()))])}

        rows = _by_item(training, self.input)
        parts = find_neighbours(rows, (items, training.users), self, to_columns, "table binary")
        table = sparse.csr_array((items, items))
        for part in parts.collect():
            keys, neighbours, similarities = pickle.loads(part[0])
            table += neighbour_table(keys, neighbours, similarities, items)
        return Fitted(ItemKnnScorer(table, self.input))


@dataclass(frozen=True)
class ItemKnnScorer:
    # Row j holds the similarities of j's neighbours.
    neighbours: sparse.csr_array
    input: Input

    def score(self, users: Block, exclude: Callable[[Array], None]) -> Array:
        visits = interaction_matrix(users, self.input, self.neighbours.shape[0])
        # Sums that differ only by rounding must tie.
        scores: Array = (visits @ self.neighbours).toarray().round(9)
        scores[scores <= 0] = -np.inf
        return scores

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        visits = interaction_matrix(users, self.input, self.neighbours.shape[0])
        return explain_by_table(visits, self.neighbours, items, blocked)


def neighbour_table(
    keys: Array, neighbours: Ragged, similarities: Array, items: int
) -> sparse.csr_array:
    """Returns items × items, with the similarities of the neighbours of the items `keys`."""
    cells = keys[neighbours.owners()], neighbours.values
    return sparse.csr_array((similarities, cells), shape=(items, items))


def _by_item(training: Training, input_: Input) -> DataFrame:
    """Returns the transposed histories: an item's `history` is its users."""
    weights = input_columns(input_, training.histories.columns)
    visit = F.struct(F.col("user").alias("history"), *weights)
    return (
        training.interactions(input_)
        .where(is_person())
        .select("user", F.inline(F.arrays_zip("history", *weights)))
        .groupBy(F.col("history").alias("key"))
        .agg(F.sort_array(F.collect_list(visit)).alias("visits"))
        .select(
            "key",
            *(F.col("visits")[name].alias(name) for name in ("history", *weights)),
            F.lit(True).alias("eligible"),
        )
    )
