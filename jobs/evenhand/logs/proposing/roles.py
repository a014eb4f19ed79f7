"""Chooses a log's columns and its time format, and asks where the log does not show them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from evenhand.config.load import validated
from evenhand.config.source import EventColumns, Source
from evenhand.errors import InputError
from evenhand.logs.ingesting import mapping, recognising
from evenhand.logs.ingesting.recognising import first_cells, holds_times
from evenhand.logs.reading import times
from evenhand.logs.reading.columns import describe, loose, shortened
from evenhand.logs.reading.files import File
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.time_parts import joined_time
from evenhand.logs.reading.values import as_numbers, as_text, matches

# The answer for a role that no column has.
NONE = "none"
# Ids and amounts can be as large as epoch numbers, so a column of numbers needs such a name.
_NAME_OF_A_TIME = r"time|date|stamp|epoch|unix|when|creat|(ts|dt|dat|edat|edon)$"


@dataclass(frozen=True)
class Question:
    """What only the user knows. `key` is under `source`, and an answer is a flag with a value."""

    key: str
    text: str
    answers: Sequence[tuple[str, str]]


@dataclass
class Roles:
    """Each role's columns (several only for a time in parts), and what is left to ask."""

    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    time_format: str | None = None
    questions: list[Question] = field(default_factory=list)

    @property
    def taken(self) -> list[str]:
        return [name for names in self.columns.values() for name in names]

    @property
    def asks_about_times(self) -> bool:
        return any(question.key in ("columns.time", "time_format") for question in self.questions)

    @property
    def settings(self) -> EventColumns:
        named = {role: own if len(own) > 1 else own[0] for role, own in self.columns.items() if own}
        return validated(EventColumns, named, "--column")


def choose_roles(
    source: Source, named: Mapping[str, str], first: Table, files: list[File]
) -> Roles:
    """Chooses each role's column and the time format, or a question to ask instead.

    `named` are the user's own answers, and `first` is the first of `files` that has rows.
    """
    given = {role: _named_columns(role, name, first) for role, name in named.items()}
    roles = Roles(given, NONE if given.get("time") == () else source.time_format)
    for role in ("user", "item"):
        if role not in given:
            _decide(roles, role, [(name,) for name in first.candidates(role, roles.taken)], first)
    ids = [name for role in ("item", "user") for name in roles.columns.get(role, ())]
    first = recognising.by_element(first, ids)
    if "time" not in given and roles.time_format != NONE:
        found = _possible_times(first, roles.taken)
        if found or roles.questions:
            _decide(roles, "time", found, first)
        else:
            roles.time_format = NONE
    optional = recognising.optional_columns(first, roles.taken, roles.settings.item)
    roles.columns = {role: (name,) for role, name in optional.items()} | roles.columns
    if roles.columns.get("time") and not roles.time_format:
        log = mapping.Mapping(source.model_copy(update={"columns": roles.settings}), "UTC")
        _choose_time_format(roles, log, first, files)
    return roles


def _named_columns(role: str, name: str, table: Table) -> tuple[str, ...]:
    if found := table.find(name):
        return (found,)
    if name == NONE and role not in ("user", "item"):
        return ()
    parts = [part.strip() for part in re.split("[,+]", name)] if role == "time" else [name]
    if missing := [part for part in parts if not table.find(part)]:
        raise table.lacks(missing[0], f"--column {role}")
    return tuple(table.column(part, role) for part in parts)


def _decide(roles: Roles, role: str, found: list[tuple[str, ...]], table: Table) -> None:
    if len(found) == 1:
        roles.columns[role] = found[0]
        return
    options = [",".join(names) for names in found]
    choice = f"it could be {' or '.join(options)}" if found else describe(table.header)
    answers = options or (["NAME", NONE] if role == "time" else ["NAME"])
    roles.questions.append(
        Question(
            f"columns.{role}",
            f"Name the log's {role} column: {choice}.",
            [("--column", f"{role}={answer}") for answer in answers],
        )
    )


def _possible_times(table: Table, taken: list[str]) -> list[tuple[str, ...]]:
    """The columns that could be the time: by name and cells, else by cells, else by name."""

    def cells(names: tuple[str, ...]) -> pa.Array:
        return joined_time(first_cells(table, names))

    named = recognising.times_by_name(table, taken)
    if found := [names for names in named if holds_times(cells(names))]:
        events = [own for own in found if not re.search(recognising.NOT_WHEN, loose(own[0]))]
        if events:
            return events
    if parts := recognising.date_in_parts(table, taken):
        return [parts]
    free = recognising.free_columns(table, taken)
    by_cells = [
        recognising.with_time_of_day(table, (name,), taken)
        for name, own in first_cells(table, free).items()
        # A name that is itself a time is the first row of a file without a header.
        if holds_times(own) and not holds_times(pa.array([name]))
        if re.search(_NAME_OF_A_TIME, loose(name)) or not times.is_number(as_text(own)).true_count
    ]
    return by_cells or [own for own in named if own[0] in free and not _are_amounts(cells(own))]


def _are_amounts(cells: pa.Array) -> bool:
    """Whether these are numbers such as durations, which not even a spreadsheet calls days."""
    numbers = as_numbers(cells, ".").drop_null().to_numpy()
    lowest, highest = mapping.SPREADSHEET_DAYS
    are_numbers = len(numbers) * 2 > len(as_text(cells).drop_null())
    return are_numbers and not ((numbers >= lowest) & (numbers <= highest)).all()


def _choose_time_format(
    roles: Roles, log: mapping.Mapping, first: Table, files: list[File]
) -> None:
    def ask(doubt: str, *formats: str) -> None:
        answers = [("--time-format", own) for own in formats]
        roles.questions.append(Question("time_format", f"{doubt}.", answers))

    try:
        roles.time_format = mapping.settle_time_format(log, files)
    except mapping.AmbiguousTimes as error:
        ask(error.doubt, *error.formats)
        return
    name = log.columns["time"]
    if roles.time_format == "seconds":
        raise InputError(
            f"Column {name} has small numbers, which are no times: name another with "
            "--column time=NAME, or add --column time=none if there is none."
        )
    cells = joined_time(first_cells(first, log.time_columns))
    text = as_text(cells).drop_null()
    if roles.time_format or pa.types.is_temporal(cells.type) or not len(text):
        return
    if matches(text, r"^\d{4}-\d\d-\d\d").true_count * 2 > len(text):
        roles.time_format = "iso"
    elif times.is_number(text).false_count == 0:
        roles.time_format = times.epoch_unit(map(float, text.to_pylist()))
    elif not holds_times(text):
        example = shortened(text[0].as_py(), 40)
        ask(
            f"Column {name} has times such as {example}, which need a pattern like %d/%m/%Y %H:%M",
            "PATTERN",
        )
