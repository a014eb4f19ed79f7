"""One file of any format, as named columns."""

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
    find_column,
    normalised_name,
)
from evenhand.ingest.readers.delimited import DelimitedReader
from evenhand.ingest.readers.files import File, format_by_name, partition_values, plain_name
from evenhand.ingest.readers.json_files import JsonArrayReader, JsonLinesReader
from evenhand.ingest.readers.movielens_netflix import (
    LAYOUTS,
    RATING_COLUMNS,
    LayoutReader,
    NetflixReader,
)
from evenhand.ingest.readers.parquet import ArrowReader, ParquetReader
from evenhand.ingest.settings import NONE, Dialect, Format, ItemsSettings, SourceSettings

PARQUET_MARK = b"PAR1"


class TabularFile:
    """An open file, with the columns that it and its folders' names give.

    `section` is the part of the pipeline file whose settings messages point to, if any.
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
        with self._explained():
            self.format, self.reader = _open(file, dialect, self._expected)
        self.decimal = self.reader.decimal
        self.is_blank = not self.reader.header
        self._constants = {
            name: value
            for name, value in partition_values(file.path).items()
            if name not in self.reader.header and file.rows is None
        }
        self.header = [name for name in (*self.reader.header, *self._constants) if name]

    def columns_named_like(self, role: str, taken: Collection[str] = ()) -> list[str]:
        """The columns whose names fit `role`, without those that are `taken` for another."""
        used = set(map(normalised_name, taken))
        # The file's own columns go before its folders', whose date only repeats its time.
        headers = (self.reader.header, self.header)
        found = (
            columns_named_like([n for n in own if normalised_name(n) not in used], role)
            for own in headers
        )
        return next(filter(None, found), [])

    def find(self, name: str) -> str | None:
        return find_column(self.header, name, self.file.path)

    def may_have(self, name: str) -> bool:
        """Whether the file has that column, or is of a format in which any row may."""
        return bool(self.reader.is_schemaless or self.find(name))

    def column(self, name: str, setting: str) -> str:
        """This file's spelling of `name`."""
        if found := self.find(name):
            return found
        if self.reader.is_schemaless:
            return name
        raise self.lacks(name, setting)

    def lacks(self, name: str, setting: str) -> InputError:
        return InputError(
            f"{self.file.path} has no column {name} ({setting}); {describe_header(self.header)}."
        )

    def spans(self) -> Sequence[Span | None]:
        with self._explained():
            return self.reader.spans()

    def read(
        self, columns: Sequence[str], span: Span | None = None, sample: bool = False
    ) -> Iterator[Rows]:
        """Blocks of rows, none of them empty."""
        separator = self._expected.separator
        listing = [self.column(self._expected.ids[0], "")] if separator and self.header else []
        own = [name for name in dict.fromkeys([*columns, *listing]) if name not in self._constants]
        with self._explained():
            for rows in () if self.is_blank else self.reader.read(own, span, sample):
                constants = {
                    name: pa.repeat(pa.scalar(value, pa.string()), len(rows))
                    for name, value in self._constants.items()
                }
                if len(rows):
                    whole = dataclasses.replace(rows, columns=rows.columns | constants)
                    yield whole.split(listing[0], separator) if separator else whole

    def first_cells(self, names: Sequence[str]) -> Iterator[tuple[str, pa.Array]]:
        """Each of these columns with its start, in a file that has rows."""
        # Parquet holds a page of each column that is being read.
        for start in range(0, len(names), 100):
            rows = next(self.read(names[start : start + 100], sample=True))
            yield from ((name, rows.columns[name]) for name in names[start : start + 100])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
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


def open_items_file(file: File, settings: ItemsSettings) -> TabularFile:
    expected = [name for _, name in settings.columns if isinstance(name, str)]
    return TabularFile(file, settings, "items", ExpectedColumns(expected))


def _open(file: File, dialect: Dialect, expected: ExpectedColumns) -> tuple[Format, Reader]:
    if file.rows is not None:
        return "parquet", ArrowReader(file, dialect, expected, file.rows.schema)
    start = _first_bytes(file, None)
    # In `events.parquet.gz`, the ending usually tells how the pages within are compressed.
    if file.compression and start and not start.startswith(PARQUET_MARK):
        start = _first_bytes(file, file.compression)
        if start.startswith(PARQUET_MARK):
            raise InputError(f"{file.path} is a Parquet file inside an archive: unpack it.")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file.path} is a workbook or a zip archive: save or unpack it as CSV.")
    if start.startswith(b"\x1f\x8b"):
        raise InputError(f"{file.path} is gzipped, so its name must end in .gz.")
    text = start.decode(dialect.encoding or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
    layout = LAYOUTS.get(plain_name(file.path)) if isinstance(dialect, ItemsSettings) else None
    # A file of the same name that starts with a header is an ordinary table.
    if layout and not dialect.header and re.match(r"\d", text):
        return "csv", LayoutReader(file, dialect, layout)
    # The copies of files outlast a change of the source to a table.
    declared: Any = dialect.format if dialect.format in get_args(Format) else None
    kind = declared or file.format or format_by_name(file.path)
    kind = kind or ("parquet" if start.startswith(PARQUET_MARK) else _format_of_text(file, text))
    match kind if start else "csv":
        case "parquet":
            return kind, ParquetReader(file, dialect, expected)
        case "json" | "jsonl" if text.startswith("[") and file.format != "jsonl":
            return "json", JsonArrayReader(file, dialect, expected)
        case "json" | "jsonl":
            return "jsonl", JsonLinesReader(file, dialect, expected)
        case "netflix":
            return kind, NetflixReader(file, dialect)
        case "movielens" if re.match(r"\d", text):
            dialect = dialect.model_copy(update={"header": dialect.header or RATING_COLUMNS})
    return kind, DelimitedReader(file, dialect, expected)


def _first_bytes(file: File, compression: str | None) -> bytes:
    with file.stored.file_system.open_input_stream(file.stored.path, compression) as stream:
        return bytes(stream.read(64))


def _format_of_text(file: File, text: str) -> Format:
    if plain_name(file.path).endswith(".json") or re.match(r"\{|\[\s*([{\]]|$)", text):
        return "jsonl"
    return "netflix" if re.match(r"\d+:[ \t]*([\r\n]|$)", text) else "csv"


def open_log_file(file: File, source: SourceSettings, header: Sequence[str] = ()) -> TabularFile:
    """Opens a file of the log, with a row for each item. `header` adds to the expected columns."""
    item, user = source.columns.item, source.columns.user
    names = [*(name for _, name in source.columns.pairs()), *header]
    separator = source.item_separator if item and source.item_separator != NONE else None
    return TabularFile(
        file, source, "source", ExpectedColumns(names, [*filter(None, (item, user))], separator)
    )
