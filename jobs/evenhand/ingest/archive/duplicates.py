"""Removes from the earlier copies of files the rows that a new file holds too.

So a log that is compressed, rotated, dumped whole or exported as a moving window is stored once.
"""

import datetime as dt
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evenhand.ingest.archive.copies import new_copy_name
from evenhand.ingest.archive.entries import Entry
from evenhand.ingest.archive.excerpts import write_excerpt
from evenhand.ingest.events import parse_rows
from evenhand.ingest.parts import counts_by_day
from evenhand.ingest.readers.base import Rows
from evenhand.ingest.readers.column_names import names_in_sql, normalised_name
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.schema import SourceSchema
from evenhand.spark.ragged import Array
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

# Rows are equal if they agree in these, and in the columns that the user's conditions read.
EVENT_IDENTITY = ("user", "item", "time", "value", "type", "basket")


@dataclass(frozen=True)
class DuplicateRemover:
    mapping: SourceSchema
    folder: Location
    now: dt.datetime

    def remove(
        self, earlier: list[Entry], just_changed: set[str], new: list[Entry], workers: Workers
    ) -> list[Entry]:
        """Returns what is left of the `earlier` copies without the rows that `new` ones hold.

        A copy that has just lost its file is compared with the new files of any of its days. An
        older one is compared only with those that have its last day, as when a file comes back.
        Otherwise a stray old row in each export would have every copy read again every night.
        """
        new_files_by_day, paths = defaultdict(list), {entry.path for entry in new}
        for number, entry in enumerate(new if earlier else ()):
            for day in counts_by_day(entry.parts, self.folder):
                new_files_by_day[day].append(number)
        # Copies that meet the same new files are one task, which reads each of those once.
        groups, latest = defaultdict(list), {entry.path: entry for entry in earlier if entry.parts}
        for entry in earlier:
            first, last = entry.total.first_day, entry.total.last_day
            if entry.mapping != self.mapping.key or first is None or last is None:
                continue
            # Without times, all rows share one day, so only a file's name shows that it is back.
            is_back = entry.path in paths and latest[entry.path] is entry
            days = [last] if is_back or self.mapping.source.has_times else []
            if entry.copy_file in just_changed:
                days = [day for day in new_files_by_day if first <= day <= last]
            if numbers := {number for day in days for number in new_files_by_day.get(day, ())}:
                groups[frozenset(numbers)].append(entry)
        tasks = [(copies, [new[n] for n in numbers]) for numbers, copies in groups.items()]
        left = dict(pair for pairs in workers.map(self._compare, tasks) for pair in pairs)
        return [rest for entry in earlier if (rest := left.get(entry.copy_file, entry))]

    def _compare(self, task: tuple[list[Entry], list[Entry]]) -> list[tuple[str, Entry | None]]:
        earlier, new = task
        new_keys = np.sort(np.concatenate([self._file_keys(entry) for entry in new]))
        return [(entry.copy_file, self._without(entry, new_keys)) for entry in earlier]

    def _without(self, entry: Entry, sorted_keys: Array) -> Entry | None:
        """The entry without the rows that have those keys, or None if no row is left."""

        def is_only_here(keys: Array) -> Array:
            # `np.isin` would sort the same long array again for each block.
            nearest = np.searchsorted(sorted_keys, keys) % len(sorted_keys)
            return np.asarray(sorted_keys[nearest] != keys)

        stays = is_only_here(self._file_keys(entry))
        if stays.all() or not stays.any():
            return entry if stays.any() else None
        table, name = self.mapping.open(entry.file(self.folder)), new_copy_name()
        copy = self.folder / name

        def keep(rows: Rows) -> pa.Array:
            return pa.array(is_only_here(self._row_keys(rows, table)))

        write_excerpt(table, self._columns(table), keep, copy)
        copy.sync()
        size = copy.file_system.get_file_info(copy.path).size
        # No file has these bytes, so the fingerprint only has to be unlike any other.
        return entry.with_excerpt(name, table).but(size=size, fingerprint=copy.name, erased_rows=0)

    def _file_keys(self, entry: Entry) -> Array:
        table = self.mapping.open(entry.file(self.folder))
        keys = (self._row_keys(rows, table) for rows in table.read(self._columns(table)))
        return np.concatenate([np.empty(0, np.uint64), *keys])

    def _row_keys(self, rows: Rows, table: TabularFile) -> Array:
        """A hash of each row, filtered or not. That of a rejected row is of its whole text."""
        judged = parse_rows(rows, table, self.mapping, self.now)
        columns = [judged[name] for name in EVENT_IDENTITY]
        columns += [as_text(rows.columns[name]) for name in self._condition_columns(table)]
        is_rejected = judged["reason"].is_valid()
        if is_rejected.true_count:
            return np.where(
                is_rejected, _hashed([rows.content_where(is_rejected)]), _hashed(columns)
            )
        return _hashed(columns)

    def _columns(self, table: TabularFile) -> list[str]:
        return self.mapping.names_in(table) + self._condition_columns(table)

    def _condition_columns(self, table: TabularFile) -> list[str]:
        """The columns with no role that `filter` or `dislikes` reads, and a time that is unused."""
        source = self.mapping.source
        named = names_in_sql(source.filter) | names_in_sql(source.dislikes)
        # Otherwise one night with `time_format: none` would delete repeated events for good.
        named.update(
            () if source.has_times else map(normalised_name, table.columns_named_like("time"))
        )
        named -= {normalised_name(name) for _, name in source.columns.pairs()}
        return sorted(
            (name for name in table.header if normalised_name(name) in named), key=normalised_name
        )


def _hashed(columns: list[pa.Array]) -> Array:
    keys = np.zeros(1, np.uint64)
    for column in columns:
        if pa.types.is_string(column.type):
            coded = pc.dictionary_encode(column.fill_null(""))
            texts = coded.dictionary.to_numpy(zero_copy_only=False)
            hashes = pd.util.hash_array(texts, categorize=False)[coded.indices.to_numpy()]
        else:
            hashes = pd.util.hash_array(column.fill_null(np.iinfo(np.int32).min).to_numpy())
        keys = pd.util.hash_array(keys ^ hashes)
    return keys
