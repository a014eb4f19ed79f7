"""CSV, TSV and other delimited text.

A writer that never quotes leaves titles such as `"Open Road` and `Mix 12"` as they are. To the CSV
parsers of PyArrow, DuckDB and Python, all the rows between two of those are one cell, and none of
them reports it. So PyArrow gets only the *plain* lines, which a regular expression shows to be one
row each. The few *irregular* lines are parsed one by one, and a stray quote touches only its row.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evenhand import limits
from evenhand.ingest.readers.base import Rows, Span, TextReader
from evenhand.ingest.readers.column_names import (
    KNOWN_NAMES,
    ExpectedColumns,
    columns_named_like,
    normalised_name,
)
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import EITHER_MARK, decimal_mark, matches
from evenhand.ingest.settings import Dialect

DELIMITERS = (",", ";", "\t", "|", "::")
ROWS_TO_SEARCH_FOR_HEADER = 30
# If this many lines between two quotes have a row's width, they are rows, and no quoted cell.
MIN_LINES_THAT_ARE_ROWS = 5
_TIME = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}.*|\d{8,19}(\.\d+)?|.*\d:\d\d.*"

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))


class _Record(NamedTuple):
    """An irregular record: its cells or else its problem, and the number of its lines."""

    cells: list[str] | None
    problem: str | None = None
    line_count: int = 1


class DelimitedReader(TextReader):
    """Finds the delimiter and the header in the first lines, and reads every cell as text."""

    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        super().__init__(file, dialect)
        self._head: list[str] = next(self.lines(None, sample=True), pa.array([])).to_pylist()
        delimiters = [dialect.delimiter] if dialect.delimiter else DELIMITERS
        if dialect.header:
            self.header, self._header_lines = list(dialect.header), 0
            self.delimiter = max(delimiters, key=self._count_fitting_rows)
        else:
            self.delimiter, self.header, self._header_lines = self._find_header(
                delimiters, expected.names
            )
        self.opening = "".join(f"{line}\n" for line in self._head[: self._header_lines])

        users, items = (columns_named_like(self.header, role) for role in ("user", "item"))
        ids = set(map(normalised_name, expected.ids or [*users, *items, "id"]))
        self._id_positions = {
            position for position, name in enumerate(self.header) if normalised_name(name) in ids
        }
        self._separator = _one_character(self.delimiter)
        separator = rf"\x{ord(self._separator):02x}"
        cell = rf'(?:[^"{separator}]*|"(?:[^"]|"")*")'
        self._plain_line = "^" + separator.join([cell] * len(self.header)) + "$"
        self._empty_line = rf'^(?:[\s{separator}\x1a]|"")*$'

    @cached_property
    def decimal(self) -> str | None:
        if declared := self.dialect.decimal or self.file.decimal:
            return declared
        mark = decimal_mark(cell for row, _ in self._first_rows(self.delimiter) for cell in row)
        if self.delimiter == mark == ",":
            # Between commas, a quoted "1,2" is as likely a list.
            return None
        # Files with semicolons usually come from countries that write a decimal comma.
        return mark or (EITHER_MARK if self.delimiter == ";" else None)

    def can_start_at(self, lines: list[str]) -> bool:
        return not matches(self._with_separator(pa.array(lines)), self._plain_line).false_count

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        skip = 0 if span and span[0] else self._header_lines
        unfinished = pa.array([], pa.string())
        for block in self.lines(span, sample):
            lines, skip = pa.concat_arrays([unfinished, block[skip:]]), max(0, skip - len(block))
            rows, unfinished = self._parse(lines, columns, more_follows=True)
            yield rows
        if len(unfinished):
            yield self._parse(unfinished, columns, more_follows=False)[0]

    def _first_rows(self, delimiter: str) -> list[tuple[list[str], int]]:
        """Returns the first rows that hold anything, each with the number of its last line."""
        separator = _one_character(delimiter)
        lines = (line.replace(delimiter, separator) for line in self._head)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = (([cell.strip() for cell in row], reader.line_num) for row in reader)
        return list(islice((row for row in rows if any(row[0])), ROWS_TO_SEARCH_FOR_HEADER))

    def _count_fitting_rows(self, delimiter: str) -> int:
        return sum(len(row) == len(self.header) for row, _ in self._first_rows(delimiter))

    def _find_header(
        self, delimiters: Sequence[str], expected: Sequence[str]
    ) -> tuple[str, list[str], int]:
        """Returns the delimiter, the header, and the number of lines up to the header's end.

        The header is the row with the most known column names, if it has two. Otherwise it is the
        row with the most words, among those that are as wide as most rows.
        """
        names = KNOWN_NAMES | {"id", *map(normalised_name, expected)}
        best, best_score = (delimiters[0], list[str](), 0), (-1, False, 0)
        text = "\n".join(self._head)
        for delimiter in (mark for mark in delimiters if mark == delimiters[0] or mark in text):
            rows = self._first_rows(delimiter)
            widths = [len(row) for row, _ in rows]
            for row, last_line in rows:
                known = len({normalised_name(cell) for cell in row if len(cell) < 200} & names)
                score = (
                    known if known > 1 else 0,
                    len(row) > 1 and widths.count(len(row)) * 2 >= len(widths),
                    sum(bool(re.match(r"[^\W\d]", cell)) for cell in row),
                )
                if score > best_score:
                    best, best_score = (delimiter, row, last_line), score
        return best

    def _with_separator(self, lines: pa.Array) -> pa.Array:
        if self._separator == self.delimiter:
            return lines
        return pc.replace_substring(lines, self.delimiter, self._separator)

    def _parse(
        self, raw_lines: pa.Array, columns: Sequence[str], more_follows: bool
    ) -> tuple[Rows, pa.Array]:
        """Returns a block's rows, and its last lines if they end inside quotes."""
        lines = self._with_separator(raw_lines)
        is_filled = ~np.asarray(matches(lines, self._empty_line))
        is_plain = is_filled & np.asarray(matches(lines, self._plain_line))
        irregular: dict[int, _Record] = {}
        end, unfinished = 0, raw_lines[:0]
        for start in np.flatnonzero(is_filled & ~is_plain).tolist():
            if start < end:
                continue
            record = self._parse_irregular(lines, start, more_follows)
            if record is None:
                is_plain[start:], unfinished = False, raw_lines[start:]
                break
            irregular[start], end = record, start + record.line_count
            is_plain[start:end] = False
        order = np.argsort(np.append(np.flatnonzero(is_plain), list(irregular)), kind="stable")

        def in_file_order(of_plain: pa.Array, of_irregular: Sequence[str | None]) -> pa.Array:
            if not irregular:
                return of_plain
            return pa.concat_arrays([of_plain, pa.array(of_irregular, pa.string())]).take(order)

        def content(mask: pa.Array) -> pa.Array:
            texts = [
                "\n".join(raw_lines.slice(start, record.line_count).to_pylist())
                for start, record in irregular.items()
            ]
            return in_file_order(raw_lines.filter(is_plain), texts).filter(mask)

        positions = [self.header.index(name) for name in columns]
        plain_columns = self._parse_plain(lines.filter(is_plain), positions)
        cells = {}
        for name, position, plain in zip(columns, positions, plain_columns, strict=True):
            others = [row[position] if row else None for row, _, _ in irregular.values()]
            cells[name] = pc.utf8_trim_whitespace(in_file_order(plain, others))
        problems = in_file_order(
            pa.nulls(int(is_plain.sum()), pa.string()),
            [record.problem for record in irregular.values()],
        )
        return Rows(cells, problems, content), unfinished

    def _parse_plain(self, lines: pa.Array, positions: list[int]) -> list[pa.Array]:
        """Returns the columns at these positions."""
        if not len(lines) or not positions:
            return [lines for _ in positions]
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
        names = [str(position) for position in range(len(self.header))]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=text.size + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self._separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[position] for position in positions],
            ),
        )
        return [column.combine_chunks() for column in table.columns]

    def _parse_irregular(self, lines: pa.Array, start: int, more_follows: bool) -> _Record | None:
        """Returns the record that begins at line `start`, or None if it ends in the next block."""
        malformed = None
        # Spark writes a quote as \" where others double it.
        for escape in (None, "\\"):
            reader = csv.reader(
                self._lines_from(lines, start),
                delimiter=self._separator,
                escapechar=escape,
                skipinitialspace=True,
                strict=True,
            )
            try:
                record = self._fit_to_header(next(reader), reader.line_num)
            except csv.Error as error:
                if more_follows and "end of data" in str(error):
                    return None
                continue
            if record.line_count > 1:
                quoted_lines = lines.slice(start, record.line_count).to_pylist()
                if _are_separate_rows(quoted_lines, self._separator, len(self.header)):
                    break
            if not record.problem:
                return record
            malformed = malformed or (record if record.line_count == 1 else None)
            if '\\"' not in lines[start].as_py():
                break
        return malformed or self._parse_with_stray_quotes(lines[start].as_py())

    def _parse_with_stray_quotes(self, line: str) -> _Record:
        """Parses one line, taking each quote that is not closed for part of the text."""
        cells, unclosed = _split_line(line, self._separator)
        record = self._fit_to_header(cells)
        # Files with other separators are rarely quoted. In these, the id was probably cut short.
        if self._separator in ",;" and (record.problem or self._id_positions & set(unclosed)):
            return _Record(None, "a quote is out of place or never closed")
        return record

    def _lines_from(self, lines: pa.Array, start: int) -> Iterator[str]:
        """Feeds the `csv` module the lines from `start` on.

        It gives up past the width of a row, or else bad quotes could take quadratic time.
        """
        closed_cells = 0
        for number in range(start, len(lines)):
            if closed_cells > len(self.header):
                raise csv.Error
            line = lines[number].as_py()
            closed_cells += line.replace('""', "").replace('\\"', "").count('"' + self._separator)
            yield line + "\n"

    def _fit_to_header(self, cells: list[str], line_count: int = 1) -> _Record:
        """Checks a row's width. Empty cells at the end of the row or the header do not count."""
        width = len(self.header)
        if any(map(str.strip, cells[width:])) or any(self.header[len(cells) :]):
            problem = f"the row has {len(cells)} fields and the header has {width}"
            return _Record(None, problem, line_count)
        return _Record(cells + [""] * (width - len(cells)), None, line_count)


