"""Reads a pipeline file, and turns whatever is wrong with it into one sentence."""

import difflib
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evenhand import own_code
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.models.base import Model
from evenhand.settings import Component, Settings

S = TypeVar("S", bound=Settings)

# The values of `--set` that are YAML. Any other, such as a filter or a glob, is text as typed.
_YAML_VALUE = r"""[\w.+-]*|[\[{].*|"([^"\\]|\\.)*"|'([^']|'')*'"""
# What YAML says of unquoted text that starts with *, %, ` or a comma, or holds a colon.
_NEEDS_QUOTES = r"cannot start any token|alphabetic|undefined alias|node content|mapping values"


class _Loader(yaml.SafeLoader):
    """Reads YAML without its traps: the id 007 as 7, NO as false, and a repeated key that wins."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        named = self.anchors.get(event.anchor) if self.check_event(yaml.AliasEvent) else None
        # A node has no end yet while what is inside it is being read.
        if named and named.end_mark is None:
            problem = f"*{event.anchor} is used inside the value that it names"
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
        return super().construct_mapping(node, deep)

    def plain_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"0|-?[1-9]\d*", node.value) else node.value

    def plain_boolean(self, node: yaml.ScalarNode) -> bool | str:
        text = str(node.value)
        return {"true": True, "false": False}.get(text.lower(), text)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.plain_integer)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.plain_boolean)
# Pydantic parses these from text, and names the key when one is wrong.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_pipeline(path: Path, overrides: Sequence[str] = ()) -> Pipeline:
    """Reads a pipeline file. The paths in the result are absolute.

    Args:
        path: The YAML file. Users' own classes are looked for beside it.
        overrides: Changes such as `rerank.0.lambda=20`, as `--set` takes them.

    Raises:
        InputError: The file cannot be read, or a setting is wrong. The message names the key.
    """
    try:
        document = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a pipeline file; `evenhand init LOG` writes one.")
    with own_code.code_beside(path.absolute().parent):
        return _build_pipeline(document, path, overrides)


def _build_pipeline(document: dict[str, Any], path: Path, overrides: Sequence[str]) -> Pipeline:
    for override in overrides:
        _apply_override(document, override)
    for name in ("source", "items", "delivery"):
        section = document.get(name)
        if isinstance(section, dict) and isinstance(section.get("path"), str) and section["path"]:
            section["path"] = _absolute(section["path"], path.absolute().parent)
    return validated(Pipeline, document, f"{path} with --set" if overrides else str(path))


def validated(kind: type[S], document: Any, origin: str) -> S:
    """Returns a document as settings of this kind, or raises its first fault as an InputError.

    The message starts with `origin`, such as the file's name.
    """
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        # A misspelt key also makes the right one look missing, so it is reported first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{origin}: {_explain(first, document, kind)}.") from None


def parse_yaml(text: str, origin: str) -> Any:
    """Reads YAML as a pipeline file is read. Messages call the text `origin`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {_yaml_fault(error)}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"{origin} is not valid YAML.") from None


def _yaml_fault(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "character '\\t'" in problem:
        return "indent with spaces, not tabs"
    if "another document" in problem:
        return "a file holds one pipeline, and `---` starts another"
    if "escape" in problem:
        return "put text with a backslash in single quotes"
    if re.search(_NEEDS_QUOTES, problem):
        return f"{problem} (check the indentation, or put the value in quotes)"
    return problem


def _apply_override(document: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"--set {override} is not of the form key=value.")
    *parents, last = key.split(".")
    if parents[:1] == ["model"]:
        document.setdefault("model", {"type": "als"})
    if parents[:1] == ["rerank"]:
        document.setdefault("rerank", _default_chain(document.get("model")))
    is_yaml = re.fullmatch(_YAML_VALUE, text.strip(), re.DOTALL)
    value = parse_yaml(text, f"--set {key}") if is_yaml else text
    node: Any = document
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError):
        raise InputError(f"--set {key}: the pipeline has no such setting.") from None


def _default_chain(model: Any) -> list[dict[str, Any]]:
    """The model's default chain, spelt out so that `--set` can change one of its settings."""
    try:
        return [dict(step) for step in Model.parse(model).default_chain]
    except ValueError:
        # There is no model, or validation will say what is wrong with it.
        return [dict(step) for step in Model.default_chain]


def _absolute(path: str, folder: Path) -> str:
    # `Path.expanduser` raises on a name such as ~old.csv.
    return path if "://" in path else str(folder / os.path.expanduser(path))  # noqa: PTH111


def _explain(problem: ErrorDetails, document: Any, kind: type[Settings]) -> str:
    """Puts one of Pydantic's errors in the terms of a pipeline file."""
    parts = [str(part) for part in problem["loc"] if part != "[key]"]
    key, value = ".".join(parts), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            hint = _hint_for_own_class(problem, document) or _hint(parts, kind)
            return f"{key} is not a setting{hint}"
        case _ if value is None and key:
            return f"{key} is empty; give it a value, or remove it"
        case "string_type" if isinstance(value, int | float):
            return f"{key} must be text, so put it in quotes"
        case "missing":
            return f"{key} is missing"
        case "no_type" | "unknown_type":
            return f"{key}.{problem['msg']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{key} must be a section of `key: value` settings"
        case "tuple_type" | "list_type":
            return f"{key} must be a list, such as [] or [a, b]"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {message}" if key else message


def _hint_for_own_class(problem: ErrorDetails, document: Any) -> str:
    """Lists the settings of a user's class, if the unknown key was meant for one."""
    section = document
    with suppress(LookupError, TypeError, AttributeError):
        for part in problem["loc"][:-1]:
            section = section[part]
        if own_code.NAME.fullmatch(section["type"]):
            kind: Any = own_code.load_class(section["type"], Component)
            names = (field.alias or name for name, field in kind.model_fields.items())
            return f" of {section['type']}, which has {', '.join(names)}"
    return ""


def _hint(parts: list[str], kind: type[Settings]) -> str:
    """Suggests the section that an unknown key belongs in, or a similar name in its own section."""
    section, name = tuple(part for part in parts[:-1] if not part.isdigit()), parts[-1]
    if section[:1] == ("shelves",):
        # The shelf's own name is no key of any section.
        section = section[:1] + section[2:]
    keys = sorted(set(_keys(kind, ())), key=lambda key: (len(key), key))
    siblings = [key[-1] for key in keys if key[:-1] == section]
    if name in siblings:
        return " of that type"
    matches = [key for key in keys if key[-1] == name]
    if matches := [key for key in matches if len(key) == len(matches[0])]:
        places = (
            f"under {'.'.join(key[:-1])}" if key[:-1] else "at the top level" for key in matches
        )
        return f" (it goes {' or '.join(places)})"
    close = difflib.get_close_matches(name.lower(), siblings, n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _keys(annotation: Any, within: tuple[type, ...]) -> Iterator[tuple[str, ...]]:
    """Every key under a type. `within` ends the descent where a model holds further models."""
    for argument in get_args(annotation):
        yield from _keys(argument, within)
    if annotation in Component.__subclasses__() and annotation not in within:
        for built_in in annotation.built_in_classes():
            yield from _keys(built_in, (*within, annotation))
    elif isinstance(annotation, type(Settings)) and annotation not in within:
        for name, field in annotation.model_fields.items():
            key = field.alias or name
            yield (key,)
            yield from ((key, *inner) for inner in _keys(field.annotation, (*within, annotation)))
