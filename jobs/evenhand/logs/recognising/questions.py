"""What a log does not show, and only the user can say."""

from collections.abc import Sequence
from dataclasses import dataclass

from evenhand.errors import InputError


@dataclass(frozen=True)
class Question:
    """Asks for the setting `key` under `source`. Each of `answers` is a value for it, as YAML."""

    key: str
    text: str
    answers: Sequence[str]

    def error(self) -> InputError:
        """Stops a run, with the line to add to the pipeline file."""
        section, _, role = self.key.partition(".")
        lines = (f"{section}: " + (f"{{{role}: {x}}}" if role else x) for x in self.answers)
        return InputError(
            f"{self.text} Set source.{self.key} by adding this under `source`: {' or '.join(lines)}"
        )
