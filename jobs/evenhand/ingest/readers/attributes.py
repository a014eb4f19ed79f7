"""Reads the cells that describe a user, alike in a users file and in the log."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import (
    PLACEHOLDERS,
    as_text,
    has_ambiguous_decimal_mark,
    matches,
    null_unless,
)

# Stands between a row's attributes. It is a control character, and those are taken out of cells.
SEPARATOR = "\x1f"
# A number whose mark could stand for thousands or for decimals is always written with a comma.
UNDECIDED_NUMBER = r"^[+-]?[1-9]\d{0,2},\d{3}$"
# These are placeholders for an id. As attributes they may be North America, or no children.
_REAL_WORDS = pa.array(["NA", "None", "none"])
# A date with its year first or last, and perhaps a time.
_DATE = r"^(?:(\d{4})[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]\w{1,9}[-/. ](\d{4}))(?:[ T].*)?$"


def joined_attributes(rows: Rows, file: TabularFile, names: Sequence[str]) -> pa.Array:
    """Returns each row's cells in these columns as one text, with the `SEPARATOR` between them.

    A placeholder such as `NULL`, and a column that this file lacks, give an empty cell. A date
    becomes its year, and a number such as `1.234,50` is written plainly.
    """
    columns = [
        _plain_cells(rows, file.column(name, ""), file.decimal)
        if file.may_have(name)
        else pa.repeat("", len(rows))
        for name in names
    ]
    return pc.binary_join_element_wise(*columns, SEPARATOR)


def _plain_cells(rows: Rows, name: str, decimal: str | None) -> pa.Array:
    cells = as_text(rows.columns[name]).fill_null("").dictionary_encode()
    distinct = pc.replace_substring_regex(cells.dictionary, r"[\p{Cc}\p{Z}]+", " ")
    distinct = pc.replace_substring_regex(pc.utf8_trim(distinct, " "), _DATE, r"\1\2")
    is_missing = pc.and_not(matches(distinct, f"^{PLACEHOLDERS}$"), pc.is_in(distinct, _REAL_WORDS))
    distinct = pc.if_else(is_missing, "", distinct)
    is_ambiguous = has_ambiguous_decimal_mark(distinct)
    # Digits alone stay as they are, so that a code such as 007 keeps its zeros.
    has_mark = matches(distinct, r"\d[., '’]\d").take(cells.indices)
    distinct = pc.if_else(is_ambiguous, pc.replace_substring(distinct, ".", ","), distinct)
    text = distinct.take(cells.indices)
    if not has_mark.true_count:
        return text
    return pc.coalesce(null_unless(has_mark, as_text(rows.numbers(name, decimal))), text)
