"""Compares the settings of two runs, each in the form that a manifest keeps them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from evenhand.config.pipeline import Pipeline
from evenhand.config.source import Dialect

Config = Mapping[str, Any]

# How a run is operated, and where and how its files are read. All else shapes the lists.
OPERATIONAL = (
    *("spark", "schedule", "validation", "gate", "retention", "delivery", "compare"),
    *("source.missing_files", "source.changed_files", "source.time_format"),
    *(f"{file}.{key}" for file in ("source", "items") for key in ("path", *Dialect.model_fields)),
)
# What decides which events are held out, and how lists are scored against them.
DEFINES_METRICS = (
    *("source.filter", "source.dislikes", "source.columns.user", "source.columns.item"),
    *("source.time_format", "prepare", "split", "k", "rules.repeats", "rules.max_distance_km"),
)


def flatten(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each setting as `--set` spells it. A section with unusual keys stays one value."""
    if isinstance(node, list) and node and all(isinstance(entry, dict) for entry in node):
        node = {str(position): entry for position, entry in enumerate(node)}
    if isinstance(node, Mapping) and all(re.fullmatch(r"\w{1,64}", n, re.ASCII) for n in node):
        for name, value in node.items():
            yield from flatten(value, f"{key}.{name}" if key else name)
    elif node is not None:
        yield key, node if isinstance(node, str) else json.dumps(node, ensure_ascii=False)


def differences(before: Config, now: Config) -> dict[str, str]:
    """The settings that differ, with their values in `now`."""
    old, new = (dict(flatten(_with_defaults(config))) for config in (before, now))
    return {key: new.get(key, "null") for key in new | old if old.get(key) != new.get(key)}


def shaping(settings: Mapping[str, str]) -> dict[str, str]:
    """Those of the settings that shape the lists, or the way that they are measured."""
    return {key: value for key, value in settings.items() if not is_under(key, OPERATIONAL)}


def measured_alike(before: Config, now: Config) -> bool:
    """Whether the metrics of two runs are on one scale. Their models and chains may differ."""
    return not any(is_under(key, DEFINES_METRICS) for key in differences(before, now))


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def in_brief(settings: Mapping[str, str]) -> str:
    """As `key=value` texts. A change of type stands for all the settings that come with it."""
    retyped = [key.removesuffix(".type") for key in settings if key.endswith(".type")]

    def is_implied(key: str) -> bool:
        heads = [*(name for name in settings if name != key), *retyped]
        return is_under(key, (head for head in heads if key != f"{head}.type"))

    return " ".join(f"{key}={value}" for key, value in settings.items() if not is_implied(key))


def _with_defaults(config: Config) -> Config:
    """A setting that an earlier release lacked has not changed by getting its default."""
    try:
        return Pipeline.model_validate(config).model_dump(mode="json")
    except ValidationError:
        return config
