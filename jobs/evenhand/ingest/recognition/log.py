"""Completes a log's settings from its first rows, and asks where those do not decide."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import (
    MEDIA_NOUNS,
    describe_header,
    is_quantity,
    looks_like_data,
    normalised_name,
)
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import as_numbers
from evenhand.ingest.recognition import columns, conditions, event_types, statuses, time_columns
from evenhand.ingest.recognition.columns import Choice, named_like
from evenhand.ingest.recognition.first_rows import FirstRows
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import SourceSettings, shared_column


@dataclass
class Recognition:
    """A log's settings as far as they are known, and a question for each that is ambiguous."""

    first: FirstRows
    questions: list[Question] = field(default_factory=list)
    # What was recognised rather than set, as phrases such as "user: Email".
    recognised: list[str] = field(default_factory=list)

    @property
    def source(self) -> SourceSettings:
        return self.first.source

    @property
    def names(self) -> dict[str, str]:
        """Each role's column, as the first file spells it."""
        pairs = self.source.columns.pairs()
        return {role: self.first.table.find(name) or name for role, name in pairs}

    @property
    def taken(self) -> list[str]:
        return [self.first.table.find(name) or name for _, name in self.source.columns.pairs()]

    def lacks(self, role: str) -> bool:
        return getattr(self.source.columns, role) is None

    def take(self, setting: str, value: Any, phrase: str | None = None) -> None:
        """Notes a setting's recognised value, or the question that came in its place."""
        if isinstance(value, Question):
            self.questions.append(value)
        elif value:
            self.first = replace(self.first, source=self.source.model_copy(update={setting: value}))
            self.recognised.append(phrase or f"{setting}: {value}")

    def take_column(self, role: str, choice: Choice) -> None:
        if isinstance(choice, Question):
            self.questions.append(choice)
        elif choice:
            named = {role: choice if len(choice) > 1 else choice[0]}
            phrase = f"{role}: {' + '.join(choice)}"
            self.take("columns", self.source.columns.model_copy(update=named), phrase)


def recognise_log(
    source: SourceSettings, files: Sequence[File], is_draft: bool = False
) -> Recognition:
    """Recognises what `source` leaves unset, but for the event types, which take the whole log.

    `files` are the log's, the oldest first. Settings that name the user, the item and the time are
    taken to be complete: only a type, a status or a quantity is added to them, since views,
    cancelled orders and returns would otherwise count as purchases. A draft, which `init` goes on
    with, is never complete, and gets its conditions from a larger sample.
    """
    found = Recognition(FirstRows.of(source, files))
    _check_named_columns(found)
    missing = [role for role in ("user", "item") if found.lacks(role)]
    lacks_time = found.lacks("time") and source.has_times
    if missing:
        table = found.first.table
        groups = (group for role in ("user", "item") for group in named_like(table, role, ()))
        cells = found.first.text([name for group in groups for name in group])
        if len(missing) == 2 and cells.empty and looks_like_data(table.header):
            doubt = f"{table.file.path} seems to have no header: {describe_header(table.header)}."
            return Recognition(found.first, [Question("header", doubt, [["user", "item", "..."]])])
        for role in missing:
            found.take_column(role, columns.id_column(role, found.first, cells, found.taken))
    if lacks_time:
        found.take_column("time", time_columns.time_columns(found.first.table, found.taken))
    time = found.source.columns.names_of("time")
    if time and not source.time_format:
        found.take("time_format", time_columns.time_format(found.first, time))

    is_complete = not (missing or lacks_time or is_draft)
    sample = _take_optional_columns(found, is_complete)
    # An export may have gained a type or a status since its first file.
    with contextlib.suppress(InputError):
        if len(files) > 1:
            _take_added_columns(found, FirstRows.of(found.source, files[-1:]))
    if "item" in found.names and not source.item_separator:
        found.take("item_separator", columns.item_separator(sample["item"], found.names["item"]))
    if not (is_complete or is_draft):
        _take_conditions(found, sample)
    for setting in ("events", "type_weights"):
        if getattr(source, setting) and "type" not in found.names:
            raise InputError(f"source.{setting} needs source.columns.type, the types' column.")
    return found


def _check_named_columns(found: Recognition) -> None:
    """Refuses a column that no file has, and two roles for one column, such as ID and id."""
    first = found.first
    for role, name in found.source.columns.pairs():
        # Any row of JSON may bring a value or a type that the first ones lack.
        may_follow = role in ("value", "type", "status") and first.table.may_have(name)
        if not (may_follow or any(table.find(name) for table in first.tables())):
            raise first.table.lacks(name, f"source.columns.{role}")
    roles = [role for role, _ in found.source.columns.pairs()]
    if clash := shared_column(list(zip(roles, found.taken, strict=True))):
        raise InputError(f"source.columns: {clash}.")


