"""`evenhand init`: turns its options into settings, and prints what `ingest/init/` proposes."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenhand.cli.common import output
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError, shortened
from evenhand.ingest.settings import NONE, EventColumns, ItemColumns, Origin

if TYPE_CHECKING:
    from evenhand.ingest.init.proposal import Proposal
    from evenhand.ingest.recognition.questions import Question
    from evenhand.ingest.sources.row_sources import Snapshot

# Messages from ingest name settings of the pipeline file. Here there is none yet, only options.
_SETTINGS_AS_OPTIONS = {
    r"set \w+\.encoding": "add --encoding",
    r"name the columns in `header`": "name the columns with --header A,B,C",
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
    name: Annotated[
        str | None, typer.Option(help="The pipeline's name.", show_default="from the path")
    ] = None,
    items: Annotated[
        str | None,
        typer.Option(
            help="The file or table that describes the items.",
            show_default="a file such as products.csv beside the log",
        ),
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
        str | None,
        typer.Option(
            help="How times are written: day_first, month_first, or any other source.time_format."
        ),
    ] = None,
    item_separator: Annotated[
        str | None,
        typer.Option(help="What stands between several items in one cell, such as a comma."),
    ] = None,
    header: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Column names, if the log has no header.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(help="The encoding of the files, such as cp1252.", show_default="utf-8"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Look at a log and write a commented pipeline file for it.

    It recognises the columns as a run would, and proposes a split, rules and shelves from a sample
    of the users. What it cannot decide it asks, with the option that answers.
    """
    from evenhand.ingest.sources.origins import origin_settings

    # In a quoted glob, the shell has left the ~ as it is.
    log = os.path.expanduser(paths[0]) if len(paths) == 1 else _glob_for(paths)  # noqa: PTH111
    columns, item_columns = _parse_column_options(column or [])
    if time_format and (time_format == NONE) != (columns.get("time", time_format) == NONE):
        raise InputError(f"--time-format {time_format} contradicts --column time.")
    if columns.get("time") == NONE:
        time_format = columns.pop("time")
    source = origin_settings(log) | {
        "encoding": encoding,
        "header": [cell.strip() for cell in header.split(",")] if header else None,
        "columns": columns,
        "time_format": time_format,
        "item_separator": item_separator,
    }
    document = {"name": name or _default_name(source), "source": source}
    if items:
        document["items"] = origin_settings(items) | {"encoding": encoding}
    pipeline = validated(Pipeline, document, "evenhand init")
    to = to or Path(f"{pipeline.name}.yaml")
    if to.resolve() == Path(log).resolve():
        raise InputError(f"--to {to} is the log itself; name another file.")
    if to.exists() and not force:
        raise InputError(f"{to} exists already; name another file with --to, or add --force.")

    from evenhand.ingest.init.pipeline_file import pipeline_file

    proposal = _propose(pipeline, item_columns)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(pipeline_file(pipeline.name, proposal, to.absolute().parent), "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}.") from None
    for line in _summary(proposal, to):
        output.print(_in_terms_of_options(line))


def _propose(pipeline: Pipeline, item_columns: dict[str, Any]) -> "Proposal":
    from evenhand.ingest.init.proposal import items_file_near, propose
    from evenhand.ingest.recognition.questions import Question

    def open_table(origin: Origin) -> "Snapshot":
        from evenhand.cli.common import spark_for_command
        from evenhand.ingest.sources.row_sources import open_snapshot

        return open_snapshot(spark_for_command("init", pipeline.origins), origin)

    items = pipeline.items
    if item_columns:
        if not (items := items or items_file_near(pipeline.source)):
            raise InputError("--column items.ROLE=NAME needs an items file; name it with --items.")
        columns = validated(ItemColumns, item_columns, "--column")
        items = items.model_copy(update={"columns": columns})
    try:
        return propose(pipeline.source, items, open_table)
    except Question as question:
        options = _answering_options(question)
        raise InputError(f"{question.text} Repeat this command with {options}.") from None
    except InputError as error:
        raise InputError(_in_terms_of_options(str(error))) from None


