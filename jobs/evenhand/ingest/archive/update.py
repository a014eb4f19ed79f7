"""Brings the log's history up to date with its files, reading only the new and changed ones.

Every row that a file holds counts. A row that its file no longer holds goes on counting, unless a
setting or `evenhand drop` says otherwise. Equal rows are stored once.

Nothing here writes the ledger. The caller decides whether the result becomes the history, which
that of a trial does not.
"""

import datetime as dt
import posixpath
import re
from collections import Counter
from dataclasses import dataclass

from evenhand.errors import InputError
from evenhand.ingest.archive.conversion import Converter
from evenhand.ingest.archive.copies import Copier
from evenhand.ingest.archive.excerpts import DuplicateRemover, Eraser
from evenhand.ingest.archive.ledger import Archive, Entry, Reason, base_folder
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.files import Listing, day_in_name, path_covers, uncompressed_path
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.spark.tasks import Workers
from evenhand.storage import Location


@dataclass(frozen=True)
class History:
    """The archive's copies, sorted by what they mean for a run."""

    schema: SourceSchema
    # Every copy that is worth storing, whether or not the settings leave it out.
    entries: list[Entry]
    # The copies that count: of the files that are there, and of rows that no file holds any more.
    present: list[Entry]
    kept: list[Entry]
    # The copies that do not count: of this log, and of an earlier `source.path`.
    left_out: list[Entry]
    other_logs: list[Entry]
    # What could not be read, and why. Such an entry has the parts of its last reading, if any.
    unreadable: list[tuple[Entry, str]]
    # How many fewer events changed settings have left, by the file's name.
    losses: Counter[str]
    files_read: int

    def entries_after_a_night(self, now: dt.datetime) -> list[Entry]:
        """Returns `entries` with what was left out set aside, and without what has expired."""
        decided = {entry.copy_file: entry for entry in self.left_out}
        decided |= {entry.copy_file: entry.but(set_aside=None) for entry in self.kept}
        entries = (decided.get(entry.copy_file, entry) for entry in self.entries)
        return [entry for entry in entries if not entry.has_expired(now)]


def update_history(
    known: list[Entry],
    listing: Listing,
    settings: SourceSettings,
    zone: str,
    folder: Location,
    erased: ErasedUsers,
    now: dt.datetime,
    workers: Workers,
) -> History:
    """Adds the files of the `listing` to the `known` entries of the archive in `folder`."""
    known, other_logs = split_by_log(known, settings.address, listing)
    # A file that has been compressed is still the same file.
    file_names = set(map(uncompressed_path, listing.stamps))

    def is_missing(entry: Entry) -> bool:
        return uncompressed_path(entry.path) not in file_names

    def why_left_out(entry: Entry) -> Reason | None:
        return entry.reason_to_leave_out(settings, is_missing(entry))

    # Copy the new and changed files. All other copies hold what files held earlier.
    present, prefixes = Copier(listing, settings, folder, now).copy_files(known)
    present_copies = {entry.copy_file for entry in present}
    earlier = [
        entry.but(
            status="gone" if is_missing(entry) and entry.status != "overwritten" else "overwritten",
            source=settings.address,
        )
        for entry in known
        if entry.size and entry.copy_file not in present_copies
    ]
    if settings.missing_files == "drop":
        # Deleting a sensitive file must also rid the home of what only a trial has read of it.
        earlier = [entry for entry in earlier if entry.reason != "tried" or not is_missing(entry)]

    # Recognise the log from the copies that count.
    counting = [entry for entry in earlier if not why_left_out(entry)] + present
    if not counting:
        raise InputError(f"There is no file at {settings.address} (source.path).")
    schema = infer_schema(settings, zone, [entry.file(folder) for entry in oldest_first(counting)])

    # Erase users from the present files, and convert those. Erasing gives a copy another name and
    # keeps its fingerprint, so what needs the names is noted first.
    last_seen = {(entry.path, entry.copy_file) for entry in known if entry.status == "present"}
    new_paths = {entry.path for entry in present if (entry.path, entry.copy_file) not in last_seen}
    eraser = Eraser(erased, [schema], folder)
    converter = Converter(schema, folder, now, workers.spark)
    present, errors = converter.convert(eraser.erase(present, workers.map)), converter.errors
    readable = [entry for entry in present if entry.copy_file not in errors]

    # Do the same for the earlier copies. A file that has only grown holds all of its earlier copy,
    # which therefore goes. What was set aside on an earlier night is not read again.
    outgrown = {prefixes.get(entry.path) for entry in readable}
    earlier = eraser.erase([old for old in earlier if old.copy_file not in outgrown], workers.map)
    was_present = {entry.fingerprint for entry in known if entry.status == "present"}
    just_changed = {entry.copy_file for entry in earlier if entry.fingerprint in was_present}
    skipped = {entry.copy_file for entry in earlier if why_left_out(entry)} - just_changed
    earlier = converter.convert(earlier, skipped)

    # Take the rows that a new file holds out of the earlier copies, and convert what is left.
    new = [entry for entry in readable if entry.path in new_paths]
    earlier = DuplicateRemover(schema, folder, now).remove(earlier, just_changed, new, workers)
    earlier = list(map(_without_mended_rejects, converter.convert(earlier, skipped)))

    kept = [entry for entry in earlier if not why_left_out(entry)]
    # The new copy of a file that cannot be read is not stored. The next run tries the file again.
    stored = {entry.fingerprint for entry in known}
    to_store = [
        each for each in present if each.copy_file not in errors or each.fingerprint in stored
    ]
    return History(
        schema,
        entries=earlier + to_store + other_logs,
        present=readable,
        kept=[entry for entry in kept if entry.copy_file not in errors],
        left_out=[old.left_out(reason, now) for old in earlier if (reason := why_left_out(old))],
        other_logs=other_logs,
        unreadable=[
            (entry, errors[entry.copy_file])
            for entry in present + kept
            if entry.copy_file in errors
        ],
        losses=converter.losses,
        files_read=converter.files_read,
    )


