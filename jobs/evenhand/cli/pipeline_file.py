"""The text of the pipeline file that `evenhand init` writes."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from evenhand.config.origin import Origin
from evenhand.config.rerank import RECOMMENDED_CHAIN_YAML
from evenhand.config.source import Items, Source
from evenhand.logs.proposing.proposal import Proposal
from evenhand.logs.reading.columns import printable

WITHOUT_TIMES = (
    "Without times, the metrics come from a random part of each user's events, which tends to "
    "flatter them. Repeats count once, and nothing can favour recent events."
)


def pipeline_file(name: str, source: Source, proposal: Proposal, folder: Path) -> Iterator[str]:
    """The lines of a file that will lie in `folder`."""
    yield f"name: {_yaml(name)}"
    yield "timezone: UTC   # bounds the days, and is the zone of times that have no offset"
    yield ""
    yield from _source(source, proposal, folder)
    if proposal.items:
        yield ""
        yield from _items(proposal.items, folder)
    yield ""
    if not proposal.has_times:
        yield from _comment(WITHOUT_TIMES, "")
        yield "split: {method: last_per_user}"
    elif proposal.days:
        yield f"split: {{method: time, days: {proposal.days}}}   # held out for the metrics"
    elif proposal.split_method == "last_per_user":
        yield f"# A split by time would leave only {proposal.warm_users} test users with a history."
        yield "split: {method: last_per_user}"
    else:
        yield "split: {method: time}   # the metrics come from the newest fifth of the events"
    yield "model: {type: auto}   # several models and a learned ranker; als alone is quicker"
    yield "k: 10   # items in each list"
    yield ""
    yield from _rules(proposal)
    yield ""
    if proposal.shelves:
        yield "shelves:   # more lists beside the main one; delete those that you have no place for"
        yield from (f"  {name}: {_yaml(shelf)}" for name, shelf in proposal.shelves.items())
        yield ""
    yield RECOMMENDED_CHAIN_YAML


def _rules(proposal: Proposal) -> Iterator[str]:
    yield "rules:"
    fallback = "trending" if proposal.has_times else "popular"
    yield f"  fallback: {fallback}   # for users without a history, and to fill short lists"
    if proposal.repeats:
        yield f"  repeats: true   # {proposal.repeat_share:.0%} of the newest visits are repeats"
    if proposal.has_titles:
        yield "  max_twins: 2   # at most two with much the same title, like one bag's colours"
    if proposal.non_products:
        names = ", ".join(dict.fromkeys(proposal.non_products.values()))
        yield from _comment(f"These look like no products: {names}. To keep them off the lists:")
        yield f"  # block: {_yaml(list(proposal.non_products))}"


def _source(source: Source, proposal: Proposal, folder: Path) -> Iterator[str]:
    yield "source:"
    yield from _origin(source, folder)
    if source.header:
        yield f"  header: {_yaml(source.header)}"
    yield f"  columns: {_yaml(proposal.roles.settings.model_dump(exclude_none=True))}"
    if proposal.roles.time_format:
        yield f"  time_format: {_yaml(proposal.roles.time_format)}"
    for question in proposal.roles.questions:
        formats = " or ".join(value for flag, value in question.answers if flag == "--time-format")
        advice = f" Set it to {formats}." if formats else ""
        yield from _comment(f"Undecided, source.{question.key}: {question.text}{advice}")
    if proposal.whole_ids:
        yield f"  whole_ids: {_yaml(proposal.whole_ids)}   # publishes an id such as 17.0 as 17"
    if proposal.filters:
        yield from _comment(f"In the sample, {' and '.join(map(str, proposal.filters))}.")
        yield f"  filter: {_yaml(' and '.join(own.sql for own in proposal.filters))}"
    if proposal.dislikes:
        found = " and ".join(map(str, proposal.dislikes))
        yield from _comment(f"In the sample, {found}. They attract nothing, but count as seen.")
        yield f"  dislikes: {_yaml(proposal.dislikes_sql)}"
    if proposal.types:
        yield from _comment("To let some types count for more, set these and model.input: counts.")
        yield f"  # type_weights: {_yaml(dict.fromkeys(proposal.types, 1))}"


def _items(items: Items, folder: Path) -> Iterator[str]:
    yield "items:"
    yield from _origin(items, folder)
    yield f"  columns: {_yaml(items.columns.model_dump(exclude_none=True))}"
    if items.whole_ids:
        yield f"  whole_ids: {_yaml(items.whole_ids)}"


def _origin(origin: Origin, folder: Path) -> Iterator[str]:
    if origin.format:
        remark = f"   # its address is in {origin.url_variable}" if origin.is_jdbc else ""
        yield f"  format: {origin.format}{remark}"
    if origin.path:
        yield f"  path: {_yaml(_seen_from(folder, origin.path))}"
    else:
        yield f"  table: {_yaml(origin.table)}"
    if origin.encoding:
        yield f"  encoding: {origin.encoding}"


def _seen_from(folder: Path, path: str) -> str:
    """The path, relative if it lies under `folder`, so that the two can move together."""
    if "://" in path:
        return path
    absolute = Path(path).absolute()
    return str(absolute.relative_to(folder) if absolute.is_relative_to(folder) else absolute)


def _yaml(value: Any) -> str:
    """A value as YAML on one line, whatever it holds."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    style = None if str(value).isprintable() else '"'
    line = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=1 << 30
    )
    return line.strip()[1:-1]


def _comment(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text), 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
    )
