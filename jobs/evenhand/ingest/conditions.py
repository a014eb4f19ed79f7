"""The user's SQL conditions, `filter` and `dislikes`, over columns that a file holds as text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import nan

import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, ParseException, PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.ingest.events import number_faults
from evenhand.ingest.readers import times
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.times import joined_time, largest_part_first
from evenhand.ingest.readers.values import NULL_TEXT, as_text, null_unless
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.sql import Operand, TypedCondition

SQL_TYPES = {"text": "string", "number": "double", "code": "double", "time": "timestamp"}
FILTER, DISLIKES = "source.filter", "source.dislikes"


class Conditions:
    """A source's conditions, on the driver. Tasks compute its `operands` in `with_operands`."""

    def __init__(self, spark: SparkSession, mapping: SourceSchema) -> None:
        self.operands: list[Operand] = []
        self._conditions: dict[str, Column] = {}
        source, time_columns = (
            mapping.source,
            {"time", *map(normalised_name, _whole_dates(mapping))},
        )
        for setting, text in ((FILTER, source.filter), (DISLIKES, source.dislikes)):
            if not text:
                continue
            with _blaming(setting):
                _check_syntax(spark, text)
                typed = TypedCondition(text, setting, time_columns, self.operands)
                for pattern in typed.patterns:
                    _check_pattern(spark, pattern, setting)
                self._conditions[setting] = F.expr(typed.text)

    @property
    def schema(self) -> str:
        operands = (f"operand_{n} {SQL_TYPES[o.kind]}" for n, o in enumerate(self.operands))
        return ", ".join([*operands, "doubt string", "malformed boolean"])

    def apply(self, rows: DataFrame) -> DataFrame:
        """Sets `filtered` and `dislike`. A row that a bad number leaves undecided is rejected."""
        for setting, condition in self._conditions.items():
            # Asking for the RDD runs nothing, but compiles the condition. That finds bad LIKE and
            # date patterns, which would otherwise fail the job.
            with _blaming(setting):
                _ = rows.where(condition).rdd
        passes = self._conditions.get(FILTER, F.lit(True))
        dislike = self._conditions.get(DISLIKES, F.col("dislike"))
        # An empty column leaves a condition undecided too, and `Quantity > 0` means to drop it.
        is_undecided = passes.isNull() | (passes & dislike.isNull()).eqNullSafe(True)
        unreadable = is_undecided & F.col("doubt").isNotNull() | F.col("malformed")
        return rows.withColumns(
            {
                "filtered": F.col("filtered") | ~passes.eqNullSafe(True) & ~unreadable,
                "dislike": dislike.eqNullSafe(True) | F.col("undone"),
                "reason": F.when(unreadable, F.col("doubt")).otherwise(F.col("reason")),
            }
        ).drop(*(f"operand_{n}" for n in range(len(self.operands))))


def operand_columns(operand: Operand, table: TabularFile, mapping: SourceSchema) -> list[str]:
    """The columns behind an operand: one, or those of a time in parts."""
    name = operand.column
    if name.lower() == "time" and len(mapping.time_columns) > 1:
        return [table.column(part, operand.setting) for part in mapping.time_columns]
    # A condition may also call a mapped column by its role, as in `value > 0`.
    by_role = mapping.columns.get(name.lower(), name)
    return [table.find(name) or table.column(by_role, operand.setting)]


def _whole_dates(mapping: SourceSchema) -> list[str]:
    """The time column, or the date beside a time of day. A year or a day is only a number."""
    first = largest_part_first(mapping.time_columns)[:1]
    return first if len(mapping.time_columns) < 3 else []


def with_operands(
    judged: dict[str, pa.Array],
    operands: list[Operand],
    rows: Rows,
    table: TabularFile,
    mapping: SourceSchema,
) -> dict[str, pa.Array]:
    """The judged rows with a column for each operand.

    The column `doubt` says why a condition may be unable to decide a row.
    """
    columns, doubt = {}, rows.problem
    for number, operand in enumerate(operands):
        names = operand_columns(operand, table, mapping)
        cells = joined_time({name: rows.columns[name] for name in names})
        column = text = as_text(cells)
        if operand.kind == "time":
            column = times.wall_clock(mapping.instants(cells), mapping.zone)
            doubt = pc.coalesce(doubt, null_unless(column.is_null(), judged["reason"]))
        elif operand.kind == "code":
            column = null_unless(
                text.is_valid(), rows.numbers(names[0], table.decimal).fill_null(nan)
            )
        elif operand.kind == "number":
            column = rows.numbers(names[0], table.decimal)
            for where, fault in number_faults(null_unless(column.is_null(), text), operand.column):
                doubt = pc.coalesce(doubt, pc.if_else(where, fault, NULL_TEXT))
        columns[f"operand_{number}"] = column
    content = rows.content_where(pc.coalesce(doubt, judged["reason"]).is_valid())
    return (
        judged
        | columns
        | {"doubt": doubt, "content": content, "malformed": rows.problem.is_valid()}
    )


def _check_syntax(spark: SparkSession, text: str) -> None:
    """Has Spark parse the text as the user wrote it, so that its message quotes that."""
    try:
        # `where` would fail for want of the columns, and Spark is slow to report an error.
        spark.range(0).drop(F.expr(text))
    except ParseException:
        raise
    except AnalysisException:
        # All but the syntax is checked when the condition is applied to the real columns.
        return


def _check_pattern(spark: SparkSession, string: str, setting: str) -> None:
    """Refuses a bad regular expression, which Spark would find only in a task."""
    # The driver evaluates such a row by itself, with no job.
    one_row = spark.sql("values (0)")
    pattern = one_row.select(F.expr(string)).collect()[0][0]
    try:
        one_row.select(F.lit("").rlike(pattern)).collect()
    except (PySparkException, Py4JJavaError):
        raise InputError(f"{setting}: {pattern} is not a regular expression.") from None


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        # Spark opens some messages with a line about its upgrade from version 2.
        first_line = re.sub(r".*upgrading to Spark.*\n", "", str(error).strip()).partition("\n")[0]
        reason = re.sub(r"^\[[A-Z_.]+\] |operand_\d+| SQLSTATE: \w+ ?", "", first_line)
        reason = re.split(r"\.\(line|; line|; *$| on search path|\. 1\) ", reason)[0].rstrip(".")
        raise InputError(f"{setting} is not a valid SQL condition: {reason}.") from None
