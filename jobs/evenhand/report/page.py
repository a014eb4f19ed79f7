"""Renders a report: the HTML page, and the sentences that open it, which commands print too.

The page loads nothing and runs no script but its own, and Jinja escapes all text.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import SKYLINE
from evenhand.report import charts, wording
from evenhand.report.content import Report
from evenhand.report.summary import opening_sentences
from evenhand.report.trend import trend_marks

# With more sets of lists than this, the table of metrics has columns only for the main ones.
MAX_COLUMNS = 7


def render_page(report: Report) -> str:
    marks = trend_marks(report.trend)
    return _template().render(
        report=report,
        opening=opening_sentences(report),
        budget_charts=charts.budget_charts(report.budget) if report.budget else [],
        trend_charts=charts.trend_charts(report.trend, marks),
        trend_marks=marks,
        **_test_variables(report, report.tested) if report.tested else {},
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("evenhand.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (files("evenhand.report") / "templates" / "lookup.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.filters |= {"change": wording.format_change, "number": wording.format_number}
    environment.globals |= {
        "TERMS": wording.METRIC_TERMS,
        "TITLES": wording.METRIC_TITLES,
        "EXPOSURE_METRICS": wording.SUMMARY_EXPOSURE_METRICS,
        "DISTANCE_TERMS": wording.DISTANCE_TERMS,
        "COUNT_NAMES": wording.COUNT_NAMES,
        "script": script,
        # The page's content security policy allows only the script with this hash.
        "script_hash": f"sha256-{digest}",
    }
    return environment.get_template("page.html")


def _test_variables(report: Report, evaluation: Evaluation) -> dict[str, Any]:
    """Returns what the templates need for the sections on held-out events."""
    columns = list(evaluation.metrics)
    if report.methods or len(columns) > MAX_COLUMNS:
        main_labels = (*report.yardsticks, *report.before_and_after, SKYLINE)
        columns = [label for label in columns if label in main_labels]
    shown = {metric for label in columns for metric in evaluation.metrics[label]}
    if all(evaluation.metrics[label]["user_coverage"] == 1 for label in set(columns) - {SKYLINE}):
        # When every user has a list, these only repeat nDCG and precision.
        shown -= {"ndcg_served", "precision_served"}
    return {
        "evaluation": evaluation,
        "columns": columns,
        "shown": shown,
        "main_metrics": _by_section(shown.intersection(wording.MAIN_METRICS)),
        "other_metrics": _by_section(shown.difference(wording.MAIN_METRICS)),
        "colours": charts.label_colours(report, evaluation),
        "trade_off_charts": charts.trade_off_charts(report, evaluation),
        "exposure_charts": charts.exposure_charts(report, evaluation),
    }


def _by_section(metrics: set[str]) -> dict[str, list[str]]:
    return {
        section: in_section
        for section, terms in wording.METRIC_SECTIONS.items()
        if (in_section := [metric for metric in terms if metric in metrics])
    }