def _parse_column_options(options: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the log's columns and the items file's, by role."""
    log_columns: dict[str, Any] = {}
    item_columns: dict[str, Any] = {}
    for option in options:
        role, _, name = map(str.strip, option.partition("="))
        parts = [part.strip() for part in re.split("[,+]", name)]
        value = parts if len(parts) > 1 and role.endswith(("time", "status")) else name
        if name and role in EventColumns.model_fields:
            log_columns[role] = value
        elif name and role in (f"items.{item_role}" for item_role in ItemColumns.model_fields):
            item_columns[role.removeprefix("items.")] = value
        else:
            raise InputError(
                f"--column {option} is not ROLE=NAME, where ROLE is "
                f"{', '.join(EventColumns.model_fields)}, or such as items.title."
            )
    return log_columns, item_columns


def _glob_for(paths: list[str]) -> str:
    """Returns a glob for files that the shell has listed, without digits, so later days fit."""
    start = re.sub(r"\d[^/]*$", "", os.path.commonprefix(paths))  # noqa: RUF071
    endings = {"".join(Path(path).suffixes[-2:]) for path in paths}
    if len(endings) > 1 or len({Path(path).parent for path in paths}) > 1:
        raise InputError("Give one file or folder, or a glob in quotes.")
    return f"{start}*{endings.pop()}"


def _default_name(source: dict[str, Any]) -> str:
    """Returns the last part of the path or the table's name that is no wildcard and no date."""
    log = source.get("path") or source["table"].replace(".", "/")
    for part in reversed(log.split("/") if "://" in log else Path(log).absolute().parts):
        name = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-_")[:63]
        if len(re.findall("[A-Za-z]", name)) > 1:
            return name
    return "pipeline"


def _summary(proposal: "Proposal", written: Path) -> Iterator[str]:
    """Yields the lines to print: the decisions, the remarks, the questions and the next step."""
    from evenhand.ingest.init.pipeline_file import WITHOUT_TIMES

    yield f"Wrote {written}:"
    yield from (f"  {label:<10}{shortened(text, 200)}" for label, text in _decisions(proposal))
    yield from proposal.remarks
    if not proposal.source.has_times:
        yield "No column is read as the time; if one should be, name it with --column time=NAME."
        yield WITHOUT_TIMES
    next_step = "Add that to the file. Then" if proposal.questions else "Next"
    for question in proposal.questions:
        # No option gives the roles of event types.
        if question.key == "events":
            yield f"Could not decide source.events. {question}"
        else:
            yield f"Could not decide source.{question.key}. {question.text}"
            yield f"  Answer with {shortened(_answering_options(question), 400)}"
            next_step = "Repeat this command with that and --force, or edit the file. Then"
    yield f"{next_step}: evenhand run {shlex.quote(str(written))}"


def _decisions(proposal: "Proposal") -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each thing that was decided."""
    from evenhand.ingest.init.pipeline_file import relative_if_under

    source = proposal.source
    yield "log", f"{source.address} ({proposal.format})"
    for role in proposal.columns:
        yield role, " + ".join(source.columns.names_of(role))
    if not any("time" in question.key for question in proposal.questions):
        yield "times", source.time_format or "each recognised by itself"
    yield from ((role, ", ".join(types)) for role, types in source.events or () if types)
    for role in source.whole_ids or ():
        yield "ids", f"{role}s are written like 17.0, and will be published like 17"
    yield from (("filter", f"{condition.sql}: {condition}") for condition in proposal.filters)
    if proposal.dislikes:
        yield "dislikes", f"{proposal.dislikes.sql}: {proposal.dislikes}"
    if proposal.items:
        items = proposal.items.settings
        roles = (f"{role}: {_joined(names, ' + ')}" for role, names in items.columns if names)
        # A file that was found beside the log has an absolute path, even if the log's is relative.
        is_relative = items.path and not Path(source.address).is_absolute()
        path = relative_if_under(Path.cwd(), items.address) if is_relative else items.address
        yield "items", f"{path} ({', '.join(roles)})"
    if proposal.non_products:
        yield "blocked", ", ".join(dict.fromkeys(proposal.non_products.values()))
    yield "shelves", ", ".join(proposal.shelves) or "none"
    if proposal.allows_repeats:
        yield "repeats", f"allowed: they are {proposal.repeat_share:.0%} of the newest visits"
    if proposal.held_out_days:
        yield "split", f"the last {proposal.held_out_days} days"
    elif proposal.split_method == "time":
        yield "split", "the newest fifth of the events"
    elif source.has_times:
        yield "split", "each user's newest events, since a split by time leaves too few test users"


def _answering_options(question: "Question") -> str:
    """Returns the option for each answer, such as `--column user=id or --column user=email`."""
    option, prefix = f"--{question.key.replace('_', '-')}", ""
    if question.role:
        option = "--column"
        prefix = f"items.{question.role}=" if question.section == "items" else f"{question.role}="
    values = (prefix + _joined(answer, ",") for answer in question.answers)
    return " or ".join(shlex.join([option, value]) for value in values)


def _in_terms_of_options(message: str) -> str:
    for setting, option in _SETTINGS_AS_OPTIONS.items():
        message = re.sub(setting, option, message)
    return message


def _joined(names: str | Sequence[str], separator: str) -> str:
    return names if isinstance(names, str) else separator.join(names)