def _take_optional_columns(found: Recognition, is_complete: bool) -> pd.DataFrame:
    """Chooses the other roles' columns, and returns the first users, items and values."""
    first, source, table, taken = found.first, found.source, found.first.table, found.taken
    roles = ("type", "value", "status", *(() if is_complete else ("basket", "title")))
    groups = {role: named_like(table, role, taken) for role in roles if found.lacks(role)}
    if "value" in groups and is_complete and table.format not in ("movielens", "netflix"):
        groups["value"] = [own for own in groups["value"] if is_quantity(own[0])]
    free = [name for name in table.header if name not in taken]
    further_names = {
        "type": event_types.VAGUE_NAMES,
        "status": f"{statuses.VAGUE_NAMES}|{statuses.FLAG_NAMES}",
        # Beside `product_id`, `product` is a title.
        "title": "|".join(("item", "product", *MEDIA_NOUNS)),
    }
    for role in further_names.keys() & groups.keys():
        groups[role].append(
            [x for x in free if re.fullmatch(further_names[role], normalised_name(x))]
        )
    # Shopify's `Name` is the order's, such as #1001.
    if "basket" in groups and "lineitemname" in map(normalised_name, table.header):
        groups["basket"].insert(0, [name for name in free if normalised_name(name) == "name"])
    names = {role: list(dict.fromkeys(chain(*own))) for role, own in groups.items()}
    known = [name for role, name in found.names.items() if role != "time" and table.may_have(name)]
    cells = first.text(list(dict.fromkeys([*known, *chain(*names.values())])))

    def by_role(*wanted: str) -> pd.DataFrame:
        named = {role: cells.get(found.names.get(role, "")) for role in wanted}
        return pd.DataFrame(named, cells.index, dtype=object)

    ids = by_role("user", "item")

    if "type" in groups:
        is_wanted = source.events or source.type_weights
        choice = columns.type_column(
            names["type"], cells, ids["item"], is_complete and not is_wanted
        )
        found.take_column("type", choice or tuple(names["type"][:1] if is_wanted else ()))
    if "value" in groups:
        found.take_column("value", columns.value_column(groups["value"], cells))
    if "status" in groups:
        found.take_column("status", columns.status_columns(names["status"], cells, ids, source))
    for role, choose in (("basket", columns.basket_column), ("title", columns.title_column)):
        unused = [name for name in names.get(role, ()) if name not in found.taken]
        found.take_column(role, choose(unused, cells, ids))
    return by_role("user", "item", "value")


def _take_added_columns(found: Recognition, newest: FirstRows) -> None:
    added = {*map(normalised_name, newest.header)} - {*map(normalised_name, found.first.header)}
    if added and (found.lacks("type") or found.lacks("status")):
        later = Recognition(newest)
        _take_optional_columns(later, is_complete=True)
        for role, name in later.names.items():
            if role in ("type", "status") and found.lacks(role) and normalised_name(name) in added:
                found.take_column(role, (name,))


def _take_conditions(found: Recognition, sample: pd.DataFrame) -> None:
    """Recognises `filter`, `dislikes` and `whole_ids`."""
    source, names = found.source, found.names
    values = as_numbers(pa.array(sample["value"], pa.string(), from_pandas=True), ".")
    sample = sample.assign(value=values.to_numpy(zero_copy_only=False))
    filters = [] if source.filter else list(conditions.filters(sample, names))
    sql, doubtful = " and ".join(x.sql for x in filters), [x for x in filters if x.is_doubtful]
    if doubtful:
        doubt = f"At the start of the log, {doubtful[0]}, which may stand for none."
        found.questions.append(Question("filter", doubt, [sql, "true"]))
    else:
        found.take("filter", sql)
    if not source.dislikes and (dislikes := conditions.dislikes(sample, names)):
        found.take("dislikes", dislikes.sql)
    if source.whole_ids is None:
        # Only the first file decides, or a later one could change the ids that are published.
        ids = {role: names[role] for role in ("user", "item") if role in names}
        start = replace(found.first, files=found.first.files[:1]).text(list(ids.values()))
        pointed = (role for role, name in ids.items() if conditions.look_like_floats(start[name]))
        # Where 7 stands beside 7.0, the run warns and leaves the choice to the user.
        whole = tuple(x for x in pointed if not start[ids[x]].dropna().str.isdigit().any())
        found.take("whole_ids", whole, f"whole_ids: {', '.join(whole)}")
