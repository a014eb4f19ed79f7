"""`Question`: a setting that the data does not decide, so that only the user can."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from evenhand.errors import InputError, printable


@dataclass(eq=False)
class Question(InputError):
    """Asks for a setting. Raised, it stops a run and gives the lines that would answer it.

    `init` and the API word the advice in their own way, from the fields.
    """

    # The setting within its section, such as `time_format` or `columns.user`.
    key: str
    # What is unclear, in full sentences.
    text: str
    # Likely values for the setting, the likeliest first.
    answers: Sequence[Any]
    section: str = "source"

    @property
    def role(self) -> str:
        """The role whose column is asked for, or "" if the setting is no column."""
        return self.key.partition(".")[2]

    def __str__(self) -> str:
        lines = []
        for answer in self.answers:
            value = answer[0] if isinstance(answer, tuple) and len(answer) == 1 else answer
            key, value = ("columns", {self.role: value}) if self.role else (self.key, value)
            lines.append(f"`{key}: {as_yaml(value)}`")
        advice = f"Set {self.section}.{self.key}: add {' or '.join(lines)} under `{self.section}`."
        return printable(f"{self.text} {advice}")


def without_personal_data(cells: Sequence[str]) -> list[str]:
    """Returns cells for a message, with those hidden that may be somebody's address or number."""
    return [("(not shown)" if re.search(r"@|\d{5}", cell) else cell) for cell in cells]


def as_yaml(value: Any) -> str:
    """Returns a value as YAML on one line, whatever it holds."""
    if isinstance(value, dict):
        pairs = (f"{as_yaml(key)}: {as_yaml(inner)}" for key, inner in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_yaml, value))}]"
    # In any other style, PyYAML spreads a text with a line break over several lines.
    style = None if str(value).isprintable() else '"'
    line = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf
    )
    return line.strip()[1:-1]
