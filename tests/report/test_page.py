"""The report's page, its opening sentences, its charts and its wording."""

import datetime as dt
import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.dataset.settings import Popularity
from evenhand.ingest.validation.data_docs import Finding
from evenhand.metrics.evaluation import Interval
from evenhand.models.base import Model
from evenhand.pipeline.printing import counts_line
from evenhand.pipeline.results import RunSummary
from evenhand.recommend.budget import Budget, BudgetPoint
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.base import Reranker
from evenhand.recommend.rerankers.eqnet import EqNet
from evenhand.recommend.rerankers.fair import Fair
from evenhand.recommend.rerankers.prices import Prices
from evenhand.report.charts import Axis, Scale, budget_charts, exposure_charts, trade_off_charts
from evenhand.report.content import DataQuality, Report, RunStatus
from evenhand.report.items import pick_samples
from evenhand.report.over_time import RunFigures
from evenhand.report.page import opening_sentences, render_page
from evenhand.report.wording import chain_name, explanations, long_tail_meaning, step_name
from evenhand.spark.blocks import Block
from tests.metrics.oracle import World
from tests.metrics.worlds import CITY, CITY_LISTS, measure, numbered, random_world
from tests.support.pages import Page, figures_in

MARKUP = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}</svg><script>'
LISTS = {"base": CITY_LISTS["pop"], "step": {"1": "CF", "2": "DE", "3": "BC", "4": "AE"}}


def samples_of(world, lists, title=str.lower):
    block, catalogue = numbered(world, lists)
    catalogue.items["title"] = catalogue.items["id"].map(title)
    columns = block.columns
    pair = {"before": columns["list_base"], "after": columns["list_step"]}
    return pick_samples(Block.of({**columns, **pair}), catalogue)


def budget_of(evaluation, strength):
    curve = [
        BudgetPoint(
            strength=tried,
            ndcg_change=Interval(-loss, -loss - 0.01, -loss + 0.01, 0.005),
            smoothed_change=-loss,
            metrics=evaluation.metrics["base"] | {"coverage": 0.1 + 10 * loss},
        )
        for tried, loss in ((None, 0), (20, 0.01), (10, 0.03))
    ]
    asked = {"position": 0, "type": "eqnet", "setting": "lambda", "max_ndcg_loss": 0.02}
    return Budget(**asked, outcome="chosen", strength=strength, validation_users=9, curve=curve)


def full_report(text):
    evaluation = measure(CITY, LISTS, k=2)
    metrics = {"base": evaluation.flat_metrics("base"), "final": evaluation.flat_metrics("step")}
    days = [RunFigures(dt.date(2024, 1, day), {"events": day}, metrics) for day in (1, 2, 9)]
    return Report(
        text,
        evaluation,
        after="step",
        facts={text: text},
        remarks=[text],
        warnings=[text],
        status=RunStatus("refused", days[-1].date, [text], dt.datetime(2024, 1, 10)),
        names={"step": text},
        budget=budget_of(evaluation, 15),
        samples=samples_of(CITY, LISTS, lambda id_: text),
        quality=DataQuality({"events": 1234}, [Finding(text, "warning", text)]),
        over_time=days,
    )


def test_the_page_has_every_part_in_order():
    page = Page(render_page(full_report("city")))
    assert page.sections == [
        *("words", "metrics", "trade-off", "budget", "groups", "exposure"),
        *("distances", "samples", "quality", "trend"),
    ]
    for expected in ("0.7544", "15.4 km", "9.6 km", "1,234", "2024-01-09: 9", "lambda 15"):
        assert expected in page.text


def test_users_text_stays_text_and_nothing_is_loaded():
    html = render_page(full_report(MARKUP))
    page, plain = Page(html), Page(render_page(full_report("plain")))
    assert page.tags == plain.tags
    assert {name for name, _ in page.attributes} == {name for name, _ in plain.attributes}
    assert page.text == plain.text.replace("plain", MARKUP)
    assert "script" not in page.tags
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert not re.search(r"url\(|@import|https?:", html)


def test_specialist_metrics_are_folded_away():
    shown, _, folded = render_page(full_report("city")).partition("<summary>More metrics")
    for name, place in (("nDCG", shown), ("Coverage", shown), ("ExpR", folded), ("MAP", folded)):
        assert f"<td><b>{name}</b>" in place
    assert "ExpR" not in shown


