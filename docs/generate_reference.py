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
from evenhand.settings import Settings, as_one_line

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
TOP = "Top level"
LONG_TEXT = 60
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}

# The keys that lead to each settings class, such as "source.columns".
Paths = dict[type[Settings], str]


def page() -> str:
    """The whole page: a section for each settings class, below the top-level key that has it."""
    paths = _shortest_paths()
    top_keys = [TOP, *_fields(Pipeline)]
    ordered = sorted(paths, key=lambda settings: top_keys.index(paths[settings].split(".")[0]))
    described: dict[str, str] = {}
    sections = (text for settings in ordered for text in _sections(settings, paths, described))
    return "\n".join([OPENING, *filter(None, sections)])


def _shortest_paths() -> Paths:
    """Each settings class that a pipeline file can reach, with the fewest keys that lead to it."""
    paths, queue = {Pipeline: TOP}, [(Pipeline, "")]
    for settings, prefix in queue:
        for key, field in _fields(settings).items():
            for nested in (x for x in _settings_in(field.annotation) if x not in paths):
                paths[nested] = prefix + key
                classes = _built_in(nested).values() or [nested]
                queue += [(each, f"{prefix}{key}.") for each in classes]
    return paths


def _settings_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type(Settings)):
        yield annotation
    for argument in get_args(annotation):
        yield from _settings_in(argument)


def _built_in(settings: type[Settings]) -> dict[str, type[Settings]]:
    """The classes that `type` picks among, if this is the base of models, re-rankers or targets."""
    return {name: resolve_name(at) for name, at in getattr(settings, "built_in", {}).items()}


def _fields(settings: type[Settings]) -> dict[str, FieldInfo]:
    """The fields by their keys, with the required ones first."""
    fields = sorted(settings.model_fields.items(), key=lambda pair: not pair[1].is_required())
    return {field.alias or name: field for name, field in fields}


def _sections(settings: type[Settings], paths: Paths, described: dict[str, str]) -> Iterator[str]:
    """A class's heading, text and table, or those of each built-in type of a base class."""
    path, types = paths[settings], _built_in(settings)
    title = path if path == TOP else f"`{path}`"
    yield f"{'###' if '.' in path else '##'} {title}\n"
    if not types:
        yield _class_text(settings)
        yield _table(settings, _fields(settings), title, paths, described)
        return
    links = ", ".join(f"[`{name}`](#{_anchor(name)})" for name in types)
    yield f"`type` is one of {links}, or [a class of your own](../guides/own-code.md).\n"
    shared = {key: field for key, field in _fields(settings).items() if key != "type"}
    yield _table(settings, shared, title, paths, described)
    for name, built_in in types.items():
        declared = {
            key: field
            for key, field in _fields(built_in).items()
            if _has_a_choice(field) and (key not in shared or _differs(field, shared[key]))
        }
        yield f"### `{name}`\n"
        yield _class_text(built_in)
        if fixed := [key for key in shared if not _has_a_choice(_fields(built_in)[key])]:
            yield f"It takes no `{'`, `'.join(fixed)}`.\n"
        yield _table(built_in, declared, f"`{name}`", paths, described)


def _has_a_choice(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is not Literal or len(get_args(field.annotation)) > 1


def _differs(field: FieldInfo, inherited: FieldInfo) -> bool:
    return (field.annotation, field.default) != (inherited.annotation, inherited.default)


def _class_text(settings: type[Settings]) -> str:
    """A class's docstring, up to any part that is for programmers."""
    return re.split(r"\n\n(?:Args|Attributes|Example):", inspect.getdoc(settings) or "")[0] + "\n"


def _table(
    settings: type[Settings],
    fields: dict[str, FieldInfo],
    title: str,
    paths: Paths,
    described: dict[str, str],
) -> str:
    """`described` has the section in which each long text first stood, so that it stands once."""
    if not fields:
        return ""
    rows = [("Key", "Takes", "Default", "Meaning"), ("---",) * 4]
    for key, field in fields.items():
        meaning = _field_text(settings, key)
        first = described.setdefault(meaning, title) if len(meaning) > LONG_TEXT else title
        if first != title:
            meaning = f"As under [{first}](#{_anchor(first)})."
        takes = _type_text(field.annotation, field.metadata, paths)
        rows.append((f"`{key}`", takes, _default_text(field), meaning))
    lines = ("|".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "".join(f"|{line}|\n" for line in lines)


def _type_text(annotation: Any, metadata: list[Any], paths: Paths) -> str:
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
    bounds = {name: getattr(x, name) for x in metadata for name in BOUNDS if hasattr(x, name)}
    if annotation not in (int, float):
        return PLAIN_TYPES[annotation]
    limits = ", ".join(
        f"{sign}{bounds[name]:,.10g}" for name, sign in BOUNDS.items() if name in bounds
    )
    return f"{PLAIN_TYPES[annotation]} {limits}".strip()


def _link(settings: type[Settings], paths: Paths) -> str:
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
