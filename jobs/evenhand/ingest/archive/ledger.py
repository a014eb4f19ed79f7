"""The ledger, which lists the archive's copies of log files, and the folder that holds them.

ledger.json         an `ArchivedFile` for each copy
copies/NAME         the bytes of a log file, or an excerpt of them
copies/NAME.json    the copy's label (its entry as JSON), from which a lost ledger is rebuilt
copies/NAME.trial   marks a copy that only a trial has read
parts/, days/, rejected/   what was made from the copies; see `evenhand.ingest.parts`
"""

import datetime as dt
import fcntl
import fnmatch
import hashlib
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import Any, Literal

import pyarrow as pa
from pyarrow import fs
from pydantic import BaseModel, ConfigDict, Field, model_validator

from evenhand.errors import EvenhandError, InputError, error_reason
from evenhand.home import create_home
from evenhand.ingest.parts import Part, RowCounts
from evenhand.ingest.readers.files import File
from evenhand.ingest.readers.tabular_file import GZIP_MAGIC
from evenhand.ingest.settings import Format, SourceSettings
from evenhand.storage import Location

FORMAT = 3
LEDGER_FILE = "ledger.json"
CHUNK_BYTES = 4 << 20
# An object store has no lock, so a file that the ledger does not list may be one that another
# machine has just written. There it is deleted only at this age.
GRACE_PERIOD = dt.timedelta(days=1)
# Stands in for the folder of a file whose label was lost along with the ledger.
UNKNOWN_FOLDER = "/recovered"
_EXTENSION_BY_MAGIC = {GZIP_MAGIC: ".gz", b"BZh": ".bz2", b"\x28\xb5\x2f\xfd": ".zst"}

# Whether a copy is what its file holds now, or what a file held that is gone or was overwritten.
FileStatus = Literal["present", "gone", "overwritten"]


class DropReason(StrEnum):
    """Why a copy's events are dropped."""

    # Its file was overwritten, and `source.changed_files` is `replace`.
    FILE_REPLACED = "replaced"
    # Its file is gone, and `source.missing_files` is `drop`.
    FILE_MISSING = "missing"
    # `evenhand drop` named its file.
    BY_COMMAND = "dropped"
    # Only a trial read it, and its file changed before the next production run.
    TRIAL_ONLY = "tried"
    # Release 0.2 took the file's new content for a correction.
    LEGACY_CORRECTION = "guessed"


class SetAside(BaseModel):
    """Why and since when a copy's events are dropped, and how many they were."""

    reason: DropReason
    at: dt.datetime
    events: int

    @property
    def until(self) -> dt.datetime | None:
        """When the copy will be deleted, if ever."""
        if self.reason == DropReason.LEGACY_CORRECTION:
            return None
        # Deleting a file is how a user gets rid of a sensitive one, so its copy goes soon.
        return self.at + dt.timedelta(1 if self.reason == DropReason.FILE_MISSING else 30)


