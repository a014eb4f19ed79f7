"""`evenhand show` and `evenhand export`: read the published lists, without Spark."""

from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from evenhand.cli.common import ConfigArgument, SetOption, output, parse_date, print_notes, stderr
from evenhand.config.load import load_pipeline
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError, printable
from evenhand.home import pipeline_folder
from evenhand.recommend.shelves import MAIN
from evenhand.storage import Location

if TYPE_CHECKING:
    from evenhand.publish.files import ListFiles
    from evenhand.publish.reading import Row, UserView
    from evenhand.publish.versions import Version


# When several titles match, the error lists so many of them.
MOST_MATCHES = 10

DateOption = Annotated[
    str | None,
    typer.Option(
        "--date", metavar="YYYY-MM-DD", help="Use the lists of this date, and not the live ones."
    ),
]
ShelfOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this shelf, and not the main list.")
]


def show(
    config: ConfigArgument,
    key: Annotated[
        str | None,
        typer.Argument(
            metavar="USER",
            help="The user's id, as the log writes it. With `--shelf`, it is whatever that shelf "
            "has lists for: a user, an item's id, or a value such as a category.",
        ),
    ] = None,
    item: Annotated[
        str | None,
        typer.Option(metavar="ID_OR_TITLE", help="Show an item, by its id or words of its title."),
    ] = None,
    shelf: ShelfOption = None,
    date: DateOption = None,
    overrides: SetOption = None,
) -> None:
    """Show a user's history and lists, or an item's exposure and shelves.

    For a user, it prints their latest events, their list before and after re-ranking, and their
    other shelves. An unknown user gets the list for visitors. For an item, it prints how many lists
    hold it, and the shelves that are for items.
    """
    if (wanted := item or key) is None or (item and key):
        raise InputError("Give either a user's id, or --item and an item's id or title.")
    pipeline = load_pipeline(config, overrides or ())
    version = _published_version(pipeline, date)
    if shelf:
        _require_shelf(version, shelf)
        _show_shelf(version, shelf, _find_item(version, item)["item"] if item else wanted)
    elif item:
        _show_item(version, item)
    else:
        _show_user(pipeline, version, wanted)


def _show_user(pipeline: Pipeline, version: "Version", user: str) -> None:
    from evenhand.publish.reading import look_up_user, similar_user_ids

    view = look_up_user(version.files, user)
    who = printable(user)
    if view.events is None:
        output.print(f"User {who} is unknown on {version.date}, and gets the list for visitors.")
        if similar := similar_user_ids(version.files, user):
            output.print(
                f"Did you mean {printable(' or '.join(similar))}? Ids are compared as text."
            )
    elif not view.events:
        output.print(f"User {who} is in the users file, and has no events up to {version.date}.")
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
    _show_shelves(version, "user", user)


def _find_item(version: "Version", text: str) -> "Row":
    """Returns the one item that has this id or title, and otherwise raises with the choices."""
    from evenhand.publish.reading import find_items

    matches = find_items(version.files, text)
    if not matches:
        raise InputError(
            f"Item {printable(text)} is unknown on {version.date}: no item has that id, or those "
            "words in its title. Ids are compared as text."
        )
    rows: list[Row] = matches[:MOST_MATCHES].to_pylist()
    if len(matches) > 1:
        more = ["…"] if len(matches) > MOST_MATCHES else []
        raise InputError(
            f"{len(matches):,} titles match {printable(text)}. Give the id of the one that you "
            f"mean: {'; '.join([*map(_describe, rows), *more])}"
        )
    return rows[0]


def _show_item(version: "Version", text: str) -> None:
    from evenhand.publish.reading import item_exposure, share_of_events

    row = _find_item(version, text)
    item = row["item"]
    output.print(f"Item {_describe(row)}{', long tail' if row['tail'] else ''}, on {version.date}.")
    if (share := share_of_events(version.files, item)) is not None:
        output.print(f"It has {share:.3%} of the events.")
    for exposure in item_exposure(version.files, item):
        where = "main lists" if exposure.shelf == MAIN else f"lists of the shelf {exposure.shelf}"
        rank = f", at rank {exposure.mean_rank:.1f} on average" if exposure.holding else ""
        output.print(f"It is on {exposure.holding:,} of the {exposure.lists:,} {where}{rank}.")
    _show_shelves(version, "for_item", item)


def _show_shelves(version: "Version", column: str, key: str) -> None:
    """Shows the key's list on each named shelf whose lists are looked up by this column."""
    for name, files in version.files.all_lists().items():
        if name != MAIN and files.schema().names[0] == column:
            output.print()
            _show_shelf(version, name, key)


