"""Proposes SQL conditions from a sample: which rows to leave out, and which are dislikes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from evenhand.logs.reading.columns import loose

# What databases and tools write for an id that is missing.
PLACEHOLDERS = r"(?i)null|none|nan|<?na>?|#?n/a|\\n|undefined|\(?not set\)?|\(null\)|0{8}-[0-]+"
# These are placeholders where they stand out, but could also be somebody's real id.
DOUBTFUL_WORDS = r"(?i)anon(ymous)?|guest|unknown|missing|nil|\W+|-(1|9+)(\.0)?"
DOUBTFUL_NUMBERS = r"0+(\.0)?|9{5,}(\.0)?"
DISLIKING_TYPES = (
    r"(item|product|order)?(dislike|unlike|unfavou?rite|thumbs?down|downvote|notinterested|hide"
    r"|hidden|skip|skipped|return|returned|refund|cancel|cancell?ation|cancelled|removed?"
    r"|(remove|delete)d?(from)?(cart|basket|bag|wishlist)|(cart|basket|wishlist)remove)(d|ed)?"
)
DISLIKING_COLUMNS = r"(is|was)?(return|refund|dislike|cancell?)(d|ed)?"
# The words that Spark reads as true and as false.
YES, NO = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


@dataclass(frozen=True)
class Condition:
    sql: str
    # The rows of the sample that it is about, and what they have in common.
    rows: pd.Series
    because: str

    def __str__(self) -> str:
        return f"{self.rows.sum():,} of {len(self.rows):,} rows {self.because}"


def filters(sample: pd.DataFrame, names: dict[str, str]) -> Iterator[Condition]:
    """What a row must meet. Each condition's `rows` are those that fail it."""
    for role in (role for role in ("user", "item") if role in names):
        column = quoted(names[role])
        if role == "user" and "basket" in names:
            sql = f"({column} is not null or {quoted(names['basket'])} is not null)"
            is_nobodys = sample["user"].isna() & sample["basket"].isna()
            yield Condition(sql, is_nobodys, "have neither a user nor a basket")
            # Comparing a guest's missing id with a placeholder would drop the row.
            column = f"coalesce({column}, '')"
        else:
            yield Condition(f"{column} is not null", sample[role].isna(), f"have no {role}")
        for word in _placeholders(sample[role]):
            because = f"have the {role} {word}"
            yield Condition(f"{column} != {_literal(word)}", sample[role] == word, because)
    if "time" in names:
        yield Condition(f"{quoted(names['time'])} != 0", sample["lacks_time"], "have no time")
    # In a log of several types, events such as views have no quantity.
    if _is_quantity(names) and "type" not in names:
        has_none = (sample["value"] == 0) | sample["lacks_value"]
        yield Condition(f"{quoted(names['value'])} != 0", has_none, "have no quantity")


def dislikes(
    sample: pd.DataFrame, names: dict[str, str], flags: pd.DataFrame
) -> Iterator[Condition]:
    """Each way in which this log marks a dislike. `flags` has the `flag_columns`."""
    if "value" in names:
        column, values = quoted(names["value"]), sample["value"]
        if not _is_quantity(names) and "type" not in names and set(values.dropna()) == {0, 1}:
            yield Condition(f"{column} <= 0", values == 0, "have a 0 where the others have a 1")
        else:
            because = "are returns" if _is_quantity(names) else "have a negative value"
            yield Condition(f"{column} < 0", values < 0, because)
    kinds = [kind for kind in sample["type"].cat.categories if _fits(DISLIKING_TYPES, kind)]
    if kinds:
        words = list(dict.fromkeys(kind.lower() for kind in kinds))
        sql = f"lower({quoted(names['type'])}) in ({', '.join(map(_literal, words))})"
        yield Condition(sql, sample["type"].isin(kinds), f"are of type {' or '.join(words)}")
    for name, cells in flags.items():
        answers = list(cells.cat.categories)
        if all(answer.lower() in YES + NO for answer in answers):
            is_marked = cells.isin([answer for answer in answers if answer.lower() in YES])
            yield Condition(quoted(name), is_marked, f"are marked {name}")


def flag_columns(header: Sequence[str]) -> list[str]:
    """The columns whose names, such as `is_return`, say that they mark dislikes."""
    return [name for name in header if _fits(DISLIKING_COLUMNS, name)]


def _placeholders(ids: pd.Series) -> Iterator[str]:
    counts = ids.value_counts()
    are_codes = pd.Series(counts.index.astype(str)).str.contains(r"\d").sum() > len(counts) / 2
    for id_, count in counts.items():
        is_word = re.fullmatch(DOUBTFUL_WORDS, id_)
        if re.fullmatch(PLACEHOLDERS, id_) or (is_word and are_codes):
            yield id_
        elif is_word or re.fullmatch(DOUBTFUL_NUMBERS, id_):
            others = counts.drop(id_)
            # Ids are often numbered by popularity, so 0 must be far ahead of the next.
            if len(others) >= 10 and count > 5 * others.iloc[0]:
                yield id_


def _is_quantity(names: dict[str, str]) -> bool:
    return loose(names.get("value", "")).endswith(("quantity", "qty"))


def _fits(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, loose(name)))


def quoted(name: str) -> str:
    """A column's name as SQL."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"`{name.replace('`', '``')}`"


def _literal(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"
