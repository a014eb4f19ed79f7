"""Parts: the parsed rows of one file, span of a file or partition of a table, written once.

A part is up to four files, which a `Part` names and sums up:

    parts/NAME.parquet          its events
    parts/NAME-guests.parquet   its rows that have a basket and no user
    rejected/FILE-NAME.jsonl    its rejected rows, each with the reason
    days/NAME.parquet           its `RowCounts` for each day, if it has several days
"""

import datetime as dt
import json
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from evenhand.ingest.events import EVENT_SCHEMA
from evenhand.ingest.readers.values import matches, null_unless
from evenhand.ingest.recognition.meanings import MAX_EVENT_TYPES
from evenhand.storage import Location

# So many reasons for rejecting rows are remembered, and shown in a message.
MAX_EXAMPLES = 5
# Ids are never rewritten, but these forms show that a tool has taken them for numbers. They are
# looked for in the first events of each block.
# "pointed" is an id such as 17.0.
ID_FORMS = {"whole": r"^\d+$", "pointed": r"^\d+\.0$", "rounded": r"^\d[.,]\d+E\+\d\d$"}
IDS_TO_INSPECT = 1_000
# Dictionaries and statistics of ids would triple the time to write, and save no room.
_PARQUET_OPTIONS = {
    "use_dictionary": ["value", "type", "title", "basket", "user_attributes", "price"],
    "write_statistics": ["time"],
}
# How each field of `RowCounts` is aggregated.
_AGGREGATES = {
    "events": "sum",
    "filtered": "sum",
    "rejected": "sum",
    "oldest": "min",
    "newest": "max",
    "first_day": "min",
    "last_day": "max",
}
_COUNTS_SCHEMA = pa.schema(dict.fromkeys(_AGGREGATES, pa.int64()))


class RowCounts(BaseModel, frozen=True):
    """What became of some rows. Guests' rows are no events, and count as filtered."""

    events: int = 0
    filtered: int = 0
    rejected: int = 0
    # The times of the first and the last event, in microseconds.
    oldest: int | None = None
    newest: int | None = None
    # The day numbers of the first and the last row, whether or not it is an event.
    first_day: int | None = None
    last_day: int | None = None

    @property
    def rows(self) -> int:
        return self.events + self.filtered + self.rejected

    @staticmethod
    def sum(counts: Iterable["RowCounts"]) -> "RowCounts":
        counts = list(counts)
        # Most files are one part, and each night adds up every file of the log.
        if len(counts) == 1:
            return counts[0]
        functions: dict[str, Callable] = {"sum": sum, "min": min, "max": max}
        rows, totals = [vars(each) for each in counts], {}
        for name, aggregate in _AGGREGATES.items():
            if values := [row[name] for row in rows if row[name] is not None]:
                totals[name] = functions[aggregate](values)
        return RowCounts(**totals)

    @staticmethod
    def of(days: pa.Table) -> "RowCounts":
        """Adds up a table that has a column for each field."""
        totals = {name: getattr(pc, how)(days[name]).as_py() for name, how in _AGGREGATES.items()}
        return RowCounts(**{name: total for name, total in totals.items() if total is not None})


class RejectionSample(BaseModel):
    """A reason for rejecting rows, and the day of the first such row."""

    day: int
    reason: str


