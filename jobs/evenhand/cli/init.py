"""`evenhand init`: writes a pipeline file for a log."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.cli.console import output
from evenhand.config.load import validated
from evenhand.config.origin import Origin
from evenhand.config.pipeline import Pipeline
from evenhand.config.source import EventColumns, ItemColumns
from evenhand.errors import InputError

if TYPE_CHECKING:
    from evenhand.logs.proposing.proposal import Proposal
    from evenhand.logs.reading.files import File

# Readers point to settings of the pipeline file. Here there is none yet, but there are flags.
_AS_FLAGS = {
    r"set \w+\.encoding": "add --encoding",
    r"name the columns in `header`": "name the columns with --header A,B,C",
    r"Set items\.columns\.item to": "Give --column items.item=NAME",
}


def init(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG", help="A file, folder, glob or URI; table:NAME; or jdbc:NAME."
        ),
    ],
    to: Annotated[
        Path | None, typer.Option(help="The file to write.", show_default="NAME.yaml")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The pipeline's name.")] = None,
    items: Annotated[
        str | None, typer.Option(help="The file or table that describes the items.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=NAME",
            help="A column's role: user, item, time, value, type, title, basket, or such as "
            "items.title. A time may be in parts (time=date,clock) or absent (time=none).",
        ),
    ] = None,
    time_format: Annotated[
        str | None, typer.Option(help="How times are written, such as day_first.")
    ] = None,
    header: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Column names, if the log has none.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="If the log is not UTF-8.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Look at a log and write a commented pipeline file for it."""
    # In a quoted glob, the shell has left the ~ as it is.
    log = os.path.expanduser(paths[0]) if len(paths) == 1 else _glob_for(paths)  # noqa: PTH111
    names = [own.strip() for own in header.split(",")] if header else None
    from evenhand.logs.warehouse.naming import origin_settings

    source = origin_settings(log)
    source |= {"encoding": encoding, "time_format": time_format, "header": names}
    document = {"name": name or _name_for(source), "source": source}
    if items:
        document["items"] = origin_settings(items) | {"encoding": encoding}
    pipeline = validated(Pipeline, document, "evenhand init")
    columns, item_columns = _named_columns(column or [])
    if time_format and (time_format == "none") != (columns.get("time", time_format) == "none"):
        raise InputError(
            f"--time-format {time_format} contradicts --column time={columns['time']}."
        )
    target = to or Path(f"{pipeline.name}.yaml")
    if target.resolve() == Path(log).resolve():
        raise InputError(f"--to {target} is the log itself; name another file.")
    if target.exists() and not force:
        raise InputError(f"{target} exists already; name another file with --to, or add --force.")

    from evenhand.cli.pipeline_file import pipeline_file
    from evenhand.home import evenhand_home
    from evenhand.logs.proposing.proposal import Answers, proposal_for

    try:
        answers = Answers(columns, pipeline.items, item_columns)
        proposal = proposal_for(
            pipeline.source, answers, evenhand_home(), partial(_fetch, pipeline)
        )
    except InputError as error:
        raise InputError(_with_flags(str(error))) from None
    lines = pipeline_file(pipeline.name, pipeline.source, proposal, target.absolute().parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("\n".join(lines), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for line in _decisions(log, proposal, target):
        output.print(_with_flags(line))


def _fetch(pipeline: Pipeline, origin: Origin, limit: int) -> "File":
    from evenhand.cli.own_files import spark_for_command
    from evenhand.logs.warehouse.snapshots import open_snapshot

    return open_snapshot(spark_for_command("init", pipeline.origins), origin).first_rows(limit)


def _named_columns(options: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """What `--column` says of the log's columns, and of the items file's."""
    of_log: dict[str, str] = {}
    of_items: dict[str, str] = {}
    for option in options:
        role, _, name = map(str.strip, option.partition("="))
        if name and role in EventColumns.model_fields:
            of_log[role] = name
        elif name and role in (f"items.{own}" for own in ItemColumns.model_fields):
            of_items[role.removeprefix("items.")] = name
        else:
            raise InputError(
                f"--column {option} is not ROLE=NAME, where ROLE is "
                f"{', '.join(EventColumns.model_fields)}, or such as items.title."
            )
    return of_log, of_items


def _with_flags(message: str) -> str:
    for setting, flag in _AS_FLAGS.items():
        message = re.sub(setting, flag, message)
    return message


def _glob_for(paths: list[str]) -> str:
    """A glob for files that the shell has listed. It keeps no digit, so tomorrow's matches too."""
    start = re.sub(r"\d[^/]*$", "", os.path.commonprefix(paths))  # noqa: RUF071
    endings = {"".join(Path(path).suffixes[-2:]) for path in paths}
    if len(endings) > 1 or len({Path(path).parent for path in paths}) > 1:
        raise InputError("Give one file or folder, or a glob in quotes.")
    return f"{start}*{endings.pop()}"


def _name_for(source: dict[str, Any]) -> str:
    """The last part of the path or the table's name that is more than a wildcard or a date."""
    log = source.get("path") or source["table"].replace(".", "/")
    for part in reversed(log.split("/") if "://" in log else Path(log).absolute().parts):
        name = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-_")[:63]
        if len(re.findall("[A-Za-z]", name)) > 1:
            return name
    return "pipeline"


def _decisions(log: str, proposal: "Proposal", target: Path) -> Iterator[str]:
    from evenhand.cli.pipeline_file import WITHOUT_TIMES
    from evenhand.logs.reading.columns import shortened

    yield f"Wrote {target}:"
    yield from (f"  {label:<10}{shortened(text, 200)}" for label, text in _decided(log, proposal))
    yield from proposal.remarks
    if not proposal.has_times:
        yield "No column is read as the time; if one should be, name it with --column time=NAME."
        yield WITHOUT_TIMES
    if proposal.non_products:
        names = shortened(", ".join(dict.fromkeys(proposal.non_products.values())), 200)
        yield f"These look like no products: {names}. The file has a `block` line to switch on."
    for question in proposal.roles.questions:
        flags = " or ".join(map(shlex.join, question.answers))
        yield f"Could not decide source.{question.key}. {question.text}"
        yield f"  Answer with {shortened(flags, 400)}"
    again = "Repeat this command with that and --force, or edit the file. Then"
    step = again if proposal.roles.questions else "Next"
    yield f"{step}: evenhand run {shlex.quote(str(target))}"


def _decided(log: str, proposal: "Proposal") -> Iterator[tuple[str, str]]:
    roles = proposal.roles
    yield "log", f"{log} ({proposal.format})"
    for role in EventColumns.model_fields:
        if names := roles.columns.get(role):
            yield role, " + ".join(names)
    if not roles.asks_about_times:
        yield "times", roles.time_format or "each recognised by itself"
    for role in proposal.whole_ids:
        yield "ids", f"{role}s are written like 17.0, and will be published like 17"
    yield from (("filter", f"{own.sql}: {own}") for own in proposal.filters)
    yield from (("dislikes", f"{own.sql}: {own}") for own in proposal.dislikes)
    if items := proposal.items:
        title = items.columns.title
        yield "items", items.address + (f" (titles from {title})" if title else "")
    yield "shelves", ", ".join(proposal.shelves) or "none"
    if proposal.repeats:
        yield "repeats", f"allowed: they are {proposal.repeat_share:.0%} of the newest visits"
    if proposal.days:
        yield "split", f"the last {proposal.days} days"
    elif proposal.warm_users is not None:
        warm = f"by time, {proposal.warm_users:,} test users of the sample have a history"
        yield "split", f"{proposal.split_method} ({warm})"
