from collections.abc import Sequence

import numpy as np
import pandas as pd

from evenhand.dataset.item_columns import has_value
from evenhand.recommend.rules.base import ItemChoice
from evenhand.spark.ragged import Array


def matches(rules: ItemChoice | Sequence[str | ItemChoice], items: pd.DataFrame) -> Array:
    """Marks the items that a rule is about, or that any of several rules and ids is about."""
    rules = [rules] if isinstance(rules, ItemChoice) else rules
    ids = [rule if isinstance(rule, str) else rule.item for rule in rules]
    found = items["id"].isin(ids).to_numpy(bool, copy=True)
    for where in _conditions(rules):
        found |= np.all([has_value(items, *condition) for condition in where.items()], axis=0)
    return np.asarray(found)


def blocked_items(block: Sequence[str | ItemChoice], items: pd.DataFrame) -> Array:
    """Marks the items that a block names, and those that it would need a missing row to clear."""
    found = matches(block, items)
    if "listed" in items and not items["listed"].all():
        unlisted = ~items["listed"].to_numpy(bool)
        for where in _conditions(block):
            # The log may give such an item a title.
            tests = [has_value(items, name, [*values, ""]) for name, values in where.items()]
            found |= unlisted & np.all(tests, axis=0)
    return found


def _conditions(rules: Sequence[str | ItemChoice]) -> list[dict[str, tuple[str, ...]]]:
    return [rule.where for rule in rules if isinstance(rule, ItemChoice) and rule.where]
