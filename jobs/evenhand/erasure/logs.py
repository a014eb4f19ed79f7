"""Masks erased users in the logs of Spark, Airflow and MLflow."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evenhand.erasure.messages import MASK, OPENING, masked, whole
from evenhand.erasure.sought import Sought
from evenhand.store.secrets import each_text

# A shorter id, or a plain word, is masked only in quotation marks: logs are full of such things.
DISTINCTIVE_LETTERS = 5


class LogMasker:
    """Masks ids more widely than `masked` does, since other programs quote them in any way."""

    def __init__(self, sought: Sought) -> None:
        self._sought = sought
        self._anywhere = re.compile("|".join(map(_pattern, sought.ids)) or "(?!)")
        # What a line must hold to be worth decoding. An id's end may have been cut off.
        starts = [OPENING, *(user[:8] for user in sought.ids)]
        self.signs = sorted({spelt for start in starts for spelt in _spellings(start)})
        self._sign = re.compile("|".join(map(re.escape, self.signs)).encode())

    def text(self, text: str) -> str:
        """Masks a line or a database's cell, which is plain text or JSON."""
        if text.startswith(("{", "[", '"')):
            with suppress(ValueError):
                return _in_json(text, self.text)
        return self._anywhere.sub(MASK, masked(text, self._sought))

    def file(self, log: Path) -> int:
        """Masks a log file in place, and returns how many lines it changed.

        A server may have the log open, and would go on writing to a file that was replaced. So
        each line is overwritten where it is, and padded to its length.
        """
        changed, start = 0, 0
        with log.open("rb") as lines:
            for line in lines:
                old = line.rstrip(b"\r\n")
                if self._sign.search(old) and (new := self._line(old)) != old:
                    with log.open("r+b") as file:
                        file.seek(start)
                        file.write(new.ljust(len(old))[: len(old)])
                    changed += 1
                start += len(line)
        return changed

    def _line(self, line: bytes) -> bytes:
        return self.text(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _in_json(text: str, change: Callable[[str], str]) -> str:
    document = json.loads(text)
    changed = each_text(document, change)
    if changed == document:
        return text
    return json.dumps(changed, ensure_ascii=False, separators=(",", ":"))


def _pattern(user: str) -> str:
    if len(user) >= DISTINCTIVE_LETTERS and not user.isalpha():
        return whole(user)
    return "|".join(f"(?<={mark}){re.escape(user)}(?={mark})" for mark in "'\"")


def _spellings(text: str) -> set[str]:
    return {text, *(json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (True, False))}