def _one_character(delimiter: str) -> str:
    """Parsers split at one character, so MovieLens's `::` is replaced by ASCII's unit separator."""
    return "\x1f" if delimiter == "::" else delimiter


def _split_line(line: str, separator: str) -> tuple[list[str], list[int]]:
    """Returns one line's cells, and the positions of those that open a quote and never close it."""
    escaped = re.escape(separator)
    pieces = re.findall(rf'(?: *"((?:[^"]|"")*)" *|([^{escaped}]*)){escaped}', line + separator)
    cells = [bare or quoted.replace('""', '"') for quoted, bare in pieces]
    return cells, [n for n, (_, bare) in enumerate(pieces) if bare.lstrip().startswith('"')]


def _are_separate_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether lines between two quotes are rows between stray quotes, and not one quoted text.

    They are if most of them are whole rows, which must also resemble each other if they are few.
    """
    split = [_split_line(line, separator)[0] for line in lines if line.strip()]
    rows = [cells for cells in split if len(cells) >= width and not any(cells[width:])]
    if 1 < len(rows) < MIN_LINES_THAT_ARE_ROWS:
        rows = [cells for cells in rows if _are_alike(cells, rows[0])]
    return len(rows) > max(1, len(split) / 2)


def _are_alike(row: list[str], other_row: list[str]) -> bool:
    """Whether two rows have the same kind of cell in half their columns and in a telling one."""
    kinds, other_kinds = list(map(_cell_kind, row)), list(map(_cell_kind, other_row))
    shared = [kind for kind, other in zip(kinds, other_kinds, strict=False) if kind == other]
    most_telling = next((kind for kind in ("time", "code") if kind in kinds + other_kinds), "word")
    return most_telling in shared and len(shared) * 2 >= len(kinds)


def _cell_kind(cell: str) -> str:
    if re.fullmatch(_TIME, cell.strip()):
        return "time"
    if re.match(r"\s*\S*\d", cell):
        return "code"
    # In a sentence, a comma has a space after it.
    return "prose" if cell.startswith(" ") else "word"
