"""Reads a pipeline file, and turns whatever is wrong with it into one sentence."""

import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml

from evenhand import own_code
from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.models.base import Model
from evenhand.settings import validated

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
    with own_code.searching_folder(path.absolute().parent):
        return _build_pipeline(document, path, overrides)


def _build_pipeline(document: dict[str, Any], path: Path, overrides: Sequence[str]) -> Pipeline:
    for override in overrides:
        _apply_override(document, override)
    for name in ("source", "items", "users", "delivery"):
        section = document.get(name)
        if isinstance(section, dict) and isinstance(section.get("path"), str) and section["path"]:
            section["path"] = _absolute(section["path"], path.absolute().parent)
    return validated(Pipeline, document, f"{path} with --set" if overrides else str(path))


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
