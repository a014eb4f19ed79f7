"""What a report says of its run's outcome and of the dates before it."""

import datetime as dt
import re
from dataclasses import replace

import pytest

from evenhand.config.pipeline import Pipeline
from evenhand.pipeline.results import GateResult, StageResult
from evenhand.pipeline.stages.report import report
from evenhand.publish.stored_config import redacted_config
from evenhand.report.charts import over_time_charts
from evenhand.report.over_time import LIVE, OVER_TIME_EXPOSURE, RunFigures, over_time_marks
from tests.metrics.worlds import CITY
from tests.pipeline.test_evaluate import keep_version, run_after_reranking
from tests.support.pages import Page


def page_of(run, trial=False, **gate):
    run.save_result(2, "gate", GateResult(gate=gate, trial=trial))
    report(None, run)
    return Page((run.artifacts / "report.html").read_bytes().decode())


@pytest.mark.parametrize(
    ("live", "outcome", "expected"),
    [
        (None, {}, "Passed These lists passed the checks that come before publishing. No "),
        (9, {}, "The newest published lists at the time were those of 2024-01-09."),
        (9, {"waived": ["Odd."]}, "Forced These lists were forced past the checks"),
        (12, {}, "Backfill These lists were made for a date before the newest published one."),
        (10, {"trial": True}, "at the time were those of 2024-01-10 (nDCG 0.1234"),
        (9, {"trial": True, "reasons": ["Bad."]}, "Trial This run was a trial"),
        (None, {"reasons": ["No."]}, "and were not published. No."),
    ],
)
def test_a_report_says_what_happened_and_when_but_not_what_is_live(live, outcome, expected):
    run = run_after_reranking(CITY)
    if live:
        keep_version(run, live, ndcg=0.1234)
    page = page_of(run, **outcome)
    assert not re.search(r"(?i)\blive\b", page.text)
    assert expected in page.part("status")
    assert re.search(r"Written on \d{4}-\d\d-\d\d at \d\d:\d\d UTC", page.part("status"))


def test_a_trial_names_what_was_set_but_no_filter():
    overrides = ("model.factors=64", "source.filter=user != 'alice'")
    page = page_of(replace(run_after_reranking(CITY), overrides=overrides), trial=True)
    assert "model.factors=64, source.filter" in page.text
    assert "alice" not in page.text


def night(number, published=True, source=None, **settings):
    pipeline = Pipeline(name="x", source={"path": "log.csv"} | (source or {}), **settings)
    metrics = {"final": {f"ndcg_at_{pipeline.k}": number / 100}}
    exposure = {"final": dict.fromkeys(OVER_TIME_EXPOSURE, number / 100)}
    date, config = dt.date(2024, 1, number), redacted_config(pipeline)
    return RunFigures(date, {"events": number}, metrics, config, published, exposure=exposure)


def charts_of(nights):
    return over_time_charts(nights, over_time_marks(nights))


def lines(chart):
    """The days of the month that each line joins."""
    joined = [series for series in chart.series if series.style == "dotted-line"]
    return [[dt.date.fromordinal(point.x).day for point in line.points] for line in joined]


@pytest.mark.parametrize(
    ("settings", "expected", "broken"),
    [
        ({"k": 20}, "k went from 10 to 20", 3),
        ({"source": {"filter": "user != 'alice'"}}, "source.filter changed", 4),
        ({"model": {"type": "popular"}}, "model.type went from als to popular", 0),
        ({"model": {"type": "als", "factors": 8}}, "model.factors went from 32 to 8", 0),
        ({"rerank": []}, "rerank changed", 0),
    ],
)
def test_a_changed_setting_is_marked_and_breaks_the_lines_that_it_redefines(
    settings, expected, broken
):
    nights = [night(1), night(2), night(3, **settings), night(4, **settings)]
    charts = charts_of(nights)
    assert list(map(lines, charts)) == [[[1, 2], [3, 4]]] * broken + [[[1, 2, 3, 4]]] * (4 - broken)
    assert charts[0].x_marks == {"1": nights[1].date.toordinal() + 0.5}
    assert [[change.text for change in mark.changes] for mark in over_time_marks(nights)] == [
        [expected]
    ]


def test_another_split_breaks_only_the_line_of_accuracy():
    nights = [night(1), night(2), night(3, split={"method": "random"})]
    assert [len(lines(chart)) for chart in charts_of(nights)] == [1, 1, 2, 1]


def test_a_moved_log_and_a_setting_that_a_release_added_are_no_change():
    old = night(1, source={"path": "elsewhere.csv"})
    del old.config["split"]["seed"], old.config["prepare"]
    assert over_time_marks([old, night(2)]) == []


def test_a_new_release_is_marked():
    (mark,) = over_time_marks([replace(night(1), release="1.0"), replace(night(2), release="1.1")])
    assert mark.changes == [("Evenhand went from 1.0 to 1.1", ())]


def test_a_trial_stands_beside_the_line():
    chart = charts_of([night(1), night(2), night(2, published=False, k=5)])[0]
    assert lines(chart) == [[1, 2]]
    assert [point.y for point in chart.series[-1].points] == [0.02]


def test_the_live_lists_have_a_line_of_their_own():
    nights = [RunFigures(dt.date(2024, 1, n), {}, {LIVE: {"ndcg_at_5": n / 10}}) for n in (1, 2)]
    (chart,) = charts_of(nights)
    assert [dot.y for dot in chart.series[0].points] == [0.1, 0.2]


def test_two_runs_of_the_only_date_are_drawn_at_that_date():
    chart = charts_of([night(2), night(2, published=False)])[0]
    assert list(chart.x_scale.ticks.values()) == ["2 Jan"]


def test_the_trend_keeps_the_dates_that_had_another_k():
    run = run_after_reranking(CITY)
    keep_version(run, 8, ndcg=0.1234)
    run = replace(run, pipeline=run.pipeline.model_copy(update={"k": 3}))
    run.save_result(1, "evaluate", StageResult(metrics={"final": {"ndcg_at_3": 0.5}}))
    page = page_of(run)
    assert "2024-01-08: 0.1234" in page.text
    assert "2024-01-10: 0.5000" in page.text
    assert "Figures before and after it are not comparable." in page.text
