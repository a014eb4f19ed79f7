"""What a run or a comparison prints when it ends: for people, and as JSON for scripts."""

import io
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evenhand.config.pipeline import Pipeline
from evenhand.errors import GateError, printable
from evenhand.metrics.evaluation import Interval
from evenhand.metrics.list_stats import BASE, LAST_STEP, POPULAR, TRENDING
from evenhand.pipeline.comparison.findings import Comparison
from evenhand.pipeline.results import (
    IngestResult,
    PublishResult,
    ReportResult,
    RerankResult,
    RunSummary,
)
from evenhand.pipeline.stages.report import shelf_summaries
from evenhand.publish.guarantee_tables import GUARANTEES_FILE
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.shelves import MAIN
from evenhand.report.comparisons import Backtest, MoneyPoint
from evenhand.report.content import ShelfSummary
from evenhand.report.guarantees import GuaranteeCost, format_gap, format_loss
from evenhand.report.wording import (
    FINAL_LISTS,
    METRIC_TERMS,
    METRIC_TITLES,
    MODEL_ALONE,
    SUMMARY_EXPOSURE_METRICS,
    SUMMARY_TEST_METRICS,
    format_change,
)
from evenhand.settings import describe
from evenhand.storage import Location

COLUMN_TITLES = {
    POPULAR: "Popular",
    TRENDING: "Trending",
    BASE: MODEL_ALONE,
    LAST_STEP: FINAL_LISTS,
}
COMPARED_METRICS = ("arp", "aplt", "aclt", "coverage", "ndcg")


def print_summary(
    summary: RunSummary, pipeline: Pipeline, config: Path, output: Console, stderr: Console
) -> None:
    """Prints the counts, the metrics, the verdict and where things are. Notes go to `stderr`."""
    counts, date = summary.counts, summary.get(IngestResult).date
    output.print(
        f"\n{pipeline.name}, {date}: {counts_line(summary)} "
        f"({counts['filtered']:,} rows filtered, {counts['rejected']:,} rejected, "
        f"{_counted(summary, 'duplicate')})",
        style="bold",
    )
    if recognised := summary.get(IngestResult).recognised:
        output.print(f"Recognised {'; '.join(recognised)}.")
    if reported := summary.find(ReportResult):
        output.print(" ".join(reported.opening))
    if summary.exposure:
        output.print(_exposure_table(summary))
    if LAST_STEP in summary.metrics:
        output.print(_metrics_table(summary, pipeline.k))
    for shelf, guarantees in summary.get(RerankResult).all_guarantees.items():
        output.print(_guarantees_table(shelf, guarantees))
        output.print(_describe_cost(guarantees))
    if pipeline.shelves:
        output.print(_shelves_table(shelf_summaries(pipeline, summary)))
    budget = summary.get(RerankResult).budget
    if budget and budget.sentence() not in summary.warnings:
        output.print(budget.sentence())
    if summary.changes:
        output.print(summary.changes.sentence)
    _print_notes(summary.warnings, stderr)
    if (outcome := summary.find(PublishResult)) is None:
        return
    # A refusal is the run's error, and is printed as one.
    if outcome.state != "refused":
        output.print(outcome.verdict, style="bold")
    output.print(f"Lists: {outcome.lists}")
    output.print(f"Report: {outcome.report}")
    if (table := Location.of(outcome.artifacts) / GUARANTEES_FILE).exists():
        output.print(f"Each supplier's share: {table}")
    if outcome.mlflow:
        output.print(f"MLflow: {outcome.mlflow}")
    if outcome.state == "live":
        output.print(f"Export them: evenhand export {shlex.quote(str(config))} --to lists.csv")


