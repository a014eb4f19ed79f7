"""Works out the log's history as its files now stand, reading only the new and changed ones.

Nothing here writes the ledger. The caller decides whether the result becomes the history.
"""

import datetime as dt
import posixpath
from collections import Counter
from dataclasses import dataclass

from evenhand.errors import InputError
from evenhand.ingest.archive.conversion import Converter
from evenhand.ingest.archive.copies import Copier
from evenhand.ingest.archive.duplicates import DuplicateRemover
from evenhand.ingest.archive.entries import Entry, Reason, base_of
from evenhand.ingest.archive.erasing import Eraser
from evenhand.ingest.archive.ledger import Ledger
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.files import Listing, day_in_name, path_covers, uncompressed_path
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.spark.tasks import Workers
from evenhand.storage import Location


@dataclass(frozen=True)
class Update:
    mapping: SourceSchema
    # Every copy that is worth storing, whether or not the settings leave it out.
    entries: list[Entry]
    # The copies that count: of the files that are there, and of rows that no longer are.
    present: list[Entry]
    kept: list[Entry]
    # The copies of this log that do not count, and those of an earlier `source.path`.
    left_out: list[Entry]
    other_logs: list[Entry]
    # What could not be read, and why. Such an entry has the parts of its last reading, if any.
    unreadable: list[tuple[Entry, str]]
    # How many fewer events changed settings have left, by file.
    losses: Counter[str]
    files_read: int

    def entries_after_a_night(self, now: dt.datetime) -> list[Entry]:
        """Returns `entries` with what was left out set aside, and without what has expired."""
        decided = {entry.copy_file: entry for entry in self.left_out}
        decided |= {entry.copy_file: entry.but(set_aside=None) for entry in self.kept}
        entries = (decided.get(entry.copy_file, entry) for entry in self.entries)
        return [e for e in entries if not (e.set_aside and e.set_aside.is_over(now))]


def update(
    source: SourceSettings,
    zone: str,
    listing: Listing,
    known: list[Entry],
    folder: Location,
    erased: ErasedUsers,
    now: dt.datetime,
    workers: Workers,
) -> Update:
    other_logs = [entry for entry in known if not belongs(entry, source, listing)]
    known = [entry for entry in known if belongs(entry, source, listing)]
    present, starts = Copier(listing, source, folder, now).present_files(known)
    # Erasing a user gives a copy another name, and leaves its fingerprint.
    was_present = {entry.fingerprint for entry in known if entry.status == "present"}
    is_present = {entry.copy_file for entry in present}
    # A file that has been compressed is still the same file.
    names = set(map(uncompressed_path, listing.stamps))

    def with_status(entry: Entry) -> Entry:
        is_overwritten = entry.status == "overwritten" or uncompressed_path(entry.path) in names
        return entry.but(status="overwritten" if is_overwritten else "gone", source=source.address)

    def reason_to_leave_out(entry: Entry) -> Reason | None:
        return entry.reason_to_leave_out(
            source, is_missing=uncompressed_path(entry.path) not in names
        )

    earlier = [
        with_status(entry) for entry in known if entry.size and entry.copy_file not in is_present
    ]
    if source.missing_files == "drop":
        # Removing a sensitive file must also rid the home of what only a trial has read of it.
        earlier = [e for e in earlier if e.reason != "tried" or uncompressed_path(e.path) in names]
    counting = [entry for entry in earlier if not reason_to_leave_out(entry)]
    if not (present or counting):
        raise InputError(f"There is no file at {source.address} (source.path).")
    mapping = infer_schema(source, zone, [e.file(folder) for e in oldest_first(counting + present)])
    eraser = Eraser(erased, [mapping], folder)
    converter = Converter(mapping, folder, now, workers)

    stored = {entry.fingerprint for entry in known}
    last_seen = {(entry.path, entry.copy_file) for entry in known if entry.status == "present"}
    arrivals = {entry.path for entry in present if (entry.path, entry.copy_file) not in last_seen}
    present = converter.converted(eraser.clear(present, workers.map))
    readable = [entry for entry in present if entry.copy_file not in converter.errors]
    # A file that has only grown holds all of its earlier copy, which need not be compared.
    outgrown = {starts.get(entry.path) for entry in readable}
    earlier = eraser.clear([e for e in earlier if e.copy_file not in outgrown], workers.map)
    just_changed = {entry.copy_file for entry in earlier if entry.fingerprint in was_present}
    # What was set aside on an earlier night is not read again.
    set_aside_before = {
        entry.copy_file for entry in earlier if reason_to_leave_out(entry)
    } - just_changed
    new = [entry for entry in readable if entry.path in arrivals]
    remover = DuplicateRemover(mapping, folder, now)
    earlier = remover.remove(
        converter.converted(earlier, set_aside_before), just_changed, new, workers
    )
    earlier, errors = converter.converted(earlier, set_aside_before), converter.errors
    # Users should not find rows in `rejected/` that they have mended.
    earlier = [e.without_rejected_files() if e.status == "overwritten" else e for e in earlier]

    kept = [entry for entry in earlier if not reason_to_leave_out(entry)]
    # The new copy of a file that cannot be read is not kept. The file is tried again next time.
    to_store = [e for e in present if e.copy_file not in errors or e.fingerprint in stored]
    return Update(
        mapping,
        entries=earlier + to_store + other_logs,
        present=readable,
        kept=[entry for entry in kept if entry.copy_file not in errors],
        left_out=[e.left_out(reason, now) for e in earlier if (reason := reason_to_leave_out(e))],
        other_logs=other_logs,
        unreadable=[(e, errors[e.copy_file]) for e in present + kept if e.copy_file in errors],
        losses=converter.losses,
        files_read=converter.files_read,
    )


def oldest_first(entries: list[Entry]) -> list[Entry]:
    """Orders copies for recognising the log, which then has the same result night after night."""
    return sorted(entries, key=lambda entry: day_in_name(entry.path) or dt.date.min)


def belongs(entry: Entry, source: SourceSettings, listing: Listing) -> bool:
    """Whether a copy is part of this log, rather than of one that was configured before."""
    if entry.source == source.address or entry.path in listing.stamps:
        return True
    return path_covers(source.address, entry.path) and not Location(entry.path).exists()


def entries_at(source: str, listing: Listing, ledger: Ledger, folder: Location) -> list[Entry]:
    """Returns the ledger's entries, with their new paths if `source` is the last night's log.

    That is so if the log moved along with the home, or if the new place has one of its files and
    the old place is not in use any more.
    """
    old, new = base_of(ledger.source or source), base_of(source)
    if old == new:
        return ledger.entries
    moved = [
        entry.moved(old, new, source) if entry.source == ledger.source else entry
        for entry in ledger.entries
    ]
    beside_home = posixpath.relpath(new, folder.address)
    if ledger.folder and posixpath.relpath(old, ledger.folder) == beside_home:
        return moved
    is_left = ledger.folder != folder.address or (
        Location(old).is_local and not Location(old).exists()
    )
    shares_a_file = any(e.size and listing.sizes.get(e.path) == e.size for e in moved)
    return moved if is_left and shares_a_file else ledger.entries