class Part(BaseModel):
    """The files of a part, and all that a run must know of its rows without reading them."""

    total: RowCounts = RowCounts()
    events_file: str | None = None
    guests_file: str | None = None
    rejected_file: str | None = None
    days_file: str | None = None
    examples: list[RejectionSample] = Field(default_factory=list)
    # The `ID_FORMS` that its ids have, such as "user pointed".
    id_forms: list[str] = Field(default_factory=list)
    # The first day of each event type, and of each order status of unknown meaning, in lower case.
    types: dict[str, int] = Field(default_factory=dict)
    unknown_statuses: dict[str, int] = Field(default_factory=dict)
    # The earliest time, in microseconds, of a row that was rejected for lying in the future.
    expires: int | None = None
    # Why its file could not be read.
    error: str | None = None

    def files(self) -> list[str]:
        names = self.events_file, self.guests_file, self.rejected_file, self.days_file
        return [name for name in names if name]

    def has_expired(self, now: dt.datetime) -> bool:
        """Whether the part must be made again, since a row of it no longer lies in the future."""
        return self.expires is not None and self.expires <= now.timestamp() * 1e6

    def counts_up_to(self, day: int, folder: Location) -> RowCounts:
        """Counts the rows up to that day. Only a day within the part costs reading a file."""
        if self.total.last_day is None or self.total.last_day <= day:
            return self.total
        if self.days_file is None or self.total.first_day is None or self.total.first_day > day:
            return RowCounts()
        days = (folder / self.days_file).read_table()
        return RowCounts.of(days.filter(pc.field("last_day") <= day))


class CountedPart(NamedTuple):
    """A part, with the file or table that it came from, and its rows up to the run's date."""

    origin: str
    part: Part
    counts: RowCounts


def write_part(
    name: str,
    blocks: Iterable[pa.RecordBatch],
    origin: str,
    folder: Location,
    now: dt.datetime,
    stores_events: bool = True,
) -> Part:
    """Sorts rows into events, guests' rows and rejected rows, and writes them under `folder`.

    Args:
        name: The start of the files' names.
        blocks: The rows, as `PARSED_ROWS`.
        origin: The path of the file or the name of the table that the rows came from.
        stores_events: If False, events and guests' rows are only counted.
    """
    part, block_counts = Part(), []
    # Each attempt has names of its own, so a task that Spark runs twice overwrites nothing.
    name = f"{name}-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        writers: dict[str, pq.ParquetWriter] = {}
        rejected_stream = None

        def write(file: str, rows: pa.RecordBatch) -> None:
            if not stores_events:
                return
            if file not in writers:
                stream = stack.enter_context(_create(folder / file))
                writer = pq.ParquetWriter(stream, EVENT_SCHEMA, **_PARQUET_OPTIONS)
                writers[file] = stack.enter_context(writer)
            writers[file].write_batch(rows.cast(EVENT_SCHEMA))

        for block in blocks:
            is_usable = pc.and_not(block["reason"].is_null(), block["filtered"])
            is_event = pc.and_(is_usable, block["user"].is_valid())
            is_rejected = pc.and_not(block["reason"].is_valid(), block["filtered"])
            block_counts.append(_count_by_day(block, is_event, is_rejected))
            _note_first_days(part.types, "type", block, is_usable)
            has_unknown_status = pc.and_(is_usable, block["unknown_status"].is_valid())
            if has_unknown_status.true_count:
                _note_first_days(part.unknown_statuses, "unknown_status", block, has_unknown_status)
            rows = block.select(EVENT_SCHEMA.names)
            if is_event.true_count:
                part.events_file, events = f"parts/{name}.parquet", rows.filter(is_event)
                write(part.events_file, events)
                part.id_forms = sorted({*part.id_forms, *_id_forms(events[:IDS_TO_INSPECT])})
            if is_usable.true_count > is_event.true_count:
                part.guests_file = f"parts/{name}-guests.parquet"
                write(part.guests_file, rows.filter(pc.and_not(is_usable, is_event)))
            if is_rejected.true_count:
                if rejected_stream is None:
                    label = re.sub(r"[^A-Za-z0-9-]+", "_", posixpath.basename(origin))
                    part.rejected_file = f"rejected/{label[:60]}-{name}.jsonl"
                    rejected_stream = stack.enter_context(_create(folder / part.rejected_file))
                rejected = block.filter(is_rejected)
                rejected_stream.write(_json_lines(origin, rejected))
                _note_rejected(part, rejected, now)
    if block_counts:
        days = _sum_by_day(pa.concat_tables(block_counts))
        part.total = RowCounts.of(days)
        if part.total.first_day != part.total.last_day:
            part.days_file = f"days/{name}.parquet"
            (folder / part.days_file).write_table(days)
    for file in filter(None, [*writers, part.rejected_file, part.days_file]):
        (folder / file).sync()
    return part


