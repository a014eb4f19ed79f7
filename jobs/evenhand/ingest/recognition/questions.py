"""What a log does not show, and only the user can say."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from evenhand.errors import InputError, printable


@dataclass(frozen=True)
class Question:
    """Asks for the setting `key` under `source`. Each of `answers` is a likely value for it."""

    key: str
    text: str
    answers: Sequence[Any]

    def __str__(self) -> str:
        section, _, role = self.key.partition(".")
        values = (x[0] if isinstance(x, tuple) and len(x) == 1 else x for x in self.answers)
        lines = (f"{section}: {as_yaml({role: x} if role else x)}" for x in values)
        what = f"source.{self.key}" + (f" to the {role} column" if role else "")
        advice = f"Set {what}: add `{'` or `'.join(lines)}` under `source`."
        return printable(f"{self.text} {advice}")

    def error(self) -> InputError:
        return InputError(str(self))


def quotable(cells: Sequence[str]) -> list[str]:
    """The cells for a message, without those that may be somebody's address or number."""
    return [("(not shown)" if re.search(r"@|\d{5}", cell) else cell) for cell in cells]


def as_yaml(value: Any) -> str:
    """A value as YAML on one line, whatever it holds."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_yaml, value))}]"
    style = None if str(value).isprintable() else '"'
    line = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf
    )
    return line.strip()[1:-1]
