"""Takes rows out of the archive's copies: those of erased users, and those that are stored twice.

What is left of a copy is an excerpt. It keeps the file's own format and all its columns, so that
it can be read again under any later settings.
"""

import codecs
import datetime as dt
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.errors import InputError
from evenhand.ingest.archive.ledger import ArchivedFile, new_copy_name
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.events import parse_rows
from evenhand.ingest.parts import counts_by_day
from evenhand.ingest.readers.base import Rows, TextReader
from evenhand.ingest.readers.column_names import names_in_sql, normalised_name
from evenhand.ingest.readers.json_files import Number
from evenhand.ingest.readers.parquet import BLOCK_ROWS, ParquetReader
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.ingest.readers.values import as_text
from evenhand.ingest.schema import SourceSchema
from evenhand.spark.tasks import Workers
from evenhand.storage import Location

# Rows are equal if they agree in these, and in the columns that the user's conditions read.
EVENT_IDENTITY = ("user", "item", "time", "value", "type", "basket")

# Gets a block of rows, and returns a mask of some of them.
RowMask = Callable[[Rows], pa.Array]
# Changes a record, given as Python's dictionaries and lists, in place.
Trim = Callable[[Any], object]

_DIGIT_KEEPING_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=Number
)


@dataclass(frozen=True)
class Eraser:
    """Removes the rows of erased users from the copies in the archive's `folder`."""

    erased: ErasedUsers
    # The ways to read a copy, to be tried in turn. The copy of an earlier log may need its own.
    schemas: Sequence[SourceSchema]
    folder: Location

    def is_due(self, entry: ArchivedFile) -> bool:
        """Whether the entry's copy may still hold an erased user."""
        return bool(self.erased) and entry.erasure_marker != self._marker

    def erase(
        self, entries: list[ArchivedFile], map_tasks: Callable[..., Iterable[ArchivedFile]]
    ) -> list[ArchivedFile]:
        """Returns the entries without the erased users. `map_tasks` works like `map`.

        An entry whose copy cannot be read stays due.
        """
        due = [entry for entry in entries if self.is_due(entry)]
        results = zip(due, map_tasks(self._erase_from, due), strict=True)
        done = {entry.copy_file: result for entry, result in results}
        return [done.get(entry.copy_file, entry) for entry in entries]

    @property
    def _marker(self) -> str:
        """The `erasure_marker`. It names the user column, so changing that makes all copies due."""
        user_column = normalised_name(self.schemas[0].columns.get("user", ""))
        return f"{self.erased.fingerprint} {user_column}"

    def _erase_from(self, entry: ArchivedFile) -> ArchivedFile:
        for schema in self.schemas:
            try:
                file, user = schema.open(entry.file(self.folder)), schema.columns.get("user")
                if file.is_blank:
                    return entry.but(erasure_marker=self._marker)
                if user is None:
                    return self._remove(entry, file, _possible_user_columns(file))
                # JSON opens with any name, but an earlier log may have called its users otherwise.
                if file.find(user) or entry.source_path == schema.source.address:
                    user = file.column(user, "user")
                    return self._remove(entry, file, schema.names_in(file), user)
            except InputError:
                continue
        return entry

    def _remove(
        self,
        entry: ArchivedFile,
        file: TabularFile,
        columns: list[str],
        user_column: str | None = None,
    ) -> ArchivedFile:
        """Removes the rows with an erased id in the `user_column` or, without one, in any."""
        is_erased = partial(self._erased_rows, user_column)
        count = sum(is_erased(rows).true_count for rows in file.read(columns))
        entry = entry.but(erasure_marker=self._marker, erased_rows=entry.erased_rows + count)
        if not count:
            return entry
        trim = partial(_remove_elements, user_column, self._is_erased_id) if user_column else None
        return _excerpt_of(
            entry, file, columns, lambda rows: pc.invert(is_erased(rows)), self.folder, trim
        )

    def _is_erased_id(self, cell: object) -> bool:
        return bool(self.erased.among(as_text(pa.array([cell]))).true_count)

    def _erased_rows(self, user_column: str | None, rows: Rows) -> pa.Array:
        """Marks the erased users' rows. A malformed one is theirs if its text has their id."""
        is_malformed = rows.problem.is_valid()
        texts = _record_texts(rows, is_malformed).to_pylist() if is_malformed.true_count else []
        is_named = pa.array([self.erased.is_named_in(text) for text in texts], pa.bool_())
        by_text = pc.replace_with_mask(is_malformed, is_malformed, is_named)
        columns = [rows.columns[user_column]] if user_column else rows.columns.values()
        return reduce(pc.or_, (self.erased.among(as_text(ids)) for ids in columns), by_text)


