"""What the commands that work on a team's own files share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.config.load import validated
from evenhand.config.pipeline import SparkSettings
from evenhand.config.source import Source
from evenhand.errors import InputError

if TYPE_CHECKING:
    from evenhand.api.files import Files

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
    command: str, paths: Sequence[str | None], columns: list[str] | None, time_format: str | None
) -> "Files":
    """Checks what it can of the arguments, and only then starts Spark."""
    named = {}
    for column in columns or []:
        role, _, named[role] = column.partition("=")
        if role not in ROLES or not named[role]:
            raise InputError(f"--column {column} is not ROLE=NAME with one of {', '.join(ROLES)}.")
    for path in filter(None, paths):
        validated(Source, {"path": path, "time_format": time_format}, f"evenhand {command}")
    from evenhand.api.files import Files, check_files
    from evenhand.home import create_home
    from evenhand.spark.session import start_spark

    check_files(list(filter(None, paths)), named)
    spark = start_spark(f"evenhand {command}", SparkSettings(), create_home() / f"{command}.log")
    return Files(spark, named, time_format)