def _without_mended_rejects(entry: Entry) -> Entry:
    """Drops the rejected rows of an overwritten file, since it may have been mended."""
    if entry.status != "overwritten":
        return entry
    parts = [part.model_copy(update={"rejected_file": None}) for part in entry.parts]
    return entry.but(parts=parts)


def oldest_first(entries: list[Entry]) -> list[Entry]:
    """Orders copies for recognising the log, which then has the same result night after night."""
    return sorted(entries, key=lambda entry: day_in_name(entry.path) or dt.date.min)


def split_by_log(
    entries: list[Entry], source_path: str, listing: Listing
) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries of the log at `source_path`, and those of logs configured before it."""
    this_log: list[Entry] = []
    other_logs: list[Entry] = []
    for entry in entries:
        belongs = (
            entry.source == source_path
            or entry.path in listing.stamps
            or (path_covers(source_path, entry.path) and not Location(entry.path).exists())
        )
        (this_log if belongs else other_logs).append(entry)
    return this_log, other_logs


def entries_after_move(archive: Archive, source_path: str, listing: Listing) -> list[Entry]:
    """Returns the ledger's entries, with new paths if the log has moved to `source_path`.

    It has moved if it lies in the same place relative to the home as before; or if it has one of
    the old files, by name and size, and the old place is gone or the home has moved too.
    """
    ledger, folder = archive.ledger, archive.folder.address
    old, new = base_folder(ledger.source or source_path), base_folder(source_path)
    if old == new:
        return ledger.entries

    def at_new_place(entry: Entry) -> Entry:
        # A file that was restored from another log lies elsewhere, and keeps its path.
        path = re.sub(rf"^{re.escape(old)}(?=/|$)", lambda _: new, entry.path)
        return entry.but(path=path, source=source_path)

    moved = [
        at_new_place(each) if each.source == ledger.source else each for each in ledger.entries
    ]
    if ledger.folder and posixpath.relpath(old, ledger.folder) == posixpath.relpath(new, folder):
        return moved
    is_abandoned = ledger.folder != folder or (
        Location(old).is_local and not Location(old).exists()
    )
    shares_a_file = any(
        entry.size and listing.sizes.get(entry.path) == entry.size for entry in moved
    )
    return moved if is_abandoned and shares_a_file else ledger.entries
