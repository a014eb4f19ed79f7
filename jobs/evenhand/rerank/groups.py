"""Groups of items: popularity bands, and the values of a column of the items file."""

from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.catalogue import Catalogue, attribute_column
from evenhand.config.rerank import BANDS, Fair, Steps
from evenhand.errors import InputError
from evenhand.ragged import Array, Ragged

UNPROTECTED = -1


def bands(catalogue: Catalogue) -> Array:
    """Each item's index in `BANDS`. An item on a border belongs to the more popular band."""
    order = np.argsort(-catalogue.pop, kind="stable")
    events = catalogue.items["events"].to_numpy(np.int64)[order]
    share_before = (np.cumsum(events) - events) / max(events.sum(), 1)
    borders = np.cumsum(list(BANDS.values()))[:-1]
    band = np.empty(catalogue.size, np.int8)
    band[order] = np.searchsorted(borders, share_before, side="right")
    return band


def protected_groups(step: Fair, catalogue: Catalogue) -> Array:
    """Each item's index in `step.groups`, or `UNPROTECTED`."""
    if step.column:
        values = _column(catalogue, step.column)
        masks = [values == name for name in step.groups]
    elif isinstance(step.p, dict):
        band = bands(catalogue)
        masks = [band == list(BANDS).index(name) for name in step.groups]
    else:
        masks = [catalogue.tail]
    return np.select(masks, list(range(len(masks))), UNPROTECTED).astype(np.int8)


def protected_items(
    chains: Mapping[str, Steps], labels: Sequence[str], catalogue: Catalogue
) -> dict[str, Array]:
    """The items that `demographic_disparity` is about, for those labels where it is not the tail.

    For the lists of a chain, they are the items that its last `fair` step protects. The other
    labels, such as `base`, are there for comparison, so they follow the chains if all agree.
    """
    masks: dict[object, Array] = {}
    protected: dict[str, Array | None] = {}
    for label, steps in chains.items():
        last = next((step for step in reversed(steps) if isinstance(step, Fair)), None)
        if last and isinstance(last.p, dict):
            key = last.column, frozenset(last.p)
            if key not in masks:
                masks[key] = protected_groups(last, catalogue) != UNPROTECTED
            protected[label] = masks[key]
        elif steps:
            protected[label] = None
    found = {label: mask for label, mask in protected.items() if mask is not None}
    all_agree = len(masks) == 1 and len(found) == len(protected)
    return dict.fromkeys(labels, *masks.values()) if all_agree else found


def history_shares(history: Ragged, groups: Array, count: int) -> Array:
    """users × groups: each group's share of the user's history; zeros for an empty one."""
    cells = history.owners() * count + groups[history.values]
    visits = np.bincount(cells, minlength=history.size * count).reshape(history.size, count)
    return visits / np.maximum(history.lengths, 1)[:, None]


def _column(catalogue: Catalogue, name: str) -> Array:
    if attribute_column(name) not in catalogue.items:
        raise InputError(f"The fair step groups by {name!r}, which is no column of the items file.")
    return catalogue.items[attribute_column(name)].fillna("").str.strip().to_numpy(object)
