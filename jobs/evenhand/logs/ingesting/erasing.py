"""Removes the rows of erased users from the copies of log files."""

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from evenhand.erased import Erased
from evenhand.errors import InputError
from evenhand.logs.ingesting.copies import new_copy_name
from evenhand.logs.ingesting.entries import Entry
from evenhand.logs.ingesting.events import judge
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.reading.excerpt import write_excerpt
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
                table = mapping.open(entry.file(self.folder))
                if "user" in mapping.columns:
                    is_theirs = partial(self._by_user_column, table, mapping)
                    return self._without(entry, table, mapping.names_in(table), is_theirs)
                return self._without(entry, table, table.header, self._by_any_column)
            except InputError:
                continue
        return entry

    def _without(
        self, entry: Entry, table: Table, columns: list[str], is_theirs: Callable[[Rows], pa.Array]
    ) -> Entry:
        count = sum(is_theirs(rows).true_count for rows in table.read(columns))
        entry = entry.but(erased_users=len(self.erased), erased_rows=entry.erased_rows + count)
        if not count:
            return entry
        name = new_copy_name()
        write_excerpt(table, columns, lambda rows: pc.invert(is_theirs(rows)), self.folder / name)
        (self.folder / name).sync()
        return entry.unread().but(copy_file=name)

    def _by_user_column(self, table: Table, mapping: Mapping, rows: Rows) -> pa.Array:
        written = as_text(rows.columns[table.column(mapping.columns["user"], "user")])
        published = judge(rows, table, mapping, self.now)["user"]
        return self._naming_anyone(rows, [written, published])

    def _by_any_column(self, rows: Rows) -> pa.Array:
        return self._naming_anyone(rows, [as_text(column) for column in rows.columns.values()])

    def _naming_anyone(self, rows: Rows, columns: list[pa.Array]) -> pa.Array:
        """A malformed row has no columns, so its whole text is searched."""
        is_malformed = rows.problem.is_valid()
        texts = rows.content(is_malformed).to_pylist() if is_malformed.true_count else []
        named = pa.array([self.erased.is_named_in(text) for text in texts], pa.bool_())
        in_text = pc.replace_with_mask(is_malformed, is_malformed, named)
        return reduce(pc.or_, map(self.erased.among, columns), in_text)
