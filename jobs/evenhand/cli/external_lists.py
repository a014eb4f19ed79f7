"""`evenhand audit` and `evenhand rerank`: the API's functions of those names, on files."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from evenhand import limits
from evenhand.cli.common import output, print_notes, spark_for_command, stderr
from evenhand.config.load import parse_yaml
from evenhand.dataset.settings import Popularity
from evenhand.errors import InputError
from evenhand.home import evenhand_home
from evenhand.ingest.settings import SourceSettings
from evenhand.metrics.list_stats import POPULAR, SKYLINE
from evenhand.models.base import Model
from evenhand.own_code import searching_folder
from evenhand.recommend.recipe import RerankSettings
from evenhand.report.wording import METRIC_TERMS
from evenhand.settings import validated
from evenhand.spark.installation import Library
from evenhand.storage import Location

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from evenhand.api import AuditResult
    from evenhand.cli.external_inputs import ExternalInputs


PRINTED_METRICS = ("ndcg", "recall", "arp", "aplt", "coverage", "gini")
ROLES = ("user", "item", "time", "rank", "score", "title", "category", "lat", "lon")

TrainOption = Annotated[
    str,
    typer.Option(
        metavar="LOG", help="The events that the model learnt from: user, item and perhaps time."
    ),
]
HeadShareOption = Annotated[
    float, typer.Option(help="The share of the items, the most popular, that is not long tail.")
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Name a column in each file that has it, as in user=CustomerID. Repeat it for more. "
        f"The roles are {', '.join(ROLES)}. Other columns are recognised.",
    ),
]
TimeFormatOption = Annotated[
    str | None,
    typer.Option(
        "--time-format",
        help="How times are written, where that is ambiguous. It takes the values of "
        "`source.time_format`, such as `day_first`.",
    ),
]


def audit(
    lists: Annotated[
        list[str],
        typer.Argument(
            help="Files of user, item, and rank (lowest first) or score (highest first). Several "
            "are compared with the first, and a single one with the most popular items."
        ),
    ],
    train: TrainOption,
    test: Annotated[
        str, typer.Option(metavar="LOG", help="The events that were held out from the model.")
    ],
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The items, with any of title, category, lat and lon."),
    ] = None,
    k: Annotated[
        int, typer.Option("--k", min=1, max=limits.MAX_K, help="How many places of a list count.")
    ] = 10,
    head_share: HeadShareOption = 0.2,
    repeats: Annotated[
        bool, typer.Option("--repeats", help="An item that the user has in training can be a hit.")
    ] = False,
    columns: ColumnOption = None,
    time_format: TimeFormatOption = None,
    report: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to write the HTML report.")
    ] = Path("audit.html"),
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print one JSON object, with counts, metrics, warnings and report."
        ),
    ] = False,
) -> None:
    """Measure the accuracy and the bias of any model's lists, and write a report.

    Each input is a file, folder, glob or table, in UTF-8 and in any format of a log. A rank may be
    called rank, position or pos, and a score may be called score, prediction, relevance or rating.
    The split is your own, so every event in it counts, whatever its type.
    """
    validated(Popularity, {"head_share": head_share}, "--head-share")
    if report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} must end in .html.")
    files = _open_files("audit", [*lists, train, test, items], columns, time_format)
    from evenhand import api

    result = api.audit(
        {name: files.lists(path) for name, path in _by_name(lists).items()},
        files.events(train),
        files.events(test),
        k=k,
        items=files.items(items) if items else None,
        head_share=head_share,
        repeats=repeats,
    )
    result.write_report(report)
    if as_json:
        print(json.dumps(_audit_json(result, report), indent=2))
    else:
        _print_audit(result, report)


def _by_name(paths: list[str]) -> dict[str, str]:
    """Names each path by its file, or in full where that name is not unique or is a baseline's."""
    names = [Path(path).name for path in paths]
    taken = [*names, POPULAR, SKYLINE]
    return {
        name if taken.count(name) == 1 else str(Path(path).absolute()): path
        for name, path in zip(names, paths, strict=True)
    }


def _audit_json(result: "AuditResult", report: Path) -> dict[str, object]:
    evaluation = result.evaluation
    return {
        "counts": result.report.quality.counts,
        "metrics": {name: evaluation.flat_metrics(name) for name in evaluation.metrics},
        "warnings": result.warnings,
        "report": str(report.absolute()),
    }


def _print_audit(result: "AuditResult", report: Path) -> None:
    names = Column(f"Top {result.evaluation.k}", overflow="fold")
    headers = (Column(METRIC_TERMS[metric].name, justify="right") for metric in PRINTED_METRICS)
    table = Table(names, *headers, box=box.SIMPLE_HEAD)
    for name, metrics in result.evaluation.metrics.items():
        cells = (METRIC_TERMS[metric].show(metrics.get(metric)) for metric in PRINTED_METRICS)
        table.add_row(name, *cells)
    output.print(result.summary)
    output.print(table)
    print_notes(result.warnings)
    output.print(f"Report: {report}")


