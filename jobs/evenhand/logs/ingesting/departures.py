"""Works out what is left of the copies whose files have changed or gone.

Rows that a newly arrived file holds as well need no second copy, whatever that file is called.
So a log that is compressed, rotated or exported as a moving window is stored once. The other
rows, the *remainder*, stay in a copy of their own, and get a fate.
"""

import datetime as dt
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from evenhand.logs.ingesting.copies import new_copy_name
from evenhand.logs.ingesting.entries import Entry, Fate, SetAside
from evenhand.logs.ingesting.keys import Events, file_keys, is_among, row_keys
from evenhand.logs.ingesting.mapping import Mapping
from evenhand.logs.ingesting.parts import Tally
from evenhand.logs.ingesting.verdicts import Content, verdict
from evenhand.logs.reading.excerpt import write_excerpt
from evenhand.logs.reading.files import day_in_name, unpacked
from evenhand.logs.reading.reader import Rows
from evenhand.ragged import Array
from evenhand.storage import Location


@dataclass(frozen=True)
class Departure:
    """The earlier copies of one file, and the file that has its name now, if any."""

    copies: list[Entry]
    successor: Entry | None


@dataclass
class Overlap:
    """Departures and arrivals that have days in common. Each is one task's work."""

    departures: list[Departure] = field(default_factory=list)
    arrivals: dict[str, Entry] = field(default_factory=dict)


def departures_among(
    absent: list[Entry], present: list[Entry], arrivals: list[Entry]
) -> list[Departure]:
    """The copies that have just lost their file, or whose missing or damaged file is back."""
    holder = {unpacked(entry.path): entry for entry in present} | {e.path: e for e in present}
    arrived = {entry.path for entry in arrivals}
    by_name = defaultdict(list)
    # A damaged file's remainder is what came after the rows that the file still has.
    for entry in sorted(absent, key=lambda entry: entry.fate == "damaged"):
        successor = holder.get(entry.path) or holder.get(unpacked(entry.path))
        is_back = successor and successor.path in arrived
        if entry.fate is None or (entry.fate in ("gone", "damaged") and is_back):
            by_name[successor.path if successor else entry.path].append(entry)
    return [Departure(copies, holder.get(name)) for name, copies in by_name.items()]


def overlaps(departures: list[Departure], arrivals: list[Entry]) -> list[Overlap]:
    """Divides the work, so that each file is read once and only beside files of its own days."""
    spans = [(_days([entry]), Overlap([], {entry.path: entry})) for entry in arrivals]
    for departure in departures:
        successor = [departure.successor] if departure.successor else []
        own = Overlap([departure], {entry.path: entry for entry in successor})
        spans.append((_days(departure.copies + successor), own))
    found: list[Overlap] = []
    reach = None
    for (first, last), own in sorted(spans, key=lambda span: span[0]):
        if reach is None or first > reach:
            found.append(Overlap())
        reach = max(last, last if reach is None else reach)
        found[-1].departures += own.departures
        found[-1].arrivals |= own.arrivals
    return [overlap for overlap in found if overlap.departures]


@dataclass(frozen=True)
class Comparer:
    mapping: Mapping
    folder: Location
    now: dt.datetime

    def remainders(self, overlap: Overlap) -> list[Entry]:
        """What must be kept of the departed copies, each with its fate."""
        arrivals = list(overlap.arrivals.values())
        if not arrivals:
            return [e.but(fate="gone") for each in overlap.departures for e in each.copies]
        events = np.sort(Events.of(arrivals, self.folder).keys)
        rows = np.sort(np.concatenate([self._file_keys(entry) for entry in arrivals]))
        found = []
        for departure in overlap.departures:
            fate = self._fate(departure)
            for entry in departure.copies:
                own = Events.of([entry], self.folder).keys
                lost = np.unique(own[~is_among(own, events)])
                if remainder := self._remainder(entry, lost, rows):
                    aside = SetAside(at=self.now, events=len(lost))
                    found.append(remainder.but(fate=fate, set_aside=aside))
        return found

    def _fate(self, departure: Departure) -> Fate:
        if departure.successor is None:
            return "gone"
        if all(entry.fate == "damaged" for entry in departure.copies):
            # The file has only grown since the damage, which corrects nothing.
            return "rotated"
        old, new = (
            Content(Events.of(entries, self.folder), Tally.sum(entry.total for entry in entries))
            for entries in (departure.copies, [departure.successor])
        )
        is_dated = day_in_name(departure.successor.path) is not None
        return verdict(old, new, is_dated, self.mapping.source.has_times)

    def _remainder(self, entry: Entry, lost_events: Array, rows_elsewhere: Array) -> Entry | None:
        def is_only_here(keys: Array) -> Array:
            # An event whose row is still there can be lost all the same, to the filter.
            return ~is_among(keys, rows_elsewhere) | is_among(keys, lost_events)

        if entry.mapping != self.mapping.key:
            # Tonight's settings cannot read it, so all that is known of it is its events.
            return entry if len(lost_events) or not entry.total.events else None
        kept = is_only_here(self._file_keys(entry))
        if not kept.any():
            return None
        if kept.all():
            return entry
        table, name = self.mapping.open(entry.file(self.folder)), new_copy_name()

        def keep(rows: Rows) -> pa.Array:
            return pa.array(is_only_here(row_keys(rows, table, self.mapping, self.now)))

        copy = self.folder / name
        write_excerpt(table, self.mapping.names_in(table), keep, copy)
        copy.sync()
        size = copy.file_system.get_file_info(copy.path).size
        # No file has these bytes, so the fingerprint only has to be unlike any other.
        return entry.with_excerpt(name, table).but(
            stamp="", size=size, fingerprint=copy.name, erased_rows=0
        )

    def _file_keys(self, entry: Entry) -> Array:
        return file_keys(entry, self.folder, self.mapping, self.now)


def _days(entries: list[Entry]) -> tuple[int, int]:
    total = Tally.sum(entry.total for entry in entries)
    return total.first_day or 0, total.last_day or 0