def summary_text(summary: RunSummary, pipeline: Pipeline, config: Path) -> str:
    """Returns what `print_summary` prints, as plain text for Airflow's logs."""
    text = io.StringIO()
    plain = Console(
        file=text, width=100, color_system=None, markup=False, emoji=False, soft_wrap=True
    )
    print_summary(summary, pipeline, config, plain, plain)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def summary_json(summary: RunSummary, refusal: GateError | None) -> dict[str, object]:
    """Returns the object of `evenhand run --json`."""
    details = summary.details | ({"state": "refused", "verdict": str(refusal)} if refusal else {})
    return {
        "date": details["date"],
        "published": details.get("published", False),
        "exposure": summary.exposure,
        "base_exposure": summary.base_exposure,
        "counts": summary.counts,
        "metrics": {BASE: {}, LAST_STEP: {}} | summary.metrics,
        "user_groups": summary.user_groups,
        "shelves": {name: figures.model_dump() for name, figures in summary.shelves.items()},
        "seconds": {stage: round(seconds, 3) for stage, seconds in summary.seconds.items()},
        "warnings": summary.warnings,
        "details": details,
    }


def counts_line(summary: RunSummary) -> str:
    """Returns the numbers of events, users and items, as one line."""
    events, users = (_counted(summary, noun) for noun in ("event", "user"))
    # Coverage is a share of these. The count `items` also has those without training events.
    items = _counted(summary, "item", prefix="catalogue_")
    roles = [
        _counted(summary, noun) for noun in ("goal", "interest") if f"{noun}s" in summary.counts
    ]
    return ", ".join([f"{events} ({', '.join(roles)})" if roles else events, users, items])


def metrics_line(summary: RunSummary, k: int) -> str:
    """Returns the nDCG before and after re-ranking, or nothing if no event was held out."""
    base, final = (
        summary.metrics.get(label, {}).get(f"ndcg_at_{k}") for label in (BASE, LAST_STEP)
    )
    if base is None or final is None:
        return ""
    show = METRIC_TERMS["ndcg"].show
    return f"{METRIC_TITLES['ndcg']} on held-out events {show(base)} → {show(final)}"


def _print_notes(notes: list[str], stderr: Console) -> None:
    for note in notes:
        stderr.print(f"Note: {note}", style="yellow")


def _counted(summary: RunSummary, noun: str, prefix: str = "") -> str:
    number = summary.counts[f"{prefix}{noun}s"]
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _table(*headers: str) -> Table:
    columns = (Column(name, justify="right") for name in headers[1:])
    return Table(headers[0], *columns, box=box.SIMPLE_HEAD, collapse_padding=True)


def _add_metric(table: Table, metric: str, values: list[float | None]) -> None:
    """Adds a row of values with the change between the last two, if both of those are known."""
    if None not in values[-2:]:
        term = METRIC_TERMS[metric]
        table.add_row(METRIC_TITLES[metric], *map(term.show, values), term.difference(*values[-2:]))


def _exposure_table(summary: RunSummary) -> Table:
    title = f"The lists of all {summary.exposure['lists']:,.0f} users"
    table = _table(title, MODEL_ALONE, FINAL_LISTS, "Change")
    for metric in SUMMARY_EXPOSURE_METRICS:
        _add_metric(
            table, metric, [summary.base_exposure.get(metric), summary.exposure.get(metric)]
        )
    return table


def _metrics_table(summary: RunSummary, k: int) -> Table:
    held_out = "goals" if "goals" in summary.counts else "events"
    table = _table(f"Top {k}, held-out {held_out}", *COLUMN_TITLES.values(), "Change")
    for metric in SUMMARY_TEST_METRICS:
        values = [summary.metrics.get(label, {}).get(f"{metric}_at_{k}") for label in COLUMN_TITLES]
        _add_metric(table, metric, values)
    return table


def _guarantees_table(shelf: str, summary: GuaranteeSummary) -> Table:
    title = "Guarantees" if shelf == MAIN else f"Guarantees of the shelf {shelf}"
    table = _table(title, "Applies to", "Not met before", "Not met now")
    for outcome in summary.outcomes:
        counts = outcome.bound, outcome.missed_before, outcome.missed
        table.add_row(printable(outcome.promise), *(f"{count:,}" for count in counts))
    return table


