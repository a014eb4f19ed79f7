"""A version's `exposure`: how many lists hold each item."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from evenhand.catalogue import Catalogue
from evenhand.ragged import Array
from evenhand.store.files import lists_column


def exposure_table(catalogue: Catalogue, lists: Mapping[str, Array | int]) -> pa.Table:
    """A row for each item of the widened catalogue. `lists` has its counts by the shelf's name."""
    items = catalogue.widened.items
    columns = {
        "item": pa.array(items["id"], pa.string()),
        "on_offer": items["allowed"].to_numpy(bool),
        "events": items["events"].to_numpy(np.int64),
    }
    counts = {lists_column(name): np.zeros(len(items), np.int64) + x for name, x in lists.items()}
    return pa.table(columns | counts)
