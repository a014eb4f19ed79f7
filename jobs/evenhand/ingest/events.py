"""Parses a log's rows. Each becomes an event, is filtered out, or is rejected with a reason."""

import datetime as dt
from collections.abc import Iterator
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers import times
from evenhand.ingest.readers.attributes import joined_attributes
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import is_quantity
from evenhand.ingest.readers.files import day_in_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import (
    NULL_TEXT,
    as_ids,
    as_numbers,
    as_prices,
    as_text,
    has_ambiguous_decimal_mark,
    id_faults,
    matches,
    null_unless,
    without_placeholders,
)
from evenhand.ingest.recognition.meanings import (
    OrderLines,
    event_type_meaning,
    undone_and_failed,
    unknown_statuses,
)
from evenhand.ingest.schema import SourceSchema

# The columns of an event, with `time` in microseconds, and besides them:
#   user_attributes its cells in the columns of that role, if there are any, joined into one text;
#   price           the price of one unit, if the row has one;
#   day             the number of the row's day; the row counts in runs from that date on;
#   reason          why the row is rejected, if it is, and then `content` is its text;
#   undone          it is of a cancelled or refunded order: a dislike, whatever the settings say;
#   filtered        it is left out, with no fault;
#   unknown_status  its order's status, if the meaning of that is unknown.
PARSED_ROWS = (
    "user string, item string, time long, value double, type string, "
    "dislike boolean, title string, basket string, user_attributes string, price double, "
    "day int, reason string, content string, "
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
        "user_attributes": pa.string(),
        "price": pa.float64(),
    }
)
# Days are numbered from 1970, in the pipeline's zone. `UNDATED` comes before all of them.
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
UNDATED = -(2**31)
# A time that is further in the future than this is rejected.
CLOCK_SKEW = dt.timedelta(minutes=10)

# Marks the rows that have a fault, and says what the fault is.
Fault = tuple[pa.Array, str]


def parse_rows(
    rows: Rows,
    file: TabularFile,
    schema: SourceSchema,
    now: dt.datetime,
    order_lines: OrderLines | None = None,
) -> dict[str, pa.Array]:
    """Returns a block of the file's rows as the columns of `PARSED_ROWS`.

    `source.filter` and `source.dislikes` are not applied yet; see `conditions.py`. Give the same
    `order_lines` with each block of a file, so that an order's status carries over to the next.
    """
    names, settings = schema.columns, schema.source
    spelled = {
        role: file.column(name, role)
        for role, name in names.items()
        if role not in ("time", "status", "user_attributes") and file.may_have(name)
    }
    cells = {role: rows.columns[name] for role, name in spelled.items()}
    nulls, whole_ids = pa.nulls(len(rows), pa.string()), settings.whole_ids or ()
    ids = {role: as_ids(cells.get(role, nulls), role in whole_ids) for role in ("user", "item")}
    basket = without_placeholders(as_text(cells["basket"])) if "basket" in cells else nulls
    types = as_text(cells.get("type", nulls))
    value = rows.numbers(spelled["value"], file.decimal) if "value" in names else as_numbers(nulls)
    price = as_numbers(nulls)
    if "price" in spelled:
        plain = as_prices(rows.numbers(spelled["price"], file.decimal))
        price = pc.coalesce(plain, as_prices(cells["price"], file.decimal))
    if settings.has_times:
        time_parts = (file.column(name, "source.columns.time") for name in schema.time_columns)
        cells["time"] = times.joined_time({name: rows.columns[name] for name in time_parts})
        time = schema.instants(cells["time"])
    else:
        time = pa.repeat(pa.scalar(0, times.INSTANT), len(rows))
    is_future = pc.greater(time, now + CLOCK_SKEW).fill_null(False)

    status_names = filter(file.may_have, settings.columns.names_of("status"))
    statuses = {name: as_text(rows.columns[file.column(name, "status")]) for name in status_names}
    statuses = (order_lines or OrderLines()).filled(statuses, basket if "basket" in names else time)
    undone, filtered = undone_and_failed(statuses, len(rows))
    if "type" in names and ids["item"].null_count:
        # Most events of a site, such as page views and logins, are about no item.
        is_faulty = pc.or_(_needs_an_item(types), rows.problem.is_valid())
        filtered = pc.or_(filtered, pc.and_not(ids["item"].is_null(), is_faulty))

    def faults() -> Iterator[Fault]:
        # A row with a basket and no user is a guest's, which `write_part` sets apart.
        required = {"user": pc.coalesce(ids["user"], basket), "item": ids["item"]}
        for role in (role for role in ids if role in names):
            yield required[role].is_null(), f"{names[role]} is empty"
            yield from id_faults(cells[role], ids[role], names[role])
        if time.null_count:
            yield from _time_faults(
                as_text(cells["time"]), time, names["time"], settings.time_format
            )
        yield is_future, f"{names.get('time')} is in the future"
        if "value" in names and value.null_count:
            text = as_text(cells["value"])
            # In a log of several event types, only some have a value. An order still means
            # something without a quantity, but a rating does not without its value.
            if "type" not in names and not is_quantity(names["value"]):
                yield text.is_null(), f"{names['value']} is empty"
            else:
                text = without_placeholders(text)
            yield from number_faults(null_unless(value.is_null(), text), names["value"])

    attributes, reason = settings.columns.names_of("user_attributes"), rows.problem
    for mask, fault in faults():
        if mask.true_count:
            reason = pc.coalesce(reason, pc.if_else(mask, fault, NULL_TEXT))
    return {
        **ids,
        "time": time.cast(pa.int64()),
        "value": value,
        "type": types,
        "dislike": pc.or_(pc.less(value, 0).fill_null(False), undone),
        "title": as_text(cells.get("title", nulls)),
        "basket": basket,
        "user_attributes": joined_attributes(rows, file, attributes) if attributes else nulls,
        "price": price,
        "day": _days(null_unless(pc.invert(is_future), time), file.file.path, schema.zone, now),
        "reason": reason,
        "content": rows.content_where(reason.is_valid()),
        "undone": undone,
        "filtered": filtered,
        "unknown_status": unknown_statuses(statuses, len(rows), settings) if statuses else nulls,
    }


