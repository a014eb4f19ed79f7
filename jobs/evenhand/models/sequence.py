"""What follows what: items score by how often users took them soon after those of the history.

Each user's items are ordered by their latest event. Events of one instant are a basket, and their
pairs count the mean over all the orders that they could have. A basket of over `MAX_BASKET` items
makes no pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field

from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse
from evenhand.limits import MAX_BASKET, MAX_BASKET_PAIRS
from evenhand.models.reasons import Reasons, explain_by_table
from evenhand.models.solvers.recency import HalfLife, basket_sizes, latest_visits
from evenhand.models.solvers.sparse_scorers import TableModel, TableScorer, in_threads, sample_users
from evenhand.models.topk import keep_best
from evenhand.spark.blocks import Block, Columns, in_one_task, map_blocks
from evenhand.spark.parquet import select_keeping_fusion
from evenhand.spark.ragged import Array, Ragged
from evenhand.spark.tasks import single_task_threads

# What a pair counts for when it is read from the later item to the earlier.
BACKWARDS = 0.5
# A pair's count is divided by (pop + SHRINKAGE) to these powers, of its origin and of its target.
SHRINKAGE, ORIGIN_POWER, TARGET_POWER = 5, 0.6, 0.3


class Sequence(TableModel):
    """Scores items by how often users took them soon after the items of the user's history.

    Two items up to `window` places apart in a history count distance^−0.5 from the earlier to the
    later, and half that backwards. The sum is divided by (users + 5)^0.6 of the first item and
    (users + 5)^0.3 of the second. It learns in one task, from a sample of users if there are over
    20 million user-item pairs.
    """

    explanation = "Offers what users tend to choose soon after the user's latest items."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["sequence"] = "sequence"
    window: int = Field(10, ge=1, le=100)
    """How many places apart two items of a history may be to make a pair."""
    neighbours: int = Field(200, ge=1, le=1_000)
    """How many followers each item keeps. It is lowered if the table would pass 30 million
    entries."""
    half_life_items: HalfLife = 5.0
    """An item of the history counts half for every so many later items, and not at all after ten
    halvings. With `never`, its place does not matter."""

    def learn(self, training: Training) -> SequenceScorer:
        pop, threads = training.catalogue.pop, single_task_threads(training.histories.sparkSession)
        neighbours = min(self.neighbours, MAX_BASKET_PAIRS // len(pop))

        def learn_table(block: Block) -> sparse.csr_array:
            items, baskets = block.ragged("items").values, block.ragged("baskets")
            return follower_table(items, baskets, pop, self.window, neighbours, threads)

        def sample_baskets(block: Block) -> Columns:
            users = sample_users(block, int(pop.sum()))
            return {"user": users["user"], **basket_columns(users)}

        users = select_keeping_fusion(training.histories, "user", "key", "visits", "times")
        rows = map_blocks(users, sample_baskets, "user int, items array<int>, baskets array<int>")
        return SequenceScorer(in_one_task(rows, learn_table), item_count=len(pop))


@dataclass(frozen=True)
class SequenceScorer(TableScorer):
    # Row i holds how strongly each of its neighbours follows item i.
    followers: sparse.csr_array

    def score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        table = self.followers
        parts = _multiply(
            *(histories.indptr, histories.indices, histories.data),
            *(table.indptr, table.indices, table.data),
        )
        return sparse.csr_array(parts, shape=histories.shape)

    def explain(self, users: Block, items: Ragged, blocked: Array) -> Reasons:
        histories = self.fading.weights(users, self.item_count)
        return explain_by_table(histories, self.followers, items, blocked)


def basket_columns(users: Block) -> Columns:
    """Returns each user's `items` by their latest visits, and the sizes of their `baskets`."""
    items, times = latest_visits(users)
    return {"items": items, "baskets": basket_sizes(times)}


def follower_table(
    items: Array, baskets: Ragged, pop: Array, window: int, neighbours: int, threads: int = 1
) -> sparse.csr_array:
    """Returns each item's strongest followers, from all users' `basket_columns`, end to end."""
    sizes = baskets.values
    contents = Ragged.from_lengths(sizes, items)
    shape = len(sizes), len(pop)
    matrix = sparse.csr_array((np.ones(len(items), bool), items, contents.offsets), shape).tocsc()
    by_item = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
    damping = (pop + SHRINKAGE) ** -TARGET_POWER
    closeness = np.arange(1, window + 1) ** -0.5
    targets = np.zeros((len(pop), neighbours), np.int32)
    weights = np.zeros(targets.shape, np.float32)
    inputs = contents, baskets.owners(), by_item, closeness, damping
    in_threads(partial(_fill_rows, inputs, targets, weights), threads)
    weights *= ((pop + SHRINKAGE) ** -ORIGIN_POWER)[:, None]
    is_kept = weights > 0
    kept = Ragged.from_padded(targets, is_kept)
    parts = weights[is_kept], kept.values, kept.offsets.astype(np.int32)
    return sparse.csr_array(parts, shape=(len(pop), len(pop)))


