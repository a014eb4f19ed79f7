"""Completes a log's settings from its first rows, and asks where those do not decide."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import (
    describe_header,
    is_quantity,
    looks_like_data,
    normalised_name,
)
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import as_numbers, look_like_floats
from evenhand.ingest.recognition import columns
from evenhand.ingest.recognition.columns import Choice, FirstRows
from evenhand.ingest.recognition.meanings import dislike_condition, filter_conditions
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, SourceSettings, role_clash


@dataclass
class Recognition:
    """A log's settings as far as they are known, and a question for each that is ambiguous."""

    source: SourceSettings
    first: FirstRows
    questions: list[Question] = field(default_factory=list)
    # What was recognised rather than set, as phrases such as "user: Email".
    recognised: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[tuple[str, str]]:
        """(role, column) for each column that has a role so far, as the first file spells it."""
        pairs = self.source.columns.pairs()
        return [(role, self.first.table.find(name) or name) for role, name in pairs]

    @property
    def taken(self) -> list[str]:
        return [name for _, name in self.columns]

    def is_unset(self, role: str) -> bool:
        return getattr(self.source.columns, role) is None

    def record(self, setting: str, value: Any, phrase: str | None = None) -> None:
        """Records a setting's recognised value, if any, or the question that came in its place."""
        if isinstance(value, Question):
            self.questions.append(value)
        elif value:
            self.source = self.source.model_copy(update={setting: value})
            self.recognised.append(phrase or f"{setting}: {value}")

    def record_column(self, role: str, choice: Choice) -> None:
        if isinstance(choice, Question):
            self.questions.append(choice)
        elif choice:
            update = {role: choice if len(choice) > 1 else choice[0]}
            phrase = f"{role}: {' + '.join(choice)}"
            self.record("columns", self.source.columns.model_copy(update=update), phrase)


def recognise_log(
    source: SourceSettings,
    files: Sequence[File],
    *,
    for_init: bool = False,
    times_optional: bool = False,
) -> Recognition:
    """Recognises what `source` leaves unset, except the roles of event types: see `event_roles`.

    Settings that name the user, the item and the time are taken to be *complete*. Only a type, a
    status or a quantity is added to them, since views, cancelled orders and returns would otherwise
    count as purchases.

    Args:
        source: The settings that the user gave. None of them is overruled.
        files: The log's files, the oldest first.
        for_init: Whether `init` goes on with the result. Settings are then never complete, and get
            no `filter`, `dislikes` or `whole_ids`, which `init` takes from its larger sample.
        times_optional: Whether a log in which no column holds times is taken to have none, without
            a question.

    Raises:
        InputError: If no file can be read, a named column is missing, or no answer could help.
    """
    log = Recognition(source, FirstRows.of(source, files))
    _check_named_columns(log)
    unset_ids = [role for role in ("user", "item") if log.is_unset(role)]
    if unset_ids:
        table = log.first.table
        cells = log.first.text(columns.possible_id_columns(table))
        if len(unset_ids) == 2 and cells.empty and looks_like_data(table.header):
            text = f"{table.file.path} seems to have no header: {describe_header(table.header)}."
            return replace(log, questions=[Question("header", text, [["user", "item", "..."]])])
        for role in unset_ids:
            log.record_column(role, columns.id_column(role, log.first, cells, log.taken))
        # Arrays of ids make more rows, so from here on the files are read with the ids known.
        log.first = FirstRows(log.source, log.first.files, log.first.header)
    _recognise_time(log, times_optional)

    has_named_time = source.columns.time or not log.source.has_times
    is_complete = bool(has_named_time and not unset_ids and not for_init)
    sample = _recognise_optional_columns(log, is_complete)
    if len(files) > 1:
        with contextlib.suppress(InputError):
            _recognise_added_columns(log, FirstRows.of(log.source, files[-1:]))
    names = dict(log.columns)
    if "item" in names and not source.item_separator:
        log.record("item_separator", columns.item_separator(sample["item"], names["item"]))
    if not (is_complete or for_init):
        _recognise_conditions(log, sample)
        if source.whole_ids is None:
            whole_ids = tuple(_roles_with_float_ids(log, sample))
            log.record("whole_ids", whole_ids, f"whole_ids: {', '.join(whole_ids)}")
    for setting in ("events", "type_weights"):
        if getattr(source, setting) and "type" not in names:
            raise InputError(f"source.{setting} needs source.columns.type, the types' column.")
    return log


def _check_named_columns(log: Recognition) -> None:
    """Refuses a column that no file has, and two roles for one column, such as ID and id."""
    first = log.first
    for role, name in log.source.columns.pairs():
        # Any row of JSON may bring a value or a type that the first ones lack.
        may_follow = role in ("value", "type", "status") and first.table.may_have(name)
        if not (may_follow or any(table.find(name) for table in first.tables())):
            raise first.table.missing_column(name, f"source.columns.{role}")
    if clash := role_clash(log.columns):
        raise InputError(f"source.columns: {clash}.")


