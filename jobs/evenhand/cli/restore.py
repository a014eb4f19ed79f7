"""`evenhand restore`: brings back the events that a corrected or dropped file took away."""

from typing import Annotated

import typer
from rich.table import Column, Table

from evenhand.cli.console import ConfigArgument, SetOption, output
from evenhand.config.load import load_pipeline


def restore(
    config: ConfigArgument,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Names or patterns. With none, it lists them."),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Leave restored events out again.")] = False,
    overrides: SetOption = None,
) -> None:
    """Bring back the earlier events of log files that were corrected or dropped."""
    pipeline = load_pipeline(config, overrides or ())
    from evenhand.logs.ingesting import history

    if files and not undo:
        for entry in history.restore(pipeline, files):
            output.print(f"{entry.path}: {entry.events:,} earlier events count from the next run.")
        return
    entries = history.undo_restoring(pipeline, files) if files else history.restorable(pipeline)
    if not entries:
        output.print("No earlier copy of a log file is set aside.")
        return
    columns = Column("File", overflow="fold"), Column("Events left out", justify="right")
    table = Table(*columns, "Restorable until (UTC)", box=None)
    for entry in entries:
        table.add_row(entry.path, f"{entry.events:,}", f"{entry.restorable_until:%Y-%m-%d %H:%M}")
    output.print(table)
