"""Further features from the table of `graph`, for a log without times, which has little else."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from evenhand.dataset.training import interaction_matrix
from evenhand.deferred import np, sparse
from evenhand.models.auto.features import Features, mean_of_best, products_at
from evenhand.models.graph import SHRINKAGE
from evenhand.models.solvers.sparse_scorers import table_product
from evenhand.models.topk import scores_at
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array, Ragged


@dataclass(frozen=True)
class GraphFeatures:
    """Says how a candidate's score comes about, and how the candidate lies in the graph."""

    # Row i holds what item i of a history adds to the score of each of its neighbours.
    table: sparse.csr_array
    pop: Array

    def __call__(self, users: Block, items: Ragged) -> Features:
        table, (links, squares), (out_strength, in_strength) = (
            self.table,
            self._variants,
            self._totals,
        )
        history = interaction_matrix(users, "binary", len(self.pop))
        scores, own_items = table_product(history, table), users.ragged("history")

        def summed(weights: Array, of_table: sparse.csr_array) -> Array:
            """Returns the candidates' scores, with these weights for the items of the history."""
            parts = weights.astype(np.float32), history.indices, history.indptr
            product = table_product(sparse.csr_array(parts, history.shape), of_table)
            return np.maximum(scores_at(product, items), 0)

        root_pop = np.sqrt(self.pop[own_items.values] + SHRINKAGE)
        row_sums = np.maximum(out_strength[items.values], 1e-20)
        unscaled = {
            "of_strong_links": np.sqrt(summed(history.data, squares)),
            "of_rare_items": summed(1 / root_pop, table),
            "of_common_items": summed(root_pop, table),
            # An item is typical of a history if the rest of that history gives it a high score.
            "of_typical_items": summed(np.maximum(scores_at(scores, own_items), 0), table),
            "of_its_neighbours": products_at(scores, table, items) / row_sums,
        }
        features = {
            name: values
            / np.maximum(mean_of_best(items.with_values(values)), 1e-20)[items.owners()]
            for name, values in unscaled.items()
        }
        features |= {
            "share_of_history": summed(1 / own_items.lengths[own_items.owners()], links),
            "share_of_neighbours": products_at(history, table, items) / row_sums,
            "out_strength": out_strength[items.values],
            "in_strength": in_strength[items.values],
        }
        return {f"graph/{name}": values for name, values in features.items()}

    @cached_property
    def _variants(self) -> list[sparse.csr_array]:
        """The table with ones for its entries, and with their squares."""
        data, *pattern = self.table.data, self.table.indices, self.table.indptr
        return [sparse.csr_array((data**power, *pattern), self.table.shape) for power in (0, 2)]

    @cached_property
    def _totals(self) -> tuple[Array, Array]:
        """What each item adds to the scores of all others, and what they add to its own."""
        return self.table.sum(axis=1), self.table.sum(axis=0)
