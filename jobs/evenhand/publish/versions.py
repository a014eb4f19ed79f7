"""A pipeline's versions, and which of them is live.

Each run ends in a version: a folder that never changes once its manifest is written. The live
version is the newest attempt of the newest date that is no trial, passed the gate and was not
rolled back. That is worked out from the folders each time, so runs that overlap need no lock.
"""

import datetime as dt
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field

from evenhand.config.pipeline import Pipeline
from evenhand.errors import InputError
from evenhand.home import pipeline_folder
from evenhand.metrics.list_stats import LAST_STEP, exposure_sentence, metric_of
from evenhand.publish.files import VersionFiles
from evenhand.publish.manifest import Attempt, Manifest, StoredDocument, Withdrawal
from evenhand.publish.safe_text import redact
from evenhand.publish.stored_config import changed_settings, list_affecting_settings
from evenhand.storage import Location

State = Literal["published", "withdrawn", "refused", "trial"]
MAX_REASON_CHARACTERS = 500


class Action(StoredDocument):
    """Something that an operator did to a version. Each is a file, so writers need no lock."""

    REMEDY = "restore or delete it"

    kind: Literal["run", "force", "rollback", "deliver"]
    # The date of the version.
    date: dt.date
    by: str | None
    reason: str | None
    at: dt.datetime = Field(default_factory=lambda: dt.datetime.now(dt.UTC))

    @property
    def sentence(self) -> str:
        verb = {
            "run": "run",
            "force": "forced",
            "rollback": "rolled back",
            "deliver": "delivered again",
        }[self.kind]
        who = f" by {self.by}" if self.by else ""
        why = f": “{self.reason}”" if self.reason else ", with no reason given."
        return f"{self.date} was {verb}{who} at {format_utc(self.at)}{why}"

    def record(self, files: VersionFiles) -> None:
        self.write(files.actions / f"{self.at:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.json")


@dataclass(frozen=True)
class Version:
    """A finished attempt: its files, its manifest, and what has become of it."""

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
        """Returns its actions, oldest first. Its run is one if it was forced or had a reason."""
        files = (file for file in self.files.actions.children() if file.name.endswith(".json"))
        actions = sorted(filter(None, map(Action.read, files)), key=lambda action: action.at)
        manifest = self.manifest
        if not (manifest.force or manifest.reason):
            return actions
        was_forced = manifest.force and state_of(manifest) == "published"
        run = Action(
            kind="force" if was_forced else "run",
            date=manifest.date,
            by=manifest.by,
            reason=manifest.reason,
            at=manifest.written,
        )
        return [run, *actions]

    def has_same_lists(self, other: "Version") -> bool:
        """Whether the same settings gave the same lists."""
        changed = list_affecting_settings(
            changed_settings(other.manifest.config, self.manifest.config)
        )
        return not changed and self.files.digest() == other.files.digest()


