"""`evenhand audit`: the metrics and the report for anyone's lists."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from evenhand import limits
from evenhand.cli.console import output, print_notes
from evenhand.cli.own_files import ColumnOption, ItemsOption, TimeFormatOption, open_files
from evenhand.config.load import validated
from evenhand.dataset.settings import Popularity
from evenhand.errors import InputError
from evenhand.report.glossary import METRIC_TERMS

if TYPE_CHECKING:
    from evenhand.api import Audit

AUDIT_METRICS = ("ndcg", "recall", "arp", "aplt", "coverage", "gini")


def audit(
    lists: Annotated[
        list[str],
        typer.Argument(help="Files of user, item, and rank or score. The first is the baseline."),
    ],
    train: Annotated[str, typer.Option(metavar="LOG", help="The events that the model saw.")],
    test: Annotated[str, typer.Option(metavar="LOG", help="The events held out from it.")],
    items: ItemsOption = None,
    k: Annotated[int, typer.Option("--k", min=1, max=limits.MAX_K, help="List length.")] = 10,
    head_share: Annotated[float, typer.Option(help="The items that are not long tail.")] = 0.2,
    repeats: Annotated[bool, typer.Option("--repeats", help="Seen items can be hits.")] = False,
    columns: ColumnOption = None,
    time_format: TimeFormatOption = None,
    report: Annotated[Path, typer.Option(dir_okay=False, help="The page.")] = Path("audit.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the accuracy and the bias of anyone's lists, and write a report."""
    validated(Popularity, {"head_share": head_share}, "--head-share")
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} must end in .html.")
    files = open_files("audit", [*lists, train, test, items], columns, time_format)
    from evenhand import api

    result = api.audit(
        {name: files.lists(path) for name, path in _named(lists).items()},
        files.events(train),
        files.events(test),
        k=k,
        items=files.items(items) if items else None,
        head_share=head_share,
        repeats=repeats,
    )
    result.write_report(report)
    if as_json:
        print(json.dumps(_as_json(result, report), indent=2))
    else:
        _print(result, report)


def _named(paths: list[str]) -> dict[str, str]:
    """The paths by their file names, or in full where a name is not unique or is a baseline's."""
    names = [Path(path).name for path in paths]
    taken = [*names, "popular", "skyline"]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): path
        for name, path in zip(names, paths, strict=True)
    }


def _as_json(result: "Audit", report: Path) -> dict[str, object]:
    evaluation = result.evaluation
    return {
        "counts": result.report.quality.counts,
        "metrics": {name: evaluation.logged(name) for name in evaluation.metrics},
        "warnings": result.warnings,
        "report": str(report.absolute()),
    }


def _print(result: "Audit", report: Path) -> None:
    headers = (Column(METRIC_TERMS[metric].name, justify="right") for metric in AUDIT_METRICS)
    table = Table(
        Column(f"Top {result.evaluation.k}", overflow="fold"), *headers, box=box.SIMPLE_HEAD
    )
    for name, found in result.evaluation.metrics.items():
        table.add_row(
            name, *(METRIC_TERMS[metric].show(found.get(metric)) for metric in AUDIT_METRICS)
        )
    output.print(result.summary)
    output.print(table)
    print_notes(result.warnings)
    output.print(f"Report: {report}")
