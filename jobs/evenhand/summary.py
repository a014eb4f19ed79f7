"""What a run prints when it ends, on the command line and in Airflow's logs."""

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evenhand.config.pipeline import Pipeline
from evenhand.results import Note

HEADLINES = {
    "ndcg": ("Accuracy (nDCG)", ".4f"),
    "recall": ("Recall", ".4f"),
    "arp": ("Mean popularity (ARP)", ",.1f"),
    "aplt": ("Long-tail share (APLT)", ".1%"),
    "coverage": ("Catalogue coverage", ".1%"),
    "gini": ("Gini (0 is even)", ".3f"),
    "distu": ("Distance from user, km", ",.1f"),
}


def print_summary(
    summary: Note, pipeline: Pipeline, config: Path, output: Console, errors: Console
) -> None:
    """Prints the counts, the metrics, the verdict and where things are. Notes go to `errors`."""
    counts, details = summary.counts, summary.details

    def counted(noun: str) -> str:
        number = counts[f"{noun}s"]
        return f"{number:,} {noun}{'' if number == 1 else 's'}"

    output.print(
        f"\n{pipeline.name}, {details['date']}: {counted('event')}, "
        f"{counted('user')}, {counted('item')} "
        f"({counts['filtered']:,} rows filtered, {counts['rejected']:,} rejected, "
        f"{counted('duplicate')})",
        style="bold",
    )
    if "final" in summary.metrics:
        output.print(_metrics_table(summary, pipeline.k))
    if "budget" in details and details["budget"]["sentence"] not in summary.warnings:
        output.print(details["budget"]["sentence"])
    for warning in summary.warnings:
        errors.print(f"Note: {warning}", style="yellow")
    if "verdict" in details:
        output.print(details["verdict"], style="bold")
    live = details.get("state") == "live"
    if "lists" in details:
        output.print(f"Lists ({'live' if live else 'not live'}): {details['lists']}")
    for label in ("Report", "MLflow"):
        if place := details.get(label.lower()):
            output.print(f"{label}: {place}")
    if live:
        output.print(f"Export them: evenhand export {shlex.quote(str(config))} --to lists.csv")


def _metrics_table(summary: Note, k: int) -> Table:
    headers = (Column(name, justify="right") for name in ("Popular", "Base", "Re-ranked", "Change"))
    table = Table(f"Top {k}, on held-out events", *headers, box=box.SIMPLE_HEAD)
    for name, (title, style) in HEADLINES.items():
        popular, base, final = (
            summary.metrics[label].get(f"{name}_at_{k}") for label in ("popular", "base", "final")
        )
        if base is not None and final is not None:
            cells = (
                "" if value is None else format(value, style) for value in (popular, base, final)
            )
            points = f"{100 * (final - base):+.1f} pts"
            change = points if style.endswith("%") else f"{final / base - 1:+.1%}" if base else ""
            table.add_row(title, *cells, change)
    return table
