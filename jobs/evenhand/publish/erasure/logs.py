"""Masks erased users in logs.

Evenhand writes no id there, but Spark, a database or a user's own code may quote one in an error.

Finds users' ids in a pipeline's settings, which every run records as they are.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from evenhand.publish.erasure.old_passages import MARKER_PHRASES, MASK, clean_message
from evenhand.publish.safe_text import map_strings

DISTINCTIVE_LENGTH = 5


def is_distinctive(user: str) -> bool:
    """Whether the id is unlikely to occur in a text by chance, as a small number or a word does."""
    return len(user) >= DISTINCTIVE_LENGTH and not user.isalpha()


def id_pattern(user: str) -> str:
    """A pattern for the id where it is not part of a longer one, as 7 is of 17, 7.5 and u-7."""
    return rf"(?<!\w)(?<!\w[.@-]){re.escape(user)}(?![.@-]?\w)"


class LogMasker:
    """Masks distinctive ids wherever they occur, and other ids between quotation marks."""

    def __init__(self, users: Collection[str]) -> None:
        patterns = (
            id_pattern(user) if is_distinctive(user) else f"(?<=['\"]){re.escape(user)}(?=['\"])"
            for user in users
        )
        self._ids = re.compile("|".join(patterns) or "(?!)")
        # Most lines hold none of these, and need not be decoded.
        signs = {*MARKER_PHRASES, *users, *(json.dumps(user)[1:-1] for user in users)}
        signs |= {json.dumps(user, ensure_ascii=False)[1:-1] for user in users}
        self._signs = re.compile("|".join(map(re.escape, signs)))

    def mask_text(self, text: str) -> str:
        """Masks a line or a database's cell, which is plain text or JSON."""
        if not self._signs.search(text):
            return text
        if text.startswith(("{", "[", '"')):
            with suppress(ValueError):
                document = json.loads(text)
                masked = map_strings(document, self.mask_text)
                compact = json.dumps(masked, ensure_ascii=False, separators=(",", ":"))
                return text if masked == document else compact
        return self._ids.sub(MASK, clean_message(text))

    def mask_file(self, log: Path) -> int:
        """Masks a log file in place, and returns how many lines it changed.

        A server may have the log open, and would go on writing to a file that was replaced. So
        each line is overwritten where it is, and padded to its length.
        """
        changed, start = 0, 0
        with log.open("rb") as lines:
            for line in lines:
                old = line.rstrip(b"\r\n")
                text = self.mask_text(old.decode(errors="surrogateescape"))
                if (new := text.encode(errors="surrogateescape")) != old:
                    with log.open("r+b") as file:
                        file.seek(start)
                        file.write(new.ljust(len(old))[: len(old)])
                    changed += 1
                start += len(line)
        return changed


_MAY_NAME_USERS = re.compile(r"source\.filter|validation\.checks\.\d+\.kwargs(?!\.m(in|ax)_value)")
# The number in `price < 10000` is no id, unlike that in `user <> 10000`.
_BOUND = re.compile(r"(?<!<)[<>]=?\s*[\d.]+")


def settings_naming_users(users: Iterable[str], settings: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the keys, such as `source.filter`, whose values hold one of those ids."""
    ids = re.compile("|".join(map(id_pattern, users)) or "(?!)")
    return [
        key
        for key, value in settings
        if _MAY_NAME_USERS.match(key) and ids.search(_BOUND.sub("", value))
    ]