@njit(cache=True, nogil=True)
def _multiply(
    offsets: Array, origins: Array, amounts: Array, starts: Array, targets: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Multiplies sparse histories by the sparse table. SciPy would pass over them twice."""
    totals, ends = np.zeros(len(starts) - 1, np.float32), np.zeros(len(offsets), np.int32)
    is_reached, count = np.zeros(len(totals), np.bool_), np.uint64(0)
    capacity = min((starts[origins + 1] - starts[origins]).sum(), len(offsets) * len(totals))
    items, scores = np.empty(capacity + 1, np.int32), np.empty(capacity, np.float32)
    for user in range(len(offsets) - 1):
        for visit in range(offsets[user], offsets[user + 1]):
            origin, amount = origins[visit], amounts[visit]
            # Unsigned numbers spare each look-up the check for a negative index.
            for at in range(np.uint64(starts[origin]), np.uint64(starts[origin + 1])):
                items[count] = target = np.uint32(targets[at])
                count += np.uint64(not is_reached[target])
                is_reached[target] = True
                totals[target] += amount * weights[at]
        for at in range(np.uint64(ends[user]), count):
            target = np.uint32(items[at])
            scores[at], totals[target], is_reached[target] = totals[target], 0, False
        ends[user + 1] = count
    return scores[:count], items[:count], ends


@njit(cache=True, nogil=True)
def _fill_rows(
    inputs: tuple[Ragged, Array, Ragged, Array, Array],
    targets: Array,
    weights: Array,
    first: int,
    step: int,
) -> None:
    """Counts one item's followers at a time, so that no table of all pairs exists."""
    (starts, items), owners, by_item, closeness, damping = inputs
    counts, reached_items = np.zeros(len(targets)), np.empty(len(targets) + 1, np.int32)
    for origin in range(first, len(targets), step):
        count = 0
        for basket in by_item.values[by_item.offsets[origin] : by_item.offsets[origin + 1]]:
            size = starts[basket + 1] - starts[basket]
            if size > MAX_BASKET:
                continue
            for other in range(*_baskets_in_window(basket, starts, owners, len(closeness))):
                other_size = starts[other + 1] - starts[other]
                if other_size > MAX_BASKET:
                    continue
                if other == basket:
                    weight = (1 + BACKWARDS) * _closeness_within(size, closeness)
                else:
                    gap = starts[max(basket, other)] - starts[min(basket, other) + 1]
                    weight = _closeness_between(size, other_size, gap, closeness)
                    weight *= BACKWARDS if other < basket else 1
                # Unsigned numbers spare each look-up the check for a negative index.
                for at in range(np.uint64(starts[other]), np.uint64(starts[other + 1])):
                    target = np.uint32(items[at])
                    if target != origin:
                        reached_items[np.uint32(count)] = target
                        count += counts[target] == 0
                        counts[target] += weight
        reached = reached_items[:count]
        # In 32 bits, sums that differ only in the order of their terms tie.
        strengths = (counts[reached] * damping[reached]).astype(np.float32)
        counts[reached] = 0
        keep_best(reached, strengths, targets[origin], weights[origin])


@njit(cache=True, nogil=True)
def _baskets_in_window(basket: int, starts: Array, owners: Array, window: int) -> tuple[int, int]:
    """Returns the range of the user's baskets with an item within `window` of this one's."""
    start, stop, user = basket, basket + 1, owners[basket]
    while start > 0 and owners[start - 1] == user and starts[basket] - starts[start] < window:
        start -= 1
    while (
        stop < len(owners) and owners[stop] == user and starts[stop] - starts[basket + 1] < window
    ):
        stop += 1
    return start, stop


@njit(cache=True, nogil=True)
def _closeness_within(size: int, closeness: Array) -> float:
    """Returns the mean closeness of one item of a basket after another. Before it counts 0."""
    total = 0.0
    for distance in range(1, min(size, len(closeness) + 1)):
        total += closeness[distance - 1] * (size - distance) / (size * (size - 1))
    return total


@njit(cache=True, nogil=True)
def _closeness_between(size: int, other_size: int, gap: int, closeness: Array) -> float:
    """Returns the mean closeness of the items of two baskets that have `gap` items between them."""
    total = 0.0
    for step in range(1, min(size + other_size, len(closeness) - gap + 1)):
        pairs = min(step, size, other_size, size + other_size - step)
        total += closeness[gap + step - 1] * pairs
    return total / (size * other_size)
