"""What the events' roles mean in a timeline: which are goals, and which speak for their item.

A user's latest goal or dislike for an item decides. So a return takes back the purchase,
and buying the item again restores it, while looking at it again does not. Each side of a split is
judged by its own events alone, which keeps a later return from reaching back into training.
"""

import numpy as np

from evenhand.deferred import njit
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Array


def without_interests(timelines: Block, among: Array) -> Array:
    """Marks the goals and the dislikes in `among`."""
    return among & ~timelines.ragged("interests").values if "interests" in timelines else among


def liked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` that speak for their item: no dislike, and not taken back."""
    if "dislikes" not in timelines:
        return among
    return among & ~timelines.ragged("dislikes").values & ~disliked(timelines, among)


def disliked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` whose user's last goal or dislike of the item is a dislike."""
    if "dislikes" not in timelines:
        return np.zeros_like(among)
    (offsets, items), dislikes = timelines.ragged("items"), timelines.ragged("dislikes").values
    return _ends_in_dislike(offsets, items, dislikes, among, without_interests(timelines, among))


@njit(cache=True)
def _ends_in_dislike(
    offsets: Array, items: Array, dislikes: Array, among: Array, deciding: Array
) -> Array:
    marked = np.zeros(len(items), np.bool_)
    # By item, the latest row that ended in a dislike of it.
    disliked_by = np.full(items.max() + 1 if len(items) else 0, -1, np.int32)
    for row in range(len(offsets) - 1):
        for event in range(offsets[row], offsets[row + 1]):
            if deciding[event]:
                disliked_by[items[event]] = row if dislikes[event] else -1
        for event in range(offsets[row], offsets[row + 1]):
            marked[event] = among[event] and disliked_by[items[event]] == row
    return marked
