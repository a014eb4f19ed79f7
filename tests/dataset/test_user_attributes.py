"""The table of users' attributes, and how each attribute divides the users."""

from bisect import bisect_right
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset.user_attributes import AttributeRows, build_user_attributes, range_bounds
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.attributes import SEPARATOR
from evenhand.spark import tables
from evenhand.spark.parquet import MemoryTableStore, from_pandas
from evenhand.storage import Location

four_digits = st.floats(-1e12, 1e12).map(lambda number: float(f"{round(number, 6):.4g}"))


@given(st.dictionaries(four_digits, st.integers(1, 500), min_size=9))
def test_any_numbers_are_cut_into_ranges_of_which_the_outer_ones_have_users(users):
    bounds = range_bounds(users)
    assert 1 <= len(bounds) <= 4
    assert bounds == sorted(set(bounds))
    assert min(users) < bounds[0] <= bounds[-1] <= max(users)


@given(st.integers(-3000, 3000), st.integers(100, 900))
def test_evenly_spread_numbers_give_five_ranges_of_similar_size(start, count):
    users = dict.fromkeys(range(start, start + count), 5)
    bounds = range_bounds(users)
    sizes = Counter(bisect_right(bounds, number) for number in users)
    assert len(sizes) == 5
    assert all(0.09 <= size / count <= 0.31 for size in sizes.values())


def test_a_number_that_most_users_share_is_a_range_of_its_own():
    assert range_bounds({0: 900} | dict.fromkeys(range(3, 20), 1)) == [3]


def build(spark, ids, erased=None, **sources):
    def rows_of(names, rows):
        table = pd.DataFrame([(id_, at, SEPARATOR.join(cells)) for id_, at, *cells in rows])
        return names, from_pandas(spark, table, "id string, position long, cells string")

    users = from_pandas(spark, pd.DataFrame(enumerate(ids)), tables.USERS)
    described = [
        AttributeRows(*rows_of(*source), None if name == "log" else name)
        for name, source in sources.items()
    ]
    return build_user_attributes(users, described, MemoryTableStore(), erased or ErasedUsers({}))


def test_each_user_gets_their_first_value_and_only_safe_common_values_are_named(spark):
    ids = ["17.0", "absent", *(f"user-{number}" for number in range(100))]
    parents = ["user-1"] * 25 + ["a@b.c"] * 25 + ["own"] * 21 + ["Own"] * 10 + ["rare"] * 19
    file = [(f"user-{n}", n, parent, str(n), str(n)) for n, parent in enumerate(parents)]
    file += [("17", 900, "late", "1,500", ""), ("17", 800, "early", "", ""), ("x", 0, "", "", "")]
    log = [("17.0", 5, "Peru"), ("17.0", 3, ""), ("17.0", 5, "Oman"), ("17.0", 9, "Chad")]
    built, warnings = build(
        spark, ids, file=(["parent", "age", "store_id"], file), log=(["Country"], log)
    )
    rows = sorted(map(tuple, built.table.collect()))
    assert rows[:2] == [(0, "early", "1,500", "", "Oman", 5), (1, *[None] * 5)]
    assert [(x.values, x.bounds) for x in built.attributes[:3]] == [
        (["own"], []),
        ([], [50]),
        ([], []),
    ]
    assert len(warnings) == 1
    assert "users.decimal" in warnings[0]


def test_neither_an_erased_user_nor_one_without_events_names_a_group(spark, tmp_path):
    erased = ErasedUsers.record(Location.of(tmp_path), ["boss-1"])
    managers = ["boss-1"] * 25 + ["boss-2"] * 25 + ["nobody"] * 25
    ids = [f"user-{number}" for number in range(len(managers))]
    file = [(id_, 0, manager) for id_, manager in zip(ids, managers, strict=True)]
    built, _ = build(spark, ids, erased, file=(["manager"], [*file, ("boss-2", 0, "")]))
    assert built.attributes[0].values == ["nobody"]


def test_a_file_of_other_users_is_refused(spark):
    with pytest.raises(InputError, match="No user of the log is in file"):
        build(spark, ["007"], file=(["tier"], [("7", 0, "gold")]))
