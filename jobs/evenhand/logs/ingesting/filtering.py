"""The user's SQL conditions, `filter` and `dislikes`, over columns that a file holds as text.

Spark would compare text with `> 0` as a whole number, so that 0.5 fails. Instead, each mention of
a column is read as a number, a time or text, by what it is compared with.
"""

import re
from dataclasses import dataclass
from math import nan
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JJavaError
from pyspark.errors.exceptions.captured import CapturedException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.errors import InputError
from evenhand.logs.ingesting.events import number_faults
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading import times
from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.time_parts import in_order, joined_time
from evenhand.logs.reading.values import NO_TEXT, as_text, only

# A `code` is a number in a test of equality, where other text is merely unequal.
Kind = Literal["text", "number", "code", "time", "truth"]
SQL_TYPES = {"text": "string", "number": "double", "code": "double", "time": "timestamp"}

ORDERINGS = {"GreaterThan", "GreaterThanOrEqual", "LessThan", "LessThanOrEqual"}
EQUALITIES = {"EqualTo", "EqualNullSafe", "In"}
ARITHMETIC = {"Add", "Subtract", "Multiply", "Divide", "Remainder", "UnaryMinus"}
NUMERIC_FUNCTIONS = {"abs", "round", "floor", "ceil", "sqrt", "ln", "log", "int", "float", "double"}
CHOOSING_FUNCTIONS = {"coalesce", "nvl", "ifnull", "nullif", "greatest", "least"}
PATTERN_TESTS = {"RLike", "rlike", "regexp", "regexp_like"}
FILTER, DISLIKES = "source.filter", "source.dislikes"
UNSTABLE = r"rand(n|om)?|uuid|now|curdate|current_?(date|timestamp)|localtimestamp"


@dataclass(frozen=True)
class Operand:
    column: str
    kind: Kind
    # The setting whose condition mentions it.
    setting: str


class Conditions:
    """Lives on the driver. Tasks get its `operands`, and compute them with `with_operands`."""

    def __init__(self, spark: SparkSession, mapping: Mapping) -> None:
        self._jvm: Any = spark._jvm
        self._time = {"time", *map(loose, _whole_dates(mapping))}
        self.operands: list[Operand] = []
        self._conditions: dict[str, Column] = {}
        parser = spark._jsparkSession.sessionState().sqlParser()
        source = mapping.source
        for self._setting, text in ((FILTER, source.filter), (DISLIKES, source.dislikes)):
            try:
                if text:
                    tree = parser.parseExpression(text)
                    self._conditions[self._setting] = self._typed(tree, "truth")
            except (CapturedException, Py4JJavaError) as error:
                raise _invalid(self._setting, error) from None

    @property
    def schema(self) -> str:
        operands = (f"operand_{n} {SQL_TYPES[o.kind]}" for n, o in enumerate(self.operands))
        return ", ".join([*operands, "doubt string", "malformed boolean"])

    def apply(self, rows: DataFrame) -> DataFrame:
        """Sets `filtered` and `dislike`. A row that a bad number leaves undecided is rejected."""
        for setting, condition in self._conditions.items():
            try:
                # Compiling it finds bad LIKE and date patterns, which would otherwise fail the job.
                rows.where(condition)._jdf.queryExecution().debug().codegenToSeq()
            except (CapturedException, Py4JJavaError) as error:
                raise _invalid(setting, error) from None
        passes = self._conditions.get(FILTER, F.lit(True))
        dislike = self._conditions.get(DISLIKES, F.col("dislike"))
        # An empty column leaves a condition undecided too, and `Quantity > 0` means to drop it.
        is_undecided = passes.isNull() | (passes & dislike.isNull()).eqNullSafe(True)
        unreadable = is_undecided & F.col("doubt").isNotNull() | F.col("malformed")
        return rows.withColumns(
            {
                "filtered": ~passes.eqNullSafe(True) & ~unreadable,
                "dislike": dislike.eqNullSafe(True),
                "reason": F.when(unreadable, F.col("doubt")).otherwise(F.col("reason")),
            }
        ).drop(*(f"operand_{n}" for n in range(len(self.operands))))

    def _typed(self, node: Any, kind: Kind) -> Column:
        """`node`, with each column in it read as the kind that its place calls for."""
        name, children = _name(node), _children(node)
        if re.fullmatch(UNSTABLE, name, re.IGNORECASE) and (not _is_column(node) or "_" in name):
            raise InputError(
                f"{self._setting} uses {name}, but a file is read once and must always give the "
                "same events; for recent events only, set prepare.window_days."
            )
        if name in PATTERN_TESTS and children and children[-1].nodeName() == "Literal":
            self._check_pattern(children[-1].toString())
        if _is_column(node):
            return self._operand(name, kind)
        own: Kind = "text"
        if name in ("And", "Or", "Not"):
            own = "truth"
        elif name in CHOOSING_FUNCTIONS:
            own = kind
        elif _is_numeric(node) or (name in ORDERINGS and self._are_amounts(children)):
            own = "number"
        elif name in EQUALITIES and any(map(_is_numeric, children)):
            own = "code"
        typed = [self._typed(child, own)._jc.expr() for child in children]
        rebuilt = node.withNewChildren(self._jvm.PythonUtils.toSeq(typed))
        column = Column(self._jvm.org.apache.spark.sql.Column(rebuilt))
        # Functions such as trim() give text, whatever they were given.
        is_function = node.nodeName() == "UnresolvedFunction"
        return column.cast("double") if is_function and kind == "number" else column

    def _check_pattern(self, pattern: str) -> None:
        """Spark would find a bad one only in a task, and fail with a stack trace."""
        try:
            self._jvm.java.util.regex.Pattern.compile(pattern)
        except (CapturedException, Py4JJavaError):
            raise InputError(f"{self._setting}: {pattern} is not a regular expression.") from None

    def _are_amounts(self, nodes: list[Any]) -> bool:
        return any(map(_is_numeric, nodes)) or all(
            _is_column(node) and loose(_name(node)) not in self._time for node in nodes
        )

    def _operand(self, name: str, kind: Kind) -> Column:
        if kind == "truth":
            return self._operand(name, "text").cast("boolean")
        is_time = kind == "text" and loose(name) in self._time
        operand = Operand(name, "time" if is_time else kind, self._setting)
        if operand not in self.operands:
            self.operands.append(operand)
        return F.col(f"operand_{self.operands.index(operand)}")


