"""What goes with what: items score by the users whom they share with the items of the history.

This is a walk of two steps on the graph of users and items, as in RP3β (Paudel et al., 2017). It
needs no order of events, and every item of the catalogue has a row in its table.
"""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import Field

from evenhand.dataset.draws import draw_for_pairs
from evenhand.dataset.training import Training, interaction_matrix
from evenhand.deferred import njit, np, sparse
from evenhand.limits import MAX_BASKET_PAIRS
from evenhand.models.solvers.recency import HalfLife
from evenhand.models.solvers.sparse_scorers import (
    SparseTableScorer,
    TableModel,
    in_threads,
    sample_users,
    sparse_table,
)
from evenhand.models.topk import keep_best
from evenhand.spark.blocks import Block, Columns, in_one_task, map_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import single_task_threads

# A shared user counts for their number of items to the power of minus this.
USER_POWER = 0.75
# A pair's sum is divided by (pop + SHRINKAGE) to these powers, of its origin and of its target.
SHRINKAGE, ORIGIN_POWER, TARGET_POWER = 5, 0.65, 0.35
# A longer history is sampled down to about this length, since its pairs grow with the square.
MAX_HISTORY = 500
# No split has this seed, or the sample would depend on what was held out.
SAMPLE_SEED = -3


class Graph(TableModel):
    """Scores items by the users whom they share with the items of the user's history.

    It needs no order of events, and reaches the whole catalogue. A shared user with n items counts
    n^−0.75. The sum is divided by (users + 5)^0.65 of the history's item and (users + 5)^0.35 of
    the scored one. It learns in one task, from about 500 items of each user at most, and from a
    sample of users if there are over 20 million user-item pairs.
    """

    explanation = "Offers the items, however rare, that share users with those in the history."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["graph"] = "graph"
    neighbours: int = Field(200, ge=1, le=1_000)
    """How many neighbours each item keeps. It is lowered if the table would pass 30 million
    entries."""
    half_life_items: HalfLife = 10.0
    """An item of the history counts half for every so many later items, and not at all after ten
    halvings. With `never`, its place does not matter."""

    def learn(self, training: Training) -> SparseTableScorer:
        pop, item_keys = training.catalogue.pop, training.catalogue.keys
        threads = single_task_threads(training.histories.sparkSession)
        neighbours = min(self.neighbours, MAX_BASKET_PAIRS // len(pop))

        def sample(block: Block) -> Columns:
            users = sample_users(block, int(pop.sum()))
            history = shortened(users.ragged("history"), users["key"], item_keys)
            return {"user": users["user"], "history": history}

        def learn_table(block: Block) -> sparse.csr_array:
            visited = interaction_matrix(block, "binary", len(pop))
            return neighbour_table(visited, pop, neighbours, threads)

        users = select_keeping_fusion(training.histories, "user", "key", "history")
        rows = map_blocks(users, sample, "user int, history array<int>")
        return SparseTableScorer(in_one_task(rows, learn_table), item_count=len(pop))


def shortened(history: Ragged, user_keys: Array, item_keys: Array) -> Ragged:
    """Returns the histories, of which the long ones keep about `MAX_HISTORY` items at random."""
    if history.lengths.max(initial=0) <= MAX_HISTORY:
        return history
    owners = history.owners()
    draws = draw_for_pairs(user_keys[owners], item_keys[history.values], SAMPLE_SEED)
    return history.where(draws * history.lengths[owners] < MAX_HISTORY)


def neighbour_table(
    visited: sparse.csr_array, pop: Array, neighbours: int, threads: int = 1
) -> sparse.csr_array:
    """Returns each item's strongest neighbours, given a users × items matrix of who has what."""
    by_user, by_item = (
        Ragged(side.indptr.astype(np.int64), side.indices.astype(np.int32))
        for side in (visited, visited.tocsc())
    )
    user_weights = np.maximum(by_user.lengths, 1) ** -USER_POWER
    targets = np.zeros((len(pop), neighbours), np.int32)
    weights = np.zeros(targets.shape, np.float32)
    inputs = by_user, by_item, user_weights, (pop + SHRINKAGE) ** -TARGET_POWER
    in_threads(partial(_fill_rows, inputs, targets, weights), threads)
    weights *= ((pop + SHRINKAGE) ** -ORIGIN_POWER)[:, None]
    return sparse_table(targets, weights)


@njit(cache=True, nogil=True)
def _fill_rows(
    inputs: tuple[Ragged, Ragged, Array, Array],
    targets: Array,
    weights: Array,
    first: int,
    step: int,
) -> None:
    """Sums one item's neighbours at a time, so that no table of all pairs exists."""
    (starts, items), by_item, user_weights, damping = inputs
    sums, reached_items = np.zeros(len(targets)), np.empty(len(targets) + 1, np.int32)
    for origin in range(first, len(targets), step):
        count = 0
        for user in by_item.values[by_item.offsets[origin] : by_item.offsets[origin + 1]]:
            weight = user_weights[user]
            # Unsigned numbers spare each look-up the check for a negative index.
            for at in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                reached_items[np.uint32(count)] = target = np.uint32(items[at])
                count += sums[target] == 0
                sums[target] += weight
        sums[origin] = -np.inf
        reached = reached_items[:count]
        # In 32 bits, sums that differ only in the order of their terms tie.
        strengths = (sums[reached] * damping[reached]).astype(np.float32)
        sums[reached] = sums[origin] = 0
        keep_best(reached, strengths, targets[origin], weights[origin])