class ArchivedFile(BaseModel):
    """What the ledger records about one copy of a log file. An alias is a stored key."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # Where the file was last seen, and under which `source.path`.
    path: str
    source_path: str = Field(alias="source")
    # `stamp` (see `Listing`), `size` and `fingerprint` (the SHA-256 of the first `size` bytes)
    # describe the file as it was found. Its copy holds fewer rows once a user has been erased.
    stamp: str = ""
    size: int
    fingerprint: str
    # The copy's name within the archive's folder.
    copy_file: str
    status: FileStatus = "present"
    set_aside: SetAside | None = None
    # `evenhand restore` brought its rows back, which overrules the settings that dropped them.
    is_restored: bool = False
    # The file's last line was half written, and is not in the copy.
    is_unfinished: bool = False
    # Identifies the users who have been erased from the copy, and counts the rows that they had.
    erasure_marker: str = Field("", alias="cleared_of")
    erased_rows: int = 0
    # How the whole file was written, if the copy is an excerpt, whose rows may no longer show it.
    format: Format | None = None
    decimal: str | None = None
    # The `SourceSchema.key` that the parts were made with.
    schema_key: str | None = Field(None, alias="mapping")
    parts: list[Part] = Field(default_factory=list)
    # The file's rows before it last grew, so that the new rows can be validated by themselves.
    before_growing: RowCounts | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Reads the entries and labels of format 1, with a flag `rotated`, and 2, with a `fate`."""
        fate = "rotated" if stored.get("rotated") else stored.get("fate")
        if not fate:
            return stored
        reason = {"corrected": "guessed", "dropped": "missing"}.get(fate, "replaced")
        return stored | {
            "status": "gone" if fate in ("gone", "dropped") else "overwritten",
            "set_aside": stored.get("set_aside") and stored["set_aside"] | {"reason": reason},
            "is_restored": fate == "restored",
        }

    @property
    def name(self) -> str:
        """The file's path within the log, since partitions often hold files of the same name."""
        inner = self.path.removeprefix(f"{base_folder(self.source_path)}/")
        return posixpath.basename(inner) if inner == self.path else inner

    @property
    def total(self) -> RowCounts:
        return RowCounts.sum(part.total for part in self.parts)

    @property
    def events(self) -> int:
        """Its number of events. A dropped copy has no parts, and gives the count that it had."""
        return (
            self.set_aside.events if self.set_aside and not self.schema_key else self.total.events
        )

    @property
    def reason(self) -> DropReason | None:
        return self.set_aside.reason if self.set_aside else None

    @property
    def label_file(self) -> str:
        return f"{self.copy_file}.json"

    @property
    def label(self) -> str:
        """The entry as JSON, without what can be worked out again from the copy."""
        derived = {"stamp", "schema_key", "parts", "before_growing"}
        return self.model_dump_json(exclude=derived, exclude_defaults=True)

    def files(self) -> set[str]:
        """Returns the names of the copy and of the files that were made from it."""
        return {self.copy_file, *(name for part in self.parts for name in part.files())}

    def file(self, folder: Location) -> File:
        """Returns the copy, to be read under its file's name. `folder` is the archive's."""
        return File(self.path, folder / self.copy_file, self.format, self.decimal)

    def has_expired(self, now: dt.datetime) -> bool:
        """Whether the copy is dropped, and the time for restoring it is over."""
        return bool(self.set_aside and self.set_aside.until and self.set_aside.until <= now)

    def is_still_in_file(self) -> bool:
        """Whether the log file is there, and starts with all that was copied of it."""
        file = Location(self.path)
        return file.exists() and fingerprint(file, self.size) == self.fingerprint

    def reason_to_drop(self, settings: SourceSettings, is_missing: bool) -> DropReason | None:
        """Returns why these earlier rows of a file are dropped, or None if they count.

        `is_missing` says that the log has no file of this name any more.
        """
        if self.is_restored:
            return None
        if is_missing and settings.missing_files == "drop" and self.reason != DropReason.TRIAL_ONLY:
            return DropReason.FILE_MISSING
        if self.reason in (DropReason.FILE_MISSING, DropReason.BY_COMMAND, DropReason.TRIAL_ONLY):
            return self.reason
        if self.status == "overwritten" and settings.changed_files == "replace":
            return DropReason.FILE_REPLACED
        is_undecided = (
            self.reason == DropReason.LEGACY_CORRECTION and settings.changed_files == "auto"
        )
        return self.reason if is_undecided else None

    def but(self, **changes: Any) -> "ArchivedFile":
        """Returns this entry with those fields changed."""
        return self.model_copy(update=changes)

    def without_parts(self) -> "ArchivedFile":
        """Returns this entry without its parts, which are made again from the copy when needed."""
        return self.but(schema_key=None, parts=[], before_growing=None)

    def as_dropped(self, reason: DropReason, now: dt.datetime) -> "ArchivedFile":
        """Returns this entry dropped. A new reason restarts the time for restoring it."""
        since = self.set_aside.at if self.set_aside and self.reason == reason else now
        set_aside = SetAside(reason=reason, at=since, events=self.events)
        return self.without_parts().but(set_aside=set_aside, is_restored=False)


class TrialCache(BaseModel):
    """The entries as the last trial had them, for a run with the same settings and files."""

    key: str = ""
    entries: list[ArchivedFile] = Field(default_factory=list)


