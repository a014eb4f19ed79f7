"""What commands share: their consoles and their common arguments."""

import datetime as dt
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from evenhand.errors import InputError

# Markup and emoji are off, so that users' ids and titles stay text.
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in k=20."),
]
DateOption = Annotated[str | None, typer.Option("--date", metavar="YYYY-MM-DD", help="The day.")]


def parse_date(text: str | None) -> dt.date | None:
    try:
        return dt.date.fromisoformat(text) if text else None
    except ValueError:
        raise InputError(f"--date {text} is not a date such as 2011-12-09.") from None


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        errors.print(f"Note: {note}", style="yellow")
