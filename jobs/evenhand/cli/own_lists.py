"""`evenhand rerank`: the re-rankers for anyone's scored candidates."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.cli.console import errors, print_notes
from evenhand.cli.own_files import ColumnOption, ItemsOption, TimeFormatOption, open_files
from evenhand.config.load import parse_yaml, validated
from evenhand.config.models import Model
from evenhand.errors import InputError
from evenhand.own_code import code_beside
from evenhand.recommend.recipe import RerankSettings

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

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


def _write(lists: "DataFrame", to: str) -> list[str]:
    """Streams the executors' parts of the lists into one file, and returns `export`'s notes."""
    from pyarrow import dataset
    from pyspark.sql import functions as F

    from evenhand.home import evenhand_home
    from evenhand.pipeline.run import new_run_id
    from evenhand.publish.export import export
    from evenhand.spark.blocks import arrow_schema
    from evenhand.spark.files import write_parquet
    from evenhand.storage import Location

    parts, schema = evenhand_home() / f".rerank-{new_run_id()}", arrow_schema(lists.schema)
    try:
        write_parquet(lists.orderBy(F.length("user"), "user", "rank"), parts)
        table = dataset.dataset(parts.path, schema, filesystem=parts.file_system)
        return export(table.to_batches(), schema, Location.of(to))
    finally:
        parts.delete()
