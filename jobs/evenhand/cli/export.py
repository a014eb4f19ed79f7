"""`evenhand export`: the published lists, read without Spark."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

import typer

from evenhand.cli.console import (
    ConfigArgument,
    DateOption,
    SetOption,
    errors,
    parse_date,
    print_notes,
)
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError

if TYPE_CHECKING:
    from evenhand.publish.files import ListFiles
    from evenhand.publish.versions import Version
    from evenhand.storage import Location

ShelfOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A shelf, in place of the main list.")
]


def export(
    config: ConfigArgument,
    to: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .parquet or .jsonl file.")],
    shelf: ShelfOption = None,
    date: DateOption = None,
    visitors: Annotated[
        bool, typer.Option("--visitors", help="Write the list for unknown visitors instead.")
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Write the live lists, or those of a date, to a file."""
    pipeline = load_pipeline(config, overrides or ())
    version = published_version(pipeline, date)
    from evenhand.publish import export as formats
    from evenhand.storage import Location

    target = Location.of(to)
    _refuse_inputs(pipeline, target)
    files = require_shelf(version, shelf) if shelf else version.files
    if not visitors:
        notes = formats.export(files.batches(), files.schema(), target)
    elif files.visitors.exists():
        table = files.visitors.read_table()
        notes = formats.export(table.to_batches(), table.schema, target)
    else:
        raise InputError(f"The shelf {shelf} is not for users, so it has no list for visitors.")
    print_notes(notes)
    errors.print(f"Wrote the lists of {version.date} to {target}.")


def published_version(pipeline: Pipeline, date: str | None) -> "Version":
    """The live version, or the one that stands for the date."""
    day = parse_date(date)
    from evenhand.home import pipeline_folder
    from evenhand.publish.versions import VersionStore

    return VersionStore(pipeline_folder(pipeline)).require_published(day)


def require_shelf(version: "Version", name: str) -> "ListFiles":
    found = version.files.all_lists()
    if name not in found:
        others = ", ".join(filter(None, found)) or "none"
        raise InputError(f"The lists of {version.date} have no shelf {name}; they have {others}.")
    return found[name]


def _refuse_inputs(pipeline: Pipeline, target: "Location") -> None:
    """Raises if exporting there would overwrite a log, or feed the lists into the next run."""
    for path in filter(None, (origin.path for origin in pipeline.origins)):
        pattern = target.of(path).address
        matches = fnmatchcase(target.address, pattern) and (
            "**" in pattern or pattern.count("/") == target.address.count("/")
        )
        if matches or pattern in (target.address, target.parent.address):
            raise InputError(f"{target} is among this pipeline's inputs; export somewhere else.")
