"""A pipeline's versions. What is live is derived from them, so that nothing needs a lock.

What operators have done to a version: who did it, when, and why.
"""

from __future__ import annotations

import datetime as dt
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from pydantic import Field

from evenhand.errors import InputError
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt, Manifest, StoredDocument, Withdrawal
from evenhand.publish.safe_text import redact
from evenhand.publish.stored_config import changed_settings, shaping
from evenhand.storage import Location

State = Literal["published", "withdrawn", "refused", "trial"]
BEHIND = "copies-behind"


@dataclass(frozen=True)
class Version:
    files: VersionFiles
    manifest: Manifest
    state: State

    @property
    def date(self) -> dt.date:
        return self.manifest.date

    @property
    def name(self) -> str:
        return self.manifest.name

    def actions(self) -> list[Action]:
        return read_actions(self.files, self.manifest)

    def has_same_lists(self, other: Version) -> bool:
        """Whether the same settings gave the same lists."""
        changed = shaping(changed_settings(other.manifest.config, self.manifest.config))
        return not changed and self.files.digest() == other.files.digest()


@dataclass(frozen=True)
class VersionStore:
    """The versions under `root`, a pipeline's folder. Everything is listed newest first."""

    root: Location

    def files(self, attempt: Attempt) -> VersionFiles:
        return VersionFiles(self._day(attempt.date) / attempt.name)

    def dates(self) -> list[dt.date]:
        names = [folder.name for folder in reversed((self.root / "versions").children())]
        return [dt.date.fromisoformat(n) for n in names if re.fullmatch(r"\d{4}-\d\d-\d\d", n)]

    def folders(self, date: dt.date) -> list[VersionFiles]:
        return [VersionFiles(f) for f in self._day(date).children() if f.name[0].isdigit()]

    def attempts(self, date: dt.date) -> list[Attempt]:
        """A date's attempts, finished or not. They rank by their start, when they read the log."""
        found = filter(None, (Attempt.read(files.attempt) for files in self.folders(date)))
        return sorted(found, key=lambda attempt: attempt.started, reverse=True)

    def versions(self, date: dt.date) -> list[Version]:
        withdrawal = self.withdrawal(date)
        found = [
            Version(files, manifest, state_of(manifest, withdrawal))
            for files in self.folders(date)
            if (manifest := Manifest.read(files.manifest))
        ]
        return sorted(found, key=lambda version: version.manifest.started, reverse=True)

    def find(self, date: dt.date, name: str) -> Version | None:
        return next((version for version in self.versions(date) if version.name == name), None)

    def all_versions(self) -> Iterator[Version]:
        return (version for date in self.dates() for version in self.versions(date))

    def published_for(self, date: dt.date) -> Version | None:
        """The date's newest published version. That of the newest date is the live one."""
        return next((v for v in self.versions(date) if v.state == "published"), None)

    def published(self, before: dt.date = dt.date.max) -> Iterator[Version]:
        """The standing version of each date, read as it is needed."""
        return filter(None, (self.published_for(date) for date in self.dates() if date < before))

    def live(self) -> Version | None:
        return next(self.published(), None)

    def predecessors(self, date: dt.date) -> list[Version]:
        """The standing versions of `date` and of the published date before it, if any."""
        found = self.published_for(date), next(self.published(before=date), None)
        return [version for version in found if version]

    def states(self, date: dt.date) -> dict[str, str]:
        """Each version's state as users see it, where `live` and `replaced` are told apart."""
        versions = self.versions(date)
        states = {v.name: "replaced" if v.state == "published" else v.state for v in versions}
        if standing := next((v for v in versions if v.state == "published"), None):
            states[standing.name] = "live" if standing == self.live() else "published"
        return dict(states)

    def require_published(self, date: dt.date | None = None) -> Version:
        """The live version, or the one that stands for `date`."""
        if version := self.published_for(date) if date else self.live():
            return version
        when = f" for {date}" if date else ""
        advice = "`evenhand versions` says why" if self.dates() else "`evenhand run` makes them"
        raise InputError(f"{self.root} has no published lists{when}; {advice}.")

    def withdrawal(self, date: dt.date) -> Withdrawal | None:
        return Withdrawal.read(self._withdrawal_file(date))

    def last_rollback_time(self) -> dt.datetime | None:
        withdrawals = filter(None, map(self.withdrawal, self.dates()))
        return max((withdrawal.at for withdrawal in withdrawals), default=None)

    def withdraw_live(self) -> Version:
        """Withdraws the live version, and returns it.

        The date's last attempt with other lists becomes live, or else the date before.
        """
        live, now = self.require_published(), dt.datetime.now(dt.UTC)
        _, *replaced = (v for v in self.versions(live.date) if v.state == "published")
        same = list(takewhile(live.has_same_lists, replaced))
        withdrawal = self.withdrawal(live.date) or Withdrawal(at=now)
        withdrawal.at, withdrawal.last_withdrawn, withdrawal.followed = now, live.name, False
        if len(same) < len(replaced):
            withdrawal.attempts += [version.name for version in (live, *same)]
        elif next(self.published(before=live.date), None):
            withdrawal.id = uuid.uuid4().hex
        else:
            raise InputError(
                f"Nothing was published before {live.date}, so it cannot be rolled back."
            )
        withdrawal.write(self._withdrawal_file(live.date))
        return live

    def unsynced_rollbacks(self) -> list[dt.date]:
        """Dates with withdrawn lists that the copies may still hold."""
        return [
            day for day in self.dates() if (found := self.withdrawal(day)) and not found.followed
        ]

    def unfinished_rollback(self) -> Version | None:
        """What the last rollback withdrew, if it failed and no lists have gone live since."""
        withdrawals = {date: found for date in self.dates() if (found := self.withdrawal(date))}
        if not withdrawals:
            return None
        date, last = max(withdrawals.items(), key=lambda entry: entry[1].at)
        if last.followed or self.require_published().manifest.written > last.at:
            return None
        withdrawn = (version for version in self.versions(date) if version.state == "withdrawn")
        return next((x for x in withdrawn if last.last_withdrawn in (x.name, None)), None)

    def mark_sync_pending(self) -> None:
        (self.root / BEHIND).write_bytes(b"")

    def is_sync_pending(self) -> bool:
        """Whether a run published, and stopped before MLflow and the delivery had followed."""
        return (self.root / BEHIND).exists()

    def mark_synced(self, withdrawn: list[dt.date]) -> None:
        for date in withdrawn:
            if withdrawal := self.withdrawal(date):
                withdrawal.model_copy(update={"followed": True}).write(self._withdrawal_file(date))
        with suppress(FileNotFoundError):
            (self.root / BEHIND).delete()

    def _day(self, date: dt.date) -> Location:
        return self.root / "versions" / date.isoformat()

    def _withdrawal_file(self, date: dt.date) -> Location:
        return self._day(date) / "withdrawn.json"


def state_of(manifest: Manifest, withdrawal: Withdrawal | None = None) -> State:
    if not manifest.publish:
        return "trial"
    if not manifest.gate.passed:
        return "refused"
    if withdrawal is None:
        return "published"
    is_date_withdrawn = withdrawal.id and manifest.gate.revives != withdrawal.id
    return "withdrawn" if is_date_withdrawn or manifest.name in withdrawal.attempts else "published"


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
