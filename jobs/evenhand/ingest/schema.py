"""Settles how a log's rows become events: its columns, and how its times are written."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

import pyarrow as pa

from evenhand.errors import printable
from evenhand.ingest.readers import times
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile, open_log_file
from evenhand.ingest.readers.times import joined_time
from evenhand.ingest.recognition.event_types import event_roles
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.recognition.statuses import question_about
from evenhand.ingest.recognition.time_columns import usual_time_format
from evenhand.ingest.settings import NONE, SourceSettings

# Raise this when the same file and settings would give other events, so that parts are made anew.
READER_VERSION = 7
# Some of a log's files may lack the columns of these roles.
DISPENSABLE = ("title", "basket", "type", "status")


@dataclass(frozen=True)
class SourceSchema:
    """A source with its columns filled in. With a file's bytes and path, it decides the events."""

    source: SourceSettings
    zone: str
    # For a table whose times have no declared format: that of its first rows.
    usual_unit: str | None = None
    # What was recognised rather than set, as phrases for the run's summary.
    recognised: tuple[str, ...] = ()
    # By naming the column of statuses, the user accepts the unknown ones as purchases.
    accepts_unknown_statuses: bool = True

    def __post_init__(self) -> None:
        # From here on, what is set to none and what is unset are the same.
        nones = {role: None for role, name in self.source.columns if name == NONE}
        plain = {"columns": self.source.columns.model_copy(update=nones)}
        whole_ids = {"whole_ids": self.source.whole_ids or ()}
        object.__setattr__(self, "source", self.source.model_copy(update=plain | whole_ids))

    @property
    def time_zone(self) -> ZoneInfo:
        return ZoneInfo(self.zone)

    @property
    def columns(self) -> dict[str, str]:
        """Each role's column, as messages name it. A time in parts is `year + month + day`."""
        named: dict[str, str] = {}
        for role, name in self.source.columns.pairs():
            named[role] = f"{named[role]} + {name}" if role in named else name
        return named

    @property
    def time_columns(self) -> list[str]:
        return self.source.columns.names_of("time")

    @property
    def key(self) -> str:
        unrelated = {
            "path",
            "table",
            "url_env",
            "driver",
            "events",
            "type_weights",
            "missing_files",
            "changed_files",
        }
        settings = self.source.model_dump_json(exclude=unrelated)
        return hashlib.sha256(f"{READER_VERSION} {self.zone} {settings}".encode()).hexdigest()[:16]

    def with_event_roles(self, types: Iterable[dict[str, int]], last_day: int) -> "SourceSchema":
        """This mapping with a role for each type that occurs up to `last_day`.

        `types` has, for each part of the log, the first day of each type in it.
        """
        first_days: dict[str, int] = {}
        for name, day in (pair for part in types for pair in part.items() if pair[1] <= last_day):
            first_days[name] = min(day, first_days.get(name, day))
        roles = event_roles(self.source, first_days, last_day if self.source.has_times else None)
        if isinstance(roles, Question):
            raise roles.error()
        said = self.source.events.by_type() if self.source.events else {}
        unsaid = {role: [x for x in names if x.lower() not in said] for role, names in roles or ()}
        phrases = (f"{role}: {', '.join(names)}" for role, names in unsaid.items() if names)
        source = self.source.model_copy(update={"events": roles})
        return replace(self, source=source, recognised=(*self.recognised, *map(printable, phrases)))

    def require_known_statuses(self, unknown: Iterable[dict[str, int]], last_day: int) -> None:
        """Stops if an order up to `last_day` has a status that may or may not mean a purchase.

        `unknown` has, for each part of the log, the first day of each such status in it.
        """
        names = {name for part in unknown for name, day in part.items() if day <= last_day}
        if names and not self.accepts_unknown_statuses:
            raise question_about(sorted(names), self.source.columns.names_of("status")).error()

    def open(self, file: File) -> TabularFile:
        return open_log_file(file, self.source)

    def names_in(self, table: TabularFile) -> list[str]:
        """The mapped columns as that file spells them."""
        pairs = () if table.is_blank else self.source.columns.pairs()
        return [
            table.column(name, f"source.columns.{role}")
            for role, name in pairs
            if role not in DISPENSABLE or table.may_have(name)
        ]

    def time_cells(self, rows: Rows, table: TabularFile) -> pa.Array:
        """The time column as the file has it, or its parts put together."""
        names = [table.column(name, "source.columns.time") for name in self.time_columns]
        return joined_time({name: rows.columns[name] for name in names})

    def instants(self, cells: pa.Array) -> pa.Array:
        """Reads the cells as instants, null where one holds no time that an event can have."""
        time_format = self.source.time_format
        return times.null_if_implausible(
            times.read_times(cells, time_format, self.zone), time_format
        )


def infer_schema(source: SourceSettings, zone: str, files: Sequence[File]) -> SourceSchema:
    """Recognises what `source` leaves unset in `files`, the oldest first. A question stops it."""
    found = recognise_log(source, files)
    if found.questions:
        raise found.questions[0].error()
    mapping = SourceSchema(
        found.source,
        zone,
        recognised=tuple(map(printable, found.recognised)),
        accepts_unknown_statuses=source.columns.status is not None,
    )
    if files[0].rows and len(mapping.time_columns) == 1 and not mapping.source.time_format:
        # A condition on epoch numbers can be pushed down only in their unit.
        return replace(
            mapping, usual_unit=usual_time_format(found.first.table, mapping.time_columns)
        )
    return mapping
