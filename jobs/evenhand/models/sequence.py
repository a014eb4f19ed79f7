"""What follows what: items score by how often users took them soon after those of the history.

Each user's items are ordered by their latest event. Events of one instant are a basket, and their
pairs count the mean over all the orders that they could have. A basket of over `MAX_BASKET` items
makes no pairs.
"""

from __future__ import annotations

from functools import partial
from typing import Literal

from pydantic import Field

from evenhand.dataset.training import Training
from evenhand.deferred import njit, np, sparse
from evenhand.limits import MAX_BASKET, MAX_BASKET_PAIRS
from evenhand.models.solvers.recency import HalfLife, basket_sizes, latest_visits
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

# By direction, what a pair counts for from the earlier item to the later, and the other way.
DIRECTIONS = {"both": (1.0, 0.5), "forward": (1.0, 0.0), "backward": (0.0, 1.0)}
# A pair's count is divided by (pop + SHRINKAGE) to these powers, of its origin and of its target.
SHRINKAGE, ORIGIN_POWER, TARGET_POWER = 5, 0.6, 0.3


class Sequence(TableModel):
    """Scores items by how often users took them soon after the items of the user's history.

    Two items up to `window` places apart in a history make a pair, which counts distance^−`decay`.
    The sum is divided by (users + 5)^0.6 of the first item and (users + 5)^0.3 of the second. It
    learns in one task, from a sample of users if there are over 20 million user-item pairs.
    """

    explanation = "Offers what users tend to choose soon after the user's latest items."
    lists_for = ("user", "item")
    gives_reasons = True

    type: Literal["sequence"] = "sequence"
    window: int = Field(10, ge=1, le=100)
    """How many places apart two items of a history may be to make a pair."""
    decay: float = Field(0.5, ge=0, le=4)
    """How fast a pair's weight falls with its distance."""
    direction: Literal["both", "forward", "backward"] = "both"
    """`forward` scores what came after the history's items, and `backward` what came before them.
    With `both`, what came before counts half."""
    neighbours: int = Field(200, ge=1, le=1_000)
    """How many followers each item keeps. It is lowered if the table would pass 30 million
    entries."""
    half_life_items: HalfLife = 5.0
    """An item of the history counts half for every so many later items, and not at all after ten
    halvings. With `never`, its place does not matter."""

    def learn(self, training: Training) -> SparseTableScorer:
        pop, threads = training.catalogue.pop, single_task_threads(training.histories.sparkSession)
        neighbours = min(self.neighbours, MAX_BASKET_PAIRS // len(pop))

        def learn_table(block: Block) -> sparse.csr_array:
            items, baskets = block.ragged("items").values, block.ragged("baskets")
            return follower_table(
                items, baskets, pop, self.window, neighbours, threads, self.decay, self.direction
            )

        def sample_baskets(block: Block) -> Columns:
            users = sample_users(block, int(pop.sum()))
            return {"user": users["user"], **basket_columns(users)}

        users = select_keeping_fusion(training.histories, "user", "key", "visits", "times")
        rows = map_blocks(users, sample_baskets, "user int, items array<int>, baskets array<int>")
        return SparseTableScorer(in_one_task(rows, learn_table), item_count=len(pop))


def basket_columns(users: Block) -> Columns:
    """Returns each user's `items` by their latest visits, and the sizes of their `baskets`."""
    items, times = latest_visits(users)
    return {"items": items, "baskets": basket_sizes(times)}


def follower_table(
    items: Array,
    baskets: Ragged,
    pop: Array,
    window: int,
    neighbours: int,
    threads: int = 1,
    decay: float = 0.5,
    direction: str = "both",
) -> sparse.csr_array:
    """Returns each item's strongest followers, from all users' `basket_columns`, end to end."""
    sizes = baskets.values
    contents = Ragged.from_lengths(sizes, items)
    shape = len(sizes), len(pop)
    matrix = sparse.csr_array((np.ones(len(items), bool), items, contents.offsets), shape).tocsc()
    by_item = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
    damping = (pop + SHRINKAGE) ** -TARGET_POWER
    closeness = np.arange(1.0, window + 1) ** -decay
    targets = np.zeros((len(pop), neighbours), np.int32)
    weights = np.zeros(targets.shape, np.float32)
    inputs = contents, baskets.owners(), by_item, closeness, damping, DIRECTIONS[direction]
    in_threads(partial(_fill_rows, inputs, targets, weights), threads)
    weights *= ((pop + SHRINKAGE) ** -ORIGIN_POWER)[:, None]
    return sparse_table(targets, weights)


@njit(cache=True, nogil=True)
def _fill_rows(
    inputs: tuple[Ragged, Array, Ragged, Array, Array, tuple[float, float]],
    targets: Array,
    weights: Array,
    first: int,
    step: int,
) -> None:
    """Counts one item's followers at a time, so that no table of all pairs exists."""
    (starts, items), owners, by_item, closeness, damping, (forwards, backwards) = inputs
    counts, reached_items = np.zeros(len(targets)), np.empty(len(targets) + 1, np.int32)
    for origin in range(first, len(targets), step):
        count = 0
        for basket in by_item.values[by_item.offsets[origin] : by_item.offsets[origin + 1]]:
            size = starts[basket + 1] - starts[basket]
            if size > MAX_BASKET:
                continue
            start, stop = _baskets_in_window(basket, starts, owners, len(closeness))
            for other in range(start if backwards else basket, stop if forwards else basket + 1):
                other_size = starts[other + 1] - starts[other]
                if other_size > MAX_BASKET:
                    continue
                if other == basket:
                    weight = (forwards + backwards) * _closeness_within(size, closeness)
                else:
                    gap = starts[max(basket, other)] - starts[min(basket, other) + 1]
                    weight = _closeness_between(size, other_size, gap, closeness)
                    weight *= backwards if other < basket else forwards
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
