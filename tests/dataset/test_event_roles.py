"""What goals, interests and dislikes each do to a fold, against a plain reading of the rules."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from evenhand.config.pipeline import Pipeline
from evenhand.dataset.baskets import BasketBuilder
from evenhand.dataset.event_roles import TypeRolesAndWeights
from evenhand.dataset.histories import HistoryBuilder
from evenhand.dataset.numbered_log import NumberedLog, group_events
from evenhand.dataset.popularity import best_sellers
from evenhand.dataset.splits import Cut, Selection, to_micros
from evenhand.dataset.stats import FoldStats, build_catalogue, count_block
from evenhand.dataset.synthetic import FIRST_DAY
from evenhand.errors import InputError
from evenhand.ingest.settings import EventRoles
from evenhand.models.repeat import InterestScorer, RepeatScorer
from evenhand.pipeline.earlier_lists import _truth_since
from evenhand.recommend.rules.apply import ItemFilter
from evenhand.recommend.rules.settings import Rules
from evenhand.spark import tables
from evenhand.spark.blocks import Block
from evenhand.spark.parquet import MemoryTableStore
from evenhand.spark.tables import DAY_MICROS
from tests.support.datasets import KEYS, catalogue_of

ITEMS, CUT = 4, 4
VIEW, BUY, RETURN = range(3)
WEIGHTS = {VIEW: 0.25, BUY: 1, RETURN: 1}
COLUMNS = ["goals", "history_weights", "visits", "goal_visits", "values", "disliked"]
# (user, day, item, type)
logs = st.sets(st.tuples(*(st.integers(0, n) for n in (2, 6, ITEMS - 1, RETURN))), min_size=1)


def timelines_of(log):
    """A purchase's value is its day, and a view has none."""
    user, day, item, kind = np.array(sorted(log)).T
    events = {"user": user.astype("i"), "key": KEYS[user], "item": item.astype("i")}
    events |= {"time": day * DAY_MICROS, "detail": kind}
    events |= {"interest": kind == VIEW, "dislike": kind == RETURN}
    events |= {"relative_weight": np.array([WEIGHTS[x] for x in kind], "f")}
    return Block.of(group_events(events | {"value": np.where(kind == BUY, day, np.nan)}))


def fold_of(log, repeats=False):
    block, cut = timelines_of(log), Cut("time", first=(CUT * DAY_MICROS, 0))
    selection = Selection(cuts=(cut,), repeats=repeats, now=CUT * DAY_MICROS, item_keys=KEYS)
    kernel = HistoryBuilder(selection, np.arange(ITEMS, dtype="i"), ITEMS, COLUMNS, -1.0)
    return block, selection, Block.of({"user": block["user"], **kernel(block)})


def side_of(log, user, days):
    """The items that the user viewed, bought and returned, with each purchase's last day."""
    own = sorted((day, kind, item) for u, day, item, kind in log if u == user and day in days)
    latest = {item: (kind, day) for day, kind, item in own if kind != VIEW}
    returned = {item for item, (kind, _) in latest.items() if kind == RETURN}
    bought = {item: day for item, (kind, day) in latest.items() if kind == BUY}
    return {item for _, kind, item in own if kind == VIEW} - returned, bought, returned


@given(logs, st.booleans())
def test_a_view_is_weak_evidence_that_hides_nothing_is_no_hit_and_undoes_no_return(log, repeats):
    _, _, fold = fold_of(log, repeats)
    barred = (
        ItemFilter(Rules(repeats=repeats), catalogue_of([range(ITEMS)])).exclusions(fold).per_user
    )
    for at, row in enumerate(fold.batch.to_pylist()):
        viewed, bought, returned = side_of(log, row["user"], range(CUT))
        hidden = returned | (set() if repeats else set(bought))
        weights = dict.fromkeys(viewed, WEIGHTS[VIEW]) | dict.fromkeys(bought, 1)
        assert dict(zip(row["history"], row["history_weights"], strict=True)) == weights
        values = dict.fromkeys(viewed, -1) | bought
        assert dict(zip(row["history"], row["values"], strict=True)) == values
        assert set(row["goals"]) == set(row["goal_visits"]) == set(bought)
        assert set(barred.row(at)) == hidden
        assert set(row["truth"]) == set(side_of(log, row["user"], range(CUT, 9))[1]) - hidden


@given(logs)
def test_buy_again_and_baskets_are_the_same_without_the_views(log):
    log = log | {(user, 0, 0, BUY) for user in range(3)}
    found = []
    for events in (log, {event for event in log if event[3] != VIEW}):
        block, selection, fold = fold_of(events)
        baskets = BasketBuilder(selection, np.arange(ITEMS), held_out=False)(block)["items"]
        scores = RepeatScorer(2.0, np.ones(ITEMS)).sparse_scores(fold).toarray()
        found.append((baskets.tolist(), scores.tolist()))
    assert found[0] == found[1]


def test_what_a_user_looked_at_scores_by_its_weight_and_its_age():
    _, _, fold = fold_of({(0, 1, 0, VIEW), (0, 3, 1, VIEW), (0, 3, 2, BUY)})
    scores = InterestScorer(2.0, np.ones(ITEMS)).sparse_scores(fold).toarray()
    assert scores.tolist() == [[0.125, 0.25, 1, 0]]