@dataclass(frozen=True)
class VersionStore:
    """The versions under `root`, a pipeline's folder. Everything is listed newest first."""

    root: Location

    @staticmethod
    def of(pipeline: Pipeline) -> "VersionStore":
        return VersionStore(pipeline_folder(pipeline.name))

    # Listing

    def files(self, attempt: Attempt) -> VersionFiles:
        return VersionFiles(self._date_folder(attempt.date) / attempt.name)

    def dates(self) -> list[dt.date]:
        names = (folder.name for folder in reversed((self.root / "versions").children()))
        return [dt.date.fromisoformat(n) for n in names if re.fullmatch(r"\d{4}-\d\d-\d\d", n)]

    def folders(self, date: dt.date) -> list[VersionFiles]:
        """Returns the folder of each attempt at `date`, in no order and whatever it holds."""
        entries = self._date_folder(date).children()
        return [VersionFiles(entry) for entry in entries if entry.name[0].isdigit()]

    def attempts(self, date: dt.date) -> list[Attempt]:
        """Returns a date's attempts, finished or not."""
        attempts = filter(None, (Attempt.read(files.attempt) for files in self.folders(date)))
        return sorted(attempts, key=lambda attempt: attempt.started, reverse=True)

    def versions(self, date: dt.date) -> list[Version]:
        """Returns a date's versions. Their start orders them, as a later one read newer data."""
        withdrawal = self.withdrawal(date)
        versions = [
            Version(files, manifest, state_of(manifest, withdrawal))
            for files in self.folders(date)
            if (manifest := Manifest.read(files.manifest))
        ]
        return sorted(versions, key=lambda version: version.manifest.started, reverse=True)

    def all_versions(self) -> Iterator[Version]:
        return (version for date in self.dates() for version in self.versions(date))

    def find(self, date: dt.date, name: str) -> Version | None:
        return next((version for version in self.versions(date) if version.name == name), None)

    # What is live

    def live(self) -> Version | None:
        return next(self.published(), None)

    def published(self, before: dt.date = dt.date.max) -> Iterator[Version]:
        """Yields the published version of each date that has one, reading each as it is needed."""
        return filter(None, (self.published_for(date) for date in self.dates() if date < before))

    def published_for(self, date: dt.date) -> Version | None:
        """Returns the version that holds the date's lists: its newest published one."""
        return next((v for v in self.versions(date) if v.state == "published"), None)

    def require_published(self, date: dt.date | None = None) -> Version:
        """Returns the published version of `date`, or else the live one, or raises."""
        if version := self.published_for(date) if date else self.live():
            return version
        when = f" for {date}" if date else ""
        advice = "`evenhand versions` says why" if self.dates() else "`evenhand run` makes them"
        raise InputError(f"{self.root} has no published lists{when}; {advice}.")

    def predecessors(self, date: dt.date) -> list[Version]:
        """Returns the published version of `date` and that of the previous date, if they exist."""
        same_date, previous = self.published_for(date), next(self.published(before=date), None)
        return [version for version in (same_date, previous) if version]

    def states(self, date: dt.date) -> dict[str, str]:
        """Returns each version's state as users see it, by name.

        For them, a published version may also be `live`, or `replaced` by a later attempt.
        """
        versions = self.versions(date)
        states = {v.name: "replaced" if v.state == "published" else v.state for v in versions}
        if published := next((v for v in versions if v.state == "published"), None):
            states[published.name] = "live" if published == self.live() else "published"
        return dict(states)

    # Rollbacks

    def withdraw_live(self) -> Version:
        """Withdraws the live version, and returns it.

        The date's last attempt with other lists becomes live. If there is none, the whole date is
        withdrawn, even an attempt that has yet to finish, and the date before becomes live.
        """
        live, now = self.require_published(), dt.datetime.now(dt.UTC)
        _, *replaced = (v for v in self.versions(live.date) if v.state == "published")
        duplicates = list(takewhile(live.has_same_lists, replaced))
        withdrawal = self.withdrawal(live.date) or Withdrawal(at=now)
        withdrawal.at, withdrawal.last_withdrawn, withdrawal.is_synced = now, live.name, False
        if len(duplicates) < len(replaced):
            withdrawal.attempts += [version.name for version in (live, *duplicates)]
        elif next(self.published(before=live.date), None):
            withdrawal.whole_date_id = uuid.uuid4().hex
        else:
            raise InputError(
                f"Nothing was published before {live.date}, so it cannot be rolled back."
            )
        withdrawal.write(self._withdrawal_file(live.date))
        return live

    def withdrawal(self, date: dt.date) -> Withdrawal | None:
        return Withdrawal.read(self._withdrawal_file(date))

    def withdrawals(self) -> dict[dt.date, Withdrawal]:
        return {date: withdrawal for date in self.dates() if (withdrawal := self.withdrawal(date))}

    # Whether MLflow and the delivery target are up to date

    def mark_sync_pending(self) -> None:
        self._sync_marker.write_bytes(b"")

    def is_sync_pending(self) -> bool:
        """Whether a run published, and stopped before it had synced MLflow and the target."""
        return self._sync_marker.exists()

    def unsynced_rollbacks(self) -> list[dt.date]:
        """Returns the dates with withdrawn lists that MLflow or the target may still hold."""
        return [date for date, withdrawal in self.withdrawals().items() if not withdrawal.is_synced]

    def mark_synced(self, rollbacks: list[dt.date]) -> None:
        """Records a finished sync. `rollbacks` are those that were unsynced when it began."""
        for date in rollbacks:
            if withdrawal := self.withdrawal(date):
                withdrawal.is_synced = True
                withdrawal.write(self._withdrawal_file(date))
        self._sync_marker.delete()

    @property
    def _sync_marker(self) -> Location:
        return self.root / "copies-behind"

    def _date_folder(self, date: dt.date) -> Location:
        return self.root / "versions" / date.isoformat()

    def _withdrawal_file(self, date: dt.date) -> Location:
        return self._date_folder(date) / "withdrawn.json"


