"""Judges each row: it is an event, or it has a reason to be rejected."""

import datetime as dt
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers import times
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import is_quantity
from evenhand.ingest.readers.files import day_in_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import (
    NULL_TEXT,
    as_ids,
    as_numbers,
    as_text,
    has_ambiguous_decimal_mark,
    id_faults,
    matches,
    null_unless,
    without_placeholders,
)
from evenhand.ingest.recognition.event_types import MAX_EVENT_TYPES, event_type_meaning
from evenhand.ingest.recognition.statuses import OrderLines, undone_and_failed, unknown_statuses
from evenhand.ingest.schema import SourceSchema

# `time` is in microseconds. `day` counts from 1970 in the pipeline's zone, and says from which
# run on the row is counted. `content` is set where `reason` is. `undone` marks a cancelled or
# refunded order, which is a dislike whatever `source.dislikes` says.
PARSED_ROWS = (
    "user string, item string, time long, value double, type string, "
    "dislike boolean, title string, basket string, day int, reason string, content string, "
    "undone boolean, filtered boolean, unknown_status string"
)
EVENT_SCHEMA = pa.schema(
    {
        "user": pa.string(),
        "item": pa.string(),
        "time": times.INSTANT,
        "value": pa.float64(),
        "type": pa.string(),
        "dislike": pa.bool_(),
        "title": pa.string(),
        "basket": pa.string(),
    }
)
EPOCH_DAY = dt.date(1970, 1, 1)
UNDATED = -(2**31)
CLOCK_SKEW = dt.timedelta(minutes=10)


def day_number(day: dt.date) -> int:
    return (day - EPOCH_DAY).days


def parse_rows(
    rows: Rows,
    table: TabularFile,
    mapping: SourceSchema,
    now: dt.datetime,
    lines: OrderLines | None = None,
) -> dict[str, pa.Array]:
    """The rows as the columns of `PARSED_ROWS`. A row to be rejected has a `reason`.

    Give the same `lines` with each block of one file.
    """
    names, source = mapping.columns, mapping.source
    spelled = {
        role: table.column(name, role)
        for role, name in names.items()
        if role not in ("time", "status") and table.may_have(name)
    }
    cells = {role: rows.columns[name] for role, name in spelled.items()}
    absent = pa.nulls(len(rows), pa.string())
    whole_ids = source.whole_ids or ()
    ids = {role: as_ids(cells.get(role, absent), role in whole_ids) for role in ("user", "item")}
    basket = without_placeholders(as_text(cells["basket"])) if "basket" in cells else absent
    types = as_text(cells.get("type", absent))
    # A row with a basket and no user is a guest's, which `write_part` sets apart.
    is_given = {"user": pc.coalesce(ids["user"], basket), "item": ids["item"]}
    value = (
        rows.numbers(spelled["value"], table.decimal) if "value" in names else as_numbers(absent)
    )
    if source.has_times:
        cells["time"] = mapping.time_cells(rows, table)
        time = mapping.instants(cells["time"])
    else:
        time = pa.repeat(pa.scalar(0, times.INSTANT), len(rows))
    marks = filter(table.may_have, source.columns.names_of("status"))
    statuses = {name: as_text(rows.columns[table.column(name, "status")]) for name in marks}
    statuses = (lines or OrderLines()).filled(statuses, basket if "basket" in names else time)
    undone, filtered = undone_and_failed(statuses, len(rows))
    if "type" in names and ids["item"].null_count:
        # Most events of a site, such as page views and logins, are about no item.
        kinds = types.unique().drop_null().to_pylist()
        needing = [
            kind for kind in kinds if event_type_meaning(kind) in ("purchase", "consumption")
        ]
        is_faulty = pc.or_(pc.is_in(types, pa.array(needing, pa.string())), rows.problem.is_valid())
        filtered = pc.or_(filtered, pc.and_not(ids["item"].is_null(), is_faulty))
    is_future = pc.greater(time, now + CLOCK_SKEW).fill_null(False)

    def faults() -> Iterator[tuple[pa.Array, str]]:
        for role in (role for role in ids if role in names):
            yield is_given[role].is_null(), f"{names[role]} is empty"
            yield from id_faults(cells[role], ids[role], names[role])
        if time.null_count:
            text = as_text(cells["time"])
            yield text.is_null(), f"{names['time']} is empty"
            yield matches(text, times.ZERO_TIME), f"{names['time']} is 0, which is a missing time"
            yield from _order_faults(text, time, names["time"], source.time_format)
            yield from _time_faults(null_unless(time.is_null(), text), names["time"], mapping)
        yield is_future, f"{names.get('time')} is in the future"
        if "value" in names and value.null_count:
            text = as_text(cells["value"])
            # In a log of several event types, only some have a value. An order has its
            # meaning without a quantity, which a rating has not.
            if "type" not in names and not is_quantity(names["value"]):
                yield text.is_null(), f"{names['value']} is empty"
            else:
                text = without_placeholders(text)
            yield from number_faults(null_unless(value.is_null(), text), names["value"])

    reason = rows.problem
    for where, fault in faults():
        if where.true_count:
            reason = pc.coalesce(reason, pc.if_else(where, fault, NULL_TEXT))
    return {
        **ids,
        "time": time.cast(pa.int64()),
        "value": value,
        "type": types,
        "dislike": pc.or_(pc.less(value, 0).fill_null(False), undone),
        "title": as_text(cells.get("title", absent)),
        "basket": basket,
        "day": _days(null_unless(pc.invert(is_future), time), table.file.path, mapping.zone, now),
        "reason": reason,
        "content": rows.content_where(reason.is_valid()),
        "undone": undone,
        "filtered": filtered,
        "unknown_status": unknown_statuses(statuses, len(rows), source) if statuses else absent,
    }


