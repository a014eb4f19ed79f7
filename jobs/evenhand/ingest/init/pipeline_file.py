"""Writes a proposal as a pipeline file, with comments that explain each choice."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from evenhand.errors import printable
from evenhand.ingest.init.proposal import Proposal
from evenhand.ingest.items import ItemsFile
from evenhand.ingest.recognition.questions import as_yaml
from evenhand.ingest.settings import Origin

WITHOUT_TIMES = (
    "Without times, the metrics come from a random part of each user's events, which tends to "
    "flatter them. Repeats count once, and nothing can favour recent events."
)
RECOMMENDED_CHAIN_YAML = """\
# Re-rankers, applied in order; [] for none. This one spreads exposure over the catalogue as far as
# 2% of nDCG buys, and finds its own strength on a validation split each night.
rerank:
  - {type: prices, max_ndcg_loss: 0.02}
  # - {type: fair, p: 0.3}   # also guarantee long-tail items in every list
"""
_EVENT_ROLE_COMMENTS = {
    "goal": "what the lists aim at, and the metrics count",
    "interest": "is trained on, but not counted in the metrics",
    "shown": "was only on the screen, and is not trained on",
    "dislike": "is not trained on, and keeps the item off that user's list",
}


def pipeline_file(name: str, proposal: Proposal, folder: Path) -> str:
    """Returns the text of the file for the pipeline called `name`, which will lie in `folder`."""
    paragraphs = [
        [
            f"name: {as_yaml(name)}",
            "timezone: UTC   # bounds the days, and is the zone of times that have no offset",
        ],
        [*_source(proposal, folder)],
        [*_items(proposal.items, folder)] if proposal.items else [],
        [*_split_and_model(proposal)],
        [*_rules(proposal)],
        [*_shelves(proposal)] if proposal.shelves else [],
        [RECOMMENDED_CHAIN_YAML],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _source(proposal: Proposal, folder: Path) -> Iterator[str]:
    source = proposal.source
    yield "source:"
    yield from _origin(source, folder)
    if source.header:
        yield f"  header: {as_yaml(source.header)}"
    yield f"  columns: {as_yaml(source.columns.model_dump(exclude_none=True))}"
    for key in ("time_format", "item_separator"):
        if value := getattr(source, key):
            yield f"  {key}: {as_yaml(value)}"
    for question in proposal.questions:
        yield from _comment(f"Undecided: {question}")
    if source.whole_ids:
        yield f"  whole_ids: {as_yaml(source.whole_ids)}   # publishes an id such as 17.0 as 17"
    if source.filter:
        yield from _comment(f"In the sample, {' and '.join(map(str, proposal.filters))}.")
        yield f"  filter: {as_yaml(source.filter)}"
    if source.dislikes:
        yield from _comment(f"In the sample, {proposal.dislikes}, so they are dislikes.")
        yield f"  dislikes: {as_yaml(source.dislikes)}"
    if source.events:
        yield "  events:   # what each type of event means"
        for role, types in source.events:
            if types:
                yield f"    {role}: {as_yaml(types)}   # {_EVENT_ROLE_COMMENTS[role]}"


def _items(items: ItemsFile, folder: Path) -> Iterator[str]:
    settings = items.settings
    yield "items:"
    yield from _origin(settings, folder)
    yield f"  columns: {as_yaml(settings.columns.model_dump(exclude_none=True))}"
    if settings.whole_ids:
        yield f"  whole_ids: {as_yaml(settings.whole_ids)}"
    if items.is_complete:
        yield "  only_listed: true   # it has nearly all that sells, so no other item is listed"
    elif "available" in items.items:
        yield "  only_listed: true   # false also lists items that it lacks, whose stock is unknown"


def _origin(origin: Origin, folder: Path) -> Iterator[str]:
    if origin.format:
        remark = f"   # its address is in {origin.url_variable}" if origin.is_jdbc else ""
        yield f"  format: {origin.format}{remark}"
    if origin.path:
        yield f"  path: {as_yaml(relative_if_under(folder, origin.path))}"
    else:
        yield f"  table: {as_yaml(origin.table)}"
    if origin.encoding:
        yield f"  encoding: {origin.encoding}"


def _split_and_model(proposal: Proposal) -> Iterator[str]:
    if not proposal.source.has_times:
        yield from _comment(WITHOUT_TIMES, indent="")
        yield "split: {method: last_per_user}"
    elif days := proposal.held_out_days:
        yield f"split: {{method: time, days: {days}}}   # held out for the metrics"
    elif proposal.split_method == "last_per_user":
        yield f"# A split by time would leave only {proposal.warm_users} test users with a history."
        yield "split: {method: last_per_user}"
    else:
        yield "split: {method: time}   # the metrics come from the newest fifth of the events"
    yield "model: {type: auto}   # several models and a learned ranker; als alone is quicker"
    yield "k: 10   # items in each list"
    if proposal.source.has_times:
        yield "popularity: {recent_head_days: 30}   # what sells well now is not long tail"


def _rules(proposal: Proposal) -> Iterator[str]:
    items, has_times = proposal.items, proposal.source.has_times
    yield "rules:"
    fallback = "trending" if has_times else "popular"
    yield f"  fallback: {fallback}   # for users without a history, and to fill short lists"
    if proposal.allows_repeats:
        yield f"  repeats: true   # {proposal.repeat_share:.0%} of the newest visits are repeats"
    if "title" in proposal.columns or (items and "title" in items.items):
        yield "  max_twins: 2   # at most two with much the same title, like one bag's colours"
    if proposal.is_shop and has_times and not (items and items.has_stock):
        yield "  max_idle_days: 90   # no column tells the stock, so what no longer sells stays off"
    if proposal.non_products:
        titles = ", ".join(dict.fromkeys(proposal.non_products.values()))
        yield from _comment(f"These look like no products, and stay off the lists: {titles}.")
        yield f"  block: {as_yaml(list(proposal.non_products))}"


def _shelves(proposal: Proposal) -> Iterator[str]:
    yield "shelves:   # more lists beside the main one; delete those that you have no place for"
    yield from (f"  {name}: {as_yaml(shelf)}" for name, shelf in proposal.shelves.items())


def relative_if_under(folder: Path, path: str) -> str:
    """A relative path lets the pipeline file and the log move together."""
    if "://" in path:
        return path
    absolute = Path(path).absolute()
    return str(absolute.relative_to(folder) if absolute.is_relative_to(folder) else absolute)


def _comment(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text), 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
    )
