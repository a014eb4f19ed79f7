"""Rules on items with several values in a cell, no row in the file, no sales, or any script."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from evenhand.dataset.catalogue import Catalogue
from evenhand.dataset.item_columns import item_values
from evenhand.dataset.item_texts import ItemTexts
from evenhand.dataset.stats import FoldStats, build_catalogue
from evenhand.metrics.per_user import ItemFacts
from evenhand.models.item_knn import ItemKnnScorer
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rules.apply import Merchandiser, list_for_visitors
from evenhand.recommend.rules.draft import has_room
from evenhand.spark.blocks import Block
from evenhand.spark.ragged import Ragged
from evenhand.spark.tables import DAY_MICROS
from tests.recommend.support import FixedScorer, lists_of
from tests.support.publishing import shop


def catalogue_of(size, **columns):
    """Items 0, 1, 2 and so on, from the most popular down."""
    pop = np.arange(size, 0, -1)
    usual = {"id": list(map(str, range(size))), "users": pop, "events": pop, "allowed": True}
    return Catalogue(pd.DataFrame(usual | {"new": False, "tail": False} | columns), size, size)


def rows(*histories):
    nothing = Ragged.from_rows([[]] * len(histories))
    users = np.arange(len(histories), dtype=np.int32)
    return Block.of({"user": users, "history": Ragged.from_rows(histories), "also_seen": nothing})


def listed(catalogue, k=10, rerank=(), **rules):
    """The list of one user whose model likes the items in the order of their numbers."""
    scores = np.arange(catalogue.size, 0, -1, dtype=np.float32)[None]
    recipe = Recipe(rerank=rerank, rules=rules, k=k)
    return lists_of(recipe, catalogue, rows([]), FixedScorer(scores))[0]["items"]


@pytest.mark.parametrize(
    "cell",
    [
        "Wine, Gifts",
        "Gifts,WINE",
        "Gifts|Wine",
        "Gifts; Wine",
        "Drinks > Wine > Red, Sale",
        "['Gifts', 'Wine']",
        '{"Gift sets",Wine}',
        "礼品、Wine",
    ],
)
def test_a_block_binds_an_item_in_each_of_its_categories(cell):
    catalogue = catalogue_of(4, category=[cell, "Wine glasses, Gifts", "Wine", None])
    assert listed(catalogue, block=[{"where": {"category": "wine"}}]) == [1, 3]
    assert listed(catalogue, block=[{"where": {"category": cell}}]) == [1, 2, 3]


def test_pins_boosts_and_fair_find_an_item_by_any_of_its_values():
    catalogue = catalogue_of(6, **{"attribute:tags": ["a"] * 4 + ["sale, eco", "a"]})
    assert listed(catalogue, 2, pin=[{"where": {"tags": "eco"}}]) == [4, 0]
    assert listed(catalogue, 2, boost=[{"where": {"tags": "sale"}, "by": 9}]) == [4, 0]
    fair = {"type": "fair", "column": "tags", "p": {"sale": 0.45, "eco": 0.45}, "alpha": 0.5}
    assert sorted(listed(catalogue, 2, [fair])) == [0, 4]


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("category", ["Wine, Gifts", "Wine", ""], [["Wine", "Gifts"], ["Wine"], []]),
        ("attribute:kind", ["A|B|A", "Mugs, tall|B"], [["A", "B"], ["Mugs, tall", "B"]]),
        ("attribute:colour", ["red, blue", "red"], [["red", "blue"], ["red"]]),
        ("attribute:tags", [r"a\, b, c", "c, d"], [["a, b", "c"], ["c", "d"]]),
        (
            "category",
            ["Toys, Games & Puzzles", "Toys, Games & Puzzles, Sale", "Toys", "Sale"],
            [["Toys, Games & Puzzles"], ["Toys, Games & Puzzles", "Sale"], ["Toys"], ["Sale"]],
        ),
        ("category", ["Hats, Caps", "Clothing > Hoodies"], None),
        ("attribute:brand", ["Acme, Inc.", "Zenith, Inc.", "Acme"], None),
        ("attribute:author", ["Smith, John", "Smith, Jane", "Doe, Jane"], None),
        ("title", ["Mug, red", "Mug", "Tea | Coffee"], None),
    ],
)
def test_what_is_one_value_is_not_split(name, cells, values):
    found = item_values(pd.DataFrame({name: cells}), name.removeprefix("attribute:"))
    by_item = [found[found.index == item].tolist() for item in range(len(cells))]
    assert by_item == (values or [[cell] for cell in cells])


def test_a_rule_names_no_part_of_a_title_a_company_or_a_number():
    columns = {"attribute:brand": ["Acme, Inc.", "Acme"], "attribute:litres": ["1,5", "1"]}
    catalogue = catalogue_of(2, title=["Mug, red", "Mug"], **columns)
    for where in ({"title": "mug"}, {"brand": "acme"}, {"litres": 1}):
        assert listed(catalogue, block=[{"where": where}]) == [0]


@given(st.lists(st.sets(st.sampled_from("abcd")), min_size=1, max_size=9), st.integers(1, 3))
def test_an_item_counts_towards_the_cap_of_each_of_its_values(values, cap):
    catalogue = catalogue_of(len(values), category=["|".join(sorted(own)) for own in values])
    expected = []
    for item, own in enumerate(values):
        if all(sum(value in values[other] for other in expected) < cap for value in own):
            expected.append(item)
    assert listed(catalogue, max_per={"category": cap}) == expected


@pytest.mark.parametrize("rules", [{}, {"max_per": {"category": 1}}])
def test_a_shelf_lists_an_item_under_each_value_and_fills_a_quiet_one(rules):
    categories = ["Wine, Gifts", "Wine", "Gifts", "Launch", "Launch, Wine"]
    catalogue = catalogue_of(5, category=categories, users=[3, 2, 1, 0, 0])
    scores = np.tile(np.array([3, 2, 1, -np.inf, -np.inf], np.float32), (3, 1))
    shelved = replace(catalogue, shelf_column="category")
    found = lists_of(Recipe(rerank=[], rules=rules), shelved, rows([], [], []), FixedScorer(scores))
    assert [row["items"] for row in found] == [[0, 2], [3, 4], [0, 1, 4]]


def test_the_popularity_of_an_items_categories_is_their_mean():
    catalogue = catalogue_of(3, category=["A|B", "B", None])
    facts = ItemFacts.of(replace(catalogue, category_events={"A": 3, "B": 5}))
    np.testing.assert_equal(facts.category_rank, [0.75, 1, np.nan])


def test_an_item_that_a_block_cannot_be_checked_against_is_not_listed():
    columns = {"category": ["adult", None, None, "toys"], "title": ["a", "b", "c", "d"]}
    catalogue = catalogue_of(4, listed=[True, False, True, True], **columns)
    assert listed(catalogue, block=[{"where": {"category": "adult"}}]) == [2, 3]
    # The log gives the title, which is enough to clear the item.
    assert listed(catalogue, block=["3", {"where": {"category": "adult", "title": "a"}}]) == [1, 2]


def test_idle_items_are_on_no_list_unless_a_pin_names_them():
    catalogue = catalogue_of(5, idle_days=[91, 90, 400, 0, np.nan], category=list("aabba"))
    assert listed(catalogue, max_idle_days=90) == [1, 3, 4]
    pins = [{"item": "2", "rank": 2}, {"where": {"category": "b"}}]
    assert listed(catalogue, max_idle_days=90, pin=pins) == [3, 2, 1, 4]
    rules = Recipe(rules={"max_idle_days": 90}).rules
    assert list_for_visitors(rules, catalogue, 10).items.tolist() == [[1, 3, 4]]


def test_a_blocked_item_is_no_reason():
    titles = ["garden postage", "garden hose", "mug", "cup", "garden postage scales", "pen", "ink"]
    catalogue = catalogue_of(7, title=titles, new=np.arange(7) == 4)
    table = np.zeros((7, 7))
    table[0, [2, 3]], table[1, 2] = 9, 1
    scorer = ItemKnnScorer(sparse.csr_array(table), "binary")
    recipe = Recipe(rerank=[], rules={"block": ["0"], "new_items": 1}, k=3)
    (row,) = lists_of(recipe, catalogue, rows([0, 1]), scorer, reasons=True)
    assert (row["items"], row["because"]) == ([2, 3, 4], [1, -1, 1])


def test_the_cap_on_near_twins_is_for_users_lists_unless_a_shelf_sets_it():
    shelves = {"mine": {}, "similar": {"for": "item"}, "aisle": {"for": "category"}}
    shelves["capped"] = {"for": "item", "rules": {"max_twins": 3}}
    recipes = shop(rules={"max_twins": 2}, shelves=shelves).recipes()
    assert [recipe.rules.max_twins for recipe in recipes] == [2, 2, None, None, 3]


# Two colours and four products, with what joins them into a title.
SCRIPTS = {
    "Chinese": ("{0}{1}", "红色 蓝色", "陶瓷马克杯,儿童双肩包,实木书架,羊毛围巾"),
    "Japanese": ("{0}{1}", "赤い 青い", "マグカップ,リュックサック,木製の本棚,ウールマフラー"),
    "Thai": ("{1}{0}", "สีแดง สีฟ้า", "แก้วกาแฟเซรามิก,กระเป๋านักเรียน,ชั้นวางหนังสือ,ผ้าพันคอขนสัตว์"),
    "Hindi": ("{0} {1}", "लाल नीला", "चाय प्याली,स्कूली थैला,किताबी ताक,ऊनी टोपी"),
    "Arabic": ("{1} {0}", "أحمر أزرق", "كوب قهوة,حقيبة مدرسية,رف كتب,وشاح صوف"),
    "Korean": ("{0} {1}", "빨간 파란", "커피 머그,아동 가방,원목 책장,양모 장갑"),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_is_matched_in_any_script(script):
    form, colours, products = SCRIPTS[script]
    titles = [form.format(x, y) for y in products.split(",") for x in colours.split()]
    catalogue, other_colour = catalogue_of(8, title=titles), np.arange(8) ^ 1
    likeness = -np.eye(8, dtype=np.float32)
    ItemTexts.of(catalogue.items).add_similarity(sparse.csr_array(np.eye(8)), likeness)
    assert likeness.argmax(axis=1).tolist() == other_colour.tolist()
    caps = Merchandiser(Recipe(rules={"max_twins": 1}).rules, catalogue, 8).caps
    for item in range(8):
        twins = [x for x in range(8) if not has_room(caps, np.array([item], np.int32), x)]
        assert twins == sorted([item, other_colour[item]])


def test_optional_marks_and_widths_do_not_change_a_word():
    titles = ["الْكِتَاب", "كتاب", "ｶｯﾌﾟ", "カップ", "cafe\u0301", "CAFÉ"]
    vectors = ItemTexts.of(pd.DataFrame({"title": titles})).vectors
    np.testing.assert_allclose((vectors[::2] @ vectors[1::2].T).toarray(), np.eye(3), atol=1e-6)


def test_neither_a_retyped_id_nor_a_stock_correction_is_a_new_item():
    described = pd.DataFrame({"id": ["7A", "7a", "8A", "9A"], "title": ["Mug", "Mug", "Jug", None]})
    described = described.assign(first_seen=np.array([0, 99, 99, 99]) * DAY_MICROS, allowed=True)
    users = np.array([9, 0, 0, 0])
    catalogue = build_catalogue(
        FoldStats(users, users, users, 0 * users, 9), described, 100 * DAY_MICROS
    )
    assert catalogue.with_untrained.is_new.tolist() == [False, False, True, False]
