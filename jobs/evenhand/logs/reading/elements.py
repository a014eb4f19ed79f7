"""Takes some users' elements out of a record whose arrays hold the events of several users."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from evenhand.logs.reading.columns import loose
from evenhand.logs.reading.json_rows import Number

# Changes a record, given as Python's dictionaries and lists, in place.
Trim = Callable[[Any], object]

_KEEPING_DIGITS = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number)


def remove_elements(
    column: str, is_unwanted: Callable[[Any], bool], value: Any, name: str = ""
) -> bool:
    """Removes from the arrays in `value` each element whose `column` holds an unwanted id.

    An array of the same length beside such an array, as `times` is beside `users`, loses the same
    positions. `name` is the dotted name of `value`. Returns whether all of `value` is unwanted.
    """
    fields = list(_fields(value, name))
    arrays = [field for _, field in fields if isinstance(field, list)]
    for own, field in fields:
        if not isinstance(field, list):
            if loose(own) == loose(column) and is_unwanted(field):
                return True
        elif loose(column).startswith(loose(own)):
            unwanted = [remove_elements(column, is_unwanted, element, own) for element in field]
            if unwanted and all(unwanted):
                return True
            for array in (array for array in arrays if len(array) == len(unwanted)):
                array[:] = [each for each, goes in zip(array, unwanted, strict=True) if not goes]
    return False


def trimmed_json(text: str, trim: Trim) -> str:
    """A JSON record after `trim`, on one line. Its numbers keep their digits."""
    record = _KEEPING_DIGITS.decode(text)
    trim(record)
    return _as_json(record)


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The arrays and plain values within nested objects, by their dotted names."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}")
    else:
        yield name, value


def _as_json(value: Any) -> str:
    match value:
        case Number():
            return value
        case dict():
            pairs = (f"{_as_json(key)}:{_as_json(inner)}" for key, inner in value.items())
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(map(_as_json, value)) + "]"
    return json.dumps(value)
