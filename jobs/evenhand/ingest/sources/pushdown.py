"""Conditions on a table's own columns, by which it can skip files and rows.

Each keeps at least the rows that a run needs. What is kept is then judged as a file's rows are.
"""

import datetime as dt
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T
from sqlglot import exp

from evenhand.ingest import sql
from evenhand.ingest.conditions import FILTER, operand_columns
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.times import PER_SECOND
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.sources.snapshots import Snapshot
from evenhand.spark.parquet import quoted
from evenhand.spark.versions import spark_in_use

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
FOR_TEXT = (exp.EQ, exp.NEQ, exp.In)


class Leaf(NamedTuple):
    column: Column
    kind: T.DataType
    # Whether Spark has the column as text, which the database compares as a value of that kind.
    is_text: bool


@dataclass(frozen=True)
class Pushdown:
    """Makes those conditions. Each method returns None where it cannot tell.

    `header` is the table's columns as `mapping` sees them.
    """

    snapshot: Snapshot
    header: TabularFile
    mapping: SourceSchema

    def until(self, date: dt.date, now: dt.datetime) -> Column | None:
        """Skips the days from `date` to `now`. A missing or future time is read, and rejected."""
        end = dt.datetime.combine(date + dt.timedelta(1), dt.time(), self.mapping.time_zone)
        before, after = self._compared(operator.lt, end), self.since(now)
        return None if before is None or after is None else before | after

    def since(self, start: dt.datetime) -> Column | None:
        """Keeps the rows from `start` on, and those without a time."""
        later, time = self._compared(operator.ge, start), self._time()
        return None if later is None or time is None else later | time.column.isNull()

    def filter(self) -> Column | None:
        """Keeps the rows that may pass `source.filter`, going by its plain comparisons."""
        text = self.mapping.source.filter
        return self._condition(sql.parse(text).unnest(), False) if text else None

    def _time(self) -> Leaf | None:
        names = self.mapping.time_columns
        return self._leaf(self.header.column(names[0], "")) if len(names) == 1 else None

    def _compared(self, test: Callable[..., Column], instant: dt.datetime) -> Column | None:
        column, kind, is_text = self._time() or (None, None, False)
        local = instant.astimezone(self.mapping.time_zone)
        per_second = PER_SECOND.get(
            self.mapping.source.time_format or self.mapping.usual_unit or ""
        )
        is_sent_right = not self.mapping.source.is_jdbc or spark_in_use().quotes_zoneless_times
        match kind:
            case T.TimestampType() | T.TimestampNTZType() | T.DateType() if is_text:
                # For a column without a zone, PostgreSQL drops the offset.
                return test(column, local.isoformat(" "))
            case T.TimestampType():
                return test(column, F.timestamp_seconds(F.lit(int(instant.timestamp()))))
            case T.TimestampNTZType() if is_sent_right:
                return test(column, F.lit(local.replace(tzinfo=None).isoformat()).cast(kind))
            case T.DateType():
                return test(column, F.lit(local.date().isoformat()).cast(kind))
            case T.NumericType() if per_second:
                number = int(instant.timestamp()) * per_second
                return test(column, str(number) if is_text else number)
        return None

    def _condition(self, node: exp.Expr, is_negated: bool) -> Column | None:
        """True wherever `node` is, or wherever it is false if it `is_negated`."""
        children = sql.children_of(node)
        if isinstance(node, exp.Not):
            return self._condition(children[0], not is_negated)
        if isinstance(node, exp.And | exp.Or):
            parts = [self._condition(child, is_negated) for child in children]
            known = [part for part in parts if part is not None]
            if isinstance(node, exp.And) != is_negated:
                return reduce(operator.and_, known) if known else None
            return reduce(operator.or_, known) if len(known) == len(parts) else None
        is_negated ^= bool(node.args.get("negate"))
        if not (children and sql.column_parts(children[0])):
            return None
        operand = sql.Operand(sql.column_name(children[0]), "text", FILTER)
        names = operand_columns(operand, self.header, self.mapping)
        times = {self.header.find(name) for name in self.mapping.time_columns}
        if names[0] in times or not (leaf := self._leaf(names[0])):
            return None
        column, kind, is_text = leaf
        if isinstance(node, exp.Is):
            # To a filter, empty text and NaN are null too, so `is null` holds of more rows.
            return column.isNotNull() if is_negated and isinstance(children[1], exp.Null) else None
        literals = (self._literal(child, kind, node) for child in children[1:])
        values = [x.cast("string") if is_text else x for x in literals if x is not None]
        if type(node) not in COMPARISONS or not values or len(values) < len(children[1:]):
            return None
        is_unequal = isinstance(node, exp.NEQ) != is_negated
        if is_unequal and self.mapping.source.is_jdbc and kind == T.StringType():
            # To a database, View may equal view.
            return None
        test = COMPARISONS[type(node)](column, *values)
        return ~test if is_negated else test

    def _literal(self, node: exp.Expr, kind: T.DataType, within: exp.Expr) -> Column | None:
        """The value, if it is of the column's own kind."""
        if node.is_string and kind == T.StringType() and isinstance(within, FOR_TEXT):
            return F.expr(str(self.mapping.source.filter)[slice(*sql.span(node))])
        digits = node.this if isinstance(node, exp.Neg) else node
        is_number = (
            isinstance(digits, exp.Literal) and not digits.is_string and sql.is_short(digits)
        )
        return F.expr(node.sql()) if is_number and isinstance(kind, T.NumericType) else None

    def _leaf(self, name: str) -> Leaf | None:
        """A column or a struct's field. What lies in an array has no single value."""
        found = (x for x in _leaves(self.snapshot.frame.schema) if ".".join(x[0]) == name)
        path, kind = next(found, ((), T.NullType()))
        if not (path and isinstance(kind, T.AtomicType)):
            return None
        if name not in self.snapshot.texts:
            return Leaf(F.col(quoted(*path)), kind, False)
        # Spark would itself compare the text, as text, if the name has a dot.
        is_sent = "." not in name and kind != T.StringType()
        return Leaf(self.snapshot.texts[name], kind, True) if is_sent else None


def _leaves(struct: T.StructType) -> Iterator[tuple[tuple[str, ...], T.DataType]]:
    for field in struct:
        if isinstance(field.dataType, T.StructType):
            yield from (((field.name, *path), kind) for path, kind in _leaves(field.dataType))
        else:
            yield (field.name,), field.dataType
