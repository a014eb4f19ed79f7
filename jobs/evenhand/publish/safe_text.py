"""Makes text safe to store and to show: hides passwords, and escapes Markdown.

Every command imports this when it starts, so it imports only the standard library.
"""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

# In `http://host:5000/a@b`, what follows the colon is a port, and no password.
_HTTP_HOST_AND_PORT = r"(?:(?<=http://)|(?<=https://))[\w.-]+:\d{1,5}/"
# Greedy up to the last @, because people paste passwords without escaping them.
_USER_INFO = re.compile(rf"(?<=://)(?!{_HTTP_HOST_AND_PORT})(?:[^\s/]*|[^\s/:]*:\S*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s=]*=\S*")


def redact(text: str) -> str:
    """Hides the user, the password and the query of every URI in `text`."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER_INFO.sub(f"{HIDDEN}@", text))


def redact_document(document: Any) -> Any:
    """Returns a copy of a JSON document, with `redact` applied to all its text."""
    return map_strings(document, redact)


def map_strings(document: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON document, with `change` applied to every string but the keys."""
    match document:
        case str():
            return change(document)
        case dict():
            return {key: map_strings(value, change) for key, value in document.items()}
        case list():
            return [map_strings(value, change) for value in document]
    return document


def escape_markdown(text: str) -> str:
    """Escapes one line of text, so that it makes no link, image, HTML or emphasis."""
    # An underscore between letters or digits has no meaning in Markdown, and names have many.
    return re.sub(r"[\\`*\[\]<>~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
