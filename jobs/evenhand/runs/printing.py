"""What a run prints when it ends, on the command line and in Airflow's logs."""

import io
import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evenhand.config.pipeline import Pipeline
from evenhand.report.glossary import TERMS
from evenhand.report.shelves import ShelfRow
from evenhand.runs.results import Chained, Ingested, Published, Summary

HEADLINES = {
    "ndcg": ("Accuracy (nDCG)", ".4f"),
    "recall": ("Recall", ".4f"),
    "arp": ("Mean popularity (ARP)", ",.1f"),
    "aplt": ("Long-tail share (APLT)", ".1%"),
    "coverage": ("Catalogue coverage", ".1%"),
    "gini": ("Gini (0 is even)", ".3f"),
    "distu": ("Distance from user, km", ",.1f"),
}
COLUMNS = {"popular": "Popular", "trending": "Trending", "base": "Base", "final": "Re-ranked"}


def print_summary(
    summary: Summary, pipeline: Pipeline, config: Path, output: Console, errors: Console
) -> None:
    """Prints the counts, the metrics, the verdict and where things are. Notes go to `errors`."""
    counts, date = summary.counts, summary.get(Ingested).date
    output.print(
        f"\n{pipeline.name}, {date}: {counts_line(summary)} "
        f"({counts['filtered']:,} rows filtered, {counts['rejected']:,} rejected, "
        f"{_counted(summary, 'duplicate')})",
        style="bold",
    )
    if recognised := summary.get(Ingested).recognised:
        output.print(f"Recognised {'; '.join(recognised)}.")
    if "final" in summary.metrics:
        output.print(_metrics_table(summary, pipeline.k))
    if pipeline.shelves:
        output.print(_shelves_table(summary.shelf_rows(pipeline, date)))
    budget = summary.get(Chained).budget
    if budget and budget.sentence() not in summary.warnings:
        output.print(budget.sentence())
    for warning in summary.warnings:
        errors.print(f"Note: {warning}", style="yellow")
    if (outcome := summary.find(Published)) is None:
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


def summary_text(summary: Summary, pipeline: Pipeline, config: Path) -> str:
    """What `print_summary` prints, as plain text for a log."""
    text = io.StringIO()
    plain = Console(
        file=text, width=100, color_system=None, markup=False, emoji=False, soft_wrap=True
    )
    print_summary(summary, pipeline, config, plain, plain)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def counts_line(summary: Summary) -> str:
    return ", ".join(_counted(summary, noun) for noun in ("event", "user", "item"))


def exposure_line(summary: Summary) -> str:
    """One short sentence on the exposure of the run's main lists. It is empty without any lists."""
    if "aplt" not in summary.exposure:
        return ""
    coverage, tail_share = (TERMS[x].show(summary.exposure[x]) for x in ("coverage", "aplt"))
    return f"The lists cover {coverage} of the catalogue; the long tail has {tail_share} of a list."


def metrics_line(summary: Summary, k: int) -> str:
    """Accuracy and coverage, before and after re-ranking. It is empty if nothing was measured."""
    parts = []
    for name in ("ndcg", "coverage"):
        title, style = HEADLINES[name]
        base, final = (
            summary.metrics.get(label, {}).get(f"{name}_at_{k}") for label in ("base", "final")
        )
        if base is not None and final is not None:
            parts.append(f"{title} {base:{style}} → {final:{style}}")
    return "; ".join(parts)


def _counted(summary: Summary, noun: str) -> str:
    number = summary.counts[f"{noun}s"]
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _metrics_table(summary: Summary, k: int) -> Table:
    headers = (Column(name, justify="right") for name in (*COLUMNS.values(), "Change"))
    table = Table(
        f"Top {k}, on held-out events", *headers, box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for name, (title, style) in HEADLINES.items():
        values = [summary.metrics.get(label, {}).get(f"{name}_at_{k}") for label in COLUMNS]
        base, final = values[-2:]
        if base is not None and final is not None:
            cells = ("" if value is None else format(value, style) for value in values)
            points = f"{100 * (final - base):+.1f} pts"
            change = points if style.endswith("%") else f"{final / base - 1:+.1%}" if base else ""
            table.add_row(title, *cells, change)
    return table


def _shelves_table(rows: list[ShelfRow]) -> Table:
    names = ("Lists", "nDCG", "Baseline's", "Coverage", "Long tail")
    headers = (Column(name, justify="right") for name in names)
    table = Table("Shelf", "For each", *headers, box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        shown = [
            ("final", "ndcg"),
            (row.baseline, "ndcg"),
            ("final", "coverage"),
            ("final", "aplt"),
        ]
        cells = (TERMS[metric].show(row.value(label, metric)) for label, metric in shown)
        table.add_row(row.name, row.shelf.for_, f"{row.figures.counts['lists_served']:,}", *cells)
    return table