@given(logs, st.sampled_from([0.2, 0.5, 0.8]))
def test_last_per_user_counts_goals_and_trains_on_no_later_view(log, fraction):
    def held_out(events):
        block = timelines_of(events)
        items = block.ragged("items")
        kinds = np.where(block.ragged("interests").values, VIEW, BUY)
        days = block.ragged("times").values // DAY_MICROS
        held = Cut("last_per_user", fraction).holds_out(block, np.ones(len(days), bool), KEYS)
        rows = np.column_stack([block["user"][items.owners()], days, items.values, kinds])
        return set(map(tuple, rows[held].tolist()))

    views = {event for event in log if event[3] == VIEW}
    purchases = {event for event in log if event[3] == BUY} | {(3, 0, 0, BUY)}
    held, held_purchases = held_out(views | purchases), held_out(purchases)
    assert held - views == held_purchases
    for user, day, item, _ in views:
        first = min((d for u, d, *_ in held_purchases if u == user), default=99)
        if day != first:
            assert ((user, day, item, VIEW) in held) == (day > first)
        elif (user, day, item, BUY) in held_purchases:
            assert (user, day, item, VIEW) in held


@given(logs)
def test_the_catalogue_counts_each_role_and_knows_no_held_out_sale(log):
    block, selection, _ = fold_of(log)
    stats = FoldStats(**count_block(block, selection, ITEMS))
    described = pd.DataFrame({"id": range(ITEMS), "allowed": True})
    items = build_catalogue(stats, described, selection.now).with_untrained.items.set_index("id")
    sides = [side_of(log, user, range(CUT)) for user in range(3)]
    for item in range(ITEMS):
        buyers = sum(item in bought for _, bought, _ in sides)
        lookers = sum(item in viewed - set(bought) for viewed, bought, _ in sides)
        counts = items.loc[item, ["users", "goal_users", "weighted_users"]].tolist()
        assert counts == [buyers + lookers, buyers, buyers + WEIGHTS[VIEW] * lookers]
        idle = [CUT - day for _, day, i, kind in log if (i, kind) == (item, BUY) and day < CUT]
        np.testing.assert_equal(items.loc[item, "idle_days"], min(idle, default=np.nan))


def test_items_that_only_tie_with_the_tail_are_no_best_sellers():
    assert not best_sellers(np.array([1, 1, 1, 1, 1, 0]), 0.2, "items").any()
    assert not best_sellers(np.zeros(3, int), 0.2, "items").any()
    buyers = np.array([0, 0, 0, 0, 0, 2, 9, 3, 2, 2])
    assert np.flatnonzero(best_sellers(buyers, 0.2, "items")).tolist() == [6]


@pytest.mark.parametrize("model", ["bpr", "svd", "puresvd", "random", "repeat"])
def test_type_weights_are_refused_where_the_model_cannot_read_them(model):
    source = {"path": "log.csv", "type_weights": {"view": 0.1}}
    with pytest.raises(ValidationError, match=f"type_weights has no effect on the model {model}"):
        Pipeline(name="shop", source=source, model={"type": model}, rules={"repeats": True})


def test_a_weight_cannot_make_an_impression_attract_and_one_of_zero_drops_an_interest():
    roles = EventRoles(goal=["buy"], interest=["View"], shown=["Impression"], dislike=["refund"])
    with pytest.raises(InputError, match="'impression' a weight of 2"):
        TypeRolesAndWeights.of(roles, {"IMPRESSION": 2})
    with pytest.raises(InputError, match="'refund' a weight of 1"):
        TypeRolesAndWeights.of(roles, {"refund": 1})
    assert TypeRolesAndWeights.of(roles, {"view": 0, "impression": 0}).roles["view"] == "shown"


def test_roles_apply_to_guests_and_to_the_live_score_of_any_table(spark):
    """The events are an ordinary DataFrame here, as those of a warehouse are."""

    def events(user, *rows):
        table = [
            (user, item, FIRST_DAY + dt.timedelta(day), None, kind, False, None, "order")
            for item, day, kind in rows
        ]
        return spark.createDataFrame(table, tables.EVENTS)

    roles = EventRoles(goal=["buy"], interest=["view"], shown=["banner"], dislike=["refund"])
    earlier = [("a", 0, "View "), ("b", 0, "buy"), ("c", 0, "banner")]
    later = [(item, 2, "buy") for item in "abcd"] + [("d", 3, "refund"), ("e", 2, "view")]
    guests = events(None, ("a", 1, "buy"), ("b", 1, "view"), ("z", 1, "banner"))
    log = NumberedLog.of(
        events("u", *earlier, *later), MemoryTableStore(), roles=roles, guests=guests
    )
    assert log.items["id"].tolist() == list("abcde")
    assert log.guests.first()["items"] == [0]
    assert _truth_since(log, to_micros(FIRST_DAY) + 1, repeats=False).first()["truth"] == [0, 2]
