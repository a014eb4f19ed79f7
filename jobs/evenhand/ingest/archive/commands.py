"""Opens a pipeline's ingest folder, and changes it between runs: erasing, dropping, restoring."""

import datetime as dt
import fcntl
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from evenhand.config.pipeline import Pipeline
from evenhand.errors import EvenhandError, InputError
from evenhand.home import create_home, evenhand_home, pipeline_folder
from evenhand.ingest.archive.copies import is_still_in_file
from evenhand.ingest.archive.entries import Entry, is_named
from evenhand.ingest.archive.erasing import Eraser
from evenhand.ingest.archive.ledger import Archive
from evenhand.ingest.archive.update import belongs, entries_at, oldest_first
from evenhand.ingest.erased import ErasedUsers
from evenhand.ingest.readers.files import list_files
from evenhand.ingest.schema import SourceSchema, infer_schema
from evenhand.ingest.settings import EventColumns, SourceSettings
from evenhand.storage import Location


def archive_folder(pipeline: Pipeline) -> Location:
    return pipeline_folder(pipeline.name) / "ingest"


@contextmanager
def open_archive(pipeline: Pipeline) -> Iterator[Archive]:
    """Opens the ingest folder under its lock, waiting for any process that holds that."""
    lock = create_home() / pipeline.name / "ingest.lock"
    lock.parent.mkdir(exist_ok=True)
    with lock.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        yield Archive(archive_folder(pipeline), pipeline.source.address)


def erase_from_archive(pipeline: Pipeline, erased: ErasedUsers) -> dict[str, int]:
    """Removes those users from the ingest folder, and says how much it removed.

    The parts of a file that held any are deleted, and the next run makes them again.
    """
    if not archive_folder(pipeline).exists():
        return {}
    with open_archive(pipeline) as archive:
        before = archive.ledger.entries
        eraser = Eraser(erased, list(_ways_to_read(pipeline, archive)), archive.folder)
        with ThreadPoolExecutor(4) as pool:
            after = eraser.clear(before, pool.map)
        archive.commit(after)
        archive.sweep(pinned=(), now=None)
    if unreadable := [entry for entry in after if eraser.is_due(entry)]:
        raise EvenhandError(
            f"The copy of {unreadable[0].path} cannot be read with this pipeline's settings, so "
            "it may still hold those users. Run this again with the settings that read it, or "
            f"delete {archive.folder / unreadable[0].copy_file}."
        )
    return {"row": sum(e.erased_rows for e in after) - sum(e.erased_rows for e in before)}


def restorable(pipeline: Pipeline) -> list[Entry]:
    if not archive_folder(pipeline).exists():
        return []
    with open_archive(pipeline) as archive:
        return [entry for entry in archive.ledger.entries if entry.set_aside]


def drop(
    pipeline: Pipeline, names: Sequence[str], only_last: bool = False, only_restored: bool = False
) -> list[Entry]:
    """Sets aside the rows that those files no longer hold, and returns the copies with them.

    `only_last` limits that to each file's last change, and `only_restored` to restored rows.
    A name may also be an earlier `source.path`, which stands for all of that log.
    """
    with _open_log(pipeline) as (archive, entries, other_logs):
        dropped: list[Entry] = []
        for name in names:
            found = [entry for entry in other_logs if entry.source == name] or [
                entry
                for entry in _named(entries, name)
                if entry.reason != "tried"
                # No run may have seen the change yet.
                and (entry.status != "present" or not is_still_in_file(entry))
            ]
            if not (found := [entry for entry in found if entry.is_restored or not only_restored]):
                raise InputError(
                    f"No rows of {name} were restored."
                    if only_restored
                    else f"No earlier rows of {name} are kept. Rows that a file still holds "
                    "always count, so mend or delete the file first."
                )
            dropped += {entry.path: entry for entry in found}.values() if only_last else found
        return _save(archive, [e.left_out("dropped", dt.datetime.now(dt.UTC)) for e in dropped])


def restore(pipeline: Pipeline, names: Sequence[str]) -> list[Entry]:
    """Lets the copies of those files that were left out count again, and returns them.

    If no such rows of a name are set aside, it stands for those that only a trial has read, or
    else for those of an earlier log. A name may also be that log's `source.path`.
    """
    with _open_log(pipeline) as (archive, entries, other_logs):
        set_aside = [entry for entry in entries if entry.reason not in (None, "tried")]
        tried = [entry for entry in entries if entry.reason == "tried"]
        chosen = []
        for name in names:
            whole_log = [entry for entry in other_logs if entry.source == name]
            choices = [[entry for entry in whole_log if not entry.set_aside], whole_log]
            choices += [_named(copies, name) for copies in (set_aside, tried, other_logs)]
            if not any(choices):
                raise InputError(
                    f"No earlier copy of {name} is set aside; `evenhand restore CONFIG` lists "
                    "those that are."
                )
            chosen += next(filter(None, choices))
        changes = {"set_aside": None, "is_restored": True, "source": pipeline.source.address}
        _save(archive, [entry.but(**changes) for entry in chosen])
    return chosen


@contextmanager
def _open_log(pipeline: Pipeline) -> Iterator[tuple[Archive, list[Entry], list[Entry]]]:
    """Gives the archive, this log's entries with their present paths, and those of other logs."""
    source = pipeline.source
    if source.is_table or not archive_folder(pipeline).exists():
        raise InputError(f"{evenhand_home()} holds no log files of {pipeline.name}.")
    listing = list_files(source.address, [evenhand_home()])
    with open_archive(pipeline) as archive:
        archive.discard_trial(dt.datetime.now(dt.UTC))
        entries = entries_at(source.address, listing, archive.ledger, archive.folder)
        other_logs = [entry for entry in entries if not belongs(entry, source, listing)]
        yield archive, [entry for entry in entries if belongs(entry, source, listing)], other_logs


def _ways_to_read(pipeline: Pipeline, archive: Archive) -> Iterator[SourceSchema]:
    """Mappings to try on a copy: the pipeline's own, and then ones that name fewer columns."""
    source, zone = pipeline.source, pipeline.timezone
    entries = oldest_first(archive.ledger.entries)
    entries.sort(key=lambda entry: (entry.source != source.address, bool(entry.set_aside)))
    with suppress(InputError):
        yield infer_schema(source, zone, [entry.file(archive.folder) for entry in entries])
    for columns in (EventColumns(user=source.columns.user), EventColumns()):
        yield SourceSchema(source.model_copy(update={"columns": columns}), zone)
    yield SourceSchema(SourceSettings(path=source.address), zone)


def _named(entries: list[Entry], name: str) -> list[Entry]:
    return [entry for entry in entries if is_named(entry.path, name)]


def _save(archive: Archive, changed: list[Entry]) -> list[Entry]:
    by_copy = {entry.copy_file: entry for entry in changed}
    archive.commit([by_copy.get(entry.copy_file, entry) for entry in archive.ledger.entries])
    return list(by_copy.values())
