"""How often a log's users come back, and whether for the same items.

Each function takes the liked events of a sample, with `user`, `item` and `time` in microseconds.
"""

import pandas as pd

from evenhand.tables import DAY_MICROS

# Whole weeks, so that every night holds out each weekday equally often.
DAYS = (7, 14, 28, 56)
# A run goes back four windows or more, and the models need events before the earliest.
WINDOWS_IN_LOG = 7
# With the first number of test users metrics are steady, and with the second they are of use.
PLENTY_WARM_USERS, ENOUGH_WARM_USERS = 500, 200
# Above this share of repeats, lists should be allowed to hold them.
MOSTLY = 0.5


def repeat_share(events: pd.DataFrame) -> float:
    """Of the newest fifth of the visits, the share whose user had the item on an earlier day."""
    visits = events[["user", "item"]].assign(day=events["time"] // DAY_MICROS).drop_duplicates()
    is_repeat = visits.sort_values("day", kind="stable").duplicated(["user", "item"])
    return float(is_repeat.tail(len(visits) // 5).mean()) if len(visits) >= 5 else 0.0


def held_out_days(events: pd.DataFrame, repeats: bool) -> int | None:
    """The shortest `split.days` that gives plenty of test users with a history.

    Failing that it is the one that gives the most, and None if even those are not enough.
    """
    if events.empty:
        return None
    events = events.sort_values("time", kind="stable")
    users, day = events["user"], events["time"] // DAY_MICROS
    counts = repeats | ~events.duplicated(["user", "item"])
    warm = {}
    for days in DAYS:
        if day.max() - day.min() >= WINDOWS_IN_LOG * days:
            is_test = day > day.max() - days
            warm[days] = len(set(users[is_test & counts].unique()) & set(users[~is_test].unique()))
    best = max(warm, key=lambda days: min(warm[days], PLENTY_WARM_USERS), default=None)
    return best if best and warm[best] >= ENOUGH_WARM_USERS else None
