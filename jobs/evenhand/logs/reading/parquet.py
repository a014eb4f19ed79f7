"""Parquet files."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from evenhand.config.origin import Dialect
from evenhand.logs.reading.arrow import ArrowReader
from evenhand.logs.reading.columns import Expected
from evenhand.logs.reading.files import File
from evenhand.logs.reading.reader import Span

SPAN_ROWS, BLOCK_BYTES = 2_000_000, 32 << 20


class ParquetReader(ArrowReader):
    def __init__(self, file: File, dialect: Dialect, expected: Expected) -> None:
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
