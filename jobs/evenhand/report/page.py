"""Renders a report: the HTML page, and the sentences that open it, which commands print too.

The page loads nothing and runs no script but its own, and Jinja escapes all text.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from evenhand.dataset.user_attributes import MIN_GROUP_USERS
from evenhand.metrics.evaluation import Evaluation
from evenhand.metrics.list_stats import POPULAR, SKYLINE, TRENDING, Metrics
from evenhand.publish.guarantee_tables import GUARANTEES_FILE
from evenhand.report import charts, wording
from evenhand.report.content import Report
from evenhand.report.guarantees import format_gap, format_loss, opening_on_guarantees
from evenhand.report.over_time import over_time_marks
from evenhand.report.user_groups import group_sentences, opening_on_groups
from evenhand.report.wording import METRIC_TERMS, format_change

# With more sets of lists than this, the table of metrics has columns only for the main ones.
MAX_COLUMNS = 7


def render_page(report: Report) -> str:
    marks = over_time_marks(report.over_time)
    return _template().render(
        report=report,
        opening=opening_sentences(report),
        budget_charts=charts.budget_charts(report.budget) if report.budget else [],
        guarantee_cost_charts=charts.guarantee_cost_charts(report.guarantee_costs),
        money_charts=charts.money_charts(report.money_curve),
        over_time_charts=charts.over_time_charts(report.over_time, marks),
        over_time_marks=marks,
        **_test_variables(report, report.evaluation_if_any) if report.evaluation_if_any else {},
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
    environment.filters |= {"loss": format_loss, "gap": format_gap}
    environment.globals |= {
        "TERMS": wording.METRIC_TERMS,
        "TITLES": wording.METRIC_TITLES,
        "EXPOSURE_METRICS": wording.SUMMARY_EXPOSURE_METRICS,
        "DISTANCE_TERMS": wording.DISTANCE_TERMS,
        "COUNT_NAMES": wording.COUNT_NAMES,
        "MIN_GROUP_USERS": MIN_GROUP_USERS,
        "GUARANTEES_FILE": GUARANTEES_FILE,
        "floors_chart": charts.floors_chart,
        "script": script,
        # The page's content security policy allows only the script with this hash.
        "script_hash": f"sha256-{digest}",
    }
    return environment.get_template("page.html")


def _test_variables(report: Report, evaluation: Evaluation) -> dict[str, Any]:
    """Returns what the templates need for the sections on held-out events."""
    columns = list(evaluation.metrics)
    if report.methods or len(columns) > MAX_COLUMNS:
        main_labels = (*report.baseline_labels, *report.before_and_after, SKYLINE)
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
        "group_sentences": group_sentences(report),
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


OPENING_METRICS = {"coverage": "catalogue coverage", "aplt": "the long tail's share of a list"}
BASELINE_NAMES = {POPULAR: "the most popular items", TRENDING: "what is trending"}
UNTESTED = "Nothing was held out to test these lists on, so their accuracy is unknown."


def opening_sentences(report: Report) -> list[str]:
    """Says what the lists gained in exposure, what that cost, and whether they beat a baseline."""
    if not (exposure := report.headline_exposure):
        return [UNTESTED]
    if "aplt" not in exposure.before or "aplt" not in exposure.after:
        empty_label = report.before if "aplt" not in exposure.before else report.after
        users = "user" if report.all_users_stats else "test user"
        return [f"{report.name_of(empty_label)} has no list for any {users}."]
    gains = _describe_gains(report, exposure.before, exposure.after, exposure.whose)
    guarantees = opening_on_guarantees(report.guarantees)
    if not (evaluation := report.evaluation_if_any):
        return [f"{gains}.", UNTESTED, *guarantees]
    cost, *uncertainty = _describe_cost(report, evaluation)
    against_baseline = _compare_with_baseline(report, evaluation)
    first = f"{gains}, {cost} on held-out events."
    return [first, *uncertainty, *against_baseline, *guarantees, *opening_on_groups(report)]


def _describe_gains(report: Report, before: Metrics, after: Metrics, whose: str) -> str:
    if report.before == report.after:
        coverage, tail_share = (METRIC_TERMS[name].show(after[name]) for name in OPENING_METRICS)
        return (
            f"With no re-ranking, {whose} cover {coverage} of the catalogue and give the long "
            f"tail {tail_share} of a list"
        )
    before_name, after_name = report.name_of(report.before), report.name_of(report.after)
    cause = report.cause or f"Against {before_name}, {after_name}"
    moves = (_describe_move(name, before[name], after[name]) for name in OPENING_METRICS)
    (first_verb, first), (second_verb, second) = moves
    if second_verb != first_verb:
        second = f"{second_verb} {second}"
    return f"{cause} {first_verb} {first} and {second} in {whose}"


def _describe_move(metric: str, before: float, after: float) -> tuple[str, str]:
    """Returns a verb and the words that follow it."""
    name, term = OPENING_METRICS[metric], METRIC_TERMS[metric]
    old, new = term.show(before), term.show(after)
    if old == new:
        return "left", f"{name} at {old}"
    return "raised" if after > before else "lowered", f"{name} from {old} to {new}"


def _describe_cost(report: Report, evaluation: Evaluation) -> list[str]:
    """Returns the clause on accuracy, and perhaps a sentence on how sure it is."""
    old, new = (evaluation.metrics[label]["ndcg"] for label in (report.before, report.after))
    if report.before == report.after:
        return [f"with an accuracy (nDCG) of {new:.4f}"]
    change = evaluation.relative_change(report.after)
    if change is None:
        return [f"while accuracy (nDCG) went from {old:.4f} to {new:.4f}"]
    if change.low == change.high == 0:
        return ["with no change in accuracy"]
    direction = "at a cost of" if change.estimate < 0 else "with a gain of"
    caveat = ", so the change may be chance" if change.low <= 0 <= change.high else ""
    return [
        f"{direction} {abs(change.estimate):,.1%} in accuracy",
        f"Over {evaluation.users:,} test users, the 95% interval of the change in accuracy (nDCG) "
        f"is {format_change(change.low)} to {format_change(change.high)}{caveat}.",
    ]


def _compare_with_baseline(report: Report, evaluation: Evaluation) -> list[str]:
    if not (baseline := report.best_baseline):
        return []
    offering = f"offering {BASELINE_NAMES[baseline]}"
    ratio = evaluation.metrics[report.after]["ndcg"] / evaluation.metrics[baseline]["ndcg"]
    if ratio < 1:
        return [f"Simply {offering} does better: these lists reach {ratio:.2f} times its nDCG."]
    return [f"The lists score {ratio:.2f} times the nDCG of simply {offering}."]
