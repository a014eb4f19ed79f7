"""Parquet files, and the Arrow rows that Spark fetches from a table."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.errors import InputError
from evenhand.ingest.readers.base import UNEVEN_ARRAYS, Reader, Rows, Span, cells_as_json
from evenhand.ingest.readers.column_names import ExpectedColumns
from evenhand.ingest.readers.files import File
from evenhand.ingest.settings import Dialect

SAMPLE_ROWS, BLOCK_ROWS, SPAN_ROWS = 1_000, 250_000, 2_000_000
BLOCK_BYTES = 32 << 20


class ArrowReader(Reader):
    """Reads typed columns that are in memory.

    A record makes one row, or one for each element of its array of ids. A field of a struct, also
    in an array, is the column `outer.inner`.
    """

    # The columns whose times are in UTC, though their type does not say so.
    utc_columns: frozenset[str] = frozenset()

    def __init__(
        self, file: File, dialect: Dialect, expected: ExpectedColumns, schema: pa.Schema
    ) -> None:
        super().__init__(file, dialect)
        self._expected = expected
        leaves = list(_flatten(schema.empty_table()))
        self.header = [leaf.name for leaf in leaves]
        if twice := [name for name in self.header if self.header.count(name) > 1]:
            raise InputError(f"{file.path} has several columns called {twice[0]}; keep one.")
        self._arrays = {leaf.name: leaf.arrays for leaf in leaves}
        id_arrays = [name for name in self.header if self._arrays[name] and expected.is_id(name)]
        # The column of ids whose elements each make a row, or "" if there is none.
        self._id_array = max(id_arrays, key=lambda name: len(self._arrays[name]), default="")

    def batches(self, stored: list[str], span: Span | None, size: int) -> Iterator[pa.RecordBatch]:
        """Yields batches of up to `size` records, which hold at least the columns `stored`."""
        assert self.file.rows is not None
        return iter(self.file.rows.combine_chunks().to_batches(size))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        names = list(dict.fromkeys([*columns, *filter(None, [self._id_array])]))
        # PyArrow picks fields of structs by name, but reads an array only as a whole.
        stored = list(dict.fromkeys((*self._arrays[name], name)[0] for name in names))
        for batch in self.batches(stored, span, SAMPLE_ROWS if sample else BLOCK_ROWS):
            leaves = {leaf.name: leaf.cells for leaf in _flatten(pa.Table.from_batches([batch]))}
            yield self._explode({name: leaves[name] for name in names}, batch.num_rows)

    def _explode(self, columns: dict[str, pa.Array], record_count: int) -> Rows:
        """Returns a row for each element of the array of ids, and one for an empty array.

        Fields of the same elements, and other arrays that have a role, give each row their own
        element. Nested arrays are exploded level by level.
        """
        records, is_uneven = np.arange(record_count), np.zeros(record_count, bool)
        for depth, array in enumerate(self._arrays.get(self._id_array, ())):
            id_counts = _lengths(columns[self._id_array])
            row_counts = np.maximum(id_counts, 1)
            parents = np.repeat(np.arange(len(row_counts)), row_counts)
            positions = np.arange(len(parents)) - (np.cumsum(row_counts) - row_counts)[parents]
            records, is_uneven = records[parents], is_uneven[parents]
            for name, cells in columns.items():
                arrays = self._arrays[name]
                if array in arrays or (len(arrays) > depth and self._expected.has(name)):
                    lengths = _lengths(cells)
                    is_uneven |= ((lengths != id_counts) & (lengths > 0))[parents]
                    elements = (np.cumsum(lengths) - lengths)[parents] + positions
                    is_missing = positions >= lengths[parents]
                    columns[name] = cells.flatten().take(pa.array(elements, mask=is_missing))
                else:
                    columns[name] = cells.take(parents)
        columns = {name: self._with_plain_type(name, cells) for name, cells in columns.items()}
        problems = pa.nulls(len(records), pa.string())
        if is_uneven.any():
            problems = pc.if_else(is_uneven, UNEVEN_ARRAYS, problems)
        return Rows(columns, problems, partial(cells_as_json, columns), records=records)

    def _with_plain_type(self, name: str, cells: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if name in self.utc_columns and pa.types.is_timestamp(cells.type):
            return cells.cast(pa.timestamp("us", "UTC"))
        # Nothing makes a writer keep to UTF-8 in a column that it calls text.
        try:
            cells.validate(full=pa.types.is_string(cells.type))
        except pa.ArrowInvalid:
            return cells.view(pa.binary())
        return cells


class ParquetReader(ArrowReader):
    """Reads a Parquet file in batches. A span is a range of its row groups."""

    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        self.file = file
        with self.open() as parquet:
            super().__init__(file, dialect, expected, parquet.schema_arrow)
            self._metadata = parquet.metadata
            # Spark writes instants as INT96, which has no way to say that they are in UTC.
            self.utc_columns = frozenset(
                re.sub(r"\.list\.(element|item)\b", "", column.path)
                for column in parquet.schema
                if column.physical_type == "INT96"
            )

    def open(self) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.file.stored.path,
            filesystem=self.file.stored.file_system,
            coerce_int96_timestamp_unit="us",
            buffer_size=1 << 20,
            pre_buffer=False,
        )

    def spans(self) -> list[Span]:
        cuts, rows = [0], 0
        for group in range(self._metadata.num_row_groups):
            if rows >= SPAN_ROWS:
                cuts, rows = [*cuts, group], 0
            rows += self._metadata.row_group(group).num_rows
        return list(pairwise([*cuts, self._metadata.num_row_groups]))

    def batches(self, stored: list[str], span: Span | None, size: int) -> Iterator[pa.RecordBatch]:
        if groups := range(*(span or (0, self._metadata.num_row_groups))):
            with self.open() as parquet:
                read = partial(parquet.iter_batches, row_groups=groups, columns=stored)
                # Long texts would make a block of the usual number of rows too large.
                for first in islice(read(100, use_threads=False), 1):
                    size = min(size, 1 + BLOCK_BYTES * len(first) // (first.nbytes + 1))
                yield from read(size, use_threads=False)


class _Leaf(NamedTuple):
    """A column without structs, under its dotted name."""

    name: str
    cells: pa.Array
    # The names of the arrays that the values lie in, from the outermost on.
    arrays: tuple[str, ...] = ()


def _flatten(table: pa.Table) -> Iterator[_Leaf]:
    for name, column in zip(table.column_names, table.columns, strict=True):
        yield from _leaves(name, column.combine_chunks())


def _leaves(name: str, cells: pa.Array) -> Iterator[_Leaf]:
    """Yields the columns within one. An array of structs becomes an array for each field."""
    is_array = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if pa.types.is_struct(cells.type):
        for field, inner in zip(cells.type, cells.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", inner)
    elif is_array and not pa.types.is_map(cells.type):
        offsets = pa.array(np.append(0, np.cumsum(_lengths(cells))), pa.int32())
        for leaf in _leaves(name, cells.flatten()):
            arrays = pa.ListArray.from_arrays(offsets, leaf.cells)
            yield _Leaf(leaf.name, arrays, (name, *leaf.arrays))
    else:
        yield _Leaf(name, cells)


def _lengths(arrays: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(arrays).fill_null(0))
