"""A log that is a table: the rows of a `RowSource`, such as Delta, Iceberg or a database.

The table's rows are parsed on the executors, by the same code as a file's. `Pushdown` lets the
table skip the rows that a run does not need.
"""

import datetime as dt
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from statistics import median
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel
from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from sqlglot import exp

from evenhand.errors import InputError
from evenhand.home import table_rejects_folder
from evenhand.ingest import sql
from evenhand.ingest.conditions import (
    FILTER,
    Conditions,
    columns_to_read,
    operand_columns,
    with_operands,
)
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import (
    CLOCK_SKEW,
    PARSED_ROWS,
    UNDATED,
    day_number,
    end_of_day,
    parse_rows,
)
from evenhand.ingest.parts import CountedPart, Part, RowCounts, counts_by_day, write_part
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.times import PER_SECOND
from evenhand.ingest.recognition.meanings import OrderLines
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings, ValidationSettings
from evenhand.ingest.sources.base import FrozenInput, IngestRequest, IngestStats, StoredSource
from evenhand.ingest.sources.row_sources import Snapshot, explained_errors, open_snapshot
from evenhand.ingest.validation import row_checks
from evenhand.ingest.validation.row_checks import RECENT_DAYS
from evenhand.spark import tables
from evenhand.spark.blocks import Block, Columns, map_partitions
from evenhand.spark.installation import spark_in_use
from evenhand.spark.parquet import quoted
from evenhand.storage import Location

# What the settings leave unset is recognised from so many rows.
SAMPLE_ROWS = 10_000
# In a run's work folder: the table's parts, and the `_FrozenSnapshot`.
PARTS_FOLDER, SNAPSHOT_FILE = "table", "table.json"

COMPARISONS: dict[type, Callable[..., Column]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.In: lambda column, *values: column.isin(*values),
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.Between: lambda column, low, high: column.between(low, high),
}
# A database may order text otherwise than Spark does, so text is only tested for equality.
TEXT_COMPARISONS = (exp.EQ, exp.NEQ, exp.In)


class _FrozenSnapshot(BaseModel):
    """All that a later stage needs in order to read the same events from the table again."""

    snapshot: str
    source: SourceSettings
    usual_unit: str | None
    now: dt.datetime