def _show_shelf(version: "Version", name: str, key: str) -> None:
    from evenhand.publish.reading import read_list

    if not (rows := read_list(version.files, name, key)):
        output.print(f"Shelf {name} has no list for {printable(key)}.")
        return
    columns = Column("#", justify="right"), Column(f"Shelf {name}", overflow="fold"), Column("")
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(str(row["rank"]), _describe(row), _remarks(row, {row["item"]: row["rank"]}))
    output.print(table)


def _lists_table(view: "UserView") -> Table:
    before = {row["item"]: rank for rank, row in enumerate(view.base, 1)}
    columns = ["Before re-ranking"] if view.base else []
    table = Table(
        Column("#", justify="right"),
        *(Column(name, overflow="fold") for name in [*columns, "Published"]),
        Column("", no_wrap=not any(row["because"] for row in view.published)),
        box=None,
    )
    for rank, (old, new) in enumerate(zip_longest(view.base, view.published), 1):
        cells = [_describe(row) if row else "" for row in ([old, new] if view.base else [new])]
        table.add_row(str(rank), *cells, _remarks(new, before) if new else "")
    return table


def _remarks(row: "Row", before: dict[str, int]) -> str:
    """Says how an entry got its place. `before` has each item's rank before re-ranking."""
    if row["source"] != "model":
        sources = {"pin": "pinned", "new": "new item", "guarantee": "for a guarantee"}
        move = sources.get(row["source"], row["source"])
    elif row["item"] not in before:
        move = "new"
    else:
        gain = before[row["item"]] - row["rank"]
        move = f"{'up' if gain > 0 else 'down'} {abs(gain)}" if gain else ""
    because = row["because"]
    is_repeat = because and because["item"] == row["item"]
    reason = because and ("had before" if is_repeat else f"because of {_describe(because)}")
    return ", ".join(filter(None, [move, row["tail"] and "long tail", reason]))


def _describe(row: "Row") -> str:
    return printable(f"{row['title']} ({row['item']})" if row["title"] else str(row["item"]))


def export(
    config: ConfigArgument,
    to: Annotated[str, typer.Option(metavar="FILE", help="A .csv, .parquet or .jsonl file.")],
    shelf: ShelfOption = None,
    date: DateOption = None,
    visitors: Annotated[
        bool,
        typer.Option("--visitors", help="Write the one list for people who are not in the log."),
    ] = False,
    overrides: SetOption = None,
) -> None:
    """Write the live lists, or those of a date, to a file.

    It has a row for each recommendation, with `user`, `item`, `rank` (from 1), `score` and
    `source`, and `because` if the pipeline gives reasons. On a shelf that is not for users, the
    first column is named for what it is for, such as `for_item`. In CSV, an id that a spreadsheet
    would run as a formula gets an apostrophe in front.
    """
    pipeline = load_pipeline(config, overrides or ())
    version = _published_version(pipeline, date)
    from evenhand.publish.reading import export as write_rows

    destination = Location.of(to)
    _check_destination(pipeline, destination)
    files = _require_shelf(version, shelf) if shelf else version.files
    if not visitors:
        notes = write_rows(files.batches(), files.schema(), destination)
    elif files.visitors.exists():
        table = files.visitors.read_table()
        notes = write_rows(table.to_batches(), table.schema, destination)
    else:
        raise InputError(f"The shelf {shelf} is not for users, so it has no list for visitors.")
    print_notes(notes)
    stderr.print(f"Wrote the lists of {version.date} to {destination}.")


def _published_version(pipeline: Pipeline, date: str | None) -> "Version":
    """Returns the live version, or else the one that is published for the value of `--date`."""
    day = parse_date(date)
    from evenhand.publish.versions import VersionStore

    return VersionStore(pipeline_folder(pipeline.name)).require_published(day)


def _require_shelf(version: "Version", name: str) -> "ListFiles":
    shelves = version.files.all_lists()
    if name not in shelves:
        others = ", ".join(other for other in shelves if other != MAIN) or "none"
        raise InputError(f"The lists of {version.date} have no shelf {name}; they have {others}.")
    return shelves[name]


def _check_destination(pipeline: Pipeline, destination: Location) -> None:
    """Raises if exporting there would overwrite a log, or feed the lists into the next run."""
    for path in filter(None, (origin.path for origin in pipeline.origins)):
        pattern = destination.of(path).address
        matches = fnmatchcase(destination.address, pattern) and (
            "**" in pattern or pattern.count("/") == destination.address.count("/")
        )
        if matches or pattern in (destination.address, destination.parent.address):
            raise InputError(
                f"{destination} is among this pipeline's inputs; export somewhere else."
            )