def first_days_of(
    column: str, rows: pa.RecordBatch, is_usable: pa.Array, known: dict[str, int]
) -> dict[str, int]:
    """`known`, with the first day of each of a column's values in usable rows, bar dislikes."""
    if len(known) > MAX_EVENT_TYPES:
        return known
    is_like = pc.and_not(is_usable, rows["dislike"])
    if rows[column].null_count == len(rows):
        # Grouping would only slow down a log without this column.
        day = pc.min(rows["day"].filter(is_like)).as_py()
        return known if day is None else known | {"": min(day, known.get("", day))}
    likes = pa.table(rows.select([column, "day"]).filter(is_like))
    found, days = dict(known), likes.group_by(column, use_threads=False).aggregate([("day", "min")])
    for row in days[: 2 * MAX_EVENT_TYPES].to_pylist():
        name = (row[column] or "").strip().lower()
        found[name] = min(row["day_min"], found.get(name, row["day_min"]))
    return found


def number_faults(unreadable: pa.Array, name: str) -> Iterator[tuple[pa.Array, str]]:
    yield (
        has_ambiguous_decimal_mark(unreadable),
        f"{name} could have thousands or decimals (set source.decimal)",
    )
    yield unreadable.is_valid(), f"{name} is not a number"


def _order_faults(
    text: pa.Array, time: pa.Array, name: str, declared: str | None
) -> Iterator[tuple[pa.Array, str]]:
    """Marks all numbered dates of a file whose day and month are not in the declared order.

    Dates such as 01/02 fit either order, and would be misread.
    """
    other = {"day_first": "month_first", "month_first": "day_first"}.get(declared or "")
    # One such date could be a typing error.
    if other and time.null_count > 1:
        fitting = times.read_times(text.filter(time.is_null()), other, "UTC").drop_null()
        if len(fitting) > 1 and times.day_orders(text) == {other}:
            yield (
                times.is_numbered_date(text),
                f"{name} is {other} in this file, but source.time_format is {declared}",
            )


def _time_faults(
    unreadable: pa.Array, name: str, mapping: SourceSchema
) -> Iterator[tuple[pa.Array, str]]:
    declared = mapping.source.time_format
    if declared in times.PER_SECOND:
        numbers = as_numbers(unreadable, ".")
        for unit, per_second in times.PER_SECOND.items():
            seconds = pc.divide(numbers, float(per_second))
            yield (
                pc.and_(
                    pc.greater(seconds, times.EARLIEST_EPOCH), pc.less(seconds, times.LATEST_EPOCH)
                ),
                f"{name} looks like {unit}, but source.time_format is {declared}",
            )
    yield (
        times.read_times(unreadable, declared, "UTC").is_valid(),
        f"{name} is too early to be the time of an event",
    )
    if declared is None:
        yield (
            times.is_numbered_date(unreadable),
            f"day and month in {name} could be either way round (set source.time_format)",
        )
    yield (
        unreadable.is_valid(),
        f"{name} is not a time (source.time_format is {declared or 'unset'})",
    )


def _days(time: pa.Array, path: str, zone: str, now: dt.datetime) -> pa.Array:
    """Each row's day. With no usable time, it is that of a nearby row or of the file's name."""
    days = times.wall_clock(time, zone).cast(pa.date32()).cast(pa.int32())
    named = day_in_name(path)
    last_resort = day_number(named) if named and named <= now.date() else UNDATED
    return pc.fill_null_forward(pc.fill_null_backward(days)).fill_null(last_resort)