class TableSource(StoredSource):
    """A table, of which the home keeps nothing but the rejected rows of the latest runs.

    If it has snapshots, every stage reads the one that was the newest at ingest. A database or a
    view has none, so ingest reads it once and stores its events in the run's work folder.
    """

    @property
    def _folder(self) -> Location:
        return self._work / PARTS_FOLDER

    @property
    def _rejected_folder(self) -> Location:
        return table_rejects_folder(self._root) / self._work.name

    def ingest(self, request: IngestRequest) -> IngestStats:
        assert request.workers.spark
        last_date = self._last_date(request)
        snapshot = open_snapshot(request.workers.spark, self.settings)
        schema = infer_schema(self.settings, self.zone, [snapshot.first_rows(SAMPLE_ROWS)])
        reader = TableReader(snapshot, schema, ErasedUsers.read(self._root), request.now)
        stats, days = self._scan(reader, request, last_date)
        if day_number(stats.date) <= day_number(last_date) - RECENT_DAYS:
            # The log ended long ago, so the days to read whole and to validate are its last ones.
            last_date = stats.date
            stats, days = self._scan(reader, request, last_date)
        self._validate(stats, days, day_number(last_date), request.validation)
        if snapshot.id:
            table = _FrozenSnapshot(
                snapshot=snapshot.id,
                source=schema.source,
                usual_unit=schema.epoch_unit,
                now=request.now,
            )
            (self._work / SNAPSHOT_FILE).write_json(table.model_dump(mode="json"))
        self._write_frozen(stats)
        return stats

    def _read(
        self, spark: SparkSession, frozen: FrozenInput, schema: str, of_guests: bool
    ) -> DataFrame:
        if not (file := self._work / SNAPSHOT_FILE).exists():
            return super()._read(spark, frozen, schema, of_guests)
        table = _FrozenSnapshot.model_validate(file.read_json())
        reader = TableReader(
            open_snapshot(spark, table.source, table.snapshot),
            SourceSchema(table.source, self.zone, table.usual_unit),
            ErasedUsers.read(self._root),
            table.now,
        )
        rows = reader.parsed(
            reader.pushdown.until(frozen.date, table.now), reader.pushdown.filter()
        )
        is_usable = F.isnull("reason") & ~F.col("filtered") & (F.isnull("user") == of_guests)
        is_in_time = F.col("time") < int(end_of_day(frozen.date, self.zone).timestamp()) * 1_000_000
        return as_events(rows.where(is_usable & is_in_time), schema)

    def _scan(
        self, reader: "TableReader", request: IngestRequest, last_date: dt.date
    ) -> tuple[IngestStats, dict[int, RowCounts]]:
        """Reads the table once. Returns the stats up to `last_date`, and the counts of each day."""
        self._delete_earlier_scans()
        snapshot, name, last_day = reader.snapshot, self.settings.address, day_number(last_date)
        # Without a date, later days are read too, since the newest of them decides the run's.
        by_date = reader.pushdown.until(last_date, reader.now) if request.date else None
        # The recent days are read whole, which shows if the filter has begun to drop all rows.
        by_filter = reader.pushdown.filter(up_to=last_date - dt.timedelta(RECENT_DAYS))
        unread = filtered = 0
        with explained_errors(self.settings):
            tasks = reader.write_parts(reader.parsed(by_date, by_filter), last_day, self._folder)
            # Without a snapshot, the rows that the table skipped by itself cannot be counted.
            if snapshot.id and by_date is not None:
                unread = snapshot.frame.where(~by_date).count()
            if snapshot.id and by_filter is not None:
                filtered = snapshot.frame.count() - unread - sum(task["read"] for task in tasks)

        parts = [Part.model_validate_json(task["part"]) for task in tasks]
        for file in (self._folder / part.rejected_file for part in parts if part.rejected_file):
            file.copy_to(self._rejected_folder / file.name)
        days, skipped = counts_by_day(parts, self._folder), RowCounts(filtered=filtered)
        counted_parts = [
            CountedPart(name, part, part.counts_up_to(last_day, self._folder)) for part in parts
        ]
        counted = RowCounts.sum([*(each.counts for each in counted_parts), skipped])
        total = RowCounts.sum([*days.values(), skipped])
        warnings = row_checks.warnings(counted_parts, counted, reader.schema, self._rejected_folder)
        # A sum of hashes does not depend on the order of the events.
        fingerprint = f"{sum(task['hash'] for task in tasks) % 2**64:016x}"
        summary = {"table": name, "snapshot": snapshot.id, "fingerprint": fingerprint}
        stats = IngestStats(
            reader.schema,
            self._run_date(request, total),
            counted_parts,
            counted,
            total,
            unread=unread,
            warnings=list(warnings),
            rejected_folder=self._rejected_folder,
            inputs={"input": summary, "input_files": []},
        )
        return stats, days

    def _delete_earlier_scans(self) -> None:
        self._folder.delete()
        (self._work / SNAPSHOT_FILE).delete()
        for folder in table_rejects_folder(self._root).children():
            # The rejected rows of a run that is under way stay, since its messages name them.
            if not (self._work.parent / folder.name / PARTS_FOLDER).exists():
                folder.delete()

    def _validate(
        self,
        stats: IngestStats,
        days: dict[int, RowCounts],
        last_day: int,
        validation: ValidationSettings,
    ) -> None:
        """Raises `InputError` if a recent day, or the whole table, has too many unusable rows."""
        name, counted = self.settings.address, stats.counted
        parts = ((name, each.part) for each in stats.parts)
        reasons = row_checks.reasons_for_rejecting(parts, last_day, self._rejected_folder)
        accepted = {
            day for day in days if row_checks.is_accepted(row_checks.name_of_day(day), validation)
        }
        # Of the days before these, the table itself may have skipped the filtered rows.
        recent = {day: days[day] for day in days if last_day - RECENT_DAYS < day <= last_day}
        sizes = [counts.rows for counts in recent.values() if counts.events]
        undated = days.get(UNDATED, RowCounts())
        # A day whose times are all unreadable shows only as a gap, and as many rows with no day.
        has_gap = bool(sizes) and last_day not in recent
        if has_gap and undated.rejected >= row_checks.QUIET_SHARE * median(sizes):
            recent[UNDATED] = undated
        for day, counts in recent.items():
            why = row_checks.too_many_rejected(counts, validation.max_rejected)
            why = why or row_checks.too_many_filtered(day, counts, recent, stats.schema)
            if why and counted.events and day not in accepted:
                raise InputError(
                    f"The day {row_checks.name_of_day(day)} of {name} failed validation: {why}. "
                    f"Mend or delete its rows, or name it in validation.accept.{reasons}"
                )
        excused = RowCounts.sum(days[day] for day in accepted if day <= last_day)
        rejected, rows = counted.rejected - excused.rejected, counted.rows - excused.rows
        row_checks.require_few_rejected(rejected, rows, validation, reasons)


