"""A run's settings as manifests and MLflow store them, and what differs between two runs.

The differences decide whether a run is a trial, which metrics the gate and the charts may compare,
and what a run is called in MLflow. Keys are spelt as `--set` spells them, as in `rerank.0.lambda`.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from evenhand.config.pipeline import Pipeline
from evenhand.ingest.settings import Origin
from evenhand.models.base import Model
from evenhand.publish.safe_text import HIDDEN, redact_document

StoredConfig = Mapping[str, Any]

# How a run is operated, and where and how its files are read. All else shapes the lists.
OPERATIONAL_KEYS = (
    *("spark", "schedule", "validation", "gate", "retention", "delivery", "compare"),
    *("source.missing_files", "source.changed_files", "source.time_format"),
    *(
        f"{section}.{key}"
        for section in ("source", "items", "users")
        for key in Origin.model_fields
    ),
)
# What decides which rows of the log count as events.
DEFINES_EVENTS = (
    "source.filter",
    "source.columns.user",
    "source.columns.item",
    "source.time_format",
)
# What decides which events are held out, and how lists are scored against them.
DEFINES_METRICS = (
    *DEFINES_EVENTS,
    *("source.dislikes", "source.events", "prepare", "split"),
    *("k", "rules.repeats", "rules.max_distance_km"),
)
# What decides which items are the long tail.
DEFINES_TAIL = ("popularity.head_share", "popularity.head_by", "popularity.recent_head_days")

_SECRET_KEY = re.compile(r"secret|passw|pwd|token|credential|key", re.IGNORECASE)
_SWITCH_OR_SIZE = re.compile(r"true|false|\d+(\.\d+)?[a-z]{0,3}", re.IGNORECASE)


def redacted_config(pipeline: Pipeline) -> dict[str, Any]:
    """Returns all the pipeline's settings as JSON, with secrets hidden.

    Any text in `spark.conf` may hold a secret, so only its switches and sizes are kept.
    """
    config: dict[str, Any] = redact_document(pipeline.model_dump(mode="json"))
    for key, value in pipeline.spark.conf.items():
        is_harmless = _SWITCH_OR_SIZE.fullmatch(str(value)) and not _SECRET_KEY.search(key)
        config["spark"]["conf"][key] = value if is_harmless else HIDDEN
    return config


def flatten_config(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each setting's key and value, as text.

    A section whose keys are arbitrary words stays one value, since MLflow refuses many names.
    """
    if isinstance(node, list) and node and all(isinstance(entry, dict) for entry in node):
        node = {str(position): entry for position, entry in enumerate(node)}
    if isinstance(node, Mapping) and all(re.fullmatch(r"\w{1,64}", n, re.ASCII) for n in node):
        for name, value in node.items():
            yield from flatten_config(value, f"{key}.{name}" if key else name)
    elif node is not None:
        yield key, node if isinstance(node, str) else json.dumps(node, ensure_ascii=False)


def changed_settings(before: StoredConfig, now: StoredConfig) -> dict[str, str]:
    """Returns the settings that differ, with their values in `now`. One that is unset is `null`."""
    old, new = (dict(flatten_config(_with_defaults(config))) for config in (before, now))
    changed = {key: new.get(key, "null") for key in new | old if old.get(key) != new.get(key)}

    # A shelf that names a custom class gets no defaults, and so lacks the lists of later releases.
    def is_only_unset(key: str) -> bool:
        is_empty = is_under(key, ["shelves"]) and {old.get(key), new.get(key)} == {None, "[]"}
        return is_empty and not _has_entries(key, changed)

    return {key: value for key, value in changed.items() if not is_only_unset(key)}


def list_affecting_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns those of the settings that shape the lists, or the way that they are measured."""
    return {key: value for key, value in settings.items() if not is_under(key, OPERATIONAL_KEYS)}


def metrics_are_comparable(before: StoredConfig, now: StoredConfig) -> bool:
    """Whether the metrics of two runs are on one scale. Their models and chains may differ."""
    return not any(is_under(key, DEFINES_METRICS) for key in changed_settings(before, now))


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether `key` is one of `sections`, or a setting within one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def without_implied(keys: Collection[str]) -> list[str]:
    """Returns the changed keys, without those that only come with another change.

    A new `model.type` brings that model's own settings, and an emptied `rerank` takes its steps'.
    """

    def is_implied(key: str) -> bool:
        return is_under(key, (_scope_of(other) for other in keys if other != key))

    return [key for key in keys if not is_implied(key)]


def describe_changes(settings: Mapping[str, str]) -> str:
    """Puts changed settings into one line, such as `k=5 without rerank.1`."""

    def describe(key: str) -> str:
        is_removed = _scope_of(key) != key and settings[key] == "null"
        return f"without {_scope_of(key)}" if is_removed else f"{key}={settings[key]}"

    # A list that was empty is described by its new entries.
    stated = [x for x in settings if settings[x] != "null" or not _has_entries(x, settings)]
    # What was set says more than what was unset, and a reader may see only the first words.
    keys = sorted(without_implied(stated), key=lambda key: settings[key] == "null")
    return " ".join(map(describe, keys))


def _has_entries(key: str, keys: Iterable[str]) -> bool:
    return any(other.startswith(f"{key}.") for other in keys)


def _scope_of(key: str) -> str:
    """Returns what a change of `key` stands for: the whole model or step, if it is their type."""
    return key.removesuffix(".type") if is_under(key, ("model", "rerank")) else key


def _with_defaults(config: StoredConfig) -> StoredConfig:
    """Returns the config with today's default for each setting that its release did not have.

    A section that names a custom class stays as it is, since checking it would import that class,
    which may be gone.
    """
    unchecked = {name: section for name, section in config.items() if _names_a_class(section)}
    built_in = {name: section for name, section in config.items() if name not in unchecked}
    if (model := unchecked.get("model", {})).get("type") == "auto":
        # Only its `extra_sources` can name a class.
        unchecked["model"] = Model.parse({"type": "auto"}).model_dump(mode="json") | model
    try:
        return Pipeline.model_validate(built_in).model_dump(mode="json") | unchecked
    except ValidationError:
        return config


def _names_a_class(section: Any) -> bool:
    if isinstance(section, Mapping):
        return ":" in str(section.get("type", "")) or any(map(_names_a_class, section.values()))
    return isinstance(section, list) and any(map(_names_a_class, section))
