"""CSV and its relatives.

PyArrow parses the lines that are plainly one row each, and the `csv` module the few others. So a
stray quote touches one row only, where either alone would let it swallow the next ones: a writer
that never quotes leaves titles such as `"Open Road` and `Mix 12"` as they are, and to a CSV parser,
all that lies between two of those is one cell.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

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
# Parsers take one character, so MovieLens's `::` is replaced by ASCII's unit separator.
UNIT_SEPARATOR = "\x1f"
ROWS_TO_SEARCH_FOR_HEADER = 30

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))

# No text has so many lines with just the number of separators that a row has.
SURELY_ROWS = 5
_TIME = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}.*|\d{8,19}(\.\d+)?|.*\d:\d\d.*"


class DelimitedReader(TextReader):
    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        super().__init__(file, dialect)
        delimiters = [dialect.delimiter] if dialect.delimiter else DELIMITERS
        if dialect.header:
            self.header, self.lines_above = list(dialect.header), 0
            self.delimiter = max(
                delimiters,
                key=lambda mark: sum(len(row) == len(self.header) for row, _ in self._top(mark)),
            )
        else:
            found = self._find_header(delimiters, expected.names)
            self.delimiter, self.header, self.lines_above = found
        self.opening = "".join(f"{line}\n" for line in self.head[: self.lines_above])
        by_name = [
            name for role in ("user", "item") for name in columns_named_like(self.header, role)
        ]
        ids = {*map(normalised_name, expected.ids or [*by_name, "id"])}
        self._id_positions = {
            at for at, name in enumerate(self.header) if normalised_name(name) in ids
        }
        if not self.decimal:
            mark = decimal_mark(cell for row, _ in self._top(self.delimiter) for cell in row)
            # Between commas, "1,2" is as likely a list. Semicolons come with decimal commas.
            self.decimal = {(",", ","): None, (";", None): EITHER_MARK}.get(
                (self.delimiter, mark), mark
            )

        self.separator = UNIT_SEPARATOR if self.delimiter == "::" else self.delimiter
        mark = rf"\x{ord(self.separator):02x}"
        field = rf'(?:[^"{mark}]*|"(?:[^"]|"")*")'
        self.plain_row = "^" + mark.join([field] * len(self.header)) + "$"
        self.empty_row = rf'^(?:[\s{mark}\x1a]|"")*$'

    def can_start_at(self, lines: list[str]) -> bool:
        return bool(matches(self._separated(pa.array(lines)), self.plain_row).false_count == 0)

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        skip = 0 if span and span[0] else self.lines_above
        unfinished = pa.array([], pa.string())
        for block in self.lines(span, sample):
            lines, skip = pa.concat_arrays([unfinished, block[skip:]]), max(0, skip - len(block))
            rows, unfinished = self._parse(lines, columns, more_follows=True)
            yield rows
        if len(unfinished):
            yield self._parse(unfinished, columns, more_follows=False)[0]

    def _top(self, delimiter: str) -> list[tuple[list[str], int]]:
        """The first rows that hold anything, each with the number of the line that ends it."""
        separator = delimiter[:1] if delimiter != "::" else UNIT_SEPARATOR
        lines = (line.replace(delimiter, separator) for line in self.head)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = (([cell.strip() for cell in row], reader.line_num) for row in reader)
        return list(islice((row for row in rows if any(row[0])), ROWS_TO_SEARCH_FOR_HEADER))

    def _find_header(
        self, delimiters: Sequence[str], expected: Sequence[str]
    ) -> tuple[str, list[str], int]:
        """The row with the most column names, or else the wordiest that is as wide as the rest."""
        names = KNOWN_NAMES | {"id", *map(normalised_name, expected)}
        best, best_score = (delimiters[0], list[str](), 0), (-1, False, 0)
        text = "\n".join(self.head)
        for delimiter in (mark for mark in delimiters if mark == delimiters[0] or mark in text):
            top = self._top(delimiter)
            widths = [len(row) for row, _ in top]
            for row, end in top:
                known = len({normalised_name(cell) for cell in row if len(cell) < 200} & names)
                score = (
                    known if known > 1 else 0,
                    len(row) > 1 and widths.count(len(row)) * 2 >= len(widths),
                    sum(bool(re.match(r"[^\W\d]", cell)) for cell in row),
                )
                if score > best_score:
                    best, best_score = (delimiter, row, end), score
        return best

    def _separated(self, lines: pa.Array) -> pa.Array:
        if self.separator == self.delimiter:
            return lines
        return pc.replace_substring(lines, self.delimiter, self.separator)

    def _parse(
        self, written: pa.Array, columns: Sequence[str], more_follows: bool
    ) -> tuple[Rows, pa.Array]:
        """The rows, and the last lines if they end inside quotes."""
        lines = self._separated(written)
        is_filled = ~np.asarray(matches(lines, self.empty_row))
        is_plain = is_filled & np.asarray(matches(lines, self.plain_row))
        odd: dict[int, tuple[list[str] | str, int]] = {}
        end, unfinished = 0, written[:0]
        for start in np.flatnonzero(is_filled & ~is_plain).tolist():
            if start < end:
                continue
            record = self._record(lines, start, more_follows)
            if record is None:
                is_plain[start:], unfinished = False, written[start:]
                break
            odd[start], end = record, record[1]
            is_plain[start:end] = False

        positions = [self.header.index(name) for name in columns]
        plain = self._plain_columns(lines.filter(is_plain), positions)
        order = np.argsort(np.append(np.flatnonzero(is_plain), list(odd)), kind="stable")

        def merged(of_plain: pa.Array, of_odd: Sequence[str | None]) -> pa.Array:
            if not odd:
                return of_plain
            return pa.concat_arrays([of_plain, pa.array(of_odd, pa.string())]).take(order)

        def content(where: pa.Array) -> pa.Array:
            texts = ["\n".join(written[start:end].to_pylist()) for start, (_, end) in odd.items()]
            return merged(written.filter(is_plain), texts).filter(where)

        found = [cells for cells, _ in odd.values()]
        cells = {
            name: merged(column, [None if isinstance(row, str) else row[at] for row in found])
            for name, at, column in zip(columns, positions, plain, strict=True)
        }
        problem = merged(
            pa.nulls(int(is_plain.sum()), pa.string()),
            [row if isinstance(row, str) else None for row in found],
        )
        trimmed = {name: pc.utf8_trim_whitespace(column) for name, column in cells.items()}
        return Rows(trimmed, problem, content), unfinished

    def _plain_columns(self, lines: pa.Array, positions: list[int]) -> list[pa.Array]:
        if not len(lines) or not positions:
            return [lines for _ in positions]
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()
        names = [str(position) for position in range(len(self.header))]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=text.size + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[position] for position in positions],
            ),
        )
        return [column.combine_chunks() for column in table.columns]

    def _record(
        self, lines: pa.Array, start: int, more_follows: bool
    ) -> tuple[list[str] | str, int] | None:
        """The cells from line `start` on, or what is wrong with them, and the line after them."""
        fault = None
        # Spark writes a quote as \" where others double it.
        for escape in (None, "\\"):
            reader = csv.reader(
                self._lines_from(lines, start),
                delimiter=self.separator,
                escapechar=escape,
                skipinitialspace=True,
                strict=True,
            )
            try:
                fitted = self._fitted(next(reader))
            except csv.Error as error:
                if more_follows and "end of data" in str(error):
                    return None
                continue
            if reader.line_num > 1:
                spanned = lines[start : start + reader.line_num].to_pylist()
                if are_rows(spanned, self.separator, len(self.header)):
                    break
            if isinstance(fitted, list):
                return fitted, start + reader.line_num
            fault = fault or (fitted if reader.line_num == 1 else None)
            if '\\"' not in lines[start].as_py():
                break
        return fault or self._with_stray_quotes(lines[start].as_py()), start + 1

    def _with_stray_quotes(self, line: str) -> list[str] | str:
        """The cells of a line in which a quote is part of the text, or what is wrong with it."""
        cells, strays = split_literally(line, self.separator)
        fitted = self._fitted(cells)
        # Files with other separators are rarely quoted. In these, the id was probably cut short.
        if self.separator in ",;" and (isinstance(fitted, str) or self._id_positions & {*strays}):
            return "a quote is out of place or never closed"
        return fitted

    def _lines_from(self, lines: pa.Array, start: int) -> Iterator[str]:
        """Feeds the `csv` module the lines from `start` on.

        It gives up past the width of a row, or else bad quotes could take quadratic time.
        """
        ended = 0
        for number in range(start, len(lines)):
            if ended > len(self.header):
                raise csv.Error
            line = lines[number].as_py()
            ended += line.replace('""', "").replace('\\"', "").count('"' + self.separator)
            yield line + "\n"

    def _fitted(self, cells: list[str]) -> list[str] | str:
        """The cells at the header's width, or the fault. Empty ones at the end do not count."""
        width = len(self.header)
        if any(map(str.strip, cells[width:])) or any(self.header[len(cells) :]):
            return f"the row has {len(cells)} fields and the header has {width}"
        return cells + [""] * (width - len(cells))


