"""`export` and `show`: the published lists, read without Spark."""

from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from evenhand.cli.console import ConfigArgument, DateOption, SetOption, errors, output, parse_date
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError

if TYPE_CHECKING:
    from evenhand.storage import Location
    from evenhand.store.lookup import Row, UserView
    from evenhand.store.versions import Version


def export(
    config: ConfigArgument,
    to: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .parquet or .jsonl file.")],
    date: DateOption = None,
    visitors: Annotated[
        bool, typer.Option("--visitors", help="Write the list for unknown visitors instead.")
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Write the live lists, or those of a date, to a file."""
    pipeline = load_pipeline(config, overrides or ())
    version = _version(pipeline, date)
    from evenhand.storage import Location
    from evenhand.store import export as formats
    from evenhand.store.files import LISTS

    target = Location.of(to)
    _refuse_inputs(pipeline, target)
    if visitors:
        table = version.files.visitors.read_table()
        formats.export(table.to_batches(), table.schema, target)
    else:
        formats.export(version.files.batches(), LISTS, target)
    errors.print(f"Wrote the lists of {version.date} to {target}.")


def show(
    config: ConfigArgument,
    user: Annotated[str, typer.Argument(metavar="USER", help="The id, as the log writes it.")],
    date: DateOption = None,
    overrides: SetOption = None,
) -> None:
    """Show a user's history, and their list before and after re-ranking."""
    pipeline = load_pipeline(config, overrides or ())
    version = _version(pipeline, date)
    from evenhand.store.lookup import look_up, near_ids

    view = look_up(version.files, user)
    who = _printable(user)
    if view.events is None:
        output.print(f"User {who} is unknown on {version.date}, and gets the list for visitors.")
        if near := near_ids(version.files, user):
            output.print(f"Did you mean {_printable(' or '.join(near))}? Ids are compared as text.")
    else:
        has_times = pipeline.source.has_times
        which = "The latest" if has_times else "Among them"
        output.print(f"User {who} has {view.events:,} events up to {version.date}. {which}:")
        for event in view.recent:
            time = f"{event['time'].astimezone(pipeline.zone):%Y-%m-%d %H:%M}  "
            output.print(f"  {time if has_times else ''}{_describe(event)}")
    output.print()
    if view.published:
        output.print(_lists_table(view))
    else:
        output.print("The rules leave nothing to recommend.")


def _version(pipeline: Pipeline, date: str | None) -> "Version":
    day = parse_date(date)
    from evenhand.home import pipeline_folder
    from evenhand.store.versions import Store

    return Store(pipeline_folder(pipeline)).require(day)


def _refuse_inputs(pipeline: Pipeline, target: "Location") -> None:
    """Exporting there would overwrite a log, or feed the lists into the next run."""
    for path in (pipeline.source.path, *([pipeline.items.path] if pipeline.items else [])):
        pattern = target.of(path).address
        matches = fnmatchcase(target.address, pattern) and (
            "**" in pattern or pattern.count("/") == target.address.count("/")
        )
        if matches or pattern in (target.address, target.parent.address):
            raise InputError(f"{target} is among this pipeline's inputs; export somewhere else.")


def _lists_table(view: "UserView") -> Table:
    before = {row["item"]: rank for rank, row in enumerate(view.base, 1)}
    columns = ["Before re-ranking"] if view.base else []
    table = Table(
        Column("#", justify="right"),
        *(Column(name, overflow="fold") for name in [*columns, "Published"]),
        Column("", no_wrap=True),
        box=None,
    )
    for rank, (old, new) in enumerate(zip_longest(view.base, view.published), 1):
        cells = [_describe(row) if row else "" for row in ([old, new] if view.base else [new])]
        table.add_row(str(rank), *cells, _remarks(new, before) if new else "")
    return table


def _remarks(row: "Row", before: dict[str, int]) -> str:
    if row["source"] != "model":
        move = row["source"]
    elif row["item"] not in before:
        move = "new"
    else:
        gain = before[row["item"]] - row["rank"]
        move = f"{'up' if gain > 0 else 'down'} {abs(gain)}" if gain else ""
    return ", ".join(filter(None, [move, row["tail"] and "long tail"]))


def _describe(row: "Row") -> str:
    return _printable(f"{row['title']} ({row['item']})" if row["title"] else str(row["item"]))


def _printable(text: str) -> str:
    """A title must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
