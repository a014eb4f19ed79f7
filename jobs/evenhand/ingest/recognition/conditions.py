"""Finds the rows to leave out and the dislikes, as SQL conditions.

A `sample` has the columns `user`, `item` and `value`, and `names` has the log's own name
for each role.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from evenhand.ingest.readers.column_names import is_quantity
from evenhand.ingest.readers.values import PLACEHOLDERS, POINTED

# These are placeholders among ids that are codes. Among names they could be somebody's own.
DOUBTFUL_WORDS = (
    r"(?i:anon(ymous)?|guest|walk.?in( customer)?|unknown|missing|nil|[-?.*_]+|-(1|9+)(\.0)?)"
)
DOUBTFUL_NUMBERS = r"0+(\.0)?|9{5,}(\.0)?"
MAYBE_NO_ID = f"{PLACEHOLDERS}|{DOUBTFUL_WORDS}|{DOUBTFUL_NUMBERS}"


@dataclass(frozen=True)
class Condition:
    sql: str
    # The rows of the sample that it is about, and what they have in common.
    rows: pd.Series
    because: str
    # `init` writes a doubtful condition down for the user to see, and a run asks about it.
    is_doubtful: bool = False

    def __str__(self) -> str:
        return f"{self.rows.sum():,} of {len(self.rows):,} rows {self.because}"


def filters(sample: pd.DataFrame, names: Mapping[str, str]) -> Iterator[Condition]:
    """Leaves out rows that would pass for events. Each condition's `rows` are those that fail."""
    for role in (role for role in ("user", "item") if role in names):
        for word, is_doubtful in _placeholders(sample[role]):
            # Comparing a guest's missing id would drop the row.
            sql = f"coalesce({quoted(names[role])}, '') != {_literal(word)}"
            yield Condition(sql, sample[role] == word, f"have the {role} {word}", is_doubtful)
    if is_quantity(names.get("value")) and "type" not in names and (sample["value"] == 0).any():
        sql = f"coalesce({quoted(names['value'])}, 1) != 0"
        yield Condition(sql, sample["value"] == 0, "have a quantity of 0")


def dislikes(sample: pd.DataFrame, names: Mapping[str, str]) -> Condition | None:
    """Takes the zeros of a value that is only ever 0 or 1, such as `clicked`, for dislikes."""
    name, values = names.get("value"), sample["value"]
    if not name or is_quantity(name) or "type" in names or set(values.dropna()) != {0, 1}:
        return None
    return Condition(f"{quoted(name)} <= 0", values == 0, "have a 0 where the others have a 1")


def look_like_floats(ids: pd.Series) -> bool:
    """Whether some ids are like 17850.0, and none has a fraction that would give ".0" a meaning."""
    distinct = pd.Series(ids.dropna().unique(), dtype=object)
    has_fraction = distinct.str.fullmatch(r"-?\d+\.\d*[1-9]\d*").any()
    return bool(distinct.str.fullmatch(POINTED).any() and not has_fraction)


def _placeholders(ids: pd.Series) -> Iterator[tuple[str, bool]]:
    """The ids that stand for none, each with whether that is doubtful."""
    counts = ids.value_counts().loc[lambda counts: counts > 0]
    distinct = counts.index.astype(str)
    are_codes = distinct.str.contains(r"\d").sum() > len(counts) / 2
    odd = distinct[distinct.str.fullmatch(MAYBE_NO_ID)]
    for id_ in sorted(odd):
        if re.fullmatch(PLACEHOLDERS, id_) or (are_codes and re.fullmatch(DOUBTFUL_WORDS, id_)):
            yield id_, False
        # Ids are often numbered by popularity, so 0 must be far ahead of the next.
        elif len(counts) > 10 and counts[id_] > 5 * counts.drop(odd).max():
            yield id_, True


def quoted(name: str) -> str:
    """A column's name as SQL."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"`{name.replace('`', '``')}`"


def _literal(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"