def counts_by_day(parts: Sequence[Part], folder: Location) -> dict[int, RowCounts]:
    """Adds up the rows of these parts for each day number, in order."""
    single_days = [vars(part.total) for part in parts if part.total.rows and not part.days_file]
    tables = [(folder / part.days_file).read_table() for part in parts if part.days_file]
    tables.append(pa.Table.from_pylist(single_days, _COUNTS_SCHEMA))
    days = _sum_by_day(pa.concat_tables(tables, promote_options="permissive")).sort_by("last_day")
    return {row["last_day"]: RowCounts(**row) for row in days.to_pylist()}


def _count_by_day(block: pa.RecordBatch, is_event: pa.Array, is_rejected: pa.Array) -> pa.Table:
    time = null_unless(is_event, block["time"])
    counts_of_each_row = {
        "events": is_event,
        "filtered": pc.invert(pc.or_(is_event, is_rejected)),
        "rejected": is_rejected,
        "oldest": time,
        "newest": time,
        "first_day": block["day"],
        "last_day": block["day"],
    }
    return _sum_by_day(pa.table(counts_of_each_row))


def _sum_by_day(counts: pa.Table) -> pa.Table:
    totals = counts.group_by("last_day", use_threads=False).aggregate(list(_AGGREGATES.items()))
    return pa.table({name: totals[f"{name}_{how}"] for name, how in _AGGREGATES.items()})


def _note_first_days(
    first_days: dict[str, int], column: str, block: pa.RecordBatch, mask: pa.Array
) -> None:
    """Updates the first day of each of a column's values, in masked rows that are no dislikes."""
    # With so many values the run stops anyway, and the ledger should not grow with them.
    if len(first_days) > MAX_EVENT_TYPES:
        return
    mask = pc.and_not(mask, block["dislike"])
    if block[column].null_count == len(block):
        # Grouping would only slow down a log without this column.
        first = pc.min(block["day"].filter(mask)).as_py()
        pairs = [] if first is None else [("", first)]
    else:
        rows = pa.table(block.select([column, "day"]).filter(mask))
        groups = rows.group_by(column, use_threads=False).aggregate([("day", "min")])
        pairs = [(row[column], row["day_min"]) for row in groups[: 2 * MAX_EVENT_TYPES].to_pylist()]
    for value, day in pairs:
        name = (value or "").strip().lower()
        first_days[name] = min(day, first_days.get(name, day))


def _note_rejected(part: Part, rejected: pa.RecordBatch, now: dt.datetime) -> None:
    """Updates the part's `examples` and `expires`."""
    for reason in rejected["reason"].unique().to_pylist():
        is_new = all(example.reason != reason for example in part.examples)
        if is_new and len(part.examples) < MAX_EXAMPLES:
            day = rejected["day"][pc.index(rejected["reason"], reason).as_py()].as_py()
            part.examples.append(RejectionSample(day=day, reason=reason))
    future = rejected["time"].filter(pc.greater(rejected["time"], int(now.timestamp() * 1e6)))
    if len(future):
        soonest = pc.min(future).as_py()
        part.expires = min(soonest, part.expires or soonest)


def _id_forms(events: pa.RecordBatch) -> list[str]:
    return [
        f"{role} {form}"
        for role in ("user", "item")
        for form, pattern in ID_FORMS.items()
        if matches(events[role], pattern).true_count
    ]


def _json_lines(origin: str, rows: pa.RecordBatch) -> bytes:
    records = ({"file": origin} | row for row in rows.select(["reason", "content"]).to_pylist())
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def _create(file: Location) -> pa.NativeFile:
    file.parent.make_folder()
    return file.file_system.open_output_stream(file.path)
