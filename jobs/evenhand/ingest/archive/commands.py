"""What `evenhand drop`, `restore` and `forget` do to the archive between runs.

Each function takes `root`, the pipeline's folder, and `settings`, the pipeline's `source`.
"""

import datetime as dt
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from evenhand.errors import EvenhandError, InputError
from evenhand.home import evenhand_home
from evenhand.ingest.archive.ledger import (
    Archive,
    ArchivedFile,
    DropReason,
    archive_folder,
    matches_name,
    open_archive,
)
from evenhand.ingest.archive.row_removal import Eraser
from evenhand.ingest.archive.update import entries_after_move, oldest_first, split_by_log
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.files import list_files
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import EventColumns, SourceSettings
from evenhand.storage import Location


def drop(
    root: Location,
    settings: SourceSettings,
    names: Sequence[str],
    only_last: bool = False,
    only_restored: bool = False,
) -> list[ArchivedFile]:
    """Drops the rows that some files no longer hold, and returns the entries with them.

    Args:
        names: Files, by name, by the end of their path or by a pattern. An earlier `source.path`
            stands for all of that log.
        only_last: Drop only the rows that each file's last change took out.
        only_restored: Drop only rows that were restored.
    """
    with _open_log(root, settings) as (archive, this_log, other_logs):
        dropped: list[ArchivedFile] = []
        for name in names:
            entries = [entry for entry in other_logs if entry.source_path == name] or [
                entry
                for entry in _named(this_log, name)
                if entry.reason != DropReason.TRIAL_ONLY
                # The file may have changed since the last run.
                and (entry.status != "present" or not entry.is_still_in_file())
            ]
            entries = [entry for entry in entries if entry.is_restored or not only_restored]
            if not entries:
                raise InputError(
                    f"No rows of {name} were restored."
                    if only_restored
                    else f"No earlier rows of {name} are kept. Rows that a file still holds "
                    "always count, so mend or delete the file first."
                )
            dropped += {entry.path: entry for entry in entries}.values() if only_last else entries
        now = dt.datetime.now(dt.UTC)
        return _commit(archive, [entry.as_dropped(DropReason.BY_COMMAND, now) for entry in dropped])


def restore(root: Location, settings: SourceSettings, names: Sequence[str]) -> list[ArchivedFile]:
    """Lets the dropped rows of some files count again, and returns their entries.

    Each of the `names` stands for the first of these that it matches: an earlier `source.path`,
    files whose rows are dropped, files that only a trial has read, or files of an earlier log.
    """
    with _open_log(root, settings) as (archive, this_log, other_logs):
        set_aside = [
            entry for entry in this_log if entry.reason not in (None, DropReason.TRIAL_ONLY)
        ]
        tried = [entry for entry in this_log if entry.reason == DropReason.TRIAL_ONLY]
        restored = []
        for name in names:
            whole_log = [entry for entry in other_logs if entry.source_path == name]
            choices = [[entry for entry in whole_log if not entry.set_aside], whole_log]
            choices += [_named(entries, name) for entries in (set_aside, tried, other_logs)]
            if not any(choices):
                raise InputError(
                    f"No earlier copy of {name} is set aside; `evenhand restore CONFIG` lists "
                    "those that are."
                )
            restored += next(filter(None, choices))
        changes = {"set_aside": None, "is_restored": True, "source_path": settings.address}
        _commit(archive, [entry.but(**changes) for entry in restored])
    return restored


def restorable(root: Location, settings: SourceSettings) -> list[ArchivedFile]:
    """Returns the entries that are dropped, and not yet deleted."""
    if not archive_folder(root).exists():
        return []
    with open_archive(root, settings.address) as archive:
        return [entry for entry in archive.ledger.entries if entry.set_aside]


@contextmanager
def _open_log(
    root: Location, settings: SourceSettings
) -> Iterator[tuple[Archive, list[ArchivedFile], list[ArchivedFile]]]:
    """Yields the archive, this log's entries with their present paths, and those of other logs."""
    if settings.is_table or not archive_folder(root).exists():
        raise InputError(f"{evenhand_home()} holds no log files of {root.name}.")
    listing = list_files(settings.address, [evenhand_home()])
    with open_archive(root, settings.address) as archive:
        archive.discard_trial(dt.datetime.now(dt.UTC))
        entries = entries_after_move(archive, settings.address, listing)
        yield archive, *split_by_log(entries, settings.address, listing)


def _named(entries: list[ArchivedFile], name: str) -> list[ArchivedFile]:
    return [entry for entry in entries if matches_name(entry.path, name)]


def _commit(archive: Archive, changed: list[ArchivedFile]) -> list[ArchivedFile]:
    by_copy = {entry.copy_file: entry for entry in changed}
    archive.commit([by_copy.get(entry.copy_file, entry) for entry in archive.ledger.entries])
    return list(by_copy.values())


def erase_from_archive(
    root: Location, settings: SourceSettings, zone: str, erased: ErasedUsers
) -> dict[str, int]:
    """Removes the erased users from every copy, and returns how many rows went, as `{"row": n}`.

    The parts of a file that held any are deleted, and the next run makes them again.

    Raises:
        EvenhandError: A copy cannot be read, and so may still hold those users.
    """
    if not archive_folder(root).exists():
        return {}
    with open_archive(root, settings.address) as archive:
        before = archive.ledger.entries
        eraser = Eraser(erased, list(_schemas_to_try(archive, settings, zone)), archive.folder)
        with ThreadPoolExecutor(4) as pool:
            after = eraser.erase(before, pool.map)
        archive.commit(after)
        archive.sweep(in_use=(), now=None)
    if unreadable := [entry for entry in after if eraser.is_due(entry)]:
        raise EvenhandError(
            f"The copy of {unreadable[0].path} cannot be read with this pipeline's settings, so "
            "it may still hold those users. Run this again with the settings that read it, or "
            f"delete {archive.folder / unreadable[0].copy_file}."
        )
    pairs = zip(before, after, strict=True)
    return {"row": sum(new.erased_rows - old.erased_rows for old, new in pairs)}


def _schemas_to_try(
    archive: Archive, settings: SourceSettings, zone: str
) -> Iterator[SourceSchema]:
    """Yields the pipeline's own schema, and then ones that ask less and less of a copy."""
    entries = oldest_first(archive.ledger.entries)
    entries.sort(key=lambda entry: (entry.source_path != settings.address, bool(entry.set_aside)))
    with suppress(InputError):
        yield infer_schema(settings, zone, [entry.file(archive.folder) for entry in entries])
    for columns in (EventColumns(user=settings.columns.user), EventColumns()):
        yield SourceSchema(settings.model_copy(update={"columns": columns}), zone)
    yield SourceSchema(SourceSettings.model_construct(path=settings.address), zone)