def rerank(
    candidates: Annotated[str, typer.Argument(help="A file of user, item and score.")],
    train: TrainOption,
    to: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="Where to write user, item, rank and score: a .csv, .parquet or .jsonl file.",
        ),
    ],
    steps: Annotated[
        list[str] | None,
        typer.Option(
            "--step",
            help="A re-ranker as in a pipeline file, such as `{type: prices, eta: 0.03}`. Repeat "
            "it for a chain. By default it is the chain of a pipeline file that names none.",
        ),
    ] = None,
    k: Annotated[int, typer.Option("--k", help="The length of a list.")] = 10,
    validation: Annotated[
        str | None,
        typer.Option(
            metavar="LOG",
            help="Events that neither `--train` nor the model has seen, on which a step's "
            "`max_ndcg_loss` is measured.",
        ),
    ] = None,
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The items, with the `column` that a step groups by."),
    ] = None,
    head_share: HeadShareOption = 0.2,
    columns: ColumnOption = None,
    time_format: TimeFormatOption = None,
) -> None:
    """Re-rank any model's scored candidates, and write each user's top k.

    The inputs are read as for `evenhand audit`. Nothing is filled in: the lists hold only the
    candidates, less any padding. A step that trains a model, such as `by_model`, is not available.
    """
    chain = [_parse_step(step) for step in steps] if steps else Model.default_chain
    with searching_folder(Path.cwd()):
        settings = {"steps": chain, "k": k, "head_share": head_share}
        rerankers = validated(RerankSettings, settings, "rerank").steps
    if not validation and any(step.has_budget() for step in rerankers):
        raise InputError("max_ndcg_loss needs --validation, a log of events held out from --train.")
    if not items and any(step.needs().columns for step in rerankers):
        raise InputError("A step with `column` needs --items, the file that has that column.")
    inputs = [candidates, train, validation, items]
    _check_destination(to, inputs)
    uses_pagerank = any("pagerank" in step.needs().signals for step in rerankers)
    libraries: list[Library] = ["graphframes"] if uses_pagerank else []
    files = _open_files("rerank", inputs, columns, time_format, libraries)
    from evenhand import api

    result = api.rerank(
        files.lists(candidates),
        files.events(train),
        rerankers,
        k=k,
        items=files.items(items) if items else None,
        validation=files.events(validation) if validation else None,
        head_share=head_share,
    )
    notes = _write_lists(result.lists, to)
    if result.budget and not result.budget.warnings:
        stderr.print(result.budget.sentence())
    print_notes([*result.warnings, *notes])
    stderr.print(f"Wrote the lists to {to}.")


def _parse_step(step: str) -> Any:
    try:
        parsed = parse_yaml(step, "--step")
    except InputError:
        parsed = None
    if not (isinstance(parsed, dict) and "type" in parsed):
        raise InputError(f"--step {step} is not of the form '{{type: eqnet, lambda: 10}}'.")
    return parsed


def _check_destination(to: str, inputs: list[str | None]) -> None:
    """Raises if the lists cannot be written there, or would overwrite or join an input."""
    from evenhand.publish.reading import WRITERS

    if Path(to).suffix.lower() not in WRITERS:
        raise InputError(f"--to {to} must end in .csv, .parquet or .jsonl.")
    destination = Path(to).resolve()
    for path in (Path(path).resolve() for path in inputs if path):
        if destination.is_relative_to(path) or destination.match(str(path)):
            raise InputError(f"--to {to} is among the input files; name another.")


def _write_lists(lists: "DataFrame", to: str) -> list[str]:
    """Streams the executors' parts of the lists into one file, and returns `export`'s notes."""
    from pyarrow import dataset
    from pyspark.sql import functions as F

    from evenhand.pipeline.run import new_run_id
    from evenhand.publish.reading import export
    from evenhand.spark.blocks import arrow_schema
    from evenhand.spark.parquet import write_in_jvm

    parts, schema = evenhand_home() / f".rerank-{new_run_id()}", arrow_schema(lists.schema)
    try:
        write_in_jvm(lists.orderBy(F.length("user"), "user", "rank"), parts)
        table = dataset.dataset(parts.path, schema, filesystem=parts.file_system)
        return export(table.to_batches(), schema, Location.of(to))
    finally:
        parts.delete()


def _open_files(
    command: str,
    paths: Sequence[str | None],
    columns: list[str] | None,
    time_format: str | None,
    libraries: Collection[Library] = (),
) -> "ExternalInputs":
    """Checks the paths and the options about columns. Spark starts when it is first needed."""
    named_columns = {}
    for column in columns or []:
        role, _, name = column.partition("=")
        if role not in ROLES or not name:
            raise InputError(f"--column {column} is not ROLE=NAME with one of {', '.join(ROLES)}.")
        named_columns[role] = name
    from evenhand.cli.external_inputs import ExternalInputs
    from evenhand.ingest.sources.origins import origin_settings

    settings = (origin_settings(path) | {"time_format": time_format} for path in paths if path)
    origins = [validated(SourceSettings, each, f"evenhand {command}") for each in settings]
    files = ExternalInputs(
        lambda: spark_for_command(command, origins, libraries), named_columns, time_format
    )
    files.check(list(filter(None, paths)))
    return files
