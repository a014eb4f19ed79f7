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
from evenhand.models.solvers.neighbours import Lenders, Nearest, Neighbourhood, is_person, search
from evenhand.spark.blocks import Block, Columns
from evenhand.spark.ragged import Array, Ragged

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# The table of neighbours is broadcast.
MAX_NEIGHBOUR_PAIRS = 100_000_000


class ItemKnn(Neighbourhood):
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

        def report(nearest: Nearest, _: Lenders) -> Iterator[Columns]:
            yield {"found": pa.array([pickle.dumps((nearest.keys, *nearest.found()))])}

        rows = _by_item(training, self.input)
        parts = search(rows, (items, training.users), self, report, "found binary").collect()
        table = sparse.csr_array((items, items))
        for part in parts:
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
        scores: Array = (visits @ self.neighbours).toarray().round(9)
        scores[scores <= 0] = -np.inf
        return scores


def neighbour_table(
    keys: Array, neighbours: Ragged, similarities: Array, items: int
) -> sparse.csr_array:
    places = keys[neighbours.owners()], neighbours.values
    return sparse.csr_array((similarities, places), shape=(items, items))


def _by_item(training: Training, input_: Input) -> DataFrame:
    """The transposed histories: an item's `history` is its users."""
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
