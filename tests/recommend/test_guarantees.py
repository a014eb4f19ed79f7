"""Guarantees of exposure, against plain Python's counts and an exact linear programme."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from evenhand.config.load import validated
from evenhand.errors import InputError
from evenhand.recommend.candidates import Retriever, retrieval_for
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.guarantees import auction, proposals, shards
from evenhand.recommend.guarantees.bounds import Groups
from evenhand.recommend.guarantees.proposals import Proposer
from evenhand.recommend.lists import ListMaker
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.fair import Fair
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.recommend.support import (
    TRAINED,
    USERS,
    FixedScorer,
    catalogue_with,
    lists_of,
    shop,
)
from tests.recommend.test_rules import K, any_rules, assert_rules_hold, chains

HALF_OF_SALES = {"each": "maker", "at_least": 0.5, "of": "sales"}
COLUMNS = {"brand": "attribute:brand", "category": "category", "item": "id"}


def candidates_for(recipe, catalogue, users, scorer):
    proposer = Proposer.of([recipe], scorer, catalogue, users, len(users))
    retriever = Retriever(scorer, catalogue, retrieval_for([recipe], catalogue), {}, proposer)
    return Block.of(users.columns | retriever(users))


def enforce(recipe, catalogue, users, scorer):
    """Each user's row of the lists, in the users' order, and what the guarantees did."""
    maker = ListMaker(candidates_for(recipe, catalogue, users, scorer), catalogue, len(users))
    lists, enforced = maker.enforcer(recipe, maker.final_kernel(recipe)).lists_with_summary()
    rows = lists.batch.sort_by("user").select(["items", "sources", "scores"]).to_pylist()
    return [
        row | {"sources": [tables.SOURCES[x] for x in row["sources"]]} for row in rows
    ], enforced


def market(seed, users=40, items=60, makers=8):
    """Popular items score higher, and users differ in the size of their scores."""
    random = np.random.default_rng(seed)
    pop = np.ceil(200 / np.arange(1, items + 1) ** 0.6).astype(int)
    columns = {"attribute:maker": np.sort(random.integers(makers, size=items)).astype(str)}
    columns["category"] = random.choice(["a", "b", "c"], items)
    catalogue = catalogue_with(pop, training_users=200, recent_sales=pop, new=False, **columns)
    scores = (random.random((users, items)) + pop / 30) * random.uniform(0.3, 1, (users, 1))
    history = Ragged.from_rows(np.sort(random.choice(items, 3, False)) for _ in range(users))
    block = {"user": np.arange(users, dtype=np.int32), "history": history}
    block |= dict.fromkeys(["also_seen", "truth"], Ragged.from_rows([[]] * users))
    return catalogue, Block.of(block), FixedScorer(scores.astype(np.float32))


def shares_of(rows, values, by="places"):
    """Each value's share of the exposure, given each item's value."""
    amounts = Counter()
    for row in rows:
        for rank, item in enumerate(row["items"], 1):
            amounts[values[item]] += 1 / math.log2(rank + 1) if by == "rank" else 1
    return {value: amount / amounts.total() for value, amount in amounts.items()}


def coverage_of(rows, size):
    return len({item for row in rows for item in row["items"] if item < size}) / size


def guarantees_from_other_lists(plain, seed, asked, coverage):
    """Guarantees that ask for a part of what the recipe's lists hold under other scores."""
    catalogue, users, scorer = shop(seed)
    other_scores = np.random.default_rng(seed).random((USERS, TRAINED), np.float32)
    other_scores[np.isinf(scorer.scores)] = -np.inf
    witness, stated = lists_of(plain, catalogue, users, FixedScorer(other_scores)), []
    for each, by, side, part in asked:
        shares = shares_of(witness, catalogue.with_untrained.items[COLUMNS[each]], by)
        if shares := {value: share for value, share in shares.items() if value}:
            bound = part if side == "at_least" else 1 / part
            stated.append({"each": each, "by": by, "shares": shares, side: bound})
    return {"coverage": coverage * coverage_of(witness, TRAINED), "exposure": stated}


