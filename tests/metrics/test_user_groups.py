"""Groups of users: their figures against the oracle, and when one is said to stand out."""

import random
import re
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from evenhand.dataset.user_attributes import MIN_GROUP_USERS, Attribute
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.evaluator import Evaluator
from evenhand.metrics.list_stats import LAST_STEP, ListStats, flat_group_figures
from evenhand.metrics.user_groups import Travel
from evenhand.publish.gate import decide
from evenhand.recommend.shelves import MAIN
from evenhand.report.content import Report
from evenhand.report.page import opening_sentences, render_page
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.metrics import oracle
from tests.metrics.worlds import numbered, random_world
from tests.support.datasets import catalogue_of
from tests.support.pages import Page
from tests.support.publishing import day, shop, store

COUNTRY = Attribute(
    name="Country", column="attribute_0", is_from_log=False, values=["UK", "France", "Peru"]
)
AGE = Attribute(name="age", column="attribute_1", is_from_log=False, bounds=[30, 50.5])
AGES = {"18": "under 30", "30": "30 to under 50.5", "50.25": "30 to under 50.5", "": "(empty)"}
AGES |= {"50.5": "50.5 or more", "unknown": "(other)"}


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_each_group_has_the_figures_of_its_users_however_they_are_cut_into_blocks(seed):
    rng, (world, lists) = random.Random(seed), random_world(seed, users=300)
    users = sorted({*world.history, *world.truth})
    countries = ["UK", "uk", "France", "Peru", "Fiji", "", None]
    country = dict(zip(users, rng.choices(countries, [3, 3, 4, 0.5, 2, 1, 3], k=302), strict=True))
    age = {user: None if country[user] is None else rng.choice([*AGES]) for user in users}
    block, catalogue = numbered(world, lists)
    cells = {COUNTRY.column: pa.array(country.values()), AGE.column: pa.array(age.values())}
    evaluator = Evaluator([*lists], catalogue, 3, attributes=[COUNTRY, AGE])
    first, second = map(evaluator.totals, Block.of(block.columns | cells).slices(200))
    evaluation = evaluator.result({key: first[key] + second[key] for key in first})

    named = {"UK": "UK", "uk": "UK", "France": "France", "": "(empty)", None: None}
    group_of = {
        "Country": lambda user: named.get(country[user], "(other)"),
        "age": lambda user: AGES.get(age[user]),
        "users file": lambda user: "not listed" if country[user] is None else "listed",
    }
    for by, name_of in group_of.items():
        sizes = Counter(filter(None, map(name_of, world.test_users)))
        large = {name: size for name, size in sizes.items() if size >= MIN_GROUP_USERS}
        assert {name: x.users for name, x in evaluation.user_groups[by].items()} == large
        for name, group in evaluation.user_groups[by].items():
            truth = {user: world.truth[user] for user in world.test_users if name_of(user) == name}
            expected = oracle.metrics(replace(world, truth=truth), lists["other"], 3)
            found = group.metrics["other"]
            assert found == pytest.approx({metric: expected[metric] for metric in found})
            ndcg = [oracle.accuracy(lists["other"].get(u, []), truth[u], 3)["ndcg"] for u in truth]
            low, high = stats.ttest_1samp(ndcg, 0).confidence_interval()
            assert group.intervals["other"]["ndcg"][:3] == pytest.approx(
                (fmean(ndcg), max(low, 0), high)
            )
    assert Evaluation.model_validate_json(evaluation.model_dump_json()) == evaluation


def evaluate(hit_before, hit_after, countries=None, lengths=None, values=("UK", "France")):
    """Each user has one item to find, and a list of one that holds it or does not."""
    count = len(hit_before)

    def rows(items):
        return Ragged.from_lengths(np.ones(count, int), np.asarray(items, np.int32))

    lengths = np.ones(count, int) if lengths is None else np.asarray(lengths)
    columns = {
        "history": Ragged.from_lengths(lengths, np.full(lengths.sum(), 2, np.int32)),
        "truth": rows(np.ones(count)),
        "list_base": rows(hit_before),
        "list_step": rows(hit_after),
        COUNTRY.column: pa.array(["UK"] * count if countries is None else countries),
    }
    attribute = COUNTRY.model_copy(update={"values": list(values)})
    evaluator = Evaluator(["base", "step"], CATALOGUE, 1, attributes=[attribute])
    return evaluator.result(evaluator.totals(Block.of(columns)))


CATALOGUE = catalogue_of([[0, 1, 2]])


def hits(*runs):
    """Takes pairs of the users who have a hit, and all users."""
    return np.concatenate([np.arange(users) < with_hit for with_hit, users in runs])


def flagged(evaluation, verdict):
    figures = evaluation.group_figures("step")
    return [name for by in figures for name, group in figures[by].items() if group.get(verdict)]


def test_activity_has_newcomers_and_thirds_of_the_others():
    lengths = [0] * 25 + [1] * 20 + [2] * 20 + [7] * 40 + [9] * 20 + [5000] * 20
    found = hits((0, 25), (120, 120))
    groups = evaluate(found, found, lengths=lengths).user_groups["activity"]
    assert [(name, x.users, x.meaning.partition(": ")[2]) for name, x in groups.items()] == [
        ("new", 25, ""),
        ("light", 40, "1 to 2"),
        ("medium", 40, "7"),
        ("heavy", 40, "9 or more"),
    ]
    # Newcomers are set against all the others, and the others only against each other.
    assert {group.against_rest["step"].ndcg for group in groups.values()} == {1}
    exact = stats.binomtest(0, 25).proportion_ci().high
    assert groups["new"].intervals["step"]["ndcg"][:3] == pytest.approx((0, 0, exact))