def _record_texts(rows: Rows, mask: pa.Array) -> pa.Array:
    """Returns the text of each row under the mask, or of its record if that makes several rows."""
    if rows.records is None or rows.originals is None:
        return rows.content(mask)
    _, record_of_row = np.unique(rows.records[np.asarray(mask)], return_inverse=True)
    return rows.originals(mask).take(record_of_row)


def _possible_user_columns(file: TabularFile) -> list[str]:
    """Returns all columns but items and values, since item 5 or a rating of 5 is not user 5."""
    others = {*file.columns_named_like("item"), *file.columns_named_like("value")}
    return [name for name in file.header if name not in others] or file.header


def _remove_elements(
    column: str, is_unwanted: Callable[[Any], bool], value: Any, value_name: str = ""
) -> bool:
    """Removes from the arrays in `value` each element whose `column` holds an unwanted id.

    An array of the same length beside such an array, as `times` is beside `users`, loses the same
    positions. `value_name` is the dotted name of `value`. Returns whether all of it is unwanted.
    """
    fields = list(_flatten(value, value_name))
    arrays = [field for _, field in fields if isinstance(field, list)]
    for name, field in fields:
        if not isinstance(field, list):
            if normalised_name(name) == normalised_name(column) and is_unwanted(field):
                return True
        elif normalised_name(column).startswith(normalised_name(name)):
            unwanted = [_remove_elements(column, is_unwanted, element, name) for element in field]
            if unwanted and all(unwanted):
                return True
            for array in (array for array in arrays if len(array) == len(unwanted)):
                array[:] = [each for each, goes in zip(array, unwanted, strict=True) if not goes]
    return False


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the arrays and plain values within nested objects, with their dotted names."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}")
    else:
        yield name, value


