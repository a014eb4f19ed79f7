"""Settings as people write them: only what is not at its default."""

import math
from collections.abc import Collection
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from evenhand.config.base import Settings
from evenhand.recommend.rerankers.base import Reranker
from evenhand.settings import Component


def stated(settings: Settings, always: Collection[str] = ()) -> dict[str, Any]:
    """The settings that a pipeline file would have to state, under their keys there."""
    unchosen = None
    if isinstance(settings, Component):
        always = ["type"]
    if isinstance(settings, Reranker):
        always = [*always, *settings.in_title, settings.strength_name]
        unchosen = settings.strength_name if settings.has_budget() else None
    return {
        key: getattr(settings, name)
        for name, field in type(settings).model_fields.items()
        if (key := field.alias or name) != unchosen
        if key in always or getattr(settings, name) != field.default
    }


def describe(component: Component, omit: str = "") -> str:
    """A model or re-ranker in a few words, such as "eqnet(signal=pagerank, lambda=5)"."""

    def show(value: Any) -> str:
        match value:
            case Component():
                return describe(value)
            case tuple([Settings(), *_]):
                return " + ".join(map(str, value))
        return f"{value:g}" if isinstance(value, float) else str(value)

    settings = stated(component).items()
    shown = [f"{key}={show(value)}" for key, value in settings if key not in ("type", omit)]
    return component.type + (f"({', '.join(shown)})" if shown else "")


def as_lines(settings: Settings, always: Collection[str] = ()) -> str:
    """YAML with a line for each key, or for each entry of a key that is a list."""
    lines = []
    for key, value in stated(settings, always).items():
        if isinstance(value, tuple) and value:
            lines += [f"{key}:", *(f"  - {_one_line(entry)}" for entry in value)]
        else:
            lines.append(f"{key}: {_one_line(value)}")
    return "\n".join(lines)


def _one_line(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.safe_dump([_plain(value)], default_flow_style=True, **options)).strip()[1:-1]


def _plain(value: Any) -> Any:
    match value:
        case Settings():
            return {key: _plain(own) for key, own in stated(value).items()}
        case tuple():
            return list(map(_plain, value))
        case float() if value.is_integer():
            return int(value)
    return to_jsonable_python(value)
