"""`evenhand init`: writes a pipeline file for a log."""

import os
import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

from evenhand.cli.console import output
from evenhand.config.load import validated
from evenhand.config.pipeline import Pipeline
from evenhand.config.rerank import RECOMMENDED_CHAIN_YAML
from evenhand.config.source import Source
from evenhand.errors import InputError

if TYPE_CHECKING:
    from evenhand.data.proposal import Proposal


def init(
    paths: Annotated[list[str], typer.Argument(metavar="LOG", help="A file, folder, glob or URI.")],
    to: Annotated[
        Path | None, typer.Option(help="The file to write.", show_default="NAME.yaml")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The pipeline's name.")] = None,
    items: Annotated[str | None, typer.Option(help="The file that describes the items.")] = None,
    encoding: Annotated[str | None, typer.Option(help="If the log is not UTF-8.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Look at a log and write a commented pipeline file for it."""
    # In a quoted glob, the shell has left the ~ as it is.
    log = os.path.expanduser(paths[0]) if len(paths) == 1 else _glob_for(paths)  # noqa: PTH111
    document = {"name": name or _name_for(log), "source": {"path": log, "encoding": encoding}}
    pipeline = validated(Pipeline, document, "evenhand init")
    target = to or Path(f"{pipeline.name}.yaml")
    if target.resolve() == Path(log).resolve():
        raise InputError(f"--to {target} is the log itself; name another file.")
    if target.exists() and not force:
        raise InputError(f"{target} exists already; name another file with --to, or add --force.")

    from evenhand.data.proposal import propose
    from evenhand.home import evenhand_home

    try:
        proposal = propose(pipeline.source, items, evenhand_home())
    except InputError as error:
        raise InputError(re.sub(r"set \w+\.encoding", "add --encoding", str(error))) from None
    lines = _pipeline_file(pipeline.name, pipeline.source, proposal, target.absolute().parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("\n".join(lines), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for line in _decisions(log, proposal, target):
        output.print(line)


def _glob_for(paths: list[str]) -> str:
    """The shell has expanded a glob. Tomorrow's file should match too, so no digit is kept."""
    start = re.sub(r"\d[^/]*$", "", os.path.commonprefix(paths))  # noqa: RUF071
    endings = {"".join(Path(path).suffixes[-2:]) for path in paths}
    if len(endings) > 1 or len({Path(path).parent for path in paths}) > 1:
        raise InputError("Give one file or folder, or a glob in quotes.")
    return f"{start}*{endings.pop()}"


def _name_for(log: str) -> str:
    """The last part of the path that is more than a wildcard or a date."""
    for part in reversed(log.split("/") if "://" in log else Path(log).absolute().parts):
        name = re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-_")[:63]
        if len(re.findall("[A-Za-z]", name)) > 1:
            return name
    return "pipeline"


def _pipeline_file(name: str, source: Source, proposal: "Proposal", folder: Path) -> Iterator[str]:
    yield f"name: {_yaml(name)}"
    yield "timezone: UTC   # bounds the days, and is the zone of times that have no offset"
    yield ""
    yield "source:"
    yield f"  path: {_yaml(_seen_from(folder, source.path))}"
    if source.encoding:
        yield f"  encoding: {source.encoding}"
    yield f"  columns: {_yaml(proposal.columns)}"
    if proposal.time_format:
        yield f"  time_format: {proposal.time_format}"
    for key, question in proposal.undecided.items():
        yield from _comment(f"Undecided, source.{key}: {question}")
    if proposal.conditions:
        yield from _comment(f"In the sample, {' and '.join(proposal.conditions.values())}.")
        yield f"  filter: {_yaml(' and '.join(proposal.conditions))}"
    if proposal.types:
        yield from _comment("To let some types count for more, set these and model.input: counts.")
        yield f"  # type_weights: {_yaml(dict.fromkeys(proposal.types, 1))}"
    if proposal.items:
        yield ""
        yield "items:"
        yield f"  path: {_yaml(_seen_from(folder, proposal.items.path))}"
        if proposal.items.encoding:
            yield f"  encoding: {proposal.items.encoding}"
        yield f"  columns: {_yaml(proposal.items.columns.model_dump(exclude_none=True))}"
    yield ""
    if proposal.needs_split_by_user:
        yield f"# A split by time would leave only {proposal.warm_users} test users with a history."
        yield "split: {method: last_per_user}"
    else:
        yield "split: {method: time}   # the metrics come from the newest fifth of the events"
    yield "model: {type: als}"
    yield "k: 10   # items in each list"
    yield ""
    yield RECOMMENDED_CHAIN_YAML


def _decisions(log: str, proposal: "Proposal", target: Path) -> Iterator[str]:
    from evenhand.data.reading.columns import shortened

    decided = [("log", f"{log} ({proposal.format})"), *proposal.columns.items()]
    if "time_format" not in proposal.undecided and "time" in proposal.columns:
        decided.append(("times", proposal.time_format or "each recognised by itself"))
    decided += [("filter", f"{test}: {why}") for test, why in proposal.conditions.items()]
    if proposal.items:
        decided.append(("items", proposal.items.path))
    if proposal.warm_users is not None:
        method = "last_per_user" if proposal.needs_split_by_user else "time"
        warm = f"by time, {proposal.warm_users:,} test users of the sample have a history"
        decided.append(("split", f"{method} ({warm})"))
    yield f"Wrote {target}:"
    yield from (f"  {label:<8}{shortened(text, 200)}" for label, text in decided)
    yield from proposal.remarks
    for key, question in proposal.undecided.items():
        yield f"Could not decide source.{key}. {question}"
    step = "Set that in the file, then" if proposal.undecided else "Next"
    yield f"{step}: evenhand run {shlex.quote(str(target))}"


def _seen_from(folder: Path, path: str) -> str:
    """Relative if it lies under the pipeline file's folder, so that the two can move together."""
    if "://" in path:
        return path
    absolute = Path(path).absolute()
    return str(absolute.relative_to(folder) if absolute.is_relative_to(folder) else absolute)


def _yaml(value: Any) -> str:
    """On one line, whatever it holds."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(own)}" for key, own in value.items()) + "}"
    style = None if str(value).isprintable() else '"'
    line = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=1 << 30
    )
    return line.strip()[1:-1]


def _comment(text: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(printable, 100, initial_indent="  # ", subsequent_indent="  # ")