def number_faults(unreadable: pa.Array, column: str) -> Iterator[Fault]:
    """Explains the cells that gave no number. `unreadable` is their text, and null for others."""
    yield (
        has_ambiguous_decimal_mark(unreadable),
        f"{column} could have thousands or decimals (set source.decimal)",
    )
    yield unreadable.is_valid(), f"{column} is not a number"


def _needs_an_item(types: pa.Array) -> pa.Array:
    names = types.unique().drop_null().to_pylist()
    needing = [name for name in names if event_type_meaning(name) in ("purchase", "consumption")]
    return pc.is_in(types, pa.array(needing, pa.string()))


def _time_faults(
    text: pa.Array, time: pa.Array, column: str, time_format: str | None
) -> Iterator[Fault]:
    """Explains the cells whose `text` gave no `time`, with the most specific reason first."""
    yield text.is_null(), f"{column} is empty"
    yield matches(text, times.ZERO_TIME), f"{column} is 0, which is a missing time"
    other_order = {"day_first": "month_first", "month_first": "day_first"}.get(time_format or "")
    # If the file has day and month the other way round, dates such as 01/02 fit either order and
    # would be misread, so all are rejected. A single date in the other order may be a typing error.
    if other_order and time.null_count > 1:
        fitting = times.read_times(text.filter(time.is_null()), other_order, "UTC").drop_null()
        if len(fitting) > 1 and times.day_orders(text) == {other_order}:
            yield (
                times.is_numbered_date(text),
                f"{column} is {other_order} in this file, but source.time_format is {time_format}",
            )
    unreadable = null_unless(time.is_null(), text)
    if time_format in times.PER_SECOND:
        numbers = as_numbers(unreadable, ".")
        for unit, per_second in times.PER_SECOND.items():
            seconds = pc.divide(numbers, float(per_second))
            fits = pc.greater(seconds, times.EARLIEST_EPOCH), pc.less(seconds, times.LATEST_EPOCH)
            yield (
                pc.and_(*fits),
                f"{column} looks like {unit}, but source.time_format is {time_format}",
            )
    yield (
        times.read_times(unreadable, time_format, "UTC").is_valid(),
        f"{column} is too early to be the time of an event",
    )
    if time_format is None:
        yield (
            times.is_numbered_date(unreadable),
            f"day and month in {column} could be either way round (set source.time_format)",
        )
    yield (
        unreadable.is_valid(),
        f"{column} is not a time (source.time_format is {time_format or 'unset'})",
    )


def _days(time: pa.Array, path: str, zone: str, now: dt.datetime) -> pa.Array:
    """Returns each row's day. Without a time, it is a nearby row's, or that in the file's name."""
    days = times.wall_clock(time, zone).cast(pa.date32()).cast(pa.int32())
    named = day_in_name(path)
    last_resort = day_number(named) if named and named <= now.date() else UNDATED
    return pc.fill_null_forward(pc.fill_null_backward(days)).fill_null(last_resort)


def day_number(date: dt.date) -> int:
    return (date - EPOCH.date()).days


def date_of_day(day: int) -> dt.date:
    return EPOCH.date() + dt.timedelta(day)


def instant_of(microseconds: int) -> dt.datetime:
    return EPOCH + dt.timedelta(microseconds=microseconds)


def end_of_day(date: dt.date, zone: str) -> dt.datetime:
    """Returns the first instant after that day."""
    return dt.datetime.combine(date + dt.timedelta(1), dt.time(), ZoneInfo(zone))
