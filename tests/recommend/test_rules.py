"""A merchandiser's rules, against plain Python, after any chain."""

import datetime as dt
import re
from collections import Counter
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.config.load import validated
from evenhand.errors import InputError
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rules.apply import (
    list_for_visitors,
    on_offer,
    require_columns,
    rule_warnings,
)
from evenhand.recommend.rules.base import AppliedBy, Rule
from evenhand.recommend.rules.settings import Rules
from tests.recommend.support import AISLES, ITEMS, TRAINED, lists_of, shop
from tests.support.datasets import catalogue_of

K, TODAY = 6, dt.date(2024, 11, 24)
STEPS = [
    {"type": "eqnet", "lambda": 2},
    {"type": "fair", "p": 0.7},
    {"type": "prices", "eta": 0.2},
    {"type": "xquad", "weight": 0.8},
    {"type": "calibrated", "weight": 0.8},
]
chains = st.lists(st.sampled_from(STEPS), max_size=3, unique_by=str)
ids = st.integers(0, ITEMS - 1).map("i{}".format)
subjects = st.one_of(
    st.fixed_dictionaries({"item": ids}),
    st.sampled_from([{"where": {"Brand": "acme"}}, {"where": {"category": AISLES[:2]}}]),
)


@st.composite
def any_rules(draw):
    pinned = draw(st.lists(subjects, max_size=3, unique_by=str))
    ranks = draw(st.permutations(range(1, K + 1)))
    return {
        "block": draw(st.lists(ids | subjects, max_size=2)),
        "max_per": draw(st.dictionaries(st.sampled_from(["brand", "category"]), st.integers(1, 3))),
        "max_twins": draw(st.sampled_from([None, 1, 2])),
        "pin": [subject | {"rank": rank} for subject, rank in zip(pinned, ranks, strict=False)],
        "boost": [x | {"by": draw(st.sampled_from([0.2, 3]))} for x in draw(st.lists(subjects))],
        "fallback": draw(st.sampled_from(["popular", "trending"])),
    }


def is_about(rule, item):
    if isinstance(rule, str) or rule.item:
        return item["id"] == getattr(rule, "item", rule)
    return all(item[name.lower()].lower() in values for name, values in rule.where.items())


def are_twins(one, other):
    first, second = set(one.split()), set(other.split())
    shared = len(first & second)
    return bool(one) and (one == other or (shared >= max(2, len(first) / 2, len(second) / 2)))


def keeps_caps(rules, listed):
    for name, most in rules.max_per.items():
        if any(n > most for value, n in Counter(x[name] for x in listed).items() if value):
            return False
    twins = (sum(are_twins(x["title"], y["title"]) for y in listed) for x in listed)
    return not rules.max_twins or max(twins, default=0) <= rules.max_twins


def assert_rules_hold(rules, catalogue, numbers, sources, barred, may_have_room=False):
    """`barred` are the items that this one list may not hold, whatever the rules."""
    items = catalogue.with_untrained.items.rename(columns={"attribute:brand": "brand"}).to_dict(
        "records"
    )
    free = [
        number
        for number, item in enumerate(items)
        if item["allowed"] and number not in barred
        if not any(is_about(block, item) for block in rules.block)
    ]
    listed = [items[number] for number in numbers]
    assert len(set(numbers)) == len(numbers) <= K
    assert set(numbers) <= set(free)
    assert keeps_caps(rules, listed)

    def could_join(held, among):
        return [x for x in among if items[x] not in held and keeps_caps(rules, [*held, items[x]])]

    if len(numbers) < K:
        trained = [number for number in free if items[number]["users"]]
        assert may_have_room or not could_join(listed, trained)
        return
    pinned = [item for item, source in zip(listed, sources, strict=True) if source == "pin"]
    for pin in rules.pin:
        if sources[pin.rank - 1] == "pin":
            assert is_about(pin, listed[pin.rank - 1])
        else:
            assert not could_join(pinned, [x for x in free if is_about(pin, items[x])])
    assert {rank for rank, x in enumerate(sources, 1) if x == "pin"} <= {x.rank for x in rules.pin}


@given(st.integers(0, 99), chains, any_rules())
def test_caps_pins_and_blocks_hold_after_any_chain_and_lists_stay_full(seed, chain, rules):
    catalogue, users, scorer = shop(seed)
    recipe = Recipe(rerank=chain, rules=rules, k=K, depth=9)
    seen = users.ragged("history").joined(users.ragged("seen_untrained")).tolist()
    for row, barred in zip(lists_of(recipe, catalogue, users, scorer), seen, strict=True):
        assert_rules_hold(recipe.rules, catalogue, row["items"], row["sources"], barred)
        assert np.isfinite(row["scores"]).all()


