"""The `Source` protocol, with what every source is asked and what it answers.

Its three subclasses differ in where a run's events are kept: in the archive, in a table, or in
memory. A new place to read rows from needs no fourth, but only a `RowSource` (`row_sources.py`).
"""

import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zoneinfo import ZoneInfo

import pandas as pd
from pydantic import BaseModel
from pyspark.sql import DataFrame, SparkSession

from evenhand.errors import InputError
from evenhand.ingest.events import day_number, end_of_day, instant_of
from evenhand.ingest.parts import CountedPart, RowCounts
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.settings import SourceSettings, ValidationSettings
from evenhand.spark import tables
from evenhand.spark.parquet import read_files_in_python
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

# The file in a run's work folder that holds its `FrozenInput`.
FROZEN_INPUT_FILE = "pinned.json"
# So many events show which column of the items file, or of the users file, holds the log's ids.
SAMPLE_EVENTS = 20_000


@dataclass(frozen=True)
class IngestRequest:
    """What a run asks of its source."""

    workers: Workers
    now: dt.datetime
    # The run's date. Without one, the source chooses it.
    date: dt.date | None = None
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    # Whether a run for that date is a production run, as opposed to a trial or a backfill. Only
    # such a run may change what other runs read.
    is_production: Callable[[dt.date], bool] = lambda _: True
    # Lets a trial add files to the archive until the first production run.
    may_start_archive: bool = False


@dataclass
class IngestStats:
    """What a source read for a run, and what became of every row."""

    schema: SourceSchema
    date: dt.date
    parts: list[CountedPart]
    # The rows up to the run's date, and all rows.
    counted: RowCounts
    total: RowCounts
    # Rows that are in neither: those of erased users, and later ones that were not read.
    erased: int = 0
    unread: int = 0
    warnings: list[str] = field(default_factory=list)
    rejected_folder: Location | None = None
    # What was read, as the fields `input`, `input_files` and `files_read` of the run's result.
    inputs: dict[str, Any] = field(default_factory=dict)

    def counts(self) -> dict[str, int]:
        """Returns the run's row counts. `rows` is the sum of the others."""
        return {
            "rows": self.total.rows + self.erased + self.unread,
            "filtered": self.counted.filtered + self.erased,
            "rejected": self.counted.rejected,
            "later": self.total.rows - self.counted.rows + self.unread,
            "events": self.counted.events,
        }


class FrozenInput(BaseModel):
    """Fixes which events a run reads, so that all its stages see the same ones."""

    date: dt.date
    # The pipeline's `source`, completed with what was recognised in the log.
    source: SourceSettings
    # How many rows `Source.events` must give.
    events: int
    # The parts' files of events, and of guests' rows.
    parts: list[str]
    guests: list[str]