def _recognise_time(log: Recognition, times_optional: bool) -> None:
    if log.is_unset("time") and log.source.has_times:
        choice = columns.time_columns(log.first, log.taken)
        if times_optional and isinstance(choice, Question) and choice.answers == [NONE]:
            log.source = log.source.model_copy(update={"time_format": NONE})
        else:
            log.record_column("time", choice)
    if (names := log.source.columns.names_of("time")) and not log.source.time_format:
        log.record("time_format", columns.time_format(log.first, names))


def _recognise_optional_columns(log: Recognition, is_complete: bool) -> pd.DataFrame:
    """Chooses the other roles' columns. Returns the first rows' `user`, `item` and `value`."""
    source, table = log.source, log.first.table
    roles = ("type", "value", "status", *(() if is_complete else ("price", "basket", "title")))
    groups = {
        role: columns.possible_columns(table, role, log.taken)
        for role in roles
        if log.is_unset(role)
    }
    if "value" in groups and is_complete and table.format not in ("movielens", "netflix"):
        groups["value"] = [group for group in groups["value"] if is_quantity(group[0])]
    if "price" in groups:
        item = dict(log.columns).get("item", "")
        groups["price"] = [columns.prices_of_item(names, item, source) for names in groups["price"]]
    possible = {role: list(dict.fromkeys(chain(*groups[role]))) for role in groups}
    known = [name for role, name in dict(log.columns).items() if role != "time"]
    cells = log.first.text([*filter(table.may_have, known), *chain(*possible.values())])

    def cells_of(*roles: str) -> pd.DataFrame:
        by_role = {role: cells.get(dict(log.columns).get(role, "")) for role in roles}
        return pd.DataFrame(by_role, cells.index, dtype=object)

    ids = cells_of("user", "item")
    if "type" in possible:
        needs_types = source.events or source.type_weights
        only_known = is_complete and not needs_types
        choice = columns.type_column(possible["type"], cells, ids["item"], only_known)
        log.record_column("type", choice or tuple(possible["type"][:1] if needs_types else ()))
    if "value" in possible:
        log.record_column("value", columns.value_column(groups["value"], cells))
    if "status" in possible:
        log.record_column("status", columns.status_columns(possible["status"], cells, ids, source))
    free = [name for name in possible.get("price", ()) if name not in log.taken]
    log.record_column("price", columns.price_column(free, cells))
    for role, choose in (("basket", columns.basket_column), ("title", columns.title_column)):
        free = [name for name in possible.get(role, ()) if name not in log.taken]
        log.record_column(role, choose(free, cells, ids))
    return cells_of("user", "item", "value")


def _recognise_added_columns(log: Recognition, newest: FirstRows) -> None:
    """Finds a type or a status that the export has gained since its first file."""
    added = {*map(normalised_name, newest.header)} - {*map(normalised_name, log.first.header)}
    if added and (log.is_unset("type") or log.is_unset("status")):
        in_newest = Recognition(log.source, newest)
        _recognise_optional_columns(in_newest, is_complete=True)
        for role, name in dict(in_newest.columns).items():
            if role in ("type", "status") and log.is_unset(role) and normalised_name(name) in added:
                log.record_column(role, (name,))


def _recognise_conditions(log: Recognition, sample: pd.DataFrame) -> None:
    """Recognises `filter` and `dislikes`."""
    names = dict(log.columns)
    values = as_numbers(pa.array(sample["value"], pa.string(), from_pandas=True), ".")
    sample = sample.assign(value=values.to_numpy(zero_copy_only=False))
    filters = [] if log.source.filter else list(filter_conditions(sample, names))
    sql = " and ".join(condition.sql for condition in filters)
    if doubtful := [condition for condition in filters if condition.is_doubtful]:
        text = f"At the start of the log, {doubtful[0]}, which may stand for none."
        log.questions.append(Question("filter", text, [sql, "true"]))
    else:
        log.record("filter", sql)
    if not log.source.dislikes and (dislikes := dislike_condition(sample, names)):
        log.record("dislikes", dislikes.sql)


def _roles_with_float_ids(log: Recognition, sample: pd.DataFrame) -> Iterator[str]:
    """Yields the roles whose ids are written like 17850.0, for `whole_ids`."""
    for role, name in log.columns:
        # The sample starts with the first file, so this check usually spares reading that again.
        if role in ("user", "item") and ".0" in " ".join(sample[role].dropna()):
            # Only the first file decides, or a later one could change the ids that are published.
            ids = log.first.text([name], max_files=1)[name].dropna().unique()
            # Where 7 stands beside 7.0, the run warns and leaves the choice to the user.
            if look_like_floats(ids) and not any(map(str.isdigit, ids)):
                yield role
