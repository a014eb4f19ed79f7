import datetime as dt
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from evenhand.dataset import splits
from evenhand.dataset.event_roles import TypeRolesAndWeights
from evenhand.dataset.histories import HistoryBuilder
from evenhand.dataset.numbered_log import (
    build_timelines,
    number_items,
    number_users,
    numbered_events,
)
from evenhand.dataset.popularity import long_tail
from evenhand.dataset.settings import Prepare, Split
from evenhand.dataset.splits import Cut, Selection, counted_timelines
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from tests.support.datasets import KEYS, timelines_of

# (user, time, item, value)
logs = st.lists(st.tuples(*(st.integers(0, n) for n in (4, 5, 6, 2))), min_size=1, max_size=60)


def events_of(block, mask=slice(None)):
    items = block.ragged("items")
    columns = (block["user"][items.owners()], block.ragged("times").values, items.values)
    return [tuple(event) for event in np.column_stack(columns)[mask].tolist()]


@given(logs)
def test_timelines_hold_each_distinct_event_once_and_in_order(log):
    block = timelines_of(log)
    assert events_of(block) == [event[:3] for event in sorted(set(log))]
    assert block["copies"].sum() == len(log) - len(set(log))


@given(logs, st.sampled_from(["time", "last_per_user", "random"]))
def test_histories_match_a_plain_reading_of_the_split(log, method):
    block = timelines_of(log)
    selection = Selection(cuts=(Cut(method, 0.4, first=(3, 0)),), item_keys=KEYS)
    training, test = selection.masks(block)
    assert (training ^ test).all()
    kernel = HistoryBuilder(selection, np.arange(7, dtype="i"), 7, ["counts", "values"], 1.0)
    found = Block.of(kernel(block))
    for row, user in enumerate(block["user"]):
        own = [event for event in sorted(set(log)) if event[0] == user]
        held = test[block.ragged("items").owners() == row].tolist()
        if method == "time":
            assert held == [time >= 3 for _, time, _, _ in own]
        elif method == "last_per_user":
            by_time = [out for _, out in sorted(zip((e[1] for e in own), held, strict=True))]
            assert by_time == [at >= len(own) - len(own) * 2 // 5 for at in range(len(own))]
        trained = [event for event, out in zip(own, held, strict=True) if not out]
        visits = Counter(item for _, _, item, _ in trained)
        latest = {item: value for _, _, item, value in trained}
        later = (event[2] for event, out in zip(own, held, strict=True) if out)
        assert found.ragged("history").row(row).tolist() == sorted(visits)
        assert found.ragged("counts").row(row).tolist() == [visits[i] for i in sorted(visits)]
        assert found.ragged("values").row(row).tolist() == [latest[i] for i in sorted(visits)]
        truth = [item for item in dict.fromkeys(later) if item not in visits]
        assert found.ragged("truth").row(row).tolist() == truth


def test_a_random_split_holds_out_its_share_of_pairs_and_keeps_a_pair_together():
    block = timelines_of([(u, t, i, 0) for u in range(100) for i in range(50) for t in (0, 1)])
    training, test = Selection(cuts=(Cut("random"),), item_keys=KEYS).masks(block)
    assert test.mean() == pytest.approx(0.2, abs=0.02)
    pairs = [{(u, i) for u, _, i in events_of(block, mask)} for mask in (training, test)]
    assert not pairs[0] & pairs[1]


@pytest.mark.parametrize("cut", [Cut("last_per_user"), Cut("time", first=(0, 0.8))])
def test_no_id_is_likelier_than_another_to_be_held_out_of_a_tie(cut):
    block = timelines_of([(user, 0, item, 0) for user in range(400) for item in range(10)])
    test = Selection(cuts=(cut,), item_keys=KEYS).masks(block)[1].reshape(400, 10)
    assert test.mean(axis=0) == pytest.approx([0.2] * 10, abs=0.07)
    assert test.reshape(4, -1).mean(axis=1) == pytest.approx([0.2] * 4, abs=0.05)
    reseeded = Selection(cuts=(replace(cut, seed=1),), item_keys=KEYS).masks(block)[1]
    assert (reseeded != test.ravel()).mean() > 0.2


@given(logs, st.sampled_from(["time", "last_per_user", "random"]))
def test_a_split_depends_on_the_ids_and_not_on_their_numbers(log, method):
    cuts = (Cut(method, 0.4, first=(3, 0.5)),)
    block = timelines_of(log)
    held = events_of(block, Selection(cuts=cuts, item_keys=KEYS).masks(block)[1])
    mirrored = [(4 - user, time, 6 - item, value) for user, time, item, value in log]
    block = timelines_of(mirrored, user_keys=KEYS[4::-1])
    again = events_of(block, Selection(cuts=cuts, item_keys=KEYS[6::-1]).masks(block)[1])
    assert sorted((4 - user, time, 6 - item) for user, time, item in again) == held


def test_what_prepare_removes_still_counts_as_seen_when_publishing():
    block = timelines_of([(0, 1, 0, 0), (0, 5, 1, 0), (0, 6, 2, 0), (1, 6, 1, 0)])
    selection = Selection(since=5, min_user_events=2)
    found = Block.of(HistoryBuilder(selection, np.arange(3, dtype="i"), 3, [], 1.0)(block))
    assert found.ragged("history").tolist() == [[1, 2], []]
    assert found.ragged("also_seen").tolist() == [[0], [1]]


def test_with_repeats_the_truth_includes_seen_items():
    block = timelines_of([(0, 1, 0, 0), (0, 5, 0, 0)])
    selection = Selection(cuts=(Cut("time", first=(5, 0)),), repeats=True, item_keys=KEYS)
    assert HistoryBuilder(selection, np.zeros(1, "i"), 1, [], 1.0)(block)["truth"].tolist() == [[0]]


def test_the_head_is_a_share_of_items_or_of_events():
    assert long_tail(np.ones(15, int), 0.2, "items").tolist() == [False] * 3 + [True] * 12
    assert long_tail(np.array([1, 4, 3, 2]), 0.5, "events").tolist() == [True, False, False, True]


def spark_timelines(spark, log, partitions):
    rows = spark.sparkContext.parallelize(log, partitions)
    events = spark.createDataFrame(rows, "user int, time long, item int, detail long")
    users = spark.range(9).selectExpr("int(id) as user", "int(id) as id")
    return build_timelines(events, users).withColumn("key", F.col("user"))


def test_the_newest_fraction_is_exact_whatever_the_partitioning(spark):
    log = [(n % 9, n // 30 * splits.DAY_MICROS // 2, n, 0) for n in range(100)]
    selections = []
    for partitions in (1, 7):
        frame = spark_timelines(spark, log, partitions).repartition(partitions)
        selections.append(splits.split_selection(frame, Selection(item_keys=KEYS), Split(), dt.UTC))
    assert selections[0] == selections[1]
    block = timelines_of(log, user_keys=np.arange(9))
    times = block.ragged("times").values // (splits.DAY_MICROS // 2)
    assert Counter(times[selections[0].masks(block)[1]]) == {2: 10, 3: 10}


def test_ties_can_be_ordered_by_lot_for_the_graph(spark):
    log = [(0, item // 20, item, 0) for item in range(40)]
    grouped, numbers = spark_timelines(spark, log, 1), np.arange(40, dtype="i")
    (row,) = counted_timelines(grouped, Selection(item_keys=KEYS), numbers, True).collect()
    assert sorted(row["items"][:20]) == list(range(20)) != row["items"][:20]


def test_the_k_core_is_repeated_until_it_holds(spark):
    # Dropping item 3 leaves user 2 short, which leaves item 2 short.
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 2), (2, 3)]
    log = [(user, 0, item, 0) for user, item in pairs]
    selection = splits.filtered_selection(
        spark_timelines(spark, log, 2), Prepare(k_core=2), dt.datetime.now(dt.UTC), np.ones(4, bool)
    )
    assert selection.masks(timelines_of(log))[0].tolist() == [True] * 4 + [False] * 3


def test_ids_follow_id_order_and_only_exact_copies_are_dropped(spark):
    ten, eleven = (dt.datetime(2024, 1, 1, hour, tzinfo=dt.UTC) for hour in (10, 11))
    log = [("10", "B", ten, None, "View")] * 2 + [("10", "B", eleven, None, "view")]
    log += [("10", "B", eleven, None, "buy"), ("9", "007", ten, 2.0, None)]
    log += [("9", "7", ten, 2.0, None), ("9", "7", ten, 3.0, None)]
    rows = [(*row, False, None, None) for row in log]
    events = spark.createDataFrame(rows, tables.EVENTS).repartition(7)
    items = number_items(events)
    assert items["id"].to_pylist() == ["7", "B", "007"]
    types = TypeRolesAndWeights(weights={"view": 0.5})
    numbered = numbered_events(events, items["id"].combine_chunks(), False, types)
    nine, ten = sorted(build_timelines(numbered, number_users(events)).collect())
    assert (nine["items"], nine["copies"]) == ([0, 0, 2], 0)
    assert (sorted(ten["weights"]), ten["copies"]) == ([0.5, 0.5, 1], 1)
