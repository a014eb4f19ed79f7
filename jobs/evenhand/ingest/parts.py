"""A part is the events of one span of one file, written once and never changed."""

import datetime as dt
import json
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from evenhand.ingest.events import EVENT_SCHEMA, first_days_of
from evenhand.ingest.readers.base import Span
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import matches, null_unless
from evenhand.storage import Location

EXAMPLES = 5
# Ids are never rewritten, but these forms show that a tool has taken them for numbers.
ID_FORMS = {"whole": r"^\d+$", "pointed": r"^\d+\.0$", "rounded": r"^\d[.,]\d+E\+\d\d$"}
IDS_TO_LOOK_AT = 1_000
# Dictionaries and statistics of ids would triple the time to write, and save no room.
_WRITING = {"use_dictionary": ["value", "type", "title", "basket"], "write_statistics": ["time"]}
# How each field of a tally combines.
_COMBINED = {
    "events": "sum",
    "filtered": "sum",
    "rejected": "sum",
    "oldest": "min",
    "newest": "max",
    "first_day": "min",
    "last_day": "max",
}
_TALLIES = pa.schema(dict.fromkeys(_COMBINED, pa.int64()))


class RowCounts(BaseModel, frozen=True):
    """What became of some rows. Times are the events', in microseconds; days are all rows'."""

    events: int = 0
    filtered: int = 0
    rejected: int = 0
    oldest: int | None = None
    newest: int | None = None
    first_day: int | None = None
    last_day: int | None = None

    @property
    def rows(self) -> int:
        return self.events + self.filtered + self.rejected

    @staticmethod
    def sum(tallies: Iterable["RowCounts"]) -> "RowCounts":
        tallies = list(tallies)
        # Most files are one part, and each night adds up every file of the log.
        if len(tallies) == 1:
            return tallies[0]
        rows = [vars(tally) for tally in tallies]
        combine: dict[str, Callable] = {"sum": sum, "min": min, "max": max}
        known = {name: [row[name] for row in rows if row[name] is not None] for name in _COMBINED}
        return RowCounts(**{n: combine[how](known[n]) for n, how in _COMBINED.items() if known[n]})

    @staticmethod
    def of(days: pa.Table) -> "RowCounts":
        totals = {name: getattr(pc, how)(days[name]).as_py() for name, how in _COMBINED.items()}
        return RowCounts(**{name: total for name, total in totals.items() if total is not None})


class Example(BaseModel):
    day: int
    reason: str


class Part(BaseModel):
    total: RowCounts = RowCounts()
    events_file: str | None = None
    # The rows that have a basket and no user. They are no events, and are tallied as filtered.
    guests_file: str | None = None
    rejected_file: str | None = None
    # A tally for each day, if the part has several. Only a run dated within the part reads it.
    days_file: str | None = None
    # The day of the first rejected row for each of a few reasons.
    examples: list[Example] = Field(default_factory=list)
    # Such as "user pointed", for the `ID_FORMS` that the first events of its blocks have.
    id_forms: list[str] = Field(default_factory=list)
    # The first day of each event type, which is in lower case.
    types: dict[str, int] = Field(default_factory=dict)
    # The same for each status of an order whose meaning is unknown.
    unknown_statuses: dict[str, int] = Field(default_factory=dict)
    # When the first row that was rejected as lying in the future no longer does.
    expires: int | None = None
    error: str | None = None

    def files(self) -> list[str]:
        names = self.events_file, self.guests_file, self.rejected_file, self.days_file
        return [name for name in names if name]

    def up_to(self, day: int, folder: Location) -> RowCounts:
        if self.total.last_day is None or self.total.last_day <= day:
            return self.total
        if self.days_file is None or self.total.first_day is None or self.total.first_day > day:
            return RowCounts()
        return RowCounts.of(
            (folder / self.days_file).read_table().filter(pc.field("last_day") <= day)
        )


@dataclass(frozen=True)
class Piece:
    """The work that makes one part."""

    file: File
    span: Span | None
    size: int
    name: str


