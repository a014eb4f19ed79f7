"""Applies the user's SQL conditions, `source.filter` and `source.dislikes`, with Spark.

A file holds its cells as text. So `sql.py` finds out, for each mention of a column, whether the
condition needs it as text, a number or a time. Tasks parse the cells into such an `Operand` with
the log's own rules for decimals and times, and Spark evaluates the condition on the operands.
"""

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
from evenhand.ingest.readers.values import NULL_TEXT, as_text, null_unless
from evenhand.ingest.schema import SourceSchema
from evenhand.ingest.sql import Operand, TypedCondition

SQL_TYPES = {"text": "string", "number": "double", "code": "double", "time": "timestamp"}
FILTER, DISLIKES = "source.filter", "source.dislikes"


class Conditions:
    """A log's conditions, on the driver. Raises `InputError` for one that is not valid."""

    def __init__(self, spark: SparkSession, schema: SourceSchema) -> None:
        self.operands: list[Operand] = []
        self._by_setting: dict[str, Column] = {}
        # Of a date and a time of day, the date is a time too. A year or a month is only a number.
        time_parts = times.largest_part_first(schema.time_columns)
        time_names = {"time", *map(normalised_name, time_parts[:1] if len(time_parts) < 3 else ())}
        for setting, text in ((FILTER, schema.source.filter), (DISLIKES, schema.source.dislikes)):
            if not text:
                continue
            with _as_error_in(setting):
                _check_syntax(spark, text)
                typed = TypedCondition(text, setting, time_names, self.operands)
                for pattern in typed.patterns:
                    _check_pattern(spark, pattern, setting)
                self._by_setting[setting] = F.expr(typed.text)

    @property
    def columns(self) -> str:
        """The names and SQL types of the columns that `with_operands` adds."""
        operands = (f"operand_{n} {SQL_TYPES[each.kind]}" for n, each in enumerate(self.operands))
        return ", ".join([*operands, "operand_fault string", "malformed boolean"])

    def apply(self, rows: DataFrame) -> DataFrame:
        """Sets `filtered` and `dislike` in rows from `with_operands`, and drops the operands.

        A row is rejected, and not filtered, if an unreadable cell leaves a condition undecided.
        """
        for setting, condition in self._by_setting.items():
            # Asking for the RDD runs nothing, but compiles the condition. That finds bad LIKE and
            # date patterns, which would otherwise fail the job.
            with _as_error_in(setting):
                _ = rows.where(condition).rdd
        passes = self._by_setting.get(FILTER, F.lit(True))
        dislike, fault = self._by_setting.get(DISLIKES, F.col("dislike")), F.col("operand_fault")
        # An empty cell leaves a condition undecided too, but `Quantity > 0` means to drop that row.
        is_undecided = passes.isNull() | (passes & dislike.isNull()).eqNullSafe(True)
        is_unreadable = is_undecided & fault.isNotNull() | F.col("malformed")
        return rows.withColumns(
            {
                "filtered": F.col("filtered") | ~passes.eqNullSafe(True) & ~is_unreadable,
                "dislike": dislike.eqNullSafe(True) | F.col("undone"),
                "reason": F.when(is_unreadable, fault).otherwise(F.col("reason")),
            }
        ).drop(*(f"operand_{n}" for n in range(len(self.operands))))


def columns_to_read(file: TabularFile, schema: SourceSchema, operands: list[Operand]) -> list[str]:
    """Returns the file's columns that have a role, and those that the operands are made of."""
    extra = (name for operand in operands for name in operand_columns(operand, file, schema))
    return [*schema.names_in(file), *extra]


def operand_columns(operand: Operand, file: TabularFile, schema: SourceSchema) -> list[str]:
    """Returns the file's column that an operand stands for, or those of a time in parts."""
    name = operand.column
    if name.lower() == "time" and len(schema.time_columns) > 1:
        return [file.column(part, operand.setting) for part in schema.time_columns]
    # A condition may also call a column by its role, as in `value > 0`.
    by_role = schema.columns.get(name.lower(), name)
    return [file.find(name) or file.column(by_role, operand.setting)]


def with_operands(
    parsed: dict[str, pa.Array],
    operands: list[Operand],
    rows: Rows,
    file: TabularFile,
    schema: SourceSchema,
) -> dict[str, pa.Array]:
    """Adds to the `parsed` rows a column for each operand, and says where one is unreadable."""
    columns, fault = {}, rows.problem
    for position, operand in enumerate(operands):
        names = operand_columns(operand, file, schema)
        cells = times.joined_time({name: rows.columns[name] for name in names})
        column = text = as_text(cells)
        if operand.kind == "time":
            column = times.wall_clock(schema.instants(cells), schema.zone)
            fault = pc.coalesce(fault, null_unless(column.is_null(), parsed["reason"]))
        elif operand.kind == "code":
            numbers = rows.numbers(names[0], file.decimal)
            column = null_unless(text.is_valid(), numbers.fill_null(nan))
        elif operand.kind == "number":
            column = rows.numbers(names[0], file.decimal)
            for mask, why in number_faults(null_unless(column.is_null(), text), operand.column):
                fault = pc.coalesce(fault, pc.if_else(mask, why, NULL_TEXT))
        columns[f"operand_{position}"] = column
    return {
        **parsed,
        **columns,
        "operand_fault": fault,
        "malformed": rows.problem.is_valid(),
        "content": rows.content_where(pc.coalesce(fault, parsed["reason"]).is_valid()),
    }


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


def _check_pattern(spark: SparkSession, literal: str, setting: str) -> None:
    """Refuses a bad regular expression, which Spark would find only in a task."""
    # The driver evaluates such a row by itself, with no job.
    one_row = spark.sql("values (0)")
    pattern = one_row.select(F.expr(literal)).collect()[0][0]
    try:
        one_row.select(F.lit("").rlike(pattern)).collect()
    except (PySparkException, Py4JJavaError):
        raise InputError(f"{setting}: {pattern} is not a regular expression.") from None


@contextmanager
def _as_error_in(setting: str) -> Iterator[None]:
    """Turns an error of Spark's into one line about that setting."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        # Spark opens some messages with a line about its upgrade from version 2.
        first_line = re.sub(r".*upgrading to Spark.*\n", "", str(error).strip()).partition("\n")[0]
        reason = re.sub(r"^\[[A-Z_.]+\] |operand_\d+| SQLSTATE: \w+ ?", "", first_line)
        reason = re.split(r"\.\(line|; line|; *$| on search path|\. 1\) ", reason)[0].rstrip(".")
        raise InputError(f"{setting} is not a valid SQL condition: {reason}.") from None