places = st.lists(st.integers(0, 7), unique=True)


@given(st.lists(st.tuples(places, places), min_size=1))
def test_a_traveller_mostly_goes_outside_the_region_with_most_of_their_places(users):
    regions = ["Oslo", "Oslo", "Lima", "Lima", "Lima", "Rome", None, "Oslo"]

    def kind(history, truth):
        before, after = ([regions[x] for x in side if regions[x]] for side in (history, truth))
        if not (before and after):
            return Travel.UNKNOWN
        home = max(sorted(before), key=before.count)
        return Travel.TRAVELLER if after.count(home) < len(after) / 2 else Travel.LOCAL

    histories, truths = (Ragged.from_rows(side) for side in zip(*users, strict=True))
    travel = Travel(catalogue_of([range(8)], region=regions))
    found = travel.strata(Block.of({"history": histories, "truth": truths}))
    assert found.tolist() == [kind(*user) for user in users]


@pytest.mark.parametrize("hit_rate", [0.03, 0.3])
def test_equal_groups_are_seldom_said_to_differ(hit_rate):
    # One large group among small ones, in which few hits are lost, is where plain t-tests fail.
    rng, names, alarms = np.random.default_rng(0), list("ABCDEFGHIJKL"), 0
    countries = np.repeat(names, [700, *[25] * 11])
    for _ in range(60):
        before = rng.random(len(countries)) < hit_rate
        after = before & (rng.random(len(countries)) > 0.1)
        evaluation = evaluate(before, after, countries, values=names)
        alarms += bool(flagged(evaluation, "served_worse") + flagged(evaluation, "pays_more"))
    assert alarms <= 3


COUNTRIES = ["UK"] * 1000 + ["France"] * 200


def test_a_group_that_is_served_worse_or_pays_more_is_named():
    evaluation = evaluate(hits((500, 1000), (60, 200)), hits((490, 1000), (30, 200)), COUNTRIES)
    assert flagged(evaluation, "served_worse") == flagged(evaluation, "pays_more") == ["France"]
    report = Report("shop", evaluation, "step", step_labels=["base", "step"])
    assert opening_sentences(report)[-2:] == [
        "Users whose Country is France are served clearly worse than the rest.",
        "Users whose Country is France pay more for fairness than the rest.",
    ]
    section = Page(render_page(report)).part("groups")
    for fact in (
        "(200 test users)",
        "0.1500 against 0.4900, or 69% lower",
        "−50.0%, against −2.0%",
    ):
        assert fact in section


def test_a_gap_that_is_certain_but_small_is_not_named():
    countries = ["UK"] * 20_000 + ["France"] * 20_000
    before, after = (
        hits((18_000, 20_000), (17_000, 20_000)),
        hits((18_000, 20_000), (16_800, 20_000)),
    )
    evaluation = evaluate(before, after, countries)
    assert flagged(evaluation, "served_worse") == flagged(evaluation, "pays_more") == []


def test_a_small_group_is_in_no_figure_and_a_large_ones_name_stays_text():
    markup, found = "<img src=x>", hits((30, 60), (0, MIN_GROUP_USERS - 1))
    countries = ["UK", markup] * 30 + ["Tuvalu"] * (MIN_GROUP_USERS - 1)
    evaluation = evaluate(found, found, countries, values=["UK", markup, "Tuvalu"])
    html = render_page(Report("shop", evaluation, "step"))
    assert list(evaluation.user_groups["Country"]) == [markup, "UK"]
    assert "Tuvalu" not in html + evaluation.model_dump_json()
    assert "img" not in Page(html).tags
    assert "not two groups of that size by activity or taste" in Page(html).part("groups")


@given(st.lists(st.text(), unique=True))
def test_any_groups_have_distinct_names_that_mlflow_takes(names):
    flat = flat_group_figures({"A/b..": {name: {"ndcg": 0.5} for name in names}})
    assert len(flat) == len(names)
    assert all(re.fullmatch(r"a_b/\w{1,200}/ndcg", name) for name in flat)


def test_the_gate_holds_a_floor_for_the_worst_group():
    found = hits((500, 1000), (30, 200))
    evaluation = evaluate(found, found, COUNTRIES)
    figures = ListStats(
        counts={"recommendations": 1},
        metrics={LAST_STEP: evaluation.flat_metrics("step")},
        user_groups=evaluation.group_figures("step"),
    )

    def reasons(**floors):
        pipeline = shop(k=1, gate={"floors": floors})
        return decide(store(), pipeline, day(1), None, {MAIN: figures}, {}).reasons

    assert reasons(ndcg=0.18, worst_group_ndcg=0.14, worst_group_ndcg_high=0.18) == []
    (reason,) = reasons(worst_group_ndcg=0.18)
    assert all(fact in reason for fact in ("is 0.15", "France", "Country", "200"))
    assert "France" in reasons(worst_group_ndcg_high=0.21)[0]
