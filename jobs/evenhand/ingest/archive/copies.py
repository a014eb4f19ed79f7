"""Finds or takes a copy of each file of the log.

Parts are made from the copy, so a file that is still growing cannot change under them.
"""

import datetime as dt
import hashlib
import heapq
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from evenhand.errors import InputError, error_reason
from evenhand.ingest.archive.entries import Entry
from evenhand.ingest.readers.files import (
    File,
    Listing,
    day_in_name,
    format_by_name,
    partition_values,
)
from evenhand.ingest.settings import SourceSettings
from evenhand.storage import Location

CHUNK_BYTES = 4 << 20
TAIL_BYTES = 16 << 10
# A file that has not been written to for this long is finished, however it ends.
QUIET = dt.timedelta(days=1)
# A new file may be a growing one under another name. So many of the latest are tried for that.
RENAMED_CANDIDATES = 8


def new_copy_name() -> str:
    return f"copies/{uuid.uuid4().hex}"


@dataclass(frozen=True)
class Copier:
    listing: Listing
    source: SourceSettings
    folder: Location
    now: dt.datetime

    def present_files(self, known: list[Entry]) -> tuple[list[Entry], dict[str, str]]:
        """Returns an entry for each file that is there, copying those that are not `known`.

        It also returns, by the path of each file that has only grown, the copy of its start.
        """
        last_seen = {entry.path: entry for entry in known if entry.status == "present"}
        found = {
            path: entry
            for path, entry in last_seen.items()
            if entry.stamp == self.listing.stamps.get(path) and not entry.is_unfinished
        }
        spare = [entry for entry in known if found.get(entry.path) is not entry]
        found |= self._unchanged_content(self.listing.stamps.keys() - found.keys(), spare)
        used = {entry.copy_file for entry in found.values()}
        changed = {path: e for path, e in last_seen.items() if e.copy_file not in used}
        latest = heapq.nlargest(
            RENAMED_CANDIDATES, changed.values(), lambda entry: entry.total.last_day or 0
        )
        new = [path for path in self.listing.stamps if path not in found]
        with ThreadPoolExecutor(4) as pool:
            copies = list(pool.map(lambda path: self._copy(path, changed.get(path), latest), new))
        found |= {entry.path: entry for entry, _ in copies}
        counting = {"status": "present", "set_aside": None, "is_restored": False}
        present = [
            found[path].but(path=path, stamp=stamp, source=self.source.address, **counting)
            for path, stamp in self.listing.stamps.items()
        ]
        return present, {entry.path: start.copy_file for entry, start in copies if start}

    def _unchanged_content(self, paths: set[str], spare: list[Entry]) -> dict[str, Entry]:
        """Finds the known copy of each file that was only touched, delivered again or renamed."""
        by_content = defaultdict(list)
        for entry in spare:
            by_content[entry.size, entry.fingerprint].append(entry)
        sizes, found = {entry.size for entry in spare}, {}
        for path in sorted(path for path in paths if self.listing.sizes[path] in sizes):
            size = self.listing.sizes[path]
            same = by_content[size, fingerprint(Location(path), size)]
            alike = [entry for entry in same if _told_by_name(entry.path) == _told_by_name(path)]
            if alike:
                match = min(alike, key=lambda entry: entry.path != path)
                same.remove(match)
                found[path] = match.but(is_unfinished=False)
        return found

    def _copy(
        self, path: str, namesake: Entry | None, latest: list[Entry]
    ) -> tuple[Entry, Entry | None]:
        """Copies a file. Returns its entry, and the earlier one that it starts with, if any."""
        name, digest, start = new_copy_name(), hashlib.sha256(), None
        copy = self.folder / name
        copy.parent.make_folder()
        with (
            _opened(Location(path)) as file,
            copy.file_system.open_output_stream(copy.path) as writer,
        ):
            renamed = (entry for entry in latest if self._may_start_with(path, file, entry))
            earlier = next(renamed, namesake)
            unfinished = self._half_written(path, file, earlier)
            size = file.size() - unfinished
            shared = min(earlier.size, size) if earlier else 0
            for count in (shared, size - shared):
                for chunk in _chunks(file, count):
                    digest.update(chunk)
                    writer.write(chunk)
                if earlier and shared and digest.hexdigest() == earlier.fingerprint:
                    start = earlier
        copy.sync()
        entry = Entry(
            path=path,
            source=self.source.address,
            size=size,
            fingerprint=digest.hexdigest(),
            copy_file=name,
            is_unfinished=bool(unfinished),
        )
        if start:
            entry.before_growing = start.total if size > start.size else start.before_growing
        return entry, start

    def _may_start_with(self, path: str, file: pa.NativeFile, entry: Entry) -> bool:
        """Whether the file is read as the entry's was, and has its last bytes in the same place."""
        if _told_by_name(entry.path)[:-1] != _told_by_name(path)[:-1]:
            return False
        return 0 < entry.size < file.size() and self._tail_of(entry) == _tail(file, entry.size)

    def _tail_of(self, entry: Entry, end: int | None = None) -> bytes:
        """The last bytes of an entry's copy, or those before `end`."""
        with _opened(self.folder / entry.copy_file) as file:
            return _tail(file, min(end or file.size(), file.size()))

    def _half_written(self, path: str, file: pa.NativeFile, earlier: Entry | None) -> int:
        """The length of a last line that its writer is still in the middle of, or else 0.

        Many finished files lack a last line end, so that alone proves nothing.
        """
        place, size = Location(path), file.size()
        is_text = "\n".encode(self.source.encoding or "utf-8").endswith(b"\n")
        if File.at(place).compression or not is_text:
            return 0
        *lines, last = _tail(file, size).split(b"\n")
        if not lines or not last.strip() or last.rstrip().endswith((b"}", b"]", b"PAR1")):
            return 0
        if place.file_system.get_file_info(place.path).mtime < self.now - QUIET:
            return 0
        shows = _last_field_is_cut(lines[1:], last) or self._ended_its_lines(place, file, earlier)
        return len(last) if shows else 0

    def _ended_its_lines(self, place: Location, file: pa.NativeFile, earlier: Entry | None) -> bool:
        """Whether the same text, since extended or cut, had a line end at the last look."""
        if earlier is None:
            return False
        if earlier.size <= file.size():
            had_line_end = _tail(file, earlier.size).endswith(b"\n")
            return had_line_end and fingerprint(place, earlier.size) == earlier.fingerprint
        is_same_text = self._tail_of(earlier, file.size()) == _tail(file, file.size())
        return is_same_text and self._tail_of(earlier).endswith(b"\n")