def _describe_cost(summary: GuaranteeSummary) -> str:
    cost = (
        f"They replaced {summary.places_replaced:,} of {summary.places:,} entries. The model's "
        f"score changed by {format_loss(summary.score_loss)}, and by "
        f"{format_loss(summary.worst_tenth_loss)} in the worst-hit tenth of the lists."
    )
    if summary.gap is None:
        return cost
    return f"{cost} The gap to the optimum is at most {format_gap(summary.gap)}."


def _shelves_table(rows: list[ShelfSummary]) -> Table:
    table = _table(
        "Shelf", "For each", "Lists", "Coverage", "Long tail", "nDCG", "Change", "Baseline nDCG"
    )
    table.caption = "nDCG is on held-out events, and its change counts from the model alone."
    for row in rows:
        exposure = (METRIC_TERMS[x].show(row.figures.exposure.get(x)) for x in ("coverage", "aplt"))
        final, baseline = (
            METRIC_TERMS["ndcg"].show(row.value(x, "ndcg")) for x in (LAST_STEP, row.baseline)
        )
        cost = format_change(row.change[0]) if row.change else ""
        table.add_row(row.name, row.shelf.for_, f"{row.lists:,}", *exposure, final, cost, baseline)
    return table


def print_comparison(comparison: Comparison, output: Console, stderr: Console) -> None:
    """Prints each model's metrics, each method's pick, and the lines to put in the file."""
    output.print(" ".join(comparison.opening), end="\n\n")
    output.print(_models_table(comparison))
    if comparison.picks:
        output.print(_methods_table(comparison))
    if comparison.backtest:
        output.print(_backtest_table(comparison.backtest))
    if comparison.money_curve:
        output.print(_money_table(comparison.money_curve))
    if comparison.guarantee_costs:
        output.print(_guarantee_costs_table(comparison.guarantee_costs))
    for sentence in comparison.summary:
        output.print(sentence, style="bold")
    if comparison.recommended != comparison.current:
        output.print("To use it, put these lines in the pipeline file, in place of its own:")
        output.print(comparison.lines(comparison.recommended))
    _print_notes(comparison.warnings, stderr)
    output.print(f"Report: {comparison.report}")
    output.print(f"MLflow run: {comparison.mlflow_url or comparison.mlflow_run}")


def comparison_json(comparison: Comparison) -> dict[str, object]:
    """Returns the object of `evenhand compare --json`."""
    picked, recommended, points = comparison.picked, comparison.recommended, []
    backtest = comparison.backtest
    by_label = {row.label: row for row in backtest.rows} if backtest else {}
    for point in comparison.points:
        entry = comparison.settings(point) | {
            "picked": point in picked,
            "recommended": point == recommended,
            "own": point == comparison.current,
            "metrics": comparison.metrics(point),
        }
        if entry["picked"] or entry["own"]:
            entry |= {"why": comparison.why(point), "lines": comparison.lines(point)}
        if row := by_label.get(point.label):
            entry["backtest"] = {
                "ndcg_by_cutoff": row.by_cutoff,
                "ndcg": row.pooled and row.pooled._asdict(),
                "change_from_own": row.change and row.change._asdict(),
            }
        points.append(entry)
    return {
        "best_model": comparison.best.model.model_dump(mode="json"),
        "points": points,
        "cutoffs": list(map(str, backtest.cutoffs)) if backtest else [],
        "money": [{"money": x.money, "metrics": x.metrics} for x in comparison.money_curve],
        "guarantees": [
            {
                "factor": cost.factor,
                "guarantees": cost.guarantees.model_dump(mode="json"),
                "unmet": cost.broken,
                "score_loss": cost.score_loss,
                "metrics": cost.metrics,
            }
            for cost in comparison.guarantee_costs
        ],
        "warnings": comparison.warnings,
        "report": str(comparison.report),
        "mlflow_run": comparison.mlflow_run,
    }


