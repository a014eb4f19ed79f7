"""Turns all that an event has besides its user into numbers."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from evenhand.dataset.event_roles import EventTypes
from evenhand.dataset.numbered_log import CHUNK_EVENTS
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, in_chunks, map_partitions
from evenhand.spark.ragged import Array


def numbered_events(
    events: DataFrame,
    item_ids: pa.Array,
    with_values: bool,
    types: EventTypes,
    with_dislikes: bool = False,
    with_baskets: bool = False,
) -> DataFrame:
    """The rows of `tables.EVENTS`, with each item as its place in `item_ids`.

    The column `detail` is a hash that tells apart events of one user, item and time.
    """
    with_interests = types.has_role("interest")
    wanted = {
        "dislike boolean": with_dislikes,
        "held_out boolean": "held_out" in events.columns,
        "basket long": with_baskets,
        "value float": with_values,
        "interest boolean": with_interests,
        "weight float": bool(types.weights),
        "relative_weight float": with_interests or bool(types.weights),
    }

    def number(chunk: Block) -> Columns:
        rows, value = chunk.batch, chunk["value"]
        basket = _by_distinct(rows["basket"], _hashes, tables.NO_BASKET)
        # Unequal odd factors keep a type from standing in for a basket of the same name.
        detail = 3 * _by_distinct(rows["value"], _hashes, 0) + 5 * basket
        detail += _by_distinct(rows["type"], _hashes, 0)
        dislike = rows["dislike"].fill_null(False).to_numpy(zero_copy_only=False)
        if with_dislikes:
            # A dislike comes after a like of the same instant, and so has the last word.
            detail = np.where(dislike, detail & (2**63 - 1), detail | -(2**63))
        numbered = chunk.columns | {
            "item": pc.index_in(rows["item"], item_ids),
            "time": rows["time"].cast(pa.int64()),
            "detail": detail,
            "dislike": dislike,
            "basket": basket,
            "value": value.astype(np.float32),
        }
        if with_interests or types.weights:
            numbered |= {
                "interest": types.is_of_role(rows["type"], "interest") & ~dislike,
                "weight": types.weights_of(rows["type"]).astype(np.float32),
                "relative_weight": types.relative_weights(rows["type"]).astype(np.float32),
            }
        return numbered

    def run(blocks: Iterator[Block]) -> Iterator[Columns]:
        return map(number, in_chunks(blocks, CHUNK_EVENTS))

    schema = ["user string, item int, time long, detail long", *filter(wanted.get, wanted)]
    read = types.read(events, *(name for name in events.columns if name != "title"))
    return map_partitions(read, run, ", ".join(schema))


def _by_distinct(column: pa.Array, function: Callable[[pa.Array], Array], null: float) -> Array:
    """Each cell's result, with `function` applied once to each distinct one."""
    if column.null_count == len(column):
        return np.full(len(column), null)
    distinct = column.dictionary_encode()
    results = np.append(function(distinct.dictionary), null)
    return np.asarray(results[distinct.indices.fill_null(-1).to_numpy()])


def _hashes(values: pa.Array) -> Array:
    hashes = pd.util.hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    # The hash of the number 0 is 0, which stands for no value.
    return np.asarray(hashes.view(np.int64) | 1)