def write_part(
    piece: Piece,
    blocks: Iterable[pa.RecordBatch],
    folder: Location,
    now: dt.datetime,
    keeps_events: bool = True,
) -> Part:
    """Writes a piece's events and rejects. `blocks` are judged rows, with a column `filtered`."""
    part, days = Part(), []
    # A name of its own for each attempt: nothing reads a file until the ledger names it.
    name = f"{piece.name}-{uuid.uuid4().hex[:8]}"
    with ExitStack() as opened:
        writers: dict[str, pq.ParquetWriter] = {}
        rejects = None

        def write(file: str, rows: pa.RecordBatch) -> None:
            if not keeps_events:
                return
            if file not in writers:
                stream = opened.enter_context(_create(folder / file))
                writer = pq.ParquetWriter(stream, EVENT_SCHEMA, **_WRITING)
                writers[file] = opened.enter_context(writer)
            writers[file].write_batch(rows.cast(EVENT_SCHEMA))

        for block in blocks:
            is_usable = pc.and_not(block["reason"].is_null(), block["filtered"])
            is_event = pc.and_(is_usable, block["user"].is_valid())
            is_rejected = pc.and_not(block["reason"].is_valid(), block["filtered"])
            days.append(_by_day(block, is_event, is_rejected))
            part.types = first_days_of("type", block, is_usable, part.types)
            is_unknown = pc.and_(is_usable, block["unknown_status"].is_valid())
            if is_unknown.true_count:
                known = part.unknown_statuses
                part.unknown_statuses = first_days_of("unknown_status", block, is_unknown, known)
            rows = block.select(EVENT_SCHEMA.names)
            if is_event.true_count:
                part.events_file, good = f"parts/{name}.parquet", rows.filter(is_event)
                write(part.events_file, good)
                part.id_forms = sorted({*part.id_forms, *_id_forms(good[:IDS_TO_LOOK_AT])})
            if is_usable.true_count > is_event.true_count:
                part.guests_file = f"parts/{name}-guests.parquet"
                write(part.guests_file, rows.filter(pc.and_not(is_usable, is_event)))
            if is_rejected.true_count:
                if rejects is None:
                    label = re.sub(r"[^A-Za-z0-9-]+", "_", posixpath.basename(piece.file.path))
                    part.rejected_file = f"rejected/{label[:60]}-{name}.jsonl"
                    rejects = opened.enter_context(_create(folder / part.rejected_file))
                bad = block.filter(is_rejected)
                rejects.write(_json_lines(piece.file.path, bad))
                _remember(part, bad, now)
    if days:
        table = _added_up(pa.concat_tables(days))
        part.total = RowCounts.of(table)
        if part.total.first_day != part.total.last_day:
            part.days_file = f"days/{name}.parquet"
            (folder / part.days_file).write_table(table)
    for written in filter(None, [*writers, part.rejected_file, part.days_file]):
        (folder / written).sync()
    return part


def counts_by_day(parts: Sequence[Part], folder: Location) -> dict[int, RowCounts]:
    one_day = [vars(part.total) for part in parts if part.total.rows and not part.days_file]
    tables = [(folder / part.days_file).read_table() for part in parts if part.days_file]
    tables.append(pa.Table.from_pylist(one_day, _TALLIES))
    days = _added_up(pa.concat_tables(tables, promote_options="permissive")).sort_by("last_day")
    return {row["last_day"]: RowCounts(**row) for row in days.to_pylist()}


def _create(location: Location) -> pa.NativeFile:
    location.parent.make_folder()
    return location.file_system.open_output_stream(location.path)


def _id_forms(events: pa.RecordBatch) -> list[str]:
    return [
        f"{role} {form}"
        for role in ("user", "item")
        for form, pattern in ID_FORMS.items()
        if matches(events[role], pattern).true_count
    ]


def _json_lines(path: str, rows: pa.RecordBatch) -> bytes:
    records = ({"file": path} | row for row in rows.select(["reason", "content"]).to_pylist())
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def _by_day(block: pa.RecordBatch, is_event: pa.Array, is_rejected: pa.Array) -> pa.Table:
    time = null_unless(is_event, block["time"])
    rows = {
        "events": is_event,
        "filtered": pc.invert(pc.or_(is_event, is_rejected)),
        "rejected": is_rejected,
        "oldest": time,
        "newest": time,
        "first_day": block["day"],
        "last_day": block["day"],
    }
    return _added_up(pa.table(rows))


def _added_up(tallies: pa.Table) -> pa.Table:
    """One row for each day."""
    totals = tallies.group_by("last_day", use_threads=False).aggregate(list(_COMBINED.items()))
    return pa.table({name: totals[f"{name}_{how}"] for name, how in _COMBINED.items()})


def _remember(part: Part, bad: pa.RecordBatch, now: dt.datetime) -> None:
    for reason in bad["reason"].unique().to_pylist():
        if len(part.examples) < EXAMPLES and all(seen.reason != reason for seen in part.examples):
            day = bad["day"][pc.index(bad["reason"], reason).as_py()].as_py()
            part.examples.append(Example(day=day, reason=reason))
    future = bad["time"].filter(pc.greater(bad["time"], int(now.timestamp() * 1e6)))
    if len(future):
        soonest = pc.min(future).as_py()
        part.expires = min(soonest, part.expires or soonest)
