"""Turns a JSON object into rows: one, or one for each element of its array of ids."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from evenhand.logs.reading.columns import Expected, loose

Fields = dict[str, Any]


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
    return loose(re.sub(r"(?<=properties\.)products\.(?=product|sku|quantity)", "", name))


def rows_of(cells: Fields, expected: Expected) -> Iterator[Fields | None]:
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