class Ledger(BaseModel):
    """The content of `ledger.json`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    # The `source.path` and the archive's own folder at the last production run. A later run
    # compares them with its own, to tell that the log or the home has moved.
    source_path: str | None = Field(None, alias="source")
    folder: str | None = None
    has_production_run: bool = Field(False, alias="has_had_a_night")
    # The log's copies, with a file's earlier copies before its later ones.
    entries: list[ArchivedFile] = Field(default_factory=list)
    trial: TrialCache = TrialCache()

    @staticmethod
    def read(folder: Location) -> "Ledger | None":
        """Reads the ledger in `folder`. Returns None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            document = (folder / LEDGER_FILE).read_json()
            if document["format"] > FORMAT:
                raise EvenhandError(
                    f"{folder / LEDGER_FILE} was written by a newer Evenhand; upgrade this one."
                )
            # Without this key, the defaults would make a damaged ledger look like an empty one.
            return Ledger.model_validate(document) if "entries" in document else None
        return None

    def files(self) -> set[str]:
        """Returns the names of all files that the entries or the trial's cache need."""
        of_entries = {name for entry in self.entries for name in (*entry.files(), entry.label_file)}
        return of_entries.union(
            self.trial_marks(), *(entry.files() for entry in self.trial.entries)
        )

    def trial_marks(self) -> set[str]:
        """Returns the empty files that keep a rebuilt ledger from adopting a trial's copies."""
        copies = {entry.copy_file for entry in self.trial.entries}
        return {f"{name}.trial" for name in copies - {entry.copy_file for entry in self.entries}}


class Archive:
    """The archive's folder and its ledger. Get one from `open_archive`, which holds the lock.

    Opening it repairs the ledger: copies that it does not list are adopted, entries whose copy
    was deleted are removed, and parts that were deleted are marked to be made again.
    """

    def __init__(self, folder: Location, source_path: str) -> None:
        self.folder = folder
        self._files_at_start = _list_files(folder)
        names = self._files_at_start.keys()
        stored_ledger = Ledger.read(folder)
        self.ledger = stored_ledger or Ledger()
        copies = {name for name in names if name.startswith("copies/") and "." not in name}
        # If the ledger is intact, a copy without a label is only the leftover of a failed ingest.
        adopted = sorted(
            name
            for name in copies - {entry.copy_file for entry in self.ledger.entries}
            if f"{name}.json" in names or not (stored_ledger or f"{name}.trial" in names)
        )
        self.was_rebuilt = not stored_ledger and bool(adopted)
        # The entries whose copies somebody has deleted.
        self.lost = [entry for entry in self.ledger.entries if entry.copy_file not in names]
        entries = [
            entry if entry.files() <= names else entry.without_parts()
            for entry in self.ledger.entries
            if entry.copy_file in names
        ] + [self._recover(name, source_path) for name in adopted]
        is_cache_whole = all(entry.files() <= names for entry in self.ledger.trial.entries)
        is_intact = entries == self.ledger.entries and is_cache_whole
        # Even an empty ledger is written, or a first ingest that was killed would look like a loss.
        if not (stored_ledger and is_intact and self.ledger.format == FORMAT):
            last_source = self.ledger.source_path or (entries[-1].source_path if entries else None)
            self._write(self._ledger_with(entries, source_path=last_source))

    def commit(self, entries: list[ArchivedFile], **changes: Any) -> None:
        """Replaces the ledger's `entries`, and sets its other fields to `changes`."""
        if (ledger := self._ledger_with(entries, **changes)) != self.ledger:
            self._write(ledger)

    def discard_trial(self, now: dt.datetime) -> None:
        """Empties the trial's cache, but keeps, as dropped, its copies that no file holds now."""
        marks = self.ledger.trial_marks()
        # The trial may have erased rows from these copies, by a user column that other runs do
        # not have. A made-up fingerprint keeps a later run from taking one for its file's copy.
        only_tried = [
            entry.as_dropped(DropReason.TRIAL_ONLY, now).but(
                status="gone", fingerprint=entry.copy_file
            )
            for entry in self.ledger.trial.entries
            if f"{entry.copy_file}.trial" in marks
            and (entry.status, entry.source_path) == ("present", self.ledger.source_path)
            and not entry.is_still_in_file()
        ]
        self.commit(self.ledger.entries + only_tried)

    def sweep_leftovers(self, in_use: Iterable[str], now: dt.datetime) -> None:
        """Like `sweep`, but only among the files that were there when the archive was opened."""
        self._delete_unneeded(self._files_at_start, self.ledger, in_use, now)

    def sweep(self, in_use: Iterable[str], now: dt.datetime | None) -> None:
        """Deletes the files that are neither in the ledger nor `in_use` by a run.

        Without `now`, there is no grace period on an object store either.
        """
        # A commit that failed half way may or may not have replaced the ledger, so read it again.
        if ledger := Ledger.read(self.folder):
            self._delete_unneeded(_list_files(self.folder), ledger, in_use, now)

    def _delete_unneeded(
        self,
        files: dict[str, fs.FileInfo],
        ledger: Ledger,
        in_use: Iterable[str],
        now: dt.datetime | None,
    ) -> None:
        for name in files.keys() - {LEDGER_FILE, *ledger.files(), *in_use}:
            is_labelled = name.endswith(".json") or f"{name}.json" in files
            # No run reads rejected rows, and users should not find any that they have corrected.
            has_grace = not (self.folder.is_local or name.startswith("rejected/"))
            if not (is_labelled or (has_grace and now and files[name].mtime >= now - GRACE_PERIOD)):
                (self.folder / name).delete()

    def _ledger_with(self, entries: list[ArchivedFile], **changes: Any) -> Ledger:
        # What a trial worked out from other entries is out of date.
        fields = {"format": FORMAT, "entries": entries, "trial": TrialCache()}
        return self.ledger.model_copy(update=fields | changes)

    def _write(self, ledger: Ledger) -> None:
        """Writes the labels, and then the ledger.

        A crash between the two leaves labelled copies, which the next ingest adopts.
        """
        before = {entry.copy_file: entry for entry in self.ledger.entries}
        for entry in ledger.entries:
            old = before.pop(entry.copy_file, None)
            lacks_label = entry.label_file not in self._files_at_start
            if lacks_label or not old or (old != entry and old.label != entry.label):
                (self.folder / entry.label_file).write_bytes(entry.label.encode())
        for entry in before.values():
            (self.folder / entry.label_file).delete()
        for name in ledger.trial_marks() - self._files_at_start.keys():
            (self.folder / name).write_bytes(b"")
        (self.folder / LEDGER_FILE).write_bytes(ledger.model_dump_json(exclude_none=True).encode())
        self.ledger = ledger

    def _recover(self, copy_file: str, source_path: str) -> ArchivedFile:
        """Returns an entry for a copy that the ledger lacks: from its label, or else its bytes."""
        with suppress(FileNotFoundError, ValueError, AttributeError):
            return ArchivedFile.model_validate_json(
                (self.folder / f"{copy_file}.json").read_bytes()
            )
        copy = self.folder / copy_file
        with open_file(copy) as stream:
            start, size = stream.read(4), stream.size()
        extensions = (
            text for magic, text in _EXTENSION_BY_MAGIC.items() if start.startswith(magic)
        )
        return ArchivedFile(
            path=f"{UNKNOWN_FOLDER}/{copy.name}{next(extensions, '')}",
            source_path=source_path,
            size=size,
            fingerprint=fingerprint(copy, size),
            copy_file=copy_file,
        )