def as_events(parsed: DataFrame, schema: str = tables.EVENTS) -> DataFrame:
    """Turns usable `PARSED_ROWS` into events with the columns of `schema`."""
    events = parsed.withColumn("time", F.timestamp_micros("time"))
    return events.select(tables.field_names(schema))


@dataclass(frozen=True)
class TableReader:
    """Parses a table's rows. `now` is the run's start, so every stage gets the same events."""

    snapshot: Snapshot
    schema: SourceSchema
    erased: ErasedUsers
    now: dt.datetime

    @cached_property
    def pushdown(self) -> "Pushdown":
        return Pushdown(self.snapshot, self.schema.open(self.snapshot.header()), self.schema)

    def parsed(self, *pushed_down: Column | None) -> DataFrame:
        """Returns the rows that meet those conditions as `PARSED_ROWS`.

        Erased users' rows are `filtered`. An array makes several rows of one of the table's, and
        the column `is_first` marks one of them.
        """
        frame, schema, erased, now = self.snapshot.frame, self.schema, self.erased, self.now
        conditions = Conditions(frame.sparkSession, schema)
        operands = conditions.operands
        names = columns_to_read(self.pushdown.header, schema, operands)

        def parse(blocks: Iterator[Block]) -> Iterator[Columns]:
            order_lines = OrderLines()
            for block in blocks:
                cells = pa.Table.from_batches([block.batch])
                file = schema.open(File.from_rows(schema.source.address, cells))
                for rows in file.read(names):
                    parsed = parse_rows(rows, file, schema, now, order_lines)
                    parsed = with_operands(parsed, operands, rows, file, schema)
                    yield parsed | _table_columns(parsed, rows, erased, now)

        for condition in pushed_down:
            frame = frame if condition is None else frame.where(condition)
        columns = f"{PARSED_ROWS}, {conditions.columns}, is_erased boolean, is_first boolean"
        rows = map_partitions(frame.select(self.snapshot.columns_behind(names)), parse, columns)
        return conditions.apply(rows).withColumn("filtered", F.col("filtered") | F.col("is_erased"))

    def write_parts(self, parsed: DataFrame, last_day: int, folder: Location) -> list[Row]:
        """Writes a part for each partition. It holds the events only if there is no snapshot.

        Returns:
            For each task: its `part` as JSON, how many of the table's rows it `read`, and the
            summed `hash` of its events up to `last_day`.
        """
        name, now, stores_events = self.schema.source.address, self.now, self.snapshot.id is None

        def write(blocks: Iterator[Block]) -> Iterator[Columns]:
            sums = np.zeros(2, np.int64)

            def batches() -> Iterator[pa.RecordBatch]:
                for block in blocks:
                    hashes = block["hash"][block["day"] <= last_day]
                    sums[:] += [block["is_first"].sum(), hashes.sum()]
                    yield block.batch

            part = write_part("table", batches(), name, folder, now, stores_events)
            yield {"part": pa.array([part.model_dump_json()]), "read": sums[:1], "hash": sums[1:]}

        hashed = F.when(~F.col("filtered"), F.xxhash64("user", "item", "time", "value", "type"))
        rows = parsed.withColumn("hash", F.coalesce(hashed, F.lit(0)))
        return map_partitions(rows, write, "part string, read long, hash long").collect()


