"""Writes docs/reference/configuration.md from the settings classes and their docstrings.

Run it with `make docs`. A test fails if the page is out of date, or if a setting has no docstring.
"""

import ast
import datetime as dt
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from evenhand.config.pipeline import Pipeline
from evenhand.settings import Component, Settings, as_one_line

PAGE = Path(__file__).parent / "reference" / "configuration.md"
OPENING = """\
# Configuration

<!-- `make docs` writes this page from the docstrings of the settings classes. Edit those. -->

Every key of a pipeline file. [conf/](../../conf) has commented examples.

`--set` overrides any key for one command, as in `--set k=5 --set rerank.0.lambda=20`. A value
that is one word, a number, a list, a mapping or wholly in quotes is read as YAML. Any other, such
as a filter, is text as typed.
"""
PLAIN_TYPES = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    dt.date: "date",
    dt.datetime: "date or time",
}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def page() -> str:
    """The whole page: a section for each settings class, in the order in which keys reach them."""
    paths = {Pipeline: "Top level"}
    for settings, path in _nested_settings(Pipeline, ""):
        paths.setdefault(settings, path)
    sections = (section for settings in paths for section in _sections(settings, paths))
    return "\n".join([OPENING, *filter(None, sections)])


def _nested_settings(settings: type[Settings], prefix: str) -> Iterator[tuple[type[Settings], str]]:
    """The settings classes under a class, each with its path of keys."""
    for key, field in _fields(settings).items():
        for nested in _settings_in(field.annotation):
            yield nested, f"{prefix}{key}"
            if prefix and issubclass(nested, Component):
                continue
            for each in _built_in(nested).values() or [nested]:
                yield from _nested_settings(each, f"{prefix}{key}.")


def _settings_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type(Settings)):
        yield annotation
    for argument in get_args(annotation):
        yield from _settings_in(argument)


def _built_in(settings: type[Settings]) -> dict[str, type[Settings]]:
    """The classes that `type` picks among, if this is the base of models, re-rankers or targets."""
    return {name: resolve_name(at) for name, at in getattr(settings, "built_in", {}).items()}


def _fields(settings: type[Settings]) -> dict[str, FieldInfo]:
    """The fields by their keys. A class's own come first, and then those that it inherits."""
    own = inspect.get_annotations(settings)
    fields = sorted(settings.model_fields.items(), key=lambda pair: pair[0] not in own)
    return {field.alias or name: field for name, field in fields}


def _sections(settings: type[Settings], paths: dict[type[Settings], str]) -> Iterator[str]:
    path = paths[settings]
    title = path if settings is Pipeline else f"`{path}`"
    yield f"{'###' if '.' in path else '##'} {title}\n"
    types = _built_in(settings)
    if not types:
        yield _class_text(settings)
        yield _table(settings, _fields(settings), paths)
        return
    links = ", ".join(f"[`{name}`](#{_anchor(f'{path}: {name}')})" for name in types)
    yield f"`type` is one of {links}, or [a class of your own](../guides/own-code.md).\n"
    shared = {key: field for key, field in _fields(settings).items() if key != "type"}
    yield _table(settings, shared, paths)
    for name, built_in in types.items():
        declared = {
            key: field
            for key, field in _fields(built_in).items()
            if key != "type" and (key not in shared or _differs(field, shared[key]))
        }
        yield f"### `{path}`: `{name}`\n"
        yield _class_text(built_in)
        yield _table(built_in, declared, paths)


def _differs(field: FieldInfo, inherited: FieldInfo) -> bool:
    return (field.annotation, field.default) != (inherited.annotation, inherited.default)


def _class_text(settings: type[Settings]) -> str:
    """A class's docstring, up to any part that is for programmers."""
    return re.split(r"\n\n(?:Args|Attributes|Example):", inspect.getdoc(settings) or "")[0] + "\n"


def _table(
    settings: type[Settings], fields: dict[str, FieldInfo], paths: dict[type[Settings], str]
) -> str:
    if not fields:
        return ""
    rows = [("Key", "Takes", "Default", "Meaning"), ("---",) * 4]
    for key, field in fields.items():
        takes = _type_text(field.annotation, field.metadata, paths)
        rows.append((f"`{key}`", takes, _default_text(field), _field_text(settings, key)))
    return "".join(
        f"| {' | '.join(x.replace('|', chr(92) + '|') for x in row)} |\n" for row in rows
    )


def _type_text(annotation: Any, metadata: list[Any], paths: dict[type[Settings], str]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        bounds = [bound for each in arguments[1:] for bound in getattr(each, "metadata", [each])]
        return _type_text(arguments[0], [*metadata, *bounds], paths)
    if origin in (Union, UnionType):
        options = (_type_text(x, metadata, paths) for x in arguments if x is not NoneType)
        return " or ".join(dict.fromkeys(options))
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (tuple, list):
        return "list of " + _type_text(arguments[0], [], paths).removeprefix("list of ")
    if origin is dict:
        values = ", ".join(_link(nested, paths) for nested in _settings_in(annotation))
        return f"mapping to {values}" if values else "mapping"
    if isinstance(annotation, type(Settings)):
        return _link(annotation, paths)
    limits = [
        f" {sign} {getattr(bound, name):,}"
        for name, sign in BOUNDS.items()
        for bound in metadata
        if hasattr(bound, name) and annotation in (int, float)
    ]
    return PLAIN_TYPES[annotation] + ",".join(limits)


def _link(settings: type[Settings], paths: dict[type[Settings], str]) -> str:
    return f"[section](#{_anchor(paths[settings])})"


def _anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).replace(" ", "-").lower()


def _default_text(field: FieldInfo) -> str:
    """A default that is computed, empty or a whole section is left to the text beside it."""
    if field.is_required():
        return "required"
    if field.default_factory or isinstance(field.default, Settings):
        return ""
    return "" if field.default in (None, (), {}) else f"`{as_one_line(field.default)}`"


def _field_text(settings: type[Settings], key: str) -> str:
    name = next(name for name, x in settings.model_fields.items() if (x.alias or name) == key)
    for base in settings.__mro__[: settings.__mro__.index(Settings)]:
        if text := _attribute_docstrings(base).get(name):
            return " ".join(text.split())
    raise ValueError(f"{settings.__name__}.{name} has no docstring. Add one on the line below it.")


@cache
def _attribute_docstrings(settings: type) -> dict[str, str]:
    # Pydantic can collect these itself, but would then parse the source at every import.
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    return {
        field.target.id: following.value.value
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
