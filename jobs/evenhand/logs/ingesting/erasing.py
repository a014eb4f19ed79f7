"""Removes the rows of erased users from the copies of log files."""

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.erased import Erased
from evenhand.errors import InputError
from evenhand.logs.ingesting.copies import new_copy_name
from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.events import judge
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading.elements import Trim, remove_elements
from evenhand.logs.reading.excerpt import write_excerpt
from evenhand.logs.reading.ids import as_ids
from evenhand.logs.reading.reader import Rows
from evenhand.logs.reading.table import Table
from evenhand.logs.reading.values import as_text
from evenhand.storage import Location


@dataclass(frozen=True)
class Eraser:
    erased: Erased
    # The ways to read a copy, to be tried in turn. The copy of an earlier log may need its own.
    mappings: Sequence[Mapping]
    folder: Location
    now: dt.datetime

    def is_due(self, entry: Entry) -> bool:
        return entry.erased_users != len(self.erased)

    def cleared(self, entry: Entry) -> Entry:
        """The entry with a copy that holds no erased user. If it cannot be read, it stays due."""
        for mapping in self.mappings:
            try:
                table, user = mapping.open(entry.file(self.folder)), mapping.columns.get("user")
                if user is None:
                    columns = _could_hold_users(table)
                    return self._without(entry, table, columns, self._by_any_column)
                # Any name opens JSON, but an earlier log may have called its users otherwise.
                if table.find(user) or entry.source == mapping.source.address:
                    is_theirs = partial(self._by_user_column, table, mapping)
                    trim = partial(remove_elements, user, self._is_erased)
                    return self._without(entry, table, mapping.names_in(table), is_theirs, trim)
            except InputError:
                continue
        return entry

    def _without(
        self,
        entry: Entry,
        table: Table,
        columns: list[str],
        is_theirs: Callable[[Rows], pa.Array],
        trim: Trim | None = None,
    ) -> Entry:
        count = sum(is_theirs(rows).true_count for rows in table.read(columns))
        entry = entry.but(erased_users=len(self.erased), erased_rows=entry.erased_rows + count)
        if not count:
            return entry
        name = new_copy_name()
        copy = self.folder / name
        write_excerpt(table, columns, lambda rows: pc.invert(is_theirs(rows)), copy, trim)
        copy.sync()
        return entry.with_excerpt(name, table)

    def _is_erased(self, cell: object) -> bool:
        """Whether one value of the user column is an erased id, as written or as published."""
        is_whole = any("user" in mapping.source.whole_ids for mapping in self.mappings)
        spellings = (as_ids(pa.array([cell]), whole) for whole in (False, is_whole))
        return any(self.erased.among(spelling).true_count for spelling in spellings)

    def _by_user_column(self, table: Table, mapping: Mapping, rows: Rows) -> pa.Array:
        written = as_text(rows.columns[table.column(mapping.columns["user"], "user")])
        published = judge(rows, table, mapping, self.now)["user"]
        return self._naming_anyone(rows, [written, published])

    def _by_any_column(self, rows: Rows) -> pa.Array:
        return self._naming_anyone(rows, [as_text(column) for column in rows.columns.values()])

    def _naming_anyone(self, rows: Rows, columns: list[pa.Array]) -> pa.Array:
        """Marks the rows with an erased id in one of `columns`, or in their text if malformed."""
        is_malformed = rows.problem.is_valid()
        texts = _whole_texts(rows, is_malformed).to_pylist() if is_malformed.true_count else []
        named = pa.array([self.erased.is_named_in(text) for text in texts], pa.bool_())
        in_text = pc.replace_with_mask(is_malformed, is_malformed, named)
        return reduce(pc.or_, map(self.erased.among, columns), in_text)


def _whole_texts(rows: Rows, where: pa.Array) -> pa.Array:
    """The text of each row under the mask, or that of its record if this makes several rows."""
    if rows.records is None or rows.originals is None:
        return rows.content(where)
    _, record_of_row = np.unique(rows.records[np.asarray(where)], return_inverse=True)
    return rows.originals(where).take(record_of_row)


def _could_hold_users(table: Table) -> list[str]:
    """All columns but those named as items or values: item 5 and a rating of 5 are not user 5."""
    others = {*table.candidates("item"), *table.candidates("value")}
    return [name for name in table.header if name not in others] or table.header
