"""Brings the archive up to date with the log's files, reading only the new and changed ones.

Every row that a file holds counts. A row that its file no longer holds goes on counting, unless a
setting or `evenhand drop` says otherwise. Equal rows are stored once.

Nothing here writes the ledger. The caller commits the result of a production run, and as a rule
only caches that of a trial.
"""

import datetime as dt
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from evenhand.errors import InputError
from evenhand.ingest.archive.conversion import Converter
from evenhand.ingest.archive.copies import Copier
from evenhand.ingest.archive.ledger import Archive, ArchivedFile, DropReason, base_folder
from evenhand.ingest.archive.row_removal import DuplicateRemover, Eraser
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.files import Listing, day_in_name, path_covers, uncompressed_path
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import SourceSettings
from evenhand.spark.tasks import Workers
from evenhand.storage import Location


@dataclass(frozen=True)
class ArchiveState:
    """The archive's copies, sorted by what they mean for a run."""

    schema: SourceSchema
    # Every copy that is worth storing, whether or not the settings drop it.
    entries: list[ArchivedFile]
    # The copies that count: of the files that are there, and of rows that no file holds any more.
    present: list[ArchivedFile]
    kept: list[ArchivedFile]
    # The copies that do not count: of this log, and of an earlier `source.path`.
    dropped: list[ArchivedFile]
    other_logs: list[ArchivedFile]
    # What could not be read, and why. Such an entry has the parts of its last reading, if any.
    unreadable: list[tuple[ArchivedFile, str]]
    # How many fewer events changed settings have left, by the file's name.
    losses: Counter[str]
    files_read: int

    def entries_after_production_run(self, now: dt.datetime) -> list[ArchivedFile]:
        """Returns `entries` with the drops recorded, and without what has expired."""
        decided = {entry.copy_file: entry for entry in self.dropped}
        decided |= {entry.copy_file: entry.but(set_aside=None) for entry in self.kept}
        entries = (decided.get(entry.copy_file, entry) for entry in self.entries)
        return [entry for entry in entries if not entry.has_expired(now)]


def update_archive(
    known: list[ArchivedFile],
    listing: Listing,
    settings: SourceSettings,
    zone: str,
    folder: Location,
    erased: ErasedUsers,
    now: dt.datetime,
    workers: Workers,
) -> ArchiveState:
    """Adds the files of the `listing` to the `known` entries of the archive in `folder`."""
    # 1. Copy the new and changed files. The other copies hold what files held earlier.
    known, other_logs = split_by_log(known, settings.address, listing)
    present, prefixes = Copier(listing, settings, folder, now).copy_files(known)
    # A file that has been compressed is still the same file.
    file_names = set(map(uncompressed_path, listing.stamps))
    earlier = _earlier_copies(known, present, file_names, settings)

    def why_dropped(entry: ArchivedFile) -> DropReason | None:
        return entry.reason_to_drop(settings, uncompressed_path(entry.path) not in file_names)

    # 2. Recognise the log from the copies that are not dropped.
    if not (in_use := [entry for entry in earlier if not why_dropped(entry)] + present):
        raise InputError(f"There is no file at {settings.address} (source.path).")
    schema = infer_schema(settings, zone, [entry.file(folder) for entry in oldest_first(in_use)])
    eraser = Eraser(erased, [schema], folder)
    converter = Converter(schema, folder, now, workers.spark)

    # 3. Erase users from the present files and convert those. Find the new files first, since
    # erasing renames their copies.
    last_seen = {(entry.path, entry.copy_file) for entry in known if entry.status == "present"}
    new_paths = {entry.path for entry in present if (entry.path, entry.copy_file) not in last_seen}
    present, errors = converter.convert(eraser.erase(present, workers.map)), converter.errors
    readable = [entry for entry in present if entry.copy_file not in errors]

    # 4. Do the same for the earlier copies, less the rows that a new file holds. A file that has
    # only grown holds all of its earlier copy, which therefore goes.
    outgrown = {prefixes.get(entry.path) for entry in readable}
    earlier = eraser.erase([old for old in earlier if old.copy_file not in outgrown], workers.map)
    new = [entry for entry in readable if entry.path in new_paths]
    earlier = _without_duplicates(earlier, new, known, why_dropped, converter, workers)

    kept = [entry for entry in earlier if not why_dropped(entry)]
    # The new copy of a file that cannot be read is not stored. The next run tries the file again.
    stored = {entry.fingerprint for entry in known}
    to_store = [
        entry for entry in present if entry.copy_file not in errors or entry.fingerprint in stored
    ]
    unreadable = [entry for entry in present + kept if entry.copy_file in errors]
    return ArchiveState(
        schema,
        entries=earlier + to_store + other_logs,
        present=readable,
        kept=[entry for entry in kept if entry.copy_file not in errors],
        dropped=[old.as_dropped(reason, now) for old in earlier if (reason := why_dropped(old))],
        other_logs=other_logs,
        unreadable=[(entry, errors[entry.copy_file]) for entry in unreadable],
        losses=converter.losses,
        files_read=converter.files_read,
    )


