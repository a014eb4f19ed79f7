"""Shelves without Spark: their settings, their rows' rules, and the gate's verdict on them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.metrics.list_stats import ListStats
from evenhand.publish.gate import decide
from evenhand.publish.stored_config import redacted_config
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.shelf_folds import column_values
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from tests.recommend import support
from tests.recommend.support import ITEMS, FixedScorer, lists_of
from tests.recommend.test_rules import K, any_rules, assert_rules_hold, chains
from tests.support.publishing import day, ingest_result, shop, store, store_version

TOGETHER = {"for": "item", "model": {"type": "together"}}


@given(st.integers(0, 99), chains, any_rules(), st.sampled_from(["item", "brand"]))
def test_the_rules_hold_on_shelves_for_items_and_for_values(seed, chain, rules, for_):
    catalogue = support.shop(seed)[0].with_untrained
    histories, barred = ([[item] for item in range(ITEMS)],) * 2
    if for_ != "item":
        catalogue, values = replace(catalogue, shelf_column=for_), column_values(catalogue, for_)[1]
        histories = [[]] * len(values)
        barred = [np.flatnonzero(catalogue.column(for_) != value) for value in values]
    users = {"history": histories, "also_seen": [[]] * len(histories)}
    users = {name: Ragged.from_rows(own) for name, own in users.items()}
    block = Block.of({"user": np.arange(len(histories), dtype=np.int32), **users})
    scores = np.random.default_rng(seed).random((len(histories), ITEMS), np.float32)
    recipe = Recipe(rerank=chain, rules=rules, k=K, depth=9)
    # A cap on the shelf's own column would only cut its lists short.
    caps = {name: most for name, most in recipe.rules.max_per.items() if name != for_}
    expected = recipe.rules.model_copy(update={"max_per": caps})
    lists = lists_of(recipe, catalogue, block, FixedScorer(scores))
    for row, own in zip(lists, barred, strict=True):
        assert_rules_hold(expected, catalogue, row["items"], row["sources"], own)


def test_a_shelf_takes_over_what_it_does_not_set():
    rules = {"block": ["A"], "repeats": True, "max_twins": 2, "pin": [{"item": "B", "rank": 7}]}
    shelves = {
        "again": {"model": {"type": "repeat"}, "k": 5},
        "similar": {"for": "item", "rules": {"block": ["C"], "max_twins": None}, "rerank": []},
        "aisles": {"for": "Aisle No."},
    }
    pipeline = shop(model={"type": "auto"}, rules=rules, shelves=shelves)
    main, again, similar, aisles = pipeline.recipes()
    assert (again.rules.pin, again.rules.fallback, again.rerank) == ((), "none", main.rerank)
    assert (similar.model.type, similar.rerank, similar.rules.max_twins) == ("als", (), None)
    assert (similar.rules.block, similar.rules.repeats) == (("A", "C"), False)
    assert (aisles.model.type, aisles.rules.pin) == ("trending", main.rules.pin)
    assert pipeline.shelves["aisles"].key_column == "for_aisle_no"
    assert Pipeline.model_validate(redacted_config(pipeline)).recipes() == pipeline.recipes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shelves": {"../up": {}}}, "shelves.../up: name a shelf in up to 30"),
        ({"shelves": {"a": {"modle": {}}}}, r"shelves.a.modle is not a setting \(did you mean"),
        ({"shelves": {"a": {"model": {"type": "repeat"}}}}, "shelves.a: the model repeat offers"),
        ({"shelves": {"a": {"for": "item", "model": {"type": "auto"}}}}, "shelves.a: auto cannot"),
        ({"shelves": {"a": {"model": {"type": "together"}}}}, "needs a shelf with for: item"),
        ({"model": {"type": "together"}}, "needs a shelf with for: item"),
        ({"shelves": {"again": {}}, "delivery": {"table": "t" * 50}}, "too long a table's name"),
    ],
)
def test_a_shelf_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        validated(Pipeline, {"name": "shop", "source": {"path": "log"}} | settings, "file")


def figures(ndcg=0.2, popular=0.1, k=10, lists=100, hit_rate=0.5):
    metrics = {"final": {f"ndcg_at_{k}": ndcg}, "popular": {f"ndcg_at_{k}": popular}}
    metrics["final"][f"hit_rate_at_{k}"] = hit_rate
    return {"pairs": ListStats(counts={"lists_served": lists, "test_cases": 500}, metrics=metrics)}


@pytest.mark.parametrize(
    ("now", "shelf", "gate", "faults", "reason"),
    [
        (figures(), {}, {}, {}, None),
        (figures(ndcg=0.09), {}, {}, {}, "The nDCG of the shelf pairs fell from 0.2000"),
        (figures(ndcg=0.09, popular=0.04, k=3), {"k": 3}, {}, {}, None),
        (figures(ndcg=0.09, k=3), {"k": 3}, {}, {}, "as a multiple of the popular items'"),
        (figures(lists=79), {}, {}, {}, "The lists served on the shelf pairs fell from 100"),
        (figures(), {}, {"floors": {"pairs/ndcg": 0.3}}, {}, "pairs/ndcg_at_10 is 0.2, past"),
        (figures(), {}, {}, {"pairs": {"blocked": 2}}, "on the shelf pairs: 2."),
    ],
)
def test_one_bad_shelf_holds_back_the_whole_version(now, shelf, gate, faults, reason):
    store_version(
        day(1), config=redacted_config(shop(shelves={"pairs": TOGETHER})), shelves=figures()
    )
    pipeline = shop(shelves={"pairs": TOGETHER | shelf}, gate=gate)
    note = ingest_result(day(2)).model_copy(update={"shelves": now})
    reasons = decide(store(), pipeline, day(2), note.newest_event, note.figures, faults).reasons
    assert [reason in text for text in reasons] == ([True] if reason else [])


def test_a_shelf_with_few_hits_is_not_judged_by_them():
    pipeline = shop(shelves={"pairs": TOGETHER})
    store_version(day(1), config=redacted_config(pipeline), shelves=figures(hit_rate=0.09))
    note = ingest_result(day(2)).model_copy(update={"shelves": figures(ndcg=0.01)})
    verdict = decide(store(), pipeline, day(2), note.newest_event, note.figures, {})
    assert verdict.passed
    assert "shelf pairs with 2024-03-01, which had few hits" in verdict.skipped[0]