def archive_folder(root: Location) -> Location:
    """Returns the archive's folder within `root`, the pipeline's folder."""
    return root / "ingest"


@contextmanager
def open_archive(root: Location, source_path: str) -> Iterator[Archive]:
    """Opens the archive of the pipeline in `root`, waiting for any process that has it open."""
    lock = create_home() / root.name / "ingest.lock"
    lock.parent.mkdir(exist_ok=True)
    with lock.open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield Archive(archive_folder(root), source_path)


def new_copy_name() -> str:
    return f"copies/{uuid.uuid4().hex}"


def base_folder(source_path: str) -> str:
    """Returns a `source.path` up to the first name that has a wildcard."""
    return re.sub(r"/[^/]*[*?].*", "", Location.of(source_path).address)


def matches_name(path: str, name: str) -> bool:
    """Whether `name` is the file's name, the end of its path, or a pattern for either."""
    pattern = posixpath.join("*", name.removeprefix("./").lstrip("/"))
    return path.endswith(pattern[1:]) or fnmatch.fnmatchcase(path, pattern)


def fingerprint(file: Location, size: int) -> str:
    """Returns the SHA-256 of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with open_file(file) as stream:
        for chunk in read_chunks(stream, size):
            digest.update(chunk)
    return digest.hexdigest()


def open_file(file: Location) -> pa.NativeFile:
    try:
        return file.file_system.open_input_file(file.path)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error_reason(error)}.") from None


def read_chunks(stream: pa.NativeFile, size: int) -> Iterator[bytes]:
    """Yields the stream's next `size` bytes, or as many as it has."""
    while size > 0 and (chunk := stream.read(min(size, CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk


def _list_files(folder: Location) -> dict[str, fs.FileInfo]:
    """Returns all files under `folder`, by their paths within it."""
    selector = fs.FileSelector(folder.path, recursive=True, allow_not_found=True)
    infos = folder.file_system.get_file_info(selector)
    return {info.path.removeprefix(f"{folder.path}/"): info for info in infos if info.is_file}
