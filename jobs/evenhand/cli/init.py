"""`evenhand init`: writes a pipeline file for a log."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.cli.common import output
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.ingest.settings import NONE, EventColumns, ItemColumns, Origin

if TYPE_CHECKING:
    from evenhand.ingest.init.proposal import Proposal
    from evenhand.ingest.readers.files import File
    from evenhand.ingest.schema import SourceSchema

# Readers point to settings of the pipeline file. Here there is none yet, but there are flags.
_AS_FLAGS = {
    r"set \w+\.encoding": "add --encoding",
    r"name the columns in `header`": "name the columns with --header A,B,C",
    r"Set items\.columns\.item to": "Give --column items.item=NAME",
    r"\(source\.columns\.(\w+)\)": r"(--column \1)",
    r"set source\.columns\.(\w+) to another column": r"name another with --column \1=NAME",
    r"(set )?source\.time_format to none": "add --column time=none",
    r"Name it in source\.columns\.time": "Name it with --column time=NAME",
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
            help="A column's role: user, item, time, value, type, title, basket, status, or "
            "such as items.title. A time may be in parts (time=date,clock). The name none leaves "
            "a role empty.",
        ),
    ] = None,
    time_format: Annotated[
        str | None, typer.Option(help="How times are written, such as day_first.")
    ] = None,
    item_separator: Annotated[
        str | None, typer.Option(help="What stands between several items in one cell.")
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
    from evenhand.ingest.sources.table_names import origin_settings

    columns, item_columns = _named_columns(column or [])
    if time_format and (time_format == NONE) != (columns.get("time", time_format) == NONE):
        raise InputError(f"--time-format {time_format} contradicts --column time.")
    if columns.get("time") == NONE:
        time_format = columns.pop("time")
    source = origin_settings(log) | {"encoding": encoding, "header": names, "columns": columns}
    source |= {"time_format": time_format, "item_separator": item_separator}
    document = {"name": name or _name_for(source), "source": source}
    if items:
        document["items"] = origin_settings(items) | {"encoding": encoding}
    pipeline = validated(Pipeline, document, "evenhand init")
    target = to or Path(f"{pipeline.name}.yaml")
    if target.resolve() == Path(log).resolve():
        raise InputError(f"--to {target} is the log itself; name another file.")
    if target.exists() and not force:
        raise InputError(f"{target} exists already; name another file with --to, or add --force.")

    from evenhand.home import evenhand_home
    from evenhand.ingest.init.pipeline_file import pipeline_file
    from evenhand.ingest.init.proposal import items_file_near, proposal_for
    from evenhand.ingest.items import AmbiguousColumn

    named = pipeline.items
    if item_columns:
        if not (named := named or items_file_near(pipeline.source)):
            raise InputError("--column items.ROLE=NAME needs an items file; name it with --items.")
        named = named.model_copy(
            update={"columns": validated(ItemColumns, item_columns, "--column")}
        )
    try:
        proposal = proposal_for(pipeline.source, named, evenhand_home(), partial(_fetch, pipeline))
    except AmbiguousColumn as error:
        flags = (_flag(f"columns.items.{error.role}", answer) for answer in error.answers)
        raise InputError(f"{error.doubt} Repeat this command with {' or '.join(flags)}.") from None
    except InputError as error:
        raise InputError(_with_flags(str(error))) from None
    lines = pipeline_file(pipeline.name, proposal, target.absolute().parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("\n".join(lines), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for line in _decisions(proposal, target):
        output.print(_with_flags(line))


def _fetch(pipeline: Pipeline, origin: Origin, limit: int, log: "SourceSchema | None") -> "File":
    """A table's first rows or, given its mapping, the mapped columns of some of its users."""
    from pyspark.sql import functions as F

    from evenhand.cli.own_lists import spark_for_command
    from evenhand.ingest.sources.snapshots import explained_errors, open_snapshot, quoted

    snapshot = open_snapshot(spark_for_command("init", pipeline.origins), origin)
    if log:
        header = log.open(snapshot.header())
        frame = snapshot.frame.select(snapshot.columns_behind(log.names_in(header)))
        with explained_errors(origin):
            step = 1 + frame.count() // limit
        if step > 1 and "user" in log.columns:
            name = header.column(log.columns["user"], "")
            user = F.col(quoted(name) if name in frame.columns else quoted(*name.split(".")))
            key = F.when(user.isNull(), F.monotonically_increasing_id()).otherwise(F.xxhash64(user))
            frame = frame.where(key % step == 0)
        snapshot = replace(snapshot, frame=frame)
    return snapshot.first_rows(limit)