@given(st.integers(0, 99), any_rules())
def test_the_visitors_list_keeps_the_rules_too(seed, rules):
    catalogue, rules = shop(seed)[0], Rules(**rules)
    listed = list_for_visitors(rules, catalogue, K)
    sources = ["pin" if source == 3 else "" for source in listed.sources]
    assert_rules_hold(rules, catalogue, listed.items.values.tolist(), sources, [])


@given(st.integers(0, 99), chains)
def test_rules_that_bind_nobody_leave_the_chains_lists_alone(seed, chain):
    idle = {"max_per": {"brand": K}, "boost": [{"item": "gone", "by": 9}], "pin": [{"item": "?"}]}
    plain, ruled = (Recipe(rerank=chain, rules=rules, k=K, depth=9) for rules in ({}, idle))
    assert lists_of(ruled, *shop(seed)) == lists_of(plain, *shop(seed))


@pytest.mark.parametrize("by", [1.5, 50])
def test_a_boost_multiplies_scores_even_of_items_past_the_depth(by):
    catalogue, users, scorer = shop(1)
    rules = {"boost": [{"where": {"brand": "own"}, "by": by}]}
    rows = lists_of(Recipe(rerank=[], rules=rules, k=3, depth=3), catalogue, users, scorer)
    factors = np.where(catalogue.items["attribute:brand"] == "own", by, 1)
    for row, scores, seen in zip(
        rows, scorer.scores, users.ragged("history").tolist(), strict=True
    ):
        if seen:
            boosted = np.where(scores > 0, scores * factors, scores / factors)
            boosted[[*seen, *np.flatnonzero(~catalogue.items["allowed"])]] = -np.inf
            assert row["items"] == np.argsort(-boosted)[:3].tolist()
            assert row["scores"] == pytest.approx(np.sort(boosted)[:-4:-1])


def test_the_lists_in_which_a_rule_overrode_fair_are_marked():
    catalogue, users, scorer = shop(2)
    fair, rules = Fair(p=0.7), {"pin": [{"item": "i0"}, {"item": "i1", "rank": 2}]}
    rows = lists_of(Recipe(rerank=[fair], rules=rules, k=K), catalogue, users, scorer)
    falls_short = [
        (np.cumsum(catalogue.tail[row["items"]]) < fair.table(K)[:, 0]).any()
        and "model" in row["sources"]
        for row in rows
    ]
    assert [row["overridden"] for row in rows] == falls_short
    assert 0 < sum(falls_short) < len(rows)
    assert not any(row["missed"] for row in rows)


def test_a_list_holds_two_colours_of_one_bag():
    bags = [f"JUMBO BAG {colour}" for colour in ("RED RETROSPOT", "PINK POLKADOT", "APPLES")]
    others = ["Toy Story (1995)", "Toy Story 2 (1999)", "The Matrix", "The Godfather", None, None]
    titles = [*bags, *others, "茶碗", "茶碗"]
    catalogue = catalogue_of([range(len(titles))], title=titles)
    for most, dropped in ((2, {2}), (1, {1, 2, 4, 10})):
        listed = list_for_visitors(Rules(max_twins=most), catalogue, len(titles))
        assert set(range(len(titles))) - set(listed.items.values) == dropped


def test_dated_rules_are_in_force_from_their_first_date_to_their_last():
    week = {"from": "2024-11-24", "until": "2024-11-30"}
    rules = Rules(
        block=["A", {"item": "B", **week}],
        pin=[{"item": "C", **week}, {"item": "D", "from": "2024-12-01"}],
        boost=[{"item": "E", "by": 2, "until": "2024-11-24"}],
    )

    def in_force(days):
        own = rules.on(TODAY + dt.timedelta(days))
        return "".join(getattr(x, "item", x) for x in (*own.block, *own.pin, *own.boost))

    assert [in_force(days) for days in (-1, 0, 6, 7)] == ["AE", "ABCE", "ABC", "AD"]
    assert Rules.model_validate(rules.model_dump(mode="json")) == rules


