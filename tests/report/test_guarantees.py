"""What the report says of guarantees, against the lists that the solver made."""

import re
from dataclasses import replace

import pandas as pd
import pytest

from evenhand.metrics.evaluation import Interval
from evenhand.metrics.list_stats import ListStats
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.report.charts import floors_chart, guarantee_cost_charts
from evenhand.report.content import Report
from evenhand.report.guarantees import MAX_ROWS, GuaranteeCost, format_gap
from evenhand.report.page import opening_sentences, render_page
from evenhand.report.wording import what_changed_the_lists
from tests.metrics.oracle import World
from tests.metrics.worlds import measure
from tests.recommend.support import lists_of
from tests.recommend.test_guarantees import HALF_OF_SALES, enforce, market, shares_of
from tests.report.test_page import MARKUP, budget_of
from tests.support.pages import Page, figures_in

EXPOSURE = {"coverage": 0.5, "aplt": 0.1, "lists": 40, "items_listed": 30, "catalogue_items": 60}


def recipe_with(*exposure, **settings):
    return Recipe(**{"rerank": [], "k": 5, "guarantees": {"exposure": exposure}} | settings)


def report_of(recipe, enforced):
    """In its test, each step takes the hit from one more of ten users."""
    world = World({"v": "AB"}, {f"u{n}": "A" for n in range(10)})
    lists = {
        label: {f"u{n}": "B" if n < misses else "A" for n in range(10)}
        for misses, label in enumerate(step_by_step(recipe))
    }
    report = Report("shop", measure(world, lists, k=1), "base")
    stats = ListStats(exposure=EXPOSURE, base_exposure=EXPOSURE)
    return report.for_recipe(recipe, None, stats, enforced)


def rows_of(page):
    """The figures in each row of the section's tables, by the row's first cell."""
    section = re.search(r'<section id="guarantees">.*?</section>', page.html, re.DOTALL)[0]
    rows = re.findall(r"<tr>\s*<td><bdi>(.*?)</bdi>(.*?)</tr>", section, re.DOTALL)
    return {name: figures_in(re.sub("<.*?>", " ", cells)) for name, cells in rows}


def test_each_makers_row_follows_from_the_lists():
    recipe, (catalogue, *world) = recipe_with(HALF_OF_SALES), market(0)
    after, enforced = enforce(recipe, catalogue, *world)
    before = lists_of(recipe.without_guarantees(), catalogue, *world)
    page, makers = Page(render_page(report_of(recipe, enforced))), catalogue.column("maker")
    rows, short = rows_of(page), 0
    for maker, sales in catalogue.items.groupby(makers)["recent_sales"].sum().items():
        of_sales = sales / catalogue.items["recent_sales"].sum()
        floor = int(0.5 * of_sales * 200) / 200
        shares = [
            shares_of(lists, makers, by).get(maker, 0)
            for by in ("places", "rank")
            for lists in (before, after)
        ]
        assert rows[maker][:6] == [f"{x:.2%}" for x in (of_sales, floor, *shares)]
        assert len(rows[maker]) == 6 + (shares[0] < floor), "Only a maker that was short costs."
        short += shares[0] < floor
    assert short
    assert rows["Each maker gets at least 50% of its share of sales"] == ["8", str(short), "0"]

    scores = world[1].scores
    old, new = (sum(scores[n, x["items"]].sum() for n, x in enumerate(y)) for y in (before, after))
    assert f"Change in score −{1 - new / old:.2%}" in page.part("guarantees")
    assert "keep the guarantee that each maker gets" in page.part("remarks")


def test_the_step_is_set_against_the_one_before_it_and_is_outside_the_budget():
    recipe = recipe_with(HALF_OF_SALES, rerank=[{"type": "eqnet"}])
    report = report_of(recipe, enforce(recipe, *market(0))[1])
    page = Page(render_page(report))
    assert "0.9000 → 0.8000 −11.1% from this step alone" in page.part("guarantees")
    assert "Guarantees" in page.part("words")
    evaluation = report.evaluation
    evaluation.reranked_changes = {x: evaluation.relative_change(x) for x in evaluation.changes}
    with_budget = replace(report, budget=budget_of(report.evaluation, 15))
    assert with_budget.budgeted_change.estimate == pytest.approx(-0.1)


def test_a_guarantee_that_is_not_met_is_named_as_text_and_has_no_gap():
    recipe = recipe_with({"each": "maker", "shares": {"0": 0.1, MARKUP[:50]: 0.1}})
    report = report_of(recipe, enforce(recipe, *market(0))[1])
    page = Page(render_page(report))
    assert "The lists fail to keep the guarantee" in " ".join(opening_sentences(report))
    assert f"{MARKUP[:50]} not met" in page.part("guarantees")
    assert "has no item on offer" in page.part("guarantees")
    assert "Gap to the optimum" not in page.text
    assert "img" not in page.tags
    assert not re.search(r"\b(nan|inf|None)\b", page.text)


def test_the_page_is_as_small_for_200_000_items_as_for_60():
    recipe = recipe_with({"each": "item", "at_least": 0.01})
    few = enforce(recipe, *market(0))[1]
    many = few._replace(table=few.table.sample(200_000, replace=True, random_state=0))
    small, large = (render_page(report_of(recipe, enforced)) for enforced in (few, many))
    assert len(large) < 1.05 * len(small)
    assert f"The other {200_000 - MAX_ROWS:,} cost" in Page(large).text

    table = report_of(recipe, few).guarantees[0].tables["exposure.0"]
    costliest = few.table["cost"].nlargest(MAX_ROWS).tolist()
    assert [row["cost"] for row in table.rows] == costliest
    before, after = (pd.Series(p.y for p in series.points) for series in floors_chart(table).series)
    assert after.min() == 1
    short = few.summary.outcomes[0].missed_before
    assert (before < 1).mean() == pytest.approx(short / 60, abs=0.02)


@pytest.mark.parametrize(
    ("stated", "xs"),
    [
        ({"exposure": [HALF_OF_SALES]}, [0, 0.25, 0.5, 1]),
        ({"exposure": [HALF_OF_SALES], "coverage": 0.2}, [0, 0.5, 1, 2]),
    ],
)
def test_cost_is_drawn_against_the_floor_or_else_against_the_multiple(stated, xs):
    change = Interval(-0.1, -0.2, 0, 0.05)
    costs = [
        GuaranteeCost(
            x, Guarantees(**stated).scaled(x), ["exposure.0"] * (x > 1), x / 10, change, {}
        )
        for x in (0.5, 1, 2)
    ]
    met, unmet, of_the_file = guarantee_cost_charts(costs)[0].series
    assert [point[:2] for point in met.points] == list(zip(xs[:3], (0, -0.05, -0.1), strict=True))
    assert [series.points[0].x for series in (unmet, of_the_file)] == [xs[3], xs[2]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Guarantees"),
        ({"rerank": [{"type": "eqnet"}]}, "Re-ranking and guarantees"),
        (
            {"rerank": [{"type": "eqnet"}], "rules": {"new_items": 1}},
            "Re-ranking, merchandising rules and guarantees",
        ),
    ],
)
def test_the_opening_credits_the_guarantees_too(settings, cause):
    assert what_changed_the_lists(recipe_with(HALF_OF_SALES, **settings)) == cause


def test_a_gap_is_never_shown_smaller_than_it_is():
    shown = {0: "0.00%", 0.00001: "0.01%", 0.0003: "0.03%", 0.00031: "0.04%"}
    assert {gap: format_gap(gap) for gap in shown} == shown
