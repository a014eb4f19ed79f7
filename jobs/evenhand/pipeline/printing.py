"""What a run prints when it ends, on the command line and in Airflow's logs."""

import io
import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evenhand.config.pipeline import Pipeline
from evenhand.metrics.list_stats import BASE, FINAL, POPULAR, TRENDING
from evenhand.pipeline.results import (
    IngestResult,
    PublishResult,
    ReportResult,
    RerankResult,
    RunSummary,
)
from evenhand.report.content import ShelfSummary
from evenhand.report.wording import (
    EXPOSURE,
    FINAL_LISTS,
    HEADLINES,
    METRIC_TERMS,
    MODEL_ALONE,
    TESTED,
    format_change,
)

COLUMNS = {POPULAR: "Popular", TRENDING: "Trending", BASE: MODEL_ALONE, FINAL: FINAL_LISTS}


def print_summary(
    summary: RunSummary, pipeline: Pipeline, config: Path, output: Console, errors: Console
) -> None:
    """Prints the counts, the metrics, the verdict and where things are. Notes go to `errors`."""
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
    if FINAL in summary.metrics:
        output.print(_metrics_table(summary, pipeline.k))
    if pipeline.shelves:
        output.print(_shelves_table(summary.shelf_rows(pipeline, date)))
    budget = summary.get(RerankResult).budget
    if budget and budget.sentence() not in summary.warnings:
        output.print(budget.sentence())
    for warning in summary.warnings:
        errors.print(f"Note: {warning}", style="yellow")
    if (outcome := summary.find(PublishResult)) is None:
        return
    # A refusal is the run's error, and is printed as one.
    if outcome.state != "refused":
        output.print(outcome.verdict, style="bold")
    live = outcome.state == "live"
    output.print(f"Lists: {outcome.lists}")
    output.print(f"Report: {outcome.report}")
    if outcome.mlflow:
        output.print(f"MLflow: {outcome.mlflow}")
    if live:
        output.print(f"Export them: evenhand export {shlex.quote(str(config))} --to lists.csv")


def summary_text(summary: RunSummary, pipeline: Pipeline, config: Path) -> str:
    """What `print_summary` prints, as plain text for a log."""
    text = io.StringIO()
    plain = Console(
        file=text, width=100, color_system=None, markup=False, emoji=False, soft_wrap=True
    )
    print_summary(summary, pipeline, config, plain, plain)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def counts_line(summary: RunSummary) -> str:
    events, users = (_counted(summary, noun) for noun in ("event", "user"))
    # Those that coverage is a share of. The count `items` also has those without training events.
    items = _counted(summary, "item", prefix="catalogue_")
    roles = [
        _counted(summary, noun) for noun in ("goal", "interest") if f"{noun}s" in summary.counts
    ]
    return ", ".join([f"{events} ({', '.join(roles)})" if roles else events, users, items])


def metrics_line(summary: RunSummary, k: int) -> str:
    """The accuracy before and after re-ranking. It is empty if nothing was held out."""
    base, final = (summary.metrics.get(label, {}).get(f"ndcg_at_{k}") for label in (BASE, FINAL))
    if base is None or final is None:
        return ""
    show = METRIC_TERMS["ndcg"].show
    return f"{HEADLINES['ndcg']} on held-out events {show(base)} → {show(final)}"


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
        table.add_row(HEADLINES[metric], *map(term.show, values), term.difference(*values[-2:]))


def _exposure_table(summary: RunSummary) -> Table:
    title = f"The lists of all {summary.exposure['lists']:,.0f} users"
    table = _table(title, MODEL_ALONE, FINAL_LISTS, "Change")
    for metric in EXPOSURE:
        _add_metric(
            table, metric, [summary.base_exposure.get(metric), summary.exposure.get(metric)]
        )
    return table


def _metrics_table(summary: RunSummary, k: int) -> Table:
    held_out = "goals" if "goals" in summary.counts else "events"
    table = _table(f"Top {k}, held-out {held_out}", *COLUMNS.values(), "Change")
    for metric in TESTED:
        values = [summary.metrics.get(label, {}).get(f"{metric}_at_{k}") for label in COLUMNS]
        _add_metric(table, metric, values)
    return table


def _shelves_table(rows: list[ShelfSummary]) -> Table:
    table = _table(
        "Shelf", "For each", "Lists", "Coverage", "Long tail", "nDCG", "Change", "Baseline's"
    )
    table.caption = "nDCG is on held-out events, and its change counts from the model alone."
    for row in rows:
        exposure = (METRIC_TERMS[x].show(row.figures.exposure.get(x)) for x in ("coverage", "aplt"))
        final, baseline = (
            METRIC_TERMS["ndcg"].show(row.value(x, "ndcg")) for x in (FINAL, row.baseline)
        )
        cost = format_change(row.change[0]) if row.change else ""
        table.add_row(row.name, row.shelf.for_, f"{row.lists:,}", *exposure, final, cost, baseline)
    return table