def broken_by(rows, guarantees, items):
    """The keys of the guarantees that the lists break, from plain counts."""
    broken = {"coverage"} if coverage_of(rows, TRAINED) < guarantees["coverage"] - 1e-9 else set()
    for number, guarantee in enumerate(guarantees["exposure"]):
        shares = shares_of(rows, items[COLUMNS[guarantee["each"]]], guarantee["by"])
        low, high = guarantee.get("at_least", 0) - 1e-5, guarantee.get("at_most", math.inf) + 1e-5
        if any(not low <= shares.get(x, 0) / own <= high for x, own in guarantee["shares"].items()):
            broken.add(f"exposure.{number}")
    return broken


def mixes(columns, parts):
    choices = columns, ["places", "rank"], ["at_least", "at_most"], parts
    return st.lists(st.tuples(*map(st.sampled_from, choices)), max_size=3, unique_by=lambda x: x[0])


@given(st.integers(0, 99), chains, any_rules(), mixes([*COLUMNS], [0.6, 0.9, 1.5]))
def test_every_rule_holds_and_just_the_broken_guarantees_are_named(seed, chain, rules, asked):
    catalogue, users, scorer = shop(seed)
    plain = Recipe(rerank=chain, rules=rules, k=K, depth=10)
    guarantees = guarantees_from_other_lists(plain, seed, asked, coverage=0.9)
    before = lists_of(plain, catalogue, users, scorer)

    rows, (summary, _) = enforce(plain.but(guarantees=guarantees), catalogue, users, scorer)

    named = {outcome.key for outcome in summary.outcomes if outcome.missed}
    assert named == broken_by(rows, guarantees, catalogue.with_untrained.items)
    seen = users.ragged("history").joined(users.ragged("seen_untrained")).tolist()
    for row, earlier, barred in zip(rows, before, seen, strict=True):
        items, sources = row["items"], row["sources"]
        # A list that the caps left short keeps its length, even if a replacement makes room.
        assert len(items) == len(earlier["items"])
        assert_rules_hold(plain.rules, catalogue, items, sources, barred, may_have_room=True)
        placed = {x for x, source in zip(items, sources, strict=True) if source == "guarantee"}
        assert placed == set(items) - set(earlier["items"])
    for step in (step for step in plain.rerank if isinstance(step, Fair)):
        falls_short = step.guarantee(catalogue.with_untrained, K)
        now, then = (falls_short(Ragged.from_rows(x["items"] for x in y)) for y in (rows, before))
        assert not (now & ~then).any()


@given(st.integers(0, 99), chains, any_rules(), mixes(["brand", "category"], [0.5, 0.7]))
def test_guarantees_that_other_lists_meet_with_some_slack_are_met(seed, chain, rules, asked):
    catalogue, users, scorer = shop(seed)
    plain = Recipe(rerank=chain, rules=rules, k=K, depth=10)
    guarantees = guarantees_from_other_lists(plain, seed, asked, coverage=0.9)
    rows, _ = enforce(plain.but(guarantees=guarantees), catalogue, users, scorer)
    assert not broken_by(rows, guarantees, catalogue.with_untrained.items)


def optimum(recipe, catalogue, users, scorer, max_replaced):
    """The linear programme's best summed score, from the guarantees' definitions alone."""
    scores, k, items = scorer.scores.astype(float), recipe.k, catalogue.items
    (count, size), history = scores.shape, users.ragged("history")
    allowed = np.ones(scores.shape)
    allowed[history.owners(), history.values] = 0
    is_new = np.ones(scores.shape)
    np.put_along_axis(is_new, np.argsort(-scores * allowed, axis=1)[:, :k], 0, axis=1)
    # A variable for each user and item, and then one for each item's being listed.
    constraints = []

    def limit(cells, low, high, listed=0):
        row = np.append(np.broadcast_to(cells, scores.shape), np.broadcast_to(listed, size))
        constraints.append(optimize.LinearConstraint(row, low, high))

    for user in np.eye(count)[:, :, None]:
        limit(user, k, k)
        limit(user * is_new, 0, max_replaced)
    for item in np.eye(size):
        limit(item, 0, np.inf, -item)
    limit(0, math.ceil((recipe.guarantees.coverage or 0) * size), np.inf, 1)
    for guarantee in recipe.guarantees.exposure:
        values = items[{"maker": "attribute:maker", **COLUMNS}[guarantee.each]]
        amounts = items["recent_sales"] if guarantee.of == "sales" else np.ones(size)
        for members in (np.asarray(values == value) for value in values.unique()):
            own = count * k * (amounts[members].sum() / amounts.sum() if guarantee.of else 1)
            low = math.floor((guarantee.at_least or 0) * own + 1e-9)
            limit(
                members, low, math.floor(guarantee.at_most * own) if guarantee.at_most else np.inf
            )
    gains, most = np.append(scores, np.zeros(size)), np.append(allowed, np.ones(size))
    return -optimize.milp(-gains, constraints=constraints, bounds=(0, most)).fun


