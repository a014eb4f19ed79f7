"""Removes the rows of erased users from the copies of log files."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.errors import InputError
from evenhand.ingest.archive.copies import new_copy_name
from evenhand.ingest.archive.entries import Entry
from evenhand.ingest.archive.excerpts import Trim, remove_elements, write_excerpt
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.schema import SourceSchema
from evenhand.storage import Location


@dataclass(frozen=True)
class Eraser:
    erased: ErasedUsers
    # The ways to read a copy, to be tried in turn. The copy of an earlier log may need its own.
    mappings: Sequence[SourceSchema]
    folder: Location

    def is_due(self, entry: Entry) -> bool:
        return bool(self.erased) and entry.cleared_of != self._mark

    def clear(self, entries: list[Entry], run_each: Callable[..., Iterable[Entry]]) -> list[Entry]:
        """Returns the entries, with those that are due cleared. `run_each` works like `map`."""
        due = [entry for entry in entries if self.is_due(entry)]
        done = dict(zip((e.copy_file for e in due), run_each(self.cleared, due), strict=True))
        return [done.get(entry.copy_file, entry) for entry in entries]

    @property
    def _mark(self) -> str:
        """What a cleared copy stores. Another user column may name other rows as theirs."""
        return (
            f"{self.erased.fingerprint} {normalised_name(self.mappings[0].columns.get('user', ''))}"
        )

    def cleared(self, entry: Entry) -> Entry:
        """The entry with a copy that holds no erased user. If it cannot be read, it stays due."""
        for mapping in self.mappings:
            try:
                table, user = mapping.open(entry.file(self.folder)), mapping.columns.get("user")
                if table.is_blank:
                    return entry.but(cleared_of=self._mark)
                if user is None:
                    columns = _could_hold_users(table)
                    return self._without(entry, table, columns, self._by_any_column)
                # Any name opens JSON, but an earlier log may have called its users otherwise.
                if table.find(user) or entry.source == mapping.source.address:
                    is_theirs = partial(self._by_user_column, table.column(user, "user"))
                    trim = partial(remove_elements, user, self._is_erased)
                    return self._without(entry, table, mapping.names_in(table), is_theirs, trim)
            except InputError:
                continue
        return entry

    def _without(
        self,
        entry: Entry,
        table: TabularFile,
        columns: list[str],
        is_theirs: Callable[[Rows], pa.Array],
        trim: Trim | None = None,
    ) -> Entry:
        count = sum(is_theirs(rows).true_count for rows in table.read(columns))
        entry = entry.but(cleared_of=self._mark, erased_rows=entry.erased_rows + count)
        if not count:
            return entry
        name = new_copy_name()
        copy = self.folder / name
        write_excerpt(table, columns, lambda rows: pc.invert(is_theirs(rows)), copy, trim)
        copy.sync()
        return entry.with_excerpt(name, table)

    def _is_erased(self, cell: object) -> bool:
        return bool(self.erased.among(as_text(pa.array([cell]))).true_count)

    def _by_user_column(self, name: str, rows: Rows) -> pa.Array:
        return self._naming_anyone(rows, [as_text(rows.columns[name])])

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


def _could_hold_users(table: TabularFile) -> list[str]:
    """All columns but those named as items or values: item 5 and a rating of 5 are not user 5."""
    others = {*table.columns_named_like("item"), *table.columns_named_like("value")}
    return [name for name in table.header if name not in others] or table.header
