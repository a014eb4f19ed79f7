"""Chooses the users file's column of ids, and the columns that are attributes."""

import re
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InputError
from evenhand.ingest.readers.column_names import describe_header, normalised_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import as_ids
from evenhand.ingest.recognition.columns import possible_columns
from evenhand.ingest.recognition.questions import Question
from evenhand.ingest.settings import MAX_USER_ATTRIBUTES

# The normalised names of columns that say who somebody is, rather than what they are like.
_PERSONAL_NAMES = (
    r"((billing|shipping|customer|user|contact)?"
    r"(first|last|full|given|family|middle|sur|nick|display)?|vor|nach)name"
    r"|.*(mail|phone|mobile|fax|street|address|password|token|secret|iban|passport)"
    r"(address|number|hash|line)?\d?|ssn|ip|notes?|comments?|referr(edby|er)(id)?|uuid|guid"
)


def user_id_column(
    table: TabularFile, log_column: str, log_ids: Callable[[], Iterable[str]]
) -> str:
    """Returns the column that holds the log's users.

    That is the one with the same name as in the log. Otherwise it is the only one that is named
    like an id or, of several such, the only one whose first cells hold some of the `log_ids`.
    """
    if same_name := table.find(log_column):
        return same_name
    path, names = table.file.path, _named_like_ids(table)
    if not names:
        text = f"No column of {path} is named like the user's id: {describe_header(table.header)}."
        raise Question("columns.user", text, ["NAME"], "users")
    if len(names) == 1:
        return names[0]
    known = as_ids(pa.array(list(log_ids()), pa.string()), whole=True)
    matching = [
        name
        for name, cells in table.first_cells(names)
        if pc.is_in(as_ids(cells, whole=True), known).true_count
    ]
    if len(best := matching or names) > 1:
        text = f"The user's id in {path} could be {' or '.join(best)}."
        raise Question("columns.user", text, best, "users")
    return best[0]


def attribute_columns(table: TabularFile, id_column: str) -> list[str]:
    """Returns all columns but ids, names, addresses and the like."""
    path, ids = table.file.path, {id_column}
    # A column such as `member` may hold a second id, or say yes and no.
    for name, cells in table.first_cells(_named_like_ids(table)):
        if 2 * len(cells.drop_null().unique()) > len(cells.drop_null()):
            ids.add(name)
    # A folder such as `date=2024-01-31` dates the file, and says nothing about a user.
    columns = filter(None, table.reader.header)
    names = [
        table.column(name, "users.attributes")
        for name in columns
        if name not in ids and not re.fullmatch(_PERSONAL_NAMES, normalised_name(name))
    ]
    if not names:
        raise InputError(
            f"{path} has no attributes besides ids, names and addresses: "
            f"{describe_header(table.header)}. Add a column such as a country, or name one in "
            "users.attributes."
        )
    if len(names) > MAX_USER_ATTRIBUTES:
        text = (
            f"{path} has {len(names):,} columns that could be attributes, and the limit is "
            f"{MAX_USER_ATTRIBUTES}."
        )
        raise Question("attributes", text, [["NAME", "..."]], "users")
    return names


def _named_like_ids(table: TabularFile) -> list[str]:
    usual = [name for group in possible_columns(table, "user", ()) for name in group]
    return [*usual, *(name for name in table.header if normalised_name(name) == "id")]
