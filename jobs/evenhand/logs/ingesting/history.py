"""Opens a pipeline's ingest folder, and changes it between runs: erasing and restoring."""

import datetime as dt
import fcntl
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from evenhand.config.pipeline import Pipeline
from evenhand.config.source import EventColumns, Source
from evenhand.erased import Erased
from evenhand.errors import EvenhandError, InputError
from evenhand.home import create_home, pipeline_folder
from evenhand.logs.ingesting.accounts import is_named
from evenhand.logs.ingesting.entries import Entry, SetAside
from evenhand.logs.ingesting.erasing import Eraser
from evenhand.logs.ingesting.ledger import Archive
from evenhand.logs.ingesting.mapping import Mapping, settle
from evenhand.storage import Location


def ingest_folder(pipeline: Pipeline) -> Location:
    return pipeline_folder(pipeline) / "ingest"


@contextmanager
def open_archive(pipeline: Pipeline) -> Iterator[Archive]:
    """Opens the ingest folder under its lock, waiting for any process that holds that."""
    lock = create_home() / pipeline.name / "ingest.lock"
    lock.parent.mkdir(exist_ok=True)
    with lock.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        yield Archive(ingest_folder(pipeline), pipeline.source.address)


def forget_events(pipeline: Pipeline, erased: Erased) -> dict[str, int]:
    """Removes those users from the ingest folder, and says how much it removed.

    The parts of a file that held any are deleted, and the next run makes them again.
    """
    if not ingest_folder(pipeline).exists():
        return {}
    with open_archive(pipeline) as archive:
        before, now = archive.ledger.entries, dt.datetime.now(dt.UTC)
        eraser = Eraser(erased, list(_ways_to_read(pipeline, archive)), archive.folder, now)
        with ThreadPoolExecutor(4) as pool:
            after = list(pool.map(lambda e: eraser.cleared(e) if eraser.is_due(e) else e, before))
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
    if not ingest_folder(pipeline).exists():
        return []
    with open_archive(pipeline) as archive:
        return [entry for entry in archive.ledger.entries if entry.set_aside]


def restore(pipeline: Pipeline, names: Sequence[str]) -> list[Entry]:
    """Lets the copies of those files that were set aside count again, and returns them."""
    with open_archive(pipeline) as archive:
        aside = [entry for entry in archive.ledger.entries if entry.set_aside]
        chosen = _named(aside, names, "is set aside")
        _replace(archive, [entry.but(fate="restored", set_aside=None) for entry in chosen])
    return chosen


def undo_restoring(pipeline: Pipeline, names: Sequence[str]) -> list[Entry]:
    """Sets the restored copies of those files aside again, and returns them."""
    with open_archive(pipeline) as archive:
        now = dt.datetime.now(dt.UTC)
        restored = [entry for entry in archive.ledger.entries if entry.fate == "restored"]
        chosen = [
            entry.unread().but(
                fate="dropped", set_aside=SetAside(at=now, events=entry.total.events)
            )
            for entry in _named(restored, names, "was restored")
        ]
        _replace(archive, chosen)
    return chosen


def _named(entries: list[Entry], names: Sequence[str], state: str) -> list[Entry]:
    for name in names:
        if not any(is_named(entry.path, name) for entry in entries):
            raise InputError(
                f"No earlier copy of {name} {state}; `evenhand restore CONFIG` lists those that "
                "are set aside."
            )
    return [entry for entry in entries if any(is_named(entry.path, name) for name in names)]


def _replace(archive: Archive, changed: list[Entry]) -> None:
    by_copy = {entry.copy_file: entry for entry in changed}
    archive.commit([by_copy.get(entry.copy_file, entry) for entry in archive.ledger.entries])


def _ways_to_read(pipeline: Pipeline, archive: Archive) -> Iterator[Mapping]:
    """Mappings to try on a copy: the pipeline's own, and then ones that name no columns."""
    source, zone = pipeline.source, pipeline.timezone
    entries = sorted(archive.ledger.entries, key=lambda entry: entry.source != source.address)
    with suppress(InputError):
        yield settle(source, zone, [entry.file(archive.folder) for entry in entries])
    yield Mapping(source.model_copy(update={"columns": EventColumns()}), zone)
    yield Mapping(Source(path=source.address), zone)
