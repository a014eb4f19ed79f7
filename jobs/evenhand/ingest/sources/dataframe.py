"""Reads a caller's DataFrame of events as a run reads a table, with the same recogniser."""

import datetime as dt
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from evenhand.config.load import validated
from evenhand.errors import InputError
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import EPOCH_DAY
from evenhand.ingest.readers.files import File
from evenhand.ingest.recognition.event_types import MAX_EVENT_TYPES
from evenhand.ingest.recognition.log import recognise_log
from evenhand.ingest.schema import infer_schema
from evenhand.ingest.settings import EventColumns, SourceSettings, ValidationSettings
from evenhand.ingest.sources.snapshots import Snapshot
from evenhand.ingest.sources.table import SAMPLE_ROWS, TableLog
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


@dataclass(frozen=True)
class Events:
    """The usable rows of a caller's DataFrame, and how they were read."""

    # Both are `tables.EVENTS`. A guest's row has a basket and no user.
    rows: DataFrame
    guests: DataFrame | None
    # The caller's settings, completed with what was recognised.
    source: SourceSettings
    recognised: list[str]
    # The day of the newest event, in UTC.
    date: dt.date
    warnings: list[str]


def read_events(frame: DataFrame, settings: Mapping[str, Any] | None) -> Events:
    """Recognises and checks the events. `settings` are keys of a pipeline file's `source`."""
    source = _source(frame, settings or {})
    snapshot = Snapshot.of(source, frame)
    sample = snapshot.first_rows(SAMPLE_ROWS)
    if _has_no_time_column(source, sample):
        source = source.model_copy(update={"time_format": "none"})
    mapping = infer_schema(source, "UTC", [sample])
    judged = TableLog(snapshot, mapping, ErasedUsers({}), dt.datetime.now(dt.UTC)).judged()
    # In a DataFrame, a value is often there for only some events, such as those that were rated.
    no_value = F.col("reason") == f"{mapping.source.columns.value} is empty"
    judged = judged.withColumn("reason", F.when(~no_value, F.col("reason")))
    kept = [*tables.field_names(tables.EVENTS), "reason", "day", "unknown_status"]
    judged = judged.where(~F.col("filtered")).select(kept).localCheckpoint()

    groups = (
        judged.withColumn("is_guest", F.isnull("user"))
        .groupBy("reason", "dislike", "is_guest", "type", "unknown_status")
        .agg(F.count("*").alias("rows"), F.min("day").alias("first"), F.max("day").alias("last"))
        # A column with more types than a log may have is refused below, by its name.
        .limit(20 * MAX_EVENT_TYPES)
        .collect()
    )
    usable = [group for group in groups if not group["reason"]]
    first_days = [
        {(group["type"] or "").strip().lower(): group["first"]}
        for group in usable
        if not group["dislike"]
    ]
    last_day = max((group["last"] for group in usable if not group["is_guest"]), default=None)
    rejected: Counter[str] = Counter()
    for group in groups:
        rejected[group["reason"]] += group["rows"]
    warnings = _about_rejected(rejected, mapping.source.columns)
    if last_day is None:
        raise InputError("There are no events with both a user and an item.")
    unknown = (x for x in usable if x["unknown_status"] and not x["dislike"])
    mapping.require_known_statuses(({x["unknown_status"]: x["first"]} for x in unknown), last_day)
    mapping = mapping.with_event_roles(first_days, last_day)

    rows = judged.where(F.isnull("reason")).withColumn("time", F.timestamp_micros("time"))
    rows = rows.select(tables.field_names(tables.EVENTS))
    guests = rows.where(F.isnull("user")) if any(x["is_guest"] for x in usable) else None
    rows = rows.where(F.col("user").isNotNull())
    if not source.has_times:
        # Equal rows may well be repeat visits, so each gets a basket of its own and is no copy.
        rows = rows.withColumn("basket", F.monotonically_increasing_id().cast("string"))
    date = EPOCH_DAY + dt.timedelta(last_day)
    return Events(rows, guests, mapping.source, list(mapping.recognised), date, warnings)


def _source(frame: DataFrame, settings: Mapping[str, Any]) -> SourceSettings:
    """The settings, in which a column that is named after a role has that role."""
    if unusable := [key for key in settings if key not in SOURCE_KEYS]:
        raise InputError(
            f"source.{unusable[0]} is no setting for a DataFrame. "
            f"Those are: {', '.join(SOURCE_KEYS)}."
        )
    source = validated(SourceSettings, {**settings, "path": "the events"}, "source")
    taken = {name.lower() for _, name in source.columns.pairs()}
    roles = ["user", "item", "value", *(["time"] if source.has_times else [])]
    by_name = {
        role: name
        for name in frame.columns
        if (role := name.lower()) in roles and role not in taken
        if getattr(source.columns, role) is None
    }
    return source.model_copy(update={"columns": source.columns.model_copy(update=by_name)})


def _has_no_time_column(source: SourceSettings, sample: File) -> bool:
    """Whether the events have no times. Unlike a pipeline file, a call need not say so."""
    if source.columns.time or source.time_format:
        return False
    questions = recognise_log(source, [sample]).questions
    return any(x.key == "time_format" and list(x.answers) == ["none"] for x in questions)


def _about_rejected(rows_by_reason: Counter[str], columns: EventColumns) -> list[str]:
    """A warning for each reason to reject rows. Raises if as many are faulty as would stop a run.

    Rows without an id are no such fault, since many logs have anonymous events.
    """
    anonymous = {f"{name} is empty" for name in (columns.user, columns.item)}
    rejected = [(reason, rows) for reason, rows in rows_by_reason.most_common() if reason]
    faults = [(reason, rows) for reason, rows in rejected if reason not in anonymous]
    total = rows_by_reason.total()
    if sum(rows for _, rows in faults) > ValidationSettings().max_rejected * total:
        reason, rows = faults[0]
        raise InputError(f"{rows:,} of {total:,} events cannot be used, because {reason}.")
    return [f"Events that are left out because {reason}: {rows:,}." for reason, rows in rejected]
