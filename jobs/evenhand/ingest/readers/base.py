"""`Reader`, which each format implements, and `Rows`, the block of rows that it yields."""

import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import as_numbers, as_text
from evenhand.ingest.settings import Dialect

BLOCK_CHARACTERS = 8 << 20
SAMPLE_CHARACTERS = 32 << 10
SPAN_BYTES = 64 << 20
# A span may start only where so many lines in a row look right by themselves.
LINES_TO_JUDGE_A_CUT = 20
UNEVEN_ARRAYS = "the record's arrays are of different lengths"

# A range of a file's bytes, or of Parquet's row groups, that one Spark task can read.
Span = tuple[int, int]


@dataclass(frozen=True)
class Rows:
    """A block of rows, with the malformed ones among them.

    A *record* is what the file stores: a line of CSV, or an object of JSON. It makes one row, or
    one for each id in its array of ids.
    """

    columns: dict[str, pa.Array]
    # Why each row is malformed, or null. A malformed row's columns are null.
    problem: pa.Array
    # Takes a mask, and returns the text of those rows, for the file of rejected rows.
    content: Callable[[pa.Array], pa.Array]
    # Each row's record within the block. None if every record makes one row.
    records: np.ndarray | None = None
    # Takes a mask, and returns the text that a file needs to give those rows again. None if that
    # is their `content`.
    originals: Callable[[pa.Array], pa.Array] | None = None
    # For columns of text, marks the cells that the file itself types as numbers.
    typed_numbers: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.problem)

    def numbers(self, name: str, decimal: str | None) -> pa.Array:
        """Returns a column as numbers. The mark `decimal` applies only to untyped text."""
        numbers = as_numbers(self.columns[name], decimal)
        if name not in self.typed_numbers:
            return numbers
        return pc.if_else(self.typed_numbers[name], as_numbers(self.columns[name], "."), numbers)

    def content_where(self, mask: pa.Array) -> pa.Array:
        """Returns the text of the rows under the mask, and null for the others."""
        nulls = pa.nulls(len(self), pa.string())
        return pc.replace_with_mask(nulls, mask, self.content(mask)) if mask.true_count else nulls

    def exploded(self, column: str, separator: str) -> "Rows":
        """Returns a row for each id in a cell of that column, such as `A, 2× B` or `['A']`."""
        # At the end of a cell, a separator such as ", " may have lost its space.
        mark, last_mark = re.escape(separator), re.escape(separator.rstrip() or separator)
        ends = rf"^(?:[\[\] ]|{mark})+|(?:[\[\] ]|{last_mark})+$"
        text = pc.replace_substring_regex(as_text(self.columns[column]).fill_null(""), ends, "")
        lists = pc.split_pattern(text, separator)
        parents = np.asarray(pc.list_parent_indices(lists))
        ids = pc.replace_substring_regex(pc.utf8_trim(lists.flatten(), "'\" "), r"^\d+ ?× ?", "")

        def parents_of(mask: pa.Array) -> pa.Array:
            return pa.array(np.bincount(parents, np.asarray(mask)) > 0)

        return Rows(
            {name: cells.take(parents) for name, cells in self.columns.items()} | {column: ids},
            self.problem.take(parents),
            content=lambda mask: self.content_where(parents_of(mask)).take(parents).filter(mask),
            records=parents if self.records is None else self.records[parents],
            originals=lambda mask: (self.originals or self.content)(parents_of(mask)),
            typed_numbers={name: marks.take(parents) for name, marks in self.typed_numbers.items()},
        )


def cells_as_json(columns: dict[str, pa.Array], mask: pa.Array) -> pa.Array:
    """Returns the rows under the mask as JSON, for rows that have no text of their own."""
    rows = pa.table({name: as_text(cells.filter(mask)) for name, cells in columns.items()})
    return pa.array([json.dumps(row, ensure_ascii=False) for row in rows.to_pylist()], pa.string())


class Reader(ABC):
    """Reads one file of one format. To add a format, subclass this and see `tabular_file.py`."""

    header: list[str]
    # Whether a row may have columns that `header` lacks, and the reverse.
    is_schemaless = False

    def __init__(self, file: File, dialect: Dialect) -> None:
        self.file, self.dialect = file, dialect

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of the numbers that are written as text, as `as_numbers` takes it."""
        return self.dialect.decimal or "."

    def spans(self) -> Sequence[Span | None]:
        """Returns the ranges that can be read separately. None stands for the whole file."""
        return [None]

    @abstractmethod
    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        """Yields these columns of the span, in blocks, which are small for a `sample`."""


class TextReader(Reader):
    """The base of the text formats. It decompresses and decodes, and cuts spans between lines."""

    # What the file has before, between and after its records.
    opening, between, closing = "", "\n", "\n"

    def __init__(self, file: File, dialect: Dialect) -> None:
        super().__init__(file, dialect)
        self.encoding = dialect.encoding or "utf-8"

    def can_start_at(self, lines: list[str]) -> bool:
        """Whether a reader that knows nothing of the lines before these would read them right."""
        return True

    def spans(self) -> list[Span]:
        """A compressed file, a JSON array and text in UTF-16 are never cut."""
        with self.file.stored.file_system.open_input_file(self.file.stored.path) as stored:
            size = stored.size()
            can_cut = not self.file.compression and "\n".encode(self.encoding) == b"\n"
            offsets = range(SPAN_BYTES, size, SPAN_BYTES) if can_cut else ()
            cuts = {self._first_cut_after(stored, offset) for offset in offsets}
        return list(pairwise([0, *sorted(cut for cut in cuts if cut), size]))

    def blocks(self, span: Span | None, sample: bool) -> Iterator[str]:
        """Yields the text in blocks. Each ends with a whole line, unless that line is overlong."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.file.stored.file_system.open_input_file(self.file.stored.path) as stored:
            start, end = span or (0, stored.size())
            stream = stored.get_stream(start, end - start)
            if self.file.compression and end:
                stream = pa.CompressedInputStream(stream, self.file.compression)
            text = io.TextIOWrapper(stream, encoding)
            size = SAMPLE_CHARACTERS if sample else BLOCK_CHARACTERS
            while block := text.read(size):
                yield block + text.readline(limits.MAX_LINE_BYTES + 1)
                # Most samples end with their first block. The others want thousands of rows.
                size = 8 * SAMPLE_CHARACTERS if sample else size

    def lines(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        """Yields the lines of each block."""
        for block in self.blocks(span, sample):
            lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").values
            if pc.max(pc.binary_length(lines)).as_py() > limits.MAX_LINE_BYTES:
                raise InputError(
                    f"{self.file.path} has a line longer than the limit of "
                    f"{limits.MAX_LINE_BYTES:,} bytes."
                )
            yield lines

    def _first_cut_after(self, stored: pa.NativeFile, offset: int) -> int | None:
        """Returns the offset of the next line at which a span can start, if one is near."""
        partial_line, *raw_lines = stored.read_at(limits.MAX_LINE_BYTES, offset).split(b"\n")
        lines = [line.decode(self.encoding, "replace").rstrip("\r") for line in raw_lines[:-1]]
        offset += len(partial_line) + 1
        for number in range(len(lines) - LINES_TO_JUDGE_A_CUT):
            if self.can_start_at(lines[number : number + LINES_TO_JUDGE_A_CUT]):
                return offset
            offset += len(raw_lines[number]) + 1
        return None
