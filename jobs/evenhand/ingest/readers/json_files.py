"""JSON Lines, and JSON files that are one array of objects.

Python's `json` module parses each object, and numbers stay text. PyArrow and DuckDB would be
quicker, but both read the id `1.10` as 1.1, and neither gives back the text of a broken line.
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
_NEXT_TOKEN = re.compile(r"[^\s,]")

# The values of one object, by their dotted names. Each is a text, None or `_Elements`.
Fields = dict[str, Any]


class Number(str):
    """A JSON number as it was written, so that a long id keeps its digits."""

    __slots__ = ()


class _Elements(list[Any]):
    """One field's value in each element of the array called `array`."""

    def __init__(self, array: str, values: Sequence[Any]) -> None:
        super().__init__(values)
        self.array = array


_DECODER = json.JSONDecoder(parse_int=str, parse_float=Number, parse_constant=lambda _: None)


class JsonLinesReader(TextReader):
    """Reads an object a line, which makes one row, or one for each element of its array of ids.

    A nested field, also in an array, is the column `outer.inner`.
    """

    is_schemaless = True
    not_an_object = "the line is not a JSON object"

    def __init__(self, file: File, dialect: Dialect, expected: ExpectedColumns) -> None:
        super().__init__(file, dialect)
        self._expected = expected
        texts = (text for block in self.records(None, sample=True) for text in block.to_pylist())
        first_texts = list(islice(texts, RECORDS_TO_SEARCH_FOR_FIELDS))
        names = dict.fromkeys(name for text in first_texts for name in parse_object(text) or ())
        # `"items": null` is no column where other objects have `items.item_id`.
        parents = {name.rpartition(".")[0] for name in names}
        leaves = [name for name in names if name not in parents]
        # Of several spellings of one name, the first stands for all.
        self.header = list({normalised_name(name): name for name in leaves[::-1]}.values())[::-1]
        if first_texts and not self.header:
            if not file.format:
                raise InputError(
                    f"{file.path} is not JSON Lines, which has one object on each line, "
                    "nor a JSON array of objects."
                )
            # Only broken records are left in this excerpt. Without a column it would seem blank.
            self.header = ["record"]

    def records(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        """Yields the text of each object, in blocks."""
        return (block.filter(matches(block, r"\S")) for block in self.lines(span, sample))

    def read(self, columns: Sequence[str], span: Span | None, sample: bool) -> Iterator[Rows]:
        names = list(dict.fromkeys([*columns, *self._expected.ids]))
        return (self._parse(texts, names) for texts in self.records(span, sample))

    def _parse(self, texts: pa.Array, names: list[str]) -> Rows:
        rows, problems, record_numbers = [], [], []
        for number, text in enumerate(texts.to_pylist()):
            fields = parse_object(text)
            cells = {name: _field(fields or {}, name) for name in names}
            for row in [None] if fields is None else _explode(cells, self._expected):
                problem = self.not_an_object if fields is None else UNEVEN_ARRAYS
                # An uneven record keeps its single cells, so that erasure can tell whose it is.
                rows.append(row or {n: c for n, c in cells.items() if not isinstance(c, list)})
                problems.append(problem if row is None else None)
                record_numbers.append(number)
        columns = {
            name: pa.array([_joined(row.get(name)) for row in rows], pa.string()) for name in names
        }
        typed_numbers = {
            name: pa.array([isinstance(row.get(name), Number) for row in rows], pa.bool_())
            for name in (names if self.decimal == "," else ())
        }
        records = np.array(record_numbers, np.int64)
        return Rows(
            columns,
            pa.array(problems, pa.string()),
            content=partial(_content, texts, records, columns),
            records=records,
            originals=lambda mask: texts.take(np.unique(records[np.asarray(mask)])),
            typed_numbers=typed_numbers,
        )


class JsonArrayReader(JsonLinesReader):
    """Reads one object at a time, so the array may be of any length, also on a single line."""

    not_an_object = "the element is not a JSON object"
    opening, between, closing = "[\n", ",\n", "\n]\n"

    def can_start_at(self, lines: list[str]) -> bool:
        return False

    def records(self, span: Span | None, sample: bool) -> Iterator[pa.Array]:
        unparsed, line_number, is_in_array = "", 1, False
        for block in self.blocks(span, sample):
            text, elements, position = unparsed + block, [], 0
            while token := _NEXT_TOKEN.search(text, position):
                position = token.start()
                # Exports that were appended to each other are several arrays in a row.
                if token[0] == ("]" if is_in_array else "["):
                    is_in_array, position = not is_in_array, position + 1
                    continue
                try:
                    end = _DECODER.raw_decode(text, position)[1]
                except (json.JSONDecodeError, RecursionError):
                    break
                # A number at the very end may go on in the next block.
                if end == len(text):
                    break
                elements.append(text[position:end])
                position = end
            position = position if token else len(text)
            unparsed, line_number = text[position:], line_number + text.count("\n", 0, position)
            if len(unparsed) > limits.MAX_LINE_BYTES:
                break
            yield pa.array(elements, pa.string())
        if unparsed or is_in_array:
            raise InputError(
                f"{self.file.path} is cut short or is not valid JSON from line {line_number:,} on, "
                f"or has an object there that is longer than {limits.MAX_LINE_BYTES:,} characters."
            )


def parse_object(text: str) -> Fields | None:
    """Returns the values in a JSON object by their dotted names, or None if `text` is no object."""
    try:
        record = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            # Half a surrogate pair is valid JSON, but no text, so encoding it raises.
            json.dumps(record, ensure_ascii=False).encode()
        return dict(_flatten(record, "")) if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        return None


@lru_cache(maxsize=4096)
def normalised_field(name: str) -> str:
    """Normalises a field's name, so that Segment's `products.sku` of an order is a view's `sku`."""
    return normalised_name(re.sub(r"(?<=properties\.)products\.(?=product|sku|quantity)", "", name))


def _flatten(record: Fields, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if value is None or isinstance(value, str):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            elements = [dict(_flatten({key: element}, prefix)) for element in value]
            for name in dict.fromkeys(name for element in elements for name in element):
                yield name, _Elements(prefix + key, [element.get(name) for element in elements])
        else:
            yield prefix + key, json.dumps(value)


def _field(fields: Fields, name: str) -> Any:
    """Returns the value called `name`, however this object spells that."""
    if name in fields:
        return fields[name]
    wanted = normalised_field(name)
    return next((value for key, value in fields.items() if normalised_field(key) == wanted), None)


def _explode(cells: Fields, expected: ExpectedColumns) -> Iterator[Fields | None]:
    """Yields a row for each element of the array of ids, or None for each if arrays are uneven.

    Fields of the same elements, and other arrays that have a role, give each row their own element.
    """
    ids = next((cells[name] for name in expected.ids if isinstance(cells[name], list)), None)
    if ids is None:
        yield cells
        return
    parallel = {
        name: cell
        for name, cell in cells.items()
        if isinstance(cell, _Elements) and (cell.array == ids.array or expected.has(name))
    }
    if any(len(cell) != len(ids) for cell in parallel.values()):
        yield from [None] * len(ids)
        return
    for elements in zip(*parallel.values(), strict=True):
        yield from _explode(cells | dict(zip(parallel, elements, strict=True)), expected)


def _joined(cell: Any) -> str | None:
    """Joins an array that makes no rows, such as a film's genres, into one text."""
    return "|".join(filter(None, map(_joined, cell))) if isinstance(cell, list) else cell


def _content(
    texts: pa.Array, records: np.ndarray, columns: dict[str, pa.Array], mask: pa.Array
) -> pa.Array:
    """Returns the text of the rows under the mask.

    One of a record's several rows shows only its own cells, since the others may be other users'.
    """
    chosen = records[np.asarray(mask)]
    shares_record = np.bincount(records)[records] > 1
    if not shares_record.any():
        return texts.take(chosen)
    whole_records = texts.take(pa.array(chosen, mask=shares_record[np.asarray(mask)]))
    return pc.coalesce(whole_records, cells_as_json(columns, mask))
