"""Baskets, from the log's rows to `together`'s table, against plain Python."""

import itertools
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.dataset.baskets import BasketBuilder
from evenhand.dataset.splits import Cut, Selection
from evenhand.ingest.sources.base import FROZEN_INPUT_FILE
from evenhand.limits import MAX_BASKET
from evenhand.models import together
from evenhand.recommend.shelf_folds import split_by_value
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import BASKET_GAP_MICROS
from tests.ingest.support import leniently, write

ITEMS, CUT = 7, 4 * BASKET_GAP_MICROS
# Each is a time in half gaps, an item, and a basket's id, where 0 is none.
events = st.tuples(st.integers(0, 14), st.integers(0, ITEMS - 1), st.integers(0, 2))
contents = st.lists(st.sets(st.integers(0, ITEMS - 1), min_size=1).map(sorted), min_size=1)


def block_of(users):
    times, items, baskets = ([[event[at] for event in own] for own in users] for at in range(3))
    times = Ragged.from_rows(times, np.int64)
    return Block.of(
        {
            "key": np.arange(len(users), dtype=np.int32),
            "times": times.with_values(times.values * BASKET_GAP_MICROS // 2),
            "items": Ragged.from_rows(items),
            "baskets": Ragged.from_rows([[x * 2**40 for x in own] for own in baskets], np.int64),
        }
    )


@given(st.lists(st.lists(events, min_size=1).map(sorted), min_size=1), st.booleans())
def test_events_share_a_basket_by_its_id_or_else_by_being_close_in_time(users, held_out):
    expected = defaultdict(set)
    for user, own in enumerate(users):
        session, last = 0, None
        for time, item, basket in own:
            if (time >= 8) == held_out:
                session, last = session + (last is None or time - last > 2), time
                expected[user, basket or -session].add(ITEMS - 1 - item)
    selection = Selection(cuts=(Cut("time", first=(CUT, 0.0)),), item_keys=np.arange(ITEMS))
    found = BasketBuilder(selection, np.arange(ITEMS)[::-1], held_out)(block_of(users))
    pairs = zip(found["key"], found["items"].tolist(), strict=True)
    assert sorted(pairs) == sorted((user, sorted(own)) for (user, _), own in expected.items())


def test_a_basket_of_ten_thousand_items_is_left_out():
    users = [[(0, item, 1) for item in range(size)] for size in (10_000, MAX_BASKET, 2)]
    found = BasketBuilder(Selection(), np.arange(10_000), held_out=False)(block_of(users))
    assert found["items"].lengths.tolist() == [MAX_BASKET, 2]


@given(contents, st.integers(1, ITEMS), st.sampled_from([ITEMS, 1_000]))
def test_partners_are_the_strongest_by_the_formula(baskets, neighbours, slice_pairs):
    recency = np.exp2(-np.arange(len(baskets)) / 3)
    shared, own = np.zeros((ITEMS, ITEMS)), np.zeros(ITEMS)
    for basket, weight in zip(baskets, recency, strict=True):
        own[basket] += weight / len(basket) ** 0.75
        for one, other in itertools.permutations(basket, 2):
            shared[one, other] += weight / len(basket) ** 0.75
    expected = (shared / np.maximum(own, 1e-300) ** 0.2).astype(np.float32)
    for row in expected:
        row[np.argsort(-row, kind="stable")[neighbours:]] = 0
        row /= row.max() or 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(together, "SLICE_PAIRS", slice_pairs)
        found = together.partner_table(Ragged.from_rows(baskets), recency, ITEMS, neighbours)
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-5)


@given(contents)
def test_a_basket_is_a_test_for_each_value_that_it_holds(baskets):
    values = [{1}, {0}, set(), {1, 2}, {2}, {0, 1, 2}, {1}]
    table = sparse.csr_array([[int(value in own) for value in range(3)] for own in values])
    found = split_by_value(table, Block.of({"items": Ragged.from_rows(baskets)}))
    expected = [
        (value, [item for item in basket if value in values[item]])
        for basket in baskets
        for value in sorted({value for item in basket for value in values[item]})
    ]
    assert list(zip(found["user"], found["truth"].tolist(), strict=True)) == expected


def test_a_guests_row_is_kept_apart_if_it_has_a_basket(tmp_path):
    rows = ["ann,A,2024-01-01,7", ",B,2024-01-01,8", ",C,2024-01-01,", ",,2024-01-01,8"]
    write(tmp_path / "logs/new.csv", "user,item,time,order", *rows)
    write(tmp_path / "logs/old.csv", "user,item,time", "bob,A,2023-12-31")
    found = leniently(tmp_path / "logs", {"columns": {"basket": "order"}})
    assert sorted(found.column("user", "basket")) == [("ann", "7"), ("bob", None)]
    counts = {"rows": 5, "events": 2, "filtered": 1, "rejected": 2}
    assert counts.items() <= found.note.counts.items()
    (guests,) = (found.run.work / FROZEN_INPUT_FILE).read_json()["guests"]
    table = pq.read_table((found.run.root / "ingest" / guests).path)
    assert table.select(["item", "basket"]).to_pylist() == [{"item": "B", "basket": "8"}]
