"""Small catalogues, trainings and timelines that many tests build."""

import zlib
from collections import Counter

import numpy as np
import pandas as pd

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.numbered_log import group_events
from evenhand.dataset.popularity import long_tail
from evenhand.dataset.training import Training
from evenhand.spark import tables
from evenhand.spark.blocks import Block


def catalogue_of(histories, items=None, **columns):
    """`histories[u]` lists user u's item numbers. Keywords become columns, such as `lat=[...]`."""
    items = items or 1 + max(item for history in histories for item in history)
    events = np.bincount([item for history in histories for item in history], minlength=items)
    pop = np.bincount([item for history in histories for item in set(history)], minlength=items)
    table = {"id": [str(item) for item in range(items)], "users": pop, "events": events}
    table |= {"tail": long_tail(pop, 0.2, "items"), "allowed": True} | columns
    return Catalogue(pd.DataFrame(table), sum(len(history) > 0 for history in histories), items)


def training_of(spark, histories, partitions=2, items=None, **columns):
    """An item repeated in a history counts as that many visits, which are also its value.

    A history's visits are a day apart, and the last is a day before now.
    """
    rows = []
    for user, history in enumerate(histories):
        distinct, visits = np.unique(np.array(history, int), return_counts=True)
        counts = visits.astype(float).tolist()
        times = [day * tables.DAY_MICROS for day in range(-len(history), 0)]
        timed = (
            zlib.crc32(repr(times + distinct.tolist()).encode()) - 2**31,
            [*map(int, history)],
            times,
        )
        rows.append((user, distinct.tolist(), [], [], counts, counts, *timed))
    schema = f"{tables.HISTORIES}, counts array<float>, values array<float>"
    schema += f", {tables.KEY}, {tables.VISITS}"
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, partitions), schema)
    catalogue = catalogue_of(histories, items, **columns)
    return Training(frame.localCheckpoint(), catalogue, len(histories), now=0)


def count_fits(monkeypatch, *classes):
    """Counts, by type, how often models of these classes are really fitted."""
    counts = Counter()
    for kind in classes:

        def fit(model, training, real=kind.fit):
            counts[model.type] += 1
            return real(model, training)

        monkeypatch.setattr(kind, "fit", fit)
    return counts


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