def split_literally(line: str, separator: str) -> tuple[list[str], list[int]]:
    """The cells of one line, and the positions of those that open a quote and do not close it."""
    mark = re.escape(separator)
    found = re.findall(rf'(?: *"((?:[^"]|"")*)" *|([^{mark}]*)){mark}', line + separator)
    cells = [bare or quoted.replace('""', '"') for quoted, bare in found]
    return cells, [at for at, (_, bare) in enumerate(found) if bare.lstrip().startswith('"')]


def are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether most of the lines, taken one by one, are whole rows that resemble each other."""
    split = [split_literally(line, separator)[0] for line in lines if line.strip()]
    rows = [cells for cells in split if len(cells) >= width and not any(cells[width:])]
    if 1 < len(rows) < SURELY_ROWS:
        kinds = [[_kind(cell) for cell in cells] for cells in rows]
        rows = [own for own in kinds if _are_alike(own, kinds[0])]
    return len(rows) > max(1, len(split) / 2)


def _kind(cell: str) -> str:
    if re.fullmatch(_TIME, cell.strip()):
        return "time"
    if re.match(r"\s*\S*\d", cell):
        return "code"
    # In a sentence, a comma has a space after it.
    return "prose" if cell.startswith(" ") else "word"


def _are_alike(kinds: list[str], others: list[str]) -> bool:
    shared = [kind for kind, other in zip(kinds, others, strict=False) if kind == other]
    telling = next((kind for kind in ("time", "code") if kind in kinds + others), "word")
    return telling in shared and len(shared) * 2 >= len(kinds)
