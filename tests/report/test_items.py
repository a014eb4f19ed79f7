"""What the report says of single items, and its search."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from evenhand.dataset.catalogue import Catalogue
from evenhand.report.items import MissedItem, Share, WhoGetsSeen, build_lookup
from evenhand.report.page import render_page
from tests.report.test_page import MARKUP, full_report
from tests.support.pages import Page


def catalogue_of(untrained=0, **columns):
    items = pd.DataFrame(columns).assign(tail=True, users=1)
    size = len(items) - untrained
    return Catalogue(items[:size], 1, len(items), untrained=items[size:])


def test_shares_are_of_the_items_on_offer_and_count_each_of_an_items_values():
    brands = {"attribute:brand": ["x", "x|y", "y", None, "y", "y"]}
    catalogue = catalogue_of(1, id=list("ABCDEF"), **brands)
    counts = {"on_offer": [True] * 4 + [False, True], "events": [5, 1, 3, 1, 90, 0]}
    counts |= {"lists": [6, 0, 2, 0, 0, 0], "lists_similar": [0, 0, 0, 1, 0, 0]}
    found = WhoGetsSeen.of(catalogue, pd.DataFrame(counts), [])
    parts = found.on_main_lists, found.only_on_shelves, found.on_no_list, found.not_on_offer
    assert parts == (2, 1, 1, 1)
    assert found.shares["brand"] == [
        Share("x", 6 / 8, pytest.approx(6 / 10), 2 / 4, 1),
        Share("y", 2 / 8, pytest.approx(4 / 10), 2 / 4, 1),
        Share("(none)", 0, pytest.approx(1 / 10), 1 / 4, 1),
    ]


def test_missed_items_are_best_sellers_on_no_main_list():
    catalogue = catalogue_of(id=["listed", "on a shelf", "unsold", "fee", "slow"])
    counts = {"on_offer": [True, True, True, False, True], "events": [9, 8, 0, 99, 1]}
    counts |= {"lists": [1, 0, 0, 0, 0], "lists_similar": [0, 5, 0, 0, 0]}
    found = WhoGetsSeen.of(catalogue, pd.DataFrame(counts), [])
    assert found.missed == [
        MissedItem("on a shelf", "on a shelf", 8),
        MissedItem("slow", "slow", 1),
    ]


def shop_lookup(titles):
    """Item n has sold n times, the first is on the most lists, and a shelf has the next ten."""
    size = len(titles)
    catalogue = catalogue_of(id=[f"sku-{n}" for n in range(size)], title=titles)
    lists = np.arange(size, 0, -1)
    counts = {"on_offer": True, "events": np.arange(size), "lists": lists, "lists_similar": 10}

    def read(rows):
        return {row: [(row + 997 * n) % size for n in range(1, 11)] for row in rows.tolist()}

    totals = {"": 2 * size, "similar": size}
    return build_lookup(catalogue, pd.DataFrame(counts), totals, {"similar": read})


def test_a_large_catalogue_gives_a_small_page_that_says_what_it_leaves_out():
    lookup = shop_lookup(["很长的名字 <&>" * 40] * 100_000)
    page = Page(render_page(replace(full_report("shop"), lookup=lookup)))
    assert len(page.html.encode()) < 1_700_000
    rows = {row[0]: row for row in page.lookup["rows"]}
    assert f"only {len(rows):,} items" in page.part("lookup")
    for item in ("sku-0", "sku-99999"):
        (shelf,) = rows[item][6]
        assert len(shelf) == 10


def test_a_title_cannot_end_the_searchs_data():
    title = f"</script><!--{MARKUP}"
    lookup = shop_lookup([title, "plain"])
    assert json.loads(lookup.data)["rows"][0][1] == title
    assert "<" not in lookup.data
    assert lookup.is_complete


@pytest.mark.platform
def test_a_browser_finds_an_item_by_id_or_title_and_shows_its_text_as_text():
    from playwright.sync_api import expect, sync_playwright

    titles = [f"Mug no. {n}" for n in range(30)] + ["Crème brûlée dish", f"</script>{MARKUP}"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 664})
        page.set_content(render_page(replace(full_report("shop"), lookup=shop_lookup(titles))))
        query, card = page.locator("#lookup-query"), page.locator(".card")
        query.fill("sku-1")
        expect(card.locator("h3")).to_have_text("Mug no. 1 sku-1")
        expect(card).to_contain_text("It is on 31 of the 64 main lists.")
        card.locator("ol button").first.click()
        expect(card.locator("h3")).to_have_text("Mug no. 6 sku-6")
        query.fill("DISH creme")
        expect(card.locator("h3")).to_contain_text("sku-30")
        query.fill("onerror")
        expect(card.locator("h3")).to_contain_text(titles[-1])
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.platform
def test_the_search_works_in_a_sandboxed_frame_like_that_of_mlflows_viewer():
    from playwright.sync_api import expect, sync_playwright

    html = render_page(replace(full_report("shop"), lookup=shop_lookup(["Jug", "Mug"])))
    show = "(frame, html) => frame.src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content('<iframe sandbox="allow-scripts"></iframe>')
        page.locator("iframe").evaluate(show, html)
        report = page.frame_locator("iframe")
        report.locator("#lookup-query").fill("mug")
        expect(report.locator(".card h3")).to_have_text("Mug sku-1")
