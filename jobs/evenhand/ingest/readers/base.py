"""What the reader of each format provides, and what the readers of text files share."""

import io
import json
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
LINES_TO_JUDGE_A_CUT = 20
UNEVEN_ARRAYS = "the record's arrays are of different lengths"

# A stretch of a file that can be read by itself: bytes of text, or row groups of Parquet.
Span = tuple[int, int]


@dataclass(frozen=True)
class Rows:
    """Every row of a block, also the malformed: those have a `problem` and null columns."""

    columns: dict[str, pa.Array]
    problem: pa.Array
    # The rows under a mask, as the file has them.
    content: Callable[[pa.Array], pa.Array]
    # Each row's record within the block, in formats where an array makes several rows of one.
    records: np.ndarray | None = None
    # What a text file must hold to give the rows under a mask, where `content` is not enough.
    originals: Callable[[pa.Array], pa.Array] | None = None
    # For columns of text, the cells that the file itself marks as numbers.
    typed_numbers: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.problem)

    def numbers(self, name: str, decimal: str | None) -> pa.Array:
        """A column as numbers. `decimal` is the mark in text, and leaves typed numbers alone."""
        numbers = as_numbers(self.columns[name], decimal)
        if name not in self.typed_numbers:
            return numbers
        return pc.if_else(self.typed_numbers[name], as_numbers(self.columns[name], "."), numbers)

    def split(self, name: str, separator: str) -> "Rows":
        """A row for each of the ids in a cell of that column, such as `A, 2× B` or `['A']`."""
        text = pc.utf8_trim(as_text(self.columns[name]).fill_null(""), f"[] {separator}")
        lists = pc.split_pattern(text, separator)
        parents = np.asarray(pc.list_parent_indices(lists))
        ids = pc.replace_substring_regex(pc.utf8_trim(lists.flatten(), "'\" "), r"^\d+ ?× ?", "")

        def among_parents(where: pa.Array) -> pa.Array:
            return pa.array(np.bincount(parents, np.asarray(where)) > 0)

        return Rows(
            {own: cells.take(parents) for own, cells in self.columns.items()} | {name: ids},
            self.problem.take(parents),
            lambda where: self.content_where(among_parents(where)).take(parents).filter(where),
            parents if self.records is None else self.records[parents],
            lambda where: (self.originals or self.content)(among_parents(where)),
            {own: marks.take(parents) for own, marks in self.typed_numbers.items()},
        )

    def content_where(self, where: pa.Array) -> pa.Array:
        """The text of the rows under the mask, and null for the others."""
        absent = pa.nulls(len(self), pa.string())
        return (
            pc.replace_with_mask(absent, where, self.content(where)) if where.true_count else absent
        )


def cells_as_json(cells: dict[str, pa.Array], where: pa.Array) -> pa.Array:
    """The content of rows that have no text of their own in the file."""
    rows = pa.table({name: as_text(column.filter(where)) for name, column in cells.items()})
    return pa.array([json.dumps(row, ensure_ascii=False) for row in rows.to_pylist()], pa.string())


class Reader(ABC):
    header: list[str]
    decimal: str | None = None
    # Whether a row may have columns that `header` lacks, and the reverse.
    is_schemaless = False

    def spans(self) -> Sequence[Span | None]:
        """The stretches that can be read apart. None stands for the whole file."""
        return [None]

    @abstractmethod
    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        """The span or the whole file, in blocks, which are small for a `sample`."""


class TextReader(Reader):
    # What the file has before, between and after its records.
    opening, between, closing = "", "\n", "\n"

    def __init__(self, file: File, dialect: Dialect) -> None:
        self.file = file
        self.encoding = dialect.encoding or "utf-8"
        self.decimal = dialect.decimal or file.decimal

    @cached_property
    def head(self) -> list[str]:
        return list(next(self.lines(None, True), pa.array([])).to_pylist())

    def can_start_at(self, lines: list[str]) -> bool:
        """Whether a reader that knows nothing of the lines before these would read them right."""
        return True

    def spans(self) -> list[Span]:
        with self.file.stored.file_system.open_input_file(self.file.stored.path) as source:
            size = source.size()
            can_cut = not self.file.compression and "\n".encode(self.encoding) == b"\n"
            offsets = range(SPAN_BYTES, size, SPAN_BYTES) if can_cut else ()
            cuts = {self._cut_after(source, offset) for offset in offsets}
        return list(pairwise([0, *sorted(cut for cut in cuts if cut), size]))

    def blocks(self, span: Span | None, sample: bool) -> Iterator[str]:
        """The text, in blocks that end with a line unless that is overlong."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.file.stored.file_system.open_input_file(self.file.stored.path) as source:
            start, end = span or (0, source.size())
            stream = source.get_stream(start, end - start)
            if self.file.compression and end:
                stream = pa.CompressedInputStream(stream, self.file.compression)
            text = io.TextIOWrapper(stream, encoding)
            size = SAMPLE_CHARACTERS if sample else BLOCK_CHARACTERS
            while block := text.read(size):
                yield block + text.readline(limits.MAX_LINE_BYTES + 1)
                # Most samples end with their first block. The others want thousands of rows.
                size = 8 * SAMPLE_CHARACTERS if sample else size

    def lines(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        for block in self.blocks(span, sample):
            lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").values
            if pc.max(pc.binary_length(lines)).as_py() > limits.MAX_LINE_BYTES:
                raise InputError(
                    f"{self.file.path} has a line longer than the limit of "
                    f"{limits.MAX_LINE_BYTES:,} bytes."
                )
            yield lines

    def _cut_after(self, source: pa.NativeFile, offset: int) -> int | None:
        partial, *whole = source.read_at(limits.MAX_LINE_BYTES, offset).split(b"\n")
        lines = [line.decode(self.encoding, "replace").rstrip("\r") for line in whole[:-1]]
        offset += len(partial) + 1
        for number in range(len(lines) - LINES_TO_JUDGE_A_CUT):
            if self.can_start_at(lines[number : number + LINES_TO_JUDGE_A_CUT]):
                return offset
            offset += len(whole[number]) + 1
        return None