def is_still_in_file(entry: Entry) -> bool:
    """Whether the entry's file is there, and starts with all that was copied of it."""
    file = Location(entry.path)
    return file.exists() and fingerprint(file, entry.size) == entry.fingerprint


def fingerprint(place: Location, size: int) -> str:
    """Returns the SHA-256 of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with _opened(place) as file:
        for chunk in _chunks(file, size):
            digest.update(chunk)
    return digest.hexdigest()


def _last_field_is_cut(lines: list[bytes], last: bytes) -> bool:
    """Whether `last` ends in only the start of what all `lines` end in, as 170000 of 1700000000."""

    def shape(line: bytes) -> bytes:
        return re.sub(rb"\d", b"0", re.split(rb"[,;|\t]|::", line)[-1].strip())

    own, usual = shape(last), [shape(line) for line in lines if line.strip()]
    # Short numbers, such as ratings and quantities, differ in length by nature.
    return len(usual) > 1 and all(
        len(other) > max(len(own), 4) and other.startswith(own) for other in usual
    )


def _told_by_name(path: str) -> tuple[object, ...]:
    """What a file's path says about how to read it. Equal bytes may differ in this."""
    compression = File.at(Location(path)).compression
    return compression, format_by_name(path), partition_values(path), day_in_name(path)


def _opened(place: Location) -> pa.NativeFile:
    try:
        return place.file_system.open_input_file(place.path)
    except OSError as error:
        raise InputError(f"Cannot read {place}: {error_reason(error)}.") from None


def _chunks(file: pa.NativeFile, count: int) -> Iterator[bytes]:
    while count > 0 and (chunk := file.read(min(count, CHUNK_BYTES))):
        count -= len(chunk)
        yield chunk


def _tail(file: pa.NativeFile, end: int) -> bytes:
    start = max(0, end - TAIL_BYTES)
    tail = bytes(file.read_at(end - start, start))
    file.seek(0)
    return tail