class Source(ABC):
    """A log, from which one run reads its events.

    `ingest` is called once. The other methods may be called later, on another instance in
    another process, and must give the same events whatever has happened to the log since.

    Args:
        settings: The pipeline's `source`.
        zone: The pipeline's `timezone`, in which days begin and end.
    """

    def __init__(self, settings: SourceSettings, zone: str) -> None:
        self.settings, self.zone = settings, zone

    @abstractmethod
    def ingest(self, request: IngestRequest) -> IngestStats:
        """Recognises, reads and counts the log's rows, and freezes the events for the run.

        Raises:
            InputError: The log is ambiguous, has no events, or has too many unusable rows.
        """

    @property
    @abstractmethod
    def frozen(self) -> FrozenInput:
        """What `ingest` has frozen."""

    @abstractmethod
    def events(self, spark: SparkSession, schema: str = tables.EVENTS) -> DataFrame:
        """Returns the events up to the end of the run's day. Duplicates are still among them.

        `schema` says which of their columns are wanted, and may be `tables.EVENT_ATTRIBUTES` too.
        """

    @abstractmethod
    def guests(self, spark: SparkSession) -> DataFrame | None:
        """Returns the rows that have a basket and no user, like `events`, or None without any."""

    def sample_ids(self, spark: SparkSession | None, role: str) -> pd.Series:
        """Returns the `item` or `user` of some events, by which a column of ids is recognised."""
        assert spark
        rows = self.events(spark).select(role).limit(SAMPLE_EVENTS).collect()
        return pd.Series([row[role] for row in rows], dtype=object)

    def _last_date(self, request: IngestRequest) -> dt.date:
        """Returns the last day whose rows may count: the run's date, or else yesterday."""
        today = request.now.astimezone(ZoneInfo(self.zone)).date()
        if request.date and request.date > today:
            raise InputError(
                f"The date {request.date} is in the future: it is {today} in {self.zone}."
            )
        return request.date or today - dt.timedelta(1)

    def _run_date(self, request: IngestRequest, total: RowCounts) -> dt.date:
        """Returns the date asked for, or else the newest event's, but at the latest yesterday."""
        last_date = self._last_date(request)
        if request.date or total.newest is None or not self.settings.has_times:
            return last_date
        return min(self._date_of(total.newest), last_date)

    def _date_of(self, microseconds: int) -> dt.date:
        return instant_of(microseconds).astimezone(ZoneInfo(self.zone)).date()

    def _freeze(self, stats: IngestStats) -> FrozenInput:
        """Gives each event type its role in `stats.schema`, and returns the run's input."""
        if not stats.counted.events:
            raise InputError(self._why_no_events(stats))
        parts, last_day = [each.part for each in stats.parts], day_number(stats.date)
        stats.schema.require_known_statuses((part.unknown_statuses for part in parts), last_day)
        stats.schema = stats.schema.with_event_roles((part.types for part in parts), last_day)
        events = (each.part.events_file for each in stats.parts if each.counts.events)
        guests = (each.part.guests_file for each in stats.parts if each.counts.rows)
        return FrozenInput(
            date=stats.date,
            source=stats.schema.source,
            events=stats.counted.events,
            parts=list(filter(None, events)),
            guests=list(filter(None, guests)),
        )

    def _why_no_events(self, stats: IngestStats) -> str:
        name, total = self.settings.address, stats.total
        if total.oldest is not None:
            return (
                f"{name} has no events up to {stats.date}: its first is on "
                f"{self._date_of(total.oldest)}, so give that day or a later one as --date."
            )
        if stats.counts()["later"] or not total.rows:
            # The rows that would tell more were not read.
            passing = " that pass source.filter" if self.settings.filter else ""
            return f"{name} has no events up to {stats.date}{passing}."
        if total.filtered:
            return f"source.filter leaves no event of the {total.rows:,} rows in {name}."
        return f"{name} has no usable rows."


class StoredSource(Source):
    """A source that keeps its `FrozenInput` in the run's work folder, for other processes.

    Args:
        root: The pipeline's folder.
        work: The run's work folder, which lies beside those of the other runs.
    """

    def __init__(self, settings: SourceSettings, zone: str, root: Location, work: Location) -> None:
        super().__init__(settings, zone)
        self._root, self._work = root, work

    @property
    @abstractmethod
    def _folder(self) -> Location:
        """The folder under which its parts are written."""

    @property
    def frozen(self) -> FrozenInput:
        return FrozenInput.model_validate((self._work / FROZEN_INPUT_FILE).read_json())

    def events(self, spark: SparkSession, schema: str = tables.EVENTS) -> DataFrame:
        return self._read(spark, self.frozen, schema, of_guests=False)

    def guests(self, spark: SparkSession) -> DataFrame | None:
        frozen = self.frozen
        return self._read(spark, frozen, tables.EVENTS, of_guests=True) if frozen.guests else None

    def _write_frozen(self, stats: IngestStats) -> None:
        frozen = self._freeze(stats)
        (self._work / FROZEN_INPUT_FILE).write_json(
            frozen.model_dump(mode="json", exclude_defaults=True)
        )

    def _read(
        self, spark: SparkSession, frozen: FrozenInput, schema: str, of_guests: bool
    ) -> DataFrame:
        files = [self._folder / name for name in (frozen.guests if of_guests else frozen.parts)]
        return read_files_in_python(spark, files, schema, before=end_of_day(frozen.date, self.zone))
