"""New items: which they are, who gets them, and how they share their places."""

from collections import Counter

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.stats import FoldStats, build_catalogue
from evenhand.models.shelf_training import SimilarScorer
from evenhand.recommend.recipe import Recipe
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import DAY_MICROS
from tests.recommend.support import FixedScorer, lists_of, shop
from tests.recommend.test_rules import K, any_rules, assert_rules_hold, chains

THEMES = ["garden", "kitchen", "music", "travel"]


def themed(new_titles, users=240):
    """User u has two items of theme u % 4, but for every twelfth, who has none."""
    titles = [f"{THEMES[n % 4]} thing" for n in range(24)] + new_titles
    table = pd.DataFrame({"id": map(str, range(len(titles))), "title": titles, "allowed": True})
    table = table.assign(users=20, events=20, new=table.index >= 24)
    catalogue = Catalogue(table[:24].assign(tail=False), users, len(table), untrained=table[24:])
    histories = [[u % 4, u % 4 + 4] if u % 12 else [] for u in range(users)]
    columns = {"history": histories, "also_seen": [[]] * users}
    columns = {name: Ragged.from_rows(rows) for name, rows in columns.items()}
    block = Block.of({"user": np.arange(users, dtype=np.int32), **columns})
    return catalogue, block, FixedScorer(np.ones((users, 24), np.float32))


def picks(new_titles):
    rows = lists_of(Recipe(rerank=[], rules={"new_items": 1}, k=3), *themed(new_titles))
    assert {tuple(row["sources"]) for row in rows} == {("model", "model", "new")}
    return [row["items"][-1] - 24 for row in rows]


def test_users_get_the_new_items_that_read_like_their_history():
    found = picks([f"novel {THEMES[n % 4]}" for n in range(12)])
    assert all(pick % 4 == user % 4 for user, pick in enumerate(found) if user % 12)
    assert len(set(found)) == 12
    assert max(Counter(found).values()) <= 2 * len(found) / 12


def test_an_item_that_matches_nobody_is_shown_too():
    found = Counter(picks([*(f"novel {THEMES[n % 4]}" for n in range(60)), "zzz", None]))
    assert min(found[60], found[61]) > 0
    assert len(found) > 0.9 * 62


@given(st.integers(0, 99), chains, any_rules(), st.integers(1, 3))
def test_new_items_take_the_last_free_places_within_the_rules(seed, chain, rules, places):
    catalogue, users, scorer = shop(seed)
    recipe = Recipe(rerank=chain, rules=rules | {"new_items": places}, k=K, depth=9)
    seen = users.ragged("history").joined(users.ragged("seen_untrained")).tolist()
    for row, barred in zip(lists_of(recipe, catalogue, users, scorer), seen, strict=True):
        assert_rules_hold(recipe.rules, catalogue, row["items"], row["sources"], barred)
        is_new = [source == "new" for source in row["sources"] if source != "pin"]
        assert sum(is_new) <= places
        assert is_new == sorted(is_new)
        labelled = np.array(row["items"], int)[np.array(row["sources"]) == "new"]
        assert catalogue.with_untrained.is_new[labelled].all()


def test_an_item_is_new_while_it_is_young_and_has_few_users():
    now = 100 * DAY_MICROS
    described = pd.DataFrame(
        [
            ("selling", 5, 95, True),
            ("young", 4, 71, False),
            ("forgotten", 1, 69, True),
            ("only listed", 0, np.nan, True),
            ("listed, and sold later", 0, 101, True),
            ("only sold later", 0, 101, False),
        ],
        columns=["id", "users", "first_seen", "listed"],
    ).assign(first_seen=lambda items: items["first_seen"] * DAY_MICROS, allowed=True)
    users = described["users"].to_numpy()
    catalogue = build_catalogue(
        FoldStats(users, users, users, users, 5), described, now
    ).with_untrained
    offered = catalogue.items["id"][catalogue.is_new & catalogue.items["allowed"]]
    assert offered.tolist() == ["young", "only listed", "listed, and sold later"]
    # Under another split the fold ends with the log, and only held-out events know the last item.
    census, end = FoldStats(users, users, users, users, 5), 102 * DAY_MICROS
    catalogue = build_catalogue(census, described, end, by_time=False).with_untrained
    assert catalogue.items["id"][catalogue.is_new].tolist() == offered.tolist()[1:]


def test_an_item_without_events_has_similar_ones_by_its_text():
    catalogue = themed(["brand new music", None])[0].with_untrained
    factors = np.random.default_rng(0).normal(size=(24, 4))
    rows = Block.of({"history": Ragged.from_rows([[24], [25], [0]])})
    music, nameless, known = SimilarScorer.of(factors, catalogue).score(rows, None)
    assert np.flatnonzero(np.isfinite(music)).tolist() == list(range(2, 24, 4))
    assert not np.isfinite(nameless).any()
    cosines = factors @ factors[0] / np.linalg.norm(factors, axis=1)
    others = np.flatnonzero(np.arange(24) % 4)
    assert np.argsort(known[others]).tolist() == np.argsort(cosines[others]).tolist()
