"""Opens a file of any format as named columns."""

import contextlib
import csv
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import pyarrow as pa

from evenhand.errors import InputError, error_reason
from evenhand.ingest.readers.base import Reader, Rows, Span
from evenhand.ingest.readers.column_names import (
    ExpectedColumns,
    columns_named_like,
    describe_header,
    normalised_name,
)
from evenhand.ingest.readers.delimited import DelimitedReader
from evenhand.ingest.readers.files import File, format_by_name, partition_values, plain_name
from evenhand.ingest.readers.json_files import JsonArrayReader, JsonLinesReader
from evenhand.ingest.readers.movielens_netflix import (
    MOVIE_LAYOUTS,
    RATING_COLUMNS,
    MovieFileReader,
    NetflixReader,
)
from evenhand.ingest.readers.parquet import ArrowReader, ParquetReader
from evenhand.ingest.settings import NONE, Dialect, Format, ItemsSettings, SourceSettings

# The bytes that a file of each kind starts with.
PARQUET_MAGIC = b"PAR1"
GZIP_MAGIC = b"\x1f\x8b"
WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class TabularFile:
    """An open file. Its columns are its own, and those that folders such as `date=…/` add.

    Args:
        file: The file, or the rows of a table.
        dialect: How the file is written, as far as the user has said.
        section: The section of the pipeline file that messages point to, if there is one.
        expected: The columns that are already known to have a role.

    Raises:
        InputError: If the file cannot be opened or, later, read.
    """

    def __init__(
        self,
        file: File,
        dialect: Dialect,
        section: str | None,
        expected: ExpectedColumns | None = None,
    ) -> None:
        self.file, self.dialect, self.section = file, dialect, section
        self._expected = expected or ExpectedColumns()
        with self._explained_errors():
            self.format, self.reader = _format_and_reader(file, dialect, self._expected)
        self.is_blank = not self.reader.header
        self._partition_values = {
            name: value
            for name, value in partition_values(file.path).items()
            if name not in self.reader.header and file.rows is None
        }
        self.header = [name for name in (*self.reader.header, *self._partition_values) if name]

    @property
    def decimal(self) -> str | None:
        return self.reader.decimal

    def columns_named_like(self, role: str, taken: Collection[str] = ()) -> list[str]:
        """Returns the columns whose names fit `role` best, among those that are not `taken`."""
        taken = set(map(normalised_name, taken))
        # The file's own columns go before its folders', whose date only repeats its time.
        for header in (self.reader.header, self.header):
            free = [name for name in header if normalised_name(name) not in taken]
            if fitting := columns_named_like(free, role):
                return fitting
        return []

    def find(self, name: str) -> str | None:
        """Returns this file's spelling of a column's name, or None if its header lacks it."""
        spellings = [column for column in self.header if column == name] or [
            column for column in self.header if normalised_name(column) == normalised_name(name)
        ]
        if len(spellings) > 1:
            raise InputError(
                f"{self.file.path} has {len(spellings)} columns called {name}; rename all but one."
            )
        return spellings[0] if spellings else None

    def may_have(self, name: str) -> bool:
        """Whether the file has that column, or is of a format in which any row may."""
        return bool(self.reader.is_schemaless or self.find(name))

    def column(self, name: str, setting: str) -> str:
        """Returns this file's spelling of a column that it must have, since `setting` names it."""
        if spelling := self.find(name):
            return spelling
        if self.reader.is_schemaless:
            return name
        raise self.missing_column(name, setting)

    def missing_column(self, name: str, setting: str) -> InputError:
        return InputError(
            f"{self.file.path} has no column {name} ({setting}); {describe_header(self.header)}."
        )

    def spans(self) -> Sequence[Span | None]:
        """Returns the parts that can be read separately. None stands for the whole file."""
        with self._explained_errors():
            return self.reader.spans()

    def read(
        self, columns: Sequence[str], span: Span | None = None, sample: bool = False
    ) -> Iterator[Rows]:
        """Yields blocks of rows, none of them empty.

        Args:
            columns: The columns to read, as this file spells them.
            span: One of `spans()`. By default the whole file is read.
            sample: Whether the caller wants only the first rows, so that blocks should be small.
        """
        if self.is_blank:
            return
        if separator := self._expected.item_separator:
            item_column = self.column(self._expected.ids[0], "source.columns.item")
            columns = [*columns, item_column]
        stored = [name for name in dict.fromkeys(columns) if name not in self._partition_values]
        with self._explained_errors():
            for rows in filter(len, self.reader.read(stored, span, sample)):
                constants = {
                    name: pa.repeat(pa.scalar(value, pa.string()), len(rows))
                    for name, value in self._partition_values.items()
                }
                rows = dataclasses.replace(rows, columns=rows.columns | constants)
                yield rows.exploded(item_column, separator) if separator else rows

    def first_cells(self, columns: Sequence[str]) -> Iterator[tuple[str, pa.Array]]:
        """Yields each column's name with its first cells. The file must have rows."""
        # Parquet's reader holds a page of each column in memory, so a wide file is read in turns.
        for start in range(0, len(columns), 100):
            names = columns[start : start + 100]
            rows = next(self.read(names, sample=True))
            yield from ((name, rows.columns[name]) for name in names)

    @contextlib.contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            remedy = f", or set {self.section}.encoding (such as cp1252 or utf-16)"
            raise InputError(
                f"{self.file.path} has bytes that are not {self.dialect.encoding or 'utf-8'} text: "
                f"save it as UTF-8{remedy if self.section else ''}."
            ) from None
        except (OSError, csv.Error, pa.ArrowInvalid) as error:
            reason = error_reason(error).replace(self.file.stored.path, self.file.path)
            raise InputError(f"Cannot read {self.file.path}: {reason}.") from None


