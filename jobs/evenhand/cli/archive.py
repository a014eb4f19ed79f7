"""`evenhand drop` and `evenhand restore`: whether the rows that a file no longer holds count."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from evenhand.cli.common import ConfigArgument, SetOption, output
from evenhand.config.load import load_pipeline
from evenhand.home import pipeline_folder

if TYPE_CHECKING:
    from evenhand.ingest.archive.ledger import ArchivedFile

FILES_HELP = "Files' names, ends of their paths or patterns; or an earlier source.path."


def drop(
    config: ConfigArgument,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=FILES_HELP)],
    last: Annotated[
        bool, typer.Option("--last", help="Only the rows that the file's last change took out.")
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Leave out the earlier events of log files that were overwritten or deleted.

    Evenhand keeps the rows that a file no longer holds. Use this if they were wrong. It works as
    soon as the file has changed, and applies to no later change. `evenhand restore` brings the
    rows back within 30 days; after that, the next night deletes them.
    """
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.ingest.archive import commands

    root = pipeline_folder(pipeline.name)
    _print_set_aside(commands.drop(root, pipeline.source, files, only_last=last))
    output.print("Rows that the files still hold go on counting. `evenhand restore` undoes this.")


def restore(
    config: ConfigArgument,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...", help=f"{FILES_HELP} With none, list what is set aside."
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Leave restored events out again.")] = False,
    overrides: SetOption = None,
) -> None:
    """Bring back the earlier events of log files that were replaced or dropped.

    They count from the next run, beside what the files hold now, whatever the settings say.
    """
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.ingest.archive import commands

    root = pipeline_folder(pipeline.name)
    if files and undo:
        _print_set_aside(commands.drop(root, pipeline.source, files, only_restored=True))
    elif files:
        for entry in commands.restore(root, pipeline.source, files):
            output.print(f"{entry.name}: {entry.events:,} earlier events count from the next run.")
    elif entries := commands.restorable(root, pipeline.source):
        _print_set_aside(entries)
    else:
        output.print("No earlier copy of a log file is set aside.")


def _print_set_aside(entries: list["ArchivedFile"]) -> None:
    columns = Column("File", overflow="fold"), Column("Events left out", justify="right")
    table = Table(*columns, "Restorable until (UTC)", box=None)
    for entry in entries:
        until = entry.set_aside and entry.set_aside.until
        # Until a run has compared the two, some of these events may still be in the file.
        count = f"{'up to ' if entry.status == 'present' else ''}{entry.events:,}"
        table.add_row(entry.name, count, f"{until:%Y-%m-%d %H:%M}" if until else "no limit")
    output.print(table)