def _comparison_table(title: str, first: str, last: str) -> Table:
    """Returns an empty table, with a column for each compared metric between those two."""
    headers = (*(METRIC_TERMS[metric].name for metric in COMPARED_METRICS), last)
    columns = (Column(header, justify="right", no_wrap=True) for header in headers)
    names = Column(first, overflow="fold")
    return Table(names, *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)


def _models_table(comparison: Comparison) -> Table:
    test, validation_ndcg = comparison.test, comparison.validation_ndcg
    title = f"Each model alone: the top {test.k} of {test.users:,} test users"
    table = _comparison_table(title, "Model", "Validation nDCG")
    for base in sorted(comparison.bases, key=lambda base: -validation_ndcg[base.label]):
        metrics = test.metrics[base.label]
        cells = [METRIC_TERMS[metric].show(metrics.get(metric)) for metric in COMPARED_METRICS]
        cells.append(METRIC_TERMS["ndcg"].show(validation_ndcg[base.label]))
        table.add_row(describe(base.model), *cells)
    return table


def _change_cells(change: Interval | None) -> list[str]:
    """Returns a change and its interval, as two cells."""
    if not change:
        return ["", ""]
    estimate, low, high = map(format_change, change[:3])
    return [estimate, f"{low} to {high}"]


def _backtest_table(backtest: Backtest) -> Table:
    title = f"nDCG at {len(backtest.cutoffs)} cut-offs"
    table = _table(title, "Lowest", "Highest", "Pooled", "Change", "95% interval")
    table.caption = "Changes count from the first row, which is the file's own recipe."
    for row in backtest.rows:
        known = [ndcg for ndcg in row.by_cutoff if ndcg is not None]
        figures = min(known), max(known), row.pooled.estimate if row.pooled else None
        table.add_row(
            row.name, *map(METRIC_TERMS["ndcg"].show, figures), *_change_cells(row.change)
        )
    return table


def _money_table(curve: Sequence[MoneyPoint]) -> Table:
    table = _table("model.money", "nDCG", "Change", "Revenue", "Change", "95% interval")
    table.caption = "The file's model alone. Revenue is that of a test user's hits."
    for point in curve:
        table.add_row(
            f"{point.money:g}",
            METRIC_TERMS["ndcg"].show(point.ndcg),
            _change_cells(point.ndcg_change)[0],
            METRIC_TERMS["revenue"].show(point.revenue.estimate),
            *_change_cells(point.revenue_change),
        )
    return table


def _guarantee_costs_table(costs: Sequence[GuaranteeCost]) -> Table:
    table = _table("The file's recipe, if", "Can be met", "Score", "nDCG", "95% interval")
    table.caption = "Changes count from the file's recipe without guarantees."
    for cost in costs:
        can_be_met, ndcg = "no" if cost.broken else "yes", _change_cells(cost.ndcg_change)
        table.add_row(printable(cost.promise), can_be_met, format_loss(cost.score_loss), *ndcg)
    return table


def _methods_table(comparison: Comparison) -> Table:
    title = (
        "% change from the model alone, for the test users. Each row is a re-ranker's strongest "
        f"setting within {comparison.max_ndcg_loss * 100:g}% of nDCG on validation data."
    )
    table = _comparison_table(title, "Chain", "95% interval")
    before = comparison.test.metrics[comparison.best.label]
    for pick in comparison.picks:
        after = comparison.test.metrics[pick.point.label]
        changes = [
            f"{100 * (after[metric] / before[metric] - 1):+,.1f}" if before.get(metric) else "n/a"
            for metric in COMPARED_METRICS
        ]
        ndcg = comparison.test.relative_change(pick.point.label)
        interval = f"{100 * ndcg.low:+.1f} to {100 * ndcg.high:+.1f}" if ndcg else ""
        table.add_row(pick.point.chain + ("" if pick.within_budget else " *"), *changes, interval)
    if not all(pick.within_budget for pick in comparison.picks):
        table.caption = "* Over the budget even at this, its weakest setting."
    return table
