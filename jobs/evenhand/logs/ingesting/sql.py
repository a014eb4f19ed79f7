"""Parses a Spark SQL condition into a tree whose columns and calls know their place in the text.

The tree is only looked at. Spark evaluates the user's own text, and never sqlglot's wording of it.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import ClassVar

from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.tokens import Token
from sqlglot.tokens import TokenType as T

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


class _Tokenizer(Spark.Tokenizer):
    # A condition is no statement, even if its first column is called `call` or `show`.
    COMMANDS: ClassVar[set[T]] = set()


def parse(text: str) -> exp.Expr:
    """Raises `SqlglotError` for text that it cannot follow."""
    tokens = _marked(_Tokenizer(Spark).tokenize(text), text)
    tree = Spark().parser().parse(list(tokens), text)[0]
    assert tree
    return tree


def call_name(node: exp.Expr) -> str | None:
    """The function that `node` calls, in lower case."""
    is_call = isinstance(node, exp.Anonymous) and node.name.startswith(_CALL)
    return node.name.removeprefix(_CALL) if is_call else None


def column_parts(node: exp.Expr) -> list[exp.Expr]:
    """The names in a column such as `user.address.city`. Anything but a column has none."""
    if isinstance(node, exp.Dot) and (parts := column_parts(node.this)):
        return [*parts, node.expression]
    return list(node.parts) if isinstance(node, exp.Column) else []


def children(node: exp.Expr) -> list[exp.Expr]:
    """A call's arguments or an operator's operands, out of any brackets."""
    holder = node.expressions[0] if call_name(node) else node
    return [
        child.this if isinstance(child, exp.Alias) else child.unnest()
        for child in holder.iter_expressions()
    ]


def span(*nodes: exp.Expr) -> Span:
    """From the first to the last of some names, calls or strings."""
    return nodes[0].meta["start"], nodes[-1].meta["end"] + 1


def _marked(tokens: list[Token], text: str) -> Iterator[Token]:
    """Quotes keywords that are names, and wraps each call in one that holds its name and span.

    Spark reserves next to no word, so that a column may be called `order`, `like` or `end`.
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
    """Whether a word that stands where a value is due is all of that value."""
    if kind == T.INTERVAL and following in (T.DASH, T.PLUS):
        return False
    return following not in _VALUES and following != T.L_PAREN
