"""Typed columns, with their structs and arrays: those of Parquet, and rows held in memory."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand.errors import InputError
from evenhand.ingest.readers.base import UNEVEN_ARRAYS, Reader, Rows, Span, cells_as_json
from evenhand.ingest.readers.column_names import ExpectedColumns
from evenhand.ingest.readers.files import File
from evenhand.ingest.settings import Dialect

BLOCK_ROWS, SAMPLE_ROWS = 250_000, 1_000

SPAN_ROWS, BLOCK_BYTES = 2_000_000, 32 << 20


@dataclass(frozen=True)
class _Column:
    name: str
    cells: pa.Array
    # The names of the arrays that the values lie in, from the outermost on.
    arrays: tuple[str, ...] = ()


class ArrowReader(Reader):
    """Reads the rows that Spark has fetched from a table, and is the base for Parquet.

    A field of a struct, also in an array, is the column `outer.inner`.
    """

    # The columns whose times are in UTC, though their type does not say so.
    instants: frozenset[str] = frozenset()

    def __init__(
        self, file: File, dialect: Dialect, expected: ExpectedColumns, schema: pa.Schema
    ) -> None:
        self.file, self.expected, self.decimal = file, expected, dialect.decimal or "."
        columns = list(_flattened(schema.empty_table()))
        self.header = [column.name for column in columns]
        if twice := [name for name in self.header if self.header.count(name) > 1]:
            raise InputError(f"{file.path} has several columns called {twice[0]}; keep one.")
        self._arrays = {column.name: column.arrays for column in columns}
        listed = [name for name in self.header if self._arrays[name] and expected.is_id(name)]
        # The column of ids whose elements each make a row, if there is one.
        self._leader = max(listed, key=lambda name: len(self._arrays[name]), default=None)

    def batches(self, stored: list[str], span: Span | None, size: int) -> Iterator[pa.RecordBatch]:
        """Batches of up to `size` records, which hold at least the columns `stored`."""
        assert self.file.rows is not None
        return iter(self.file.rows.combine_chunks().to_batches(size))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        names = list(dict.fromkeys([*columns, *filter(None, [self._leader])]))
        # PyArrow picks fields of structs by name, but reads an array only as a whole.
        stored = list(dict.fromkeys((*self._arrays[name], name)[0] for name in names))
        for batch in self.batches(stored, span, SAMPLE_ROWS if sample else BLOCK_ROWS):
            found = {own.name: own.cells for own in _flattened(pa.Table.from_batches([batch]))}
            yield self._rows({name: found[name] for name in names}, batch.num_rows)

    def _rows(self, cells: dict[str, pa.Array], size: int) -> Rows:
        """A row for each element of the leader's arrays, and one for an array that is empty."""
        records, is_uneven = np.arange(size), np.zeros(size, bool)
        for depth, array in enumerate(self._arrays.get(self._leader or "", ())):
            lengths = _lengths(cells[self._leader or ""])
            counts = np.maximum(lengths, 1)
            parents = np.repeat(np.arange(len(counts)), counts)
            positions = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
            records, is_uneven = records[parents], is_uneven[parents]
            for name, column in cells.items():
                arrays = self._arrays[name]
                if array not in arrays and not (len(arrays) > depth and self.expected.has(name)):
                    cells[name] = column.take(parents)
                    continue
                own = _lengths(column)
                is_uneven |= ((own != lengths) & (own > 0))[parents]
                elements = (np.cumsum(own) - own)[parents] + positions
                cells[name] = column.flatten().take(
                    pa.array(elements, mask=positions >= own[parents])
                )
        cells = {name: self._plain(name, column) for name, column in cells.items()}
        problem = pa.nulls(len(records), pa.string())
        if is_uneven.any():
            problem = pc.if_else(is_uneven, UNEVEN_ARRAYS, problem)
        return Rows(cells, problem, partial(cells_as_json, cells), records=records)

    def _plain(self, name: str, column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if name in self.instants and pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp("us", "UTC"))
        # Nothing makes a writer keep to UTF-8 in a column that it calls text.
        try:
            column.validate(full=pa.types.is_string(column.type))
        except pa.ArrowInvalid:
            return column.view(pa.binary())
        return column


def _flattened(table: pa.Table) -> Iterator[_Column]:
    for name, column in zip(table.column_names, table.columns, strict=True):
        yield from _leaves(name, column.combine_chunks())


def _leaves(name: str, cells: pa.Array) -> Iterator[_Column]:
    """The columns within one. An array of structs becomes an array for each of their fields."""
    if pa.types.is_struct(cells.type):
        for field, inner in zip(cells.type, cells.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", inner)
    elif isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(cells.type)
    ):
        offsets = pa.array(np.append(0, np.cumsum(_lengths(cells))), pa.int32())
        for leaf in _leaves(name, cells.flatten()):
            listed = pa.ListArray.from_arrays(offsets, leaf.cells)
            yield _Column(leaf.name, listed, (name, *leaf.arrays))
    else:
        yield _Column(name, cells)


def _lengths(arrays: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(arrays).fill_null(0))


class ParquetReader(ArrowReader):
    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        self.stored = file.stored
        with self.open() as parquet:
            super().__init__(file, dialect, expected, parquet.schema_arrow)
            self.metadata = parquet.metadata
            # Spark writes instants as INT96, which has no way to say that they are in UTC.
            self.instants = frozenset(
                re.sub(r"\.list\.(element|item)\b", "", column.path)
                for column in parquet.schema
                if column.physical_type == "INT96"
            )

    def open(self) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.stored.path,
            filesystem=self.stored.file_system,
            coerce_int96_timestamp_unit="us",
            buffer_size=1 << 20,
            pre_buffer=False,
        )

    def spans(self) -> list[Span]:
        cuts, rows = [0], 0
        for group in range(self.metadata.num_row_groups):
            if rows >= SPAN_ROWS:
                cuts, rows = [*cuts, group], 0
            rows += self.metadata.row_group(group).num_rows
        return list(pairwise([*cuts, self.metadata.num_row_groups]))

    def batches(self, stored: list[str], span: Span | None, size: int) -> Iterator[pa.RecordBatch]:
        if groups := range(*(span or (0, self.metadata.num_row_groups))):
            with self.open() as parquet:
                # Long texts would make a block of the usual number of rows too large.
                for first in islice(
                    parquet.iter_batches(100, groups, stored, use_threads=False), 1
                ):
                    size = min(size, 1 + BLOCK_BYTES * len(first) // (first.nbytes + 1))
                yield from parquet.iter_batches(size, groups, stored, use_threads=False)
