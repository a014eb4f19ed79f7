"""Keeps passwords out of manifests, MLflow and messages."""

import re
from collections.abc import Callable
from typing import Any

from evenhand.config.pipeline import Pipeline

HIDDEN = "***"

# Greedy up to the last @, because people paste passwords without escaping them.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:]*:\S*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s=]*=\S*")
_SECRET_KEY = re.compile(r"secret|passw|pwd|token|credential|key", re.IGNORECASE)
_QUANTITY = re.compile(r"true|false|\d+(\.\d+)?[a-z]{0,3}", re.IGNORECASE)


def redact(text: str) -> str:
    """Hides the user, password and query of every URI in `text`."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(f"{HIDDEN}@", text))


def redact_document(document: Any) -> Any:
    """A copy of a JSON document, with `redact` applied to all its text."""
    return map_strings(document, redact)


def map_strings(document: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON document, with `change` applied to every string but the keys."""
    match document:
        case str():
            return change(document)
        case dict():
            return {key: map_strings(value, change) for key, value in document.items()}
        case list():
            return [map_strings(value, change) for value in document]
    return document


def redacted_config(pipeline: Pipeline) -> dict[str, Any]:
    """The settings as manifests and MLflow keep them, with secrets hidden.

    Any text in `spark.conf` may hold a secret, so only its sizes and switches are shown.
    """
    config: dict[str, Any] = redact_document(pipeline.model_dump(mode="json"))
    config["spark"]["conf"] = {
        key: value if _QUANTITY.fullmatch(str(value)) and not _SECRET_KEY.search(key) else HIDDEN
        for key, value in pipeline.spark.conf.items()
    }
    return config
