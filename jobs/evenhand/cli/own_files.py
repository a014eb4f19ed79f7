"""What the commands that work on a team's own files share."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.config.load import validated
from evenhand.config.origin import Origin
from evenhand.config.pipeline import SparkSettings
from evenhand.errors import InputError
from evenhand.ingest.settings import SourceSettings
from evenhand.spark.versions import Library

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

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
    command: str,
    paths: Sequence[str | None],
    columns: list[str] | None,
    time_format: str | None,
    libraries: Collection[Library] = (),
) -> "Files":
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
) -> "SparkSession":
    """A session that can read those origins."""
    from evenhand.home import create_home
    from evenhand.ingest.sources.table_names import libraries_of
    from evenhand.spark.session import start_spark

    needed = {*libraries, *(each for origin in origins for each in libraries_of(origin, {}))}
    log = create_home() / f"{command}.log"
    return start_spark(f"evenhand {command}", SparkSettings(), log, needed)
