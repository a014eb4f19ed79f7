"""What dislikes do to a timeline: a user's latest event for an item has the last word.

So a return takes back the purchase, and buying the item again restores it. Each side of a split is
judged by its own events alone, which keeps a later return from reaching back into training.
"""

import numpy as np

from evenhand.deferred import njit
from evenhand.ragged import Array
from evenhand.spark.blocks import Block


def liked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` that speak for their item: no dislike, and not taken back."""
    if "dislikes" not in timelines:
        return among
    return among & ~timelines.ragged("dislikes").values & ~disliked(timelines, among)


def disliked(timelines: Block, among: Array) -> Array:
    """Marks the events in `among` whose user's latest one there for that item is a dislike."""
    if "dislikes" not in timelines:
        return np.zeros_like(among)
    items = timelines.ragged("items")
    return _ends_in_dislike(items.offsets, items.values, timelines.ragged("dislikes").values, among)


@njit(cache=True)
def _ends_in_dislike(offsets: Array, items: Array, dislikes: Array, among: Array) -> Array:
    marked = np.zeros(len(items), np.bool_)
    last_word = np.zeros(items.max() + 1 if len(items) else 0, np.bool_)
    for row in range(len(offsets) - 1):
        for event in range(offsets[row], offsets[row + 1]):
            if among[event]:
                last_word[items[event]] = dislikes[event]
        for event in range(offsets[row], offsets[row + 1]):
            marked[event] = among[event] and last_word[items[event]]
    return marked