@dataclass(frozen=True)
class DuplicateRemover:
    """Removes from the earlier copies of files the rows that a new file holds too.

    So a log that is compressed, rotated, dumped whole or exported as a moving window is stored
    once. The newer row is the one that stays, so an order has its latest status.
    """

    schema: SourceSchema
    folder: Location
    now: dt.datetime

    def remove(
        self,
        earlier: list[ArchivedFile],
        just_changed: set[str],
        new: list[ArchivedFile],
        workers: Workers,
    ) -> list[ArchivedFile]:
        """Returns what is left of the `earlier` copies without the rows that the `new` ones hold.

        A copy whose file has `just_changed` is compared with the new files of any of its days. An
        older one is compared only with those that have its last day, as when a file comes back.
        Otherwise a stray old row in each export would have every copy read again every night.
        """
        new_by_day, new_paths = defaultdict(list), {entry.path for entry in new}
        for position, entry in enumerate(new if earlier else ()):
            for day in counts_by_day(entry.parts, self.folder):
                new_by_day[day].append(position)
        key, latest = self.schema.key, {entry.path: entry for entry in earlier if entry.parts}
        # Copies that are compared with the same new files are one task, which reads those once.
        groups = defaultdict(list)
        for entry in earlier:
            first, last = entry.total.first_day, entry.total.last_day
            if entry.schema_key != key or first is None or last is None:
                continue
            # Without times, all rows share one day, so only a file's name shows that it is back.
            is_back = entry.path in new_paths and latest[entry.path] is entry
            days = [last] if is_back or self.schema.source.has_times else []
            if entry.copy_file in just_changed:
                days = [day for day in new_by_day if first <= day <= last]
            if positions := {position for day in days for position in new_by_day.get(day, ())}:
                groups[frozenset(positions)].append(entry)
        tasks = [(copies, [new[n] for n in positions]) for positions, copies in groups.items()]
        results = dict(pair for pairs in workers.map(self._compare, tasks) for pair in pairs)
        return [rest for entry in earlier if (rest := results.get(entry.copy_file, entry))]

    def _compare(
        self, task: tuple[list[ArchivedFile], list[ArchivedFile]]
    ) -> list[tuple[str, ArchivedFile | None]]:
        earlier, new = task
        new_hashes = np.sort(np.concatenate([self._hash_copy(entry) for entry in new]))
        return [(entry.copy_file, self._without(entry, new_hashes)) for entry in earlier]

    def _without(self, entry: ArchivedFile, sorted_hashes: np.ndarray) -> ArchivedFile | None:
        """Returns the entry without the rows that have those hashes, or None if no row is left."""

        def is_only_here(hashes: np.ndarray) -> np.ndarray:
            # `np.isin` would sort the same long array again for each block.
            nearest = np.searchsorted(sorted_hashes, hashes) % len(sorted_hashes)
            return np.asarray(sorted_hashes[nearest] != hashes)

        stays = is_only_here(self._hash_copy(entry))
        if stays.all() or not stays.any():
            return entry if stays.any() else None
        file = self.schema.open(entry.file(self.folder))

        def keep(rows: Rows) -> pa.Array:
            return pa.array(is_only_here(self._hash_rows(rows, file)))

        excerpt = _excerpt_of(entry, file, self._columns(file), keep, self.folder)
        copy = self.folder / excerpt.copy_file
        size = copy.file_system.get_file_info(copy.path).size
        # No log file has these bytes, so the fingerprint only has to differ from all others.
        return excerpt.but(size=size, fingerprint=copy.name, erased_rows=0)

    def _hash_copy(self, entry: ArchivedFile) -> np.ndarray:
        file = self.schema.open(entry.file(self.folder))
        hashes = (self._hash_rows(rows, file) for rows in file.read(self._columns(file)))
        return np.concatenate([np.empty(0, np.uint64), *hashes])

    def _hash_rows(self, rows: Rows, file: TabularFile) -> np.ndarray:
        """Returns a hash of each row, filtered or not. A rejected row's is of its whole text."""
        parsed = parse_rows(rows, file, self.schema, self.now)
        columns = [parsed[name] for name in EVENT_IDENTITY]
        columns += [as_text(rows.columns[name]) for name in self._extra_columns(file)]
        is_rejected = parsed["reason"].is_valid()
        if is_rejected.true_count:
            return np.where(is_rejected, _hash([parsed["content"]]), _hash(columns))
        return _hash(columns)

    def _columns(self, file: TabularFile) -> list[str]:
        return self.schema.names_in(file) + self._extra_columns(file)

    def _extra_columns(self, file: TabularFile) -> list[str]:
        """Returns the further columns in which equal rows must agree too."""
        settings = self.schema.source
        wanted = names_in_sql(settings.filter) | names_in_sql(settings.dislikes)
        if not settings.has_times:
            # Otherwise one night with `time_format: none` would delete repeated events for good.
            wanted.update(map(normalised_name, file.columns_named_like("time")))
        # The price has a role, but is no part of an event's identity.
        wanted -= {normalised_name(x) for role, x in settings.columns.pairs() if role != "price"}
        if "price" in wanted:
            wanted.update(map(normalised_name, settings.columns.names_of("price")))
        names = (name for name in file.header if normalised_name(name) in wanted)
        return sorted(names, key=normalised_name)


def _hash(columns: list[pa.Array]) -> np.ndarray:
    """Returns a 64-bit hash of each row of these columns."""
    combined = np.zeros(1, np.uint64)
    for column in columns:
        if pa.types.is_string(column.type):
            coded = pc.dictionary_encode(column.fill_null(""))
            texts = coded.dictionary.to_numpy(zero_copy_only=False)
            hashes = pd.util.hash_array(texts, categorize=False)[coded.indices.to_numpy()]
        else:
            hashes = pd.util.hash_array(column.fill_null(np.iinfo(np.int32).min).to_numpy())
        combined = pd.util.hash_array(combined ^ hashes)
    return combined


def _excerpt_of(
    entry: ArchivedFile,
    file: TabularFile,
    columns: Sequence[str],
    keep: RowMask,
    folder: Location,
    trim: Trim | None = None,
) -> ArchivedFile:
    """Writes an excerpt of the entry's `file` to the archive, and returns the excerpt's entry."""
    name = new_copy_name()
    write_excerpt(file, columns, keep, folder / name, trim)
    decimal = entry.decimal if file.dialect.decimal else file.decimal
    return entry.without_parts().but(copy_file=name, format=file.format, decimal=decimal)