def state_of(manifest: Manifest, withdrawal: Withdrawal | None = None) -> State:
    """Returns a version's state, given what rollbacks have withdrawn of its date."""
    if not manifest.publish:
        return "trial"
    if not manifest.gate.passed:
        return "refused"
    if withdrawal is None:
        return "published"
    is_date_withdrawn = (
        withdrawal.whole_date_id and manifest.gate.overrides_withdrawal != withdrawal.whole_date_id
    )
    return "withdrawn" if is_date_withdrawn or manifest.name in withdrawal.attempts else "published"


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


def what_is_live(store: VersionStore) -> list[str]:
    """Returns sentences on the live lists. The first says which they are, and since when."""
    live = store.live()
    if live is None:
        return ["Nothing is live."]
    rollback_times = (withdrawal.at for withdrawal in store.withdrawals().values())
    since = max([live.manifest.written, *rollback_times])
    sentences = [
        f"{live.date} is live, as version {live.name}, since {format_utc(since)}.",
        exposure_sentence(live.manifest.exposure),
    ]
    return list(filter(None, sentences))


def what_was_live(store: VersionStore) -> str:
    """Says what is live in a dated sentence that stays true, for text that is stored."""
    live = store.live()
    state = f"{live.date} stayed live" if live else "nothing was live"
    return f"As of {format_utc(dt.datetime.now(dt.UTC))}, {state}."


def unfinished_sync_warning(store: VersionStore) -> str | None:
    """Returns a warning if a run or a rollback has not yet updated MLflow and the target."""
    if not (store.is_sync_pending() or store.unsynced_rollbacks()):
        return None
    return (
        "The last run or rollback has not finished updating MLflow and any delivery target. "
        "If it is no longer running, `evenhand deliver` does that."
    )


def version_rows(store: VersionStore) -> Iterator[dict[str, Any]]:
    """Yields each version as `evenhand versions --json` prints it, newest first."""
    for date in store.dates():
        versions, states = store.versions(date), store.states(date)
        # Retention may remove a version between the two listings.
        yield from (_version_row(v, states[v.name]) for v in versions if v.name in states)


def _version_row(version: Version, state: str) -> dict[str, Any]:
    manifest = version.manifest
    return {
        "date": str(version.date),
        "version": version.name,
        "state": state,
        "written": manifest.written.isoformat(timespec="seconds"),
        "forced": manifest.force,
        "by": manifest.by,
        "reason": manifest.reason,
        "actions": [
            action.model_dump(mode="json", include={"kind", "by", "reason", "at"})
            | {"sentence": action.sentence}
            for action in version.actions()
        ],
        "events": manifest.counts.get("events", 0),
        "users_served": manifest.counts.get("users_served", 0),
        "exposure": manifest.exposure,
        "ndcg": metric_of(manifest.metrics, LAST_STEP, "ndcg"),
        "reasons": manifest.gate.reasons,
        "lists": str(version.files.lists),
        "mlflow_run": manifest.mlflow_run,
    }