def operand_columns(operand: Operand, table: Table, mapping: Mapping) -> list[str]:
    """The columns behind an operand: one, or those of a time in parts."""
    name = operand.column
    if name.lower() == "time" and len(mapping.time_columns) > 1:
        return [table.column(part, operand.setting) for part in mapping.time_columns]
    # A condition may also call a mapped column by its role, as in `value > 0`.
    by_role = mapping.columns.get(name.lower(), name)
    return [table.find(name) or table.column(by_role, operand.setting)]


def _whole_dates(mapping: Mapping) -> list[str]:
    """The time column, or the date beside a time of day. A year or a day is only a number."""
    first = in_order(mapping.time_columns)[:1]
    return first if len(mapping.time_columns) < 3 else []


def with_operands(
    judged: dict[str, pa.Array], operands: list[Operand], rows: Rows, table: Table, mapping: Mapping
) -> dict[str, pa.Array]:
    """`doubt` is why the filter may be unable to decide a row."""
    columns, doubt = {}, rows.problem
    for number, operand in enumerate(operands):
        names = operand_columns(operand, table, mapping)
        cells = joined_time({name: rows.columns[name] for name in names})
        column = text = as_text(cells)
        if operand.kind == "time":
            column = times.wall_clock(mapping.instants(cells), mapping.zone)
            doubt = pc.coalesce(doubt, only(column.is_null(), judged["reason"]))
        elif operand.kind == "code":
            column = only(text.is_valid(), rows.numbers(names[0], table.decimal).fill_null(nan))
        elif operand.kind == "number":
            column = rows.numbers(names[0], table.decimal)
            for where, fault in number_faults(only(column.is_null(), text), operand.column):
                doubt = pc.coalesce(doubt, pc.if_else(where, fault, NO_TEXT))
        columns[f"operand_{number}"] = column
    content = rows.content_where(pc.coalesce(doubt, judged["reason"]).is_valid())
    return (
        judged
        | columns
        | {"doubt": doubt, "content": content, "malformed": rows.problem.is_valid()}
    )


def _name(node: Any) -> str:
    """A column's name, a function's name in lower case, or an operator's class."""
    match kind := str(node.nodeName()):
        case "UnresolvedAttribute":
            return str(node.nameParts().mkString("."))
        case "UnresolvedFunction":
            return str(node.nameParts().last()).lower()
    return kind


def _children(node: Any) -> list[Any]:
    return [node.children().apply(n) for n in range(node.children().size())]


def _is_column(node: Any) -> bool:
    return bool(node.nodeName() == "UnresolvedAttribute")


def _is_numeric(node: Any) -> bool:
    if _is_column(node):
        return False
    if node.nodeName() == "Literal":
        # An id of more digits than a double holds is left to Spark, which compares it exactly.
        return bool(re.fullmatch(r"-?\d{1,15}(\.\d+)?(E-?\d+)?[A-Z]*", node.sql()))
    if node.nodeName() == "Cast":
        return bool(re.match(r"integer|long|float|double|decimal", node.dataType().typeName()))
    return _name(node) in ARITHMETIC | NUMERIC_FUNCTIONS


def _invalid(setting: str, error: Exception) -> InputError:
    # Spark opens some messages with a line about its upgrade from version 2.
    first_line = re.sub(r".*upgrading to Spark.*\n", "", str(error).strip()).partition("\n")[0]
    reason = re.sub(r"^\[[A-Z_.]+\] |operand_\d+", "", first_line)
    reason = re.split(r"\.\(line|; line|; *$| on search path|\. 1\) ", reason)[0].rstrip(".")
    return InputError(f"{setting} is not a valid SQL condition: {reason}.")
