"""JSON Lines, and JSON files that are one array of objects.

An object makes one row, or one for each element of its array of ids.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenhand import limits
from evenhand.errors import InputError
from evenhand.ingest.readers.base import UNEVEN_ARRAYS, Rows, Span, TextReader, cells_as_json
from evenhand.ingest.readers.column_names import ExpectedColumns, normalised_name
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.values import matches
from evenhand.ingest.settings import Dialect

# In an export of all of a site's events, only a few have items.
RECORDS_TO_SEARCH_FOR_FIELDS = 1_000
_NEXT_OBJECT = re.compile(r"[^\s,]")

Fields = dict[str, Any]


class JsonLinesReader(TextReader):
    """Reads an object a line. A nested field, also in an array, is the column `outer.inner`."""

    is_schemaless = True
    not_an_object = "the line is not a JSON object"

    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        super().__init__(file, dialect)
        self.decimal, self.expected = dialect.decimal or ".", expected
        texts = (text for block in self.records(None, True) for text in block.to_pylist())
        first = list(islice(texts, RECORDS_TO_SEARCH_FOR_FIELDS))
        keys = dict.fromkeys(key for text in first for key in fields_of(text) or ())
        # `"items": null` is no column where other objects have `items.item_id`.
        parents = {key.rpartition(".")[0] for key in keys}
        own = [key for key in keys if key not in parents]
        self.header = list({normalised_name(key): key for key in reversed(own)}.values())[::-1]
        if file.format and not self.header:
            # Only broken records are left in this excerpt. Without a column it would seem blank.
            self.header = ["record"] if first else []
        if first and not self.header:
            raise InputError(
                f"{file.path} is not JSON Lines, which has one object on each line, "
                "nor a JSON array of objects."
            )

    def records(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        """The text of each object, in blocks."""
        return (block.filter(matches(block, r"\S")) for block in self.lines(span, sample))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        names = list(dict.fromkeys([*columns, *self.expected.ids]))
        return (self._rows(texts, names) for texts in self.records(span, sample))

    def _rows(self, texts: pa.Array, names: list[str]) -> Rows:
        rows, problems, numbers = [], [], []
        for number, text in enumerate(texts.to_pylist()):
            fields = fields_of(text)
            cells = {name: field(fields or {}, name) for name in names}
            for row in [None] if fields is None else rows_of(cells, self.expected):
                fault = self.not_an_object if fields is None else UNEVEN_ARRAYS
                # The cells of an uneven record stay, so that its rows show whose they are.
                rows.append(row or {n: c for n, c in cells.items() if not isinstance(c, list)})
                problems.append(fault if row is None else None)
                numbers.append(number)
        columns = {
            name: pa.array([joined(row.get(name)) for row in rows], pa.string()) for name in names
        }
        typed = {
            name: pa.array([isinstance(row.get(name), Number) for row in rows], pa.bool_())
            for name in (names if self.decimal == "," else ())
        }
        records = np.array(numbers, np.int64)
        return Rows(
            columns,
            pa.array(problems, pa.string()),
            partial(_content, texts, records, columns),
            records=records,
            originals=lambda where: texts.take(np.unique(records[np.asarray(where)])),
            typed_numbers=typed,
        )


class JsonArrayReader(JsonLinesReader):
    """Reads one object at a time, so the array may be of any length, also on a single line."""

    not_an_object = "the element is not a JSON object"
    opening, between, closing = "[\n", ",\n", "\n]\n"

    def can_start_at(self, lines: list[str]) -> bool:
        return False

    def records(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        rest, line, is_open = "", 1, False
        for block in self.blocks(span, sample):
            text, found, at = rest + block, [], 0
            while start := _NEXT_OBJECT.search(text, at):
                at = start.start()
                # Exports that were appended to each other are several arrays in a row.
                if text[at] == "[]"[is_open]:
                    is_open, at = not is_open, at + 1
                    continue
                try:
                    end = DECODER.raw_decode(text, at)[1]
                except (json.JSONDecodeError, RecursionError):
                    break
                if end == len(text):
                    break
                found.append(text[at:end])
                at = end
            at = at if start else len(text)
            rest, line = text[at:], line + text.count("\n", 0, at)
            if len(rest) > limits.MAX_LINE_BYTES:
                break
            yield pa.array(found, pa.string())
        if rest or is_open:
            raise InputError(
                f"{self.file.path} is cut short or is not valid JSON from line {line:,} on, or "
                f"has an object there that is longer than {limits.MAX_LINE_BYTES:,} characters."
            )


def _content(
    texts: pa.Array, records: np.ndarray, columns: dict[str, pa.Array], where: pa.Array
) -> pa.Array:
    """The text of the rows under the mask. One of a record's several rows shows its own cells."""
    chosen = records[np.asarray(where)]
    is_shared = np.bincount(records)[records] > 1
    if not is_shared.any():
        return texts.take(chosen)
    is_whole = pa.array(~is_shared).filter(where)
    whole = texts.take(pa.array(chosen, mask=~np.asarray(is_whole)))
    return pc.coalesce(whole, cells_as_json(columns, where))


class Number(str):
    """A JSON number as it was written, so that a long id keeps its digits."""

    __slots__ = ()


class Elements(list[Any]):
    """One field's value in each element of the array called `array`."""

    def __init__(self, array: str, values: Sequence[Any]) -> None:
        super().__init__(values)
        self.array = array


DECODER = json.JSONDecoder(parse_int=str, parse_float=Number, parse_constant=lambda _: None)


def fields_of(text: str) -> Fields | None:
    """The values in a JSON object by their dotted names, or None if `text` is no such object."""
    try:
        record = DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            # Half a surrogate pair is valid JSON, but no text.
            json.dumps(record, ensure_ascii=False).encode()
        return dict(_flattened(record, "")) if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        return None


def field(fields: Fields, name: str) -> Any:
    """The value called `name`, however this object spells that."""
    if name in fields:
        return fields[name]
    wanted = plain_field(name)
    return next((value for key, value in fields.items() if plain_field(key) == wanted), None)


@lru_cache(maxsize=4096)
def plain_field(name: str) -> str:
    """A loose name, by which Segment's `products.sku` of an order is the `sku` of a view."""
    return normalised_name(re.sub(r"(?<=properties\.)products\.(?=product|sku|quantity)", "", name))


def rows_of(cells: Fields, expected: ExpectedColumns) -> Iterator[Fields | None]:
    """A row for each element of the array of ids. None stands for one whose arrays are uneven.

    Fields of the same elements, and arrays that have a role, give each row their own element.
    """
    leader = next((cells[name] for name in expected.ids if isinstance(cells[name], list)), None)
    if leader is None:
        yield cells
        return
    alongside = {
        name: cell
        for name, cell in cells.items()
        if isinstance(cell, Elements) and (cell.array == leader.array or expected.has(name))
    }
    if any(len(cell) != len(leader) for cell in alongside.values()):
        yield from [None] * len(leader)
        return
    for elements in zip(*alongside.values(), strict=True):
        yield from rows_of(cells | dict(zip(alongside, elements, strict=True)), expected)


def joined(cell: Any) -> str | None:
    """Joins an array that makes no rows, such as a film's genres, into one text."""
    return "|".join(filter(None, map(joined, cell))) if isinstance(cell, list) else cell


def _flattened(record: Fields, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if value is None or isinstance(value, str):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            elements = [dict(_flattened({key: element}, prefix)) for element in value]
            for name in dict.fromkeys(name for element in elements for name in element):
                yield name, Elements(prefix + key, [element.get(name) for element in elements])
        else:
            yield prefix + key, json.dumps(value)
