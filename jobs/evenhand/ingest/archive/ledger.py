"""The list of all copies of log files, and of the parts made from them.

A copy is what lets a changed mapping or filter take effect after its file has been rotated away.
Each has a label beside it, from which a lost ledger is rebuilt.
"""

import datetime as dt
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pyarrow import fs
from pydantic import BaseModel, Field

from evenhand.errors import EvenhandError
from evenhand.ingest.archive.copies import fingerprint, is_still_in_file
from evenhand.ingest.archive.entries import Entry
from evenhand.storage import Location

FORMAT = 3
FILE = "ledger.json"
# An object store has no lock, so until then an unknown file may be another machine's work in hand.
GRACE = dt.timedelta(days=1)
# In place of the path of a copy whose label was lost with the ledger.
UNKNOWN_FOLDER = "/recovered"
_ENDINGS = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"\x28\xb5\x2f\xfd": ".zst"}

# The files in the ingest folder, by their names within it.
Stored = dict[str, fs.FileInfo]


class TrialCache(BaseModel):
    """The entries as the last trial had them, for a run with the same settings and files."""

    key: str = ""
    entries: list[Entry] = Field(default_factory=list)


class Ledger(BaseModel):
    format: int = FORMAT
    # The `source.path` and the ledger's own folder at the last ingest, which show a move.
    source: str | None = None
    folder: str | None = None
    has_had_a_night: bool = False
    # The log's history, with a file's earlier copies before its later ones.
    entries: list[Entry] = Field(default_factory=list)
    trial: TrialCache = TrialCache()

    @staticmethod
    def read(folder: Location) -> "Ledger | None":
        """Reads the ledger in `folder`. Returns None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            document = (folder / FILE).read_json()
            if document["format"] > FORMAT:
                raise EvenhandError(
                    f"{folder / FILE} was written by a newer Evenhand; upgrade this one."
                )
            return Ledger.model_validate({"entries": document["entries"]} | document)
        return None

    def files(self) -> set[str]:
        history = {name for entry in self.entries for name in (*entry.files(), entry.label_file)}
        return history.union(self.trial_marks(), *(entry.files() for entry in self.trial.entries))

    def trial_marks(self) -> set[str]:
        """The empty files that keep a rebuilt ledger from taking in what only a trial has read."""
        copies = {entry.copy_file for entry in self.trial.entries}
        return {f"{name}.trial" for name in copies - {entry.copy_file for entry in self.entries}}


class Archive:
    """The ingest folder. Open it only while holding the pipeline's ingest lock."""

    def __init__(self, folder: Location, source: str) -> None:
        self.folder = folder
        self._stored = _stored_files(folder)
        stored = self._stored.keys()
        written = Ledger.read(folder)
        self.ledger = written or Ledger()
        named = {entry.copy_file for entry in self.ledger.entries}
        copies = {n for n in stored if n.startswith("copies/") and "." not in n}
        # With a sound ledger, a copy without a label is the leftover of a failed ingest.
        strays = sorted(
            name
            for name in copies - named
            if f"{name}.json" in stored or not (written or f"{name}.trial" in stored)
        )
        self.was_rebuilt = not written and bool(strays)
        self.lost = [entry for entry in self.ledger.entries if entry.copy_file not in stored]
        entries = [
            entry if entry.files() <= stored else entry.unread()
            for entry in self.ledger.entries
            if entry.copy_file in stored
        ] + [_recovered(name, folder, source) for name in strays]
        is_cache_whole = all(entry.files() <= stored for entry in self.ledger.trial.entries)
        is_sound = entries == self.ledger.entries and is_cache_whole
        # Even an empty ledger is written, or a first ingest that was killed would look like a loss.
        if not (written and is_sound and self.ledger.format == FORMAT):
            last_source = self.ledger.source or (entries[-1].source if entries else None)
            self._write(self._with(entries, source=last_source))

    def commit(self, entries: list[Entry], **changes: Any) -> None:
        """Makes `entries` the history, and `changes` the ledger's other fields."""
        if (ledger := self._with(entries, **changes)) != self.ledger:
            self._write(ledger)

    def _with(self, entries: list[Entry], **changes: Any) -> Ledger:
        # What a trial worked out from another history is out of date.
        fields = {"format": FORMAT, "entries": entries, "trial": TrialCache()}
        return self.ledger.model_copy(update=fields | changes)

    def discard_trial(self, now: dt.datetime) -> None:
        """Empties the trial's cache, but sets aside its copies that no file holds any more."""
        marks = self.ledger.trial_marks()
        # They get a fingerprint that no file has, as the trial may have erased rows by its mapping.
        only_tried = [
            entry.left_out("tried", now).but(status="gone", fingerprint=entry.copy_file)
            for entry in self.ledger.trial.entries
            if f"{entry.copy_file}.trial" in marks
            and (entry.status, entry.source) == ("present", self.ledger.source)
            and not is_still_in_file(entry)
        ]
        self.commit(self.ledger.entries + only_tried)

    def sweep_leftovers(self, pinned: Iterable[str], now: dt.datetime) -> None:
        """Deletes what the folder held when it was opened, and neither ledger nor run needs."""
        self._delete_unneeded(self._stored, self.ledger, pinned, now)

    def sweep(self, pinned: Iterable[str], now: dt.datetime | None) -> None:
        """Deletes what neither the ledger nor a run needs. Without `now`, nothing gets a grace."""
        # Read again, since a commit that failed half way may or may not have happened.
        if ledger := Ledger.read(self.folder):
            self._delete_unneeded(_stored_files(self.folder), ledger, pinned, now)

    def _delete_unneeded(
        self, stored: Stored, ledger: Ledger, pinned: Iterable[str], now: dt.datetime | None
    ) -> None:
        for name in stored.keys() - {FILE, *ledger.files(), *pinned}:
            is_labelled = name.endswith(".json") or f"{name}.json" in stored
            # No run reads these, and users should not find rows there that they have corrected.
            is_urgent = self.folder.is_local or name.startswith("rejected/")
            if not is_labelled and (is_urgent or now is None or stored[name].mtime < now - GRACE):
                (self.folder / name).delete()

    def _write(self, ledger: Ledger) -> None:
        """Writes the labels, and then the ledger.

        A crash between the two leaves labelled copies, which the next ingest takes in.
        """
        before = {entry.copy_file: entry for entry in self.ledger.entries}
        for entry in ledger.entries:
            old = before.pop(entry.copy_file, None)
            is_missing = entry.label_file not in self._stored
            if is_missing or not old or (old != entry and old.label != entry.label):
                (self.folder / entry.label_file).write_bytes(entry.label.encode())
        for entry in before.values():
            (self.folder / entry.label_file).delete()
        for name in ledger.trial_marks() - self._stored.keys():
            (self.folder / name).write_bytes(b"")
        (self.folder / FILE).write_bytes(ledger.model_dump_json(exclude_none=True).encode())
        self.ledger = ledger


def _recovered(copy_file: str, folder: Location, source: str) -> Entry:
    """The entry of a copy that the ledger does not name."""
    with suppress(FileNotFoundError, ValueError, AttributeError):
        return Entry.model_validate_json((folder / f"{copy_file}.json").read_bytes())
    copy = folder / copy_file
    with copy.file_system.open_input_file(copy.path) as stream:
        start, size = stream.read(4), stream.size()
    ending = next((ending for magic, ending in _ENDINGS.items() if start.startswith(magic)), "")
    return Entry(
        path=f"{UNKNOWN_FOLDER}/{copy.name}{ending}",
        source=source,
        size=size,
        fingerprint=fingerprint(copy, size),
        copy_file=copy_file,
    )


def _stored_files(folder: Location) -> Stored:
    selector = fs.FileSelector(folder.path, recursive=True, allow_not_found=True)
    found, prefix = folder.file_system.get_file_info(selector), f"{folder.path}/"
    return {info.path.removeprefix(prefix): info for info in found if info.is_file}
