"""Finds where a Spark SQL condition mentions columns, and what kind of value each place calls for.

Spark would compare text with `> 0` as a whole number, so that 0.5 fails. Nor can a column be given
one type, since `price > 0 and price != ''` needs it as a number and as text. So each mention of a
column is read as a number, a time or text, by what it is compared with.

Spark evaluates the user's own text, with only the columns replaced. The SQL that sqlglot would
generate from its tree can mean something else: it turns the date pattern 'YYYY' into 'yyyy'.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar, Literal

from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError
from sqlglot.tokens import Token
from sqlglot.tokens import TokenType as T

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import normalised_name

# How a mention is read. A `code` is a number in a test of equality, such as `item != 22423`, where
# a cell that is no number is merely unequal, and no fault.
Kind = Literal["text", "number", "code", "time", "boolean"]

ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg)
CASTS = {"cast", "try_cast"}
NUMERIC_FUNCTIONS = {"abs", "round", "floor", "ceil", "sqrt", "ln", "log", "int", "float", "double"}
# These return one of their arguments.
CHOOSING_FUNCTIONS = {"coalesce", "nvl", "ifnull", "nullif", "greatest", "least"}
PATTERN_TESTS = {"rlike", "regexp", "regexp_like"}
# With three arguments, the first of these is a unit such as `day`.
WITH_A_UNIT = r"(date_?|timestamp)(add|diff)|timediff"
NON_DETERMINISTIC = r"rand(n|om)?|uuid|now|curdate|current_?(date|timestamp)|localtimestamp"

# Where a piece of the text starts, and where what follows it starts.
Span = tuple[int, int]

# No function's name starts with this, so sqlglot neither knows nor rearranges what bears it.
_CALL = "@"
# These have words of their own between their brackets, as in `trim(both 'x' from a)`.
_WITH_OWN_GRAMMAR = {
    name: name
    for name in ("cast", "try_cast", "extract", "trim", "substring", "position", "overlay")
} | {"substr": "substring"}
_BEFORE_A_VALUE = {
    *(T.L_PAREN, T.L_BRACKET, T.COMMA, T.ARROW, T.AND, T.OR, T.CASE, T.WHEN, T.THEN, T.ELSE),
    *(T.EQ, T.NEQ, T.NULLSAFE_EQ, T.LT, T.LTE, T.GT, T.GTE, T.BETWEEN, T.LIKE, T.ILIKE, T.RLIKE),
    *(T.PLUS, T.DASH, T.STAR, T.SLASH, T.MOD, T.DIV, T.DPIPE, T.AMP, T.PIPE, T.CARET, T.TILDE),
    *(T.FROM, T.FOR),
}
_ONLY_AFTER_A_VALUE = {T.R_PAREN, T.COMMA, T.IS, T.IN, T.EQ, T.NEQ, T.LT, T.LTE, T.GT, T.GTE}
_NEVER_A_NAME = {T.NOT, T.CASE, T.WHEN, T.NULL, T.TRUE, T.FALSE}
_VALUES = {T.VAR, T.IDENTIFIER, T.NUMBER, T.STRING}


@dataclass(frozen=True)
class Operand:
    """A column of the log, read in one way."""

    column: str
    kind: Kind
    # The setting whose condition mentions it.
    setting: str


class TypedCondition:
    """The user's condition, with `operand_N` in place of each column.

    Args:
        text: The condition as the user wrote it.
        setting: Its key in the pipeline file, for messages.
        time_columns: The normalised names of the columns that hold times.
        operands: N is a position in this list, to which missing operands are added.
    """

    def __init__(
        self, text: str, setting: str, time_columns: Collection[str], operands: list[Operand]
    ) -> None:
        self._text, self._setting = text, setting
        self._time_columns, self._operands = time_columns, operands
        self._edits: list[tuple[Span, str]] = []
        # The regular expressions in it, each as its SQL string.
        self.patterns: list[str] = []
        try:
            tree = parse(text)
        except SqlglotError:
            raise InputError(
                f"{setting}: cannot tell which of its words are columns; put those in `backticks`."
            ) from None
        self._visit(tree.unnest(), "boolean")

    @property
    def text(self) -> str:
        text = self._text
        for (start, end), replacement in sorted(self._edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        return text

    def _visit(self, node: exp.Expr, kind: Kind) -> None:
        """Notes the edits for `node`, whose value is needed as that `kind`."""
        if parts := column_parts(node):
            self._replace_column(column_name(node), span(*parts), kind)
            return
        if isinstance(node, exp.Query):
            # Its columns are another table's.
            return
        name, children = call_name(node), children_of(node)
        if name:
            self._require_deterministic(name)
            if re.fullmatch(WITH_A_UNIT, name) and len(children) == 3:
                children = children[1:]
            # Functions such as trim() give text, whatever they were given.
            if kind == "number" and name not in CASTS:
                start, end = span(node)
                self._edits += [((start, start), " cast("), ((end, end), " as double)")]
        if name in PATTERN_TESTS or isinstance(node, exp.RegexpLike):
            strings = (
                arg for arg in children[1:] if arg.is_string or isinstance(arg, exp.RawString)
            )
            self.patterns += [self._text[slice(*span(string))] for string in strings]
        inner_kind = kind if name in CHOOSING_FUNCTIONS else self._kind_within(node, children)
        # `case a when 1` tests `a` for equality.
        if isinstance(node, exp.Case) and any(_is_numeric(when.this) for when in node.args["ifs"]):
            self._visit(children.pop(0), "code")
        for child in children:
            self._visit(child, inner_kind)

    def _kind_within(self, node: exp.Expr, children: list[exp.Expr]) -> Kind:
        """Returns the kind of value that an operator or a function needs of its children."""
        if isinstance(node, exp.And | exp.Or | exp.Not):
            return "boolean"
        if _is_numeric(node) or (isinstance(node, ORDERINGS) and self._are_amounts(children)):
            return "number"
        if isinstance(node, EQUALITIES) and any(map(_is_numeric, children)):
            return "code"
        return "text"

    def _are_amounts(self, nodes: list[exp.Expr]) -> bool:
        """Whether an ordering is of numbers: one side is a number, or all are columns, no times."""
        return any(map(_is_numeric, nodes)) or all(
            column_parts(node) and normalised_name(column_name(node)) not in self._time_columns
            for node in nodes
        )

    def _replace_column(self, name: str, place: Span, kind: Kind) -> None:
        # `current_date` needs no brackets, while `now` or `uuid` without them is a column.
        if "_" in name:
            self._require_deterministic(name)
        read_as: Kind = "text" if kind == "boolean" else kind
        if read_as == "text" and normalised_name(name) in self._time_columns:
            read_as = "time"
        operand = Operand(name, read_as, self._setting)
        if operand not in self._operands:
            self._operands.append(operand)
        column = f"`operand_{self._operands.index(operand)}`"
        self._edits.append((place, f" cast({column} as boolean)" if kind == "boolean" else column))

    def _require_deterministic(self, name: str) -> None:
        if re.fullmatch(NON_DETERMINISTIC, name, re.IGNORECASE):
            raise InputError(
                f"{self._setting} uses {name}, but a file is read once and must always give the "
                "same events; for recent events only, set prepare.window_days."
            )


def column_name(node: exp.Expr) -> str:
    return ".".join(part.name for part in column_parts(node))


def _is_numeric(node: exp.Expr) -> bool:
    name = call_name(node)
    if name:
        return name in NUMERIC_FUNCTIONS or (name in CASTS and _gives_number(node.expressions[0]))
    # A cast that is no call is a literal with a suffix, such as `2L`.
    if _gives_number(node) or (isinstance(node, exp.Neg) and not node.find(exp.Column)):
        node = node.this.unnest()
        return _fits_a_double(node) if isinstance(node, exp.Literal) else _is_numeric(node)
    return is_exact_number(node) or (isinstance(node, ARITHMETIC) and not node.find(exp.Interval))


def _gives_number(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.NUMERIC_TYPES)


def is_exact_number(node: exp.Expr) -> bool:
    """Whether it is a number that a double holds. A longer one is an id, and is left to Spark."""
    return isinstance(node, exp.Literal) and not node.is_string and _fits_a_double(node)


def _fits_a_double(number: exp.Literal) -> bool:
    return not re.match(r"\d{16}", number.name)


class _Tokenizer(Spark.Tokenizer):
    # A condition is no statement, even if its first column is called `call` or `show`.
    COMMANDS: ClassVar[set[T]] = set()


def parse(text: str) -> exp.Expr:
    """Returns the tree of a condition. Raises `SqlglotError` for text that it cannot follow."""
    tokens = _disambiguate(_Tokenizer(Spark).tokenize(text), text)
    tree = Spark().parser().parse(list(tokens), text)[0]
    assert tree
    return tree


def call_name(node: exp.Expr) -> str | None:
    """Returns the function that `node` calls, in lower case, or None if it is no call."""
    is_call = isinstance(node, exp.Anonymous) and node.name.startswith(_CALL)
    return node.name.removeprefix(_CALL) if is_call else None


def column_parts(node: exp.Expr) -> list[exp.Expr]:
    """Returns the names in a column such as `user.address.city`. Any other node has none."""
    if isinstance(node, exp.Dot) and (parts := column_parts(node.this)):
        return [*parts, node.expression]
    return list(node.parts) if isinstance(node, exp.Column) else []


def children_of(node: exp.Expr) -> list[exp.Expr]:
    """Returns a call's arguments or an operator's operands, out of any brackets."""
    holder = node.expressions[0] if call_name(node) else node
    return [
        child.this if isinstance(child, exp.Alias) else child.unnest()
        for child in holder.iter_expressions()
    ]


def span(*nodes: exp.Expr) -> Span:
    """Returns where in the text some names, calls or strings start and end."""
    return nodes[0].meta["start"], nodes[-1].meta["end"] + 1


def _disambiguate(tokens: list[Token], text: str) -> Iterator[Token]:
    """Quotes keywords that are names, and wraps each call in one that holds its name and span.

    Spark reserves next to no word, so a column may be called `like`, `list` or `range`, which
    sqlglot alone refuses. And sqlglot rearranges the calls that it knows, and forgets their place.
    """
    # For each open bracket, the call that it belongs to.
    calls: list[Token | None] = []
    call, previous, is_value_due = None, None, True
    for token, after in zip_longest(tokens, tokens[1:]):
        kind, following = token.token_type, after.token_type if after else None
        is_word = text[token.start : token.end + 1].isidentifier()
        opens_query = previous == T.L_PAREN and kind in (T.SELECT, T.WITH)
        opens_query &= following not in _ONLY_AFTER_A_VALUE
        if is_value_due and is_word and kind not in _NEVER_A_NAME and not opens_query:
            if following == T.L_PAREN and kind not in (T.ANY, T.ALL, T.SOME):
                name = token.text.lower()
                call = Token(T.VAR, _CALL + name, start=token.start)
                yield from (call, Token(T.L_PAREN, "("))
                token = Token(T.VAR, _WITH_OWN_GRAMMAR.get(name, "arguments"))
            elif _is_name(kind, following):
                token = Token(T.IDENTIFIER, token.text, start=token.start, end=token.end)
        # `!>` and `!<` are orderings to Spark, and which way they point does not matter here.
        if not (kind == T.NOT and following in (T.GT, T.LT)):
            yield token
        if kind == T.L_PAREN:
            calls.append(call)
            call = None
        elif kind == T.R_PAREN and calls and (closed := calls.pop()):
            closed.end = token.end
            yield Token(T.R_PAREN, ")")
        if kind != T.NOT:
            is_value_due = token.token_type in _BEFORE_A_VALUE
        previous = kind


def _is_name(kind: T, following: T | None) -> bool:
    """Whether a word that stands where a value is due is a name, and starts nothing longer."""
    if kind == T.INTERVAL and following in (T.DASH, T.PLUS):
        return False
    return following not in _VALUES and following != T.L_PAREN