def _earlier_copies(
    known: list[ArchivedFile],
    present: list[ArchivedFile],
    file_names: set[str],
    settings: SourceSettings,
) -> list[ArchivedFile]:
    """Returns the known copies that are not what a file holds now, each with its status."""
    present_copies, earlier = {entry.copy_file for entry in present}, []
    for entry in (old for old in known if old.size and old.copy_file not in present_copies):
        is_missing = uncompressed_path(entry.path) not in file_names
        # Deleting a sensitive file must also rid the home of what only a trial has read of it.
        if (
            is_missing
            and settings.missing_files == "drop"
            and entry.reason == DropReason.TRIAL_ONLY
        ):
            continue
        status = "gone" if is_missing and entry.status != "overwritten" else "overwritten"
        earlier.append(entry.but(status=status, source_path=settings.address))
    return earlier


def _without_duplicates(
    earlier: list[ArchivedFile],
    new: list[ArchivedFile],
    known: list[ArchivedFile],
    why_dropped: Callable[[ArchivedFile], DropReason | None],
    converter: Converter,
    workers: Workers,
) -> list[ArchivedFile]:
    """Takes the rows that a `new` file holds out of the `earlier` copies, and converts the rest."""
    was_present = {entry.fingerprint for entry in known if entry.status == "present"}
    just_changed = {entry.copy_file for entry in earlier if entry.fingerprint in was_present}
    # What an earlier run has dropped is not read again.
    skipped = {entry.copy_file for entry in earlier if why_dropped(entry)} - just_changed
    remover = DuplicateRemover(converter.schema, converter.folder, converter.now)
    rest = remover.remove(converter.convert(earlier, skipped), just_changed, new, workers)
    return list(map(_without_mended_rejects, converter.convert(rest, skipped)))


def _without_mended_rejects(entry: ArchivedFile) -> ArchivedFile:
    """Drops the rejected rows of an overwritten file, since it may have been mended."""
    if entry.status != "overwritten":
        return entry
    parts = [part.model_copy(update={"rejected_file": None}) for part in entry.parts]
    return entry.but(parts=parts)


def oldest_first(entries: list[ArchivedFile]) -> list[ArchivedFile]:
    """Orders copies for recognising the log, which then has the same result night after night."""
    return sorted(entries, key=lambda entry: day_in_name(entry.path) or dt.date.min)


def split_by_log(
    entries: list[ArchivedFile], source_path: str, listing: Listing
) -> tuple[list[ArchivedFile], list[ArchivedFile]]:
    """Returns the entries of the log at `source_path`, and those of logs configured before it."""
    this_log: list[ArchivedFile] = []
    other_logs: list[ArchivedFile] = []
    for entry in entries:
        belongs = (
            entry.source_path == source_path
            or entry.path in listing.stamps
            or (path_covers(source_path, entry.path) and not Location(entry.path).exists())
        )
        (this_log if belongs else other_logs).append(entry)
    return this_log, other_logs


def entries_after_move(archive: Archive, source_path: str, listing: Listing) -> list[ArchivedFile]:
    """Returns the ledger's entries, with new paths if the log has moved to `source_path`.

    It has moved if it lies in the same place relative to the home as before; or if it has one of
    the old files, by name and size, and the old place is gone or the home has moved too.
    """
    ledger, folder = archive.ledger, archive.folder.address
    old, new = base_folder(ledger.source_path or source_path), base_folder(source_path)
    if old == new:
        return ledger.entries

    def at_new_place(entry: ArchivedFile) -> ArchivedFile:
        # A file that was restored from another log lies elsewhere, and keeps its path.
        path = re.sub(rf"^{re.escape(old)}(?=/|$)", lambda _: new, entry.path)
        return entry.but(path=path, source_path=source_path)

    moved = [
        at_new_place(each) if each.source_path == ledger.source_path else each
        for each in ledger.entries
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
