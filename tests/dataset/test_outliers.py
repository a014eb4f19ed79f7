from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset import popularity
from evenhand.dataset.popularity import outlier_items, user_limit, within_pair_limit
from evenhand.spark.ragged import Ragged

REAL_LOGS = {
    "ml-latest-small/ratings.csv": {"usecols": [0, 1]},
    "movietweetings/ratings.dat": {"usecols": [0, 2], "sep": ":", "header": None},
    "online-retail/*.csv": {"usecols": ["CustomerID", "StockCode"], "dtype": str},
    "complete-journey/transactions.parquet": {"columns": ["household_id", "product_id"]},
    "petaling-jaya/checkins.csv": {"usecols": [0, 1]},
    "tokyo/checkins.csv": {"usecols": [0, 1]},
}


def outlier_users(events):
    limit = user_limit(*np.unique(events, return_counts=True))
    return [count for count in events if limit and count > limit]


@pytest.mark.parametrize(
    ("ordinary", "bots"),
    [
        ([40] * 2_000, [40_000]),
        ([40] * 2_000, [5_000, 900_000]),
        ([4] * 40, [240]),
        ([40] * 2_000 + [3_000], []),
        ([200, 300, 900], []),
        ([1] * 50 + [90], []),
        ([], []),
    ],
)
def test_a_user_is_an_outlier_with_a_large_share_far_above_the_busy_users(ordinary, bots):
    assert outlier_users(ordinary + bots) == bots


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([300, 2_000, 200, 100], [1]),
        ([900, 50, 1_000, 40], [2, 0]),
        ([1_000, 500, 333, 250, 200], []),
        ([1_000] + [10] * 5_000, []),
        ([90, 5], []),
        ([500, 0], []),
    ],
)
def test_an_item_is_an_outlier_with_a_large_share_far_above_the_next(events, expected):
    assert outlier_items(np.array(events)).tolist() == expected


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12), min_size=1))
def test_only_a_users_latest_repeats_of_an_item_count(rows):
    items = Ragged.from_rows([[item for item, _ in row] for row in rows])
    among = np.array([counts for row in rows for _, counts in row], bool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(popularity, "MAX_REPEATS", 2)
        found = items.with_values(within_pair_limit(items, among)).tolist()
    for row, marks in zip(rows, found, strict=True):
        later = [Counter(row[at:])[event] for at, event in enumerate(row)]
        assert marks == [counts and n <= 2 for (_, counts), n in zip(row, later, strict=True)]


@pytest.mark.parametrize("files", REAL_LOGS)
def test_real_logs_raise_no_alarm(real_data, files):
    read = pd.read_parquet if files.endswith(".parquet") else pd.read_csv
    log = pd.concat(read(file, **REAL_LOGS[files]) for file in real_data.glob(files)).dropna()
    users, items = (log[name].value_counts().to_numpy() for name in log)
    if "CustomerID" in log:
        users, items = items, users
    assert outlier_users(users) == []
    assert len(outlier_items(items)) == 0