def _table_columns(
    parsed: dict[str, pa.Array], rows: Rows, erased: ErasedUsers, now: dt.datetime
) -> dict[str, pa.Array]:
    """Returns the columns that a table's rows have besides a file's, or otherwise."""
    records = np.arange(len(rows)) if rows.records is None else rows.records
    # A table's rows have no order, so one without a usable time cannot take its neighbour's day.
    is_dated = pc.less_equal(parsed["time"], int((now + CLOCK_SKEW).timestamp() * 1e6))
    return {
        "day": pc.if_else(is_dated.fill_null(False), parsed["day"], UNDATED),
        "is_erased": erased.among(parsed["user"]),
        "is_first": np.diff(records, prepend=-1) > 0,
    }


class _TableColumn(NamedTuple):
    column: Column
    type: T.DataType
    # Whether Spark fetches the column as text, which the database compares as a value of its type.
    is_text: bool


@dataclass(frozen=True)
class Pushdown:
    """Makes conditions on a table's own columns, by which it can skip files and rows.

    Each condition keeps at least the rows that a run needs, and perhaps more. A method returns
    None where it has no such condition. `header` is the table's columns as `schema` sees them.
    """

    snapshot: Snapshot
    header: TabularFile
    schema: SourceSchema

    def until(self, date: dt.date, now: dt.datetime) -> Column | None:
        """Skips the time after `date` up to `now`. A missing or future time is kept, to reject."""
        end = end_of_day(date, self.schema.zone)
        before, after = self._compare_time(operator.lt, end), self._since(now)
        return None if before is None or after is None else before | after

    def filter(self, up_to: dt.date | None = None) -> Column | None:
        """Skips rows that fail the plain comparisons of `source.filter`, `up_to` that day."""
        text = self.schema.source.filter
        may_pass = self._condition(sql.parse(text).unnest(), is_negated=False) if text else None
        if may_pass is None or not (up_to and self.schema.source.has_times):
            return may_pass
        is_recent = self._since(end_of_day(up_to, self.schema.zone))
        return None if is_recent is None else may_pass | is_recent

    def _since(self, start: dt.datetime) -> Column | None:
        """Keeps the rows from `start` on, and those without a time."""
        is_later, time = self._compare_time(operator.ge, start), self._time_column()
        return None if is_later is None or time is None else is_later | time.column.isNull()

    def _time_column(self) -> _TableColumn | None:
        names = self.schema.time_columns
        return self._column(self.header.column(names[0], "")) if len(names) == 1 else None

    def _compare_time(self, compare: Callable[..., Column], instant: dt.datetime) -> Column | None:
        column, column_type, is_text = self._time_column() or (None, None, False)
        settings, local = self.schema.source, instant.astimezone(ZoneInfo(self.schema.zone))
        per_second = PER_SECOND.get(settings.time_format or self.schema.epoch_unit or "")
        can_send_local_time = not settings.is_jdbc or spark_in_use().quotes_zoneless_times
        match column_type:
            case T.TimestampType() | T.TimestampNTZType() | T.DateType() if is_text:
                # For a column without a zone, PostgreSQL drops the offset.
                return compare(column, local.isoformat(" "))
            case T.TimestampType():
                return compare(column, F.timestamp_seconds(F.lit(int(instant.timestamp()))))
            case T.TimestampNTZType() if can_send_local_time:
                wall_clock = local.replace(tzinfo=None).isoformat()
                return compare(column, F.lit(wall_clock).cast(column_type))
            case T.DateType():
                return compare(column, F.lit(local.date().isoformat()).cast(column_type))
            case T.NumericType() if per_second:
                epoch = int(instant.timestamp()) * per_second
                return compare(column, str(epoch) if is_text else epoch)
        return None

    def _condition(self, node: exp.Expr, is_negated: bool) -> Column | None:
        """Returns a condition that holds wherever `node` is true, or false if it `is_negated`."""
        children = sql.children_of(node)
        if isinstance(node, exp.Not):
            return self._condition(children[0], not is_negated)
        if not isinstance(node, exp.And | exp.Or):
            return self._comparison(node, children, is_negated != bool(node.args.get("negate")))
        conditions = (self._condition(child, is_negated) for child in children)
        known = [condition for condition in conditions if condition is not None]
        if isinstance(node, exp.And) != is_negated:
            return reduce(operator.and_, known) if known else None
        return reduce(operator.or_, known) if len(known) == len(children) else None

    def _comparison(
        self, node: exp.Expr, children: list[exp.Expr], is_negated: bool
    ) -> Column | None:
        """Like `_condition`, for the comparison of a column, other than a time, with constants."""
        if not (children and sql.column_parts(children[0])):
            return None
        operand = sql.Operand(sql.column_name(children[0]), "text", FILTER)
        name = operand_columns(operand, self.header, self.schema)[0]
        if name in map(self.header.find, self.schema.time_columns):
            return None
        if not (table_column := self._column(name)):
            return None
        column, column_type, is_text = table_column
        if isinstance(node, exp.Is):
            # To a filter, empty text and NaN are null too, so `is null` holds of more rows.
            return column.isNotNull() if is_negated and isinstance(children[1], exp.Null) else None
        literals = (self._literal(child, column_type, node) for child in children[1:])
        values = [each.cast("string") if is_text else each for each in literals if each is not None]
        if type(node) not in COMPARISONS or not values or len(values) < len(children[1:]):
            return None
        is_inequality = isinstance(node, exp.NEQ) != is_negated
        if is_inequality and self.schema.source.is_jdbc and column_type == T.StringType():
            # A database may ignore case, and would then drop View along with view.
            return None
        comparison = COMPARISONS[type(node)](column, *values)
        return ~comparison if is_negated else comparison

    def _literal(self, node: exp.Expr, column_type: T.DataType, within: exp.Expr) -> Column | None:
        """Returns the constant, if it is of the column's own type."""
        if (
            node.is_string
            and column_type == T.StringType()
            and isinstance(within, TEXT_COMPARISONS)
        ):
            return F.expr(str(self.schema.source.filter)[slice(*sql.span(node))])
        digits = node.this if isinstance(node, exp.Neg) else node
        is_comparable = sql.is_exact_number(digits) and isinstance(column_type, T.NumericType)
        return F.expr(node.sql()) if is_comparable else None

    def _column(self, name: str) -> _TableColumn | None:
        """Returns a column or a struct's field. What lies in an array has no single value."""
        fields = {
            ".".join(path): (path, type_) for path, type_ in _fields(self.snapshot.frame.schema)
        }
        path, column_type = fields.get(name, ((), T.NullType()))
        if not (path and isinstance(column_type, T.AtomicType)):
            return None
        if name not in self.snapshot.texts:
            return _TableColumn(F.col(quoted(*path)), column_type, False)
        # If the name has a dot, Spark would compare the text itself, and as text.
        is_sent = "." not in name and column_type != T.StringType()
        return _TableColumn(self.snapshot.texts[name], column_type, True) if is_sent else None


def _fields(struct: T.StructType) -> Iterator[tuple[tuple[str, ...], T.DataType]]:
    """Yields the path and the type of each field, with nested structs flattened."""
    for field in struct:
        if isinstance(field.dataType, T.StructType):
            yield from (((field.name, *path), type_) for path, type_ in _fields(field.dataType))
        else:
            yield (field.name,), field.dataType