@pytest.mark.platform
def test_a_phone_shows_the_answer_on_its_first_screen_and_the_result_beside_each_name():
    from playwright.sync_api import sync_playwright

    evaluation = measure(CITY, {"popular": LISTS["base"], "first": LISTS["base"], **LISTS}, k=2)
    report = replace(full_report("city"), evaluation=evaluation, warnings=["A warning."] * 20)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 664})
        page.set_content(render_page(report))
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for part in (".status", ".opening", ".tiles"):
            box = page.locator(part).bounding_box()
            assert box["y"] + box["height"] <= 664
        for cell in ("td:first-child", "td.chosen"):
            box = page.locator(f"#metrics {cell}").first.bounding_box()
            assert 0 <= box["x"] <= 390 - box["width"]


def test_the_opening_says_what_was_gained_and_what_it_cost():
    world = World({"v": "ABCDE", "w": "A"}, {f"u{n}": "A" for n in range(100)})
    base = dict.fromkeys(world.truth, "A")
    evaluation = measure(world, {"base": base, "x": base | {"u0": "B", "u1": "C"}}, k=1)
    gains, interval = opening_sentences(Report("shop", evaluation, "x", cause="Re-ranking"))
    assert gains.startswith("Re-ranking raised")
    assert figures_in(gains) == ["20.0%", "60.0%", "0.0%", "2.0%", "100", "2.0%"]
    assert "cost" in gains
    assert figures_in(interval) == ["100", "95%", "−4.8%", "+0.8%"]
    assert "chance" in interval


def test_the_opening_owns_up_to_lost_coverage_and_to_losing_against_popular():
    world = World({"v": "ABCDE", "w": "A"}, {"a": "A", "b": "A"})
    lists = {"popular": {"a": "A", "b": "A"}, "base": {"a": "A", "b": "B"}, "x": {"a": "C"}}
    sentences = opening_sentences(Report("shop", measure(world, lists, k=1), "x"))
    assert sentences[0].startswith("Against Base, X lowered catalogue coverage from 40.0% to 20.0%")
    assert "most popular items does better" in sentences[-1]


def test_the_opening_measures_up_to_the_better_of_popular_and_trending():
    world = World({"v": "ABCDE", "w": "A"}, {"a": "A", "b": "B"})
    lists = {"popular": {"a": "A"}, "trending": {"a": "A", "b": "B"}, "base": {"a": "A"}}
    report = Report("shop", measure(world, lists, k=1), "base")
    assert (
        "what is trending does better: these lists reach 0.50 times"
        in opening_sentences(report)[-1]
    )
    callers_own = replace(report, names={"trending": "trending"})
    assert (
        "1.00 times the nDCG of simply offering the most popular"
        in opening_sentences(callers_own)[-1]
    )


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_tiny_and_empty_lists_still_give_a_page_without_gaps(seed, users, items, reranked):
    world, lists = random_world(seed, users, items)
    report = Report("tiny", measure(world, lists, k=2), "other" if reranked else "base")
    assert not re.search(r"\b(nan|inf|None)\b", render_page(report))


def test_a_run_without_a_split_gets_a_page_that_says_so():
    page = Page(render_page(replace(full_report("city"), evaluation=None)))
    assert "their accuracy is unknown" in page.text
    assert page.sections == ["words", "budget", "samples", "quality", "trend"]


def test_a_comparison_draws_a_line_for_each_method_and_lists_every_point():
    world, _ = random_world(0, users=30)
    lists = {f"p{n}": random_world(n, users=30)[1]["base"] for n in range(50)}
    evaluation = measure(world, {"base": lists["p0"], **lists}, k=3)
    methods = {f"m{m}": ["base", *(f"p{10 * m + n}" for n in range(10))] for m in range(5)}
    report = Report("grid", evaluation, "p7", methods=methods)
    line = trade_off_charts(report, evaluation)[0].series[1]
    assert [point[:2] for point in line.points] == [
        (evaluation.metrics[x]["coverage"], evaluation.metrics[x]["ndcg"]) for x in methods["m1"]
    ]
    html = render_page(report)
    assert all(f"</i>P{n}</td>" in html for n in range(50))
    assert len(html) < 200_000