MIXES = {
    "floors": {"exposure": [HALF_OF_SALES | {"at_least": 0.8}]},
    "coverage": {"coverage": 0.8},
    "ceilings": {"exposure": [{"each": "item", "at_most": 0.06}]},
    "all": {
        "coverage": 0.7,
        "exposure": [
            HALF_OF_SALES,
            {"each": "category", "at_least": 0.9, "of": "catalogue"},
            {"each": "item", "at_most": 0.1},
        ],
    },
}


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("seed", range(3))
def test_the_lists_are_within_their_gap_of_the_optimum(seed, mix, shard_count, monkeypatch):
    monkeypatch.setattr(shards, "shard_count", lambda *_: shard_count)
    catalogue, users, scorer = market(seed)
    recipe = Recipe(rerank=[], k=6, guarantees=MIXES[mix])
    rows, (summary, _) = enforce(recipe, catalogue, users, scorer)

    ours = sum(scorer.scores[user, row["items"]].sum() for user, row in enumerate(rows))
    best = optimum(recipe, catalogue, users, scorer, summary.max_replaced)
    assert summary.unmet() == []
    assert summary.places_replaced > 0
    assert best * (1 - summary.gap - 1e-6) <= ours <= best * (1 + 1e-6)
    # Shards of 13 users are far smaller than any that a run makes.
    assert summary.gap < (0.2 if shard_count > 1 else 0.02 if mix == "all" else 0.005)


@pytest.mark.parametrize("mix", ["floors", "all"])
def test_a_crowded_shard_meets_its_bounds_nearly_as_cheaply(mix, monkeypatch):
    world = market(0, users=2_000, items=200, makers=20)
    recipe = Recipe(rerank=[], k=6, guarantees=MIXES[mix])
    careful = enforce(recipe, *world)[1].summary
    monkeypatch.setattr(auction, "CROWDED_PLACES", 0)
    quick = enforce(recipe, *world)[1].summary
    assert quick.unmet() == []
    assert 0 < quick.score_loss - careful.score_loss < 0.01


def test_floors_that_need_more_than_half_of_each_list_get_it():
    catalogue, users, scorer = market(0)
    floors = {"each": "maker", "shares": {"6": 0.4, "7": 0.4}}
    recipe = Recipe(rerank=[], k=4, guarantees={"exposure": [floors]})
    _, (summary, _) = enforce(recipe, catalogue, users, scorer)
    assert (summary.unmet(), summary.max_replaced) == ([], 4)


