"""A log that is a DataFrame, which a caller gives to the API. Nothing of it is written to disk."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import EVENT_SCHEMA
from evenhand.ingest.parts import CountedPart, Part, RowCounts
from evenhand.ingest.recognition.meanings import MAX_EVENT_TYPES
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import EventColumns, SourceSettings
from evenhand.ingest.sources.base import FrozenInput, IngestRequest, IngestStats, Source
from evenhand.ingest.sources.row_sources import Snapshot
from evenhand.ingest.sources.table import SAMPLE_ROWS, TableReader, as_events
from evenhand.settings import validated
from evenhand.spark import tables

# The keys of a pipeline's `source` that apply to a DataFrame. The others are about files.
SOURCE_KEYS = (
    "columns",
    "events",
    "time_format",
    "item_separator",
    "decimal",
    "filter",
    "dislikes",
    "whole_ids",
    "type_weights",
)


class DataFrameSource(Source):
    """A DataFrame, whose rows are recognised and parsed as a table's are, with times in UTC.

    It asks less of its rows than a pipeline does of its log. A column that is named after a role
    has that role, there need be no times, a value may be empty, and rows without a user or an
    item never fail validation. The date is that of the newest event, and filtered rows are in no
    count. Spark keeps the parsed rows, so only the instance that ingested them can give them.

    Args:
        frame: The events.
        settings: Some of the `SOURCE_KEYS`, as in a pipeline file.
    """

    def __init__(self, frame: DataFrame, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(_source_settings(frame.columns, settings or {}), "UTC")
        self._frame = frame

    def ingest(self, request: IngestRequest) -> IngestStats:
        snapshot = Snapshot.of(self.settings, self._frame)
        sample = snapshot.first_rows(SAMPLE_ROWS)
        schema = infer_schema(self.settings, self.zone, [sample], times_optional=True)
        rows = TableReader(snapshot, schema, ErasedUsers({}), request.now).parsed()
        # A value is often there for only some events, such as those that were rated.
        lacks_value = F.col("reason") == f"{schema.source.columns.value} is empty"
        rows = rows.withColumn("reason", F.when(~lacks_value, F.col("reason")))
        needed = [*EVENT_SCHEMA.names, "reason", "day", "unknown_status"]
        rows = rows.where(~F.col("filtered")).select(needed).localCheckpoint()

        groups = _count_groups(rows)
        warnings = _check_rejected(groups, schema.source.columns, request.validation.max_rejected)
        parts = [_as_part(group) for group in groups]
        total = RowCounts.sum(part.total for part in parts)
        if total.newest is None:
            raise InputError("There are no events with both a user and an item.")
        counted = [CountedPart(self.settings.address, part, part.total) for part in parts]
        date = self._date_of(total.newest)
        stats = IngestStats(schema, date, counted, total, total, warnings=warnings)
        self._frozen = self._freeze(stats)
        self._has_guests = any(group["is_guest"] and not group["reason"] for group in groups)
        self._usable = rows.where(F.isnull("reason"))
        return stats

    @property
    def frozen(self) -> FrozenInput:
        return self._frozen

    def events(self, spark: SparkSession, schema: str = tables.EVENTS) -> DataFrame:
        rows = self._usable.where(F.col("user").isNotNull())
        if not self._frozen.source.has_times:
            # Equal rows may well be repeat visits, so each gets its own basket and is no duplicate.
            rows = rows.withColumn("basket", F.monotonically_increasing_id().cast("string"))
        return as_events(rows, schema)

    def guests(self, spark: SparkSession) -> DataFrame | None:
        return as_events(self._usable.where(F.isnull("user"))) if self._has_guests else None


def _source_settings(columns: list[str], settings: Mapping[str, Any]) -> SourceSettings:
    """Checks the caller's settings, and gives each column that is named after a role that role."""
    if unusable := [key for key in settings if key not in SOURCE_KEYS]:
        raise InputError(
            f"source.{unusable[0]} is no setting for a DataFrame. "
            f"Those are: {', '.join(SOURCE_KEYS)}."
        )
    source = validated(SourceSettings, {**settings, "path": "the events"}, "source")
    taken = {name.lower() for _, name in source.columns.pairs()}
    roles = ["user", "item", "value", "price", *(["time"] if source.has_times else [])]
    by_name = {
        role: name
        for name in columns
        if (role := name.lower()) in roles and role not in taken
        if getattr(source.columns, role) is None
    }
    return source.model_copy(update={"columns": source.columns.model_copy(update=by_name)})


def _count_groups(rows: DataFrame) -> list[Row]:
    """Counts the rows of each kind that ingest tells apart, in one job."""
    totals = F.count("*").alias("rows"), F.min("day").alias("day"), F.max("time").alias("newest")
    return (
        rows.withColumn("is_guest", F.isnull("user"))
        .groupBy("reason", "dislike", "is_guest", "type", "unknown_status")
        .agg(*totals)
        # A column with more types than a log may have is refused later, by its name.
        .limit(20 * MAX_EVENT_TYPES)
        .collect()
    )


def _as_part(group: Row) -> Part:
    """Describes a group of rows as `write_part` would, but for the files."""
    if group["reason"]:
        return Part(total=RowCounts(rejected=group["rows"]))
    part = Part(total=RowCounts(events=group["rows"], newest=group["newest"]))
    if group["is_guest"]:
        part.total = RowCounts(filtered=group["rows"])
    if not group["dislike"]:
        part.types[(group["type"] or "").strip().lower()] = group["day"]
        if group["unknown_status"]:
            part.unknown_statuses[group["unknown_status"]] = group["day"]
    return part


def _check_rejected(groups: list[Row], columns: EventColumns, max_rejected: float) -> list[str]:
    """Returns a warning for each reason to reject rows. Raises `InputError` if they are too many.

    Rows without an id do not count towards that, since many logs have anonymous events.
    """
    rows_by_reason: Counter[str] = Counter()
    for group in groups:
        rows_by_reason[group["reason"]] += group["rows"]
    anonymous = {f"{name} is empty" for name in (columns.user, columns.item)}
    rejected = [(reason, rows) for reason, rows in rows_by_reason.most_common() if reason]
    faults = [(reason, rows) for reason, rows in rejected if reason not in anonymous]
    total = rows_by_reason.total()
    if sum(rows for _, rows in faults) > max_rejected * total:
        reason, rows = faults[0]
        raise InputError(f"{rows:,} of {total:,} events cannot be used, because {reason}.")
    return [f"Events that are left out because {reason}: {rows:,}." for reason, rows in rejected]