def _named_columns(options: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `--column` says of the log's columns, and of the items file's."""
    of_log: dict[str, Any] = {}
    of_items: dict[str, Any] = {}
    for option in options:
        role, _, name = map(str.strip, option.partition("="))
        parts = [part.strip() for part in re.split("[,+]", name)]
        value = parts if len(parts) > 1 and role.endswith(("time", "status")) else name
        if name and role in EventColumns.model_fields:
            of_log[role] = value
        elif name and role in (f"items.{own}" for own in ItemColumns.model_fields):
            of_items[role.removeprefix("items.")] = value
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


def _decisions(proposal: "Proposal", target: Path) -> Iterator[str]:
    from evenhand.errors import shortened
    from evenhand.ingest.init.pipeline_file import WITHOUT_TIMES

    yield f"Wrote {target}:"
    yield from (f"  {label:<10}{shortened(text, 200)}" for label, text in _decided(proposal))
    yield from proposal.remarks
    if not proposal.source.has_times:
        yield "No column is read as the time; if one should be, name it with --column time=NAME."
        yield WITHOUT_TIMES
    step = "Next"
    for question in proposal.questions:
        if question.key == "events":
            yield f"Could not decide source.events. {question}"
            step = step if step != "Next" else "Add that to the file. Then"
            continue
        flags = " or ".join(_flag(question.key, answer) for answer in question.answers)
        yield f"Could not decide source.{question.key}. {question.text}"
        yield f"  Answer with {shortened(flags, 400)}"
        step = "Repeat this command with that and --force, or edit the file. Then"
    yield f"{step}: evenhand run {shlex.quote(str(target))}"


def _flag(key: str, answer: str | Sequence[str]) -> str:
    """The option that gives a setting under `source`."""
    value = answer if isinstance(answer, str) else ",".join(answer)
    if role := key.partition("columns.")[2]:
        return shlex.join(["--column", f"{role}={value}"])
    return shlex.join([f"--{key.replace('_', '-')}", value])


def _decided(proposal: "Proposal") -> Iterator[tuple[str, str]]:
    source = proposal.source
    yield "log", f"{source.address} ({proposal.format})"
    for role in proposal.names:
        yield role, " + ".join(source.columns.names_of(role))
    if not any("time" in question.key for question in proposal.questions):
        yield "times", source.time_format or "each recognised by itself"
    yield from ((role, ", ".join(types)) for role, types in source.events or () if types)
    for role in source.whole_ids or ():
        yield "ids", f"{role}s are written like 17.0, and will be published like 17"
    yield from (("filter", f"{own.sql}: {own}") for own in proposal.filters)
    if proposal.dislikes:
        yield "dislikes", f"{proposal.dislikes.sql}: {proposal.dislikes}"
    if proposal.items:
        items = proposal.items.settings
        roles = items.columns.model_dump(exclude_none=True).items()
        taken = (f"{role}: {x if isinstance(x, str) else ' + '.join(x)}" for role, x in roles)
        yield "items", f"{items.address} ({', '.join(taken)})"
    if proposal.non_products:
        yield "blocked", ", ".join(dict.fromkeys(proposal.non_products.values()))
    yield "shelves", ", ".join(proposal.shelves) or "none"
    if proposal.repeats:
        yield "repeats", f"allowed: they are {proposal.repeat_share:.0%} of the newest visits"
    if proposal.days:
        yield "split", f"the last {proposal.days} days"
    elif proposal.warm_users is not None:
        warm = f"by time, {proposal.warm_users:,} test users of the sample have a history"
        yield "split", f"{proposal.split_method} ({warm})"
