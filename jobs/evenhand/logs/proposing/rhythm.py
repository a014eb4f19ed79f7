"""How often a log's users come back, and whether for the same items.

Each function takes the goal events of a sample, with `user`, `item` and `time` in microseconds.
"""

import numpy as np
import pandas as pd

from evenhand.config.training import Split
from evenhand.tables import DAY_MICROS

# Whole weeks, so that every night holds out each weekday equally often.
DAYS = (7, 14, 28, 56)
# A run goes back four windows or more, and the models need events before the earliest.
WINDOWS_IN_LOG = 7
# With the first number of test users metrics are steady, and with the second they are of use.
PLENTY_WARM_USERS, ENOUGH_WARM_USERS = 500, 200
# Above this share of repeats, lists should be allowed to hold them.
MOSTLY = 0.5


def without_outliers(events: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the few events that lie further from the others than those span."""
    first, last = events["time"].quantile([0.01, 0.99])
    reach = max(last - first, DAYS[0] * DAY_MICROS)
    return events.loc[events["time"].between(first - reach, last + reach), ["user", "item", "time"]]


def warm_test_users(events: pd.DataFrame) -> int:
    """How many test users of the default split by time also have training events."""
    ordered = events.drop_duplicates().sort_values("time")[["user", "item"]]
    is_test = np.arange(len(ordered)) >= len(ordered) * (1 - Split().fraction)
    with_truth = ordered["user"][is_test & ~ordered.duplicated()]
    return len(set(with_truth.unique()) & set(ordered["user"][~is_test].unique()))


def repeat_share(events: pd.DataFrame) -> float:
    """Of the newest fifth of the visits, the share whose user had the item on an earlier day."""
    visits = events[["user", "item"]].assign(day=events["time"] // DAY_MICROS).drop_duplicates()
    is_repeat = visits.sort_values("day", kind="stable").duplicated(["user", "item"])
    return float(is_repeat.tail(len(visits) // 5).mean()) if len(visits) >= 5 else 0.0


def held_out_days(events: pd.DataFrame, repeats: bool) -> int | None:
    """The shortest `split.days` that gives plenty of test users with a history.

    Failing that it is the one that gives the most, and None if even those are not enough.
    """
    events = events.sort_values("time", kind="stable")
    users, day = events["user"], events["time"] // DAY_MICROS
    counts = repeats | ~events.duplicated(["user", "item"])
    warm = {}
    for days in DAYS:
        if day.max() - day.quantile(0.01) >= WINDOWS_IN_LOG * days:
            is_test = day > day.max() - days
            warm[days] = len(set(users[is_test & counts].unique()) & set(users[~is_test].unique()))
    best = max(warm, key=lambda days: min(warm[days], PLENTY_WARM_USERS), default=None)
    return best if best and warm[best] >= ENOUGH_WARM_USERS else None
