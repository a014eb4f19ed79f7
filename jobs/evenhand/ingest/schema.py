"""A log's schema: which column has which role, and how its cells are to be read."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from evenhand.errors import printable
from evenhand.ingest.readers import times
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile, open_log_file
from evenhand.ingest.recognition.columns import usual_time_format
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.recognition.meanings import event_roles, question_about_statuses
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import NONE, SourceSettings

# Raise this when the same file and settings would give other events, so that parts are made anew.
READER_VERSION = 8
# Some of a log's files may lack the columns of these roles.
OPTIONAL_ROLES = ("title", "basket", "type", "status", "user_attributes", "price")
# The settings that have no effect on the part that a file gives.
_NOT_IN_KEY = {
    *("path", "table", "url_env", "driver"),
    *("events", "type_weights", "missing_files", "changed_files"),
}


@dataclass(frozen=True)
class SourceSchema:
    """A pipeline's `source` with all that was recognised filled in, and its time zone.

    Together with a file's path and bytes, it decides which events the file gives.
    """

    source: SourceSettings
    zone: str
    # For a table whose times have no declared format: the unit of its first epoch numbers.
    epoch_unit: str | None = None
    # What was recognised rather than set, as phrases for the run's summary.
    recognised: tuple[str, ...] = ()
    # By naming the column of statuses, the user accepts the unknown ones as purchases.
    accepts_unknown_statuses: bool = True

    def __post_init__(self) -> None:
        # Recognition is over, so what is set to none and what is unset are now the same.
        unset = {role: None for role, name in self.source.columns if name == NONE}
        changes = {
            "columns": self.source.columns.model_copy(update=unset),
            "whole_ids": self.source.whole_ids or (),
        }
        object.__setattr__(self, "source", self.source.model_copy(update=changes))

    @property
    def columns(self) -> dict[str, str]:
        """Each role's column, as messages name it. A time in parts is `year + month + day`."""
        columns: dict[str, str] = {}
        for role, name in self.source.columns.pairs():
            columns[role] = f"{columns[role]} + {name}" if role in columns else name
        return columns

    @property
    def time_columns(self) -> list[str]:
        return self.source.columns.names_of("time")

    @property
    def key(self) -> str:
        """A hash that changes whenever the archive's parts must be made again."""
        left_out: dict[str, Any] = dict.fromkeys(_NOT_IN_KEY, True)
        # So the parts that were made before there were these roles stay valid.
        left_out["columns"] = {"user_attributes", "price"} - self.columns.keys()
        settings = self.source.model_dump_json(exclude=left_out)
        return hashlib.sha256(f"{READER_VERSION} {self.zone} {settings}".encode()).hexdigest()[:16]

    def open(self, file: File) -> TabularFile:
        return open_log_file(file, self.source)

    def names_in(self, file: TabularFile) -> list[str]:
        """Returns the columns that have a role, as that file spells them."""
        pairs = () if file.is_blank else self.source.columns.pairs()
        return [
            file.column(name, f"source.columns.{role}")
            for role, name in pairs
            if role not in OPTIONAL_ROLES or file.may_have(name)
        ]

    def instants(self, cells: pa.Array) -> pa.Array:
        """Reads the cells as instants, null where one holds no time that an event can have."""
        instants = times.read_times(cells, self.source.time_format, self.zone)
        return times.null_if_implausible(instants, self.source.time_format)

    def with_event_roles(self, types: Iterable[dict[str, int]], last_day: int) -> "SourceSchema":
        """Returns this schema with a role for each event type that occurs up to `last_day`.

        `types` has, for each part of the log, the first day of each type in it.
        """
        first_days: dict[str, int] = {}
        for name, day in (pair for part in types for pair in part.items() if pair[1] <= last_day):
            first_days[name] = min(day, first_days.get(name, day))
        roles = event_roles(self.source, first_days, last_day if self.source.has_times else None)
        if isinstance(roles, Question):
            raise roles
        configured = self.source.events.by_type() if self.source.events else {}
        phrases = [
            printable(f"{role}: {', '.join(recognised)}")
            for role, names in roles or ()
            if (recognised := [name for name in names if name.lower() not in configured])
        ]
        source = self.source.model_copy(update={"events": roles})
        return replace(self, source=source, recognised=(*self.recognised, *phrases))

    def require_known_statuses(self, unknown: Iterable[dict[str, int]], last_day: int) -> None:
        """Raises if an order up to `last_day` has a status that may or may not mean a purchase.

        `unknown` has, for each part of the log, the first day of each such status in it.
        """
        names = {name for part in unknown for name, day in part.items() if day <= last_day}
        if names and not self.accepts_unknown_statuses:
            raise question_about_statuses(sorted(names), self.source.columns.names_of("status"))


def infer_schema(
    source: SourceSettings, zone: str, files: Sequence[File], times_optional: bool = False
) -> SourceSchema:
    """Recognises what `source` leaves unset.

    Args:
        files: The log's files, the oldest first, or one that holds a table's first rows.
        times_optional: Whether a log without a time column may do without `time_format: none`.

    Raises:
        InputError: Something is ambiguous. The message gives the line to add.
    """
    recognition = recognise_log(source, files, times_optional=times_optional)
    if recognition.questions:
        raise recognition.questions[0]
    schema = SourceSchema(
        recognition.source,
        zone,
        recognised=tuple(map(printable, recognition.recognised)),
        accepts_unknown_statuses=source.columns.status is not None,
    )
    if files[0].rows and len(schema.time_columns) == 1 and not schema.source.time_format:
        # A condition on epoch numbers can be pushed down to a table only in their unit.
        unit = usual_time_format(recognition.first.table, schema.time_columns)
        return replace(schema, epoch_unit=unit)
    return schema
