"""Fills the page. It loads nothing, runs no script but its own, and Jinja escapes all text."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import SKYLINE
from evenhand.report import charts, trend, wording
from evenhand.report.content import Report
from evenhand.report.summary import opening_sentences

MAX_COLUMNS = 7


@cache
def _page() -> Template:
    environment = Environment(
        loader=PackageLoader("evenhand.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"change": wording.format_change, "number": wording.format_number}
    environment.globals |= {"glossary": wording, "TERMS": wording.METRIC_TERMS}
    script = (files("evenhand.report") / "templates" / "lookup.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_hash": f"sha256-{digest}"}
    return environment.get_template("page.html")


def render_page(report: Report) -> str:
    return _page().render(
        report=report,
        opening=opening_sentences(report),
        budget_charts=charts.budget_curves(report.budget) if report.budget else [],
        trend_charts=trend.charts(report.trend),
        trend_marks=trend.marks(report.trend),
        **_measurements(report, report.tested) if report.tested else {},
    )


def _measurements(report: Report, evaluation: Evaluation) -> dict[str, Any]:
    columns = list(evaluation.metrics)
    if report.methods or len(columns) > MAX_COLUMNS:
        columns = [x for x in columns if x in (*report.impersonal, *report.pair, SKYLINE)]
    everyone_served = all(
        evaluation.metrics[x]["user_coverage"] == 1 for x in columns if x != SKYLINE
    )
    hidden = {"ndcg_served", "precision_served"} if everyone_served else set()
    shown = {name for label in columns for name in evaluation.metrics[label]} - hidden
    return {
        "evaluation": evaluation,
        "columns": columns,
        "shown": shown,
        "main_metrics": _by_section(shown.intersection(wording.MAIN_METRICS)),
        "other_metrics": _by_section(shown.difference(wording.MAIN_METRICS)),
        "colours": charts.colours(report, evaluation),
        "trade_off_charts": charts.trade_offs(report, evaluation),
        "exposure_charts": charts.exposure_curves(report, evaluation),
    }


def _by_section(metrics: set[str]) -> dict[str, list[str]]:
    found = {name: [x for x in terms if x in metrics] for name, terms in wording.SECTIONS.items()}
    return {name: terms for name, terms in found.items() if terms}