def open_log_file(file: File, source: SourceSettings, header: Sequence[str] = ()) -> TabularFile:
    """Opens a file of the log, with a row for each item. `header` adds to the expected columns."""
    item, user = source.columns.item, source.columns.user
    expected = ExpectedColumns(
        names=[*(name for _, name in source.columns.pairs()), *header],
        ids=[name for name in (item, user) if name],
        item_separator=source.item_separator if item and source.item_separator != NONE else None,
    )
    return TabularFile(file, source, "source", expected)


def open_items_file(file: File, settings: ItemsSettings) -> TabularFile:
    names = [name for _, name in settings.columns if isinstance(name, str)]
    return TabularFile(file, settings, "items", ExpectedColumns(names))


def _format_and_reader(
    file: File, dialect: Dialect, expected: ExpectedColumns
) -> tuple[Format, Reader]:
    """Picks the format: by the setting, or else the file's name, or else its first bytes."""
    if file.rows is not None:
        return "parquet", ArrowReader(file, dialect, expected, file.rows.schema)
    start = _unpacked_start(file)
    text = start.decode(dialect.encoding or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    # The files of MovieLens and Netflix have no header. One that has is an ordinary CSV file.
    starts_with_id = re.match(r"\d", text)
    layout = MOVIE_LAYOUTS.get(plain_name(file.path))
    if layout and isinstance(dialect, ItemsSettings) and starts_with_id and not dialect.header:
        return "csv", MovieFileReader(file, dialect, layout)

    # The archive's copies are still files after the source has been changed to a table.
    declared: Any = dialect.format if dialect.format in get_args(Format) else None
    format_ = declared or file.format or format_by_name(file.path)
    if not format_:
        format_ = "parquet" if start.startswith(PARQUET_MAGIC) else _text_format(file, text)
    match format_ if start else "csv":
        case "parquet":
            return format_, ParquetReader(file, dialect, expected)
        case "json" | "jsonl" if text.startswith("[") and file.format != "jsonl":
            return "json", JsonArrayReader(file, dialect, expected)
        case "json" | "jsonl":
            return "jsonl", JsonLinesReader(file, dialect, expected)
        case "netflix":
            return format_, NetflixReader(file, dialect)
        case "movielens" if starts_with_id:
            dialect = dialect.model_copy(update={"header": dialect.header or RATING_COLUMNS})
    return format_, DelimitedReader(file, dialect, expected)


def _unpacked_start(file: File) -> bytes:
    """Returns the first bytes after decompression. Raises if no reader could read the file."""

    def first_bytes(compression: str | None) -> bytes:
        with file.stored.file_system.open_input_stream(file.stored.path, compression) as stream:
            return bytes(stream.read(64))

    start = first_bytes(None)
    # In `events.parquet.gz`, the ending usually tells how the pages within are compressed.
    if file.compression and start and not start.startswith(PARQUET_MAGIC):
        start = first_bytes(file.compression)
        if start.startswith(PARQUET_MAGIC):
            raise InputError(f"{file.path} is a Parquet file inside an archive: unpack it.")
    if start.startswith(WORKBOOK_MAGIC):
        raise InputError(f"{file.path} is a workbook or a zip archive: save or unpack it as CSV.")
    if start.startswith(GZIP_MAGIC):
        raise InputError(f"{file.path} is gzipped, so its name must end in .gz.")
    return start


def _text_format(file: File, start: str) -> Format:
    if plain_name(file.path).endswith(".json") or re.match(r"\{|\[\s*([{\]]|$)", start):
        return "jsonl"
    return "netflix" if re.match(r"\d+:[ \t]*([\r\n]|$)", start) else "csv"
