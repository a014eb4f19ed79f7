"""Brings the ledger up to date with the files, reading only those that are new or changed."""

import datetime as dt
from dataclasses import dataclass

from evenhand.config.source import Source
from evenhand.erased import Erased
from evenhand.errors import InputError
from evenhand.logs.ingesting.conversion import Converter
from evenhand.logs.ingesting.copies import Copier
from evenhand.logs.ingesting.departures import Comparer, departures_among, overlaps
from evenhand.logs.ingesting.entries import Entry, SetAside
from evenhand.logs.ingesting.erasing import Eraser
from evenhand.logs.ingesting.ledger import Archive
from evenhand.logs.ingesting.mapping import Mapping, refuse_lost_roles, settle
from evenhand.logs.ingesting.moves import follow_move
from evenhand.logs.reading.files import Listing, could_name
from evenhand.spark.workers import Workers
from evenhand.storage import Location


@dataclass(frozen=True)
class Update:
    mapping: Mapping
    # The copies that count: of the files that are there, and of rows that no longer are.
    present: list[Entry]
    kept: list[Entry]
    # Copies whose events do not count, but can still be restored.
    set_aside: list[Entry]
    # Copies of an earlier `source.path`, the first time that they are left out.
    left_out: list[Entry]
    # What could not be read, and why. Such an entry has the parts of its last reading, if any.
    unreadable: list[tuple[Entry, str]]
    # How many fewer events changed settings have left, by file.
    losses: dict[str, int]
    files_read: int


def update(
    source: Source,
    zone: str,
    listing: Listing,
    archive: Archive,
    erased: Erased,
    now: dt.datetime,
    workers: Workers,
) -> Update:
    folder, last_source = archive.folder, archive.ledger.source
    known = follow_move(archive.ledger, source.address, listing, folder)
    own = [entry for entry in known if _belongs(entry, source, listing)]
    foreign = [entry for entry in known if not _belongs(entry, source, listing)]
    look = Copier(listing, source, folder, now).look(own)
    present = look.present
    seen = {(entry.path, entry.copy_file) for entry in own if entry.fate is None}
    arrived = {entry.path for entry in present if (entry.path, entry.copy_file) not in seen}
    idle = [entry for entry in look.absent if not entry.counts(source)]
    absent = [entry for entry in look.absent if entry.counts(source)]
    if not present and (not absent or source.missing_files == "drop"):
        raise InputError(f"There is no file at {source.address} (source.path).")

    mapping = settle(source, zone, [entry.file(folder) for entry in present + absent])
    entries = _cleared(present + absent, Eraser(erased, [mapping], folder, now), workers)
    converter = Converter(mapping, folder, now, workers)
    entries = converter.converted(entries)
    present, absent = entries[: len(present)], entries[len(present) :]

    readable = [entry for entry in present if entry.copy_file not in converter.errors]
    troubled = {entry.path for entry in present if entry.copy_file in converter.errors}
    absent += [entry for path, entry in look.outgrown.items() if path in troubled]
    absent = _remainders(absent, readable, arrived, Comparer(mapping, folder, now), workers)
    absent = [_decided(entry, source, listing, now) for entry in absent + idle]
    kept = converter.converted([entry for entry in absent if not entry.set_aside])
    set_aside = [e for e in absent if e.restorable_until and e.restorable_until > now]

    # The new copy of a file that cannot be read is not kept. The file is tried again next time.
    stored = {entry.copy_file for entry in own}
    lasting = [e for e in present if e.copy_file not in converter.errors or e.copy_file in stored]
    archive.commit(lasting + kept + set_aside + foreign, source.address)
    refuse_lost_roles(source, mapping, [e.file(folder) for e in kept if e.fate == "rotated"])
    errors = converter.errors
    return Update(
        mapping,
        readable,
        [entry for entry in kept if entry.copy_file not in errors],
        set_aside,
        left_out=[entry for entry in foreign if entry.source == last_source != source.address],
        unreadable=[(e, errors[e.copy_file]) for e in present + kept if e.copy_file in errors],
        losses=converter.losses,
        files_read=converter.files_read,
    )


def _belongs(entry: Entry, source: Source, listing: Listing) -> bool:
    """Whether a copy is part of this log, rather than of one that was configured before."""
    if entry.source == source.address or entry.path in listing.stamps:
        return True
    return could_name(source.address, entry.path) and not Location(entry.path).exists()


def _cleared(entries: list[Entry], eraser: Eraser, workers: Workers) -> list[Entry]:
    due = [entry for entry in entries if eraser.is_due(entry)]
    done = dict(zip((e.copy_file for e in due), workers.map(eraser.cleared, due), strict=True))
    return [done.get(entry.copy_file, entry) for entry in entries]


def _remainders(
    absent: list[Entry],
    present: list[Entry],
    arrived: set[str],
    comparer: Comparer,
    workers: Workers,
) -> list[Entry]:
    arrivals = [entry for entry in present if entry.path in arrived]
    departures = departures_among(absent, present, arrivals)
    departed = {entry.copy_file for departure in departures for entry in departure.copies}
    tasks = overlaps(departures, arrivals)
    # A file that is only gone, with nothing to compare it with, is not worth a Spark job.
    runner = workers if any(task.arrivals for task in tasks) else Workers(None)
    found = [entry for some in runner.map(comparer.remainders, tasks) for entry in some]
    return [entry for entry in absent if entry.copy_file not in departed] + found


def _decided(entry: Entry, source: Source, listing: Listing, now: dt.datetime) -> Entry:
    """Lets an absent copy count or sets it aside, as the settings say."""
    if source.missing_files == "drop" and entry.fate != "restored" and entry.counts(source):
        is_rotated_away = entry.fate == "rotated" and source.changed_files == "auto"
        if is_rotated_away or entry.path not in listing.stamps:
            entry = entry.but(fate="dropped")
    if entry.counts(source):
        return entry.but(set_aside=None)
    aside = entry.set_aside or SetAside(at=now, events=entry.total.events)
    return entry.unread().but(set_aside=aside)
