"""What operators have done to a version: who did it, when, and why."""

import datetime as dt
import uuid
from typing import Literal

from pydantic import Field

from evenhand.errors import InputError
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Manifest, StoredDocument
from evenhand.publish.safe_text import redact

MAX_REASON_CHARACTERS = 500
VERBS = {"run": "run", "force": "forced", "rollback": "rolled back", "deliver": "delivered again"}


class Action(StoredDocument):
    """One thing that was done to a version's lists. Each is a file, so writers need no lock."""

    REMEDY = "restore or delete it"

    kind: Literal["run", "force", "rollback", "deliver"]
    # Of the version.
    date: dt.date
    by: str | None
    reason: str | None
    at: dt.datetime = Field(default_factory=lambda: dt.datetime.now(dt.UTC))

    @property
    def sentence(self) -> str:
        who = f" by {self.by}" if self.by else ""
        why = f": “{self.reason}”" if self.reason else ", with no reason given."
        return f"{self.date} was {VERBS[self.kind]}{who} at {format_utc(self.at)}{why}"

    def record(self, files: VersionFiles) -> None:
        self.write(files.actions / f"{self.at:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.json")


def read_actions(files: VersionFiles, manifest: Manifest) -> list[Action]:
    """Returns a version's actions, oldest first. Its run is one if it was forced or explained."""
    stored = (Action.read(file) for file in files.actions.children() if file.name.endswith(".json"))
    actions = sorted(filter(None, stored), key=lambda action: action.at)
    if not (manifest.force or manifest.reason):
        return actions
    was_forced = manifest.force and manifest.publish and manifest.gate.passed
    run = Action(
        kind="force" if was_forced else "run",
        date=manifest.date,
        by=manifest.by,
        reason=manifest.reason,
        at=manifest.written,
    )
    return [run, *actions]


def clean_reason(text: str | None) -> str | None:
    """Returns an operator's reason as one printable line without passwords, or None if empty."""
    printable = "".join(char if char.isprintable() else " " for char in text or "")
    reason = " ".join(printable.split())
    if len(reason) > MAX_REASON_CHARACTERS:
        raise InputError(
            f"The reason has {len(reason):,} characters: shorten it to {MAX_REASON_CHARACTERS}."
        )
    return redact(reason) or None


def format_utc(instant: dt.datetime) -> str:
    return f"{instant.astimezone(dt.UTC):%Y-%m-%d %H:%M} UTC"
