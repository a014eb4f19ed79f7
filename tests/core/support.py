"""Timelines without Spark."""

import numpy as np

from evenhand.dataset.timelines import group_events
from evenhand.spark.blocks import Block

# They stand in for the hashes of ids, by number.
KEYS = np.random.default_rng(0).integers(-(2**31), 2**31, 1_000).astype(np.int32)


def timelines_of(log, user_keys=KEYS):
    """`log` has rows of user, time, item and value. A negative value is a dislike."""
    user, time, item, value = np.array(log).T
    events = {"user": user.astype("i"), "time": time, "item": item.astype("i")}
    events |= {"key": user_keys[user], "value": value.astype("f")}
    events["detail"] = np.where(value < 0, 100 - value, value)
    if (value < 0).any():
        events["dislike"] = value < 0
    grouped = group_events(events)
    return Block.of(grouped)
