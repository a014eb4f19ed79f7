"""`evenhand audit`: the metrics and the report for anyone's lists.

`evenhand rerank`: the re-rankers for anyone's scored candidates.

What the commands that work on a team's own files share.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from evenhand import limits
from evenhand.cli.common import errors, output, print_notes
from evenhand.config.load import parse_yaml, validated
from evenhand.dataset.settings import Popularity
from evenhand.errors import InputError
from evenhand.ingest.settings import Origin, SourceSettings
from evenhand.models.base import Model
from evenhand.own_code import code_beside
from evenhand.recommend.recipe import RerankSettings
from evenhand.report.wording import METRIC_TERMS
from evenhand.spark.settings import SparkSettings
from evenhand.spark.versions import Library

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from evenhand.api import Audit
    from evenhand.api.files import Files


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


def _as_json(result: Audit, report: Path) -> dict[str, object]:
    evaluation = result.evaluation
    return {
        "counts": result.report.quality.counts,
        "metrics": {name: evaluation.logged(name) for name in evaluation.metrics},
        "warnings": result.warnings,
        "report": str(report.absolute()),
    }


def _print(result: Audit, report: Path) -> None:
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


STEP_HELP = "As in a pipeline file: '{type: prices, eta: 0.03}'. Repeat it for a chain."


def rerank(
    candidates: Annotated[str, typer.Argument(help="A file of user, item and score.")],
    train: Annotated[str, typer.Option(metavar="LOG", help="The events that the model saw.")],
    to: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .parquet or .jsonl file.")],
    steps: Annotated[list[str] | None, typer.Option("--step", help=STEP_HELP)] = None,
    k: Annotated[int, typer.Option("--k", help="List length.")] = 10,
    validation: Annotated[
        str | None, typer.Option(metavar="LOG", help="Held-out events, for max_ndcg_loss.")
    ] = None,
    items: ItemsOption = None,
    head_share: Annotated[float, typer.Option(help="The items that are not long tail.")] = 0.2,
    columns: ColumnOption = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Re-rank anyone's scored candidates, and write each user's top k."""
    chain = [_parse_step(step) for step in steps] if steps else Model.default_chain
    with code_beside(Path.cwd()):
        asked = validated(
            RerankSettings, {"steps": chain, "k": k, "head_share": head_share}, "rerank"
        )
    if not validation and any(step.has_budget() for step in asked.steps):
        raise InputError("max_ndcg_loss needs --validation, a log of events held out from --train.")
    if not items and any(step.needs().columns for step in asked.steps):
        raise InputError("A step with `column` needs --items, the file that has that column.")
    inputs = [candidates, train, validation, items]
    _check_target(to, inputs)
    ranks = any("pagerank" in step.needs().signals for step in asked.steps)
    files = open_files("rerank", inputs, columns, time_format, ["graphframes"] if ranks else [])
    from evenhand import api

    result = api.rerank(
        files.lists(candidates),
        files.events(train),
        asked.steps,
        k=k,
        items=files.items(items) if items else None,
        validation=files.events(validation) if validation else None,
        head_share=head_share,
    )
    notes = _write(result.lists, to)
    if result.budget and not result.budget.warnings:
        errors.print(result.budget.sentence())
    print_notes([*result.warnings, *notes])
    errors.print(f"Wrote the lists to {to}.")


def _parse_step(step: str) -> Any:
    try:
        parsed = parse_yaml(step, "--step")
    except InputError:
        parsed = None
    if not (isinstance(parsed, dict) and "type" in parsed):
        raise InputError(f"--step {step} is not of the form '{{type: eqnet, lambda: 10}}'.")
    return parsed


def _check_target(to: str, inputs: list[str | None]) -> None:
    from evenhand.publish.export import WRITERS

    if Path(to).suffix.lower() not in WRITERS:
        raise InputError(f"--to {to} must end in .csv, .parquet or .jsonl.")
    target = Path(to).resolve()
    for path in (Path(path).resolve() for path in inputs if path):
        if target.is_relative_to(path) or target.match(str(path)):
            raise InputError(f"--to {to} is among the input files; name another.")


def _write(lists: DataFrame, to: str) -> list[str]:
    """Streams the executors' parts of the lists into one file, and returns `export`'s notes."""
    from pyarrow import dataset
    from pyspark.sql import functions as F

    from evenhand.home import evenhand_home
    from evenhand.pipeline.run import new_run_id
    from evenhand.publish.export import export
    from evenhand.spark.blocks import arrow_schema
    from evenhand.spark.parquet import write_parquet
    from evenhand.storage import Location

    parts, schema = evenhand_home() / f".rerank-{new_run_id()}", arrow_schema(lists.schema)
    try:
        write_parquet(lists.orderBy(F.length("user"), "user", "rank"), parts)
        table = dataset.dataset(parts.path, schema, filesystem=parts.file_system)
        return export(table.to_batches(), schema, Location.of(to))
    finally:
        parts.delete()


ROLES = ("user", "item", "time", "rank", "score", "title", "category", "lat", "lon")

ItemsOption = Annotated[
    str | None, typer.Option("--items", metavar="FILE", help="Titles, categories and coordinates.")
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="Name a column, as in user=CustomerID."),
]
TimeFormatOption = Annotated[
    str | None, typer.Option("--time-format", help="Such as day_first, where times are ambiguous.")
]


def open_files(
    command: str,
    paths: Sequence[str | None],
    columns: list[str] | None,
    time_format: str | None,
    libraries: Collection[Library] = (),
) -> Files:
    """Checks what it can of the arguments. Spark starts when it is first needed."""
    named = {}
    for column in columns or []:
        role, _, named[role] = column.partition("=")
        if role not in ROLES or not named[role]:
            raise InputError(f"--column {column} is not ROLE=NAME with one of {', '.join(ROLES)}.")
    from evenhand.ingest.sources.table_names import origin_settings

    given = (origin_settings(path) | {"time_format": time_format} for path in paths if path)
    origins = [validated(SourceSettings, settings, f"evenhand {command}") for settings in given]
    from evenhand.api.files import Files

    files = Files(lambda: spark_for_command(command, origins, libraries), named, time_format)
    files.check(list(filter(None, paths)))
    return files


def spark_for_command(
    command: str, origins: Sequence[Origin], libraries: Collection[Library] = ()
) -> SparkSession:
    """A session that can read those origins."""
    from evenhand.home import create_home
    from evenhand.ingest.sources.table_names import libraries_of
    from evenhand.spark.session import start_spark

    needed = {*libraries, *(each for origin in origins for each in libraries_of(origin, {}))}
    log = create_home() / f"{command}.log"
    return start_spark(f"evenhand {command}", SparkSettings(), log, needed)
