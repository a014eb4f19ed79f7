"""Every metric against the oracle and against worked examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evenhand.metrics.evaluation import Evaluation, PairedSums
from evenhand.metrics.evaluator import Evaluator
from evenhand.metrics.list_stats import ACCURACY, METRIC_NAMES
from evenhand.metrics.per_user import ndcg
from evenhand.spark.blocks import sum_blocks
from evenhand.spark.ragged import Ragged
from tests.metrics import oracle
from tests.metrics.oracle import World
from tests.metrics.worlds import CITY, CITY_LISTS, measure, numbered, random_world

PAPER_NAMES = [
    *("precision_served", "ndcg_served", "epc", "gini_diversity", "popi", "popc"),
    *("expp", "expr", "distt", "distu", "users_served"),
]
WORKED_EXAMPLE = {
    "pop": "0.625 0.754446 0.5 0.65 0.416667 0.75 0.053684 0.049224 4.714163 15.438527 4",
    "ib": "0.666667 0.876977 0.611111 0.466667 0.35 0.722222 "
    "0.113956 0.002845 5.330175 15.438527 3",
    "skyline": "0.75 1 0.625 0.466667 0.35 0.75 0.149034 0.010145 4.249950 9.607565 4",
}


@pytest.mark.parametrize("label", WORKED_EXAMPLE)
def test_worked_check_in_example(label):
    found = measure(CITY, CITY_LISTS, k=2).metrics[label]
    expected = [float(value) for value in WORKED_EXAMPLE[label].split()]
    assert [found[name] for name in PAPER_NAMES] == pytest.approx(expected, abs=5e-7)


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 12), st.integers(1, 8))
def test_every_metric_agrees_with_the_oracle(seed, users, items, k):
    world, lists = random_world(seed, users, items)
    evaluation = measure(world, lists, k)
    for label, rows in (lists | {"skyline": world.skyline()}).items():
        assert evaluation.metrics[label] == pytest.approx(oracle.metrics(world, rows, k), abs=1e-6)
    assert Evaluation.model_validate_json(evaluation.model_dump_json()) == evaluation


def test_spark_agrees_with_the_oracle_for_many_labels_in_one_job(spark):
    world, _ = random_world(0, users=60)
    lists = {f"point_{n}": random_world(n, users=60)[1]["other"] for n in range(50)}
    lists["base"] = lists["point_0"]
    block, catalogue = numbered(world, lists)
    schema = ", ".join(f"{name} array<int>" for name in block.batch.schema.names)
    frame = spark.createDataFrame(
        spark.sparkContext.parallelize(block.batch.to_pylist(), 3), schema
    )

    spark.sparkContext.setJobGroup("many labels", "")
    evaluator = Evaluator(list(lists), catalogue, k=3)
    evaluation = evaluator.result(sum_blocks(frame, evaluator.totals))

    assert len(spark.sparkContext.statusTracker().getJobIdsForGroup("many labels")) == 1
    for label, rows in lists.items():
        assert evaluation.metrics[label] == pytest.approx(oracle.metrics(world, rows, 3), abs=1e-6)
    in_one_block = measure(world, lists, k=3)
    for name, group in evaluation.groups.items():
        assert group.changes["point_7"]["ndcg"].absolute == pytest.approx(
            in_one_block.groups[name].changes["point_7"]["ndcg"].absolute
        )


def test_cold_users_and_items_are_counted_and_nothing_is_nan():
    world = World({"u1": "AB", "u2": "A", "u3": "C"}, {"u1": "CZ", "u4": "AZ"})
    evaluation = measure(world, {"base": {"u1": "C", "u4": "AB"}}, k=2)
    assert evaluation.counts == {
        "test_users": 2,
        "cold_users": 1,
        "truth_pairs": 4,
        "cold_items": 1,
    }
    assert evaluation.metrics["base"]["recall"] == 1 / 2
    assert np.isfinite(list(evaluation.flat_metrics("base").values())).all()


def test_precision_divides_by_k_not_by_the_truth():
    found = measure(World({"v": "ABCDE"}, {"u": "A"}), {"x": {"u": "ABCDE"}}, k=5).metrics["x"]
    assert (found["precision"], found["recall"], found["ndcg"]) == (1 / 5, 1, 1)


def test_a_user_without_a_list_scores_zero_and_is_not_given_item_0():
    world = World({"v": "01"}, {"u1": "1", "u2": "0"})
    found = measure(world, {"x": {"u1": "1"}}, k=3).metrics["x"]
    assert (found["recall"], found["user_coverage"], found["ndcg_served"]) == (0.5, 0.5, 1)


def test_the_gate_knows_the_name_of_every_metric():
    evaluation = measure(CITY, {"base": CITY_LISTS["pop"], "ib": CITY_LISTS["ib"]}, k=2)
    names = {name.removesuffix("_at_2") for name in evaluation.flat_metrics("ib")}
    # Those of revenue need prices, and are checked with it.
    known = {name for name in METRIC_NAMES if not name.startswith("revenue")}
    assert known - {"reranked_ndcg_change", "rmse", "mae", "nmae"} == names


def test_nothing_past_k_counts():
    found = measure(World({"v": "ABCX"}, {"u": "ABC"}), {"x": {"u": "AXB"}}, k=2).metrics["x"]
    assert (found["recall"], found["coverage"]) == (1 / 3, 2 / 4)
    assert found["ndcg"] == pytest.approx(0.6131, abs=5e-5)


def test_what_is_undefined_is_left_out():
    nobody_served = measure(World({"v": "AB"}, {"u": "A"}), {"x": {}}, k=2).metrics["x"]
    assert set(nobody_served.values()) == {0}
    assert not {"arp", "gini", "expp", "popc", "distt"} & set(nobody_served)
    nobody_tested = measure(World({"v": "AB"}, {}), {"base": {"v": "A"}, "x": {}}, k=2)
    assert (nobody_tested.metrics, nobody_tested.groups, nobody_tested.users) == ({}, {}, 0)


def test_disparity_follows_the_protected_group():
    only_d = np.array(list("ABCDEF")) == "D"
    found = measure(CITY, CITY_LISTS, k=2, protected={"pop": only_d}).metrics["pop"]
    assert found["demographic_disparity"] == pytest.approx(2 / 8 - 1 / 6)


def test_ndcg_alone_marks_who_is_no_test_user():
    lists, truth = Ragged.from_rows([[4, 7, 1], [4], []]), Ragged.from_rows([[1, 7], [], [0]])
    expected = [oracle.accuracy([4, 7], [1, 7], 2)["ndcg"], np.nan, 0]
    assert ndcg(lists, truth, k=2) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("name", ACCURACY)
def test_changes_are_paired_t_intervals(name):
    world, lists = random_world(5, users=40)
    before, after = (
        [oracle.accuracy(rows.get(u, []), world.truth[u], 4)[name] for u in world.test_users]
        for rows in lists.values()
    )
    evaluation = measure(world, lists, k=4)
    change = evaluation.changes["other"][name]
    assert change.absolute[1:3] == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert change.relative.estimate == pytest.approx(sum(after) / sum(before) - 1)
    assert evaluation.flat_metrics("other")[f"{name}_change_low_at_4"] == change.relative.low


def test_the_relative_interval_holds_the_true_change_19_times_in_20():
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(1000):
        before = rng.exponential(0.2, 600) * (rng.random(600) < 0.4)
        after = before * 0.5 * rng.uniform(0.8, 1.2, 600)
        pooled = PairedSums.of(before[:100], after[:100]) + PairedSums.of(before[100:], after[100:])
        held += pooled.relative_change().low <= -0.5 <= pooled.relative_change().high
    assert 925 <= held <= 970


def test_an_interval_needs_two_users_and_a_relative_one_a_baseline_above_zero():
    assert PairedSums.of(np.array([1, np.nan]), np.array([0, np.nan])).change() is None
    assert PairedSums.of(np.zeros(3), np.ones(3)).relative_change() is None


def test_each_label_can_have_its_own_baseline():
    evaluation = measure(CITY, CITY_LISTS, k=2, compared_with={"ib": "pop", "pop": "pop"})
    assert list(evaluation.changes) == ["ib"]
    assert evaluation.model_dump()["baselines"] == {"ib": "pop"}
    assert evaluation.relative_change("ib", "precision").estimate == pytest.approx(4 / 5 - 1)


def test_groups_split_users_by_taste():
    # Item n has n + 1 users, and user n has only item n. The crowd behind them is not tested.
    history = {f"u{n}": [str(n)] for n in range(10)}
    history |= {f"crowd{n}": [str(item) for item in range(n, 10)] for n in range(1, 10)}
    members = {"niche": range(2), "mixed": range(2, 8), "mainstream": range(8, 10)}
    members |= {"warm": range(10), "cold": [10]}
    truth = {f"u{n}": [str(item) for item in range(20, 21 + n)] for n in range(11)}
    evaluation = measure(World(history, truth), {"x": {user: ["20"] for user in truth}}, k=1)
    for name, users in members.items():
        assert evaluation.groups[name].users == len(users)
        recall = evaluation.groups[name].metrics["x"]["recall"]
        assert recall == pytest.approx(np.mean([1 / (n + 1) for n in users]))


def test_curves_of_the_worked_example():
    curves = measure(CITY, CITY_LISTS, k=2).curves
    assert curves.ranks == [1, 2, 3, 4, 5, 6]
    assert curves.training == pytest.approx(np.array([3, 5, 6, 7, 8, 9]) / 9, abs=1e-6)
    assert curves.exposure["pop"] == pytest.approx(np.array([1, 3, 5, 7, 8, 8]) / 8)
    assert curves.popi["pop"] == pytest.approx(np.array([6, 5, 4, 1, 0, 0]) / 8)
