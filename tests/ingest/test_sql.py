"""How a SQL condition's columns are typed, without Spark."""

import re

import pytest
from sqlglot import Dialect

from evenhand.errors import InputError
from evenhand.ingest.sql import TypedCondition


def typed(text):
    """The SQL that Spark gets, with each operand spelled as `column:kind`."""
    operands = []
    sql = TypedCondition(text, "source.filter", {"time"}, operands).text
    spelled = [f"{operand.column}:{operand.kind}" for operand in operands]
    return " ".join(re.sub(r"`operand_(\d+)`", lambda x: spelled[int(x[1])], sql).split())


@pytest.mark.parametrize(
    "expected",
    [
        "a:number > .5 and a:text != '' and a:code in (1, -2L) and (b:code) <=> 4BD",
        "a:number < b:number and time:time < b:text and c:number between 0 and d:number",
        "a:number !> 1e3 or -b:number % 2 = c:code or d:code is distinct from 1",
        "id:text = 12345678901234567 or id:text in (-12345678901234567L)",
        "coalesce(a:code, b:code) = 0 and cast(c:number as decimal(3, 1)) > d:number",
        "case a:code when 1 then b:text else c:text end = 'é😀 a > 1' /* b */ or d:number > 1 -- c",
        "time:time - interval -3 days > date '2024-01-01' + interval '1' hour",
        "dateadd(day, 1, time:time) > to_date(a:text, 'yyyy') and extract(year from time:time) = 1",
        "trim(both 'x' from a:text) = substr(b:text from 1 for 2) and position('x' in c:text) = 1",
        "exists(split(tags:text, '[|]'), x -> x = b:text) and a:text not like any ('x', 'y')",
        "size(cast(split(a:text, ',') as array<int>)) = 1 and split(a:text, ',')[0] = 'x'",
        "a.b:number > 0 and order.b.c.d.end:number > 0 and now:text = uuid:text",
        "user:text not in (select id from blocked where score > 0)",
    ],
)
def test_each_mention_is_read_as_its_place_calls_for_and_all_else_stays(expected):
    assert typed(re.sub(":(text|number|code|time)", "", expected)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("`Unit ``Price`>0", "Unit `Price:number>0"),
        ("not`bot`and(ok)", "not cast(bot:text as boolean)and( cast(ok:text as boolean))"),
        ("TRIM(lower(a)) > 0", "cast(TRIM(lower(a:text)) as double) > 0"),
        ("abs(trim(a))>0", "cast(abs( cast(trim(a:text) as double)) as double)>0"),
    ],
)
def test_text_is_cast_where_a_number_or_a_boolean_is_due(text, expected):
    assert typed(text) == expected


def test_a_column_may_be_called_like_a_keyword():
    keywords = Dialect.get_or_raise("spark").tokenizer_class.KEYWORDS
    words = {word.lower() for word in keywords if word.isidentifier()} | {"if"}
    taken = {"not", "case", "when", "null", "true", "false", "current_date", "current_timestamp"}
    for word in sorted(words - taken - {"time"}):
        template = "{0}{1} < 1 and lower({0}{2}) not like 'x' or {0}{3} in (1) or {0}{2} is null"
        expected = template.format(word, ":number", ":text", ":code")
        assert typed(template.format(word, "", "", "")) == expected


def test_regular_expressions_are_found_as_they_were_written():
    text = r"a not rlike '\\d(' or regexp_like(b, r'\d') or exists(c, x -> x regexp '[')"
    assert TypedCondition(text, "", (), []).patterns == [r"'\\d('", r"r'\d'", "'['"]


@pytest.mark.parametrize("name", ["rand()", "NOW()", "current_date", "current_timestamp()"])
def test_what_changes_from_run_to_run_is_refused(name):
    with pytest.raises(InputError, match=r"source\.filter uses .* prepare\.window_days"):
        typed(f"if(a, {name}, 1) > 0")