def write_excerpt(
    file: TabularFile,
    columns: Sequence[str],
    keep: RowMask,
    target: Location,
    trim: Trim | None = None,
) -> None:
    """Writes some records of `file` to `target`, in the same format, encoding and compression.

    `keep` gets each block of `file.read(columns)` and marks the rows to keep. A record that makes
    several rows stays if any of them does, and `trim` may then take the others out of it.
    """
    masked = ((rows, keep(rows).fill_null(False)) for rows in file.read(columns))
    reader = file.reader
    compression = file.file.compression if isinstance(reader, TextReader) else None
    target.parent.make_folder()
    with target.file_system.open_output_stream(target.path, compression=compression) as stream:
        if isinstance(reader, ParquetReader):
            _write_parquet(reader, masked, trim, stream)
        elif isinstance(reader, TextReader):
            _write_text(reader, masked, trim, stream)
    target.sync()


def _shares_kept(rows: Rows, mask: pa.Array) -> np.ndarray:
    """Returns, for each record of the block, the share of its rows that are under the mask."""
    records = np.arange(len(rows)) if rows.records is None else rows.records
    return np.bincount(records, np.asarray(mask)) / np.bincount(records)


def _write_text(
    reader: TextReader,
    masked: Iterable[tuple[Rows, pa.Array]],
    trim: Trim | None,
    stream: pa.NativeFile,
) -> None:
    encode = codecs.getincrementalencoder(reader.encoding)().encode
    stream.write(encode(reader.opening))
    is_empty = True
    for rows, mask in masked:
        if texts := (rows.originals or rows.content)(mask).to_pylist():
            if trim:
                shares = _shares_kept(rows, mask)
                for position in np.flatnonzero(shares[shares > 0] < 1):
                    record = _DIGIT_KEEPING_DECODER.decode(texts[position])
                    trim(record)
                    texts[position] = _to_json(record)
            stream.write(encode(reader.between.join(texts if is_empty else ["", *texts])))
            is_empty = False
    needs_no_closing = is_empty and reader.closing.isspace()
    stream.write(encode("" if needs_no_closing else reader.closing, True))


def _to_json(value: Any) -> str:
    """Like `json.dumps`, but a number keeps the digits that it was written with."""
    match value:
        case Number():
            return value
        case dict():
            pairs = (f"{_to_json(key)}:{_to_json(inner)}" for key, inner in value.items())
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(map(_to_json, value)) + "]"
    return json.dumps(value)


def _write_parquet(
    reader: ParquetReader,
    masked: Iterable[tuple[Rows, pa.Array]],
    trim: Trim | None,
    stream: pa.NativeFile,
) -> None:
    shares = np.concatenate([np.zeros(0), *(_shares_kept(rows, mask) for rows, mask in masked)])
    with reader.open() as parquet:
        schema = pa.schema(
            field.with_type(pa.timestamp("us", "UTC"))
            if field.name in reader.utc_columns and pa.types.is_timestamp(field.type)
            else field
            for field in parquet.schema_arrow
        )
        codec = parquet.metadata.row_group(0).column(0).compression if len(shares) else "NONE"
        with pq.ParquetWriter(
            stream,
            schema,
            compression={"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec),
            # A column that comes with a dictionary would keep the removed records' values in it.
            use_dictionary=[each.name for each in schema if not pa.types.is_dictionary(each.type)],
            use_deprecated_int96_timestamps=any("." in name for name in reader.utc_columns),
        ) as writer:
            for batch in parquet.iter_batches(BLOCK_ROWS, use_threads=False) if len(shares) else ():
                batch_shares, shares = np.split(shares, [len(batch)])
                kept = batch.filter(batch_shares > 0)
                partly_kept = np.flatnonzero(batch_shares[batch_shares > 0] < 1)
                if trim and len(partly_kept):
                    kept = _trim_batch(kept, partly_kept, trim)
                if len(kept):
                    writer.write_batch(kept.cast(schema))


def _trim_batch(batch: pa.RecordBatch, positions: np.ndarray, trim: Trim) -> pa.RecordBatch:
    """Returns the batch with `trim` applied to the records at those positions."""
    records = batch.take(positions).to_pylist()
    for record in records:
        trim(record)
    order = np.arange(len(batch))
    order[positions] = len(batch) + np.arange(len(positions))
    return pa.concat_batches([batch, pa.RecordBatch.from_pylist(records, batch.schema)]).take(order)