def test_the_rules_are_the_last_step_in_the_metrics():
    recipe = Recipe(rerank=STEPS[:1], rules={"block": ["A"], "max_twins": 2})
    steps = step_by_step(recipe)
    assert list(steps) == ["base", "1_eqnet", "2_rules"]
    assert (steps["1_eqnet"].rules, steps["2_rules"]) == (Rules(block=["A"]), recipe)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"pin": [{"item": 1}, {"item": 2}]}, "pin.0 and pin.1 contradict each other"),
        ({"pin": [{"item": 1}, {"item": 1, "rank": 2}]}, "both place 1"),
        ({"pin": [{"item": 1, "rank": 11}]}, "rules.pin.0 takes rank 11, but k is 10"),
        ({"pin": [{"rank": 1}]}, "rules.pin.0: give either `item`, or `where`"),
        ({"block": ["A", {"item": "B", "until": 20240101}]}, "rules.block.1.until: write a date"),
        ({"block": [{"item": 1, "from": "2024-02-01", "until": "2024-01-01"}]}, "after `until`"),
        ({"boost": [{"where": "brand = 'x'", "by": 2}]}, "rules.boost.0.where must be a section"),
        ({"boost": [{"item": 1, "by": 0}]}, "rules.boost.0.by"),
        ({"max_per": {"brand": 0}}, "rules.max_per.brand"),
    ],
)
def test_a_malformed_rule_is_refused_by_name(rules, message):
    with pytest.raises(InputError, match=message):
        validated(Recipe, {"rules": rules}, "file")


def test_an_unknown_column_is_refused_before_its_rule_begins():
    rules = Rules(boost=[{"where": {"maker": "x"}, "by": 2, "from": "2999-01-01"}])
    with pytest.raises(InputError, match=r"rules.boost.0.where names 'maker', .* has .*brand"):
        require_columns(rules, shop(0)[0].items)


def test_rules_without_effect_are_reported_by_name():
    catalogue = catalogue_of(
        [range(TRAINED)], category=[f"c{n % 3}" for n in range(TRAINED)], allowed=True
    )
    rules = Rules(
        block=["5", {"item": "never", "until": "2020-01-01"}],
        max_per={"category": 1},
        max_twins=2,
        pin=[{"item": 0}, {"item": 3, "rank": 2}, {"item": 5, "rank": 3}],
        boost=[{"item": 7, "by": 2}, {"where": {"category": "shoes"}, "by": 2}],
    )
    warnings = rule_warnings(rules, catalogue, K, TODAY)
    assert [re.findall(r"rules(?:\.\w+)+", text) for text in warnings] == [
        ["rules.max_per.category", "rules.max_twins"],
        ["rules.max_twins"],
        ["rules.pin.2", "rules.block.0"],
        ["rules.pin.1", "rules.max_per.category", "rules.max_twins"],
        ["rules.boost.1"],
    ]
    assert "about 3 items of 6" in warnings[0]


class MinUsers(Rule[int]):
    def forbidden_items(self, items):
        return items["users"].to_numpy() < self.setting


class MaxUsers(Rule[int]):
    def forbidden_items(self, items):
        return items["users"].to_numpy() > self.setting


class Tilt(Rule[float]):
    def fallback_multipliers(self, catalogue):
        return self.setting ** np.arange(catalogue.size)


class MoreRules(Rules):
    max_users: Annotated[int | None, AppliedBy(MaxUsers)] = None
    tilt: Annotated[float, AppliedBy(Tilt)] = 1
    min_users: Annotated[int, AppliedBy(MinUsers)] = 0


@pytest.mark.parametrize("others", [{}, {"max_per": {"brand": 3}}])
def test_a_new_rule_takes_only_one_class_and_one_field(others):
    catalogue, users, scorer = shop(0)
    rules, too_rare = MoreRules(min_users=8, **others), np.flatnonzero(catalogue.pop < 8)
    lists = lists_of(Recipe(rerank=[], rules=rules, k=K), catalogue, users, scorer)
    listed = {item for row in lists for item in row["items"]}
    listed |= set(list_for_visitors(rules, catalogue, ITEMS).items.values)
    assert listed == set(np.flatnonzero(catalogue.items["allowed"])) - set(too_rare)
    assert not on_offer(rules, catalogue.items)[too_rare].any()


def test_a_rule_that_is_set_to_zero_is_on():
    items = shop(0)[0].items
    assert on_offer(MoreRules(), items).any()
    assert not on_offer(MoreRules(max_users=0), items).any()


def test_a_merchandising_hook_binds_users_lists_without_being_declared():
    catalogue, users, scorer = shop(0)
    scorer.scores[:] = -np.inf
    plain, tilted = (
        lists_of(Recipe(rerank=[], rules=MoreRules(tilt=tilt), k=1), catalogue, users, scorer)
        for tilt in (1, 9)
    )
    assert max(row["items"][0] for row in plain) < 10 < min(row["items"][0] for row in tilted)
