"""Finds where a SQL condition mentions columns, and what kind of value each place calls for.

Spark would compare text with `> 0` as a whole number, so that 0.5 fails. Instead, each mention of
a column is read as a number, a time or text, by what it is compared with.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sqlglot import exp
from sqlglot.errors import SqlglotError

from evenhand.errors import InputError
from evenhand.logs.ingesting import sql
from evenhand.logs.reading.columns import loose

# A `code` is a number in a test of equality, where other text is merely unequal.
Kind = Literal["text", "number", "code", "time", "truth"]

ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg)
CASTS = {"cast", "try_cast"}
NUMERIC_FUNCTIONS = {"abs", "round", "floor", "ceil", "sqrt", "ln", "log", "int", "float", "double"}
CHOOSING_FUNCTIONS = {"coalesce", "nvl", "ifnull", "nullif", "greatest", "least"}
PATTERN_TESTS = {"rlike", "regexp", "regexp_like"}
# With three arguments, the first of these is a unit such as `day`.
WITH_A_UNIT = r"(date_?|timestamp)(add|diff)|timediff"
UNSTABLE = r"rand(n|om)?|uuid|now|curdate|current_?(date|timestamp)|localtimestamp"


@dataclass(frozen=True)
class Operand:
    column: str
    kind: Kind
    # The setting whose condition mentions it.
    setting: str


class TypedCondition:
    """A condition whose `text` is the user's, with `operand_N` in place of each column.

    N is a position in `operands`, to which it adds those that are missing. `time_columns` are
    the loose names of the columns that hold times.
    """

    def __init__(
        self, text: str, setting: str, time_columns: Collection[str], operands: list[Operand]
    ) -> None:
        self._text, self._setting = text, setting
        self._time_columns, self._operands = time_columns, operands
        self._edits: list[tuple[sql.Span, str]] = []
        # The regular expressions in it, each as its SQL string.
        self.patterns: list[str] = []
        try:
            tree = sql.parse(text)
        except SqlglotError:
            raise InputError(
                f"{setting}: cannot tell which of its words are columns; put those in `backticks`."
            ) from None
        self._visit(tree.unnest(), "truth")

    @property
    def text(self) -> str:
        text = self._text
        for (start, end), replacement in sorted(self._edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        return text

    def _visit(self, node: exp.Expr, kind: Kind) -> None:
        if parts := sql.column_parts(node):
            self._read_column(column_name(node), sql.span(*parts), kind)
            return
        if isinstance(node, exp.Query):
            # Its columns are another table's.
            return
        name, children = sql.call_name(node), sql.children(node)
        if name:
            self._refuse_if_unstable(name)
            if re.fullmatch(WITH_A_UNIT, name) and len(children) == 3:
                children = children[1:]
            # Functions such as trim() give text, whatever they were given.
            if kind == "number" and name not in CASTS:
                start, end = sql.span(node)
                self._edits += [((start, start), " cast("), ((end, end), " as double)")]
        if name in PATTERN_TESTS or isinstance(node, exp.RegexpLike):
            strings = (x for x in children[1:] if x.is_string or isinstance(x, exp.RawString))
            self.patterns += [self._text[slice(*sql.span(string))] for string in strings]
        own = kind if name in CHOOSING_FUNCTIONS else self._kind_within(node, children)
        # `case a when 1` tests `a` for equality.
        if isinstance(node, exp.Case) and any(_is_numeric(x.this) for x in node.args["ifs"]):
            self._visit(children.pop(0), "code")
        for child in children:
            self._visit(child, own)

    def _kind_within(self, node: exp.Expr, children: list[exp.Expr]) -> Kind:
        if isinstance(node, exp.And | exp.Or | exp.Not):
            return "truth"
        if _is_numeric(node) or (isinstance(node, ORDERINGS) and self._are_amounts(children)):
            return "number"
        if isinstance(node, EQUALITIES) and any(map(_is_numeric, children)):
            return "code"
        return "text"

    def _are_amounts(self, nodes: list[exp.Expr]) -> bool:
        return any(map(_is_numeric, nodes)) or all(
            sql.column_parts(node) and loose(column_name(node)) not in self._time_columns
            for node in nodes
        )

    def _read_column(self, name: str, place: sql.Span, kind: Kind) -> None:
        # `current_date` needs no brackets, while `now` or `uuid` without them is a column.
        if "_" in name:
            self._refuse_if_unstable(name)
        read_as: Kind = "text" if kind == "truth" else kind
        if read_as == "text" and loose(name) in self._time_columns:
            read_as = "time"
        operand = Operand(name, read_as, self._setting)
        if operand not in self._operands:
            self._operands.append(operand)
        column = f"`operand_{self._operands.index(operand)}`"
        self._edits.append((place, f" cast({column} as boolean)" if kind == "truth" else column))

    def _refuse_if_unstable(self, name: str) -> None:
        if re.fullmatch(UNSTABLE, name, re.IGNORECASE):
            raise InputError(
                f"{self._setting} uses {name}, but a file is read once and must always give the "
                "same events; for recent events only, set prepare.window_days."
            )


def column_name(node: exp.Expr) -> str:
    return ".".join(part.name for part in sql.column_parts(node))


def _is_numeric(node: exp.Expr) -> bool:
    name = sql.call_name(node)
    if name:
        return name in NUMERIC_FUNCTIONS or (name in CASTS and _gives_number(node.expressions[0]))
    # A cast that is no call is a literal with a suffix, such as `2L`.
    if _gives_number(node) or (isinstance(node, exp.Neg) and not node.find(exp.Column)):
        node = node.this.unnest()
        return is_short(node) if isinstance(node, exp.Literal) else _is_numeric(node)
    if isinstance(node, exp.Literal):
        return not node.is_string and is_short(node)
    return isinstance(node, ARITHMETIC) and not node.find(exp.Interval)


def _gives_number(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.NUMERIC_TYPES)


def is_short(number: exp.Literal) -> bool:
    """Whether a double holds the number exactly. A longer one is an id, and is left to Spark."""
    return not re.match(r"\d{16}", number.name)