def test_the_summary_and_the_table_agree_with_the_lists():
    catalogue, users, scorer = market(4)
    recipe = Recipe(rerank=[], k=6, guarantees={"exposure": [HALF_OF_SALES]})
    before = lists_of(recipe, catalogue, users, scorer)
    rows, (summary, table) = enforce(recipe, catalogue, users, scorer)

    then, now = (np.array([sum(row["scores"]) for row in each]) for each in (before, rows))
    assert summary.score_loss == pytest.approx(1 - now.sum() / then.sum(), rel=1e-4)
    assert summary.worst_tenth_loss == pytest.approx(np.sort(1 - now / then)[-4:].mean(), abs=1e-3)
    replaced = [row["sources"].count("guarantee") for row in rows]
    assert (sum(replaced), np.count_nonzero(replaced)) == (
        summary.places_replaced,
        summary.lists_changed,
    )
    assert max(replaced) == summary.max_replaced == 3
    assert all(row["scores"] == sorted(row["scores"], reverse=True) for row in rows)

    makers, table = catalogue.items["attribute:maker"], table.set_index("value")
    sales = catalogue.items.groupby(makers)["recent_sales"].sum()
    assert table["floor"].to_dict() == pytest.approx(
        dict(0.5 * sales / sales.sum() * 240 // 1 / 240)
    )
    assert table["share_after"].to_dict() == pytest.approx(shares_of(rows, makers))
    assert table["share_by_rank_after"].to_dict() == pytest.approx(
        shares_of(rows, makers, "rank"), abs=1e-5
    )
    assert table["cost"].sum() == pytest.approx(summary.score_loss)
    was_short = table["share_before"] < table["floor"]
    assert summary.outcomes[0].missed_before == was_short.sum() > 0
    assert (table["share_after"] == table["floor"])[was_short].all()


def test_guarantees_that_hold_already_change_nothing():
    catalogue, users, scorer = market(0)
    recipe = Recipe(rerank=[{"type": "eqnet", "lambda": 2}], guarantees={"coverage": 0.1})
    rows, (summary, _) = enforce(recipe, catalogue, users, scorer)
    assert [x["items"] for x in rows] == [
        x["items"] for x in lists_of(recipe, catalogue, users, scorer)
    ]
    assert summary.gap == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("total_scores", [10**9, 10_000])
def test_proposals_find_the_users_who_like_a_small_maker_most(total_scores, monkeypatch):
    monkeypatch.setattr(proposals, "TOTAL_SCORES", total_scores)
    monkeypatch.setattr(proposals, "TOTAL_PROPOSALS", 0)
    catalogue, users, scorer = market(1, users=200, items=200, makers=20)
    recipe = Recipe(rerank=[], k=4, depth=6, guarantees={"exposure": [HALF_OF_SALES]})
    shallow, deep = (enforce(x, catalogue, users, scorer) for x in (recipe, recipe.but(depth=200)))

    assert shallow[1].summary.score_loss < 1.1 * deep[1].summary.score_loss
    for user, row in enumerate(shallow[0]):
        assert row["scores"] == pytest.approx(scorer.scores[user, row["items"]])
        assert not set(row["items"]) & set(users.ragged("history").row(user))


def test_a_new_supplier_without_events_gets_its_stated_share():
    catalogue, users, scorer = shop(3)
    new = catalogue.untrained.assign(**{"attribute:brand": "Newco"}, listed=True, allowed=True)
    catalogue = replace(catalogue, items=catalogue.items.assign(listed=True), untrained=new)
    recipe = Recipe(k=K, guarantees={"exposure": [{"each": "brand", "shares": {"NEWCO": 0.1}}]})
    rows, _ = enforce(recipe, catalogue, users, scorer)
    assert sum(item >= TRAINED for row in rows for item in row["items"]) == math.ceil(
        0.1 * USERS * K
    )


@pytest.mark.parametrize(
    ("guarantees", "key", "named", "most"),
    [
        # The 40 lists of one item cover two thirds of the 60 items.
        ({"coverage": 0.9}, "coverage", "54 of the 60 items", 2 / 3),
        # Eight makers can have five of the 40 places each.
        ({"exposure": [{"each": "maker", "at_least": 0.2}]}, "at_least", "floor of 8", 1 / 8),
        ({"exposure": [{"each": "maker", "at_most": 0.1}]}, "at_most", "ceiling of 4", 1 / 8),
    ],
)
def test_what_cannot_be_met_is_named_with_the_most_that_can(guarantees, key, named, most):
    catalogue, users, scorer = market(2)
    _, (summary, _) = enforce(
        Recipe(rerank=[], k=1, guarantees=guarantees), catalogue, users, scorer
    )
    (unmet,) = summary.unmet()
    reachable = float(unmet.rpartition(f"{key}: ")[2].rstrip("."))
    assert named in unmet
    assert reachable == pytest.approx(most, rel=0.025)
    assert reachable >= most if key == "at_most" else reachable <= most
    assert summary.gap is None


def test_a_ceiling_binds_a_new_item_without_events_too():
    catalogue, users, scorer = shop(3)
    catalogue = replace(catalogue, untrained=catalogue.untrained.assign(allowed=True))
    ceiling = {"exposure": [{"each": "item", "at_most": 0.1}]}
    recipe = Recipe(k=K, rules={"pin": [{"item": "i47"}]}, guarantees=ceiling)
    _, (summary, table) = enforce(recipe, catalogue, users, scorer)
    assert table["value"][~table["met"]].tolist() == ["i47"]
    assert "“i47”" in summary.unmet()[0]


def test_lists_that_are_all_empty_miss_a_coverage():
    catalogue, users, scorer = market(0)
    recipe = Recipe(rerank=[], rules={"fallback": "none"}, guarantees={"coverage": 0.5})
    nothing = FixedScorer(np.full_like(scorer.scores, -np.inf))
    rows, (summary, _) = enforce(recipe, catalogue, users, nothing)
    assert not any(row["items"] for row in rows)
    assert summary.outcomes[0].missed == 30


def test_a_value_that_no_item_has_is_named_and_the_other_floors_hold():
    catalogue, users, scorer = market(2)
    stated = [{"each": "maker", "shares": {"acme": 0.1, 7: 0.2}}]
    rows, (summary, _) = enforce(Recipe(guarantees={"exposure": stated}), catalogue, users, scorer)
    assert "“acme” has no item on offer" in summary.unmet()[0]
    assert shares_of(rows, catalogue.items["attribute:maker"])["7"] == pytest.approx(0.2)


def test_floors_go_by_the_recent_sales_of_what_is_on_offer():
    makers = {"attribute:maker": ["Acme", "acme", "b|c", "d", ""]}
    catalogue = catalogue_with([9] * 5, recent_sales=[10, 20, 29, 500, 41], **makers)
    recipe = Recipe(rules={"block": ["3"]}, guarantees={"exposure": [HALF_OF_SALES]})
    groups = Groups.of(recipe.guarantees, catalogue, recipe.rules)
    floors = dict(zip(groups.table["value"], groups.bounds(100, 0).floors, strict=True))
    assert floors == {"Acme": 15, "b": 14, "c": 14}


@pytest.mark.parametrize(
    ("guarantee", "named"),
    [
        ({"each": "maker"}, "at_least"),
        ({"each": "maker", "at_most": 20}, "0.2 for 20%"),
        ({"each": "maker", "at_least": 0.3, "at_most": 0.2}, "above"),
        ({"each": "maker", "of": "sales", "shares": {"a": 0.1}}, "either"),
        ({"each": "maker", "shares": {"a": 0.1, "A": 0.2}}, "twice"),
    ],
)
def test_a_guarantee_that_makes_no_sense_is_refused(guarantee, named):
    with pytest.raises(InputError, match=named):
        validated(Guarantees, {"exposure": [guarantee]}, "shop.yaml")


def test_spark_gives_the_lists_of_one_block_however_the_users_are_partitioned(spark, monkeypatch):
    monkeypatch.setattr(shards, "shard_count", lambda *_: 2)
    catalogue, users, scorer = market(5)
    recipe = Recipe(k=6, depth=10, guarantees=MIXES["all"])
    expected, (summary, _) = enforce(recipe, catalogue, users, scorer)

    schema = f"{tables.CANDIDATES}, also_seen array<int>, {proposals.SCHEMA}"
    block = candidates_for(recipe, catalogue, users, scorer)
    rows = [[row[name] for name in tables.field_names(schema)] for row in block.batch.to_pylist()]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows[::-1], 3), schema)
    lists, enforced = ListMaker(frame.localCheckpoint(), catalogue, len(users)).final(recipe)

    assert [row["items"] for row in lists.orderBy("user").collect()] == [
        x["items"] for x in expected
    ]
    assert enforced.summary.gap == pytest.approx(summary.gap)