@pytest.mark.parametrize(("popular", "drawn"), [("A", True), ("C", False)])
def test_a_runs_trade_off_shows_popular_only_if_it_rivals_the_chain(popular, drawn):
    world = World({"v": "ABC"}, {"a": "A", "b": "A"})
    lists = {"base": {"a": "A", "b": "A"}, "x": {"a": "A", "b": "B"}}
    evaluation = measure(world, lists | {"popular": dict.fromkeys("ab", popular)}, k=1)
    chart = trade_off_charts(
        Report("shop", evaluation, "x", step_labels=["base", "x"]), evaluation
    )[0]
    assert ("Popular" in [series.name for series in chart.series]) == drawn


def test_the_chosen_strength_sits_on_the_budgets_curve():
    chart = budget_charts(budget_of(measure(CITY, LISTS, k=2), strength=15))[0]
    assert chart.series[-1].points[0][:2] == pytest.approx((0.3, -0.02))


def test_samples_go_from_niche_to_mainstream_and_mark_what_is_new():
    niche, mixed, mainstream = samples_of(CITY, LISTS)
    assert [x.history_length for x in (niche, mixed, mainstream)] == [4, 3, 2]
    assert [(entry.title, entry.new) for entry in mainstream.after] == [("c", False), ("f", True)]
    assert [(entry.users, entry.tail) for entry in niche.history[:2]] == [(3, False), (1, True)]


@pytest.mark.parametrize(
    ("values", "kind", "ticks"),
    [
        ([0.0432, 0.0919], "number", "0.05 0.06 0.07 0.08 0.09"),
        ([-0.011, 0.012], "percent", "−1.0% −0.5% 0.0% 0.5% 1.0%"),
        ([0, 1], "percent", "0% 20% 40% 60% 80% 100%"),
        ([1, 3613], "log", "1 10 100 1,000"),
    ],
)
def test_ticks_are_round(values, kind, ticks):
    assert list(Scale.fitting(values, Axis("", kind)).ticks.values()) == ticks.split()


def test_steps_have_readable_names():
    steps = EqNet(signal="pagerank", lambda_=5), Fair(p={"niche": 0.2}), Prices(max_ndcg_loss=0.1)
    assert list(map(step_name, steps)) == [
        "EQNet PageRank (lambda 5)",
        "FA*IR (niche 0.2)",
        "Exposure balancing, off",
    ]


def test_a_methods_name_leaves_out_only_the_strength_that_is_swept():
    steps = Fair(p=0.5, keep=50), EqNet(lambda_=5)
    assert chain_name(steps, swept=steps[1]) == "FA*IR (p 0.5, keep 50) + EQNet PopCount"


def test_a_change_in_points_is_that_between_the_figures_shown():
    evaluation = measure(CITY, LISTS, k=2)
    evaluation.metrics["base"]["aplt"], evaluation.metrics["step"]["aplt"] = 0.0136, 0.0174
    assert "1.4% → 1.7% +0.3 points" in Page(render_page(Report("shop", evaluation, "step"))).text


def test_every_built_in_method_explains_itself():
    for kind in (*Model.built_in_classes(), *Reranker.built_in_classes()):
        assert kind.explanation.endswith("."), kind


def test_a_recipes_steps_and_rules_are_explained():
    steps = [{"type": "prices", "eta": 0.01}, {"type": "eqnet"}]
    found = explanations([Recipe(rerank=steps, rules={"new_items": 1})])
    assert "larger its setting eta" in found["Exposure balancing"]
    assert "smaller its setting lambda" in found["EQNet PopCount"]
    assert "new items" in found["Merchandising rules"]


def test_the_long_tail_is_described_as_it_is_set():
    assert "last" not in long_tail_meaning(Popularity())
    recent = long_tail_meaning(Popularity(head_share=0.1, recent_head_days=30))
    assert "10%" in recent
    assert "last 30 days" in recent


def test_the_popi_chart_starts_where_the_first_curve_leaves_zero():
    world = World({"v": "ABCDEFGHIJ"}, {"a": "A", "b": "A"})
    evaluation = measure(world, {"base": {"a": "A", "b": "B"}}, k=1)
    chart = exposure_charts(Report("shop", evaluation, "base"), evaluation)[1]
    curve = next(series for series in chart.series if series.name == "Base")
    assert [point[:2] for point in curve.points] == [(1, 1), (0.9, 0.5), (0.8, 0)]


def test_a_run_prints_the_size_of_the_catalogue_that_its_report_has():
    counts = {"events": 900, "users": 40, "items": 36, "catalogue_items": 34}
    assert counts_line(RunSummary(counts=counts)).endswith("40 users, 34 items")
