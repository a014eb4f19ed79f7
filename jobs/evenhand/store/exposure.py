"""A version's `exposure`: how many lists hold each item."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.settings import Rules
from evenhand.publish.files import lists_column
from evenhand.recommend.rules.rulebook import on_offer
from evenhand.spark.ragged import Array


def exposure_table(catalogue: Catalogue, rules: Rules, lists: Mapping[str, Array]) -> pa.Table:
    """A row for each item of the widened catalogue. `lists` has its counts by the shelf's name."""
    items = catalogue.with_untrained.items
    columns = {
        "item": pa.array(items["id"], pa.string()),
        "on_offer": on_offer(rules, items),
        "events": items.get("goal_events", items["events"]).to_numpy(np.int64),
    }
    return pa.table(columns | {lists_column(name): counts for name, counts in lists.items()})
