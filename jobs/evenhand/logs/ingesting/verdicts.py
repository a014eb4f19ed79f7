"""Tells a correction from a rotation, when a file no longer holds all the events that it did.

Only a correction takes events away, so whatever is not plainly one is called something else.
"""

from dataclasses import dataclass

import numpy as np

from evenhand.logs.ingesting.entries import Fate
from evenhand.logs.ingesting.keys import Events
from evenhand.logs.ingesting.parts import Tally
from evenhand.tables import DAY_MICROS


@dataclass(frozen=True)
class Content:
    """What a file held at one time."""

    events: Events
    tally: Tally


def verdict(old: Content, new: Content, is_dated: bool, has_times: bool) -> Fate:
    """The fate of the rows that `old` has and `new` lacks. `is_dated` is about the file's name."""
    before, after = old.events, new.events
    if not len(before):
        is_mended = is_dated or (len(after) and not old.tally.filtered)
        return "corrected" if is_mended else "rotated"
    if np.isin(before.keys, after.keys).all():
        return "corrected"
    if _is_cut_short(before, after):
        return "damaged"
    if not ((is_dated and _is_same_day(before, after)) or (has_times and _is_edit(before, after))):
        return "rotated"
    return "damaged" if new.tally.rejected > old.tally.rejected else "corrected"


def _is_cut_short(old: Events, new: Events) -> bool:
    """Whether `new` is the start of `old`. Its last event may be what is left of a cut line."""
    whole = len(new) - 1 if len(new) > 1 else len(new)
    return len(new) < len(old) and np.array_equal(old.keys[:whole], new.keys[:whole])


def _is_same_day(old: Events, new: Events) -> bool:
    """Whether a file that is named for a day is about the same hours as before."""
    if abs(np.median(old.times) - np.median(new.times)) >= DAY_MICROS / 2:
        return False
    return bool(new.times.min() <= old.times.max()) or _is_most(np.isin(old.pairs, new.pairs))


def _is_edit(old: Events, new: Events) -> bool:
    """Whether `new` has most of the same events, and covers the same days from the same start."""
    if new.times.min() != old.times.min() or not _is_most(np.isin(old.visits, new.visits)):
        return False
    if not np.isin(old.times // DAY_MICROS, new.times // DAY_MICROS).all():
        return False
    # To lose old events while gaining later ones is what a moving window does.
    within = int(np.count_nonzero(new.times <= old.times.max()))
    return within == len(new) or within >= len(old)


def _is_most(marks: np.ndarray) -> bool:
    return bool(marks.mean() > 0.5)
